"""The choice of micro-batches, and the refusal of a step that cannot fit."""

import math
import random
import re
import subprocess
import sys

import keras
import pytest

import towers
from tests.support.entry_points import ENTRY_POINTS, built, dense_stack, plain_step, state_of, step_through
from tests.support.reference import assert_close, cpus
from tests.support.running_gpus import GPUS, command
from tests.support.twins import normal
from towers.compiler.memory.fitting import MARGIN, MicroBatchSearch
from towers.compiler.memory.peaks import Peak
from towers.core.options import StepOptions

MIB = 1 << 20


def fitting(variables, per_example, shard):
    return MicroBatchSearch(
        lambda count: [Peak("/device:GPU:0", variables, 0, per_example * math.ceil(shard / count))], shard
    )


def test_the_choice_is_the_fewest_that_leave_room():
    draw = random.Random(0).randint
    for _ in range(200):
        variables, per_example, shard, memory = draw(0, 50), draw(1, 9), draw(1, 40), draw(80, 300)
        needs = {n: (variables + per_example * math.ceil(shard / n)) * (1 + MARGIN) for n in range(1, shard + 1)}
        assert fitting(variables, per_example, shard).fewest(memory) == min(n for n in needs if needs[n] <= memory)


def test_a_refusal_gives_both_sizes_the_largest_holder_and_what_fits():
    with pytest.raises(towers.TowersError) as refusal:
        fitting(MIB, MIB, 32).settle(StepOptions(), 11 * MIB, xla=False)
    assert str(refusal.value) == (
        "/device:GPU:0 needs 33.0 MiB, and has 11.0 MiB. The most, 32.0 MiB, is for activations. "
        "It would fit with micro_batches=4."
    )


@pytest.mark.parametrize(("mode", "advice"), [("replicated", "variable_mode='sharded'"), ("sharded", "larger GPUs")])
def test_micro_batches_are_not_advised_for_variables(mode, advice):
    with pytest.raises(towers.TowersError, match=f"is for variables and slots.*{advice}"):
        fitting(20 * MIB, 1, 32).settle(StepOptions(variable_mode=mode, micro_batches="auto"), 11 * MIB, xla=False)


def test_a_step_that_cannot_have_micro_batches_is_told_why():
    only_one = MicroBatchSearch(lambda count: [Peak("/device:GPU:0", 0, 0, 99 * MIB)] if count == 1 else None, 8)
    with pytest.raises(towers.TowersError, match=r"cannot run in micro-batches.*batch_norm='local'"):
        only_one.settle(StepOptions(micro_batches="auto"), MIB, xla=False)


def test_a_step_that_may_just_fit_is_tried():
    assert fitting(0, MIB, 11).settle(StepOptions(), 10 * MIB, xla=False) == 1
    assert fitting(0, MIB, 99).settle(StepOptions(), 10 * MIB, xla=True) == 1


def wide_activations():
    """On 4,096 examples they take 64 MiB."""
    return dense_stack(32, 128)


def sgd():
    return keras.optimizers.SGD(0.1, 0.9)


def assert_trains(entry_point, devices, batch_size, **options):
    plain, spread = built(wide_activations, sgd, "/cpu:0"), built(wide_activations, sgd, devices)
    expected, actual = (
        plain_step(*plain),
        step_through(entry_point, *spread, devices, variable_mode="sharded", **options),
    )
    for seed in range(2):
        batch = normal(batch_size, 128, seed=seed), normal(batch_size, 128)
        assert_close(actual(*batch), expected(*batch))
    assert_close(state_of(*spread), state_of(*plain))


def test_on_cpus_auto_is_one():
    step = towers.function(lambda x: x * 2, devices=cpus(2), micro_batches="auto")
    assert_close(step(normal(4, 3)), 2 * normal(4, 3))


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_on_small_gpus_one_micro_batch_is_refused_and_auto_trains(entry_point):
    subprocess.run(**command(2, "tests.compiler.memory.test_fitting", entry_point, megabytes=32), check=True)


if __name__ == "__main__":
    with pytest.raises(towers.TowersError, match=re.compile("has 32.0 MiB.*activations.*micro_batches=")):
        assert_trains(sys.argv[1], GPUS[:2], 8192)
    assert_trains(sys.argv[1], GPUS[:2], 8192, micro_batches="auto")
