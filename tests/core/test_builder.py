import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus

v1 = tf.compat.v1


@pytest.fixture
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


@pytest.fixture
def session(graph):
    with v1.Session(config=towers.session_config()) as session:
        yield session


@pytest.fixture
def slim():
    return towers.load_slim()


def names(variables):
    return [variable.op.name for variable in variables]


@pytest.mark.parametrize("seed", range(10))
def test_any_nest_is_split_in_order(seed):
    size, count = np.random.default_rng(seed).integers(1, [20, 9])
    x = np.arange(size * 2).reshape(size, 2)

    def tower(features, scalar, text):
        current = towers.current_tower()
        return (
            features["x"],
            scalar,
            text,
            (current.count, current.index, current.size, current.offset, current.batch_size),
        )

    built = towers.build_towers(tower, ({"x": x}, tf.constant(7), "whole"), cpus(count))

    offset = 0
    for index, (each, rows) in enumerate(zip(built, np.array_split(x, count), strict=True)):
        np.testing.assert_array_equal(each.outputs[0], rows)
        assert each.outputs[1:] == (7, "whole", (count, index, len(rows), offset, size))
        assert (each.index, each.device, each.scope, each.size) == (
            index,
            f"/device:CPU:{index}",
            f"tower_{index}/",
            len(rows),
        )
        offset += len(rows)


