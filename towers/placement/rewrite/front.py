"""The graph around a model's replicas, which shards a request's examples and concatenates the answers."""

import dataclasses
import re
from typing import Any

import tensorflow as tf

from towers.core.splitting import global_batch
from towers.placement.read.serving import is_batched, tensor_name


@dataclasses.dataclass(frozen=True)
class Ports:
    """One replica's ends of one signature, by the tensor names of the original model.

    `shards` are the tensors that the replica reads, and `answers` the stand-in nodes for what it gives back.
    """

    shards: dict[str, str]
    answers: dict[str, str]


def build_front(signature: Any, scope: str, count: int) -> list[Ports]:
    """Adds a signature's split and concat to the default graph, and points `signature` at their ends."""
    with tf.name_scope(scope):
        inputs = {name: _placeholder(info, key) for name, (key, info) in _by_tensor(signature.inputs).items()}
        batched = {tensor_name(info.name) for info in signature.inputs.values() if is_batched(info)}
        batch = global_batch([inputs[name] for name in sorted(batched)])
        ports, answers = [], []
        for span in batch.shards(count):
            start = span.or_last_example_of(batch).offset  # The example that pads an empty shard is dropped below.
            stop = span.offset + span.size
            shards = {name: (x[start:stop] if name in batched else x).name for name, x in inputs.items()}
            ends = {name: _stand_in(info) for name, (_, info) in _by_tensor(signature.outputs).items()}
            ports.append(Ports(shards, {name: end.op.name for name, end in ends.items()}))
            answers.append((ends, stop - start))
        for key, info in sorted(signature.outputs.items()):
            pieces = [_checked(ends[tensor_name(info.name)], size, key) for ends, size in answers]
            gathered = tf.concat(pieces, 0)[: batch.size]
            info.name = tf.ensure_shape(gathered, tf.TensorShape(info.tensor_shape), name=_op_name(key)).name
    for info in signature.inputs.values():
        info.name = inputs[tensor_name(info.name)].name
    return ports


def _checked(answer: tf.Tensor, size: tf.Tensor, key: str) -> tf.Tensor:
    matches = tf.equal(tf.concat([tf.shape(answer), [-1]], 0)[0], size)
    message = f"The output '{key}' does not have one row per example, so this model cannot be replicated."
    with tf.control_dependencies([tf.raw_ops.Assert(condition=matches, data=[message])]):
        return tf.identity(answer)


def _by_tensor(infos: Any) -> dict[str, tuple[str, Any]]:
    return {tensor_name(info.name): (key, info) for key, info in sorted(infos.items())}


def _placeholder(info: Any, key: str) -> tf.Tensor:
    return tf.compat.v1.placeholder(
        tf.as_dtype(info.dtype).base_dtype, tf.TensorShape(info.tensor_shape), _op_name(key)
    )


def _stand_in(info: Any) -> tf.Tensor:
    return tf.compat.v1.placeholder(tf.as_dtype(info.dtype).base_dtype, name="answer")


def _op_name(key: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", key) or "tensor"
