"""Where work really runs: `trace_placement` reports it, and `strict_device` enforces it."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from towers.compat.tensorflow.placed_ops import PlacedOp, Scope
from towers.compat.tensorflow.registry import NodeDef, find_op
from towers.compat.tensorflow.watch import watch
from towers.devices.kernels import has_kernel
from towers.devices.local import local_devices, require_devices
from towers.devices.names import DeviceName, parse_device
from towers.errors import TowersError

# These hold, read, measure or pass on a value wherever it is. They compute nothing.
_NOT_WORK = {
    *("Const", "HostConst", "Placeholder", "NoOp", "Identity", "IdentityN", "Shape", "ShapeN", "Size", "Rank"),
    *("VarHandleOp", "ReadVariableOp", "_ReadVariablesOp", "VarIsInitializedOp", "VariableShape"),
}


@dataclasses.dataclass(frozen=True)
class TracedOp:
    """An op and its device. `note` says why, if that is not the device of every scope around it."""

    name: str
    type: str
    device: str
    note: str


@dataclasses.dataclass(frozen=True)
class PlacementTrace:
    """What the function returned, and how often each op ran. Print it for a table."""

    result: Any = dataclasses.field(repr=False)
    ops: dict[TracedOp, int]

    @property
    def devices(self) -> dict[str, list[str]]:
        """The types of op that ran on each device."""
        found = collections.defaultdict(list)
        for device, op in dict.fromkeys((op.device, op.type) for op in self.ops):
            found[device].append(op)
        return dict(sorted(found.items()))

    def __str__(self) -> str:
        lines = []
        for device in self.devices:
            lines.append(device)
            for op, runs in self.ops.items():
                label = op.type if op.name == op.type else f"{op.name} ({op.type})"
                if op.device == device:
                    lines.append(f"  {label}" + (f" x{runs}" if runs > 1 else "") + (op.note and f": {op.note}"))
        return "\n".join(lines) or "No op ran."


def trace_placement(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> PlacementTrace:
    """Calls `fn` once, and reports where each op ran: eagerly, in a `tf.function` or in a `Session`."""
    if tf.inside_function():
        raise TowersError("Nothing runs while a tf.function is traced. Call trace_placement on it from outside.")
    ops: collections.Counter[TracedOp] = collections.Counter()

    def record(placed: PlacedOp) -> None:
        node = placed.node
        if node.op != "DestroyResourceOp":  # The garbage collector's work, which can come at any time.
            ops[TracedOp(node.name, node.op, _short(node.device), _note(placed))] += 1

    with watch(record):
        result = fn(*args, **kwargs)
    return PlacementTrace(result, dict(ops))


@contextlib.contextmanager
def strict_device(device: Any) -> Iterator[None]:
    """Like `tf.device`, but raises `TowersError` for work that goes elsewhere, with the op and the cause.

    Inputs and variables may be read from other devices.
    """
    wanted = parse_device(device)
    if wanted.kind is None:
        raise TowersError(f"strict_device needs a device such as /gpu:0 or /cpu:0, not {device!r}.")
    require_devices([wanted])

    def check_ran(placed: PlacedOp) -> None:
        if placed.node.op not in _NOT_WORK and not parse_device(placed.node.device).matches(wanted):
            raise _strayed(placed, wanted, f"ran on {_short(placed.node.device)}")

    def check_planned(placed: PlacedOp) -> None:
        node = placed.node
        if node.op not in _NOT_WORK and not parse_device(node.device).matches(wanted):
            raise _strayed(placed, wanted, f"would run on {_short(node.device)}")
        if has_kernel(node, "CPU") and _lacks_kernel(node, wanted):
            raise _strayed(placed, wanted, "would run on the CPU")

    with tf.device(str(wanted)), watch(check_ran, check_planned):
        try:
            yield
        except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError) as error:
            if not any(text in error.message for text in ("Could not satisfy", "Cannot assign a device")):
                raise
            raise TowersError(
                f"An op has no kernel for {wanted}, or an inner scope names a missing device. "
                f"With soft placement off, TensorFlow says: {error.message.splitlines()[0]}"
            ) from error


def _strayed(placed: PlacedOp, wanted: DeviceName, where: str) -> TowersError:
    node = placed.node
    label = node.op if node.name == node.op else f"{node.op} '{node.name}'"
    scope = _overriding(placed.scopes, wanted)
    if scope is not None and not _uses_state(node):
        cause = f"{_describe(scope)} overrides it. Remove that scope, or move this work out of strict_device"
    else:
        fix = "Create that on this device" if _uses_state(node) else "Use another dtype or op"
        cause = f"{_why_moved(node, wanted)}. {fix}, or move this work out of strict_device"
    return TowersError(f"{label} {where}, not on {wanted}: {cause}.")


def _note(placed: PlacedOp) -> str:
    node, actual = placed.node, parse_device(placed.node.device)
    named = [scope for scope in placed.scopes if _named(scope).kind]
    if node.op in _NOT_WORK or not named:
        return ""
    outer = next((scope for scope in reversed(named) if not _named(scope).matches(actual)), None)
    if outer is None:
        return ""
    inner = _overriding(placed.scopes, _named(outer))
    if inner is None or _uses_state(node):
        return f"not on {_short(outer.device)}, because {_why_moved(node, _named(outer))}"
    return f"{_describe(inner)} overrode {_describe(outer)}"


def _overriding(scopes: tuple[Scope, ...], wanted: DeviceName) -> Scope | None:
    """The innermost scope, if it sends work away from `wanted`. `tf.device(None)` drops every outer scope."""
    return scopes[-1] if scopes and not (scopes[-1].device and _named(scopes[-1]).matches(wanted)) else None


def _why_moved(node: NodeDef, wanted: DeviceName) -> str:
    if not any(wanted.local.matches(parse_device(name)) for name in local_devices()):
        return "there is no such device, and soft placement hid that"
    if _lacks_kernel(node, wanted):
        dtypes = sorted({tf.as_dtype(value.type).name for value in node.attr.values() if value.type})
        return f"TensorFlow has no {wanted.kind} kernel for {node.op}" + (
            f" with {', '.join(dtypes)}" if dtypes else ""
        )
    if _uses_state(node):
        return "it must run beside the variable or table that it uses"
    return "TensorFlow keeps it beside an op that it is colocated with"


def _lacks_kernel(node: NodeDef, wanted: DeviceName) -> bool:
    return wanted.kind == "GPU" and find_op(node.op) is not None and not has_kernel(node, "GPU")


def _uses_state(node: NodeDef) -> bool:
    op = find_op(node.op)
    return op is not None and any(arg.is_ref or arg.type == tf.resource.as_datatype_enum for arg in op.input_arg)


def _named(scope: Scope) -> DeviceName:
    try:
        return parse_device(scope.device)
    except TowersError:  # A device function.
        return DeviceName()


def _describe(scope: Scope) -> str:
    call = f"tf.device({_short(scope.device)!r})" if scope.device else "tf.device(None)"
    return f"{call} {scope.source}".rstrip()


def _short(device: str) -> str:
    name = parse_device(device)
    return str(name.local if name.job == "localhost" else name)
