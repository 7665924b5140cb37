"""One training step on the mean squared error: in plain TensorFlow, and through each of towers' entry points."""

import keras
import tensorflow as tf
from keras import layers

import towers
from tests.support.twins import training

ENTRY_POINTS = ("function", "tower_fn", "parallelize")


def dense_stack(depth, width):
    return keras.Sequential([keras.Input((width,)), *(layers.Dense(width, "tanh") for _ in range(depth))])


def squared_error(model, x, y):
    return tf.reduce_mean(tf.square(tf.cast(model(x, training=True), tf.float32) - y))


def built(make, make_optimizer, home):
    """The same weights wherever they are."""
    keras.utils.set_random_seed(0)
    with towers.pin_variables(home):
        return make(), make_optimizer()


def plain_step(model, optimizer, loss=squared_error):
    step = tf.function(_scaled(model, optimizer, loss))

    def on_the_host(*batch):
        with tf.device("/cpu:0"):
            return step(*batch)

    return on_the_host


def step_through(entry_point, model, optimizer, devices, loss=squared_error, **options):
    """A function of a batch that trains, and returns the loss."""
    options = {"xla": False} | options
    if entry_point == "function":
        return towers.function(_scaled(model, optimizer, loss), devices=devices, **options)
    if entry_point == "tower_fn":
        function = towers.tower_fn(lambda *batch: loss(model, *batch), devices=devices, **options)
        return lambda *batch: function.step(optimizer, *batch).loss
    model.compile(optimizer, "mse", auto_scale_loss=False)
    towers.parallelize(model, devices, **options)
    return lambda *batch: model.reset_metrics() or model.train_on_batch(*batch)


def state_of(model, optimizer):
    return [variable.numpy() for variable in (*model.weights, *optimizer.variables)]


def _scaled(model, optimizer, loss):
    step, _ = training(model, lambda *given: optimizer.scale_loss(loss(*given)), optimizer)
    return lambda *batch: 1 / optimizer.scale_loss(1.0) * step(*batch)
