"""Makes the random draws in a function of one example depend only on a key, so that they repeat after a resume."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import backend_variable, is_random_state
from towers.compat.ledger import Ledger
from towers.compat.tensorflow.graphs import temporary_variable
from towers.compiler.ir.inlining import new_arguments, read_function
from towers.compiler.ir.nodes import evaluate, prune
from towers.compiler.randomness import EXAMPLE, KEY, keyed_on_example


def call_keyed(key: tf.Tensor, fn: Callable[..., Any], *args: Any) -> Any:
    """`tf.function(fn)(*args)` in the current graph, with every draw a function of the int64 scalar `key`."""
    ledger = Ledger(for_a_step=False)
    with ledger.recording():
        function = tf.function(fn).get_concrete_function(*args)
    graph = function.graph
    generators = {handle: item for handle, item in ledger.owners(graph).items() if is_random_state(item)}
    nodes, results = read_function(graph, arguments := new_arguments(graph))
    nodes = prune(keyed_on_example(nodes), results)
    if not generators and not any(KEY in node.inputs for node in nodes):
        return function(*args)

    tensors = [leaf for leaf in tf.nest.flatten(args, expand_composites=True) if tf.is_tensor(leaf)]
    stand_ins = _states_from(key, generators)
    inputs = [*tensors, *(stand_ins.get(id(item), item) for item in function.captured_inputs)]
    outputs = iter(evaluate(nodes, dict(zip(arguments, inputs, strict=True)) | {EXAMPLE: key}, results))
    nest = function.structured_outputs
    return tf.nest.map_structure(lambda leaf: leaf if leaf is None else next(outputs), nest, expand_composites=True)


def _states_from(key: tf.Tensor, generators: dict[int, Any]) -> dict[int, tf.Tensor]:
    """A state of its own for each generator, drawn from the key. Two with one seed still draw alike.

    Their own seeds are left out, since a layer that was given none has another in every process.
    """
    numbers: dict[bytes, int] = {}
    stand_ins = {}
    for handle, state in generators.items():
        state = backend_variable(state)
        with tf.init_scope():
            seed = state.numpy().tobytes() if tf.executing_eagerly() else bytes(len(numbers))
        number = numbers.setdefault(seed, len(numbers))
        drawn = tf.random.stateless_uniform(state.shape, tf.stack([key, -2 - number]), 0, 1 << 30, tf.int64)
        stand_ins[handle] = temporary_variable(tf.cast(drawn, state.dtype))
    return stand_ins
