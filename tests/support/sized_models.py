"""Configs of models that take tens of megabytes, and the peaks that their steps really reach."""

import gc

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.support.running_gpus import take_peaks
from tests.support.runs import config
from towers.data.splits import Position
from towers.training.config.reading import load_config
from towers.training.job import load_data
from towers.training.learner import Learner
from towers.training.opening import open_job
from towers.training.planning.step_graph import step_graph

CLASSES = 4


def dense(depth=24, width=512):
    body = [layers.Dense(width, "tanh") for _ in range(depth)]
    return keras.Sequential([keras.Input((width,)), *body, layers.Dense(CLASSES)])


def convolutional():
    """Depthwise and pointwise, since the CPU's kernels for other convolutions take 30 MB of scratch space."""
    kinds = (lambda: layers.DepthwiseConv2D(3, padding="same"), lambda: layers.Conv2D(128, 1), layers.ReLU)
    blocks = [make() for _ in range(6) for make in (*kinds[:2], layers.BatchNormalization, kinds[2])]
    return keras.Sequential([keras.Input((16, 16, 3)), *blocks, layers.GlobalAveragePooling2D(), layers.Dense(CLASSES)])


def transformer():
    inputs = keras.Input((64, 16))
    x = layers.Dense(256)(inputs)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, "gelu")(x)))
    return keras.Model(inputs, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))


def recurrent():
    return keras.Sequential([keras.Input((64, 16)), layers.LSTM(128, use_cudnn=False), layers.Dense(CLASSES)])


class _Hash(layers.Layer):
    def __init__(self, rows, **settings):
        super().__init__(**settings)
        self.rows = rows

    def call(self, x):
        return keras.ops.cast(keras.ops.abs(x) * 1e5, "int32") % self.rows


def table(rows=1 << 16):
    body = [_Hash(rows), layers.Embedding(rows, 64), layers.Flatten(), layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((8,)), *body])


_BATCHES = {
    "dense": (256, [512]),
    "convolutional": (128, [16, 16, 3]),
    "transformer": (16, [64, 16]),
    "recurrent": (256, [64, 16]),
    "table": (64, [8]),
}
NAMES = list(_BATCHES)


def sized(name, folder="unused", gpus=4, **sections):
    batch_size, shape = _BATCHES[name]
    return config(
        folder,
        model={"factory": f"{__file__}:{name}"},
        data={"name": "synthetic", "args": {"shape": shape, "num_classes": CLASSES, "size": 2 * batch_size}},
        optimizer={"name": "adam"},
        devices={"count": gpus},
        **sections | {"train": {"batch_size": batch_size} | sections.get("train", {})},
    )


def graph_of_step(settings, gpus):
    loaded = load_config(settings)
    return step_graph(loaded, [f"/gpu:{index}" for index in range(gpus)] or ["/cpu:0"], load_data(loaded))[0]


def measured_peaks(settings):
    """Each GPU's, as the median of five steps. It varies with how far the GPUs drift apart."""
    gc.collect()
    take_peaks()
    before = take_peaks()
    learner = Learner(open_job(load_config(settings)), total_steps=9)
    learner.prefetches = False
    learner.prepare(None)
    with tf.device("/cpu:0"):
        block = next(learner.job.data.train.blocks(Position()))
    peaks = []
    for _ in range(6):
        learner.run(block, 0, settings["train"]["batch_size"], 1)
        peaks.append(take_peaks())
    return list(np.median(peaks[1:], axis=0) - before)
