"""Checks that all workers have traced the same step: each runs its own global ops, and collectives pair by order."""

import contextlib
import itertools
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from towers.cluster.barrier import Activity, digest
from towers.cluster.workers import Workers
from towers.compat.keras.variables import backend_variable, name_of
from towers.compat.tensorflow.graphs import OpRecord, op_types
from towers.compiler.ir.lines import line_of
from towers.compiler.ir.nodes import Node
from towers.compiler.tracing.global_trace import GlobalTrace
from towers.errors import TowersError

_NAMES = ("container", "debug_name", "shared_name", "token")
_IGNORED_ATTRS = frozenset({*_NAMES, "config", "config_proto", "message", "output_stream", "template"})
_REPORTING = ("Assert", "If", "StatelessIf", "Print", "StringFormat", "Write")
_READING = ("IteratorGetNext", "ReduceDataset")
_NUMBERING = re.compile(r"_\d+|:0$")
"""Layers are numbered as they are made, and one worker may have made more."""
_SHOWN_NUMBERS = 4
_SAME_MODEL = (
    "Build the same model on every worker: with one seed, as after keras.utils.set_random_seed(0), and not in the "
    "order of a Python set, which differs between processes."
)


class _Detail(NamedTuple):
    """One thing to compare. `inputs` are numbered in the order in which they were made. `source` gives its line."""

    what: str
    inputs: tuple[int, ...] = ()
    source: Node | None = None


def checksum_of(trace: GlobalTrace) -> int:
    return digest([detail[:2] for detail in _details(trace)])


def require_same_trace(trace: GlobalTrace, workers: Workers, settings: Mapping[str, Any]) -> None:
    """Raises on every worker if any differs from the chief, and names the first difference."""
    if any(kind.startswith(_READING) for kind in op_types(trace.function.graph)):
        raise TowersError(
            "This step reads a dataset by itself, so the workers can neither share nor compare its examples. "
            "Take each batch outside the function, and pass it as an argument."
        )
    specs = [trace.input_specs[value] for value in trace.arguments]
    shapes = ", ".join(f"{spec.dtype.name} {spec.shape}" for spec in specs)
    checksum = digest((shapes, settings, checksum_of(trace)))
    if len(set(workers.poll(checksum, doing=Activity.TRACING)[:, 0])) == 1:
        return
    advice = "Give every worker the same batches or, if each reads only its own share, say so with rows='own'."
    workers.require_same({"the batch's shapes": shapes}, advice)
    workers.require_same(settings, "Give every worker the same.")
    chiefs, *others = workers.gather([(what, inputs, _where(source)) for what, inputs, source in _details(trace)])
    for task, theirs in zip(workers.layout.tasks[1:], others, strict=True):
        for one, other in itertools.zip_longest(chiefs, theirs, fillvalue=["nothing more", [], ""]):
            if one[:2] != other[:2]:
                found = "gives it other inputs" if one[0] == other[0] else f"has {other[0]}{other[2]}"
                raise TowersError(
                    f"The workers' steps differ: where the chief has {one[0]}{one[2]}, {task} {found}. {_SAME_MODEL}"
                )


def _details(trace: GlobalTrace) -> Iterator[_Detail]:
    for variable in trace.variables.values():
        own = backend_variable(variable)
        yield _Detail(f"the variable {_NUMBERING.sub('', name_of(variable))} of {own.dtype.name} {own.shape}")
    values = [*trace.input_specs, *(value for node in trace.nodes for value in node.outputs)]
    numbers = {value: at for at, value in enumerate(values)}
    lookups = set[tuple[int, int]]()
    for node in trace.nodes:
        inputs = tuple(numbers[value] for value in node.inputs)
        for detail in _of_op(node.op, inputs, lookups) if node.op else [_Detail("a value", inputs)]:
            yield detail._replace(source=node)
    yield _Detail("the results", tuple(numbers[value] for value in trace.results))
    for tensor in (tensor for tensor in trace.captures.values() if not tf.is_symbolic_tensor(tensor)):
        if tensor.dtype == tf.resource:
            yield from _of_table(tensor, lookups)
        elif tensor.dtype != tf.variant:
            yield _Detail(f"a captured tensor {_value(tensor.numpy())}")


def _of_op(op: OpRecord, inputs: tuple[int, ...], lookups: set[tuple[int, int]]) -> Iterator[_Detail]:
    """The op, and all that is in its functions. Notes the types of the `lookups` among them."""
    attrs = {name: op.attrs[name] for name in sorted(op.attrs) if name[0] != "_" and name not in _IGNORED_ATTRS}
    calls = [name for name, attr in attrs.items() if attr.HasField("func") or attr.list.func]
    if op.type == "LookupTableFindV2":
        lookups.add((attrs["Tin"].type, attrs["Tout"].type))
    if op.type == "Const":
        value = op.source.outputs[0]
        is_message = value.dtype == tf.string and all(each.type.startswith(_REPORTING) for each in value.consumers())
        yield _Detail("a message" if is_message else f"the constant {_value(tf.make_ndarray(attrs['value'].tensor))}")
    else:
        settings = (f"{name}={_setting(attr)}" for name, attr in attrs.items() if name not in calls)
        yield _Detail(f"{op.type}({', '.join(settings)})", inputs)
    for graph in (graph for name in calls for graph in op.function_graphs(name)):
        inner = graph.get_operations()
        numbers = {tensor.name: at for at, tensor in enumerate(each for one in inner for each in one.outputs)}
        for each in inner:
            yield from _of_op(OpRecord.of(each), tuple(numbers[tensor.name] for tensor in each.inputs), lookups)
        yield _Detail("the results", tuple(numbers[tensor.name] for tensor in graph.outputs))


def _of_table(handle: tf.Tensor, lookups: set[tuple[int, int]]) -> Iterator[_Detail]:
    """The contents, if it is a lookup table. A handle does not tell its types, so those of all lookups are tried."""
    for types in sorted(lookups):
        with contextlib.suppress(tf.errors.OpError):
            with tf.init_scope():
                keys, values = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=types[0], Tvalues=types[1])
            entries = sorted(zip(keys.numpy().tolist(), values.numpy().tolist(), strict=True))
            yield _Detail(f"a lookup table of {len(entries)} entries and checksum {zlib.crc32(repr(entries).encode())}")


def _setting(attr: Any) -> str:
    if attr.HasField("type"):
        return tf.as_dtype(attr.type).name
    return " ".join(re.sub(r"\w+:|\w+ \{|\}", "", str(attr)).split())


def _value(given: Any) -> str:
    array = np.asarray(given)
    if array.size <= _SHOWN_NUMBERS:
        return str(array.tolist())
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return f"of shape {array.shape} and checksum {zlib.crc32(content)}"


def _where(source: Node | None) -> str:
    file, line = line_of(source) if source else ("", 0)
    return f" (at {file}:{line})" if line else ""
