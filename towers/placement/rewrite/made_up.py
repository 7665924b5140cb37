"""Made-up requests for a signature: random examples, and examples of a chosen length."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from towers.compat.tensorflow.registry import NodeDef
from towers.placement.read.serving import is_batched, node_name

BATCH_SIZE = 3
_OPEN_AXIS = 32
_MAX_VALUES = 100_000_000
_MAX_SEPARATORS = 6
_DIGITS = (b"1", b"2")

Scope = Mapping[str, NodeDef]
"""The nodes of a graph or of one function, by name."""


class NoVerdictError(Exception):
    """Says why a signature cannot be judged."""


@dataclasses.dataclass(frozen=True)
class _Feature:
    """A feature of a `tf.train.Example` that a model parses. `size` is negative for a variable length."""

    key: str
    dtype: tf.DType
    size: int


@dataclasses.dataclass(frozen=True)
class Style:
    """One guess at how a model's requests are written: as text, or as `tf.train.Example`s with these `features`."""

    words: Sequence[bytes] = _DIGITS
    separator: bytes = b" "
    padding: int = 0
    features: Sequence[_Feature] = ()

    def text(self, length: int) -> bytes:
        if not self.features:
            return self.separator.join(self._words(length))
        example = tf.train.Example()
        for feature in self.features:
            size, held = length if feature.size < 0 else feature.size, example.features.feature[feature.key]
            if feature.dtype == tf.string:
                held.bytes_list.value.extend([b" ".join(self._words(length))] if size == 1 else self._words(size))
            else:
                (held.float_list if feature.dtype.is_floating else held.int64_list).value.extend([1] * size)
        return example.SerializeToString()

    def _words(self, count: int) -> list[bytes]:
        return [self.words[number % len(self.words)] for number in range(count)]


def styles_for(signature: Any, scopes: Sequence[Scope], vocabulary: Sequence[bytes]) -> list[Style]:
    """`scopes` are what the signature runs. Unknown words may count for nothing, so known ones are tried too."""
    dtypes = [tf.as_dtype(info.dtype).base_dtype for info in signature.inputs.values() if is_batched(info)]
    styles = [Style()]
    if tf.string in dtypes:
        features = [feature for scope in scopes for node in scope.values() for feature in _features(node, scope)]
        texts = {text for scope in scopes for name in scope for text in _strings(name, scope, at_most=1)}
        marks = sorted(text for text in texts - {b" "} if 0 < len(text) < 3 and not text.isalnum())
        styles += [Style(separator=mark) for mark in marks[:_MAX_SEPARATORS]]
        styles += [Style(features=features)] if features else []
        styles += [dataclasses.replace(style, words=vocabulary) for style in styles if vocabulary]
    if any(dtype.is_integer and not dtype.is_unsigned for dtype in dtypes):
        styles.append(Style(padding=-1))
    return styles


def random_examples(info: Any, rng: np.random.Generator) -> np.ndarray:
    dtype, shape = _spec(info)
    if not is_batched(info):  # Most often a keep probability or a training flag.
        return np.full(shape, b"" if dtype == tf.string else dtype.is_floating, dtype.as_numpy_dtype)
    if dtype == tf.string:
        return np.array(_DIGITS, object)[rng.integers(0, 2, shape)]
    return (rng.random(shape) if dtype.is_floating else rng.integers(0, 2, shape)).astype(dtype.as_numpy_dtype)


def examples_of_lengths(info: Any, lengths: Sequence[int], style: Style) -> np.ndarray:
    """An example is a text of so many words, or the length itself, or so many entries followed by padding."""
    examples = random_examples(info, np.random.default_rng(0))
    if not is_batched(info):
        return examples
    for number, length in enumerate(lengths):
        is_text, is_single = examples.dtype == object, examples[0:1].size == 1
        if is_text:
            examples[number] = style.text(length)
        elif is_single or examples.dtype.kind != "f":
            examples[number] = length if is_single else 1
        if not is_single:
            examples[number, length:] = b"" if is_text else style.padding if examples.dtype.kind == "i" else 0
    return examples


def _spec(info: Any) -> tuple[tf.DType, list[int]]:
    dtype, known = tf.as_dtype(info.dtype).base_dtype, tf.TensorShape(info.tensor_shape)
    if known.rank is None and dtype == tf.string:  # As TensorFlow 1 models take their examples.
        known = tf.TensorShape([None])
    if known.rank is None or not (dtype.is_floating or dtype.is_integer or dtype in (tf.bool, tf.string)):
        raise NoVerdictError(f"examples cannot be made up for a {dtype.name} input of shape {known}")
    shape = [
        size if size is not None else _OPEN_AXIS if axis else BATCH_SIZE for axis, size in enumerate(known.as_list())
    ]
    if math.prod(shape) > _MAX_VALUES:
        raise NoVerdictError("its input is too large")
    return dtype, shape


def _features(node: NodeDef, scope: Scope) -> Iterator[_Feature]:
    """Both versions of the op take their keys from the third input on: sparse, dense and then ragged ones."""
    if node.op not in ("ParseExample", "ParseExampleV2"):
        return
    sparse, dense, ragged = (
        list(node.attr[key].list.type) if key in node.attr else []
        for key in ("sparse_types", "Tdense", "ragged_value_types")
    )
    shapes = node.attr["dense_shapes"].list.shape if dense else []
    sizes = [-1] * len(sparse) + [math.prod(axis.size for axis in shape.dim) for shape in shapes] + [-1] * len(ragged)
    keys = (key for name in node.input[2:] for key in _strings(name, scope))
    for key, dtype, size in zip(keys, sparse + dense + ragged, sizes, strict=False):
        yield _Feature(key.decode(errors="replace"), tf.as_dtype(dtype), size)


def _strings(tensor: str, scope: Scope, at_most: float = math.inf) -> list[bytes]:
    """The values of a constant of strings, and nothing for any other tensor."""
    node = scope.get(node_name(tensor))
    values = node.attr["value"].tensor.string_val if node and node.op == "Const" else []
    return list(values) if len(values) <= at_most else []
