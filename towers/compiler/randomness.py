"""The passes over random ops: they make each draw a function of a key, or turn it off.

TensorFlow's stateful random ops keep their position inside the kernel. No checkpoint reaches it, and all copies of
a seeded op would draw the same.
"""

import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord
from towers.compiler.ir.effects import callbacks_in_order
from towers.compiler.ir.inlining import as_ops, new_arguments, read_function
from towers.compiler.ir.nodes import Node, ancestors, compute, evaluate, output_specs, prune, trace_function
from towers.compiler.ir.values import CALL_COUNT, SHARD_OFFSET, Value

KEY, EXAMPLE = Value(label="random_key"), Value(label="example")
_KEY_SPEC = tf.TensorSpec([2], tf.int64)
_STATELESS_DRAW = re.compile("Stateless(Multinomial|(Parameterized)?TruncatedNormal|Random(?!Get)|Shuffle)")
_BOX = "SampleDistortedBoundingBoxV2"
_BOX_SETTINGS = ("aspect_ratio_range", "area_range", "max_attempts", "use_image_if_no_bounding_boxes")

# The stateless equivalent of each stateful op, as a function of that op, a seed, and the op's inputs.
_STATELESS: dict[str, Callable[..., Any]] = {
    "RandomUniform": lambda op, seed, shape: tf.random.stateless_uniform(shape, seed, dtype=_dtype(op)),
    "RandomUniformInt": lambda op, seed, shape, *bounds: tf.random.stateless_uniform(shape, seed, *bounds, _dtype(op)),
    "RandomStandardNormal": lambda op, seed, shape: tf.random.stateless_normal(shape, seed, dtype=_dtype(op)),
    "TruncatedNormal": lambda op, seed, shape: tf.random.stateless_truncated_normal(shape, seed, dtype=_dtype(op)),
    "ParameterizedTruncatedNormal": lambda op, seed, shape, *bounds: tf.random.stateless_parameterized_truncated_normal(
        shape, seed, *bounds
    ),
    "Multinomial": lambda op, seed, logits, count: tf.random.stateless_categorical(logits, count, seed, _dtype(op)),
    "RandomShuffle": lambda op, seed, value: tf.random.experimental.stateless_shuffle(value, seed),
    "RandomGamma": lambda op, seed, shape, alpha: tf.raw_ops.StatelessRandomGammaV2(
        shape=_samples_of(shape, alpha), seed=seed, alpha=alpha
    ),
    "RandomPoissonV2": lambda op, seed, shape, rate: tf.random.stateless_poisson(
        _samples_of(shape, rate), seed, rate, _dtype(op)
    ),
    _BOX: lambda op, seed, *inputs: tf.image.stateless_sample_distorted_bounding_box(
        *inputs[:2], seed, inputs[2], **{name: op.source.get_attr(name) for name in _BOX_SETTINGS}
    ),
}

