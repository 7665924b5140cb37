import collections

import tensorflow as tf

import towers
from towers.placement.predict.sizes import Transfer

v1 = tf.compat.v1


def two_towers(devices):
    with tf.Graph().as_default() as graph:
        with tf.device("/cpu:0"):
            weight = tf.Variable(tf.ones([4, 3]))
        losses = []
        for device in devices:
            with tf.device(device):
                x, read = tf.random.normal([2, 4]), weight.read_value()
                losses.append(tf.function(lambda x, w: tf.reduce_sum(x @ w) + tf.reduce_max(w))(x, read))
        with tf.device("/cpu:0"):
            total = tf.add_n(losses)
    return graph, total


def test_transfers_are_those_of_the_real_partitioner():
    graph, total = two_towers(["/cpu:1", "/cpu:2"])
    config, metadata = v1.ConfigProto(device_count={"CPU": 3}), v1.RunMetadata()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.MergeFrom(v1.OptimizerOptions(opt_level=-1, do_function_inlining=True))
    with graph.as_default(), v1.Session(config=config) as session:
        session.run(v1.global_variables_initializer())
        session.run(total, options=v1.RunOptions(output_partition_graphs=True), run_metadata=metadata)
    names = {"0": "/device:CPU:0", "1": "/device:GPU:0", "2": "/device:GPU:1"}
    real = collections.Counter(
        tuple(names[node.attr[end].s.decode()[-1]] for end in ("send_device", "recv_device"))
        for partition in metadata.partition_graphs
        for node in partition.node
        if node.op == "_Recv"
    )
    plan = towers.plan(two_towers(["/gpu:0", "/gpu:1"])[0], 2)
    assert {(each.source, each.destination): each.tensors for each in plan.transfers} == real
    assert Transfer("/device:CPU:0", "/device:GPU:1", tensors=1, bytes=48, unsized=0) in plan.transfers
    assert Transfer("/device:GPU:1", "/device:CPU:0", tensors=1, bytes=4, unsized=0) in plan.transfers
    assert plan.variable_bytes == {"/device:CPU:0": 48}


def test_a_tensor_of_unknown_size_is_counted_apart():
    with tf.Graph().as_default() as graph:
        with tf.device("/cpu:0"):
            rows, scale = v1.placeholder(tf.float32, [None, 4]), tf.Variable(tf.ones([4]))
        with tf.device("/gpu:0"):
            rows * scale + rows
    [transfer] = towers.plan(graph.as_graph_def()).transfers
    assert (transfer.tensors, transfer.bytes, transfer.unsized) == (2, 16, 1)
