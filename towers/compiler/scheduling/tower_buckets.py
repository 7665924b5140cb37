"""Buckets for the sums that the towers themselves go on with, such as the moments of a synchronized batch norm.

The towers wait for these, so each copy and each op outside XLA counts. A tower packs and unpacks them in its own
stages, and one tensor travels each way.
"""

import dataclasses

from towers.compiler.ir.spmd import AllReduce, ShardedNode, all_reduce
from towers.compiler.ir.values import Value
from towers.compiler.scheduling.buckets import Item, make_buckets
from towers.compiler.scheduling.phases import PhaseAssignment
from towers.compiler.scheduling.sides import Placed
from towers.compiler.scheduling.tower_program import Target


def with_tower_buckets(assignment: PhaseAssignment, target: Target) -> list[Placed] | None:
    """The nodes in the order of their phases, with those all-reduces merged. `None` if there is nothing to merge."""
    specs, placed, has_changed = assignment.specs, list[Placed](), False
    read = {value for node in assignment.tower_nodes for value in node.inputs}
    for on_towers, global_nodes in assignment.by_phase:
        sums = {n.inputs[0]: n for n in global_nodes if isinstance(n, AllReduce) and n.outputs[0] in read}
        placed += [Placed(node, True) for node in on_towers]
        merged = set[AllReduce]()
        for bucket in make_buckets([Item(v, specs[v].shape, specs[v].dtype, "") for v in sums], target.packed):
            if len(bucket.items) == 1:
                continue
            bucket, total = dataclasses.replace(bucket, value=Value(is_local=True)), Value()
            specs[bucket.value] = specs[total] = bucket.spec
            totals = tuple(sums[value].outputs[0] for value in bucket.values)
            unpack = dataclasses.replace(bucket.unpacking_node(), inputs=(total,), outputs=totals, place=None)
            placed += [
                Placed(bucket.packing_node().converted(ShardedNode), True),
                Placed(all_reduce(total, bucket.value), False),
                Placed(unpack, False),
                Placed(dataclasses.replace(unpack), True),
            ]
            merged.update(sums[value] for value in bucket.values)
        placed += [Placed(node, False) for node in global_nodes if node not in merged]
        has_changed |= bool(merged)
    return placed if has_changed else None
