"""Times a step of `deep` on local workers: towers against a compiled loop on MultiWorkerMirroredStrategy.

    python scripts/benchmarks/cluster.py [--workers 2] [--steps 300] [--rounds 5]
    python scripts/benchmarks/cluster.py --only resnet_local resnet_sync --steps 10

The strategy makes one replica on each worker without GPUs, so one tower on each is the fair comparison. Every
contender is a job of its own, with the same batch and Adam, and outside `fit` each step ends with reading its loss. The
jobs start one after another, and then take turns. The figure is the median of the rounds, with their range.
"""

import argparse
import contextlib
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import towers
from towers.check.models import deep, random_batch, resnet20
from towers.check.steps import losses, training_step

BATCH = 128
BASELINES = {"strategy": "MultiWorkerMirroredStrategy", "strategy_xla": "the same, with XLA for the gradients"}
OURS = {
    "tower_fn_1": "tower_fn, 1 tower a worker",
    "tower_fn_2": "tower_fn, 2 towers a worker",
    "function_1": "function, 1 tower a worker",
    "fit_1": "fit, 1 tower a worker",
}
RESNETS = {"resnet_local": "resnet, local batch norm", "resnet_sync": "resnet, synchronized batch norm"}


def strategy_step(workers, xla):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model, optimizer = deep(), keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)
    index = strategy.cluster_resolver.task_id
    x, y = (tf.constant(array[index::workers]) for array in random_batch(model, BATCH))

    def gradients(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(losses(model, x, y)) / BATCH
        return loss, tape.gradient(loss, [variable.value for variable in model.trainable_variables])

    compute = tf.function(gradients, jit_compile=True) if xla else gradients

    def replica(x, y):
        loss, found = compute(x, y)
        optimizer.apply(found, model.trainable_variables)
        return loss

    step = tf.function(lambda x, y: strategy.reduce("SUM", strategy.run(replica, (x, y)), None))
    return repeated(lambda: float(step(x, y)))


def tower_fn_step(workers, count):
    devices, cluster = towers.configure_devices(int(count), kind="cpu"), towers.join_cluster()
    model, optimizer = deep(), keras.optimizers.Adam()
    x, y = (tf.constant(array[cluster.index :: workers]) for array in random_batch(model, BATCH))
    loss = towers.tower_fn(functools.partial(losses, model), devices=devices)
    return repeated(lambda: float(loss.step(optimizer, x, y).loss))


def function_step(workers, count, build=deep, **options):
    devices, _ = towers.configure_devices(int(count), kind="cpu"), towers.join_cluster()
    model, optimizer = build(), keras.optimizers.Adam()
    x, y = map(tf.constant, random_batch(model, BATCH))
    step = towers.function(training_step(model, optimizer), devices=devices, **options)
    return repeated(lambda: float(step(x, y)))


def resnet_step(workers, batch_norm):
    return function_step(workers, 1, functools.partial(resnet20, 32), batch_norm=batch_norm)


def fit_step(workers, count):
    """Times all of a one-epoch `fit`, including its start-up and its comparisons of the workers' weights."""
    devices, _ = towers.configure_devices(int(count), kind="cpu"), towers.join_cluster()
    model = towers.parallelize(deep(), devices)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    batch = random_batch(model, BATCH)
    return lambda steps: model.fit(*(np.concatenate([array] * steps) for array in batch), BATCH, verbose=0)


def repeated(step):
    return lambda steps: [step() for _ in range(steps)]


def run_worker(options):
    makers = {"strategy": strategy_step, "tower_fn": tower_fn_step, "function": function_step, "fit": fit_step}
    makers["resnet"] = resnet_step
    kind = next(filter(options.contender.startswith, makers))
    run = makers[kind](options.workers, options.contender.removeprefix(kind).lstrip("_"))
    for turn in itertools.count():
        while not (options.turns / f"{options.contender}_{turn}").exists():
            if (options.turns / "end").exists():  # All jobs end together, so that none disturbs another's turn.
                return
            time.sleep(0.1)
        run(1)  # The workers notice their turn at different times, so this step serves as a barrier.
        started = time.perf_counter()
        run(options.steps)
        print("ms", 1000 * (time.perf_counter() - started) / options.steps, flush=True)


@contextlib.contextmanager
def job(contender, turns, options):
    """Yields a function that gives the contender a turn, and returns the milliseconds of its step."""
    flags = [f"--{name}={getattr(options, name)}" for name in ("workers", "steps")]
    program = [sys.executable, __file__, *flags, f"--contender={contender}", f"--turns={turns}"]
    command = [sys.executable, "-m", "towers", "launch", flags[0], "--", *program]
    environ = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "1", "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}

    def take(turn):
        Path(turns, f"{contender}_{turn}").touch()
        output = []
        for line in process.stdout:
            if line.startswith("[worker 0] ms "):
                return float(line.split()[-1])
            output.append(line)
        sys.exit("".join(output))

    with subprocess.Popen(command, env=environ, text=True, **pipes) as process:
        try:
            yield take
        finally:
            Path(turns, "end").touch()  # The strategy's workers ignore SIGTERM.
            process.communicate()


def measure(options):
    """Each contender's milliseconds in each round. Turn 0 traces and compiles, and does not count."""
    with contextlib.ExitStack() as stack:
        turns, jobs = stack.enter_context(tempfile.TemporaryDirectory()), {}
        for name in options.only:
            jobs[name] = stack.enter_context(job(name, turns, options))
            jobs[name](0)
        rounds = [[take(turn + 1) for take in jobs.values()] for turn in range(options.rounds)]
    return dict(zip(jobs, zip(*rounds, strict=True), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=[*BASELINES, *OURS, *RESNETS], default=[*BASELINES, *OURS])
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--turns", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        return run_worker(options)
    times, labels = measure(options), BASELINES | OURS | RESNETS
    first = statistics.median(times[options.only[0]])
    print(f"| | ms a step | times as fast as {labels[options.only[0]]} |\n|---|---|---|")
    for name, each in times.items():
        median = statistics.median(each)
        print(f"| {labels[name]} | {median:.1f} ({min(each):.1f}-{max(each):.1f}) | {first / median:.2f} |")


if __name__ == "__main__":
    main()
