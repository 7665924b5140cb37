"""Ragged and sparse inputs and outputs, against plain TensorFlow on one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus
from towers.compiler.manual.signature import Signatures
from towers.runtime.workers import with_padding_example

WIDTH = 6


def tokens(rows, seed=0):
    """Its first row is empty."""
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 5, rows) * (np.arange(rows) > 0)
    return tf.RaggedTensor.from_row_lengths(random.integers(0, WIDTH, lengths.sum()), lengths)


def features(rows, seed=0, width=WIDTH):
    """Its indices are in no order."""
    random = np.random.default_rng(seed)
    indices = random.permutation(np.argwhere(random.random((rows, width)) < 0.4))
    return tf.SparseTensor(indices, random.normal(size=len(indices)).astype("f"), [rows, width])


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, tf.SparseTensor):
        actual, expected = tf.sparse.reorder(actual), tf.sparse.reorder(expected)
    else:
        assert actual.shape.as_list() == expected.shape.as_list()
    for one, other in zip(*(tf.nest.flatten(x, expand_composites=True) for x in (actual, expected)), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


class Model:
    def __init__(self):
        random = np.random.default_rng(1)
        self.table, self.kernel = (tf.Variable(random.normal(size=(WIDTH, 2)).astype("f")) for _ in range(2))
        self.variables = [self.table, self.kernel]

    def __call__(self, words, x):
        embedded = tf.ragged.map_flat_values(tf.gather, self.table, words)
        hidden = tf.reduce_sum(embedded, 1) + tf.sparse.sparse_dense_matmul(x, self.kernel)
        return {"loss": tf.square(tf.tanh(hidden) - 0.5), "embedded": embedded, "doubled": x * 2.0}


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("options", "is_open"),
    [
        ({}, False),
        ({"variable_mode": "replicated", "micro_batches": 2}, False),
        ({"variable_mode": "replicated"}, True),
        ({"micro_batches": 2}, True),
    ],
)
def test_training_equals_one_device(options, is_open):
    model, plain, optimizer = Model(), Model(), keras.optimizers.SGD(0.1)
    function = towers.tower_fn(model.__call__, devices=cpus(3), **options)
    specs = [tf.RaggedTensorSpec([None, None], tf.int64), tf.SparseTensorSpec([None, WIDTH])]

    def step(words, x):
        return function.step(optimizer, words, x)

    step = tf.function(step, specs) if is_open else step
    for seed, rows in enumerate([7, 2, 7]):
        batch = tokens(rows, seed), features(rows, seed)
        with tf.GradientTape() as tape:
            expected = plain(*batch)
            loss = tf.reduce_mean(expected["loss"])
        for variable, gradient in zip(plain.variables, tape.gradient(loss, plain.variables), strict=True):
            variable.assign_sub(0.1 * tf.convert_to_tensor(gradient))
        result = step(*batch)
        assert_close([result.loss, model.variables], [loss, plain.variables])
        assert_close(result.outputs["embedded"].to_list(), expected["embedded"].to_list())
        assert_same(result.outputs["doubled"], expected["doubled"])


def kinds():
    nested = tf.ragged.constant([[[1], []], [], [[2, 3]], [[]], [[4], [5, 6]]], row_splits_dtype=tf.int32)
    return {
        "nested, int32 splits": nested,
        "uniform inner": tf.RaggedTensor.from_row_lengths(tf.reshape(tf.range(12.0), [6, 2]), [0, 0, 4, 0, 2]),
        "uniform outer": tf.RaggedTensor.from_uniform_row_length(tokens(10), 2),
        "uniform only": tf.RaggedTensor.from_tensor(tf.reshape(tf.range(10), [5, 2])),
        "words": tf.strings.split(["a b", "", "c", "d e f", ""]),
        "no values": tf.RaggedTensor.from_row_lengths(tf.zeros([0, 3]), [0] * 5),
        "unordered": features(5),
        "sparse words": tf.SparseTensor([[4, 0, 1], [0, 1, 0]], ["a", "b"], [5, 2, 3]),
        "sparse vector": tf.SparseTensor([[3], [1]], [True, True], [5]),
        "hashed": tf.SparseTensor([[2, 2**59]], [1], [5, 2**60]),
        "no entries": tf.sparse.from_dense(tf.zeros([5, 2])),
    }


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_every_kind_comes_back_as_it_went_in(micro_batches):
    batch, shapes = kinds(), {}

    @towers.tower_fn(devices=cpus(2), micro_batches=micro_batches)
    def same(shard):
        shapes[shard["words"].shape[0]] = {key: x.shape.as_list() for key, x in shard.items()}
        return shard

    outputs = same(batch).outputs
    for key, value in batch.items():
        assert_same(outputs[key], value)
        assert shapes[2][key] == [2, *value.shape[1:]]


def test_a_worker_without_rows_gets_one():
    batch = {key: x[:0] for key, x in kinds().items() if isinstance(x, tf.RaggedTensor)} | {"sparse": features(0)}
    signature, tensors = Signatures().read((batch,), {})
    padded = [
        with_padding_example(x) if is_split else x for x, is_split in zip(tensors, signature.is_split, strict=True)
    ]
    (shard,), _ = signature.arguments(padded)
    assert tf.sparse.to_dense(shard.pop("sparse")).numpy().tolist() == [[0] * WIDTH]
    assert [x.to_list() for x in shard.values()] == [[[]], [[]], [[[], []]], [[0, 0]], [[]], [[]]]


def test_a_batch_without_rows():
    outputs = towers.tower_fn(lambda a, b: {"a": a, "b": b}, devices=cpus(2))(tokens(0), features(0)).outputs
    assert_same(outputs["a"], tokens(0))
    assert_same(outputs["b"], features(0))


def test_a_keras_dense_layer_takes_a_sparse_shard():
    layer, x = keras.layers.Dense(2), features(5)
    function = towers.tower_fn(lambda x: layer(tf.sparse.reorder(x)) ** 2, devices=cpus(2))
    assert_close(function(x).loss, tf.reduce_mean(layer(tf.sparse.to_dense(tf.sparse.reorder(x))) ** 2))
    assert function.verify(x).ok


def test_keywords_go_whole():
    def whole(x, words, table):
        return {"words": words, "total": tf.sparse.reduce_sum(table) + x}

    table = features(4)
    outputs = towers.tower_fn(whole, devices=cpus(2))(tf.zeros(2), words=tokens(3), table=table).outputs
    assert outputs["words"].to_list() == tokens(3).to_list() * 2
    assert_close(outputs["total"], np.full(2, np.sum(table.values)))


def test_a_decoders_output_is_as_wide_as_its_widest_shard():
    def decode(logits, lengths):
        return {"labels": tf.nn.ctc_greedy_decoder(tf.transpose(logits, [1, 0, 2]), lengths)[0][0]}

    batch = np.random.default_rng(0).normal(size=(5, 9, 4)).astype("f"), np.int32([1, 2, 9, 4, 0])
    assert_same(towers.tower_fn(decode, devices=cpus(3))(*batch).outputs["labels"], decode(*batch)["labels"])


def test_the_number_of_values_never_retraces_and_a_width_only_at_first():
    widths = []

    @towers.tower_fn(devices=cpus(2), reduce_retracing=True)
    def function(words, x, extra):
        widths.append(x.shape[1])
        return {"x": x}

    for seed, width in enumerate([3, 3, 3, 3, 4, 5, 6, 7, 8]):
        x = features(4, seed, width)
        assert_same(function(tokens(4, seed), x, extra=tokens(seed)).outputs["x"], x)
    assert widths == [3, None]


def test_xla_is_not_chosen_for_shapes_that_change_in_every_call():
    assert Signatures().read((tokens(3),), {})[0].is_relaxed


def test_in_a_session():
    batch = tokens(5), features(5)
    expected = Model()(*batch)
    with tf.Graph().as_default(), tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(device_count={"CPU": 2})) as run:
        words = tf.compat.v1.ragged.placeholder(tf.int64, 1, [])
        x = tf.compat.v1.sparse_placeholder(tf.float32, [None, WIDTH])
        function = towers.tower_fn(Model().__call__, devices=cpus(2))
        result = function.step(tf.compat.v1.train.GradientDescentOptimizer(0.1), words, x)
        ends = (tf.nest.flatten(each, expand_composites=True) for each in ((words, x), batch))
        feeds = {end: value.numpy() for end, value in zip(*ends, strict=True)}
        run.run(tf.compat.v1.global_variables_initializer())
        loss, outputs, _ = run.run([result.loss, result.outputs, result.train_op], feeds)
        assert run.run(result.loss, feeds) < loss
    assert_close([loss, outputs["embedded"].to_list()], [np.mean(expected["loss"]), expected["embedded"].to_list()])
    assert_same(tf.SparseTensor.from_value(outputs["doubled"]), expected["doubled"])


def test_scipy_matrices():
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.coo_matrix(([1.0, 2.0, 3.0, 4.0], ([2, 0, 2, 0], [0, 1, 0, 0])), (3, 4))
    function = towers.tower_fn(lambda x: {"dense": tf.sparse.to_dense(x)}, devices=cpus(2))
    for x in (matrix, matrix.tocsr(), matrix.tocsc(), matrix.tolil(), sparse.csr_array(matrix)):
        assert_close(function(x).outputs["dense"], matrix.toarray())
    assert matrix.nnz == 4
    with pytest.raises(towers.TowersError, match=r"Convert it with \.tocsr"):
        function(matrix.todok())


def test_mistakes():
    function = towers.tower_fn(lambda words, *_: tf.cast(words, tf.float32), devices=cpus(2))
    with pytest.raises(towers.TowersError, match=r"shapes are \(3, None\), \(4, 6\)"):
        function(tokens(3), features(4))
    with pytest.raises(towers.TowersError, match=r"is a RaggedTensor\. Return its flat_values"):
        function(tokens(3))
    with tf.Graph().as_default(), pytest.raises(towers.TowersError, match="needs a known rank"):
        function(tf.compat.v1.sparse_placeholder(tf.float32))
