import json

import pytest
import tensorflow as tf

import towers
from towers.cli import main


@pytest.fixture(scope="module")
def graph():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2, 2], name="x")
        tf.matmul(x, x, name="product")
        with tf.device("/cpu:0"):
            weight = tf.Variable(1.0, name="weight")
        with tf.device("/gpu:1"):
            tf.raw_ops.ReadVariableOp(resource=weight.handle, dtype=tf.float32, name="read")
            square = tf.function(lambda x: tf.square(x, name="inner"))(x)
            tf.function(lambda x: tf.square(x, name="compiled"), jit_compile=True)(x)
            tf.strings.as_string(x, name="text")
        tf.raw_ops.Shape(input=tf.negative(square), name="shape")
        five = tf.constant(5.0, name="five")
        with tf.device("/gpu:1"):
            tf.exp(five)
    return graph.as_graph_def()


@pytest.mark.parametrize(
    ("node", "device", "words"),
    [
        ("product", "GPU:0", ["has no device stored", "takes the first, /device:GPU:0"]),
        ("product:0", "GPU:0", ["'product' (MatMul)"]),
        ("read", "CPU:0", ["asks for /device:GPU:1", "takes a resource or reference from 'weight'", "overrides"]),
        ("inner", "GPU:1", ["'PartitionedCall/inner'", "in function __inference", "takes /device:GPU:1 from the call"]),
        ("text", "CPU:0", ["no GPU kernel for AsString", "soft placement moves it"]),
        ("shape", "GPU:0", ["joins that input"]),
        ("five", "GPU:1", ["joins the nodes that read it"]),
    ],
)
def test_reasons(graph, node, device, words):
    explanation = towers.explain(graph, node, 2, soft=True)
    assert explanation.device == f"/device:{device}"
    for expected in words:
        assert expected in " ".join(explanation.reasons)


@pytest.mark.parametrize(
    ("node", "message"),
    [("prodcut", "Did you mean 'product'"), ("inenr", "'PartitionedCall/inner'"), ("compiled", "not inlined")],
)
def test_a_name_that_is_not_in_the_plan(graph, node, message):
    with pytest.raises(towers.TowersError, match=message):
        towers.explain(graph, node)


def test_the_command_exits_1_for_a_node_that_cannot_be_placed(graph, tmp_path, capsys):
    model = tmp_path / "graph.pbtxt"
    model.write_text(str(graph))
    assert main(["explain", str(model), "text", "--gpus", "2", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["device"] is None
    assert "no GPU kernel for AsString" in report["reasons"][-1]
    assert main(["explain", str(model), "product", "--gpus", "2"]) == 0
    assert "would refuse this graph all the same, over 'text'" in capsys.readouterr().out
