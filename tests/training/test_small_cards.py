"""The trainer in sharded mode, and on cards that cannot hold the model."""

import json
import subprocess

import numpy as np
import pytest
import tensorflow as tf

from tests.support.reference import assert_close
from tests.support.running_gpus import command
from tests.support.runs import config, logged, tensors
from tests.support.sized_models import sized
from towers import run

ADAM = {"name": "adam", "learning_rate": 1e-4, "args": {"epsilon": 1e-4}}


@pytest.mark.parametrize("modes", [("sharded", "replicated"), ("central", "sharded")])
def test_a_checkpoint_resumes_in_another_mode_on_other_towers(tmp_path, modes):
    def train(folder, mode, count, steps):
        model, step = {"name": "mlp", "args": {"hidden": [128, 128]}}, {"variable_mode": mode}
        sections = {"model": model, "optimizer": ADAM, "devices": {"count": count}, "train": {"steps": steps}}
        run(config(tmp_path / folder, step=step, **sections))

    train("straight", "central", 1, 4)
    train("resumed", modes[0], 3, 2)
    train("resumed", modes[1], 2, 4)
    assert_close(tensors(tmp_path / "resumed"), tensors(tmp_path / "straight"))


def large(folder, cards, steps, **sections):
    """Its weights take 48 MiB, and Adam's slots twice that."""
    settings = sized("dense", folder, cards, train={"steps": steps, "batch_size": 16}, **sections)
    return settings | {"model": settings["model"] | {"args": {"depth": 48}}, "optimizer": ADAM}


def on_cards(name, settings, megabytes, folder):
    (folder / "job.yaml").write_text(json.dumps(settings))
    arguments = command(
        settings["devices"]["count"], "towers", name, "--config", folder / "job.yaml", megabytes=megabytes
    )
    done = subprocess.run(**arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.returncode, " ".join(done.stdout.split())


@pytest.mark.slow
def test_weights_larger_than_a_card_train_on_eight_and_resume_on_four(tmp_path):
    first, tuned = tmp_path / "run", tmp_path / "tuned"
    status, printed = on_cards("train", large(first, 8, 2), 46, tmp_path)
    assert status == 0 and "Mode: sharded" in printed and "Replicas would need" in printed, printed
    for name in ("evaluate", "export"):
        status, printed = on_cards(name, large(first, 8, 2), 46, tmp_path)
        assert status == 0, printed
    status, printed = on_cards("train", large(first, 4, 4), 80, tmp_path)
    assert status == 0, printed

    run(large(tmp_path / "host", 1, 4))
    assert_close(tensors(first), tensors(tmp_path / "host"))
    assert [line["step"] for line in logged(first) if "loss" in line] == [1, 2, 3, 4]

    start = {"checkpoint": tf.train.latest_checkpoint(f"{first}/checkpoints")}
    status, printed = on_cards("train", large(tuned, 8, 1, init=start), 46, tmp_path)
    assert status == 0, printed
    kernel = next(name for name in tensors(first) if name.endswith("kernel"))
    assert 0 < np.abs(tensors(tuned)[kernel] - tensors(first)[kernel]).max() < 2e-4


@pytest.mark.slow
def test_replicas_that_cannot_fit_are_refused_before_anything_is_written(tmp_path):
    settings = large(tmp_path / "run", 4, 2, step={"variable_mode": "replicated"})
    status, printed = on_cards("train", settings, 80, tmp_path)
    assert status != 0 and not list(tmp_path.glob("run/checkpoints/*"))
    for part in ("and has 80.0 MiB", "is for variables and slots", "step.variable_mode: sharded"):
        assert part in printed
