import gc

import pytest
import tensorflow as tf

import towers
from tests.support.reference import cpus


@pytest.fixture
def restored():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


@pytest.mark.parametrize(("first", "while_tracing"), [(700, 100_000), (0, 0), (500_000, 500_000)])
@pytest.mark.parametrize("entry_point", [towers.function, towers.tower_fn])
def test_the_collector_runs_seldom_during_a_call_and_as_before_after_one_fails(
    entry_point, first, while_tracing, restored
):
    def step(x):
        raise ValueError(f"threshold {gc.get_threshold()[0]}.")

    gc.set_threshold(first, 5)
    with pytest.raises(Exception, match=rf"threshold {while_tracing}\."):
        entry_point(step, devices=cpus(2))(tf.ones([4]))
    assert gc.get_threshold()[:2] == (first, 5)
