"""Partitions a function, and runs the SPMD program on shards, with none of the passes that follow."""

import numpy as np
import tensorflow as tf

from towers.compiler.ir.abstract import BATCH
from towers.compiler.ir.inlining import Region, new_arguments, read_function
from towers.compiler.ir.nodes import emit, prune
from towers.compiler.ir.spmd import AllReduce, Collective, for_size
from towers.compiler.ir.values import BATCH_SIZE, SHARD_OFFSET, SHARD_SIZE
from towers.compiler.shapes.inference import ShapeAnalysis
from towers.compiler.sharding.partitioning import partition
from towers.compiler.sharding.plan import ControlFlowSharding


def analysed(fn, specs, batch, batched=()):
    """`batched` are the positions of the arguments that are the batch. Also returns the function's captures."""
    function = tf.function(fn, autograph=False).get_concrete_function(*specs)
    inputs = new_arguments(function.graph)
    nodes, results = read_function(function.graph, inputs)
    specs = {value: tf.TensorSpec(x.shape, x.dtype) for value, x in zip(inputs, function.graph.inputs, strict=True)}
    region = Region(prune(nodes, results), inputs, results)
    return ShapeAnalysis(region, specs, [inputs[at] for at in batched], batch), function.captured_inputs


def types_on_shards(plan):
    control_flow = (each for each in plan.op_shardings.values() if isinstance(each, ControlFlowSharding))
    inner = (types_on_shards(body) for each in control_flow for body in each.bodies)
    return {node.type for node in plan.op_shardings}.union(*inner)


def on_shards(plan, analysis, inputs, sizes):
    """Adds the ops for shards of these sizes to the current graph, and returns the global results."""
    program, towers = partition(plan, analysis), []
    for offset, size in zip(np.cumsum([0, *sizes]).tolist(), sizes, strict=False):
        own = [
            x[offset : offset + size] if value.is_local else x for value, x in zip(program.inputs, inputs, strict=True)
        ]
        numbers = {SHARD_OFFSET: offset, SHARD_SIZE: size, BATCH_SIZE: sum(sizes)}
        towers.append(dict(zip(program.inputs, map(tf.convert_to_tensor, own), strict=True)) | numbers)
    for node in program.nodes:
        if isinstance(node, Collective):
            operands = [values[node.inputs[0]] for values in towers]
            merged = tf.add_n(operands) if isinstance(node, AllReduce) else tf.concat(operands, 0)
        for values, size in zip(towers, sizes, strict=True):
            if isinstance(node, Collective):
                values[node.outputs[0]] = merged
            else:
                emit(for_size([node], None if analysis.batch == BATCH else size), values)
    return [towers[-1][value] for value in program.outputs]


def is_same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return np.allclose(actual, expected, 2e-5, 2e-5) if expected.dtype.kind in "fc" else np.all(actual == expected)
