"""Counts each GPU's kernels, XLA programs, waits and memory in a training step on H100s. It needs no GPU.

    python -m scripts.benchmarks.count_kernels [resnet50 bert small] [--steps one_gpu towers nccl mirrored]

The step is traced on logical CPUs with every choice made as on GPUs, and its programs go through XLA's real GPU
compiler. Nothing is run or timed. The figures are those of the first GPU, which has the most to do.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import layers

import towers
from tests.support import gpu_choices
from tests.support.counting import Work, work_on
from towers.cluster import nccl
from towers.devices import hardware

SHARD = 32


class Job(NamedTuple):
    model: Callable[[], keras.Model]
    optimizer: Callable[[], keras.optimizers.Optimizer]
    policy: str = "float32"


def bert(blocks: int = 12, tokens: int = 128, width: int = 768) -> keras.Model:
    x = inputs = keras.Input((tokens, width))
    for _ in range(blocks):
        attended = layers.MultiHeadAttention(12, width // 12, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        hidden = layers.Dense(width)(layers.Dense(4 * width, "gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(hidden))
    return keras.Model(inputs, layers.Dense(2, dtype="float32")(x[:, 0]))


def scaled_adamw() -> keras.optimizers.Optimizer:
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.AdamW())


JOBS = {
    "resnet50": Job(
        lambda: keras.applications.ResNet50(weights=None, classifier_activation=None),
        lambda: keras.optimizers.SGD(0.1, momentum=0.9),
    ),
    "bert": Job(bert, scaled_adamw, "mixed_float16"),
    "small": Job(
        lambda: keras.Sequential([keras.Input((64,)), *(layers.Dense(64, "relu") for _ in range(30))]),
        scaled_adamw,
        "mixed_float16",
    ),
}


def count(job: Job, kind: str, devices: list[str]) -> Work:
    keras.config.set_dtype_policy(job.policy)
    strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.NcclAllReduce()) if kind == "mirrored" else None
    with strategy.scope() if strategy else tf.device(devices[0]):
        model, optimizer = job.model(), job.optimizer()
        optimizer.build(model.trainable_weights)

    def gradients(x: tf.Tensor, y: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(y, tf.cast(model(x, training=True), "float32"))
            )
            scaled = optimizer.scale_loss(loss)
        return loss, tape.gradient(scaled, model.trainable_weights)

    def step(x: tf.Tensor, y: tf.Tensor, backward: Callable[..., Any] = gradients) -> tf.Tensor:
        loss, found = backward(x, y)
        optimizer.apply(found, model.trainable_weights)
        return loss

    if kind == "one_gpu":
        size, run = SHARD, tf.function(step, autograph=False, jit_compile=True)
    elif strategy:  # The update cannot be compiled with the rest, since it has the all-reduce inside.
        compiled = tf.function(gradients, autograph=False, jit_compile=True)
        size, run = SHARD, lambda x, y: strategy.reduce("MEAN", strategy.run(step, (x, y, compiled)), None)
    else:
        options = {"all_reduce": "nccl"} if kind == "nccl" else {}
        size, run = SHARD * len(devices), towers.function(step, devices=devices, autograph=False, **options)
    batch = tf.TensorSpec([size, *model.input_shape[1:]]), tf.TensorSpec([size], tf.int64)
    return work_on(devices[0], run, *batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(JOBS))
    parser.add_argument("--steps", nargs="+", default=["one_gpu", "towers", "nccl", "mirrored"])
    parser.add_argument("--gpus", type=int, default=8)
    options = parser.parse_args()
    _, *devices = towers.configure_devices(options.gpus + 1, kind="cpu")  # The first stands for the host.
    hardware.tuned_for, nccl.require_nccl = gpu_choices.tuned_for, lambda devices: None
    print("| Model | Step | Kernels | Ops outside XLA | Copies in | XLA programs | Waits | MB |\n" + "|---" * 8 + "|")
    for name in options.models:
        for kind in options.steps:
            work = count(JOBS[name], kind, devices)
            counts = work.kernels, work.loose.total(), work.copies, len(work.programs), work.waits
            print(f"| {name} | {kind} |", *(f"{n:,} |" for n in (*counts, work.peak_bytes() >> 20)), flush=True)


if __name__ == "__main__":
    main()
