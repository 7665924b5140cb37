"""Prints the manual's table of the bytes that a step of `towers.function` copies, on simulated GPUs.

TF_ENABLE_ONEDNN_OPTS=0 python -m tests.support.running_gpus 4 scripts.benchmarks.count_bytes
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import towers
from tests.support.running_gpus import take_traffic
from towers.check.models import CLASSES, resnet20
from towers.check.steps import training_step

BATCH = 64


def convolutional() -> keras.Model:
    return resnet20(image_size=32)


def lora() -> keras.Model:
    widths = [*[1024] * 8, CLASSES]
    model = keras.Sequential([keras.Input((1024,)), *(keras.layers.Dense(width, "tanh") for width in widths)])
    for layer in model.layers:
        layer.enable_lora(8)
    return model


def print_row(*cells: Any) -> None:
    print("|", " | ".join(cell if isinstance(cell, str) else f"{cell:,}" for cell in cells), "|")


def main() -> None:
    devices, random = [device.name for device in tf.config.list_logical_devices("GPU")], np.random.default_rng(0)
    print_row("Model", "Step", "From the host", "To the host", "Between GPUs")
    print_row(*["---"] * 5)
    for make in (convolutional, lora):
        for mode, variables_on in (("replicated", devices[0]), ("central", "/cpu:0")):
            with towers.pin_variables(variables_on):
                model, optimizer = make(), keras.optimizers.Adam()
            x = random.standard_normal((BATCH, *model.input_shape[1:]), np.float32)
            y = random.integers(0, CLASSES, BATCH, np.int32)
            if mode == "replicated":
                gradients = sum(weight.numpy().nbytes for weight in model.trainable_weights)
                print_row(
                    make.__name__, "the least possible", x.nbytes + y.nbytes, 0, 2 * (len(devices) - 1) * gradients
                )
            step = towers.function(training_step(model, optimizer), devices=devices, variable_mode=mode)
            step(x, y)
            take_traffic()
            step(x, y)
            moved = {direction: sum(gpu.bytes for gpu in gpus) for direction, gpus in take_traffic().items()}
            print_row("", f"`{mode}`", moved["from_host"], moved["to_host"], moved["between_gpus"])


if __name__ == "__main__":
    main()
