"""What waits for what, in the graph of a step."""

import tensorflow as tf

from towers.compat.tensorflow.graphs import OpRecord


def ops_of(call):
    """The ops of the step that `call()` makes. A tower's stages and loops are single ops among them."""
    graph = tf.function(call, autograph=False).get_concrete_function().graph
    step = max((op for op in graph.get_operations() if "f" in op.node_def.attr), key=lambda op: len(op.inputs))
    return OpRecord.of(step).function_graphs("f")[0].get_operations()


def before(op):
    """All ops that must have run before this one can."""
    found, pending = set(), [op]
    while pending:
        op = pending.pop()
        new = {*op.control_inputs, *(tensor.op for tensor in op.inputs)} - found
        found |= new
        pending += new
    return found


def of_tower(ops, index):
    return [op for op in ops if f"tower_{index}/" in op.name]


def compiled(ops):
    return [op for op in ops if "_XlaMustCompile" in op.node_def.attr and op.get_attr("_XlaMustCompile")]


def names_inside(op):
    return [node.name for node in OpRecord.of(op).inner_nodes()]


def types_in(ops):
    return {kind for op in ops for kind in (op.type, *OpRecord.of(op).inner_types())}
