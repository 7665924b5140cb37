"""The trainer on four simulated GPUs."""

import functools
import json
import subprocess

import pytest

from tests.support import running_gpus, runs
from tests.support.reference import assert_close
from towers import cli


def digits(*settings):
    """Three epochs. Over all twenty, ReLU and Adam turn rounding into other weights, on one CPU too."""
    settings = ("train.epochs=3", *settings)
    return ["--config", "digits", "--json", *(f"--set={setting}" for setting in settings)]


@pytest.fixture(scope="module")
def on_one_cpu(tmp_path_factory):
    @functools.cache
    def trained(dropout):
        folder = tmp_path_factory.mktemp("on_one_cpu")
        settings = "devices.count=1", f"model.args.dropout={dropout}", "step.xla=false", f"output_dir={folder}"
        assert cli.main(["train", *digits(*settings)]) == 0
        return folder

    return trained


@pytest.mark.quick(1)
@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("mode", [pytest.param("central", marks=pytest.mark.slow), "replicated"])
def test_digits_trains_to_the_weights_of_one_cpu(mode, dropout, on_one_cpu, tmp_path):
    flags = digits("devices.count=4", f"step.variable_mode={mode}", f"model.args.dropout={dropout}")
    done = subprocess.run(**running_gpus.command(4, "towers.train", *flags), cwd=tmp_path, capture_output=True)

    assert done.returncode == 0, done.stderr
    summary, expected = json.loads(done.stdout), on_one_cpu(dropout)
    assert summary["devices"] == [f"/device:GPU:{index}" for index in range(4)]
    assert ("copies" in done.stderr) == (mode == "replicated")
    assert_close(runs.tensors(tmp_path / "runs/digits"), runs.tensors(expected), 1e-5)
    assert_close(summary["eval"], json.loads((expected / "summary.json").read_text())["eval"], 1e-5)
