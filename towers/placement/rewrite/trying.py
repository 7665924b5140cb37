"""Tries a model's signatures on made-up examples, to catch one whose answer for an example depends on the others."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from towers.compat.tensorflow.registry import MetaGraphDef, NodeDef
from towers.compat.tensorflow.saved_model_files import SavedModelLoader
from towers.placement.read.serving import is_batched
from towers.placement.rewrite.made_up import (
    BATCH_SIZE,
    NoVerdictError,
    Scope,
    examples_of_lengths,
    random_examples,
    styles_for,
)

_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 2e-2
_HALVES = (tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum)
_LENGTHS = ((1, 4), (8, 24), (24, 120))
"""Of a short example and a long one. A model may need a least length, have a greatest, or round its padding up."""
_REPEATS = 5
_WORDS_PER_TABLE = 8
_TABLES = ("HashTableV2", "MutableHashTableV2")
_PADDERS = ("RaggedTensorToTensor", "SparseToDense")
_FIXED_LENGTH = "Pad to a fixed length, with output_sequence_length or to_tensor(shape=...)"

_Values = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Findings:
    """`mixing` says how each faulty signature failed, and `untried` why others could not be judged."""

    mixing: dict[str, str]
    untried: dict[str, str]


def try_signatures(folder: Path, meta: MetaGraphDef, scopes: Mapping[str, Sequence[Scope]]) -> Findings:
    """Loads the model on the CPU. `scopes` has the signatures to try, each with the nodes that it runs."""
    findings = Findings({}, {})
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        try:
            SavedModelLoader(str(folder)).load(session, meta.meta_info_def.tags, clear_devices=True)
        except (tf.errors.OpError, ValueError, KeyError) as error:
            return Findings({}, dict.fromkeys(scopes, f"the model does not load here ({_first_line(error)})"))
        vocabulary = _vocabulary(session)
        for key in scopes:
            try:
                if fault := _Trial(session, meta.signature_def[key], scopes[key], vocabulary).fault():
                    findings.mixing[key] = fault
            except NoVerdictError as error:
                findings.untried[key] = str(error)
    return findings


@dataclasses.dataclass(frozen=True)
class _Trial:
    """The trial of one signature. `random` collects the outputs that turn out to differ between runs of one request."""

    session: tf.compat.v1.Session
    signature: Any
    scopes: Sequence[Scope]
    vocabulary: Sequence[bytes]
    random: set[str] = dataclasses.field(default_factory=set)

    def fault(self) -> str | None:
        """A request that the model rejects says nothing, as long as it accepts another."""
        failure, first = None, None
        for requests in self._requests():
            try:
                answers = [self._run(request) for request in requests]
                if fault := self._compared(requests, answers):
                    return fault
                first = first or (requests[0], answers[0])
            except (tf.errors.OpError, ValueError) as error:
                failure = error
        if first is None:
            raise NoVerdictError(f"it fails on made-up input ({type(failure).__name__})")
        if random := self.random or self._random_outputs(*first):
            raise NoVerdictError(f"its output '{min(random)}' is random")
        for key, info in sorted(self.signature.outputs.items()):
            if self._padder and not tf.as_dtype(info.dtype).is_floating:
                raise NoVerdictError(f"{self._padding}, and its output '{key}' has no floats that would show an effect")
        return None

    def _requests(self) -> Iterator[tuple[_Values, _Values]]:
        """Pairs that differ only in the middle example's neighbours: first in values, and then in lengths."""
        infos, rng = [info for _, info in sorted(self.signature.inputs.items())], np.random.default_rng(0)
        first, second = ({info.name: random_examples(info, rng) for info in infos} for _ in range(2))
        for info in filter(is_batched, infos):
            second[info.name][1] = first[info.name][1]
        yield first, second
        for style in styles_for(self.signature, self.scopes, self.vocabulary):
            for short, long in _LENGTHS:
                first, second = (
                    {info.name: examples_of_lengths(info, [other, short, other], style) for info in infos}
                    for other in (short, long)
                )
                yield first, second

    def _compared(self, requests: Sequence[_Values], answers: Sequence[_Values]) -> str | None:
        for key in sorted(self.signature.outputs):
            one, other = (answer[key] for answer in answers)
            if odd := [shape for shape in (one.shape, other.shape) if shape[:1] != (BATCH_SIZE,)]:
                return f"has no batch axis in its output '{key}': {BATCH_SIZE} examples gave the shape {odd[0]}"
            if one.shape == other.shape and (key in self.random or not _differ(one[1:2], other[1:2], self._tolerance)):
                continue
            is_padded = self._padder and one.shape != other.shape  # That shows even where the values are random.
            runs = zip(requests, answers, strict=True)
            if not is_padded and any(key in self._random_outputs(*run, _REPEATS) for run in runs):
                self.random.add(key)
                continue
            if one.shape != other.shape:
                return (
                    f"has an output '{key}' that is as wide as the batch's longest example, so the shards cannot be "
                    f"concatenated: one example had the shape {one.shape[1:]}, and {other.shape[1:]} beside others. "
                    f"{_FIXED_LENGTH}"
                )
            if self._padder:
                return (
                    f"mixes examples: its output '{key}' for one example changes with the others, and {self._padding}. "
                    f"{_FIXED_LENGTH}, or mask the padding"
                )
            return (
                f"mixes examples: its output '{key}' for one example changes with the others, as in training-mode "
                "batch norm or with padding to the batch's longest example"
            )
        return None

    def _run(self, request: _Values) -> _Values:
        answer = self.session.run({key: info.name for key, info in self.signature.outputs.items()}, request)
        return {key: np.asarray(value) for key, value in answer.items()}

    def _random_outputs(self, request: _Values, answer: _Values, repeats: int = 1) -> set[str]:
        return {key for _ in range(repeats) for key, again in self._run(request).items() if _differ(answer[key], again)}

    @functools.cached_property
    def _padder(self) -> NodeDef | None:
        """A node that pads examples to a length that the graph leaves open, which is harmless only with a mask."""
        return next((node for scope in self.scopes for node in scope.values() if _pads_to_open_length(node)), None)

    @functools.cached_property
    def _tolerance(self) -> float:
        """Even masked padding changes the order of sums, and so their rounding."""
        types = {node.attr["T"].type for scope in self.scopes for node in scope.values() if "T" in node.attr}
        return _HALF_PRECISION_TOLERANCE if self._padder and types.intersection(_HALVES) else _TOLERANCE

    @property
    def _padding(self) -> str:
        assert self._padder is not None
        return f"it pads to the batch's longest example, in {self._padder.op} '{self._padder.name}'"