# The ops whose kernels have a stateless twin that takes Philox's key and counter as they are.
_WITH_COUNTER = {
    "RandomShuffle": "StatelessShuffle",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_RESERVED_PER_NUMBER = 256
_SHARD_STRIDE = 0x9E3779B97F4A7C15 >> 1


Randomness: TypeAlias = Callable[[Sequence[Node]], list[Node]]
"""`keyed_on_call_and_shard` with its seeds, or `without_randomness`."""


def keyed_on_call_and_shard(nodes: Sequence[Node], seed: int | None, entropy: int) -> list[Node]:
    """Makes each draw a function of the seeds, the op, the number of earlier calls and the shard's offset.

    `entropy` stands in where neither `seed`, the op nor TensorFlow's global seed gives one. Without `seed`, a
    seeded op outside all loops and branches draws what its own kernel would.
    """

    def stream(op: OpRecord, number: int) -> tuple[int, int]:
        return _hash(number, _seeds(op), entropy if seed is None and not any(_seeds(op)) else seed), 0

    return [_key_of_call_and_shard(), *_keyed(nodes, stream, follows_kernels=seed is None)]


def keyed_as_ops(nodes: Sequence[Node], randomness: Randomness, specs: Mapping[Value, tf.TensorSpec]) -> list[Node]:
    """Applies one of these passes to a trace of the global batch, and expands the nodes that it made into plain ops."""
    known = {**specs, **output_specs(nodes), KEY: _KEY_SPEC}
    key, *keyed = randomness(nodes)
    if not any(KEY in node.inputs for node in keyed):
        return keyed
    first = compute(KEY, lambda calls: key.build(calls, tf.constant(0))[0], CALL_COUNT)
    ops = as_ops(first, [known[CALL_COUNT]])
    for node in keyed:
        ops += as_ops(node, [known[value] for value in node.inputs]) if node.op and node.op.replaced else [node]
    return ops


def keyed_on_example(nodes: Sequence[Node]) -> list[Node]:
    """Makes each draw a function of the op, and of the int64 scalar `EXAMPLE`."""
    key = compute(KEY, lambda example: tf.stack([example, 0]), EXAMPLE)
    return [key, *_keyed(nodes, lambda op, number: (0, number))]


def without_randomness(nodes: Sequence[Node]) -> list[Node]:
    """Makes every draw the same for any split of the batch: dropout keeps all, noise is 0, shuffles do nothing."""

    def applies(op_type: str) -> bool:
        return op_type in _STATELESS or bool(_STATELESS_DRAW.match(op_type))

    def replacement(op: OpRecord, number: int, key: tf.Tensor, *inputs: tf.Tensor) -> Any:
        if op.type == _BOX:
            return _STATELESS[_BOX](op, [0, 0], *inputs)
        if "Shuffle" in op.type:
            return inputs[0]
        zeros = tf.zeros_like(op.copy(*inputs)[0])
        if "UniformInt" in op.type:
            return zeros + inputs[-2]
        return zeros + 0.999 if "Uniform" in op.type and zeros.dtype.is_floating else zeros

    return [_key_of_call_and_shard(), *_Rewriter(applies, replacement).rewrite(nodes)]


def _keyed(nodes: Sequence[Node], stream: Callable[..., tuple[int, int]], follows_kernels: bool = False) -> list[Node]:
    """Makes the stateful random ops stateless. Each one's seed is `KEY` plus its own `stream(op, number)`."""

    def replacement(op: OpRecord, number: int, key: tf.Tensor, *inputs: tf.Tensor) -> Any:
        return _STATELESS[op.type](op, key + tf.constant(stream(op, number), tf.int64), *inputs)

    return _Rewriter(_STATELESS.__contains__, replacement, follows_kernels).rewrite(nodes)


def _as_its_kernel(op: OpRecord, key: tf.Tensor, first: tf.Tensor, *bounds: tf.Tensor) -> tf.Tensor:
    """What the stateful kernel draws after as many runs as there have been calls, all of them of this size.

    Its two seeds are Philox's key and the counter's high word, and each run moves the low word on by a fixed amount.
    """
    calls, offset, (seed, seed2) = key[1] // (1 << 32), key[1] % (1 << 32), _seeds(op)
    if op.type == "RandomShuffle":
        per_run, given = (tf.shape(first, tf.int64)[0] + 2) // 4 if first.shape.rank else 0, {"value": first}
    else:
        per_run, given = tf.reduce_prod(tf.cast(first, tf.int64)) * _RESERVED_PER_NUMBER, {"shape": first}
        given |= {"minval": bounds[0], "maxval": bounds[1]} if bounds else {"dtype": _dtype(op)}
    counter = tf.bitcast(tf.stack([calls * per_run, offset * _SHARD_STRIDE + seed2]), tf.uint64)
    own_key = tf.bitcast(tf.constant([seed], tf.int64), tf.uint64)
    draw = getattr(tf.raw_ops, _WITH_COUNTER[op.type])
    return draw(key=own_key, counter=counter, alg=tf.random.Algorithm.PHILOX.value, **given)


def _key_of_call_and_shard() -> Node:
    def key(calls: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        return tf.stack([tf.zeros_like(calls), calls * (1 << 32) + tf.cast(offset, tf.int64)])

    return compute(KEY, key, CALL_COUNT, SHARD_OFFSET, label="random_key")


@dataclasses.dataclass(frozen=True)
class _Rewriter:
    """Replaces the ops that it `applies` to, at any depth, by `replacement(op, number, key, *inputs)`.

    In a `tf.function`, ops with one seed draw alike for as long as they run equally often, which is how an image and
    its mask get the same flip. So those on one `path` of loops and branches share the number of the first.
    """

    applies: Callable[[str], bool]
    replacement: Callable[..., Any]
    follows_kernels: bool = False
    numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    path: tuple[Hashable, ...] = ()
    firsts: dict[Hashable, int] = dataclasses.field(default_factory=dict)

    def rewrite(self, nodes: Sequence[Node]) -> list[Node]:
        return [new for node in nodes for new in (self._rewritten(node, node.op, nodes) if node.op else [node])]

    def _rewritten(self, node: Node, op: OpRecord, nodes: Sequence[Node]) -> list[Node]:
        if self.applies(op.type):
            number = next(self.numbers)
            number = self._first(_seeds(op), number) if any(_seeds(op)) else number
            draw = functools.partial(self.replacement, op, number)
            # How often an op in a loop or a branch has run does not follow from the number of calls.
            if self.follows_kernels and any(_seeds(op)) and op.type in _WITH_COUNTER and not self.path:
                draw = functools.partial(_as_its_kernel, op)

            def build(key: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
                if (shape := _fixed_shape(op)) is not None:
                    inputs = shape, *inputs[1:]
                pairs = zip(tf.nest.flatten(draw(key, *inputs)), op.source.outputs, strict=True)
                return [tf.ensure_shape(drawn, original.shape) for drawn, original in pairs]

            specs = [_KEY_SPEC, *(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in op.source.inputs)]
            ops = as_ops(Node(build, (KEY, *node.inputs), node.outputs), specs)
            return [dataclasses.replace(each, place=op.device or each.place) for each in ops]
        if replaced := frozenset(filter(self.applies, op.inner_types())):
            build, op = self._passing_key(op, nodes, node.inputs), dataclasses.replace(op, replaced=replaced)
            return [dataclasses.replace(node, build=build, inputs=(KEY, *node.inputs), op=op)]
        return [node]

    def _first(self, kind: Hashable, number: int) -> int:
        return self.firsts.setdefault((self.path, kind), number)

    def _passing_key(self, op: OpRecord, nodes: Sequence[Node], sources: Sequence[Value]) -> Callable[..., Any]:
        """Rebuilds a call, branch or loop with the key as one more argument. A loop changes it in every iteration."""
        number, rebuilt = next(self.numbers), dict[str, Any]()
        stride = _hash(self._first("loop", number)) if "body" in op.attrs else 0

        def rebuild(attribute: str, graph: tf.Graph) -> Any:
            if graph.name not in rebuilt:
                step = () if attribute == "f" else (attribute,) if stride else (formula(nodes, sources[0]), attribute)
                numbers = (_hash(number, attribute, inner) for inner in itertools.count())
                inside = dataclasses.replace(self, numbers=numbers, path=self.path + step)
                rebuilt[graph.name] = inside._with_key(graph, stride if attribute == "body" else None)
            return rebuilt[graph.name]

        return lambda key, *inputs: op.copy_with_extra_input(inputs, key, rebuild)

    def _with_key(self, graph: tf.Graph, stride: int | None) -> Any:
        """The graph as a function that takes the key last. With a `stride`, it also returns the next key."""
        nodes, results = read_function(graph, inputs := new_arguments(graph))
        nodes = prune(self.rewrite(nodes), results)

        def keyed(*arguments: tf.Tensor) -> list[tf.Tensor]:
            with callbacks_in_order(nodes):
                *outputs, key = evaluate(nodes, dict(zip([*inputs, KEY], arguments, strict=True)), [*results, KEY])
            return outputs if stride is None else [*outputs, key + tf.constant([stride, 0], tf.int64)]

        keyed.__name__ = f"{graph.name}_keyed"  # Later passes tell an op's functions apart by their names.
        return trace_function(keyed, [*(tf.TensorSpec(each.shape, each.dtype) for each in graph.inputs), _KEY_SPEC])


def formula(nodes: Sequence[Node], value: Value) -> Hashable:
    """A key that is equal for two values that are computed alike, such as one condition that is written out twice."""
    formulas: dict[Value, Hashable] = {}
    for node in ancestors(nodes, [value]):
        if node.op and (any(_seeds(node.op)) or not node.has_effect):
            attrs = sorted((key, attr.SerializeToString(deterministic=True)) for key, attr in node.op.attrs.items())
            own = _hash(node.type, attrs, [formulas.get(source, source) for source in node.inputs])
            formulas |= {output: (own, port) for port, output in enumerate(node.outputs)}
    return formulas.get(value, value)


def _fixed_shape(op: OpRecord) -> tf.Tensor | None:
    """The op's `shape` argument as a constant, so that what replaces the op has static shapes too."""
    given = tf.get_static_value(op.source.inputs[0]) if op.source.op_def.input_arg[0].name == "shape" else None
    return None if given is None else tf.constant(given)


def _seeds(op: OpRecord) -> tuple[int, ...]:
    return tuple(op.attrs[name].i for name in ("seed", "seed2") if name in op.attrs)


def _dtype(op: OpRecord) -> tf.DType:
    return op.source.outputs[0].dtype


def _samples_of(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


def _hash(*items: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(items).encode(), digest_size=8).digest(), "little", signed=True)
