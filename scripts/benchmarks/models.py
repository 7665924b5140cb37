"""The models of the benchmarks. Each takes a batch of inputs, and returns ten logits.

Only `resnet` imports TensorFlow and towers, so that the others can be built on JAX.
"""

import keras
import numpy as np

CLASSES = 10
layers = keras.layers


def mlp():
    hidden = [layers.Dense(256, "relu"), layers.Dense(128, "relu")]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(CLASSES)])


def deep():
    """Many small variables: 24 residual blocks, 64 wide."""
    inputs = keras.Input((64,))
    x = layers.Dense(64)(inputs)
    for _ in range(24):
        x += layers.Dense(64)(layers.Dense(64, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(inputs, layers.Dense(CLASSES)(x))


def cnn():
    stages = [[layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()] for filters in (32, 64)]
    head = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((28, 28, 1)), *stages[0], *stages[1], *head])


def normalized():
    """Six convolutions, each with batch norm."""
    kinds = (lambda: layers.Conv2D(16, 3, padding="same"), layers.BatchNormalization, layers.ReLU)
    head = [layers.GlobalAveragePooling2D(), layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((16, 16, 3)), *(make() for _ in range(6) for make in kinds), *head])


def embedding(rows=1_000_000):
    """A table of `rows` x 64, and 16 lookups for each example."""
    head = [layers.GlobalAveragePooling1D(), layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((16,), dtype="int32"), layers.Embedding(rows, 64), *head])


class SlimResNet:
    """slim's ResNet v2 with three stages of two bottlenecks, on 32x32 images."""

    input_shape, layers = (None, 32, 32, 3), ()

    def __init__(self):
        import tensorflow as tf
        from tensorflow.python.ops import variable_scope

        import towers

        slim = towers.load_slim()
        from tf_slim.nets import resnet_v2

        def network(x):
            blocks = [resnet_v2.resnet_v2_block(f"block{n}", 8 << n, 2, 2) for n in range(3)]
            with slim.arg_scope(resnet_v2.resnet_arg_scope(weight_decay=0.0)):
                return tf.reshape(resnet_v2.resnet_v2(x, blocks, CLASSES)[0], [-1, CLASSES])

        self._network, self._store = network, variable_scope.EagerVariableStore()
        self(tf.zeros([2, 32, 32, 3]), training=True)
        self.trainable_variables = self._store.trainable_variables()

    def __call__(self, x, training):
        import tensorflow as tf

        with self._store.as_default(), tf.compat.v1.variable_scope("resnet", reuse=tf.compat.v1.AUTO_REUSE):
            return self._network(x)


MODELS = {
    "mlp": mlp,
    "deep": deep,
    "cnn": cnn,
    "normalized": normalized,
    "resnet": SlimResNet,
    "embedding": embedding,
    "embedding_100k": lambda: embedding(100_000),
}


def optimizer(name):
    """Adam would touch every row of a table in every step."""
    return keras.optimizers.SGD(0.01) if name.startswith("embedding") else keras.optimizers.Adam()


def batch(model, size):
    """Random inputs and labels for one of these models."""
    random, shape = np.random.default_rng(0), (size, *model.input_shape[1:])
    table = next((layer for layer in model.layers if isinstance(layer, layers.Embedding)), None)
    x = random.integers(0, table.input_dim, shape, np.int32) if table else random.normal(size=shape).astype("f")
    return x, random.integers(0, CLASSES, size, np.int32)
