"""A step has as few collectives and XLA programs as its batch norms allow, and keeps little between them."""

import keras
import pytest
import tensorflow as tf
from keras import layers

from tests.support.counting import work_on
from tests.support.entry_points import built, squared_error, step_through
from tests.support.reference import cpus
from tests.support.twins import normal, same_as_tf_function, training

HOST, *DEVICES = cpus(4)
SHAPE = (8, 8, 16)


def block(x):
    return layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(16, 1)(x)))


def network(depth, branches=1):
    def branch(x):
        for _ in range(depth):
            x = block(x)
        return x

    x = keras.Input(SHAPE)
    return keras.Model(x, sum(branch(x) for _ in range(branches)))


def work(entry_point, depth, branches=1, size=6):
    model, optimizer = built(lambda: network(depth, branches), keras.optimizers.SGD, DEVICES[0])
    step = step_through(entry_point, model, optimizer, DEVICES, xla="auto", batch_norm="sync")
    return work_on(DEVICES[1], step, *[tf.TensorSpec([size, *SHAPE])] * 2)


@pytest.mark.parametrize("entry_point", ["function", pytest.param("tower_fn", marks=pytest.mark.slow)])
def test_a_batch_norm_takes_one_collective_in_each_pass(as_gpu, entry_point):
    one, two = work(entry_point, 1), work(entry_point, 2)
    assert len(two.programs) - len(one.programs) == two.copies - one.copies == 2
    assert two.loose == one.loose


def test_the_batch_norms_of_parallel_branches_share_their_collectives(as_gpu):
    assert len(work("function", 1, branches=3).programs) == len(work("function", 1).programs)


@pytest.mark.parametrize("options", [{}, pytest.param({"micro_batches": 2}, marks=pytest.mark.slow)], ids=str)
def test_parallel_branches_train_as_on_one_device(options):
    batches = [(normal(7, *SHAPE, seed=seed), normal(7, *SHAPE, seed=seed + 9)) for seed in range(3)]
    same_as_tf_function(lambda: training(network(2, 2), squared_error), batches, tolerance=1e-4, **options)


def test_a_block_keeps_only_its_convolutions_result_and_its_own_for_the_backward_pass(as_gpu):
    activation = 4 * 64 * 8 * 8 * 16
    two, three = (work("function", depth, size=3 * 64).peak_bytes(with_temporaries=False) for depth in (2, 3))
    assert 2 * activation <= three - two < 2.2 * activation
