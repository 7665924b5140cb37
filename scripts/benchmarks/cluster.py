"""Times a step of `deep` on local workers: towers against a compiled loop on MultiWorkerMirroredStrategy.

    python scripts/benchmarks/cluster.py [--workers 2] [--steps 300] [--rounds 5]

The strategy makes one replica on each worker without GPUs, so the like case is one tower on each. Every contender
is a job of its own, with the same batch and Adam, and each bare step ends with reading its loss. The jobs start one
after another, and then take turns. The figure is the median of the rounds, with their range.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BATCH = 128
BASELINES = {"strategy": "MultiWorkerMirroredStrategy", "strategy_xla": "the same, with XLA for the gradients"}
OURS = {
    "shard_1": "tower_fn, 1 tower a worker",
    "shard_2": "tower_fn, 2 towers a worker",
    "whole_1": "function, 1 tower a worker",
    "fit_1": "fit, 1 tower a worker",
}


def strategy_step(workers, xla):
    import keras
    import models
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model, optimizer = models.deep(), keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)
    index = strategy.cluster_resolver.task_id
    x, y = (tf.constant(part[index::workers]) for part in models.batch(model, BATCH))

    def gradients(x, y):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
            loss = tf.reduce_sum(losses) / BATCH
        return loss, tape.gradient(loss, [variable.value for variable in model.trainable_variables])

    compute = tf.function(gradients, jit_compile=True) if xla else gradients

    def replica(x, y):
        loss, found = compute(x, y)
        optimizer.apply(found, model.trainable_variables)
        return loss

    step = tf.function(lambda x, y: strategy.reduce("SUM", strategy.run(replica, (x, y)), None))
    return repeated(lambda: float(step(x, y)))


def shard_step(workers, count):
    import keras
    import models
    import tensorflow as tf

    import towers

    devices, cluster = towers.configure_devices(int(count), kind="cpu"), towers.join_cluster()
    model, optimizer = models.deep(), keras.optimizers.Adam()
    x, y = (tf.constant(part[cluster.index :: workers]) for part in models.batch(model, BATCH))

    @towers.tower_fn(devices=devices)
    def loss(x, y):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))

    return repeated(lambda: float(loss.step(optimizer, x, y).loss))


def whole_step(workers, count):
    import keras
    import models
    import tensorflow as tf

    import towers

    devices, _ = towers.configure_devices(int(count), kind="cpu"), towers.join_cluster()
    model, optimizer = models.deep(), keras.optimizers.Adam()
    x, y = map(tf.constant, models.batch(model, BATCH))

    @towers.function(devices=devices)
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True)))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return repeated(lambda: float(step(x, y)))


def fit_step(workers, count):
    """A whole call of `fit` for one epoch, with its start and its comparisons of the weights."""
    import keras
    import models
    import numpy as np

    import towers

    devices, _ = towers.configure_devices(int(count), kind="cpu"), towers.join_cluster()
    model = towers.parallelize(models.deep(), devices)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    batch = models.batch(model, BATCH)
    return lambda steps: model.fit(*(np.concatenate([part] * steps) for part in batch), BATCH, verbose=0)


def repeated(step):
    return lambda steps: [step() for _ in range(steps)]


def work(options):
    kind, _, variant = options.contender.partition("_")
    makers = {"strategy": strategy_step, "shard": shard_step, "whole": whole_step, "fit": fit_step}
    run = makers[kind](options.workers, variant)
    for turn in itertools.count():
        while not (options.turns / f"{options.contender}_{turn}").exists():
            if (options.turns / "end").exists():  # All jobs end together, so that none disturbs another's turn.
                return
            time.sleep(0.1)
        run(1)  # The workers see their turn at different times, and meet here.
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
        said = []
        for line in process.stdout:
            if line.startswith("[worker 0] ms "):
                return float(line.split()[-1])
            said.append(line)
        sys.exit("".join(said))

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
    parser.add_argument("--only", nargs="+", choices=[*BASELINES, *OURS], default=[*BASELINES, *OURS])
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--turns", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        return work(options)
    times, labels = measure(options), BASELINES | OURS
    first = statistics.median(times[options.only[0]])
    print(f"| | ms a step | times as fast as {labels[options.only[0]]} |\n|---|---|---|")
    for name, each in times.items():
        median = statistics.median(each)
        print(f"| {labels[name]} | {median:.1f} ({min(each):.1f}-{max(each):.1f}) | {first / median:.2f} |")


if __name__ == "__main__":
    main()
