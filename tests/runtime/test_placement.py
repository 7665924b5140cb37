"""Where a step's ops run, judged by TensorFlow's own placer on simulated GPUs, with soft placement off."""

import collections
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.simulated_gpus import real_placer


def gpus(count):
    return [f"/gpu:{index}" for index in range(count)]


def step_graph(count, batch_size=16, **options):
    """A step with a table, a convolution, batch norm, two dropouts and a loss scale."""
    with tf.Graph().as_default() as graph:
        layers = [
            keras.layers.Embedding(100, 4, name="table"),
            keras.layers.Conv1D(4, 2),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.1),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(3, use_bias=False),
        ]

        @towers.tower_fn(devices=gpus(count), **options)
        def function(x, y):
            for layer in layers:
                x = layer(x, training=True)
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(y, tf.nn.dropout(x, 0.1))
            return {"loss": loss, "weight": tf.cast(y, tf.float32), "logits": x}

        with towers.pin_variables("/cpu:0"):
            optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
        inputs = [tf.compat.v1.placeholder(tf.int32, shape) for shape in ([batch_size, 3], [batch_size])]
        function.step(optimizer, *inputs)
    return graph.as_graph_def()


def devices_of(verdict, pattern):
    assert verdict["ok"], verdict["error"]
    return {device for name, device in verdict["placement"].items() if re.search(pattern, name)}


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("count", "options"),
    [
        (8, {}),
        (2, {"batch_size": None, "batch_norm": "sync"}),
        (2, {"micro_batches": 3, "global_clip_norm": 1}),
        (2, {"variable_device": gpus(2)}),
        (3, {"variable_mode": "replicated", "batch_size": 2}),
    ],
    ids=str,
)
def test_each_tower_runs_forward_and_backward_on_its_own_gpu(count, options):
    verdict = real_placer(step_graph(count, **options), count)
    for index in range(min(count, options.get("batch_size") or count)):
        assert devices_of(verdict, rf"tower_{index}/.*/convolution$") == {f"/device:GPU:{index}"}
        assert devices_of(verdict, rf"tower_{index}/.*/Conv2DBackpropFilter$") == {f"/device:GPU:{index}"}


def test_central_variables_their_update_and_lookups_stay_on_the_cpu():
    verdict = real_placer(step_graph(2), 2)
    assert devices_of(verdict, r"ResourceGather") == devices_of(verdict, r"update/.*Assign") == {"/device:CPU:0"}


def test_replicated_towers_all_reduce_with_nccl_and_update_their_own_copies():
    graph = step_graph(4, variable_mode="auto", all_reduce="nccl")
    verdict = real_placer(graph, 4)
    everywhere = {f"/device:GPU:{index}" for index in range(4)}
    reductions = [
        node for function in graph.library.function for node in function.node_def if node.op == "CollectiveReduceV2"
    ]

    assert devices_of(verdict, r"CollectiveReduceV2") == everywhere
    assert devices_of(verdict, r"update/.*ResourceApplyAdam") == everywhere
    assert {node.attr["communication_hint"].s for node in reductions} == {b"nccl"}
    assert collections.Counter(node.device for node in reductions) == dict.fromkeys(everywhere, len(reductions) / 4)


def test_an_input_that_two_stages_use_is_sent_once():
    with tf.Graph().as_default() as graph, tf.device("/cpu:0"):
        w, x = tf.Variable(tf.ones([1000, 1])), tf.compat.v1.placeholder(tf.float32, [2, 1000])
        towers.tower_fn(lambda x: tf.nn.dropout(x @ w, 0.5), devices=gpus(2)).gradients(x)
    received = [
        each.bytes
        for each in towers.plan(graph.as_graph_def(add_shapes=True), 2).transfers
        if each.destination.endswith("GPU:1")
    ]
    assert sum(received) == pytest.approx(2 * 4000, abs=100)


@pytest.mark.parametrize(("mode", "home"), [("replicated", "/device:GPU:0"), ("auto", "/device:CPU:0")])
def test_one_gpu_keeps_its_variables_but_auto_is_central_in_a_graph(mode, home):
    verdict = real_placer(step_graph(1, variable_mode=mode), 1)
    assert devices_of(verdict, r"/kernel$") == {home}


@pytest.mark.parametrize("mode", ["central", "replicated"])
def test_a_table_never_reaches_a_tower(mode):
    table = keras.layers.Embedding(1234, 2)
    model = keras.Sequential([keras.Input((1,), dtype="int32"), table, keras.layers.Dense(1)])
    function, optimizer = (
        towers.tower_fn(model, devices=["/cpu:0", "/cpu:1"], variable_mode=mode),
        keras.optimizers.SGD(),
    )
    graph = tf.function(lambda x: function.step(optimizer, x).loss).get_concrete_function(np.ones((4, 1), "i")).graph

    nodes = [node for each in graph.as_graph_def(add_shapes=True).library.function for node in each.node_def]
    shapes = [[dim.size for dim in shape.dim] for node in nodes for shape in node.attr["_output_shapes"].list.shape]
    assert [2, 1, 2] in shapes
    assert [1234, 2] not in shapes


def test_xla_really_compiles_each_tower():
    for xla, expected in ((True, 2), (False, 0)):
        graph = step_graph(2, xla=xla)
        calls = [node for function in graph.library.function for node in function.node_def if "tower_" in node.name]
        assert len({node.device for node in calls if node.attr["_XlaMustCompile"].b}) == expected
