"""A variational autoencoder with its own `train_step`, which `fit` runs on every device.

    python examples/vae.py

It learns points that lie near a plane in twelve dimensions.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import towers

FEATURES, LATENT = 12, 2


class VAE(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = keras.Sequential([keras.Input((FEATURES,)), layers.Dense(32, "tanh"), layers.Dense(2 * LATENT)])
        self.decoder = keras.Sequential([keras.Input((LATENT,)), layers.Dense(32, "tanh"), layers.Dense(FEATURES)])
        self.seeds = keras.random.SeedGenerator(0)
        self.error, self.divergence = keras.metrics.Mean("error"), keras.metrics.Mean("divergence")

    def train_step(self, points):
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(points), 2, axis=1)
            code = mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)
            error = ops.sum(ops.square(self.decoder(code) - points), 1)
            divergence = ops.sum(ops.square(mean) + ops.exp(log_variance) - log_variance - 1, 1) / 2
            loss = ops.mean(error + divergence)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.error.update_state(error)
        self.divergence.update_state(divergence)
        return {"error": self.error.result(), "divergence": self.divergence.result()}


def main(devices: list[str] | None = None, epochs: int = 20, batch_size: int = 64, **options) -> dict[str, float]:
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    points = (random.normal(size=(1000, LATENT)) @ random.normal(size=(LATENT, FEATURES))).astype("float32")
    model = towers.parallelize(VAE(), devices, **options)  # By default, every GPU.
    model.compile(keras.optimizers.Adam(0.01))
    print(towers.verify(model, points[:batch_size]))
    errors = model.fit(points, batch_size=batch_size, epochs=epochs, verbose=2).history["error"]
    return {"first_error": errors[0], "error": errors[-1]}


if __name__ == "__main__":
    main()
