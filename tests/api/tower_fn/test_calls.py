"""How a function under tower_fn is traced, called and refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus

v1 = tf.compat.v1
X = np.arange(1, 9, dtype="f")[:, None]


def on(count=2, **options):
    return towers.tower_fn(devices=cpus(count), **{"xla": False, **options})


def counting(shapes, count=2):
    w = tf.Variable(1.0)

    @on(count)
    def function(x, **_):
        shapes.append(tuple(x.shape))
        return w * x

    return function


@pytest.mark.parametrize("count", [2, 8])
def test_one_trace_serves_all_towers_and_steps(count):
    shapes, optimizer = [], keras.optimizers.SGD()
    function = counting(shapes, count)
    for _ in range(3):
        function.step(optimizer, X)
    assert shapes == [(8 // count, 1)]


def test_only_a_batch_size_that_keeps_changing_is_left_open():
    shapes = []
    function = counting(shapes)
    for length in range(1, 6):
        assert function(np.full((4, length), length, "f")).loss == length
    for size in (6, 8, 10, 12):
        assert function(np.ones((size, 1), "f")).loss == 1
    assert shapes == [(2, 1), (2, 2), (2, 3), (2, 4), (2, 5), (3, 1), (4, 1), (None, 1)]


def test_reduce_retracing_opens_any_length_that_changes():
    shapes = []
    function = on(reduce_retracing=True)(lambda x: shapes.append(tuple(x.shape)) or x)
    for length in range(1, 9):
        assert function(np.full((4, length), length, "f")).loss == length
    assert shapes == [(2, 1), (2, None)]


def test_keywords_and_scalars_are_replicated():
    function = on()(lambda x, scale, *, table, power: {"y": scale * tf.gather(table, x) ** power})
    for power in (1, 2):
        y = function(np.array([2, 0, 1]), np.float32(2), table=np.array([1, 2, 3], "f"), power=power).outputs["y"]
        assert_close(y, 2 * np.array([3, 1, 2]) ** power)


def test_changing_trainable_retraces():
    first, second = (keras.layers.Dense(1, use_bias=False, kernel_initializer="ones") for _ in range(2))
    first.trainable = False
    function = on()(lambda x: second(first(x)))

    assert [variable for _, variable in function.gradients(X).gradients] == [second.kernel]
    first.trainable, second.trainable = True, False
    [(gradient, variable)] = function.gradients(X).gradients
    assert variable is first.kernel
    assert_close(gradient, [[4.5]])


def test_an_assign_and_another_functions_update_are_seen():
    w = tf.Variable(1.0)
    train, score = (on()(lambda x: w * x) for _ in range(2))
    assert score(X).loss == 4.5
    w.assign(2.0)
    train.step(keras.optimizers.SGD(1 / 4.5), X)
    assert_close(score(X).loss, 4.5)


def test_keras_constraints_and_excluded_decay_hold():
    layer = keras.layers.Dense(1, kernel_initializer="ones", bias_initializer="ones", kernel_constraint="non_neg")
    optimizer = keras.optimizers.SGD(1.0, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    on()(layer).step(optimizer, X)
    assert_close(layer.weights, [[[0]], [0]])


def test_new_variables_are_pinned_and_old_ones_stay():
    with tf.device("/cpu:5"):
        old = tf.Variable(1.0)
    layer, optimizer = keras.layers.Dense(1, kernel_initializer="ones"), keras.optimizers.SGD(1.0, momentum=0.5)
    function = on(variable_device=["/cpu:3", "/cpu:4"])(lambda x: layer(x * old))

    function.step(optimizer, X)

    assert [variable.handle.device[-5:] for variable in function.variables] == ["CPU:5", "CPU:3", "CPU:4"]
    assert [slot.handle.device[-5:] for slot in optimizer.momentums] == ["CPU:5", "CPU:3", "CPU:4"]
    assert_close(function.variables, [-3.5, [[-3.5]], [-1]])


def test_a_module_can_make_its_variables_in_a_method():
    class Lazy(tf.Module):
        w = None

        @on()
        def loss(self, x):
            if self.w is None:
                self.w = tf.Variable(tf.ones(x.shape[1:]))
            return self.w * x

    one, other = Lazy(), Lazy()
    one.loss.step(keras.optimizers.SGD(1.0), X)
    assert_close((one.loss(X).loss, other.loss(X).loss), (-3.5 * 4.5, 4.5))


@pytest.mark.parametrize("in_graph", [False, True])
def test_bare_slim_has_one_set_of_variables_and_penalties(in_graph):
    slim = towers.load_slim()

    @on()
    def function(x):
        v1.get_variable("own", initializer=1.0, regularizer=lambda v: 10 * v)
        with slim.arg_scope(
            [slim.fully_connected], weights_initializer=tf.ones_initializer(), weights_regularizer=tf.reduce_sum
        ):
            x = slim.fully_connected(slim.fully_connected(x, 1), 1, scope="twice")
            x = slim.fully_connected(x, 1, scope="twice", reuse=True)
        return {"loss": 0 * x, "regularization": v1.losses.get_regularization_loss()}

    def results():
        return [(result.loss, [g for g, _ in result.gradients]) for result in map(function.gradients, (X, X[:3]))]

    if in_graph:
        with tf.Graph().as_default(), v1.Session(config=towers.session_config()) as session:
            fetches, variables = results(), function.variables
            assert (len(v1.trainable_variables()), len(slim.get_model_variables())) == (5, 4)
            session.run(v1.global_variables_initializer())
            values = session.run(fetches)
    else:
        values, variables = results(), function.variables

    expected = ["own", "fully_connected/weights", "fully_connected/biases", "twice/weights", "twice/biases"]
    assert sorted(variable.name[:-2] for variable in variables) == sorted(expected)
    for loss, gradients in values:
        assert (loss, sorted(float(np.sum(gradient)) for gradient in gradients)) == (12, [0, 0, 1, 1, 10])


def test_in_a_session_only_train_op_trains():
    with tf.Graph().as_default(), v1.Session(config=towers.session_config()) as session:
        norm, w = keras.layers.BatchNormalization(momentum=0.0), tf.Variable(1.0)
        x, scale, steps = (
            v1.placeholder(tf.float32, [None, 1]),
            v1.placeholder(tf.float32, []),
            v1.train.create_global_step(),
        )
        function = on()(lambda x: {"loss": scale * w * x, "normal": norm(x, training=True)})
        result = function.step(keras.optimizers.SGD(1.0), x, global_step=steps)
        state, feed = [w, norm.moving_mean.value, steps], {x: X, scale: 2}
        session.run(v1.global_variables_initializer())

        assert session.run(result.loss, feed) == 9
        assert_close(session.run(state), [1, [0], 0])
        assert session.run([result.loss, result.train_op], feed)[0] == 9
        assert_close(session.run(state), [-8, [4.5], 1])


@pytest.mark.parametrize("xla", [False, True])
def test_recurrent_layers_and_inner_functions(xla):
    model = keras.Sequential([keras.Input((3,), dtype="int32"), keras.layers.Embedding(5, 2), keras.layers.GRU(2)])
    x, inner = np.arange(15, dtype="i").reshape(5, 3) % 5, tf.function(model)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x))

    result = on(xla=xla)(lambda x: inner(x)).gradients(x, variables=model.trainable_variables)

    assert_close([gradient for gradient, _ in result.gradients], tape.gradient(loss, model.trainable_variables))
    assert isinstance(result.gradients[0][0], tf.IndexedSlices)


def test_strings_tables_and_python_run_beside_xla():
    w = tf.Variable(2.0)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1.0, 3.0]), 0.0)

    @on(xla=True)
    def function(words):
        doubled = tf.ensure_shape(tf.numpy_function(lambda v: v * 2, [table.lookup(words)], tf.float32), words.shape)
        return {"loss": w * doubled, "upper": tf.strings.upper(words)}

    result = function.gradients(np.array(["a", "b"]))
    assert (result.loss, result.gradients[0][0], list(result.outputs["upper"])) == (8, 4, [b"A", b"B"])


def test_assertions_still_fire():
    @on()
    def function(x):
        tf.debugging.assert_less(x, 8.0, "too large")
        return x

    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        function(X)


def test_counters_move_once_also_from_a_branch():
    calls, total = tf.Variable(0), tf.Variable(0.0, trainable=False)

    @on(4)
    def function(x):
        calls.assign_add(1)
        if calls > 1:
            total.assign_add(tf.reduce_mean(x))
        return x

    function(X), function(X)
    assert (calls, total) == (2, 4.5)


def test_prepare_trains_nothing():
    layer, optimizer = keras.layers.Dense(1, kernel_initializer="ones"), keras.optimizers.Adam()
    function = on()(layer)
    function.prepare(optimizer, X)
    assert_close((function.variables, optimizer.iterations), ([[[1]], [0]], 0))
    assert len(optimizer.variables) == 6


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("options", "normalization", "is_exact"),
    [
        ({"batch_norm": "sync"}, keras.layers.BatchNormalization, True),
        ({}, keras.layers.BatchNormalization, False),
        ({"micro_batches": 2}, keras.layers.Identity, True),
    ],
)
def test_verify_checks_the_options_of_a_model_with_noise_and_changes_nothing(options, normalization, is_exact):
    layers = [
        keras.layers.Dense(4),
        normalization(),
        keras.layers.Dropout(0.5),
        keras.layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((1,)), *layers])
    before = [variable.numpy() for variable in model.variables]

    verdict = on(3, **options)(lambda x: (model(x, training=True) + tf.random.normal(x.shape)) ** 2).verify(X)

    assert verdict.ok is is_exact and (verdict.max_error < 1e-3) is is_exact
    assert_close(model.variables, before, tolerance=0)


def test_verify_finds_a_loss_that_looks_at_its_shard():
    w = tf.Variable(1.0)
    verdict = on()(lambda x: (w * x - tf.reduce_mean(x)) ** 2).verify(X)
    assert verdict.ok is False
    assert verdict.max_error == pytest.approx(
        1 - 1.25 / 5.25, abs=0.05
    )  # The first step's error. The second adds little.


def test_running_out_of_memory_suggests_micro_batches():
    function = on()(lambda x: x + tf.reduce_max(tf.random.uniform([tf.cast(x[0, 0], tf.int64) * 2**56])))
    with pytest.raises(towers.TowersError, match=r"CPU:\d ran out of memory with a shard of 4 .* micro_batches to 2"):
        function(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"micro_batch": 2}, "Did you mean 'micro_batches'"),
        ({"micro_batches": 0}, "micro_batches=0 is not valid"),
        ({"xla": "sometimes"}, "xla='sometimes' is not valid"),
        ({"variable_device": "gpu0"}, "not a device name"),
        ({"batch_norm": "sync", "micro_batches": 2}, "global batch at once"),
        ({"seed": "1"}, "seed must be an integer"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(towers.TowersError, match=message):
        towers.tower_fn(**options)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: None, "returned no loss"),
        (lambda x: (x, x), "loss is a tuple"),
        (lambda x: tf.cast(x, tf.int32), "loss is int32"),
        (lambda x: {"loss": x, "weight": x[:, 0]}, "'weight' has shape"),
        (lambda x: {"loss": x, "regularization": x}, "must be a scalar"),
        (lambda x: {"y": x}, "has no 'loss'"),
        (lambda x: x, "no trainable variable"),
        (lambda x: keras.layers.Dense(1)(x), "Create the model once"),
    ],
)
def test_bad_functions(fn, message):
    with pytest.raises(towers.TowersError, match=message):
        on()(fn).gradients(X[:3])


def test_bad_optimizers():
    one, other = tf.Variable(1.0), tf.Variable(1.0, name="other")
    function, optimizer = on()(lambda x: one * other * x), keras.optimizers.SGD()
    with pytest.raises(towers.TowersError, match="It comes first"):
        function.step(X, X)
    function.step(optimizer, X, variables=[one])
    with pytest.raises(towers.TowersError, match="built without variable 'other'"):
        function.step(optimizer, X)


def test_reference_variables_are_refused():
    with tf.Graph().as_default():
        w = v1.Variable(1.0, name="old", use_resource=False)
        with pytest.raises(towers.TowersError, match="'old' is a reference variable"):
            on()(lambda x: w * x).gradients(X)


@pytest.mark.parametrize("wrap", [lambda fn: fn, tf.function], ids=["eager", "tf.function"])
def test_a_tape_is_refused_a_gradient_through_the_result(wrap):
    w, x = tf.Variable(2.0), tf.ones([3, 2])
    loss = towers.tower_fn(lambda x: w * x, devices=cpus(2))

    def gradient(use):
        with tf.GradientTape() as tape:
            total = use(loss(x).loss) + w * w
        return tape.gradient(total, w)

    with pytest.raises(towers.TowersError, match="stop_gradient"):
        wrap(lambda: gradient(tf.identity))()
    assert wrap(lambda: gradient(tf.stop_gradient))() == 4


def test_an_optimizer_need_not_know_a_variable_that_gets_no_gradient():
    w, total, optimizer = keras.Variable(2.0), tf.Variable(0.0), keras.optimizers.SGD(1.0)
    optimizer.build([w])

    @towers.tower_fn(devices=cpus(2))
    def loss(x):
        total.assign_add(tf.reduce_sum(x))
        return w * x

    loss.step(optimizer, tf.ones([3]))
    assert (float(w.numpy()), total.numpy()) == (1, 3)
    with pytest.raises(towers.TowersError, match=r"not its class. Write SGD\(\.\.\.\)"):
        loss.step(keras.optimizers.SGD, tf.ones([3]))


def test_a_key_that_looks_like_the_weight_is_pointed_out(caplog):
    towers.tower_fn(lambda x: {"loss": x, "weights": x}, devices=cpus(2))(tf.ones([4]))
    assert "return it as 'weight'" in caplog.text
