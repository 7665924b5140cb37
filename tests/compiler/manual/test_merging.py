"""Under `tower_fn`, state that rows are added into is summed, other state of rows is refused, and the rest warns."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import MODELS, assert_close, cpus, cross_entropy
from towers.compiler.manual.analysis import merging
from towers.compiler.manual.region import ManualRegion
from towers.models.bundled import BUNDLED

CLASSES = 3
OPEN = [tf.TensorSpec([None, CLASSES]), tf.TensorSpec([None], tf.int32)]


@pytest.fixture
def warnings(monkeypatch):
    """Those that are logged."""
    logged = []
    monkeypatch.setattr("absl.logging.warning", lambda message, *details: logged.append(message % details))
    return logged


def on(count, **options):
    return towers.tower_fn(devices=cpus(count), xla=False, **options)


def batch(size, seed=0):
    random = np.random.default_rng(seed)
    return random.uniform(size=(size, CLASSES)).astype("f"), random.integers(0, CLASSES, size, np.int32)


def meeting_in(fn, *arguments, count=2, gradients=False, **options):
    """Only traces the function. Specs among the arguments stand for tensors."""
    function, found = on(count, **options)(fn), []

    def trace(*tensors):
        signature, _ = function._signatures.read(tensors, {})
        region = ManualRegion.trace(function._function(), signature, gradients, None, count, 1, 1)
        found.append(region.verdict.culprit)

    tf.function(trace, autograph=False).get_concrete_function(*arguments)
    return found[0]


def specs(size):
    return [tf.TensorSpec([size, *spec.shape[1:]], spec.dtype) for spec in OPEN]


def total(x):
    return towers.current_tower().all_sum(x)


def gathered(x):
    return towers.current_tower().all_gather(x)


def rows(x):
    return tf.cast(tf.shape(x)[0], tf.float32)


class Bookkeeper:
    """Writes state of every kind that can be merged exactly."""

    def __init__(self):
        metrics, self.weight = keras.metrics, tf.Variable(1.0)
        self.binary = [metrics.TruePositives(), metrics.AUC(num_thresholds=8), metrics.Precision([0.3, 0.6])]
        self.others = [metrics.SparseCategoricalAccuracy(), metrics.Sum(), *(metrics.Mean() for _ in range(4))]
        shapes = {"table": (3, 3), "pairs": (3, 3), "centres": (3, 3), "codes": (3,), "latest": (3,), "moving": (3,)}
        shapes |= dict.fromkeys(["picked", "branch", "whole", "mixed", "scaled"], ())
        self.floats = {name: tf.Variable(tf.ones(shape), trainable=False) for name, shape in shapes.items()}
        self.integers = {name: tf.Variable(0, dtype=tf.int64) for name in ("rows", "static", "calls", "fours")}
        self.integers["classes"] = tf.Variable(tf.zeros([3], tf.int64))

    @property
    def state(self):
        return [[metric.variables for metric in self.binary + self.others], self.floats, self.integers]

    def __call__(self, x, y):
        loss, floats, integers = tf.reduce_sum((x * self.weight) ** 2, 1), self.floats, self.integers
        size = x.shape[0] or tf.shape(x)[0]
        for metric in self.binary:
            metric.update_state(y > 0, x[:, 0])
        accuracy, summed, of_rows, weighted, of_mean, of_keras_loss = self.others
        accuracy.update_state(y, x)
        summed.update_state(x)
        of_rows.update_state(x[:, 0])
        weighted.update_state(tf.reduce_mean(x), sample_weight=size)
        of_mean.update_state(tf.reduce_mean(x))
        of_keras_loss.update_state(keras.losses.MeanSquaredError()(x, x * x))
        floats["table"].assign_add(tf.math.confusion_matrix(y, tf.argmax(x, 1), CLASSES, dtype=tf.float32))
        floats["pairs"].scatter_nd_add(tf.stack([y, 2 - y], 1), x[:, 0])
        floats["centres"].scatter_sub(tf.IndexedSlices(0.1 * (tf.gather(floats["centres"], y) - x), y))
        floats["codes"].assign(0.9 * floats["codes"] + 0.1 * tf.reduce_sum(tf.one_hot(y, CLASSES), 0))
        floats["latest"].assign(tf.reduce_sum(x, 0))
        floats["moving"].assign_sub(0.1 * (floats["moving"] - tf.reduce_mean(x, 0)))
        floats["picked"].assign_add(tf.reduce_sum(tf.boolean_mask(x, y > 0)))
        floats["mixed"].assign_add(tf.reduce_sum(x) + tf.reduce_mean(x) + 1)
        floats["scaled"].assign_add(tf.reduce_sum(x) * (0.3 / (x.shape[0] or rows(x))))
        if self.weight > -100:
            floats["branch"].assign_add(tf.reduce_sum(x))
        integers["rows"].assign_add(tf.shape(x, tf.int64)[0])
        integers["static"].assign_add(tf.cast(size, tf.int64))
        integers["calls"].assign_add(1)
        integers["fours"].assign_add(4)
        integers["classes"].scatter_add(tf.IndexedSlices(tf.ones_like(y, tf.int64), y))
        return loss


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("size", "count", "is_open", "options"),
    [
        (8, 2, False, {}),
        (7, 3, False, {"variable_mode": "replicated"}),
        (3, 4, False, {}),
        (7, 2, False, {"micro_batches": 3}),
        (3, 4, True, {}),
        (9, 2, True, {"micro_batches": 2, "variable_mode": "replicated"}),
    ],
)
def test_state_equals_one_devices(size, count, is_open, options, warnings):
    ours, plain, optimizer = Bookkeeper(), Bookkeeper(), keras.optimizers.SGD(0.1)
    function = on(count, **options)(ours.__call__)

    def step(x, y):
        return function.step(optimizer, x, y).loss

    step = tf.function(step, OPEN, autograph=False) if is_open else step
    for seed in range(3):
        step(*batch(size, seed))
        plain(*map(tf.constant, batch(size, seed)))

    assert_close(ours.state, plain.state)
    assert not warnings


def test_state_in_a_session(warnings):
    with tf.Graph().as_default(), tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(device_count={"CPU": 2})) as run:
        weight, seen, added = tf.Variable(1.0), tf.Variable(0, trainable=False), tf.Variable(0.0, trainable=False)

        @on(2)
        def function(x):
            seen.assign_add(x.shape[0])
            added.assign(added + tf.reduce_sum(x))
            return x * weight

        result = function.step(tf.compat.v1.train.GradientDescentOptimizer(0.1), tf.range(5.0))
        run.run(tf.compat.v1.global_variables_initializer())
        for _ in range(2):
            run.run(result.train_op)
        assert run.run([seen, added]) == [10, 20] and not warnings


@pytest.mark.parametrize("size", [2, 8])
def test_what_is_whole_is_not_summed_again(size, warnings):
    summed, mean, (x, _) = tf.Variable(0.0), keras.metrics.Mean(), batch(size)

    @on(2)
    def function(x):
        summed.assign_add(total(tf.reduce_sum(x)) + tf.cast(towers.current_tower().batch_size, tf.float32))
        mean.update_state(gathered(x[:, 0]))
        return x

    function(x)
    assert_close([summed, *mean.variables], [x.sum() + size, x[:, 0].sum(), size])
    assert not warnings


@pytest.mark.parametrize("size", [2, 8])
def test_a_function_is_traced_again_only_for_state_in_doubt(size, warnings):
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5), keras.layers.Dense(4)]
    model, counter = keras.Sequential([keras.Input((CLASSES,)), *layers]), tf.Variable(0)

    def sizes_traced(counts):
        sizes = []

        def function(x, y):
            sizes.append(x.shape[0])
            if counts:
                counter.assign_add(x.shape[0])
            return keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, model(x, training=True))

        on(2)(function)(*batch(size))
        return len(sizes)

    assert (sizes_traced(False), sizes_traced(True), int(counter), warnings) == (1, 2, size, [])


def test_state_in_doubt_is_refused_for_a_function_of_one_size():
    mean, (x, _) = keras.metrics.Mean(), batch(8)

    @on(2)
    def function(x):
        mean.update_state(tf.ensure_shape(x, [4, CLASSES]))
        return x

    with pytest.raises(towers.TowersError, match="Only a second trace") as refusal:
        function(x)
    assert "incompatible" in str(refusal.value.__cause__) or "must be equal" in str(refusal.value.__cause__)
    assert mean.count == 0


@pytest.mark.parametrize(
    ("write", "op"),
    [
        (lambda v, x, y: v.assign(tf.reduce_max(x, 0)), "Max"),
        (lambda v, x, y: v.assign(x[:, 0]), "AssignVariableOp"),
        (lambda v, x, y: v.scatter_update(tf.IndexedSlices(x[:, 0], y)), "ResourceScatterUpdate"),
        (lambda v, x, y: v.assign_add(tf.reduce_sum(x, 0) ** 2), "Sum"),
    ],
)
def test_state_that_cannot_be_merged_is_refused(write, op):
    variable, (x, y) = tf.Variable(tf.zeros([CLASSES]), name="bank"), batch(6)

    with pytest.raises(towers.TowersError, match=f"'bank'.* the {op} at {__file__}:{write.__code__.co_firstlineno} "):
        on(2)(lambda x, y: (write(variable, x, y), x)[1])(x, y)

    assert not variable.numpy().any()


def test_the_remedy_for_such_state_gives_one_devices_value(warnings):
    variable, (x, _) = tf.Variable(tf.zeros([CLASSES])), batch(7)
    on(3)(lambda x: (variable.assign(tf.reduce_max(gathered(x), 0)), x)[1])(x)
    assert_close(variable, x.max(0))
    assert not warnings


def test_a_scope_named_like_batch_norm_hides_nothing():
    variable = tf.Variable(0.0)

    def function(x):
        with tf.name_scope("batch_norm"):
            variable.assign_add(tf.reduce_sum(x))
        return x

    on(2)(function)(np.ones(6, "f"))
    assert variable == 6


def test_a_loaded_batch_norm_is_still_known(tmp_path, warnings):
    layer, (x, _) = keras.layers.BatchNormalization(momentum=0.5), batch(6)
    layer.build(x.shape)
    module = tf.Module()
    module.state = [weight.value for weight in layer.weights]
    module.call = tf.function(lambda x: layer(x, training=True), [OPEN[0]])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    on(2)(lambda x: loaded.call(x))(x)
    assert_close(loaded.state[2], x.mean(0) / 2)
    assert not warnings


def test_the_warning_comes_once_and_names_the_line(warnings):
    def contrast(x, y):
        scores = tf.matmul(x, x, transpose_b=True)
        return tf.reduce_logsumexp(scores, 1)

    function, silent = on(2)(contrast), on(2)(contrast)
    silent._warns = False
    for each in (function, silent, on(1)(contrast)):
        for size in (6, 8):
            each(*batch(size))

    assert warnings == [
        f"In contrast, the MatMul at {__file__}:{inspect.getsourcelines(contrast)[1] + 1} combines the examples of "
        "one shard, so the result is not the global batch's. Use towers.function, which sees the global batch, or "
        "current_tower().all_sum or all_gather."
    ]


def test_a_fault_in_the_analysis_writes_no_state(monkeypatch):
    monkeypatch.setattr(merging, "ShapeAnalysis", None)
    summed = tf.Variable(0.0)
    with pytest.raises(Exception, match="not callable"):
        on(2)(lambda x: (summed.assign_add(tf.reduce_sum(x)), x)[1])(np.ones(4, "f"))
    assert summed == 0


def masked_mean(x, y, divide=lambda total, count: total / count):
    mask = tf.cast(y > 0, tf.float32)
    return {"loss": divide(tf.reduce_sum(x[:, 0] * mask), tf.reduce_sum(mask)), "weight": tf.reduce_sum(mask)}


def picked_mean(x, y):
    picked = tf.boolean_mask(x, y > 0)
    return {"loss": tf.reduce_mean(picked), "weight": tf.size(picked)}


def checked(x, y):
    tf.debugging.assert_less(tf.reduce_max(x), 2.0)
    tf.summary.scalar("spread", tf.math.reduce_std(x), step=0)
    return tf.debugging.check_numerics(x, "x")


def siamese(x, y):
    one, other = tf.split(tf.nn.softmax(tf.concat([x, 2 * x], 0)), 2)
    return tf.reduce_mean(one * other)


def in_python(x, y):
    return tf.reduce_mean(tf.nn.softmax(tf.ensure_shape(tf.py_function(lambda x: x, [x], tf.float32), x.shape)))


COMBINING_EXAMPLES = {
    "negatives": (lambda x, y: tf.nn.softmax(x @ tf.transpose(x)), "MatMul"),
    "two views": (lambda x, y: (lambda z: z @ tf.transpose(z))(tf.concat([x, x * x], 0)), "MatMul"),
    "distances": (lambda x, y: tf.reduce_sum((x[:, None] - x[None]) ** 2, [1, 2]), "Sub"),
    "softmax": (lambda x, y: tf.nn.softmax(x, 0), "Softmax"),
    "roll": (lambda x, y: x * tf.roll(x, 1, 0), "Roll"),
    "sort": (lambda x, y: tf.sort(x[:, 0]), "TopKV2"),
    "variance": (lambda x, y: tf.math.reduce_variance(x), "Mean"),
    "dice": (lambda x, y: keras.losses.Dice()(x, x * x), "Sum"),
    "root": (lambda x, y: tf.sqrt(tf.reduce_mean(x)), "Mean"),
    "maximum": (lambda x, y: x / tf.reduce_max(x), "Max"),
    "padding": (lambda x, y: tf.reduce_mean(tf.sequence_mask(y, dtype=tf.float32), 1), "Max"),
    "sum": (lambda x, y: tf.reduce_sum(x), "Sum"),
    "penalty": (lambda x, y: {"loss": x, "regularization": 1e-3 * tf.nn.l2_loss(x)}, "L2Loss"),
    "masked mean": (lambda x, y: masked_mean(x, y)["loss"], "Sum"),
    "picked mean": (lambda x, y: picked_mean(x, y)["loss"], "Mean"),
    "output": (lambda x, y: {"loss": x, "largest": tf.reduce_max(x)}, "Max"),
    "unknown op": (lambda x, y: tf.nn.softmax(tf.math.zeta(x + 1, x), 0), "Softmax"),
    "compiled": (lambda x, y: tf.function(lambda x: tf.cumsum(x), jit_compile=True)(x), "Cumsum"),
}
APART = {
    "mean": lambda x, y: tf.reduce_mean(x),
    "sum by size": lambda x, y: tf.reduce_sum(x) / rows(x),
    "sum of shares": lambda x, y: tf.reduce_sum(x * (1 / (x.shape[0] or rows(x)))),
    "keras": lambda x, y: keras.losses.SparseCategoricalCrossentropy()(y, x, x[:, 0]),
    "masked mean": masked_mean,
    "guarded": lambda x, y: masked_mean(x, y, lambda total, count: total / tf.maximum(count, 1)),
    "guarded by a branch": lambda x, y: masked_mean(x, y, lambda a, n: tf.cond(n > 0, lambda: a / n, lambda: 0.0)),
    "picked": lambda x, y: tf.nn.softmax(tf.boolean_mask(x, y > 0)),
    "picked mean": picked_mean,
    "outputs": lambda x, y: {"loss": x, "mean": tf.reduce_mean(x), "count": tf.math.count_nonzero(y), "y": y},
    "all_sum": lambda x, y: (x - total(tf.reduce_sum(x, 0)) / total(rows(x))) ** 2,
    "all_gather": lambda x, y: tf.nn.softmax(x @ tf.transpose(tf.nn.softmax(gathered(x), 0))),
    "checks": checked,
    "map_fn": lambda x, y: tf.reduce_mean(tf.map_fn(lambda row: row / tf.reduce_sum(row) - tf.reduce_max(row), x)),
    "py_function": in_python,
    "own label": lambda x, y: tf.gather_nd(x, tf.stack([tf.range(tf.shape(y)[0]), y], 1)),
    "siamese": siamese,
    "tf1": lambda x, y: tf.compat.v1.losses.mean_squared_error(x, x * x, loss_collection=None),
    "vectorized": lambda x, y: tf.vectorized_map(lambda row: row / tf.reduce_sum(row), x),
    "sampled": lambda x, y: tf.nn.sampled_softmax_loss(
        tf.eye(6, 3), tf.ones([6]), tf.cast(y[:, None], "int64"), x, 3, 6
    ),
    "repeat": lambda x, y: tf.repeat(x, y, 0),
    "time major": lambda x, y: tf.nn.softmax(tf.reshape(tf.reshape(tf.transpose(x), [-1]), [CLASSES, -1]), 0),
}


@pytest.mark.parametrize("size", [8, None])
@pytest.mark.parametrize("name", COMBINING_EXAMPLES)
def test_rows_meet(name, size, warnings):
    function, op = COMBINING_EXAMPLES[name]
    assert meeting_in(function, *specs(size)).type == op


@pytest.mark.parametrize("size", [2, 6, None])
@pytest.mark.parametrize("name", APART)
def test_rows_stay_apart(name, size, warnings):
    assert meeting_in(APART[name], *specs(size)) is None


@pytest.mark.parametrize("name", MODELS)
def test_reference_models_are_quiet(name, warnings):
    model, _ = MODELS[name].build()
    assert meeting_in(lambda x, y: cross_entropy(model, x, y), *map(tf.constant, MODELS[name].batch(8))) is None


@pytest.mark.parametrize(("name", "batch_norm"), [("mlp", "local"), ("convnet", "sync"), ("resnet", "local")])
def test_bundled_models_are_quiet(name, batch_norm, warnings):
    settings = {"mlp": {}, "convnet": {"batch_norm": True}, "resnet": {"blocks_per_stage": 1, "filters": 4}}[name]
    model = BUNDLED[name]((4, 4, 1), CLASSES, dropout=0.1, weight_decay=0.1, **settings)

    def loss(x):
        return {"loss": model(x, training=True), "regularization": sum(model.losses)}

    assert meeting_in(loss, tf.TensorSpec([8, 4, 4, 1]), batch_norm=batch_norm) is None


@pytest.mark.parametrize("size", [2, 8, None])
def test_a_sequence_model_is_quiet(size, warnings):
    layers, words = keras.layers, keras.Input((4,), dtype="int32")
    x = layers.LSTM(4, return_sequences=True, dropout=0.1)(layers.Embedding(5, 4, mask_zero=True)(words))
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(x, x))
    model = keras.Model(words, layers.GlobalAveragePooling1D()(x))

    assert meeting_in(lambda x: model(x, training=True), tf.TensorSpec([size, 4], tf.int32), gradients=True) is None


def test_ragged_and_sparse_rows(warnings):
    ids, table = tf.ragged.constant([[1, 2], [], [3], [0, 1, 2], [2], [1]]), tf.Variable(tf.ones([4, 3]))
    words, bags = tf.Variable(0), keras.metrics.Sum()

    def ragged(ids):
        embedded = tf.gather(table, ids)
        words.assign_add(tf.size(ids))
        bags.update_state(tf.nn.relu(tf.reduce_sum(embedded, 1)))
        return {"loss": tf.nn.softmax(tf.reduce_sum(embedded * embedded, 1)), "ids": ids[:, :1] + 1}

    def sparse(ids):
        return {"loss": tf.reduce_mean(tf.nn.safe_embedding_lookup_sparse(table, ids) ** 2), "ids": ids}

    on(2)(ragged)(ids)
    on(2)(sparse)(ids.to_sparse())
    on(2)(lambda ids: tf.gather(table, ids.to_tensor(shape=[None, 3])))(ids)
    assert (int(words), float(bags.result()), warnings) == (8, 24, [])
    on(2)(lambda ids: tf.reduce_mean(tf.gather(table, ids.to_tensor()), 1))(ids)
    assert "RaggedTensorToTensor" in warnings[0]


PER_EXAMPLE = [
    lambda x, y: x,
    lambda x, y: tf.nn.softmax(x),
    lambda x, y: x * tf.cast(y[:, None], tf.float32),
    lambda x, y: tf.ones_like(x),
    lambda x, y: x / rows(x),
    lambda x, y: tf.sin(x * rows(x)),
    lambda x, y: tf.boolean_mask(x, y > 0),
    lambda x, y: tf.map_fn(tf.sin, x),
    lambda x, y: tf.concat([x, 2 * x], 0),
    lambda x, y: tf.cumsum(x),
    lambda x, y: tf.maximum(x, rows(x) / 9),
]
OVER_EXAMPLES = [tf.reduce_sum, tf.reduce_sum, tf.reduce_mean, tf.reduce_mean, tf.reduce_max, tf.nn.l2_loss, rows]
AFTERWARDS = [
    lambda a, b, x: a,
    lambda a, b, x: 0.3 * a + 1,
    lambda a, b, x: a - b,
    lambda a, b, x: a * b,
    lambda a, b, x: a / rows(x),
    lambda a, b, x: a * rows(x),
    lambda a, b, x: a / (rows(x) + 1),
    lambda a, b, x: tf.sqrt(a + 9),
    lambda a, b, x: tf.cond(tf.constant(True) | False, lambda: a, lambda: b),
    lambda a, b, x: tf.cast(tf.cast(rows(x), tf.int32) // 2, tf.float32),
]
WRITES = [lambda v, new: v.assign(new), lambda v, new: v.assign_add(new), lambda v, new: v.assign(0.5 * v + new)]


@pytest.mark.quick(8)
@pytest.mark.parametrize("seed", range(80))
def test_random_state_is_one_devices_or_is_refused(seed, warnings):
    """Of three random writes, each to a function of two reductions over the examples."""
    random = np.random.default_rng(seed)
    size, count, is_open = *[(8, 2), (7, 3), (3, 3)][seed % 3], seed % 4 == 3
    for _ in range(3):
        tables = PER_EXAMPLE, OVER_EXAMPLES, PER_EXAMPLE, OVER_EXAMPLES, AFTERWARDS, WRITES
        picks = [random.integers(len(table)) for table in tables]
        one, reduce_one, other, reduce_other, afterwards, write = map(list.__getitem__, tables, picks)

        def writing(variable):
            @tf.autograph.experimental.do_not_convert
            def function(x, y):
                write(variable, afterwards(reduce_one(one(x, y)), reduce_other(other(x, y)), x))  # noqa: B023
                return x

            return function

        ours, plain = tf.Variable(1.0), tf.Variable(1.0)
        step = on(count)(writing(ours))
        call = tf.function(lambda x, y, step=step: step(x, y).loss, OPEN, autograph=False) if is_open else step
        try:
            for number in range(2):
                call(*batch(size, number))
                writing(plain)(*map(tf.constant, batch(size, number)))
        except towers.TowersError as refusal:
            assert "cannot merge" in str(refusal) and ours == 1, picks
        else:
            np.testing.assert_allclose(ours, plain, 1e-4, 1e-5, err_msg=str(picks))
