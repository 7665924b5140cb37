"""Steps in which it would be easy to mistake a dimension for the batch, or one length for another."""

import keras
import pytest
import tensorflow as tf

import towers
from tests.support.reference import cpus
from tests.support.twins import integers, normal, same_as_tf_function

both_batches = pytest.mark.parametrize("is_open", [False, True], ids=["static", "open"])
ANY_BATCH = tf.TensorShape([None, 3])


def check(fn, is_open):
    batches = [(normal(size, 3, seed=seed),) for seed, size in enumerate([6, 4 if is_open else 6])]
    batches[0][0][0, 0], batches[1][0][0, 0] = 1, -1
    same_as_tf_function(lambda: (fn, list), batches, devices=cpus(2), is_open=is_open)


def a_branch_with_another_length(x):
    return tf.cond(x[0, 0] > 0, lambda: 2 * x, lambda: tf.ones([2, 3])) + 1


def a_branch_with_some_examples(x):
    return tf.cond(x[0, 0] > 0, lambda: 2 * x, lambda: tf.boolean_mask(x, x[:, 0] > 0)) + 1


def a_branch_of_another_rank(x):
    return tf.cond(x[0, 0] > 0, lambda: 2 * x, lambda: tf.constant(1.0))


def a_loop_that_drops_examples(x):
    return tf.while_loop(lambda _: True, lambda h: [tf.sin(h)[1:]], [x], [ANY_BATCH], maximum_iterations=2)


def a_loop_that_starts_from_one_example(x):
    return tf.while_loop(lambda _: True, lambda h: [h + x], [tf.ones([1, 3])], [ANY_BATCH], maximum_iterations=2)


def a_list_with_another_length(x):
    items = tf.TensorArray(tf.float32, 2, infer_shape=False, element_shape=ANY_BATCH)
    items = items.write(0, 2 * x).write(1, tf.ones([3, 3]))
    first, second = items.read(0), items.read(1)
    return first, second, tf.shape(first)[0] - tf.shape(second)[0]


def a_list_with_a_length_for_each_iteration(x):
    items = tf.TensorArray(tf.float32, 2, infer_shape=False, element_shape=ANY_BATCH)
    for number in tf.range(2):
        items = items.write(number, x[: number + 1])
    return tf.shape(items.read(0))[0] - tf.shape(items.read(1))[0]


def a_list_of_any_shape(x):
    items = tf.raw_ops.TensorListReserve(element_shape=-1, num_elements=1, element_dtype=tf.float32)
    items = tf.raw_ops.TensorListSetItem(input_handle=items, index=0, item=2 * x)
    return tf.raw_ops.TensorListGetItem(input_handle=items, index=0, element_shape=-1, element_dtype=tf.float32)


def a_replicated_list_from_a_loop_on_shards(x):
    items = tf.TensorArray(tf.float32, 2, element_shape=[])
    for number in tf.range(2):
        x, items = tf.sin(x), items.write(number, tf.cast(number, tf.float32) + 3)
    return x, items.stack()


def a_guarded_count_of_no_examples(x):
    count = tf.shape(tf.boolean_mask(x, x[:, 0] > 99))[0]
    return count // tf.maximum(count, 1)


def a_broadcast_open_length(x):
    one = tf.boolean_mask([1.0, 2.0], [x[0, 0] > 0, x[0, 0] < 0])
    shape = tf.cast(tf.constant([5.0, 7.0])[: tf.size(one)], tf.int32)
    stretched = tf.broadcast_to(one, tf.ensure_shape(shape, [1]))
    return tf.size(stretched) - tf.size(one), x * one[:, None]


def integers_that_wrap_around(x):
    return x + tf.cast(tf.shape(x)[1] * 1103515245 % 1000, tf.float32)


def eigenvalues_alone(x):
    return tf.linalg.eigvalsh(x[None, :, :, None] * x[None, :, None, :])


@pytest.mark.quick(11)
@both_batches
@pytest.mark.parametrize(
    "fn",
    [
        a_branch_with_another_length,
        a_branch_with_some_examples,
        a_branch_of_another_rank,
        a_loop_that_drops_examples,
        a_loop_that_starts_from_one_example,
        a_list_with_another_length,
        a_list_with_a_length_for_each_iteration,
        a_list_of_any_shape,
        a_replicated_list_from_a_loop_on_shards,
        a_guarded_count_of_no_examples,
        a_broadcast_open_length,
        integers_that_wrap_around,
        eigenvalues_alone,
    ],
)
def test_the_result_is_that_of_one_device(fn, is_open):
    check(fn, is_open)


def as_many_examples_as_a_shard(x):
    return x + tf.boolean_mask(tf.ones([4, 3]), [True, True, False, x[0, 0] < 99])


def an_index_beyond_the_batch(x):
    return tf.gather_nd(tf.tile(x, [1, 99]), [[6, 0]])


@pytest.mark.parametrize("fn", [as_many_examples_as_a_shard, an_index_beyond_the_batch])
def test_what_fails_on_one_device_still_fails(fn):
    step = towers.function(fn, devices=cpus(2), xla=False)
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.function(lambda x: step(x), [tf.TensorSpec(ANY_BATCH)], autograph=False)(normal(6, 3))


def _with_gradient(loss):
    def make():
        kernel = tf.Variable(normal(3, 64))

        def step(x, labels):
            with tf.GradientTape() as tape:
                value = tf.reduce_mean(loss(x @ kernel, labels) ** 2)
            return value, tape.gradient(value, kernel)

        return step, list

    return make


@pytest.mark.parametrize(
    "pick",
    [
        lambda logits, labels: tf.gather(logits, labels, axis=2, batch_dims=2),
        lambda logits, labels: keras.ops.take_along_axis(logits, labels[..., None], -1),
        lambda logits, labels: tf.gather_nd(logits, labels[..., None], batch_dims=2),
        lambda logits, labels: tf.math.top_k(logits, 2).values,
    ],
    ids=["gather", "take_along_axis", "gather_nd", "top_k"],
)
def test_neither_logits_nor_their_gradient_are_gathered_to_pick_a_few(pick):
    batch = normal(7, 2, 3), integers(64, 7, 2)
    step = same_as_tf_function(_with_gradient(pick), [batch])
    assert step.report(*batch).share > 0.99


def test_loops_of_tf1_functions_are_not_sharded():
    def loss(logits, labels):
        return keras.losses.CTC()(labels, logits[..., :5])

    same_as_tf_function(_with_gradient(loss), [(normal(4, 6, 3), 1 + integers(4, 4, 2))], tolerance=2e-4)
