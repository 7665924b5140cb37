"""A first step that compiles for long says so."""

import time

import pytest
import tensorflow as tf

import towers
from tests.support.reference import cpus
from towers.runtime import progress


@pytest.mark.parametrize("xla", [True, False])
def test_only_the_first_call_of_a_compiled_step_reports(monkeypatch, caplog, xla):
    monkeypatch.setattr(progress, "_SECONDS", 0.05)

    @towers.function(devices=cpus(2), xla=xla)
    def step(x):
        tf.numpy_function(lambda: time.sleep(0.3), [], [])
        return x + 1

    step(tf.ones([4]))
    assert ("first call has run for" in caplog.text) == xla
    caplog.clear()
    step(tf.ones([4]))
    assert "first call has run for" not in caplog.text
