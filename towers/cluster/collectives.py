"""All-reduce and all-gather across workers, as TensorFlow's ring collectives on each worker's CPU."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

HOST = "/device:CPU:0"
_GROUP_KEY = 0x746F7772
_LENGTHS = np.unique(np.ceil(2 ** np.arange(4, 31, 0.25)).astype(np.int32))
"""TensorFlow remembers every shape that it has gathered, so vectors are padded to one of these: by 19% at most."""


@dataclasses.dataclass(frozen=True, eq=False)
class Ring:
    """The workers' collectives. Each is matched with the one of the same name and size on the other workers.

    So they match even if the workers traced their graphs at different times, or for different shapes. `lanes` are
    ordering tokens: collectives in one lane run in program order, and concurrently with those in other lanes.
    `ranks` has each worker's rank in TensorFlow's collective group, which need not be its index.
    """

    count: int
    lanes: Sequence[tf.Variable]
    ranks: Sequence[int]

    def all_reduce(self, name: str, value: tf.Tensor, lane: int = 0, widens: bool = True) -> tf.Tensor:
        """A sum, of which every worker gets the same bits. With `widens`, half precision is summed in float32."""

        def reduce(flat: tf.Tensor) -> tf.Tensor:
            arguments = self._arguments(name, flat, lane % len(self.lanes))
            return tf.raw_ops.CollectiveReduceV2(merge_op="Add", final_op="Id", **arguments)

        with tf.device(HOST):
            return summed(value, reduce, widens)

    def stack(self, name: str, vector: tf.Tensor) -> tf.Tensor:
        """An all-gather of one int32 vector from each worker, as the rows of a matrix. All have one length, above 0."""
        with tf.device(HOST):
            rows = tf.raw_ops.CollectiveGatherV2(**self._arguments(name, vector[None]))
            rows = rows if list(self.ranks) == sorted(self.ranks) else tf.gather(rows, self.ranks)
            return tf.ensure_shape(rows, [self.count, vector.shape[0]])

    def all_gather(self, name: str, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """All-gathers each tensor along axis 0. Any dtypes and lengths take two collectives: shapes, then bytes."""
        if not tensors:
            return []
        with tf.device(HOST):
            pieces = [_to_bytes(tensor) for tensor in tensors]
            header = tf.concat([[tf.size(piece) for piece in pieces], *map(tf.shape, tensors)], 0)
            widths = [len(tensors), *(tensor.shape.rank for tensor in tensors)]
            sizes, *shapes = tf.split(self.stack(f"{name}/shapes", header), widths, 1)
            words = tf.reduce_max(tf.reduce_sum(sizes, 1)) // 4 + 1
            length = tf.gather(_LENGTHS, tf.searchsorted(_LENGTHS, words[None])[0])
            padding = tf.zeros([4 * length - tf.reduce_sum(header[: len(tensors)])], tf.uint8)
            own = tf.bitcast(tf.reshape(tf.concat([*pieces, padding], 0), [-1, 4]), tf.int32)
            received = tf.reshape(tf.bitcast(self.stack(name, own), tf.uint8), [self.count, -1])
            by_worker = [
                tf.split(row, tf.concat([sizes[worker], [-1]], 0), num=len(tensors) + 1)
                for worker, row in enumerate(tf.unstack(received, self.count))
            ]
            return [
                _concatenated([encoded[number] for encoded in by_worker], shapes[number], tensor)
                for number, tensor in enumerate(tensors)
            ]

    def _arguments(self, name: str, value: tf.Tensor, lane: int = 0) -> dict[str, object]:
        return {
            "input": value,
            "group_size": self.count,
            "group_key": _GROUP_KEY,
            "instance_key": instance_key(f"{name} {lane}", value),
            "ordering_token": [self.lanes[lane].handle],
            "communication_hint": "ring",
        }


def summed(value: tf.Tensor, reduce: Callable[[tf.Tensor], tf.Tensor], widens: bool = True) -> tf.Tensor:
    """Calls `reduce` on the value as a vector of a dtype that collectives take."""
    if value.dtype.is_complex:
        pair = summed(tf.stack([tf.math.real(value), tf.math.imag(value)]), reduce)
        return tf.complex(pair[0], pair[1])
    wide = tf.int64 if value.dtype.is_integer else tf.float32 if widens and value.dtype.size < 4 else value.dtype
    total = reduce(tf.reshape(tf.cast(value, wide), [-1]))
    return tf.ensure_shape(tf.reshape(tf.cast(total, value.dtype), tf.shape(value)), value.shape)


def instance_key(name: str, value: tf.Tensor) -> int | tf.Tensor:
    """TensorFlow remembers the shape and the dtype that it has seen with a key, so both are part of it."""
    size, base = value.shape.num_elements(), zlib.crc32(f"{name} {value.dtype.name}".encode()) >> 1
    return tf.bitwise.bitwise_xor(base, tf.size(value)) if size is None else base ^ size


def _to_bytes(tensor: tf.Tensor) -> tf.Tensor:
    flat = tf.reshape(tensor, [-1])
    if tensor.dtype == tf.string:
        text = tf.io.decode_raw(tf.strings.reduce_join(flat), tf.uint8)
        return tf.concat([_to_bytes(tf.strings.length(flat)), text], 0)
    return tf.reshape(tf.cast(flat, tf.uint8) if tensor.dtype == tf.bool else tf.bitcast(flat, tf.uint8), [-1])


def _from_bytes(data: tf.Tensor, dtype: tf.DType, count: tf.Tensor) -> tf.Tensor:
    if dtype == tf.string:
        lengths = _from_bytes(data[: 4 * count], tf.int32, count)
        letters = tf.gather([bytes([code]) for code in range(256)], tf.cast(data[4 * count :], tf.int32))
        return tf.strings.reduce_join(tf.RaggedTensor.from_row_lengths(letters, lengths, validate=False), 1)
    if dtype.size == 1:
        return tf.cast(data, dtype)
    return tf.bitcast(tf.reshape(data, [-1, dtype.size]), dtype)


def _concatenated(shards: Sequence[tf.Tensor], shapes: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Decodes each worker's bytes, given a row of `shapes` for each. An empty shard's other axes need not match."""
    lengths, others = shapes[:, 0], tf.gather(shapes, tf.argmax(shapes[:, 0]))[1:]
    agree = tf.reduce_all(tf.equal(shapes[:, 1:], others) | tf.equal(lengths, 0)[:, None])
    check = tf.raw_ops.Assert(
        condition=agree, data=["Cannot all-gather examples whose shapes differ between workers:", shapes], summarize=64
    )
    values = [_from_bytes(data, like.dtype, tf.reduce_prod(shapes[worker])) for worker, data in enumerate(shards)]
    with tf.control_dependencies([check] if check else []):
        gathered = tf.reshape(tf.concat(values, 0), tf.concat([[tf.reduce_sum(lengths)], others], 0))
    return tf.ensure_shape(gathered, [None, *like.shape[1:]])
