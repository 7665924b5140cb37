"""What a node does besides computing its outputs."""

from towers.compat.tensorflow.graphs import is_stateful, written_inputs
from towers.step.tracing.nodes import PYTHON_OPS, READS, Node

_CONTROL = frozenset({"Case", "If", "PartitionedCall", "StatefulPartitionedCall", "While"})
_CHECKS = frozenset({"Assert", "CheckNumerics"})
_HARMLESS = READS | _CONTROL | _CHECKS | {"CudnnRNNBackpropV3", "CudnnRNNV3", "VarIsInitializedOp"}
_OF_VARIABLES = ("Assign", "Resource")


def acts_outside(node: Node) -> bool:
    """Whether a loop or a branch does what must happen once, and so not on every tower."""
    return any(kind not in _HARMLESS for kind in _stateful_types(node))


def is_check(node: Node) -> bool:
    """Whether the node's only effect is that it may fail."""
    return node.has_effect and not acts_outside(node) and not _CHECKS.isdisjoint(_stateful_types(node))


def only_uses_variables(node: Node) -> bool:
    """Whether the node could do all that it does again, on copies of its variables."""
    return all(kind in _HARMLESS or kind.startswith(_OF_VARIABLES) for kind in _stateful_types(node))


def written_handles(node: Node) -> list[str]:
    if node.op is None or not node.has_effect or not acts_outside(node):
        return []
    return [node.inputs[position] for position in sorted(written_inputs(node.op.source))]


def _stateful_types(node: Node) -> set[str]:
    kinds = {node.type, *node.op.inner_types()} if node.op else set()
    return {kind for kind in kinds if kind in PYTHON_OPS or is_stateful(kind)}
