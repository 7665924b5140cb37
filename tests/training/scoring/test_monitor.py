import types

import keras
import numpy as np
import pytest

from tests.support.runs import config
from towers import TowersError
from towers.training.config.reading import load_config
from towers.training.scoring.monitor import Monitor

DIRECTIONS = {"loss": False, "accuracy": True, "mine": None}


def monitor(can_evaluate=True, schedule=None, **train):
    settings = config("run", train=train, optimizer={"schedule": schedule})
    return Monitor.of(load_config(settings), DIRECTIONS, can_evaluate)


@pytest.mark.parametrize("seed", range(20))
def test_the_monitor_stops_and_cuts_the_rate_as_keras_does(seed):
    """Few distinct values, so that there are ties."""
    random = np.random.default_rng(seed)
    (patience, wait), (score, mode) = (
        random.integers(1, 6, 2).tolist(),
        [("loss", "min"), ("accuracy", "max")][seed % 2],
    )
    plateau = {"name": "plateau", "args": {"patience": wait, "decay_rate": 0.5, "alpha": 0.1}}
    ours = monitor(monitor=score, patience=patience, schedule=plateau)
    stopping = keras.callbacks.EarlyStopping(score, patience=patience, mode=mode)
    cutting = keras.callbacks.ReduceLROnPlateau(score, 0.5, wait, mode=mode, min_delta=0, min_lr=0.1)
    model = types.SimpleNamespace(optimizer=keras.optimizers.SGD(1.0), stop_training=False)
    theirs, standing = keras.callbacks.CallbackList([stopping, cutting]), ours.resumed(None)
    stopping.set_model(model), cutting.set_model(model)
    theirs.on_train_begin()

    for epoch, value in enumerate((random.integers(0, 30, 100) / 4).tolist()):
        theirs.on_epoch_end(epoch, {score: value})
        standing = ours.after(standing, epoch + 1, {score: value})
        assert (standing.record, standing.best["step"]) == (stopping.best, stopping.best_epoch + 1)
        assert ours.plateau.share_after(standing.cuts) == pytest.approx(float(model.optimizer.learning_rate))
        assert ours.gives_up(standing) == model.stop_training
        if model.stop_training:
            break
    assert model.stop_training


def test_a_score_that_is_not_finite_is_no_better():
    ours = monitor(patience=1)
    standing = ours.after(ours.resumed(None), 1, {"loss": None})
    assert standing.best is None and ours.gives_up(standing)


def test_a_record_whose_weights_were_not_kept_does_not_stand_in_the_way_of_a_best():
    before, now = monitor(schedule={"name": "plateau"}), monitor(monitor="val_Loss")
    standing = now.resumed(before.after(before.resumed(None), 1, {"loss": 1.0}))
    assert now.after(standing, 2, {"loss": 2.0}).best == {"step": 2, "loss": 2.0}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: monitor(monitor="acuracy"), "train.monitor: there is no 'acuracy'. Did you mean 'accuracy'"),
        (lambda: monitor(monitor="mine"), "train.better: higher or lower"),
        (lambda: monitor(better="higher"), "add monitor"),
        (lambda: monitor(False, patience=2), "train.patience needs evaluations. Set data.eval"),
        (lambda: monitor(schedule={"name": "plateau", "args": {"factor": 0.5}}), "unknown key 'factor'"),
        (lambda: monitor(schedule={"name": "plateau", "args": {"decay_rate": 2}}), "args.decay_rate is 2"),
        (
            lambda: monitor(monitor="mine", better="higher").resumed(monitor(patience=1).resumed(None)),
            "looked for the lowest loss, and train.monitor now asks for the highest mine",
        ),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(TowersError, match=message):
        make()
