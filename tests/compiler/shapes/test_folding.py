"""What shape inference says of a value's lengths and numbers is true when the graph runs."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from tests.compiler.rules.cases import BATCH_SIZE, CASES
from tests.compiler.sharding.shards import analysed
from towers.compiler.ir.abstract import BATCH, SymbolicDim
from towers.compiler.rules.reductions import MaybeReduced
from towers.compiler.shapes import folding

raw = tf.raw_ops
STEPS = SymbolicDim(("steps",))
ALL_STEPS = SymbolicDim(("batch", "steps"))
SPEC = tf.TensorSpec([None, None, 4, 1])
RUNS = [(3, 5), (2, 1), (4, 0)]
c = tf.constant


def batches(count):
    return SymbolicDim(("batch",), count)


def strided(s, begin, end, **masks):
    return raw.StridedSlice(input=s, begin=[begin], end=[end], strides=[1], **masks)


SHAPES = [
    ("Const", lambda x, s: c([[1, -2]], tf.int64), [1, -2]),
    ("Shape", lambda x, s: s, [BATCH, STEPS, 4, 1]),
    ("ShapeN", lambda x, s: tf.shape_n([x, x[:, :, 0]])[1], [BATCH, STEPS, 1]),
    ("Size", lambda x, s: tf.size(x), [SymbolicDim(ALL_STEPS.symbols, 4)]),
    ("Rank", lambda x, s: raw.Rank(input=x), [4]),
    ("Add", lambda x, s: raw.Add(x=s, y=s), [batches(2), SymbolicDim(STEPS.symbols, 2), 8, 2]),
    ("AddV2", lambda x, s: s + c([1, 0, -5, 1]), [None, STEPS, -1, 2]),
    ("Sub", lambda x, s: s - tf.stack([s[0], s[0], 5, s[1]]), [0, None, -1, None]),
    ("Mul", lambda x, s: s * tf.stack([s[1], -1, s[0], 0]), [ALL_STEPS, None, batches(4), 0]),
    ("Mul", lambda x, s: s[2] * 1103515245 % 1000, [None]),
    ("FloorDiv", lambda x, s: tf.stack([4 * s[0], s[0], -7, s[0] * s[1]]) // 2, [batches(2), None, -4, None]),
    ("FloorDiv", lambda x, s: tf.stack([4 * s[0], 4, s[0] * s[1]]) // s[0], [4, None, STEPS]),
    ("FloorMod", lambda x, s: tf.stack([s[0], -7]) % 3, [None, 2]),
    ("Maximum", lambda x, s: tf.maximum(s, c([1, 1, 1, 2])), [BATCH, None, 4, 2]),
    ("Maximum", lambda x, s: tf.maximum(s, 3), [None, None, 4, 3]),
    ("Minimum", lambda x, s: tf.minimum(s, 3), [None, None, 3, 1]),
    ("Cast", lambda x, s: tf.cast(s, tf.int64), [BATCH, STEPS, 4, 1]),
    ("Cast", lambda x, s: tf.cast(c([2**32 + 1], tf.int64), tf.int32), None),
    ("Cast", lambda x, s: tf.cast(tf.cast(100 * s[2:], tf.int8), tf.int32), [None, None]),
    ("StridedSlice", lambda x, s: s[-2::-2], [4, BATCH]),
    ("StridedSlice", lambda x, s: s[:-2], [BATCH, STEPS]),
    ("StridedSlice", lambda x, s: strided(s, 2, 3, begin_mask=1, shrink_axis_mask=1), [4]),
    ("StridedSlice", lambda x, s: s[..., 1], None),
    ("StridedSlice", lambda x, s: s[None], None),
    ("StridedSlice", lambda x, s: s[s[0] % 2], None),
    ("Slice", lambda x, s: tf.slice(tf.reshape(s, [2, 2]), [0, 1], [-1, 1]), [STEPS, 1]),
    ("Pack", lambda x, s: tf.stack([s[:2], s[2:]], -1), [BATCH, 4, STEPS, 1]),
    ("Unpack", lambda x, s: tf.unstack(tf.reshape(s, [2, 2]), axis=1)[0], [BATCH, 4]),
    ("ConcatV2", lambda x, s: tf.concat([tf.reshape(s[:2], [2, 1]), [[7], [8]]], -1), [BATCH, 7, STEPS, 8]),
    ("Reshape", lambda x, s: tf.reshape(s, [-1, 1]), [BATCH, STEPS, 4, 1]),
    ("Transpose", lambda x, s: tf.transpose(tf.reshape(s, [2, 2]), [1, 0]), [BATCH, 4, STEPS, 1]),
    ("ExpandDims", lambda x, s: tf.expand_dims(s[:2], -1), [BATCH, STEPS]),
    ("Squeeze", lambda x, s: tf.squeeze(tf.reshape(s[:2], [1, 2, 1]), [0]), [BATCH, STEPS]),
    ("GatherV2", lambda x, s: tf.gather(s, [[2], [0]]), [4, BATCH]),
    ("Prod", lambda x, s: tf.reduce_prod(s[::2], 0, keepdims=True), [batches(4)]),
    ("Prod", lambda x, s: tf.reduce_prod(s, c([], tf.int32)), None),
    ("Sum", lambda x, s: tf.reduce_sum(tf.stack([s[0], 2 * s[0]]), 0), [batches(3)]),
    ("Range", lambda x, s: tf.range(s[2], 0, -3), [4, 1]),
    ("Range", lambda x, s: tf.range(s[0]), None),
    ("Fill", lambda x, s: tf.fill([2], s[0]), [BATCH, BATCH]),
    ("DynamicStitch", lambda x, s: tf.dynamic_stitch([[3, 2, 1, 0], 1], [s, 7]), [1, 7, STEPS, BATCH]),
    ("ListDiff", lambda x, s: tf.concat(raw.ListDiff(x=[5, 3, 1, 3], y=[1, 9]), 0), [5, 3, 3, 0, 1, 3]),
    ("InvertPermutation", lambda x, s: tf.math.invert_permutation([1, 2, 0]), [2, 0, 1]),
    ("ConcatOffset", lambda x, s: raw.ConcatOffset(concat_dim=-4, shape=[s, s, s])[2], [batches(2), 0, 0, 0]),
    ("BroadcastArgs", lambda x, s: tf.broadcast_dynamic_shape(s, [1, 1, 6]), [BATCH, STEPS, 4, 6]),
]


def _as_run(number, batch, steps):
    lengths = {BATCH.symbols[0]: batch, STEPS.symbols[0]: steps}
    return (
        number.factor * np.prod([lengths[name] for name in number.symbols])
        if isinstance(number, SymbolicDim)
        else number
    )


def aval_of(fn):
    """The result's abstract value, with the input's second length named `steps`; and the types of the ops."""
    analysis, _ = analysed(fn, [SPEC], BATCH, [0])
    aval, (own,) = analysis.avals[analysis.region.outputs[0]], analysis.length(analysis.region.inputs[0], 1).symbols

    def named(number):
        if not isinstance(number, SymbolicDim):
            return number
        return SymbolicDim(tuple(sorted("steps" if name == own else name for name in number.symbols)), number.factor)

    value = None if aval.value is None else np.vectorize(named, [object])(aval.value)
    return dataclasses.replace(aval, value=value), {node.type for node in analysis.region.nodes}


def test_every_op_on_shapes_has_a_case():
    assert {op for op, *_ in SHAPES} | {"BroadcastGradientArgs"} == {
        *folding._FROM_SHAPES,
        *folding._FROM_VALUES,
        *folding._BROADCASTS,
    }


@pytest.mark.parametrize(("op", "fn", "expected"), SHAPES, ids=[op for op, *_ in SHAPES])
def test_the_numbers_are_those_of_any_run(op, fn, expected):
    aval, types = aval_of(lambda x: fn(x, raw.Shape(input=x)))
    assert op in types and aval.numbers == expected
    for lengths in RUNS if expected else ():
        x = tf.zeros([*lengths, 4, 1])
        actual = fn(x, tf.shape(x)).numpy()
        assert actual.shape == aval.shape
        assert all(n is None or _as_run(n, *lengths) == true for n, true in zip(expected, actual.flat, strict=True))


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (lambda s: s, ([3], [3])),
        (lambda s: [5], ([3], [0, 1, 2])),
        (lambda s: [s[0], s[1] + 1, 1, 1], ([MaybeReduced(1), 3], [MaybeReduced(1), 2, 3])),
        (lambda s: [1, 5, 4, 2], ([MaybeReduced(1), 3], [0])),
    ],
)
def test_the_axes_that_a_broadcasts_gradient_sums(other, expected):
    def axes(x, side):
        return raw.BroadcastGradientArgs(s0=tf.shape(x), s1=other(tf.shape(x)))[side]

    assert tuple(aval_of(lambda x, side=side: axes(x, side))[0].numbers for side in (0, 1)) == expected


def _with_open_batch(array):
    return tf.TensorSpec([None, *array.shape[1:]] if array.shape[:1] == (BATCH_SIZE,) else array.shape, array.dtype)


def test_the_lengths_of_every_cases_results_are_true_with_open_inputs():
    cases = [case for case in CASES if not case.needs_a_static_batch and "=" not in case.axes]
    arrays = [case.arrays for case in cases]
    specs = tf.nest.map_structure(_with_open_batch, arrays)
    batched = [at for at, spec in enumerate(tf.nest.flatten(specs)) if not spec.shape.is_fully_defined()]

    def fn(arrays):
        return [case.run(*own) for case, own in zip(cases, arrays, strict=True)]

    analysis, _ = analysed(fn, [specs], BATCH, batched)
    results = ((case, result) for case in cases for result in case.run(*case.arrays))
    for value, (case, result) in zip(analysis.region.outputs, results, strict=True):
        for length, true in zip(analysis.avals[value].shape or (), result.shape, strict=False):
            if isinstance(length, int) or length.symbols == BATCH.symbols:
                assert _as_run(length, BATCH_SIZE, None) == true, case
