"""Makes the random ops that a function traces a pure function of a key.

TensorFlow's stateful random ops keep their position inside the kernel, where no checkpoint reaches it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from tensorflow.python.ops import gen_image_ops, gen_random_ops


def _shuffle(value: Any, *, seed: tf.Tensor, name: str | None = None) -> tf.Tensor:
    return tf.gather(value, tf.argsort(tf.random.stateless_uniform(tf.shape(value)[:1], seed)), name=name)


def _twins() -> list[tuple[Any, str, Callable[..., Any]]]:
    raw = tf.raw_ops
    return [
        (
            gen_random_ops,
            "random_uniform",
            lambda shape, dtype, **rest: raw.StatelessRandomUniform(shape=shape, dtype=dtype, **rest),
        ),
        (
            gen_random_ops,
            "random_standard_normal",
            lambda shape, dtype, **rest: raw.StatelessRandomNormal(shape=shape, dtype=dtype, **rest),
        ),
        (
            gen_random_ops,
            "truncated_normal",
            lambda shape, dtype, **rest: raw.StatelessTruncatedNormal(shape=shape, dtype=dtype, **rest),
        ),
        (
            gen_random_ops,
            "random_uniform_int",
            lambda shape, low, high, **rest: raw.StatelessRandomUniformInt(
                shape=shape, minval=low, maxval=high, **rest
            ),
        ),
        (
            gen_random_ops,
            "multinomial",
            lambda logits, count, **rest: raw.StatelessMultinomial(logits=logits, num_samples=count, **rest),
        ),
        (gen_random_ops, "random_shuffle", _shuffle),
        (
            gen_image_ops,
            "sample_distorted_bounding_box_v2",
            lambda size, boxes=None, **rest: raw.StatelessSampleDistortedBoundingBox(
                image_size=size, **{"bounding_boxes": boxes, **rest}
            ),
        ),
    ]


@contextlib.contextmanager
def keyed_random(key: tf.Tensor) -> Iterator[None]:
    """Inside, each random op and Keras random layer draws from the int64 scalar `key` and its own number."""
    numbers, home = itertools.count(), tf.compat.v1.get_default_graph()

    def next_seed() -> tf.Tensor:
        return tf.stack([key, tf.constant(next(numbers), tf.int64)])

    def in_loop() -> bool:
        graph = tf.compat.v1.get_default_graph()
        while graph is not home:
            if type(graph).__name__.startswith("While") or not hasattr(graph, "outer_graph"):
                return True
            graph = graph.outer_graph
        return False

    def redirect(original: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
        def op(*args: Any, seed: Any = 0, seed2: Any = 0, **rest: Any) -> Any:
            if in_loop():  # One key would give every turn the same draw.
                return original(*args, seed=seed, seed2=seed2, **rest)
            return twin(*args, seed=next_seed(), **rest)

        return op

    with contextlib.ExitStack() as patches:
        for module, name, twin in _twins():
            patches.enter_context(mock.patch.object(module, name, redirect(getattr(module, name), twin)))
        patches.enter_context(
            mock.patch.object(
                keras.random.SeedGenerator, "next", lambda self, ordered=True: tf.cast(next_seed(), self.state.dtype)
            )
        )
        yield
