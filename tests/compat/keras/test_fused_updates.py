"""Every Keras optimizer makes under tower_fn the update that it makes alone, fused or not."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus, op_types

optimizers = keras.optimizers


class Halved(optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


OPTIMIZERS = {
    "sgd": (lambda: optimizers.SGD(0.1), "ResourceApplyGradientDescent"),
    "momentum": (lambda: optimizers.SGD(0.1, 0.9, use_ema=True), "ResourceApplyKerasMomentum"),
    "nesterov": (lambda: optimizers.SGD(0.1, 0.9, nesterov=True), "ResourceApplyKerasMomentum"),
    "adam": (lambda: optimizers.Adam(optimizers.schedules.CosineDecay(0.1, 5), clipnorm=1), "ResourceApplyAdam"),
    "adamw": (lambda: optimizers.AdamW(0.1, 0.1, gradient_accumulation_steps=2), "ResourceApplyAdam"),
    "amsgrad": (lambda: optimizers.Adam(0.1, amsgrad=True), None),
    "subclass": (lambda: Halved(0.1), None),
    "rmsprop": (lambda: optimizers.RMSprop(0.1), None),
    "lamb": (lambda: optimizers.Lamb(0.1), None),
}


@pytest.mark.parametrize("mode", ["central", "replicated"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_slots_equal_the_optimizers_own(name, mode):
    make, kernel = OPTIMIZERS[name]
    x = np.random.default_rng(0).normal(size=(4, 5, 3)).astype("f")
    ours, plain = ([keras.Variable(np.ones(3, "f")), keras.Variable(0.5)] for _ in range(2))
    optimizer, plain_optimizer = make(), make()

    def loss(weights, x):
        return tf.sin(weights[0] * x + weights[1])

    function = towers.tower_fn(lambda x: loss(ours, x), devices=cpus(2), xla=False, variable_mode=mode)
    for batch in x:
        function.step(optimizer, batch)
        with tf.GradientTape() as tape:
            mean = tf.reduce_mean(loss(plain, batch))
        plain_optimizer.apply(tape.gradient(mean, plain), plain)

    assert_close([ours, optimizer.variables], [plain, plain_optimizer.variables])
    fused = {kind for kind in op_types(lambda: function.step(optimizer, x[0]).loss) if "ResourceApply" in kind}
    assert fused == ({kernel} if kernel else set())


def test_keras_still_does_not_fuse_by_itself():
    optimizer, variable = optimizers.Adam(), keras.Variable(1.0)
    optimizer.build([variable])
    assert "ResourceApplyAdam" not in op_types(lambda: optimizer.apply([tf.ones([])]))
