"""Times a step of `deep` on local workers: towers against a compiled loop on MultiWorkerMirroredStrategy.

    python scripts/benchmark_cluster.py [--workers 2] [--steps 200] [--rounds 3]

The strategy makes one replica on each worker without GPUs, so the like case is one tower on each. Every contender
gets fresh processes, the same batch and Adam, and each step ends with reading its loss.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

BATCH, WARM_UP = 128, 20
BASELINES = {"strategy": "MultiWorkerMirroredStrategy", "strategy_xla": "the same, with XLA for the gradients"}
OURS = {"towers_1": "towers, 1 tower a worker", "towers_2": "towers, 2 towers a worker"}


def strategy_step(workers, xla):
    import benchmark_models
    import keras
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model, optimizer = benchmark_models.deep(), keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)
    index = strategy.cluster_resolver.task_id
    x, y = (tf.constant(part[index::workers]) for part in benchmark_models.batch(model, BATCH))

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
    return lambda: float(step(x, y))


def towers_step(workers, count):
    import benchmark_models
    import keras
    import tensorflow as tf

    import towers

    devices, cluster = towers.configure_devices(count, kind="cpu"), towers.join_cluster()
    model, optimizer = benchmark_models.deep(), keras.optimizers.Adam()
    x, y = (tf.constant(part[cluster.index :: workers]) for part in benchmark_models.batch(model, BATCH))

    @towers.tower_fn(devices=devices)
    def loss(x, y):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))

    return lambda: float(loss.step(optimizer, x, y).loss)


def work(options):
    kind, _, variant = options.contender.partition("_")
    step = towers_step(options.workers, int(variant)) if kind == "towers" else strategy_step(options.workers, variant)
    seconds = []
    for _ in range(WARM_UP + options.steps):
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    print("ms", 1000 * statistics.median(seconds[WARM_UP:]))


def measure(contender, options):
    flags = [f"--workers={options.workers}", f"--steps={options.steps}", f"--contender={contender}"]
    command = [sys.executable, "-m", "towers", "launch", flags[0], "--", sys.executable, __file__, *flags]
    environ = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=900)
    if "[worker 0] ms " not in done.stdout:
        sys.exit(done.stderr)
    return float(done.stdout.partition("[worker 0] ms ")[2].split()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*BASELINES, *OURS], default=[*BASELINES, *OURS])
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        return work(options)
    rounds = [{name: measure(name, options) for name in options.only} for _ in range(options.rounds)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in options.only}
    print(f"| | ms a step | times as fast as {(BASELINES | OURS)[options.only[0]]} |\n|---|---|---|")
    for name, median in medians.items():
        print(f"| {(BASELINES | OURS)[name]} | {median:.1f} | {medians[options.only[0]] / median:.2f} |")


if __name__ == "__main__":
    main()
