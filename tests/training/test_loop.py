"""The loop when a step's results stay on a GPU. Logical CPUs stand in for the GPUs."""

import os
import signal
import types

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.runs import config, logged, tensors
from towers.errors import RunFailedError
from towers.training import learner, pace
from towers.training.team import Team


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(learner, "results_gpu", lambda options, devices: devices[-1])


def test_nothing_is_read_between_logged_steps_and_a_signal_saves_the_latest(on_a_gpu, tmp_path, monkeypatch):
    """Each epoch of four steps ends a call, so there are several between two logged steps."""
    steps, reads, run, eager = [0], set(), learner.Learner.run, type(tf.constant(0))

    def run_and_signal(self, block, offset, size, count):
        run(self, block, offset, size, count)
        steps.append(steps[-1] + count)
        if steps[-1] == 32:
            os.kill(os.getpid(), signal.SIGTERM)

    def noting(read):
        return lambda tensor: reads.add(steps[-1]) or read(tensor)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="75"):
        patch.setattr(learner.Learner, "run", run_and_signal)
        patch.setattr(eager, "_numpy", noting(eager._numpy))
        towers.run(config(tmp_path, train={"steps": 99, "log_every": 13, "checkpoint_every": 22}))

    assert len(set(steps)) > 8 and reads == {0, 13, 22, 26, 32}
    assert [entry["step"] for entry in logged(tmp_path)] == [13, 26]
    assert tensors(tmp_path)["global_step"] == 32


def test_towers_see_the_averages_in_an_evaluation_and_only_there(tmp_path):
    for mode in ("central", "replicated"):
        train = {"steps": 4, "ema": 0.9, "eval_every": 2}
        towers.run(config(tmp_path / mode, step={"variable_mode": mode}, train=train, optimizer={"learning_rate": 0.1}))
    central, replicated = (
        [(entry["loss"], entry.get("eval", entry)["loss"]) for entry in logged(tmp_path / mode)]
        for mode in ("central", "replicated")
    )
    np.testing.assert_allclose(replicated, central, rtol=1e-5)


def data(split, bad):
    inputs = np.ones((80, 2), "f")
    inputs[5 : 5 + bad] = np.nan
    return tf.data.Dataset.from_tensor_slices((inputs, np.zeros(80, "int64"))) if split == "train" else None


def test_fifty_failures_stop_the_run_though_they_end_before_the_next_logged_step(on_a_gpu, tmp_path):
    settings = config(
        tmp_path,
        data={"factory": f"{__file__}:data", "args": {"bad": 50}},
        train={"batch_size": 1, "steps": 80, "log_every": 70, "checkpoint_every": 70},
    )
    with pytest.raises(RunFailedError, match="has not been finite since step 6"):
        towers.run(settings)
    assert not list(tmp_path.glob("checkpoints/ckpt-*"))


class FakeGpu:
    """A clock, and a GPU that works off its queue while the host goes on."""

    def __init__(self, monkeypatch):
        self.now = self.busy_until = self.furthest_behind = 0.0
        monkeypatch.setattr(pace, "time", types.SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(pace, "wait_for_gpus", lambda gpus: setattr(self, "now", max(self.now, self.busy_until)))

    def queue(self, seconds):
        self.busy_until = max(self.now, self.busy_until) + seconds
        self.furthest_behind = max(self.furthest_behind, self.busy_until - self.now)


@pytest.mark.parametrize(("input_seconds", "is_starved"), [(0, False), (0.004, False), (0.03, True)])
def test_the_host_stays_half_a_second_ahead_and_times_the_gpus(monkeypatch, input_seconds, is_starved):
    gpu, paced = FakeGpu(monkeypatch), pace.Pace(["/gpu:0"], Team())
    for _ in range(500):
        with paced.waiting_for_input():
            gpu.now += input_seconds
        with paced.stepping(1, batch_size=8):
            gpu.queue(0.01)
        if not paced.steps_left:
            paced.catch_up()
    paced.catch_up()

    meter = paced.take()
    assert (meter.examples, meter.seconds) == (4000, pytest.approx(gpu.busy_until))
    assert gpu.furthest_behind < 0.51 and (is_starved or gpu.furthest_behind > 0.25)
    assert meter.waiting / meter.seconds > 0.5 if is_starved else meter.waiting / meter.seconds < 0.02
