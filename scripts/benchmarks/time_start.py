"""Measures the CPU time of a first step on 2 towers, each in a fresh process, on GPUs or else on logical CPUs.

    python scripts/benchmarks/time_start.py [CASE ...] [--variables 300,3000] [--options JSON]
    python scripts/benchmarks/time_start.py tower_fn function --variables 100 --against CHECKOUT --rounds 21

The case `fit` is EfficientNetV2B0's first `fit`, of ten images, under `parallelize` and in plain Keras. `lengths` is a
small transformer's `fit` under both, over 200 batches that each have another length. `tower_fn` and `function` are the
first step of a stack of small Dense layers with Adam, for each number of variables; `tf_function` is the same on one
device. The imports and the making of the model are left out. The making of the optimizer's slots is not.

With --against, each case takes turns with itself in a checkout of another commit, and plain Keras is left out. A time
is the median of the rounds, and a ratio the median of the rounds' own ratios. Above 1, this checkout is slower.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import checkouts

TOWERS, BATCH, CLASSES, IMAGE, WIDTH = 2, 16, 10, (32, 32, 3), 8
LENGTHS = 200
DEFAULT = ["fit", "lengths", "tower_fn", "function"]


def first_fit(devices: list[str], on_towers: bool, options: dict[str, Any]) -> Callable[[], Any]:
    import keras
    import numpy as np

    import towers

    model = keras.applications.EfficientNetV2B0(weights=None, input_shape=IMAGE, classes=CLASSES)
    x, y = np.random.default_rng(0).uniform(0, 255, (CLASSES, *IMAGE)).astype("f"), np.arange(CLASSES)

    def start() -> None:
        trained = towers.parallelize(model, devices, **options) if on_towers else model
        trained.compile("sgd", "sparse_categorical_crossentropy")
        trained.fit(x, y, batch_size=len(x), verbose=0)

    return start


def fit_over_lengths(devices: list[str], on_towers: bool, options: dict[str, Any]) -> Callable[[], Any]:
    import keras
    import numpy as np

    import towers

    tokens = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(100, 32)(tokens)
    for _ in range(2):
        x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(2, 16)(x, x))
    model = keras.Model(tokens, keras.layers.Dense(CLASSES, "softmax")(keras.layers.GlobalAveragePooling1D()(x)))
    random = np.random.default_rng(0)
    lengths = 2 + random.permutation(LENGTHS)
    batches = [(random.integers(0, 100, (BATCH, length), "int32"), np.arange(BATCH) % CLASSES) for length in lengths]

    def start() -> None:
        trained = towers.parallelize(model, devices, **options) if on_towers else model
        trained.compile("adam", "sparse_categorical_crossentropy")
        trained.fit((batch for batch in batches), steps_per_epoch=LENGTHS, shuffle=False, verbose=0)

    return start


def first_step(devices: list[str], api: str, variables: int, options: dict[str, Any]) -> Callable[[], Any]:
    import keras
    import tensorflow as tf

    import towers

    # A list, since Keras walks the graph of a functional model by recursion, which overflows at this depth.
    layers, optimizer = [keras.layers.Dense(WIDTH, "tanh") for _ in range(variables // 2)], keras.optimizers.Adam()
    for layer in layers:
        layer.build((None, WIDTH))
    weights = [weight for layer in layers for weight in layer.trainable_weights]
    batch = tf.random.normal([BATCH, WIDTH]), tf.range(BATCH) % WIDTH

    def losses(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        for layer in layers:
            x = layer(x)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(y, x)

    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(losses(x, y))
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    def start() -> float:
        optimizer.build(weights)
        if api == "tower_fn":
            return float(towers.tower_fn(losses, devices=devices, **options).step(optimizer, *batch).loss)
        decorate = tf.function if api == "tf_function" else towers.function(devices=devices, **options)
        return float(decorate(step)(*batch))

    return start


FITS = {"fit": first_fit, "lengths": fit_over_lengths}


def work(checkout: str, name: str, variant: Any, options: dict[str, Any]) -> None:
    """The fresh process of a `Run`. Its last line is the CPU seconds and the wall-clock seconds."""
    checkouts.import_towers_from(checkout)
    import towers

    for public in ("function", "parallelize", "tower_fn"):  # Each is imported on first use.
        getattr(towers, public)
    devices = towers.configure_devices(TOWERS, virtual=True)
    if name in FITS:
        start = FITS[name](devices, variant == "parallelize", options)
    else:
        start = first_step(devices, name, variant, options)
    cpu, clock = time.process_time(), time.perf_counter()
    start()
    print(time.process_time() - cpu, time.perf_counter() - clock)


class Run(NamedTuple):
    """`variant` says who fits, `keras` or `parallelize`, or else how many variables there are."""

    label: str
    case: str
    variant: str | int
    checkout: Path = checkouts.THIS


def measure(run: Run, options: dict[str, Any]) -> tuple[float, float]:
    """The CPU seconds and the wall-clock seconds of a fresh process."""
    command = [sys.executable, __file__, "--work", json.dumps([str(run.checkout), run.case, run.variant, options])]
    done = subprocess.run(command, env={"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{run.label} ended with status {done.returncode}:\n{done.stderr}")
    cpu, clock = map(float, done.stdout.split()[-2:])
    return cpu, clock


def compare(runs: list[Run], ratio_label: str, rounds: int, options: dict[str, Any]) -> None:
    """Prints each run's times, and the last one's CPU time over the first one's."""
    times: list[list[tuple[float, float]]] = [[] for _ in runs]
    turns = list(zip(runs, times, strict=True))
    for number in range(rounds):
        for run, measured in reversed(turns) if number % 2 else turns:  # So that a steady drift favours neither.
            measured.append(measure(run, options))
    for run, measured in turns:
        cpu, clock = map(statistics.median, zip(*measured, strict=True))
        print(f"{run.label:<44}{cpu:>8.1f} s of CPU{clock:>8.1f} s on the clock")
    ratios = [last[0] / first[0] for first, last in zip(times[0], times[-1], strict=True)]
    spread = f" ({min(ratios):.2f}-{max(ratios):.2f})" if rounds > 1 else ""
    print(f"  {ratio_label:<42}{statistics.median(ratios):>8.2f}x{spread}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=DEFAULT, help=f"default: {' '.join(DEFAULT)}; also tf_function")
    parser.add_argument("--variables", type=lambda text: list(map(int, text.split(","))), default=[300, 3000])
    parser.add_argument("--options", type=json.loads, default={}, help="the step's options, as JSON")
    parser.add_argument("--against", type=checkouts.checkout, metavar="CHECKOUT", help="compare with another commit")
    parser.add_argument("--rounds", type=int, default=1, help="how many fresh processes each measurement gets")
    given = parser.parse_args()
    if unknown := set(given.cases) - {*DEFAULT, "tf_function"}:
        parser.error(f"there is no case {min(unknown)}")
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    for case in given.cases:
        if case in FITS:
            runs = [Run(f"{case}, {name}", case, name) for name in ("keras", "parallelize")]
            ratio_label = "parallelize over plain Keras"
        else:
            runs = [Run(f"{case}, {count:,} variables", case, count) for count in given.variables]
            ratio_label = f"{given.variables[-1]:,} over {given.variables[0]:,}"
        if not given.against:
            compare(runs, ratio_label, given.rounds, given.options)
            continue
        for run in (run for run in runs if run.variant != "keras"):
            other = run._replace(label=f"{run.label}, other checkout", checkout=given.against)
            compare([other, run], "this checkout over the other", given.rounds, given.options)


if __name__ == "__main__":
    work(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--work"] else main()
