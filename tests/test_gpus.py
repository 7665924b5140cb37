"""Exactness and scaling on real GPUs: `pytest -m gpu`. Each check has a process of its own, which sees the cards."""

import json
import os
import subprocess
import sys

import pytest
import tensorflow as tf

from tests.support.docs import ROOT

CARDS = len(tf.config.list_physical_devices("GPU"))
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(CARDS < 2, reason="needs two GPUs")]

EXACTNESS = """
import sys
import keras, tensorflow as tf, towers
from tests.support.reference import MODELS, assert_close, cross_entropy, initial_weights, one_device

devices = towers.configure_devices(2, kind=sys.argv[3])
tf.config.experimental.enable_tensor_float_32_execution(False)
for name, reference in MODELS.items():
    with towers.pin_variables(devices[0] if sys.argv[1] == "replicated" else "/cpu:0"):
        model, variables = reference.build()
    for variable, value in zip(variables, initial_weights(variables)):
        variable.assign(value)
    options = {"variable_mode": sys.argv[1], "xla": sys.argv[2] == "True"}
    function = towers.tower_fn(lambda x, y: cross_entropy(model, x, y), devices=devices, **options)
    loss = function.step(keras.optimizers.SGD(0.5), *reference.batch(7)).loss
    assert_close((loss, variables), one_device(name, 7, 0.5), tolerance=1e-4)
"""
BENCH = {
    "model": {"name": "resnet"},
    "data": {"name": "synthetic", "args": {"shape": [64, 64, 3], "size": 8192}},
    "devices": {"kind": "gpu"},
    "train": {"batch_size": 256},
}


def run(*arguments):
    environ = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], env=environ, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("mode", ["central", "replicated"])
def test_two_gpus_make_one_devices_update(mode, xla):
    run("-c", EXACTNESS, mode, str(xla), "gpu")


def test_two_gpus_are_faster_than_one(tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(BENCH))
    report = run("-m", "towers", "bench", f"--config={tmp_path}/job.yaml", "--towers=1,2", "--per-tower", "--json")
    assert json.loads(report)["runs"][1]["speedup"] > 1.5
