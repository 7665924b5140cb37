"""`all_reduce="nccl"`. Its graph is run with TensorFlow's ring in place of NCCL, and compiled for an H100."""

import concurrent.futures
import os
import re
import sys
import time

import keras
import pytest
import tensorflow as tf
from keras import layers

import towers
from tests.support.clusters import Tasks, checks
from tests.support.counting import work_on
from tests.support.docs import ROOT
from tests.support.entry_points import built, plain_step, state_of, step_through
from tests.support.gpu_compiler import require_gpu_compiler
from tests.support.reference import assert_close, assert_replicas_equal, cpus, op_types
from tests.support.running_gpus import GPUS, on_gpus
from tests.support.twins import normal
from towers.cluster import nccl

HOST, *DEVICES = cpus(4)
slow = pytest.mark.slow


@pytest.fixture
def on_cpus(monkeypatch):
    monkeypatch.setattr(nccl, "require_nccl", lambda devices: None)


def network():
    hidden = [layers.Dense(8), layers.BatchNormalization(), layers.ReLU()]
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(4)])


def momentum():
    return keras.optimizers.SGD(0.1, 0.9)


def assert_as_on_one_device(entry_point, devices, sizes, **options):
    (model, optimizer), twin = built(network, momentum, devices[0]), built(network, momentum, "/cpu:0")
    step = step_through(entry_point, model, optimizer, devices, all_reduce="nccl", batch_norm="sync", **options)
    plain = plain_step(*twin)
    for seed, size in enumerate(sizes):
        batch = normal(size, 4, seed=seed), normal(size, 4, seed=seed + 9)
        assert_close(step(*batch), plain(*batch), 1e-4)
    assert_close(state_of(model, optimizer), state_of(*twin), 1e-4)
    assert len(assert_replicas_equal(model.trainable_weights)) == len(devices) - 1
    return step


@pytest.mark.parametrize(
    ("entry_point", "options"),
    [
        ("function", {}),
        pytest.param("function", {"micro_batches": 2}, marks=slow),
        pytest.param("tower_fn", {}, marks=slow),
        pytest.param("parallelize", {}, marks=slow),
    ],
    ids=str,
)
def test_even_uneven_and_empty_shards_give_one_devices_result(on_cpus, entry_point, options):
    assert_as_on_one_device(entry_point, DEVICES, [6, 6, 7, 2, 6], **options)


def test_two_calls_in_one_graph_do_not_mix_their_collectives(on_cpus):
    mean = towers.function(lambda x: x - tf.reduce_mean(x), devices=DEVICES, all_reduce="nccl")
    batches = [normal(6, seed=seed) + seed for seed in range(8)]
    assert "CollectiveReduceV2" in op_types(lambda: mean(tf.constant(batches[0])))
    for _ in range(5):
        assert_close(tf.function(lambda xs: list(map(mean, xs)))(batches), [x - x.mean() for x in batches])


@on_gpus
def test_on_gpus():
    assert_as_on_one_device("function", GPUS, [8, 8, 7])


def test_both_passes_are_one_program_with_its_collectives_inside(on_cpus, as_gpu):
    require_gpu_compiler()
    model, optimizer = built(network, momentum, DEVICES[0])
    step = step_through("function", model, optimizer, DEVICES, all_reduce="nccl", xla="auto")
    work = work_on(DEVICES[1], step, *[tf.TensorSpec([6, 4])] * 2)
    passes, update = work.compiled.values()
    assert len(re.findall(r" all-reduce(?:-start)?\(", passes.hlo)) >= 3 and "all-reduce" not in update.hlo
    assert "CollectiveReduceV2" not in work.loose


def test_towers_whose_programs_differ_make_their_collectives_outside_xla(on_cpus, as_gpu):
    model, optimizer = built(network, momentum, DEVICES[0])
    step = step_through("function", model, optimizer, DEVICES, all_reduce="nccl", xla="auto")
    work = work_on(DEVICES[1], step, *[tf.TensorSpec([7, 4])] * 2)
    assert work.loose["CollectiveReduceV2"] == 1


def test_threads_take_turns_with_all_functions_that_use_nccl(on_cpus):
    inside, most = [], []

    def note():
        inside.append(None), time.sleep(0.05), most.append(len(inside)), inside.pop()

    def step(x):
        tf.numpy_function(note, [], [])
        return x - tf.reduce_mean(x)

    steps = [towers.function(step, devices=DEVICES, all_reduce="nccl") for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: [each(tf.ones([6])) for _ in range(5)], steps))
    assert most == [1] * 10


@slow
@pytest.mark.parametrize(("workers", "towers_each"), [(2, 2), (3, 1)])
def test_workers_match_one_device(tmp_path, workers, towers_each):
    command = [sys.executable, "-m", "tests.support.nccl_program", str(towers_each)]
    local = [1] if towers_each > 1 else []
    expected = {"function": [workers], "tower_fn": [workers], "own": [workers], "compress": [], "alone": local}
    with Tasks(command, tmp_path, workers=workers, environ={**os.environ, "PYTHONPATH": str(ROOT)}) as tasks:
        assert tasks.statuses() == [0] * workers, tasks.logs
        for found in map(checks, tasks.logs):
            assert {name: each["workers"] for name, each in found.items()} == expected
            assert all(each["error"] < (1e-2 if name == "compress" else 1e-4) for name, each in found.items()), found
