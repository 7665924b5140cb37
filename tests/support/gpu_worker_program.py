"""A worker with four simulated GPUs. For each case, it prints what they copy in one training step."""

import json
import sys

import keras
import numpy as np
import tensorflow as tf

import towers
from tests.support.running_gpus import GPUS, take_traffic

cluster = towers.join_cluster(timeout_s=120)
x = np.random.default_rng(0).normal(size=(19, 8)).astype(np.float32)


def network(home):
    keras.utils.set_random_seed(0)
    with towers.pin_variables(home):
        return keras.Sequential([keras.Input((8,)), *(keras.layers.Dense(width, "tanh") for width in (*[512] * 9, 1))])


def losses(model, x):
    return tf.square(model(x)[:, 0] - x[:, 0])


def training_step(model):
    optimizer = keras.optimizers.SGD(0.01, 0.9)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(losses(model, x))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step


def on_towers(entry_point, model, **options):
    if entry_point == "function":
        return towers.function(training_step(model), devices=GPUS, xla=False, **options)
    if entry_point == "parallelize":
        towers.parallelize(model, GPUS, xla=False, **options).compile(keras.optimizers.SGD(0.01, 0.9), "mse")
        return lambda x: model.train_on_batch(x, x[:, :1])
    function, optimizer = (
        towers.tower_fn(lambda x: losses(model, x), devices=GPUS, xla=False, **options),
        keras.optimizers.SGD(0.01, 0.9),
    )
    return lambda x: function.step(optimizer, np.array_split(x, cluster.count)[cluster.index])


with tf.device("/cpu:0"):
    plain = network("/cpu:0")
    step = tf.function(training_step(plain))
    for _ in range(3):
        step(x)
for case in sys.argv[1:]:
    entry_point, mode, all_reduce = case.split(":")
    model = network({"central": "/cpu:0", "replicated": GPUS[0], "sharded": GPUS}[mode])
    step = on_towers(entry_point, model, variable_mode=mode, all_reduce=all_reduce)
    for _ in range(3):
        take_traffic()
        step(x)
    size = 4 * model.count_params()
    moved = {name: [gpu.bytes / size for gpu in gpus] for name, gpus in take_traffic().items()}
    error = max(np.abs(one - other).max() for one, other in zip(model.get_weights(), plain.get_weights(), strict=True))
    print(json.dumps({"check": case, "error": float(error), **moved}))
