import pytest
import tensorflow as tf

from tests.support.runs import config
from tests.support.simulated_gpus import real_placer
from tests.support.sized_models import graph_of_step
from towers.training.config.reading import load_config
from towers.training.job import build_job, load_data
from towers.training.learner import Learner


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("gpus", "mode", "precision"), [(2, "central", "float32"), (8, "auto", "float32"), (2, "auto", "mixed_float16")]
)
def test_the_step_places_without_soft_placement(tmp_path, gpus, mode, precision):
    settings = config(
        tmp_path,
        model={"name": "convnet", "args": {"filters": [4], "batch_norm": True, "dropout": 0.1, "weight_decay": 1e-4}},
        optimizer={"schedule": {"name": "cosine", "warmup_steps": 2}},
        step={"variable_mode": mode, "global_clip_norm": 1},
        train={"ema": 0.9, "precision": precision},
    )
    result = real_placer(graph_of_step(settings, gpus), gpus)
    assert result["ok"], result["error"]
    convolutions = {device.rpartition("/")[2] for node, device in result["placement"].items() if "convolution" in node}
    assert convolutions == {f"device:GPU:{index}" for index in range(gpus)}


def placeholder(spec, gpu):
    with tf.device(f"/gpu:{gpu}"):
        return tf.compat.v1.placeholder(spec.dtype, spec.shape)


@pytest.mark.parametrize("mode", ["central", "replicated"])
def test_the_loop_of_many_steps_finds_its_input_on_the_gpus(tmp_path, mode):
    settings = load_config(config(tmp_path, step={"variable_mode": mode}, train={"ema": 0.9}))
    data = load_data(settings)
    with tf.Graph().as_default() as graph:
        learner = Learner(build_job(settings, ["/gpu:0", "/gpu:1"], data), total_steps=6)
        loop = learner.loop(8)
        tensors = [[placeholder(shard, index) for index, shard in enumerate(leaf)] for leaf in loop.input_signature[0]]
        loop(tensors, 0, 2)
    result = real_placer(graph.as_graph_def(), 2)
    assert result["ok"], result["error"]
    products = {device.rpartition("/")[2] for node, device in result["placement"].items() if "MatMul" in node}
    slices = {device.rpartition("/")[2] for node, device in result["placement"].items() if "/own_batch" in node}
    assert products == slices == {"device:GPU:0", "device:GPU:1"}
