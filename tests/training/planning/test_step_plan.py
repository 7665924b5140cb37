import json

import keras
import pytest
import tensorflow as tf

import towers
from tests.support.simulated_gpus import real_placer
from tests.support.sized_models import graph_of_step, sized
from towers.cli import main

MODEL = """
import keras

def linear():
    return keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(10)])
"""
WEIGHTS = (64 * 10 + 10) * 4


@pytest.fixture
def config(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    return {"model": {"factory": f"{tmp_path}/model.py:linear"}, "data": {"name": "digits"}}


def test_the_step_is_planned_as_the_real_placer_places_it(config):
    graph_def = graph_of_step(config, 2)
    assert towers.plan(graph_def, 2).placement == real_placer(graph_def, 2)["placement"]
    assert [tower.name for tower in towers.inspect(graph_def).towers] == ["tower_0", "tower_1"]


def masked():
    dense = keras.layers.Dense(10)
    return lambda x, training: dense(tf.reshape(x * tf.cast(tf.ensure_shape(x != 0, x.shape), x.dtype), [-1, 64]))


def test_a_model_compares_tensors_by_element_as_it_will_in_the_run(config):
    assert towers.plan(config={**config, "model": {"factory": f"{__file__}:masked"}}, gpus=1).ok


def test_with_variables_on_the_cpu_each_gpu_gets_the_weights_and_returns_their_gradients(config):
    plan = towers.plan(config={**config, "step": {"variable_mode": "central"}}, gpus=2, memory="1 MB")
    assert (plan.ok, plan.fits) == (True, True)
    sent = {(each.source, each.destination): each for each in plan.transfers}
    shard = 64 * (64 * 4 + 8)
    for use in plan.memory:
        assert (use.variables, use.optimizer_state, use.gradients) == (0, 0, WEIGHTS)
        assert use.received == sent["/device:CPU:0", use.device].bytes == pytest.approx(WEIGHTS + shard, abs=100)
        assert sent[use.device, "/device:CPU:0"].bytes == pytest.approx(WEIGHTS, abs=100)
    assert not any(each.unsized for each in plan.transfers)


def test_replicas_hold_the_optimizer_state_and_are_not_refilled_each_step(config):
    plan = towers.plan(config={**config, "step": {"variable_mode": "replicated"}}, gpus=2)
    assert plan.ok
    for use in plan.memory:
        assert (use.variables, use.optimizer_state) == pytest.approx((WEIGHTS, 2 * WEIGHTS), abs=100)
    # Each GPU's gradients cross once, and no weights do.
    assert sum(each.bytes for each in plan.transfers if "GPU" in each.source) == pytest.approx(2 * WEIGHTS, abs=100)


def test_a_step_that_does_not_fit(config, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    on_gpu = ["--set", "step.variable_mode=central", "--set", "step.variable_device=/gpu:0"]
    assert main(["plan", "--config", str(tmp_path / "run.yaml"), *on_gpu, "--memory", "8KiB", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["fits"], [problem["kind"] for problem in report["problems"]]) == (False, ["out_of_memory"])
    [use] = report["memory"]
    assert (use["variables"], use["optimizer_state"]) == pytest.approx((WEIGHTS, 2 * WEIGHTS), abs=100)


@pytest.mark.parametrize("memory", ["16", "lots", "-1GB", 0])
def test_a_memory_size_needs_its_unit(memory):
    with pytest.raises(towers.TowersError, match="not a memory size"):
        towers.plan(config="digits", memory=memory)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["central", "replicated"])
def test_inception_on_8_gpus_moves_few_tensors_and_no_more_than_it_must(mode):
    settings = {
        "model": {"name": "slim/inception_v3", "args": {"num_classes": 1001}},
        "data": {"name": "synthetic", "args": {"shape": [299, 299, 3], "size": 8}},
        "step": {"variable_mode": mode, "batch_norm": "local"},
        "train": {"batch_size": 8},
    }
    plan = towers.plan(config=settings, gpus=8)
    weights, image = 4 * 27_197_488, 4 * 299 * 299 * 3

    assert plan.ok
    for gpu in (f"/device:GPU:{index}" for index in range(8)):
        into, out_of = (
            [each for each in plan.transfers if getattr(each, end) == gpu] for end in ("destination", "source")
        )
        tensors, moved = (
            [sum(getattr(each, key) for each in way) for way in (into, out_of)] for key in ("tensors", "bytes")
        )
        assert max(tensors) <= (16 if mode == "central" else 128) and not any(each.unsized for each in into + out_of)
        assert max(moved[0] - image, moved[1]) <= 1.01 * (1 if mode == "central" else 2 * 7 / 8) * weights


def deep(**step):
    """4 MiB of weights."""
    settings = sized("dense", step=step, train={"batch_size": 8})
    return settings | {"model": settings["model"] | {"args": {"depth": 4}}}


@pytest.mark.quick(1)
@pytest.mark.parametrize(("memory", "mode"), [("1GiB", "replicated"), ("15MiB", "sharded")])
def test_auto_shards_only_if_replicas_do_not_fit(memory, mode):
    plan = towers.plan(config=deep(), gpus=4, memory=memory)
    assert plan.fits and plan.choice.startswith(mode)
    fits = {fit.variable_mode: fit.micro_batches for fit in plan.modes}
    assert fits == {"replicated": 1 if mode == "replicated" else None, "sharded": 1, "central": 1}
    assert [use.peak for use in plan.memory] == next(fit.peaks for fit in plan.modes if fit.variable_mode == mode)


@pytest.mark.slow
def test_a_refusal_names_the_settings_that_fit():
    [problem] = towers.plan(config=deep(variable_mode="replicated"), gpus=4, memory="15MiB").problems
    assert "and has 15.0 MiB" in problem.message and "is for variables and slots" in problem.message
    assert "step.variable_mode: sharded with step.micro_batches: 1" in problem.fix and "replicated" not in problem.fix


@pytest.mark.slow
def test_auto_takes_micro_batches_where_activations_are_too_large(config):
    settings = config | {"train": {"batch_size": 128}, "model": {"name": "mlp", "args": {"hidden": [16]}}}
    whole = towers.plan(config=settings, gpus=1)
    assert whole.modes[0].largest == "activations"
    plan = towers.plan(config=settings | {"step": {"micro_batches": "auto"}}, gpus=1, memory=whole.memory[0].peak)
    assert plan.fits and "micro_batches 1:" not in plan.choice and plan.memory[0].peak < whole.memory[0].peak
