"""A real process whose reader goes, whose terminal hangs up, or whose input never comes."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import time

import numpy as np
import pytest

from tests.support.clusters import DEADLINE_S, training
from tests.support.runs import config, logged, tensors
from towers import cli
from towers.cli.printing import outliving_readers

STUCK = """
import pathlib, time
import numpy as np, tensorflow as tf

def data(split, stuck, mark):
    passes = []
    def batches():
        passes.append(None)
        for number in range(8):
            if split == stuck and number == 5 and len(passes) > (split == "eval"):
                pathlib.Path(mark).touch()
                time.sleep(3600)
            yield np.float32([[number, 1], [1, -number]]), np.int64([0, 1])
    spec = tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int64)
    return tf.data.Dataset.from_generator(batches, output_signature=spec)
"""


@contextlib.contextmanager
def started(command, **streams):
    with subprocess.Popen(command, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(process, condition):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w", buffering=1) as stream:
        yield stream


def test_what_nobody_reads_is_dropped():
    with closed_pipe() as out, contextlib.redirect_stdout(out), outliving_readers():
        print("Nobody reads this.")
        assert os.path.samestat(os.fstat(out.fileno()), os.stat(os.devnull))  # noqa: PTH116


@pytest.mark.slow
def test_the_run_goes_on_when_its_reader_has_gone(tmp_path):
    *_, path = training(config(tmp_path / "run", train={"steps": 2}), tmp_path)
    for flags, status in (([], 0), (["--set", "train.stepz=3"], 2)):
        with (
            closed_pipe() as out,
            closed_pipe() as err,
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            assert cli.main(["train", "--config", path, *flags]) == status
    assert json.loads((tmp_path / "run/summary.json").read_text())["step"] == 2


@pytest.mark.slow
def test_a_process_that_is_piped_into_head_goes_on(tmp_path):
    command = training(config(tmp_path / "run", train={"steps": 60, "eval_every": 2}), tmp_path)
    with started(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout.readline().startswith(b"device")
        process.stdout.close()
        assert process.wait(DEADLINE_S) == 0
    assert json.loads((tmp_path / "run/summary.json").read_text())["step"] == 60


@pytest.mark.slow
@pytest.mark.parametrize("nohup", [[], ["nohup"]])
def test_a_terminal_that_hangs_up_saves_the_run(tmp_path, nohup):
    """Under nohup it goes on, until SIGTERM."""
    command = training(config(tmp_path / "run", train={"steps": 10**6, "checkpoint_every": 10**6}), tmp_path)
    (ours, theirs), log = pty.openpty(), tmp_path / "run/metrics.jsonl"

    def steps():
        return log.read_text().count("\n") if log.exists() else 0

    command = ["env", "--default-signal=HUP", *nohup, *command]  # The tests may run under nohup themselves.
    with started(command, stdout=theirs, stderr=theirs, cwd=tmp_path) as process:
        os.close(theirs)
        wait_until(process, steps)
        os.close(ours)
        before = steps()
        wait_until(process, lambda: steps() > before + 100)
        process.send_signal(signal.SIGHUP)
        if nohup:
            before = steps()
            wait_until(process, lambda: steps() > before + 100)
            process.terminate()
        assert process.wait(DEADLINE_S) == 75
    assert tensors(tmp_path / "run")["global_step"] == logged(tmp_path / "run")[-1]["step"]


@pytest.mark.slow
@pytest.mark.parametrize("stuck", ["train", "eval"])
def test_sigterm_saves_a_run_whose_input_never_comes(tmp_path, stuck):
    """During an evaluation the model has the averages as its weights, and those must not be saved in their place."""
    (tmp_path / "user.py").write_text(STUCK)

    def settings(folder, stuck):
        args = {"stuck": stuck, "mark": str(tmp_path / "mark")}
        return config(
            tmp_path / folder,
            model={"name": "mlp", "args": {"hidden": [], "num_classes": 2}},
            data={"factory": f"{tmp_path}/user.py:data", "batched": True, "args": args},
            train={"steps": 8, "checkpoint_every": 100, "eval_every": 4, "ema": 0.9, "monitor": "loss"},
        )

    log = tmp_path / "run/metrics.jsonl"
    with started(training(settings("run", stuck), tmp_path), stderr=subprocess.PIPE) as process:
        wait_until(process, lambda: (tmp_path / "mark").exists() and log.exists() and log.read_text().count("\n") >= 3)
        time.sleep(2)
        process.terminate()
        assert process.wait(10) == 75
        assert b"Stopped while waiting for input" in process.stderr.read()
    assert tensors(tmp_path / "run")["global_step"] == {"train": 5, "eval": 4}[stuck]
    # As commands too: the command turns oneDNN on, whose last bits are not those of this process's kernels.
    commands = (training(settings(folder, None), tmp_path) for folder in ("run", "whole"))
    resumed, whole = (json.loads(subprocess.check_output([*command, "--json"])) for command in commands)
    assert resumed == whole
    np.testing.assert_equal(tensors(tmp_path / "run"), tensors(tmp_path / "whole"))
