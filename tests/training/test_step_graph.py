import pytest

from tests.support.runs import config
from tests.support.simulated_gpus import real_placer
from towers.training.config_file import load_config
from towers.training.step_graph import step_graph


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
    result = real_placer(step_graph(load_config(settings), gpus)[0], gpus)
    assert result["ok"], result["error"]
    convolutions = {device.rpartition("/")[2] for node, device in result["placement"].items() if "convolution" in node}
    assert convolutions == {f"device:GPU:{index}" for index in range(gpus)}
