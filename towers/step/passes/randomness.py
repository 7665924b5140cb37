"""The passes over random ops: one gives each shard and call its own stream, the other turns them off."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord
from towers.step.tracing.nodes import TOWER, Node, compute, emit, prune, read_graph

_KEY = "random_key"
_STATELESS_TYPES = (
    "StatelessMultinomial",
    "StatelessParameterizedTruncatedNormal",
    "StatelessRandom",
    "StatelessShuffle",
    "StatelessTruncatedNormal",
)

# Each stateful op as a function of its output's dtype, a seed, and its own inputs.
_STATELESS: dict[str, Callable[..., Any]] = {
    "RandomUniform": lambda dtype, seed, shape: tf.random.stateless_uniform(shape, seed, dtype=dtype),
    "RandomUniformInt": lambda dtype, seed, shape, low, high: tf.random.stateless_uniform(
        shape, seed, low, high, dtype
    ),
    "RandomStandardNormal": lambda dtype, seed, shape: tf.random.stateless_normal(shape, seed, dtype=dtype),
    "TruncatedNormal": lambda dtype, seed, shape: tf.random.stateless_truncated_normal(shape, seed, dtype=dtype),
    "ParameterizedTruncatedNormal": lambda dtype, seed, shape, *bounds: (
        tf.random.stateless_parameterized_truncated_normal(shape, seed, *bounds)
    ),
    "Multinomial": lambda dtype, seed, logits, count: tf.random.stateless_categorical(logits, count, seed, dtype),
    "RandomShuffle": lambda dtype, seed, value: tf.random.experimental.stateless_shuffle(value, seed),
    "RandomGamma": lambda dtype, seed, shape, alpha: tf.raw_ops.StatelessRandomGammaV2(
        shape=_samples_of(shape, alpha), seed=seed, alpha=alpha
    ),
    "RandomPoissonV2": lambda dtype, seed, shape, rate: tf.random.stateless_poisson(
        _samples_of(shape, rate), seed, rate, dtype
    ),
}


def _samples_of(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


@dataclasses.dataclass(frozen=True)
class _Rule:
    """Which ops a pass rewrites, and the function of `(key, *inputs)` that stands in for one."""

    applies: Callable[[str], bool]
    replacement: Callable[[OpRecord, int], Callable[..., tf.Tensor]]


def keyed_on_call_and_shard(nodes: Sequence[Node], seed: int | None, entropy: int) -> list[Node]:
    """Makes stateful random ops stateless, keyed on the seeds, the op, `calls` and the shard's `offset`.

    `entropy` stands in where neither `seed`, the op nor TensorFlow's global seed gives one.
    """

    def replacement(op: OpRecord, number: int) -> Callable[..., tf.Tensor]:
        seeds = (op.attrs["seed"].i, op.attrs["seed2"].i)
        own = _hash(number, seeds, entropy if seed is None and not any(seeds) else seed)
        draw, dtype = _STATELESS[op.type], op.source.outputs[0].dtype
        return lambda key, *inputs: draw(dtype, key + tf.constant([own, 0], tf.int64), *inputs)

    # XLA draws other numbers from the same seed. Kept out of it, a run repeats whatever `xla: auto` picks.
    nodes = [
        dataclasses.replace(n, place=n.place or TOWER) if n.type.startswith(_STATELESS_TYPES) else n for n in nodes
    ]
    return _with_key(nodes, _Rule(_STATELESS.__contains__, replacement))


def without_randomness(nodes: Sequence[Node]) -> list[Node]:
    """Makes every draw the same for any split of the batch: dropout keeps all, noise is 0, shuffles do nothing."""

    def applies(op_type: str) -> bool:
        is_draw = op_type.startswith(_STATELESS_TYPES) and not op_type.startswith("StatelessRandomGet")
        return is_draw or op_type in _STATELESS

    def replacement(op: OpRecord, number: int) -> Callable[..., tf.Tensor]:
        def constant(key: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
            if "Shuffle" in op.type:
                return inputs[0]
            zeros = tf.zeros_like(op.copy(*inputs)[0])
            if "UniformInt" in op.type:
                return zeros + inputs[-2]
            return zeros + 0.999 if "Uniform" in op.type and zeros.dtype.is_floating else zeros

        return constant

    return _with_key(nodes, _Rule(applies, replacement))


def _with_key(nodes: Sequence[Node], rule: _Rule) -> list[Node]:
    def key(calls: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        return tf.stack([tf.zeros_like(calls), calls * (1 << 32) + tf.cast(offset, tf.int64)])

    return [compute(_KEY, key, "calls", "offset"), *_rewrite(nodes, rule, itertools.count())]


def _rewrite(nodes: Sequence[Node], rule: _Rule, numbers: Iterator[int]) -> list[Node]:
    def rewritten(node: Node) -> Node:
        op = node.op
        if op is not None and rule.applies(op.type):
            draw, shape = rule.replacement(op, next(numbers)), op.source.outputs[0].shape
            place = op.device or TOWER
            return compute(
                node.outputs[0], lambda *a: tf.ensure_shape(draw(*a), shape), _KEY, *node.inputs, place=place
            )
        if op is not None and any(map(rule.applies, op.inner_types())):
            return dataclasses.replace(node, build=_passing_key(op, rule, next(numbers)), inputs=(_KEY, *node.inputs))
        return node

    return [rewritten(node) for node in nodes]


def _passing_key(op: OpRecord, rule: _Rule, number: int) -> Callable[..., list[tf.Tensor]]:
    """Builds a branch or a loop again, with the key as one more argument. A loop changes it every round."""
    rebuilt: dict[str, Any] = {}

    def rebuild(attribute: str, graph: tf.Graph) -> Any:
        names = [tensor.name for tensor in graph.inputs]
        nodes, name_of = read_graph(graph, dict(zip(names, names, strict=True)))
        results = [name_of(tensor) for tensor in graph.outputs]
        numbers = (_hash(number, attribute, inner) for inner in itertools.count())
        nodes = prune(_rewrite(nodes, rule, numbers), results)

        def keyed(*arguments: tf.Tensor) -> list[tf.Tensor]:
            values = dict(zip([*names, _KEY], arguments, strict=True))
            emit(nodes, values)
            next_key = [values[_KEY] + tf.constant([_hash(number), 0], tf.int64)] if attribute == "body" else []
            return [values[name] for name in results] + next_key

        specs = [*(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in graph.inputs), tf.TensorSpec([2], tf.int64)]
        with tf.device(None):
            return tf.function(keyed, autograph=False).get_concrete_function(*specs)

    def once(attribute: str, graph: tf.Graph) -> Any:
        if graph.name not in rebuilt:
            rebuilt[graph.name] = rebuild(attribute, graph)
        return rebuilt[graph.name]

    return lambda key, *inputs: op.copy_with_extra_input(inputs, key, once)


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True)
