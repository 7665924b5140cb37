"""Exactness and scaling on real GPUs: `pytest -m gpu`. `towers check` has processes of its own, which see the GPUs."""

import json
import subprocess
import sys

import pytest
import tensorflow as tf

from tests.support.docs import ROOT

GPU_COUNT = len(tf.config.list_physical_devices("GPU"))
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPU_COUNT < 2, reason="needs two GPUs")]


def check(*flags):
    command = [sys.executable, "-m", "towers", "check", "--json", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert len(report["cards"]) == GPU_COUNT
    return report["checks"]


def test_training_on_the_gpus_matches_one_device():
    check("--only=copies,exactness")


def test_two_gpus_are_faster_than_one():
    one, two = (run["figures"]["examples_per_second"] for run in check("--only=resnet,towers", "--towers=1,2"))
    assert two > 1.5 * one
