"""Two real workers of two towers each run tests/support/cluster_program.py, and then one is killed."""

import signal
import sys

import pytest
import tensorflow as tf

import towers
from tests.support.clusters import PROGRAM, Tasks, checks, free_addresses


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with Tasks([*PROGRAM, "kill"], tmp_path_factory.mktemp("workers"), workers=2) as tasks:
        tasks.statuses()
        yield tasks


@pytest.mark.slow
@pytest.mark.every_commit
@pytest.mark.parametrize(
    "name",
    [
        "weighted_uneven_and_empty_shards",
        "sparse_gradients_stay_sparse",
        "sync_batch_norm_and_all_gather",
        "outputs_and_numbers_are_those_of_the_global_batch",
        "primitives_use_the_servers",
        "workers_with_three_and_four_batches",
        "large_buckets_travel_side_by_side",
        "collectives_do_not_grow_with_the_variables",
        "unlike_workers_are_refused",
    ],
)
def test_on_every_worker(job, name):
    for log in job.logs:
        assert name in checks(log), log
        assert checks(log)[name]["error"] is None, checks(log)[name]["error"]


@pytest.mark.slow
@pytest.mark.every_commit
def test_a_killed_worker_is_named_long_before_the_timeout(job):
    assert job.statuses() == [1, -signal.SIGKILL]
    lost = checks(job.logs[0])["lost"]
    assert lost["error"].startswith(f"/job:worker/task:1 at {job.addresses[1]} has ended")
    assert lost["seconds"] < 30


@pytest.mark.slow
def test_a_worker_that_never_starts_is_named(tmp_path):
    command = [sys.executable, "-m", "towers", "train", "--config", "digits", "--set", "train.timeout_s=1"]
    with Tasks(command, tmp_path, workers=2, absent=[1]) as tasks:
        assert tasks.statuses() == [1]
    assert f"error: /job:worker/task:1 at {tasks.addresses[1]} did not start within 1 s." in tasks.logs[0]
    assert not (tmp_path / "runs").exists()


def test_joining_after_the_start_is_refused(monkeypatch):
    tf.constant(1)
    first, second = free_addresses(2)
    jobs = f'"cluster": {{"worker": ["{first}", "{second}"]}}'
    monkeypatch.setenv("TF_CONFIG", f'{{{jobs}, "task": {{"type": "worker", "index": 0}}}}')
    with pytest.raises(towers.TowersError, match="already started"):
        towers.join_cluster()


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "5", None])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(towers.TowersError, match="timeout_s"):
        towers.join_cluster(timeout_s=timeout)
