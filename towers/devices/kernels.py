"""Which ops have a kernel on which type of device. Needs no such device, and does not start TensorFlow's runtime.

A TensorFlow built without CUDA registers few of the GPU kernels, so there they come from a shipped table.
"""

import collections
import functools
import gzip
from pathlib import Path

import tensorflow as tf

from towers.compat.tensorflow import registry
from towers.compat.tensorflow.registry import AttrValue, KernelDef, KernelList, NodeDef

TABLE = Path(__file__).with_name("gpu_kernels.pb.gz")
_ANY_DEVICE = "DEFAULT"


def has_kernel(node: NodeDef, device_type: str) -> bool:
    """Whether TensorFlow can run `node`, with its attributes, on a "CPU" or a "GPU"."""
    return kernel_priority(node, device_type) is not None


def kernel_priority(node: NodeDef, device_type: str) -> int | None:
    """The priority of the kernel that would run `node` there, if there is one. The placer prefers the highest."""
    label = node.attr["_kernel"].s.decode(errors="replace") if "_kernel" in node.attr else ""
    for registered_as in (device_type, _ANY_DEVICE):
        kernels = kernels_of(node.op, registered_as)
        priorities = [kernel.priority for kernel in kernels if kernel.label == label and accepts(kernel, node)]
        if priorities:
            return max(priorities)
    return None


def can_hold_variable(dtype: tf.DType, device_type: str) -> bool:
    """Whether a variable of this dtype can be created, assigned and read on that type of device."""
    attr = {"dtype": AttrValue(type=tf.as_dtype(dtype).base_dtype.as_datatype_enum)}
    ops = ("VarHandleOp", "AssignVariableOp", "ReadVariableOp")
    return all(has_kernel(NodeDef(op=op, attr=attr), device_type) for op in ops)


def attribute(node: NodeDef, name: str) -> AttrValue:
    """A node's attribute or, as saved models leave defaults out, its op's default. Empty when there is neither."""
    if name in node.attr:
        return node.attr[name]
    op = registry.find_op(node.op)
    return next((attr.default_value for attr in (op.attr if op else ()) if attr.name == name), AttrValue())


def kernels_of(op: str, device_type: str) -> list[KernelDef]:
    """The kernels that are registered for an op under one device type."""
    shipped = _shipped().get((op, device_type))
    return shipped or [kernel for kernel in _registered(op) if kernel.device_type == device_type]


def build_table() -> bytes:
    """What `TABLE` should hold, uncompressed, read from the registry of a CUDA build."""
    kernels = [
        KernelDef(op=k.op, device_type=k.device_type, constraint=k.constraint, label=k.label, priority=k.priority)
        for k in registry.get_all_registered_kernels().kernel
        if k.device_type == "GPU"
    ]
    return KernelList(kernel=sorted(kernels, key=lambda kernel: kernel.SerializeToString())).SerializeToString()


def accepts(kernel: KernelDef, node: NodeDef) -> bool:
    """Whether the node's attributes meet the kernel's constraints."""
    for constraint in kernel.constraint:
        value, allowed = attribute(node, constraint.name), constraint.allowed_values.list
        kind = value.WhichOneof("value")
        if kind == "list":
            if not set(value.list.type) <= set(allowed.type):
                return False
        elif kind not in ("type", "s", "i", "b") or getattr(value, kind) not in getattr(allowed, kind):
            return False
    return True


def _registered(op: str) -> list[KernelDef]:
    # An op that is unknown now must not be cached as having no kernels: its library may be loaded later.
    return _registered_for_known(op) if registry.find_op(op) else []


@functools.cache
def _registered_for_known(op: str) -> list[KernelDef]:
    return list(registry.get_registered_kernels_for_op(op).kernel)


@functools.cache
def _shipped() -> dict[tuple[str, str], list[KernelDef]]:
    table = collections.defaultdict(list)
    if not tf.test.is_built_with_cuda():
        for kernel in KernelList.FromString(gzip.decompress(TABLE.read_bytes())).kernel:
            table[kernel.op, kernel.device_type].append(kernel)
    return table
