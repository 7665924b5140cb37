"""Analyses a function, and runs what the analysis makes of it on shards, with none of the passes that follow."""

import numpy as np
import tensorflow as tf

from towers.compiler.ir.abstract import BATCH
from towers.compiler.ir.nodes import emit, prune, read_function
from towers.compiler.manual.collectives import SUM
from towers.compiler.shapes.inference import Region, Survey
from towers.compiler.sharding.partitioning import for_size, is_part, shard
from towers.compiler.sharding.propagation import Nested


def surveyed(fn, specs, batch, rows=()):
    """`rows` are the positions of the arguments that are the batch. Returns the survey, and the function's captures."""
    function = tf.function(fn, autograph=False).get_concrete_function(*specs)
    inputs = {f"input/{at}": tf.TensorSpec(x.shape, x.dtype) for at, x in enumerate(function.graph.inputs)}
    nodes, results = read_function(function.graph, list(inputs))
    region = Region(prune(nodes, results), list(inputs), results)
    return Survey(region, inputs, [f"input/{at}" for at in rows], batch), function.captured_inputs


def types_on_shards(division):
    inner = (types_on_shards(body) for way in division.ways.values() if isinstance(way, Nested) for body in way.bodies)
    return {node.type for node in division.ways}.union(*inner)


def on_shards(division, survey, inputs, sizes):
    """Adds the ops for shards of these sizes to the current graph, and returns the whole results."""
    scope, towers = shard(division, survey), []
    for offset, size in zip(np.cumsum([0, *sizes]).tolist(), sizes, strict=False):
        own = [x[offset : offset + size] if is_part(name) else x for name, x in zip(scope.inputs, inputs, strict=True)]
        numbers = {"offset": offset, "size": size, "batch_size": sum(sizes)}
        towers.append(dict(zip(scope.inputs, map(tf.convert_to_tensor, own), strict=True)) | numbers)
    for node in scope.nodes:
        if node.exchange:
            parts = [values[node.inputs[0]] for values in towers]
            merged = tf.add_n(parts) if node.exchange == SUM else tf.concat(parts, 0)
        for values, size in zip(towers, sizes, strict=True):
            if node.exchange:
                values[node.outputs[0]] = merged
            else:
                emit(for_size([node], None if survey.batch == BATCH else size), values)
    return [towers[-1][name] for name in scope.outputs]


def is_same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return np.allclose(actual, expected, 2e-5, 2e-5) if expected.dtype.kind in "fc" else np.all(actual == expected)