def _pads_to_open_length(node: NodeDef) -> bool:
    if node.op not in _PADDERS:
        return False
    shapes = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else []
    return not shapes or not tf.TensorShape(shapes[0])[1:].is_fully_defined()


def _vocabulary(session: tf.compat.v1.Session) -> list[bytes]:
    """A few words from each of the model's tables."""
    words = []
    for table in session.graph.get_operations():
        if table.type in _TABLES and table.get_attr("key_dtype") == tf.string:
            keys, _ = tf.raw_ops.LookupTableExportV2(
                table_handle=table.outputs[0], Tkeys=tf.string, Tvalues=table.get_attr("value_dtype")
            )
            with contextlib.suppress(tf.errors.OpError):  # No initializer fills it.
                words += sorted(filter(bytes.isalpha, session.run(keys)))[-_WORDS_PER_TABLE:]
    return words


def _differ(one: np.ndarray, other: np.ndarray, tolerance: float = _TOLERANCE) -> bool:
    if one.shape != other.shape or one.dtype.kind in "OS":
        return not np.array_equal(one, other)
    one, other = (np.nan_to_num(values.astype(complex), posinf=0, neginf=0) for values in (one, other))
    return bool(np.abs(one - other).max(initial=0) > tolerance * np.abs(one).max(initial=0))


def _first_line(error: Exception) -> str:
    return getattr(error, "message", str(error)).strip().partition("\n")[0][:200]
