"""A contrastive loss whose negatives come from every tower.

    python examples/contrastive.py

An encoder learns to match two noisy views of a point. Each view is compared with the whole batch, not only with its
tower's shard, so the loss does not depend on the number of towers.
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
    devices = devices or towers.configure_devices(count=2, virtual=True)
    keras.utils.set_random_seed(0)
    with towers.pin_variables():
        layers = [keras.layers.Dense(64, "tanh"), keras.layers.Dense(16), keras.layers.UnitNormalization()]
        encoder = keras.Sequential([keras.Input((SIGNAL + NOISE,)), *layers])

    @towers.tower_fn(devices=devices, **options)
    def loss(left, right):
        tower = towers.current_tower()
        logits = tf.matmul(encoder(left), tower.all_gather(encoder(right)), transpose_b=True) / TEMPERATURE
        partners = tower.offset + tf.range(tower.size)  # This shard's rows within the whole batch.
        matched = tf.argmax(logits, 1, tf.int32) == partners
        return {
            "loss": tf.nn.sparse_softmax_cross_entropy_with_logits(partners, logits),
            "accuracy": tf.reduce_mean(tf.cast(matched, tf.float32)),
        }

    random, optimizer = tf.random.Generator.from_seed(0), keras.optimizers.Adam(0.01)
    check = loss.verify(*two_views(random, batch_size))
    print(f"Largest relative difference from one device: {check.max_error:.1e}")
    for step in range(1, steps + 1):
        result = loss.step(optimizer, *two_views(random, batch_size))
        if step % 50 == 0:
            print(f"step {step}: loss {result.loss:.3f}, {result.outputs['accuracy']:.0%} matched")
    return {"max_error": check.max_error, "accuracy": float(result.outputs["accuracy"])}


if __name__ == "__main__":
    main()
