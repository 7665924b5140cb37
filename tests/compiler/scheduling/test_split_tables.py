"""A table that is split by rows gives one device's result."""

import copy
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import towers
from tests.support.entry_points import ENTRY_POINTS, built, plain_step, squared_error, state_of, step_through
from tests.support.reference import assert_close, cpus
from tests.support.running_gpus import GPUS, on_fresh_gpus, take_peaks, take_traffic
from tests.support.twins import normal
from towers.compat.keras.variables import is_split
from towers.core import pinning

ROWS, WIDTH = 1001, 8
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def small_gpus(monkeypatch):
    monkeypatch.setattr(pinning, "memory_of", lambda devices: 3 * ROWS * WIDTH * 4)


def lookup(rows=ROWS, width=WIDTH, **table):
    body = [layers.Embedding(rows, width, **table), layers.Flatten(), layers.Dense(2)]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *body])


def batches(*sizes, rows=ROWS):
    """Each has the first and the last row, and a row that several towers look up."""
    ids = [np.random.default_rng(seed).integers(0, rows, (size, 5), "int32") for seed, size in enumerate(sizes)]
    for each in ids:
        each[:, 0], each[0, 1], each[-1, 2] = 334, 0, rows - 1
    return [(each, normal(len(each), 2, seed=seed)) for seed, each in enumerate(ids)]


def adam(**arguments):
    return optimizers.Adam(1e-2, epsilon=1e-4, **arguments)


def reference(entry_point, model, optimizer, loss=squared_error):
    """Keras's optimizers square a row's gradients before they add them up, and `tower_fn` adds them up first."""

    def summed(gradient):
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        rows, positions = tf.unique(gradient.indices)
        values = tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows))
        return tf.IndexedSlices(values, rows, gradient.dense_shape)

    if entry_point == "tower_fn":
        apply = optimizer.apply
        optimizer.apply = lambda gradients, variables: apply(list(map(summed, gradients)), variables)
    return plain_step(model, optimizer, loss)


def assert_as_on_one_device(entry_point, make, make_optimizer, sizes=(7, 7, 7), loss=squared_error, **options):
    plain, split = built(make, make_optimizer, "/cpu:0"), built(make, make_optimizer, cpus(3))
    assert is_split(split[0].weights[0]) and not is_split(plain[0].weights[0])
    expected, actual = reference(entry_point, *plain, loss), step_through(entry_point, *split, cpus(3), loss, **options)
    assert_close([actual(*batch) for batch in batches(*sizes)], [expected(*batch) for batch in batches(*sizes)], 5e-5)
    assert_close(state_of(*split), state_of(*plain), 5e-5)
    return split


@pytest.mark.quick(1)
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_a_split_table_and_its_slots_end_as_on_one_device(small_gpus, entry_point):
    _, optimizer = assert_as_on_one_device(entry_point, lookup, adam, (7, 7, 1, 2))
    shards = [(shard.shape[0], shard.device[-5:]) for shard in optimizer._momentums[0].value.shards]
    assert shards == [(334, "CPU:0"), (334, "CPU:1"), (333, "CPU:2")]


OPTIMIZERS = {
    "sgd": lambda: optimizers.SGD(0.1),
    "momentum": lambda: optimizers.SGD(0.1, 0.9, nesterov=True),
    "adamw": lambda: optimizers.AdamW(1e-2, 0.1, epsilon=1e-4, amsgrad=True),
    "lamb": lambda: optimizers.Lamb(1e-2, epsilon=1e-4),
    "adafactor": lambda: optimizers.Adafactor(1e-2),
    "adagrad": lambda: optimizers.Adagrad(0.1),
    "rmsprop": lambda: optimizers.RMSprop(1e-2, momentum=0.5, centered=True, epsilon=1e-4),
    "ftrl": lambda: optimizers.Ftrl(0.1),
    "clipnorm": lambda: adam(clipnorm=0.1),
    "global_clipnorm": lambda: adam(global_clipnorm=0.1),
    "average": lambda: adam(use_ema=True, ema_overwrite_frequency=2),
    "accumulation": lambda: adam(gradient_accumulation_steps=2),
    "loss_scale": lambda: optimizers.LossScaleOptimizer(adam()),
}


