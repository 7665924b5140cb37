"""Two workers of four simulated GPUs each. Bytes are multiples of the gradients'."""

import functools

import numpy as np
import pytest

from tests.support.clusters import Tasks, checks
from tests.support.running_gpus import command

FIRST = ("function:replicated:auto", "parallelize:central:auto")
SECOND = (
    "function:sharded:auto",
    "tower_fn:replicated:auto",
    "tower_fn:central:auto",
    "tower_fn:sharded:auto",
    "tower_fn:replicated:nccl",
)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    @functools.cache
    def run(cases):
        started = command(4, "tests.support.gpu_worker_program", *cases)
        with Tasks(started["args"], tmp_path_factory.mktemp("gpus"), workers=2, environ=started["env"]) as tasks:
            assert tasks.statuses() == [0, 0], tasks.logs
            return list(map(checks, tasks.logs))

    return lambda case: [worker[case] for worker in run(FIRST if case in FIRST else SECOND)]


@pytest.mark.slow
@pytest.mark.parametrize("case", [*FIRST, *SECOND[:-1]])
def test_the_gpus_share_the_reduction_and_the_host_sees_each_byte_once(found, case):
    for worker in found(case):
        assert worker["error"] < 1e-5
        assert sum(worker["to_host"]) == pytest.approx(1, abs=0.02)
        assert sum(worker["from_host"]) == pytest.approx(1, abs=0.02)
        moved = np.sum([worker[name] for name in ("to_host", "from_host", "between_gpus")], 0)
        assert moved.max() <= 1.5 * moved.min()


@pytest.mark.slow
def test_nccl_between_the_gpus_of_two_workers_gives_one_devices_weights(found):
    """TensorFlow's ring stands in for NCCL, so the bytes say nothing."""
    assert all(worker["error"] < 1e-5 for worker in found(SECOND[-1]))