def test_an_unknown_batch_is_split_and_checked_when_it_runs(session):
    x, y = v1.placeholder(tf.int32, [None]), v1.placeholder(tf.int32, [None])
    outputs = [tower.outputs for tower in towers.build_towers(tf.add, (x, y), cpus(3))]

    assert [list(part) for part in session.run(outputs, {x: [1, 2, 3, 4], y: [0] * 4})] == [[1, 2], [3], [4]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ in length"):
        session.run(outputs, {x: [1, 2, 3], y: [0] * 4})


@pytest.mark.parametrize(
    ("inputs", "devices", "message"),
    [
        ((np.ones(3), np.ones((4, 2))), cpus(2), r"differ in length.*\(3,\), \(4, 2\)"),
        (([1.0, 2.0],), cpus(2), "nothing to split"),
        (np.ones(3), cpus(2), r"Write \(inputs,\)"),
        ((tf.ragged.constant([[1], []]),), cpus(2), "Cannot split a RaggedTensor"),
        ((np.ones(3),), [], "devices is an empty list"),
        ((np.ones(3),), ["gpu0"], "not a device name"),
        ((np.ones(3),), ["/gpu:0"], "GPU:0"),
    ],
)
def test_bad_input(inputs, devices, message):
    with pytest.raises(towers.TowersError, match=message):
        towers.build_towers(lambda *shard: None, inputs, devices)


def test_a_tower_sees_no_other_towers_losses(session):
    def tower(x):
        v1.losses.add_loss(tf.identity(x[0], "loss"))
        return v1.losses.get_total_loss()

    built = towers.build_towers(tower, (np.arange(11, dtype="f"),), ["/cpu:0"] * 11)

    assert session.run([each.outputs for each in built]) == list(range(11))
    assert session.run(v1.losses.get_losses(built[1].scope)) == [1]
    assert len(v1.losses.get_losses()) == 11


@pytest.mark.parametrize("count", [1, 2, 4])
def test_every_tower_sees_each_penalty_once(session, slim, count):
    v1.get_variable("outside", initializer=1.0, regularizer=lambda v: 100 * v)

    def tower(x):
        v1.get_variable("own", initializer=1.0, regularizer=lambda v: 10 * v)
        for _ in range(2):
            ones = tf.ones_initializer()
            slim.fully_connected(
                x, 1, weights_initializer=ones, weights_regularizer=tf.reduce_sum, scope="layer", reuse=v1.AUTO_REUSE
            )
        return v1.losses.get_regularization_loss()

    built = towers.build_towers(tower, (np.ones((4, 1), "f"),), cpus(count))
    session.run(v1.global_variables_initializer())

    assert session.run([*(each.outputs for each in built), v1.losses.get_regularization_loss()]) == [111] * (count + 1)


def test_unnamed_layers_have_one_towers_names_and_slots(slim):
    def variables_with(count):
        with tf.Graph().as_default():
            optimizer = v1.train.AdamOptimizer()

            def tower(x):
                return optimizer.compute_gradients(slim.fully_connected(slim.fully_connected(x, 2), 1))

            built = towers.build_towers(tower, (np.ones((3, 2), "f"),), cpus(count))
            optimizer.apply_gradients(towers.average_gradients(each.outputs for each in built))
            assert not v1.get_variable_scope().reuse
            slim.fully_connected(tf.ones([1, 1]), 1)
            return names(v1.global_variables())

    assert variables_with(3) == variables_with(1)
    assert {"fully_connected_1/weights/Adam", "fully_connected_2/weights"} <= set(variables_with(3))


@pytest.mark.parametrize(
    "make", [lambda index: tf.Variable(1.0, name="mine"), lambda index: v1.get_variable(f"mine{index}", [])]
)
def test_a_later_tower_may_not_make_weights(graph, make):
    with pytest.raises(towers.TowersError, match=r"Tower 1 made a new trainable variable, '.*mine"):
        towers.build_towers(lambda x: make(tf.get_static_value(towers.current_tower().index)), (np.ones(2),), cpus(2))


def test_an_eager_loop_keeps_its_slim_variables(slim):
    def tower(x):
        return slim.fully_connected(x, 3, activation_fn=None)

    first, second = (towers.build_towers(tower, (np.ones((2, 2), "f"),), cpus(2)) for _ in range(2))
    assert_close([first[1].outputs, second[0].outputs], [first[0].outputs] * 2)


def test_each_tower_runs_its_own_backward_pass(graph, slim):
    optimizer = v1.train.MomentumOptimizer(0.1, 0.9)
    tower = lambda x: optimizer.compute_gradients(slim.fully_connected(x, 1))  # noqa: E731
    built = towers.build_towers(tower, (np.ones((2, 2), "f"),), ["/gpu:0", "GPU:1"], variable_device="/cpu:0")
    pairs = towers.average_gradients([each.outputs for each in built])
    optimizer.apply_gradients(pairs)

    for each in built:
        backward = [op for op in graph.get_operations() if op.name.startswith(f"{each.scope}gradients")]
        assert {op.device for op in backward} == {f"/device:GPU:{each.index}"}
    assert len(v1.global_variables()) == 4
    assert {item.device for item in [*v1.global_variables(), *(gradient for gradient, _ in pairs)]} == {"/device:CPU:0"}


def test_batch_norm_has_its_update_ops_in_each_tower(graph, slim):
    def tower(x):
        return slim.fully_connected(slim.batch_norm(x), 1)

    built = towers.build_towers(tower, (np.ones((8, 4), "f"),), [f"/gpu:{index}" for index in range(4)])

    assert [variable.device for variable in v1.global_variables()] == ["/device:CPU:0"] * 5
    assert [len(each.update_ops) for each in built] == [2] * 4
    assert v1.get_collection(v1.GraphKeys.UPDATE_OPS) == [op for each in built for op in each.update_ops]


@pytest.mark.parametrize("library", ["keras", "slim"])
def test_empty_towers_leave_a_graphs_statistics_alone(session, slim, library):
    layer, x = keras.layers.BatchNormalization(momentum=0.9), v1.placeholder(tf.float32, [None, 2, 1])
    tower = (lambda x: layer(x, training=True)) if library == "keras" else lambda x: slim.batch_norm(x, decay=0.9)
    built = towers.build_towers(tower, (x,), cpus(4))
    session.run(v1.global_variables_initializer())

    for each in built:
        session.run(each.update_ops, {x: [[[8.0], [12.0]]]})

    assert_close(session.run([v for v in v1.global_variables() if "moving" in v.name]), [[1.0], [1.3]])


def test_empty_towers_leave_eager_statistics_alone():
    layer = keras.layers.BatchNormalization(momentum=0.9)
    towers.build_towers(lambda x: layer(x, training=True), (np.array([[[8], [12]]], "f"),), cpus(4))
    assert_close((layer.moving_mean, layer.moving_variance), ([1.0], [1.3]))


def test_summaries_come_once_and_from_the_cpu(graph):
    towers.build_towers(lambda x: v1.summary.scalar("loss", x[0]), (np.ones(3),), ["/gpu:0", "/gpu:1", "/gpu:2"])
    summaries = v1.get_collection(v1.GraphKeys.SUMMARIES)
    assert [(summary.op.name, summary.device) for summary in summaries] == [("tower_0/loss", "/device:CPU:0")]


def test_python_control_flow_works_inside_a_function():
    def tower(x):
        return x if tf.reduce_sum(x) > 0 else -x

    run = tf.function(lambda x: [each.outputs for each in towers.build_towers(tower, (x,), cpus(2))])
    assert_close(run(tf.constant([1.0, -2.0])), [[1], [2]])


def test_the_current_tower_exists_only_in_a_tower():
    with pytest.raises(towers.TowersError, match="no current tower"):
        towers.current_tower()
    with pytest.raises(towers.TowersError, match="Decorate the function with"):
        towers.build_towers(lambda x: towers.current_tower().all_sum(x), (np.ones(2),), cpus(2))
