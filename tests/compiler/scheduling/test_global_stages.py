"""With XLA the update is compiled, for any optimizer, and every replica runs the very same program."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import towers
from tests.support.counting import work_on
from tests.support.entry_points import built, dense_stack, plain_step, state_of, step_through
from tests.support.gpu_compiler import compiles_something
from tests.support.reference import assert_close, assert_replicas_equal, cpus
from tests.support.twins import normal, same_as_tf_function

pytestmark = pytest.mark.usefixtures("as_gpu")
HOST, *DEVICES = cpus(3)
BATCH = [tf.TensorSpec([6, 4])] * 2
OPTIMIZERS = {
    "everything": lambda: optimizers.LossScaleOptimizer(
        optimizers.AdamW(1e-2, epsilon=1e-3, global_clipnorm=0.1, use_ema=True), dynamic_growth_steps=2
    ),
    "accumulating": lambda: optimizers.SGD(0.1, 0.9, gradient_accumulation_steps=2),
    "scheduled": lambda: optimizers.SGD(optimizers.schedules.PiecewiseConstantDecay([1], [0.1, 0.01]), 0.9, True),
    **{
        name: getattr(optimizers, name)
        for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "Ftrl", "Lamb", "Lion", "Nadam", "RMSprop")
    },
}


def model_and_step(entry_point, name, depth=2, home=DEVICES[0], **options):
    model, optimizer = built(lambda: dense_stack(depth, 4), OPTIMIZERS[name], home)
    with towers.pin_variables(home):
        optimizer.build(model.trainable_weights)
    return model, optimizer, step_through(entry_point, model, optimizer, DEVICES, **{"xla": "auto"} | options)


@pytest.mark.parametrize(
    ("entry_point", "name", "options"),
    [
        ("function", "everything", {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *(("function", name, {}) for name in list(OPTIMIZERS)[1:]),
                *((entry_point, "everything", {}) for entry_point in ("tower_fn", "parallelize")),
                ("function", "everything", {"variable_mode": "sharded", "home": DEVICES}),
                ("function", "everything", {"variable_mode": "central"}),
            ]
        ),
    ],
    ids=str,
)
def test_a_compiled_update_gives_one_devices_weights_and_slots(entry_point, name, options):
    model, optimizer, step = model_and_step(entry_point, name, **options)
    twin = built(lambda: dense_stack(2, 4), OPTIMIZERS[name], HOST)
    plain = plain_step(*twin)
    for seed in range(5):
        x, y = normal(6, 4, seed=seed), normal(6, 4, seed=seed + 9)
        if name == "everything" and seed == 2:
            y[4] = np.inf
        step(x, y), plain(x, y)
    assert_close(state_of(model, optimizer), state_of(*twin), 2e-4)
    assert assert_replicas_equal([*model.weights, *optimizer.variables]) == (set() if options else {"CPU:2"})


@pytest.mark.parametrize("entry_point", ["function", pytest.param("tower_fn", marks=pytest.mark.slow)])
def test_the_ops_outside_xla_do_not_grow_with_the_variables(entry_point):
    few, many = (work_on(DEVICES[0], model_and_step(entry_point, "everything", n)[2], *BATCH) for n in (2, 4))
    assert many.loose == few.loose and many.loose.total() <= 40
    assert len(many.programs) == len(few.programs) <= 3


def test_a_replica_calls_the_functions_that_the_first_tower_does():
    """So all round alike, though only the first also updates a metric."""
    model, optimizer = built(lambda: dense_stack(2, 4), optimizers.Adam, DEVICES[0])
    with tf.device(DEVICES[0]):
        metric = keras.metrics.MeanSquaredError()

    def loss(model, x, y):
        metric.update_state(y, predicted := model(x))
        return tf.reduce_mean(predicted) + 0 * metric.result()

    step = step_through("function", model, optimizer, DEVICES, loss, xla="auto")
    called = [work_on(device, step, *BATCH).programs.values() for device in DEVICES]
    first, other = ({program.function.get_attr("f").name for program in programs} for programs in called)
    assert len(other) > 1 and other <= first


def test_a_failed_assertion_keeps_a_compiled_update_from_writing():
    def loss(model, x, y):
        tf.debugging.assert_less(x, 50.0, "too large")
        return tf.reduce_mean(model(x))

    model, optimizer = built(lambda: dense_stack(2, 4), optimizers.Adam, DEVICES[0])
    step, x = step_through("function", model, optimizer, DEVICES, loss, xla="auto"), normal(6, 4)
    step(x, x)
    before = state_of(model, optimizer)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        step(np.where(np.arange(6)[:, None] == 5, 99, x).astype("f"), x)
    assert_close(state_of(model, optimizer), before, 0)


def test_an_index_from_a_variable_is_not_compiled_in_as_a_constant():
    def make():
        with tf.device(DEVICES[0]):
            count, total = tf.Variable(0, dtype=tf.int64), tf.Variable(0.0)

        def step(x):
            count.assign_add(1)
            return total.assign_add(tf.tanh(tf.reduce_mean(x, 0)[count % 9] + total) / 2)

        return step, lambda: [count, total]

    step = same_as_tf_function(make, [(normal(6, 9),)] * 2, devices=DEVICES, xla="auto")
    assert not compiles_something(lambda: step(normal(6, 9)))


CHANGES = [
    lambda own, other, total: own.assign(0.5 * own + other),
    lambda own, other, total: own.assign_add(tf.tanh(other) * total),
    lambda own, other, total: own.assign_sub(tf.reduce_sum(tf.boolean_mask(other, other > 0)) * tf.ones(3) / 9),
    lambda own, other, total: own.assign(tf.roll(other, 1, 0) + other[tf.argmax(own, output_type=tf.int32)]),
    lambda own, other, total: own.scatter_add(tf.IndexedSlices(other[:1], tf.constant([1]))),
    lambda own, other, total: tf.cond(total > 0, lambda: own.assign(other + 0), lambda: own.assign(-other)),
    lambda own, other, total: own.assign_add(
        tf.numpy_function(np.sin, [other], tf.float32, stateful=False) * tf.ones(3)
    ),
]


@pytest.mark.quick(2)
@pytest.mark.parametrize("seed", range(12))
def test_random_writes_keep_their_order_around_the_ops_that_xla_refuses(seed):
    def make():
        random, variables = np.random.default_rng(seed), []
        for number in range(4):
            with tf.device(DEVICES[number == 3]):
                variables.append(tf.Variable(normal(3, seed=number), trainable=number < 2))
        program = [(random.choice(CHANGES, p=[0.3, 0.3, *[0.08] * 5]), *random.integers(4, size=2)) for _ in range(16)]

        @tf.autograph.experimental.do_not_convert
        def step(x):
            total, seen = tf.reduce_mean(tf.tanh(x * variables[0] + variables[1]), 0)[0], []
            for change, own, other in program:
                change(variables[own], variables[other].read_value(), total)
                seen.append(variables[own] + 0)
            return seen[::5]

        return step, lambda: variables

    same_as_tf_function(make, [(normal(6, 3, seed=n),) for n in range(3)], devices=DEVICES, tolerance=2e-4, xla="auto")
