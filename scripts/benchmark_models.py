"""The models of the benchmarks. Each takes a batch of inputs, and returns ten logits."""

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


def embedding(rows=1_000_000):
    """A table of `rows` x 64, and 16 lookups for each example."""
    head = [layers.GlobalAveragePooling1D(), layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((16,), dtype="int32"), layers.Embedding(rows, 64), *head])


def batch(model, size):
    """Random inputs and labels for one of these models."""
    random, shape = np.random.default_rng(0), (size, *model.input_shape[1:])
    table = next((layer for layer in model.layers if isinstance(layer, layers.Embedding)), None)
    x = random.integers(0, table.input_dim, shape, np.int32) if table else random.normal(size=shape).astype("f")
    return x, random.integers(0, CLASSES, size, np.int32)
