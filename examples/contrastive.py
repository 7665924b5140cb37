"""A contrastive loss, written as for one device.

    python examples/contrastive.py

An encoder learns to match two noisy views of a point. Each view is compared with the global batch, so the loss does not
depend on the number of towers.
"""

import keras
import tensorflow as tf

import towers

SIGNAL, NOISE, TEMPERATURE = 8, 8, 0.1


def two_views(random: tf.random.Generator, size: int) -> list[tf.Tensor]:
    """The views share their first features. The others, which are larger, only distract."""
    signal = random.normal([size, SIGNAL])
    return [tf.concat([signal, 2 * random.normal([size, NOISE])], 1) for _ in range(2)]


def main(devices: list[str] | None = None, steps: int = 300, batch_size: int = 64, **options) -> dict[str, float]:
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(64, "tanh"), keras.layers.Dense(16), keras.layers.UnitNormalization()]
    encoder, optimizer = keras.Sequential([keras.Input((SIGNAL + NOISE,)), *layers]), keras.optimizers.Adam(0.01)

    @towers.function(devices=devices, **options)  # By default, every GPU.
    def train_step(left, right):
        partners = tf.range(tf.shape(left)[0])
        with tf.GradientTape() as tape:
            logits = tf.matmul(encoder(left), encoder(right), transpose_b=True) / TEMPERATURE
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(partners, logits))
        optimizer.apply(tape.gradient(loss, encoder.trainable_weights), encoder.trainable_weights)
        return loss, tf.reduce_mean(tf.cast(tf.argmax(logits, 1, tf.int32) == partners, tf.float32))

    random = tf.random.Generator.from_seed(0)
    for step in range(1, steps + 1):
        loss, accuracy = train_step(*two_views(random, batch_size))
        if step % 50 == 0:
            print(f"step {step}: loss {loss:.3f}, {accuracy:.0%} matched")
    return {"loss": float(loss), "accuracy": float(accuracy)}


if __name__ == "__main__":
    main()