@pytest.mark.parametrize("name", [name if name in ("sgd", "lamb", "loss_scale") else slow(name) for name in OPTIMIZERS])
@pytest.mark.parametrize("entry_point", ["function", slow("tower_fn")])
def test_every_optimizer_works_on_the_shards(small_gpus, entry_point, name):
    assert_as_on_one_device(entry_point, lookup, OPTIMIZERS[name], (7, 7, 7, 7))


def tied(model, x, y):
    scores = tf.matmul(model.layers[0](x)[:, 0], model.layers[0].embeddings, transpose_b=True)
    return squared_error(model, x, y) + tf.reduce_mean(tf.square(scores))


CASES = {
    "tied": {"loss": tied},
    "micro_batches": {"micro_batches": 2},
    "central": {"variable_mode": "central"},
    "replicated": {"variable_mode": "replicated"},
    "sharded": {"variable_mode": "sharded"},
}


@pytest.mark.parametrize("case", ["tied", *map(slow, list(CASES)[1:])])
@pytest.mark.parametrize("entry_point", ["function", slow("tower_fn")])
def test_other_uses_and_modes_are_exact(small_gpus, entry_point, case):
    assert_as_on_one_device(entry_point, lookup, adam, **CASES[case])


@pytest.mark.parametrize("entry_point", [slow("function"), slow("parallelize")])
def test_a_regularizer_and_a_constraint_apply(small_gpus, entry_point):
    table = {"embeddings_regularizer": "l2", "embeddings_constraint": keras.constraints.MaxNorm(0.05, axis=1)}

    def loss(model, x, y):
        return squared_error(model, x, y) + sum(model.losses)

    assert_as_on_one_device(entry_point, lambda: lookup(**table), adam, loss=loss)


@pytest.mark.parametrize("kind", ["Adagrad", slow("Adam")])
def test_a_v1_optimizer_updates_the_rows_of_a_plain_variable(small_gpus, kind):
    def trained(home, decorate):
        with towers.pin_variables(home):
            table = tf.Variable(normal(4 * ROWS, WIDTH))
        optimizer = getattr(tf.compat.v1.train, f"{kind}Optimizer")(0.1)

        @decorate
        def step(ids, _):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(tf.gather(table, ids)))
            optimizer.apply_gradients([(tape.gradient(loss, table), table)])

        for batch in batches(7, 7, 7, rows=4 * ROWS):
            step(*batch)
        return table, *(optimizer.get_slot(table, name) for name in optimizer.get_slot_names())

    split = trained(cpus(3), towers.function(devices=cpus(3)))
    assert all(map(is_split, split))
    assert_close([each.numpy() for each in split], [each.numpy() for each in trained("/cpu:0", tf.function)])


@pytest.mark.parametrize("run", [lambda use: use, tf.function])
def test_outside_a_step_it_acts_as_any_variable(small_gpus, run):
    def use(table):
        table.assign_add(tf.ones(table.shape))
        table.scatter_sub(tf.IndexedSlices(tf.ones([2, WIDTH]), tf.constant([3, 4000])))
        table[7].assign(tf.zeros([WIDTH]))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, [1, 3000]) ** 2) + tf.reduce_sum(tf.gather_nd(table, [[5, 1]]))
        return tf.convert_to_tensor(tape.gradient(loss, table)), table * 2

    table, plain = twins()
    assert_close(run(lambda: use(table))(), use(plain))
    assert_close(copy.deepcopy(table).numpy(), plain.numpy())


def twins():
    """A split variable, and a plain one with the same value."""
    with towers.pin_variables(cpus(3)):
        table = tf.Variable(normal(4 * ROWS, WIDTH))
    assert is_split(table)
    return table, tf.Variable(normal(4 * ROWS, WIDTH))


def as_step(fn):
    return towers.function(fn, devices=cpus(3), xla=False)


IDS = tf.constant([0, 1400, 1400, 4003])


