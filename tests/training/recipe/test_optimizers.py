import keras
import pytest

from towers import TowersError
from towers.training.config.schema import OptimizerOptions
from towers.training.recipe.optimizers import make_optimizer


@pytest.mark.parametrize(
    ("name", "args", "later"),
    [
        ("constant", {}, [2, 2, 2]),
        ("cosine", {}, [2, 1, 0]),
        ("linear", {"alpha": 0.5}, [2, 1.5, 1]),
        ("exponential", {"decay_steps": 100, "decay_rate": 0.25}, [2, 1, 0.5]),
        ("exponential", {"decay_steps": 100, "decay_rate": 0.25, "staircase": True}, [2, 2, 0.5]),
        ("piecewise", {"boundaries": [50, 70]}, [2, 0.2, 0.02]),
    ],
)
def test_a_schedule_rises_and_then_decays(name, args, later):
    options = OptimizerOptions(learning_rate=2, schedule={"name": name, "warmup_steps": 4, "args": args})
    _, schedule = make_optimizer(options, 104, "float32")
    assert [float(schedule(step)) for step in (0, 1, 3, 4, 54, 104)] == pytest.approx([0.5, 1, 2, *later], abs=1e-6)


def test_an_optimizer_has_its_args_and_can_be_copied():
    optimizer, schedule = make_optimizer(OptimizerOptions(name="SGD", args={"momentum": 0.5}), 1, "float32")
    copy = keras.optimizers.SGD.from_config(optimizer.get_config())
    assert (copy.momentum, float(copy.learning_rate)) == (0.5, float(schedule(0)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "rmsprob"}, "Did you mean 'rmsprop'"),
        ({"args": {"beta1": 0.5}}, "beta1"),
        ({"args": {"beta_1": "high"}}, "beta_1"),
        ({"args": {"use_ema": True}}, "Use train.ema"),
        ({"schedule": {"name": "exponential"}}, "optimizer.schedule.args.decay_steps is missing"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(TowersError, match=message):
        make_optimizer(OptimizerOptions(**options), 1, "float32")
