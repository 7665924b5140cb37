"""A Wasserstein GAN with a gradient penalty: two functions, two optimizers, and a tape inside a tower.

    python examples/gan.py

The generator learns to draw points from a cloud around CENTER. Both functions use both networks, and `variables`
says which one a step trains.
"""

import keras
import tensorflow as tf

import towers

CENTER, SPREAD, LATENT = (2.0, -1.0), 0.5, 4
PENALTY, CRITIC_STEPS = 1.0, 5


def network(inputs: int, outputs: int) -> keras.Model:
    return keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(32, "leaky_relu"), keras.layers.Dense(outputs)])


def main(devices: list[str] | None = None, steps: int = 500, batch_size: int = 64, **options) -> dict[str, float]:
    devices = devices or towers.configure_devices(count=2, virtual=True)
    keras.utils.set_random_seed(0)
    with towers.pin_variables():
        generator, critic = network(LATENT, 2), network(2, 1)

    @towers.tower_fn(devices=devices, seed=0, **options)
    def critic_loss(real, latent):
        fake = generator(latent)
        between = real + tf.random.uniform([tf.shape(real)[0], 1]) * (fake - real)  # Each tower draws its own.
        with tf.GradientTape() as tape:
            tape.watch(between)
            score = critic(between)
        slope = tf.norm(tape.gradient(score, between), axis=1, keepdims=True)
        return critic(fake) - critic(real) + PENALTY * tf.square(slope - 1)

    @towers.tower_fn(devices=devices, **options)
    def generator_loss(latent):
        return -critic(generator(latent))

    random = tf.random.Generator.from_seed(0)

    def batch() -> tuple[tf.Tensor, tf.Tensor]:
        return random.normal([batch_size, 2], CENTER, SPREAD), random.normal([batch_size, LATENT])

    def distance() -> float:
        return float(tf.norm(tf.reduce_mean(generator(random.normal([1000, LATENT])), 0) - CENTER))

    check, at_first = critic_loss.verify(*batch()), distance()
    print(f"Largest relative difference from one device: {check.max_error:.1e}")
    critic_optimizer = keras.optimizers.Adam(0.01, beta_1=0.5, beta_2=0.9)
    generator_optimizer = keras.optimizers.Adam(0.003, beta_1=0.5, beta_2=0.9)
    for step in range(1, steps + 1):
        for _ in range(CRITIC_STEPS):
            real, latent = batch()
            critic_loss.step(critic_optimizer, real, latent, variables=critic.trainable_variables)
        generator_loss.step(generator_optimizer, latent, variables=generator.trainable_variables)
        if step % 100 == 0:
            print(f"step {step}: the generated points' mean is {distance():.2f} from the center")
    return {"max_error": check.max_error, "first_distance": at_first, "distance": distance()}


if __name__ == "__main__":
    main()
