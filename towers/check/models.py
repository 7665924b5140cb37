"""The models that `towers check` and scripts/benchmark.py time. Each takes a batch of inputs, and returns ten logits.

Importing this file needs only Keras, so that the benchmark can build the same models on JAX.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

CLASSES = 10


def mlp() -> keras.Model:
    hidden = [layers.Dense(256, "relu"), layers.Dense(128, "relu")]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(CLASSES)])


def deep() -> keras.Model:
    """Many small variables: 24 residual blocks, 64 wide."""
    inputs = keras.Input((64,))
    x = layers.Dense(64)(inputs)
    for _ in range(24):
        x += layers.Dense(64)(layers.Dense(64, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(inputs, layers.Dense(CLASSES)(x))


def cnn() -> keras.Model:
    stages = [[layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()] for filters in (32, 64)]
    head = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((28, 28, 1)), *stages[0], *stages[1], *head])


def normalized() -> keras.Model:
    """Six convolutions, each with batch norm."""
    kinds = (lambda: layers.Conv2D(16, 3, padding="same"), layers.BatchNormalization, layers.ReLU)
    head = [layers.GlobalAveragePooling2D(), layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((16, 16, 3)), *(make() for _ in range(6) for make in kinds), *head])


def embedding(rows: int = 1_000_000) -> keras.Model:
    """A table of `rows` x 64, and 16 lookups for each example."""
    head = [layers.GlobalAveragePooling1D(), layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((16,), dtype="int32"), layers.Embedding(rows, 64), *head])


def resnet20(image_size: int = 64) -> keras.Model:
    """The trainer's bundled `resnet`."""
    from towers.models.bundled import BUNDLED  # Needs pydantic, which an environment for JAX may lack.

    return BUNDLED["resnet"]((image_size, image_size, 3), CLASSES)


BENCHMARK_MODELS: dict[str, Callable[[], Any]] = {
    "mlp": mlp,
    "deep": deep,
    "cnn": cnn,
    "normalized": normalized,
    "embedding": embedding,
    "embedding_100k": lambda: embedding(100_000),
}
CHECK_MODELS: dict[str, Callable[[], Any]] = {"mlp": mlp, "resnet": resnet20}


def optimizer_for(model: Any) -> keras.optimizers.Optimizer:
    """Adam, except with an embedding table, of which Adam would update every row in every step."""
    return keras.optimizers.SGD(0.01) if _embedding_of(model) else keras.optimizers.Adam()


def random_batch(model: Any, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and labels for one of these models."""
    random, shape, table = np.random.default_rng(0), (size, *model.input_shape[1:]), _embedding_of(model)
    x = random.integers(0, table.input_dim, shape, np.int32) if table else random.normal(size=shape).astype("f")
    return x, random.integers(0, CLASSES, size, np.int32)


def _embedding_of(model: Any) -> layers.Embedding | None:
    return next((layer for layer in model.layers if isinstance(layer, layers.Embedding)), None)
