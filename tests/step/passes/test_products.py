"""On CPUs, only a large product is fused with its bias."""

import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus


@pytest.mark.parametrize(("width", "is_fused"), [(64, False), (4096, True)])
def test_what_grappler_fuses(width, is_fused):
    kernel, bias, x = tf.Variable(tf.ones([3, width])), tf.Variable(tf.ones(width)), tf.ones([16, 3])
    function = towers.tower_fn(lambda x: tf.nn.bias_add(x @ kernel, bias), devices=cpus(2), xla=False)
    trace = towers.trace_placement(function, x)
    assert_close(trace.result.loss, 4)
    assert any("FusedMatMul" in op.type for op in trace.ops) == is_fused
