import gzip

import pytest
import tensorflow as tf

from tests.support.simulated_gpus import real_placer
from towers.compat.tensorflow.registry import AttrValue, NodeDef
from towers.devices import kernels

needs_cuda = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="compares with a CUDA build's registry")
DTYPES = [tf.float16, tf.bfloat16, tf.float32, tf.int8, tf.int32, tf.int64, tf.uint8, tf.bool, tf.string, tf.complex64]


def node(op, dtype):
    return NodeDef(op=op, attr={"T": AttrValue(type=dtype.as_datatype_enum)})


@needs_cuda
def test_the_shipped_table_is_current():
    current = gzip.decompress(kernels.TABLE.read_bytes()) == kernels.build_table()
    assert current, "run scripts/tools/update_kernel_table.py"


@needs_cuda
def test_a_build_without_cuda_gets_the_same_answers(monkeypatch, request):
    nodes = [node(op, dtype) for op in ("MatMul", "AddV2", "AsString", "Identity", "Sum", "Relu") for dtype in DTYPES]
    live = [kernels.has_kernel(each, "GPU") for each in nodes]
    registered = kernels._registered
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: False)
    monkeypatch.setattr(kernels, "_registered", lambda op: [k for k in registered(op) if k.device_type != "GPU"])
    kernels._shipped.cache_clear()
    request.addfinalizer(kernels._shipped.cache_clear)
    assert [kernels.has_kernel(each, "GPU") for each in nodes] == live
    assert set(live) == {True, False}


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)
def test_can_hold_variable_agrees_with_the_placer(dtype):
    with tf.Graph().as_default() as graph:
        value = tf.compat.v1.placeholder(dtype, [])
        with tf.device("/gpu:0"):
            tf.Variable(value)
    assert kernels.can_hold_variable(dtype, "GPU") == real_placer(graph.as_graph_def(), gpus=1)["ok"]
    assert kernels.can_hold_variable(dtype, "CPU")


def test_an_attribute_that_was_left_out_has_its_default():
    assert "Tidx" not in node("Sum", tf.float32).attr
    assert kernels.has_kernel(node("Sum", tf.float32), "GPU")


def test_an_unknown_op_has_no_kernel():
    assert not kernels.has_kernel(NodeDef(op="NoSuchOp"), "CPU")
