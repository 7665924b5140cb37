"""Small models of the usual kinds, each with its loss and a maker of batches."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.support.twins import integers, normal


def classifying(model, x, y):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, model(x, training=True))


def matching(model, left, right):
    one, other = (tf.math.l2_normalize(model(view, training=True), 1) for view in (left, right))
    logits, partners = one @ tf.transpose(other), tf.range(tf.shape(left)[0])
    return tf.reduce_mean(
        [tf.nn.sparse_softmax_cross_entropy_with_logits(partners, x) for x in (logits, tf.transpose(logits))]
    )


def convolutional():
    block = lambda: [layers.Conv2D(8, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]  # noqa: E731
    head = [layers.GlobalAveragePooling2D(), layers.Dropout(0.3), layers.Dense(3)]
    return keras.Sequential([keras.Input((8, 8, 3)), *block(), layers.MaxPooling2D(), *block(), *head])


def transformer():
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(11, 16, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x, use_causal_mask=True))
    x = x + layers.Dense(16)(layers.Dropout(0.1)(layers.Dense(32, "gelu")(x)))
    return keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))


def recurrent():
    first = layers.Bidirectional(layers.LSTM(8, return_sequences=True, recurrent_dropout=0.2, use_cudnn=False))
    body = [layers.Embedding(11, 8, mask_zero=True), first, layers.GRU(8, use_cudnn=False), layers.Dense(3)]
    return keras.Sequential([keras.Input((None,), dtype="int32"), *body])


def encoder():
    return keras.Sequential([keras.Input((24,)), layers.Dense(64, "tanh"), layers.Dense(64, "tanh"), layers.Dense(8)])


def cudnn():
    """Keras takes cuDNN's LSTM where it sees a GPU. `tests/support/cudnn.py` stands in for that."""
    body = [layers.Embedding(11, 8), layers.Dense(8, "tanh"), layers.LSTM(8), layers.Dense(3)]
    return keras.Sequential([keras.Input((None,), dtype="int32"), *body])


def with_strings():
    body = [layers.Embedding(11, 32), layers.Dense(32, "tanh"), layers.GlobalAveragePooling1D(), layers.Dense(3)]
    lookup = layers.StringLookup(vocabulary=list("123456789"))
    return keras.Sequential([keras.Input((None,), dtype="string"), lookup, *body])


def with_text():
    """Not among the `MODELS`, whose work is spread: `TextVectorization` has no sharding rule."""
    words = layers.TextVectorization(vocabulary=list("123456789"), output_sequence_length=4)
    body = [layers.Embedding(11, 8), layers.Flatten(), layers.Dense(64, "tanh"), layers.Dense(64, "tanh")]
    return keras.Sequential([keras.Input((), dtype="string"), words, *body, layers.Dense(3)])


def masked_language_model():
    body = keras.Sequential([layers.Embedding(11, 64), layers.Dense(256, "tanh"), layers.Dense(8, "tanh")])
    return keras.Sequential([keras.Input((None,), dtype="int32"), body, layers.Dense(11)])


def on_masked_tokens(model, x, _):
    """The head and the loss see another number of tokens in each batch."""
    (body, head), is_masked = model.layers, x % 3 == 0
    logits = head(tf.boolean_mask(body(tf.where(is_masked, 0, x)), is_masked))
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.boolean_mask(x, is_masked), logits))


def mixed_precision():
    kinds = (lambda **k: layers.Dense(32, "tanh", **k), layers.BatchNormalization, lambda **k: layers.Dropout(0.1, **k))
    return keras.Sequential([keras.Input((24,)), *(make(dtype="mixed_float16") for make in kinds), layers.Dense(3)])


def token_strings(size, seed):
    words, labels = tokens(size, seed)
    return words.astype(bytes).astype(object), labels


def sentences(size, seed):
    words, labels = tokens(size, seed)
    return np.array([" ".join(map(str, row)) for row in words], object), labels


def tokens(size, seed):
    return integers(11, size, 5 + size % 2, seed=seed), integers(3, size, seed=seed)


MODELS = {
    "convolutional": (convolutional, classifying, lambda n, seed: (normal(n, 8, 8, 3, seed=seed), integers(3, n))),
    "transformer": (transformer, classifying, tokens),
    "recurrent": (recurrent, classifying, tokens),
    "contrastive": (encoder, matching, lambda n, seed: (normal(n, 24, seed=seed), normal(n, 24, seed=seed + 9))),
    "cudnn": (cudnn, classifying, tokens),
    "strings": (with_strings, classifying, token_strings),
    "masked": (masked_language_model, on_masked_tokens, tokens),
    "mixed_precision": (mixed_precision, classifying, lambda n, seed: (normal(n, 24, seed=seed), integers(3, n))),
}


def tolerance_of(name):
    return 2e-3 if name == "mixed_precision" else 2e-5
