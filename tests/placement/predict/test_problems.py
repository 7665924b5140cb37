import json

import pytest
import tensorflow as tf

import towers
from tests.support.simulated_gpus import real_placer
from towers.cli import main

v1 = tf.compat.v1


def problems(graph_def, gpus=2, soft=False):
    found = towers.plan(graph_def, gpus, soft=soft).problems
    assert real_placer(graph_def, gpus, soft)["ok"] == (not found)
    return {problem.node: problem for problem in found}


def colocate(graph_def, name, other):
    next(node for node in graph_def.node if node.name == name).attr["_class"].list.s.append(f"loc:@{other}".encode())


@pytest.fixture(scope="module")
def no_kernels():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [], name="x")
        with tf.device("/gpu:0"):
            tf.Variable(0, name="counter").assign_add(1)
            tf.strings.as_string(x, name="text")
            v1.summary.scalar("loss", x)
        with tf.device("/gpu:2"):
            tf.square(tf.square(x, name="far"))
            tf.strings.as_string(x, name="far_text")
    return graph.as_graph_def()


def test_each_missing_kernel_is_named_apart_from_the_missing_device(no_kernels):
    found = problems(no_kernels)
    assert {node: problem.kind for node, problem in found.items()} == {
        "far": "no_such_device",
        **dict.fromkeys(["counter", "text", "loss", "loss/tags", "far_text"], "no_kernel"),
    }
    assert found["far"].nodes == ("far", "Square", "far_text")
    assert "GPU:0 to GPU:1" in found["far"].message
    assert "no GPU kernel for int32 variables" in found["counter"].message
    assert "int64" in found["counter"].fix


def test_what_soft_placement_would_move(no_kernels):
    plan = towers.plan(no_kernels, 2)
    moved = {move.node: (move.requested, move.device) for move in plan.moved}
    assert plan.ok_if_soft
    assert moved["far"] == ("/device:GPU:2", "/device:GPU:0")
    assert moved["counter"] == moved["text"] == ("/device:GPU:0", "/device:CPU:0")
    assert "x" not in moved


def test_an_op_that_follows_its_variable_is_not_a_soft_move():
    with tf.Graph().as_default() as graph:
        with tf.device("/cpu:0"):
            weight = tf.Variable(1.0)
        with tf.device("/gpu:0"):
            tf.strings.as_string(weight, name="text")
    assert [move.node for move in towers.plan(graph).moved] == ["text"]


def test_a_variable_colocated_with_a_cpu_only_op():
    with tf.Graph().as_default() as graph:
        with tf.device("/gpu:1"):
            weight = tf.Variable(1.0, name="weight")
        tf.strings.as_string(
            tf.raw_ops.ReadVariableOp(resource=weight.handle, dtype=tf.float32, name="read"), name="text"
        )
    graph_def = graph.as_graph_def()
    colocate(graph_def, "text", "read")
    [problem] = problems(graph_def).values()
    assert (problem.kind, problem.node) == ("colocation", "text")
    assert problem.chain == (
        "'text' is colocated (_class) with 'read'",
        "'read' takes a resource or reference from 'weight'",
    )
    assert towers.plan(graph_def, 2, soft=True).variable_bytes == {"/device:CPU:0": 4}


def test_a_group_that_spans_two_devices():
    with tf.Graph().as_default() as graph:
        for name, device in [("a", "/gpu:0"), ("between", ""), ("b", "/gpu:1")]:
            with tf.device(device):
                tf.no_op(name)
    graph_def = graph.as_graph_def()
    colocate(graph_def, "between", "a")
    colocate(graph_def, "b", "between")
    [problem] = problems(graph_def).values()
    assert problem.message == "'b' asks for /device:GPU:1 and 'a' for /device:GPU:0, but they must share a device."
    assert problem.chain == ("'b' is colocated (_class) with 'between'", "'between' is colocated (_class) with 'a'")
    assert not problems(graph_def, soft=True)


def test_a_conflict_through_a_call_names_the_stored_nodes():
    with tf.Graph().as_default() as graph:
        with tf.device("/cpu:0"):
            weight = tf.Variable(1.0, name="weight")
        with tf.device("/gpu:0"):
            read = tf.raw_ops.ReadVariableOp(resource=weight.handle, dtype=tf.float32, name="read")
            tf.function(lambda x: x + 1)(read)
    [problem] = problems(graph.as_graph_def()).values()
    assert problem.message.startswith("'read' asks for /device:GPU:0 and 'weight' for /device:CPU:0")


def test_soft_placement_cannot_join_variables_on_two_devices():
    with tf.Graph().as_default() as graph:
        with tf.device("/gpu:0"):
            weight = tf.Variable(1.0, name="weight")
        with tf.device("/gpu:1"):
            slot = tf.Variable(1.0, name="slot")
        tf.raw_ops.ResourceApplyAdagrad(var=weight.handle, accum=slot.handle, lr=0.1, grad=1.0, name="update")
    [problem] = problems(graph.as_graph_def(), soft=True).values()
    assert problem.nodes == ("weight", "slot")
    assert "'update' takes a resource or reference from 'slot'" in problem.chain


def test_a_gpu_only_op_tied_to_a_cpu_only_op():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [])
        tf.raw_ops.NcclAllReduce(input=x, reduction="sum", num_devices=1, shared_name="s", name="nccl")
        tf.strings.as_string(x, name="text")
    graph_def = graph.as_graph_def()
    colocate(graph_def, "text", "nccl")
    assert "'text' runs only on a CPU and 'nccl' only on a GPU" in problems(graph_def)["text"].message
    assert not problems(graph_def, soft=True)
    assert "No device can run 'nccl'" in problems(graph_def, gpus=0, soft=True)["nccl"].message


@pytest.mark.parametrize(
    ("node", "kind", "words"),
    [
        ({"op": "NoOp", "attr": {"_class": {"list": {"s": [b"loc:@gone"]}}}}, "dangling_colocation", "'gone'"),
        ({"op": "NoOp", "device": "/job:ps/task:0"}, "no_such_device", "place --clear"),
        ({"op": "NoOp", "device": "first gpu"}, "bad_device_name", "'first gpu'"),
        ({"op": "MyOp"}, "unknown_op", "load_op_library"),
    ],
)
def test_problems_that_soft_placement_does_not_cure(node, kind, words):
    [problem] = problems(v1.GraphDef(node=[{"name": "a", **node}]), soft=True).values()
    assert (problem.kind, problem.node) == (kind, "a")
    assert words in problem.message + problem.fix


def test_the_command(no_kernels, tmp_path, capsys):
    model = tmp_path / "graph.pb"
    model.write_bytes(no_kernels.SerializeToString())
    assert main(["plan", str(model), "--gpus", "2"]) == 1
    assert "On 2 GPUs, without soft placement: 6 problems." in capsys.readouterr().out
    assert main(["plan", str(model), "--gpus", "2", "--soft", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["problems"], report["placement"]["far"]) == (True, [], "/device:GPU:0")
    for wrong in ([], [str(model), "--config", "digits"], [str(model), "--gpus=-1"], [str(model), "--memory", "1GB"]):
        assert main(["plan", *wrong]) == 2
