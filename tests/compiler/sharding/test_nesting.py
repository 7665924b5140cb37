"""The analysis of nested loops and branches grows with the graph's size, and not as a power of its depth."""

import keras
import pytest
import tensorflow as tf

import towers
from tests.support.reference import cpus
from tests.support.twins import normal, same_as_tf_function
from towers.compiler.manual.analysis.linearity import Linearity
from towers.compiler.shapes.inference import ShapeAnalysis
from towers.compiler.sharding.propagation import Propagation


def loop(inner, x):
    return tf.while_loop(lambda turn, x: turn < 1, lambda turn, x: (turn + 1, inner(x) + 1), (0, x))[1]


def branch(inner, x):
    return tf.cond(tf.shape(x)[1] > 1, lambda: inner(x * 2), lambda: x)


def branch_with_a_mean(inner, x):
    return branch(inner, x - tf.reduce_mean(x, 0))


def nested(kind, depth):
    return tf.tanh if not depth else lambda x: kind(nested(kind, depth - 1), x)


@pytest.fixture
def passes(monkeypatch):
    """Gets an item for each pass of an analysis over a region."""
    made = []
    for owner, name in [(ShapeAnalysis, "_visit"), (Linearity, "_visit"), (Propagation, "_forward")]:
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, method=method: (made.append(None), method(*args))[1])
    return made


@pytest.mark.parametrize("decorator", [towers.function, towers.tower_fn])
@pytest.mark.parametrize("kind", [loop, branch, pytest.param(branch_with_a_mean, marks=pytest.mark.slow)])
def test_twice_the_depth_is_at_most_four_times_the_passes(kind, decorator, passes):
    def count(depth):
        step = decorator(tf.autograph.experimental.do_not_convert(lambda x: nested(kind, depth)(x)), devices=cpus(2))
        passes.clear()
        tf.function(lambda x: [step(x)][:0], autograph=False).get_concrete_function(tf.TensorSpec([4, None]))
        return len(passes)

    assert 0 < count(8) <= 4 * count(4)


@pytest.mark.slow
def test_a_scan_of_open_length(passes):
    def step(x):
        return keras.ops.associative_scan(tf.add, x, axis=1)

    same_as_tf_function(lambda: (step, list), [(normal(4, length, 2),) for length in (6, 7)], is_open=True)
    assert len(passes) < 2000  # Keras nests about 200 branches, 48 deep.
