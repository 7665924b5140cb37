"""The table of reference models, and what plain TensorFlow on one device makes of them."""

import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import towers
from towers.runtime.modes import copies

CLASSES = 3


def cpus(count):
    return [f"/cpu:{index}" for index in range(count)]


def assert_close(actual, expected, tolerance=2e-5):
    """Compares nests, with sparse gradients made dense."""
    for one, other in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        one, other = (tf.convert_to_tensor(x) if isinstance(x, tf.IndexedSlices) else x for x in (one, other))
        np.testing.assert_allclose(np.asarray(one), np.asarray(other), rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_replicas_equal(variables):
    """Every copy of these variables has their bits. Returns the devices that hold any."""
    devices = set()
    for variable in variables:
        for copy in copies._copies_of(variable).on.values():
            np.testing.assert_array_equal(copy.numpy(), variable.numpy())
            devices.add(copy.device.rpartition("device:")[2])
    return devices


def op_types(function):
    """The type of each op that a call of `function` makes, at any depth."""
    graph = tf.function(function, autograph=False).get_concrete_function().graph.as_graph_def()
    return [node.op for nodes in (graph.node, *(each.node_def for each in graph.library.function)) for node in nodes]


def keras_dense():
    return keras.Sequential([keras.Input((5,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(CLASSES)])


def keras_convolutional():
    layers = [keras.layers.Conv2D(2, 3, activation="tanh"), keras.layers.Flatten(), keras.layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((5, 5, 1)), *layers])


def keras_embedding():
    layers = [keras.layers.Embedding(11, 4), keras.layers.Flatten(), keras.layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((2,), dtype="int32"), *layers])


class Module(tf.Module):
    def __init__(self, first_shape, first_layer, width):
        self.first, self.first_layer = tf.Variable(tf.zeros(first_shape)), first_layer
        self.last = tf.Variable(tf.zeros([width, CLASSES]))

    def __call__(self, x):
        hidden = tf.tanh(self.first_layer(x, self.first))
        return tf.reshape(hidden, [tf.shape(x)[0], self.last.shape[0]]) @ self.last


def slim_model(first_layer):
    slim = towers.load_slim()

    def network(x):
        return slim.fully_connected(slim.flatten(first_layer(slim, x)), CLASSES, activation_fn=None)

    return tf.compat.v1.make_template("network", network)


@dataclasses.dataclass(frozen=True)
class Reference:
    make: Callable
    example_shape: tuple
    is_lookup: bool = False

    def batch(self, size, seed=0):
        random, shape = np.random.default_rng(seed), (size, *self.example_shape)
        x = random.integers(0, 11, shape, np.int32) if self.is_lookup else random.normal(size=shape).astype("f")
        return x, random.integers(0, CLASSES, size, np.int32)

    def build(self):
        """A new model in the current graph or eagerly, and its trainable variables."""
        model = self.make()
        model(tf.constant(self.batch(1)[0]))
        variables = list(model.trainable_variables)
        # A template lists its variables in another order in a graph.
        return model, variables if isinstance(model, keras.Model | Module) else sorted(variables, key=lambda v: v.name)


_DENSE, _IMAGE, _TOKENS = (5,), (5, 5, 1), (2,)
MODELS = {
    "keras-dense": Reference(keras_dense, _DENSE),
    "keras-convolutional": Reference(keras_convolutional, _IMAGE),
    "keras-embedding": Reference(keras_embedding, _TOKENS, True),
    "module-dense": Reference(lambda: Module([5, 4], tf.matmul, 4), _DENSE),
    "module-convolutional": Reference(
        lambda: Module([3, 3, 1, 2], lambda x, kernel: tf.nn.conv2d(x, kernel, 1, "VALID"), 18), _IMAGE
    ),
    "module-embedding": Reference(
        lambda: Module([11, 4], lambda x, table: tf.nn.embedding_lookup(table, x), 8), _TOKENS, True
    ),
    "slim-dense": Reference(lambda: slim_model(lambda slim, x: slim.fully_connected(x, 4, tf.tanh)), _DENSE),
    "slim-convolutional": Reference(
        lambda: slim_model(lambda slim, x: slim.conv2d(x, 2, 3, padding="VALID", activation_fn=tf.tanh)), _IMAGE
    ),
    "slim-embedding": Reference(
        lambda: slim_model(lambda slim, x: tf.gather(slim.model_variable("table", [11, 4]), x)), _TOKENS, True
    ),
}


def initial_weights(variables):
    random = np.random.default_rng(1)
    return [random.normal(size=tuple(variable.shape)).astype("f") / 2 for variable in variables]


def cross_entropy(model, x, y):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x))


@functools.cache
def one_device(name, size, rate):
    """The loss of a global batch, and the weights after one step of gradient descent on it."""
    model, variables = MODELS[name].build()
    for variable, value in zip(variables, initial_weights(variables), strict=True):
        variable.assign(value)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(cross_entropy(model, *map(tf.constant, MODELS[name].batch(size))))
    gradients = tape.gradient(loss, variables)
    return loss.numpy(), [
        (v - rate * tf.convert_to_tensor(g)).numpy() for g, v in zip(gradients, variables, strict=True)
    ]
