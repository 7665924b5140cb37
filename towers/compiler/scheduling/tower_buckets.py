"""Buckets for the sums that the towers themselves go on with, such as the moments of a synchronized batch norm.

The towers wait for these, so each copy and each op outside XLA counts. A tower packs and unpacks them in its own
stages, and one tensor travels each way. If NCCL runs inside the towers' programs, such a sum ends no phase.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from towers.compiler.ir.nodes import Node
from towers.compiler.ir.spmd import AllReduce, ShardedNode, all_reduce
from towers.compiler.ir.values import Value
from towers.compiler.scheduling.buckets import Bucket, Item, make_buckets, nccl_node
from towers.compiler.scheduling.phases import PhaseAssignment
from towers.compiler.scheduling.sides import Placed
from towers.compiler.scheduling.tower_program import Target


def with_tower_buckets(assignment: PhaseAssignment, results: Collection[Value], target: Target) -> list[Placed] | None:
    """The nodes in the order of their phases, with those all-reduces replaced. `None` if there is none to replace."""
    specs, placed, replaced = assignment.specs, list[Placed](), set[Node]()
    read = {value for node in assignment.tower_nodes for value in node.inputs}
    read_globally = {*results, *(value for node in assignment.global_nodes for value in node.inputs)}
    for on_towers, global_nodes in assignment.by_phase:
        sums = {n.inputs[0]: n for n in global_nodes if isinstance(n, AllReduce) and n.outputs[0] in read}
        placed += [Placed(node, True) for node in on_towers]
        for bucket in make_buckets([Item(v, specs[v].shape, specs[v].dtype, "") for v in sums], target.packed):
            if target.nccl or len(bucket.items) > 1:
                bucket, total = dataclasses.replace(bucket, value=Value(is_local=True)), Value()
                specs[bucket.value] = specs[total] = bucket.spec
                placed += _reduced(bucket, total, sums, target)
                replaced.update(sums[value] for value in bucket.values)
        # With NCCL, a sum that global ops read as well is made a second time, together with the gradients.
        kept = (n for n in global_nodes if n not in replaced or (target.nccl and n.outputs[0] in read_globally))
        placed += [Placed(node, False) for node in kept]
    return placed if replaced else None


def _reduced(bucket: Bucket, total: Value, sums: Mapping[Value, Node], target: Target) -> Iterator[Placed]:
    totals = tuple(sums[value].outputs[0] for value in bucket.values)
    unpack = dataclasses.replace(bucket.unpacking_node(), inputs=(total,), outputs=totals, place=None)
    yield Placed(bucket.packing_node().converted(ShardedNode), True)
    if target.nccl:
        yield Placed(nccl_node(total, bucket.value, target.nccl).converted(ShardedNode), True)
    else:
        yield Placed(all_reduce(total, bucket.value), False)
        yield Placed(dataclasses.replace(unpack), False)
    yield Placed(unpack, True)
