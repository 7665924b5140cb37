"""A Wasserstein GAN with a gradient penalty: two optimizers, a tape inside a tape, and a loop, all in one step.

    python examples/gan.py

The generator learns to draw points from a cloud around CENTER.
"""

import keras
import tensorflow as tf

import towers

CENTER, SPREAD, LATENT = (2.0, -1.0), 0.5, 4
PENALTY, CRITIC_STEPS = 1.0, 5


def network(inputs: int, outputs: int) -> keras.Model:
    return keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(32, "leaky_relu"), keras.layers.Dense(outputs)])


def main(devices: list[str] | None = None, steps: int = 500, batch_size: int = 64, **options) -> dict[str, float]:
    keras.utils.set_random_seed(0)
    generator, critic, random = network(LATENT, 2), network(2, 1), tf.random.Generator.from_seed(0)
    critic_optimizer = keras.optimizers.Adam(0.01, beta_1=0.5, beta_2=0.9)
    generator_optimizer = keras.optimizers.Adam(0.003, beta_1=0.5, beta_2=0.9)
    critic_optimizer.build(critic.trainable_weights)  # No variable can be made inside a loop.

    def critic_loss(real):
        fake = generator(random.normal([len(real), LATENT]))
        between = real + random.uniform([len(real), 1]) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(between)
            score = critic(between)
        slope = tf.norm(tape.gradient(score, between), axis=1, keepdims=True)
        return tf.reduce_mean(critic(fake) - critic(real) + PENALTY * tf.square(slope - 1))

    @towers.function(devices=devices, **options)  # By default, every GPU.
    def train_step(real):
        for _ in tf.range(CRITIC_STEPS):
            with tf.GradientTape() as tape:
                loss = critic_loss(real)
            critic_optimizer.apply(tape.gradient(loss, critic.trainable_weights), critic.trainable_weights)
        with tf.GradientTape() as tape:
            fooling = -tf.reduce_mean(critic(generator(random.normal([len(real), LATENT]))))
        generator_optimizer.apply(tape.gradient(fooling, generator.trainable_weights), generator.trainable_weights)

    def distance() -> float:
        return float(tf.norm(tf.reduce_mean(generator(random.normal([1000, LATENT])), 0) - CENTER))

    at_first = distance()
    for step in range(1, steps + 1):
        train_step(random.normal([batch_size, 2], CENTER, SPREAD))
        if step % 100 == 0:
            print(f"step {step}: the generated points' mean is {distance():.2f} from the center")
    return {"first_distance": at_first, "distance": distance()}


if __name__ == "__main__":
    main()
