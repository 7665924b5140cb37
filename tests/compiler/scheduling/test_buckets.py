"""Buckets give back what was put in, and copy no more than they must."""

import numpy as np
import pytest
import tensorflow as tf

from towers.compiler.ir.values import Value
from towers.compiler.scheduling.buckets import Item, make_buckets, unpack_all


def items_of(shapes, dtype=tf.float32):
    return [
        Item(Value(label=str(number)), tf.TensorShape(shape), dtype, "/cpu:0") for number, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_unpacking_undoes_packing(seed):
    random = np.random.default_rng(seed)
    shapes = [random.choice([0, 1, 3, 16, 32], random.integers(3)).tolist() for _ in range(random.integers(1, 9))]
    items = items_of(shapes, [tf.float16, tf.float32, tf.int64][seed % 3])
    values = {item.value: tf.cast(random.integers(0, 999, item.shape.as_list()), item.dtype) for item in items}
    buckets = make_buckets(items, pack_large=True)
    found = unpack_all(buckets, {bucket.value: bucket.pack(*map(values.get, bucket.values)) for bucket in buckets})
    assert found.keys() == values.keys()
    for value, tensor in values.items():
        np.testing.assert_array_equal(found[value], tensor, strict=True)


def test_an_unaligned_item_does_not_force_a_copy_of_the_others():
    (bucket,) = make_buckets(items_of([[10], [16, 4], [], [32]]), pack_large=True)
    flat = tf.zeros(bucket.spec.shape)
    found = unpack_all([bucket], {bucket.value: flat})
    shares = {value.label for value, tensor in found.items() if np.shares_memory(memoryview(tensor), memoryview(flat))}
    assert shares >= {"1", "3"}


def test_a_bucket_has_a_maximum_size():
    buckets = make_buckets(items_of([[2**12, 2**12]] * 2**11), pack_large=True)
    assert max(bucket.spec.shape.num_elements() for bucket in buckets) <= 2**26
