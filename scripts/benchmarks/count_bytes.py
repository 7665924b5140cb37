"""Prints the table of docs/speed.md of the bytes that a step of `towers.function` moves, on simulated GPUs.

TF_ENABLE_ONEDNN_OPTS=0 python -m tests.support.running_gpus 4 scripts.benchmarks.count_bytes
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import towers
from tests.support.running_gpus import take_traffic
from towers.check.steps import CLASSES, training_step
from towers.models.bundled import BUNDLED

BATCH = 64


def convolutional() -> keras.Model:
    return BUNDLED["resnet"]((32, 32, 3), CLASSES)


def lora() -> keras.Model:
    widths = [*[1024] * 8, CLASSES]
    model = keras.Sequential([keras.Input((1024,)), *(keras.layers.Dense(width, "tanh") for width in widths)])
    for layer in model.layers:
        layer.enable_lora(8)
    return model


def row(*cells: Any) -> None:
    print("|", " | ".join(cell if isinstance(cell, str) else f"{cell:,}" for cell in cells), "|")


def main() -> None:
    devices, random = [device.name for device in tf.config.list_logical_devices("GPU")], np.random.default_rng(0)
    row("Model", "Step", "From the host", "To the host", "Between cards")
    row(*["---"] * 5)
    for make in (convolutional, lora):
        for mode, home in (("replicated", devices[0]), ("central", "/cpu:0")):
            with towers.pin_variables(home):
                model, optimizer = make(), keras.optimizers.Adam()
            x = random.standard_normal((BATCH, *model.input_shape[1:]), np.float32)
            y = random.integers(0, CLASSES, BATCH, np.int32)
            if mode == "replicated":
                gradients = sum(weight.numpy().nbytes for weight in model.trainable_weights)
                row(make.__name__, "the least possible", x.nbytes + y.nbytes, 0, 2 * (len(devices) - 1) * gradients)
            step = towers.function(training_step(model, optimizer), devices=devices, variable_mode=mode)
            step(x, y)
            take_traffic()
            step(x, y)
            moved = {way: sum(card.bytes for card in cards) for way, cards in take_traffic().items()}
            row("", f"`{mode}`", moved["from_host"], moved["to_host"], moved["between_gpus"])


if __name__ == "__main__":
    main()
