"""What goes wrong for people who train on several GPUs, each with its right result."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus


def on(count, **options):
    return towers.tower_fn(devices=cpus(count), **{"xla": False, **options})


def column(*values):
    return np.array(values, "f")[:, None]


def sgd(**arguments):
    return keras.optimizers.SGD(1.0, **arguments)


@pytest.mark.parametrize(("size", "count"), [(7, 4), (3, 2)])
def test_uneven_batch_keeps_the_order_of_its_outputs(size, count):
    w, x = tf.Variable(2.0), np.arange(size, dtype="f")

    @on(count)
    def function(x):
        tower = towers.current_tower()
        where = tf.fill([x.shape[0]], tower.index), tf.range(tower.size) + tower.offset
        return {"loss": (w * x) ** 2, "x": x, "where": where, "size": tower.size, "mean": tf.reduce_mean(x)}

    result = function.step(sgd(), x)

    assert_close((result.loss, w), (np.mean(4 * x**2), 2 - np.mean(4 * x**2)))
    tower_indices = np.concatenate([[n] * len(shard) for n, shard in enumerate(np.array_split(x, count))])
    assert_close(result.outputs, {"x": x, "where": (tower_indices, x), "size": size, "mean": x.mean()})


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_empty_towers_change_nothing(is_dynamic, micro_batches):
    def make():
        ones = keras.initializers.Constant(0.5)
        layers = [keras.layers.BatchNormalization(momentum=0.9), keras.layers.Dense(1, kernel_initializer=ones)]
        return keras.Sequential([keras.Input((3, 2)), *layers])

    model, plain, x = make(), make(), np.arange(6, dtype="f").reshape(1, 3, 2)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(plain(x, training=True) ** 2)
    sgd().apply(tape.gradient(loss, plain.trainable_variables), plain.trainable_variables)

    function = on(4, micro_batches=micro_batches)(lambda x: tf.reshape(model(x, training=True) ** 2, [len(x), -1]))
    optimizer = sgd()
    step = tf.function(lambda x: function.step(optimizer, x), input_signature=[tf.TensorSpec([None, 3, 2])])
    result = step(x) if is_dynamic else function.step(optimizer, x)

    assert_close((result.loss, model.weights), (loss, plain.weights))


def test_a_batch_of_no_examples_is_skipped():
    w = tf.Variable(1.0)
    result = on(2)(lambda x: w * x).step(sgd(), np.zeros(0, "f"))
    assert result.skipped and result.weight == 0 and w == 1


def test_reported_loss_is_the_mean():
    assert on(2)(tf.reduce_mean)(column(1, 1, 3, 3)).loss == 2


@pytest.mark.parametrize("as_scalar", [False, True])
@pytest.mark.parametrize("tokens", [(9, 1), (9, 0)])
def test_token_weights(as_scalar, tokens):
    w, x = tf.Variable(1.0), np.arange(20, dtype="f").reshape(2, 10)
    mask = (np.arange(10) < np.array(tokens)[:, None]).astype("f")

    @on(2)
    def function(x, mask):
        if as_scalar:
            return {"loss": tf.reduce_sum(w * x * mask) / tf.reduce_sum(mask), "weight": tf.reduce_sum(mask)}
        return {"loss": w * x, "weight": mask}

    result, mean = function.step(sgd(), x, mask), x[mask > 0].mean()

    assert_close((result.loss, result.weight, w), (mean, sum(tokens), 1 - mean))


def test_no_weight_at_all_skips_the_update():
    w, optimizer, steps = tf.Variable(1.0), sgd(), tf.Variable(0, dtype=tf.int64)
    function = on(2)(lambda x, weight: {"loss": w * x, "weight": weight, "regularization": w**2})

    assert function.step(optimizer, np.ones(2, "f"), np.zeros(2, "f"), global_step=steps).skipped
    assert (w, int(optimizer.iterations), steps) == (1, 0, 0)
    assert not function.step(optimizer, np.ones(2, "f"), np.ones(2, "f"), global_step=steps).skipped
    assert (w, int(optimizer.iterations), steps) == (-2, 1, 1)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_weight_decay_counts_once(count):
    layer = keras.layers.Dense(
        1, use_bias=False, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(0.1)
    )
    function = on(count)(lambda x: {"loss": 0 * layer(x), "regularization": sum(layer.losses)})
    assert_close((function.step(sgd(), column(1, 2, 3, 4, 5)).loss, layer.kernel), (0.1, [[0.8]]))


@pytest.mark.parametrize("mode", ["central", "replicated"])
@pytest.mark.parametrize("clip", ["global_clip_norm", "clipnorm", "global_clipnorm"])
def test_clipping_comes_after_the_mean(clip, mode):
    w, is_ours = tf.Variable(0.0), clip == "global_clip_norm"
    function = on(2, variable_mode=mode, **{clip: 1} if is_ours else {})(lambda x: w * x)
    optimizer = sgd(**{} if is_ours else {clip: 1})

    function.step(optimizer, column(10, -8))
    assert_close(w, -1)
    assert_close((function.step(optimizer, column(10, 2)).grad_norm, w), (6, -2))


def test_missing_gradients():
    always, sometimes, never, unused = (tf.Variable(1.0) for _ in range(4))

    @on(2)
    def function(x):
        loss = always * x
        if towers.current_tower().index == 0:
            loss += sometimes * 4
        return {"loss": loss, "other": never * 1}

    variables = [always, sometimes, never, unused]
    pairs = function.step(sgd(weight_decay=0.25), column(1, 1), variables=variables).gradients

    assert [(gradient, variable.ref()) for gradient, variable in pairs] == [
        (gradient, variable.ref()) for gradient, variable in zip([1, 2, None, None], variables, strict=True)
    ]
    assert_close(variables, [-0.25, -1.25, 1, 1])


def test_no_gradient_at_all_is_an_error():
    w = tf.Variable(1.0, name="idle")
    with pytest.raises(towers.TowersError, match=r"no gradient for any variable \(idle\)"):
        on(2)(lambda x: x + tf.stop_gradient(w)).gradients(column(1, 2))


@pytest.mark.parametrize("options", [{}, {"global_clip_norm": 0.5}, {"micro_batches": 2}, {"xla": True}], ids=str)
def test_sparse_gradients_stay_sparse(options):
    start, rows = np.arange(10, dtype="f").reshape(5, 2), np.array([0, 1, 1, 1, 3])
    table, plain = tf.Variable(start), tf.Variable(start)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.gather(plain, rows) ** 2)
    dense = tf.clip_by_norm(tf.convert_to_tensor(tape.gradient(loss, plain)), options.get("global_clip_norm", 1e9))
    keras.optimizers.Adam(0.1, epsilon=1).apply([dense], [plain])

    function = on(2, **options)(lambda rows: tf.gather(table, rows) ** 2)
    [(gradient, _)] = function.step(keras.optimizers.Adam(0.1, epsilon=1), rows).gradients

    assert sorted(gradient.indices.numpy()) == [0, 1, 3]
    assert_close((gradient, table), (dense, plain))


def test_a_sparse_regularization_beside_weights():
    table, rows, weight = tf.Variable([1.0, 2.0, 3.0]), np.array([0, 1, 1]), np.array([1, 3, 0], "f")

    @on(2)
    def function(rows, weight):
        found = tf.gather(table, rows)
        return {"loss": found, "weight": weight, "regularization": tf.reduce_mean(found**2)}

    [(gradient, _)] = function.gradients(rows, weight).gradients

    assert isinstance(gradient, tf.IndexedSlices)
    assert_close(gradient, np.array([1 / 4 + 2 / 3, 3 / 4 + 8 / 3, 0]))


@pytest.mark.parametrize("call", ["__call__", "gradients", "step"])
@pytest.mark.parametrize("options", [{}, {"xla": True}, {"micro_batches": 2}], ids=str)
def test_local_batch_norm_is_merged_once(call, options):
    layer = keras.layers.BatchNormalization(momentum=0.9)
    function = on(2, **options)(lambda x: layer(x, training=True))
    getattr(function, call)(*[sgd()] * (call == "step"), column(0, 0, 10, 10))
    assert_close(layer.moving_mean, [0.5])


def test_overflow_skips_the_whole_step():
    layer, w = keras.layers.BatchNormalization(momentum=0.5), tf.Variable(1.0)
    optimizer = keras.optimizers.LossScaleOptimizer(sgd(), initial_scale=8.0, dynamic_growth_steps=2)
    updates = optimizer.inner_optimizer.iterations
    function = on(2)(lambda x: {"loss": w * x, "normal": layer(x, training=True)})

    assert function.step(optimizer, column(1, np.inf)).skipped
    assert_close((w, layer.moving_mean, optimizer.dynamic_scale, updates), (1, [0], 4, 0))
    assert not function.step(optimizer, column(1, 3)).skipped
    assert_close((w, layer.moving_mean, optimizer.dynamic_scale, updates), (-1, [1], 4, 1))
    function.step(optimizer, column(1, 3))
    assert_close((w, optimizer.dynamic_scale), (-3, 8))


@pytest.mark.parametrize("fixed", [False, True])
def test_loss_scaling_saves_small_half_precision_gradients(fixed):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="mixed_float16")
    function = on(2)(lambda x: tf.cast(layer(x), tf.float32) * 1e-8)
    function.step(sgd(loss_scale_factor=2.0**15) if fixed else keras.optimizers.LossScaleOptimizer(sgd()), column(1, 3))
    np.testing.assert_allclose(layer.kernel, [[-2e-8]], rtol=1e-2)


def test_a_bad_micro_batch_leaves_nothing_behind():
    w, optimizer = tf.Variable(0.0), sgd()
    function = on(2, micro_batches=2)(lambda x: w * x)
    assert function.step(optimizer, column(1, np.nan, 1, 1)).skipped
    function.step(optimizer, column(1, 2, 3, 6))
    assert_close(w, -3)


def test_summaries_are_written_once(tmp_path):
    @on(3)
    def function(x):
        tf.summary.scalar("mean", tf.reduce_mean(x), step=0)
        return x

    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        function(column(1, 2, 3))
        tf.summary.flush()

    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    assert [value.tag for event in events for value in event.summary.value] == ["mean"]