@pytest.mark.parametrize("order", ["inside first", slow("outside first")])
def test_a_tf_function_serves_inside_a_step_and_outside(small_gpus, order):
    def used(table, decorate):
        look_up = tf.function(lambda ids: tf.gather(table, ids) + tf.reduce_mean(table))
        nested, halve = tf.function(lambda ids: look_up(ids)), tf.function(lambda: table.assign(table / 2))

        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(nested(ids) ** 2)
            table.assign_sub(0.1 * tf.convert_to_tensor(tape.gradient(loss, table)))
            halve()
            return loss

        calls = [decorate(step), nested, lambda ids: halve(), look_up]
        return [call(IDS) for call in (calls if order == "inside first" else calls[::-1])], table.numpy()

    table, plain = twins()
    assert_close(used(table, as_step), used(plain, tf.function))


def test_a_tf_function_without_the_table_is_not_traced_again(small_gpus):
    (table, plain), double = twins(), tf.function(lambda ids: 2 * ids)
    double(IDS)
    assert_close(as_step(lambda ids: tf.gather(table, double(ids // 2)))(IDS), tf.gather(plain, IDS // 2 * 2))
    assert double.experimental_get_tracing_count() == 1


def test_a_tf_function_tells_the_tables_that_it_is_given_apart(small_gpus):
    (first, plain), (second, _), look_up = twins(), twins(), tf.function(lambda table: tf.gather(table, IDS))
    second.assign(2 * plain)
    wanted = tf.gather(plain, IDS)
    assert_close(as_step(lambda ids: look_up(second) + tf.gather(first, ids))(IDS), 3 * wanted)
    assert_close([look_up(each) for each in (plain, first, second, first)], [wanted, wanted, 2 * wanted, wanted])


def test_build_towers_in_a_tf_function_reads_the_table(small_gpus):
    table, plain = twins()

    @tf.function
    def rows():
        return [tower.outputs for tower in towers.build_towers(lambda ids: tf.gather(table, ids), (IDS,), cpus(2))]

    assert_close(tf.concat(rows(), 0), tf.gather(plain, IDS))


def test_its_own_handle_can_be_neither_read_nor_written(small_gpus):
    (table, plain), kept = twins(), []

    def step(ids):
        for use in (lambda: table * 1, lambda: table.assign(0 * plain)):
            kept.append(tf.function(use).get_concrete_function())
        return tf.gather(table, ids)

    as_step(step)(IDS)
    for function in kept:
        with pytest.raises(tf.errors.OpError, match="split by rows"):
            function()
    with pytest.raises(tf.errors.OpError, match="Invalid variable reference"):
        tf.compat.v1.train.GradientDescentOptimizer(0.1).apply_gradients([(tf.ones(table.shape), table)])
    assert_close(table.numpy(), plain.numpy())


def taped(loss, table):
    with tf.GradientTape() as tape:
        value = loss()
    return tape.gradient(value, table)


BOUNDARIES = {
    "branch": lambda body: tf.cond(tf.random.uniform([]) < 2, body, lambda: 0.0),
    "function": lambda body: tf.function(body)(),
    "branch_in_a_branch": lambda body: BOUNDARIES["branch"](lambda: BOUNDARIES["branch"](body)),
    "function_in_a_branch": lambda body: tf.cond(tf.random.uniform([]) < 2, tf.function(body), lambda: 0.0),
    "recomputed": lambda body: tf.recompute_grad(lambda scale: scale * body())(tf.constant(1.0)),
}
DERIVATIVES = {
    "eager_tape": taped,
    "tape": lambda loss, table: tf.function(lambda: taped(loss, table))(),
    "tape_around": lambda loss, table: taped(tf.function(loss), table),
    "gradients": lambda loss, table: tf.function(lambda: tf.gradients(loss(), table)[0])(),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("derivative", ["tape", slow("eager_tape"), slow("tape_around"), slow("gradients")])
def test_outside_a_step_the_gradient_crosses_graphs(small_gpus, derivative, boundary):
    def gradient(table):
        def loss():
            return BOUNDARIES[boundary](lambda: tf.reduce_sum(tf.gather(table, IDS) ** 2)) + tf.reduce_sum(table[5])

        return tf.convert_to_tensor(DERIVATIVES[derivative](loss, table))

    assert_close(*map(gradient, twins()))


@pytest.mark.parametrize("derivative", ["tape", slow("tape_around"), slow("gradients")])
@pytest.mark.parametrize(("wrap", "error"), [(lambda row: row, towers.TowersError), (tf.function, tf.errors.OpError)])
def test_outside_a_step_a_gradient_out_of_a_loop_is_refused(small_gpus, derivative, wrap, error):
    table, _ = twins()
    row = wrap(lambda at: tf.gather(table, at))
    with pytest.raises(error, match=r"split by rows.*towers\.function"):
        DERIVATIVES[derivative](lambda: tf.reduce_sum(tf.map_fn(row, IDS, fn_output_signature=tf.float32)), table)


def test_a_gradient_out_of_a_loop_is_right_in_a_step_and_one_within_a_loop_anywhere(small_gpus):
    def descend(table):
        loss = lambda: tf.reduce_sum(tf.map_fn(lambda at: table[at] ** 2, IDS, fn_output_signature=tf.float32))  # noqa: E731
        table.assign_sub(0.1 * tf.convert_to_tensor(taped(loss, table)))

    def in_a_loop(table):
        for _ in tf.range(2):
            gradient = taped(tf.function(lambda: tf.reduce_sum(tf.gather(table, IDS) ** 2)), table)
            table.assign_sub(0.1 * tf.convert_to_tensor(gradient))

    def trained(table, decorate):
        decorate(lambda ids: descend(table))(IDS)
        tf.function(in_a_loop)(table)
        return table.numpy()

    assert_close(*map(trained, twins(), (as_step, tf.function)))


class TracedEmbedding(layers.Embedding):
    @tf.function
    def call(self, ids):
        return super().call(ids)


def test_plain_fit_trains_the_table_through_a_tf_function_and_refuses_xla(small_gpus):
    def make():
        body = TracedEmbedding(ROWS, WIDTH), layers.Flatten(), layers.Dense(2)
        return keras.Sequential([keras.Input((5,), dtype="int32"), *body])

    def fitted(home, jit_compile=False):
        model, optimizer = built(make, OPTIMIZERS["sgd"], home)
        model.compile(optimizer, "mse", jit_compile=jit_compile)
        model.fit(*batches(8)[0], batch_size=4, shuffle=False, verbose=0)
        return model.get_weights()

    assert_close(fitted(cpus(3)), fitted("/cpu:0"))
    with pytest.raises(towers.TowersError, match="jit_compile=False"):
        fitted(cpus(3), jit_compile=True)


def first_rows(table, ids):
    """One row, in a tensor whose shape does not say so."""
    return tf.boolean_mask(tf.gather(table, ids), tf.equal(ids, 0))


ARITHMETIC = {
    "ensure_shape": lambda table, ids: tf.ensure_shape(2 * table, table.shape),
    "ensure_open_shape": lambda table, ids: tf.ensure_shape(
        table + tf.tile(first_rows(table, ids), [4 * ROWS, 1]), [None, WIDTH]
    ),
    "one_row": lambda table, ids: table + first_rows(table, ids),
    "one_row_changed": lambda table, ids: table * tf.sin(first_rows(table, ids) + 1),
    "one_row_scattered": lambda table, ids: table + tf.tensor_scatter_nd_add(first_rows(table, ids), [[0]], table[1:2]),
    "one_row_summed": lambda table, ids: table + tf.math.unsorted_segment_sum(table[:4], 0 * ids, ids[0] + 1),
    "all_rows_summed": lambda table, ids: table + tf.math.unsorted_segment_sum(table[:4], ids, ids[-1] + 1),
    "centred": lambda table, ids: table - tf.reduce_mean(table, 0, keepdims=True),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_the_table_is_exact_and_can_be_returned(small_gpus, name):
    def changed(table, decorate):
        def step(ids):
            table.assign(ARITHMETIC[name](table, ids))
            return table

        return decorate(step)(IDS), table.numpy()

    assert_close(*map(changed, twins(), (as_step, tf.function)))


@pytest.mark.parametrize(
    "wrong",
    [
        lambda table, ids: table + table[: ids[0] + 3],
        lambda table, ids: table + tf.ensure_shape(table[: ids[0] + 1], table.shape),
    ],
)
def test_shapes_that_do_not_fit_the_table_are_still_errors(small_gpus, wrong):
    for table, decorate in zip(twins(), (as_step, tf.function), strict=True):
        with pytest.raises(tf.errors.InvalidArgumentError):
            decorate(lambda ids, table=table: table.assign(wrong(table, ids)))(IDS)


def test_files_do_not_know_that_it_was_split(small_gpus, tmp_path):
    (split, _), (plain, _) = built(lookup, adam, cpus(3)), built(lookup, adam, "/cpu:0")
    table, wanted = split.weights[0], normal(ROWS, WIDTH)
    table.assign(wanted)
    tf.train.Checkpoint(model=plain).read(tf.train.Checkpoint(model=split).write(str(tmp_path / "split")))
    assert_close(plain.weights[0].numpy(), wanted)
    table.assign(0 * wanted)
    tf.train.Checkpoint(model=split).read(str(tmp_path / "split"))
    split.save(tmp_path / "model.keras")
    with towers.pin_variables(cpus(2)):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.weights[0].value.shards) == 2
    assert_close(loaded.weights[0].numpy(), wanted)


def test_what_would_not_train_the_table_is_refused(small_gpus):
    (model, optimizer), (x, _) = built(lookup, adam, cpus(3)), batches(7)[0]
    earlier = tf.function(model).get_concrete_function(tf.TensorSpec([None, 5], tf.int32))
    with pytest.raises(towers.TowersError, match=r"embeddings' is split by rows, and is used through a concrete"):
        towers.tower_fn(lambda x: tf.reduce_mean(earlier(x)), devices=cpus(3)).step(optimizer, x)
    with tf.GradientTape(), pytest.raises(towers.TowersError, match="Move the tape into it"):
        towers.function(lambda x: model(x), devices=cpus(3))(x)
    with pytest.raises(towers.TowersError, match="Verify the model with a smaller table"):
        towers.function(lambda x: model(x), devices=cpus(3)).verify(x)


def test_a_row_that_is_not_there_is_an_error(small_gpus):
    table, _ = twins()
    for row in (-1, 4 * ROWS):
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            towers.function(lambda ids: tf.gather(table, ids), devices=cpus(3))(np.array([0, 1, row]))


@pytest.mark.parametrize("entry_point", ["function", slow("tower_fn"), slow("parallelize")])
@pytest.mark.parametrize("name", ["sgd", slow("loss_scale"), slow("lamb"), slow("clipnorm")])
@on_fresh_gpus
def test_only_the_rows_that_are_looked_up_travel(entry_point, name):
    rows, width = 1 << 16, 64
    size, make = rows * width * 4, functools.partial(lookup, rows, width)
    take_peaks()
    before = take_peaks()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pinning, "memory_of", lambda devices: size)
        split, plain = built(make, OPTIMIZERS[name], GPUS), built(make, OPTIMIZERS[name], "/cpu:0")
    assert max(np.subtract(take_peaks(), before)) < 0.3 * size
    actual, expected, given = (
        step_through(entry_point, *split, GPUS),
        reference(entry_point, *plain),
        batches(8, 8, 8, rows=rows),
    )
    actual(*given[0])
    take_traffic()
    for batch in given[1:]:
        actual(*batch)
    copied_in_place = 2 * size * (name == "lamb")  # TensorFlow copies a table that is read in full, on its own GPU.
    assert sum(each.bytes for gpus in take_traffic().values() for each in gpus) - copied_in_place < size / 100
    for batch in given:
        expected(*batch)
    assert_close(state_of(*split), state_of(*plain), 5e-5)
