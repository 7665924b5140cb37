"""A language model on padded sentences, with token weights and a large embedding.

    python examples/language_model.py

The sentences count upwards from a random word, and differ in length, so the towers hold different numbers of tokens.
With "weight", the loss is the mean over the batch's real tokens. The embedding stays on the CPU: the towers get only
the rows that they look up, and send back only those rows' gradients.
"""

import keras
import numpy as np
import tensorflow as tf

import towers

PADDING, WORDS, LENGTH, WIDTH = 0, 20, 12, 32


def sentences(random: np.random.Generator, size: int) -> np.ndarray:
    words = 1 + (random.integers(WORDS, size=(size, 1)) + np.arange(LENGTH)) % WORDS
    return np.where(np.arange(LENGTH) < random.integers(2, LENGTH + 1, (size, 1)), words, PADDING)


def main(
    devices: list[str] | None = None, steps: int = 200, batch_size: int = 32, rows: int = 1_000_000, **options
) -> dict[str, float]:
    devices = devices or towers.configure_devices(count=2, virtual=True)
    keras.utils.set_random_seed(0)
    with towers.pin_variables("/cpu:0"):
        model = keras.Sequential(
            [
                keras.Input((LENGTH - 1,), dtype="int64"),
                keras.layers.Embedding(rows, WIDTH),
                keras.layers.Conv1D(WIDTH, 3, padding="causal", activation="tanh"),
                keras.layers.Dense(1 + WORDS),
            ]
        )

    @towers.tower_fn(devices=devices, **options)
    def loss(words):
        logits, following = model(words[:, :-1]), words[:, 1:]
        return {
            "loss": tf.nn.sparse_softmax_cross_entropy_with_logits(following, logits),
            "weight": following != PADDING,
        }

    random = np.random.default_rng(0)
    optimizer = keras.optimizers.SGD(2.0)  # Plain SGD writes only the rows that were used. Adam writes all of them.
    check = loss.verify(sentences(random, batch_size))
    print(f"Largest relative difference from one device: {check.max_error:.1e}")
    for step in range(1, steps + 1):
        result = loss.step(optimizer, sentences(random, batch_size))
        if step % 50 == 0:
            print(f"step {step}: perplexity {np.exp(result.loss):.2f} over {result.weight:.0f} tokens")
    return {"max_error": check.max_error, "perplexity": float(np.exp(result.loss))}


if __name__ == "__main__":
    main()
