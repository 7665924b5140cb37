"""Models that combine examples, through `parallelize`. The right result is always the plain model's."""

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers, ops

import towers
from tests.support.reference import assert_close, cpus
from tests.support.twins import integers, normal

X, Y, LABELS = normal(16, 4), normal(16, 2, seed=1), integers(3, 16)
BINARY = (Y > 0).astype("float32")
TEXTS = tf.constant(["a b c d e f", "a", "b c", "c", "d a b", "e", "a b", "f", *["a", "b a", "c", "e f d"] * 2])
IDS = tf.ragged.constant([[1, 2, 3], [4], [], [2, 2], [5, 1, 1, 3], [1], [3], [0, 4]] * 2)


def dense(*hidden, units=2, activation=None):
    return keras.Sequential([keras.Input((4,)), layers.Dense(3, "tanh"), *hidden, layers.Dense(units, activation)])


def with_loss(loss):
    """A model whose `compute_loss` is `loss(labels, outputs)`."""

    class Own(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return loss(y, y_pred)

    return Own([keras.Input((4,)), layers.Dense(3, "tanh"), layers.Dense(2)])


def in_batch_softmax(y, h):
    return ops.mean(ops.sparse_categorical_crossentropy(ops.arange(ops.shape(h)[0]), h @ ops.transpose(y), True))


def hardest_negative(y, h):
    distances = ops.sum(ops.square(h[:, None] - y[None]), -1)
    others = distances + 1e3 * tf.eye(tf.shape(h)[0])
    return ops.mean(ops.relu(tf.linalg.diag_part(distances) - ops.min(others, 1) + 1))


def soft_f1(y, p):
    return 1 - ops.mean(2 * ops.sum(y * p, 0) / (ops.sum(y, 0) + ops.sum(p, 0)))


class Adding(layers.Layer):
    def __init__(self, term):
        super().__init__()
        self.term = term

    def call(self, h):
        self.add_loss(self.term(h))
        return h


class Centres(layers.Layer):
    def build(self, shape):
        self.centres = self.add_weight((3, shape[1]), "zeros", trainable=False)

    def call(self, h, training=False):
        nearest = tf.argmax(h, 1)
        gaps = tf.gather(self.centres, nearest) - h
        if training:
            self.centres.value.scatter_sub(tf.IndexedSlices(0.1 * gaps, nearest))
        self.add_loss(ops.mean(gaps**2))
        return h


class Codebook(layers.Layer):
    def build(self, shape):
        self.codes = self.add_weight((4, shape[1]), "random_normal", trainable=False)
        self.counts = self.add_weight((4,), "ones", trainable=False)

    def call(self, h, training=False):
        chosen = tf.one_hot(tf.argmax(h @ ops.transpose(self.codes), 1), 4)
        quantized = chosen @ self.codes
        if training:
            self.counts.assign(0.9 * self.counts + 0.1 * ops.sum(chosen, 0))
            self.codes.assign(0.9 * self.codes + 0.1 * (ops.transpose(chosen) @ h) / self.counts[:, None])
        return h + ops.stop_gradient(quantized - h)


class MemoryBank(layers.Layer):
    def build(self, shape):
        self.bank = self.add_weight((10, shape[1]), "zeros", trainable=False)

    def call(self, h, training=False):
        self.add_loss(ops.mean(ops.logsumexp(h @ ops.transpose(self.bank), 1)))
        if training:
            self.bank.assign(ops.concatenate([h, self.bank])[:10])
        return h


class FixedNoise(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, h):
        return h + keras.random.normal((8, 3), seed=self.seeds)


class Stepping(keras.Model):
    """Two networks, and a `train_step` of its own: `step(model, x)` gives the loss to report."""

    def __init__(self, step, first, second):
        super().__init__()
        self.step, self.first, self.second = step, first, second
        self.seeds, self.tracker = keras.random.SeedGenerator(1), keras.metrics.Mean("own")
        self.other_optimizer = keras.optimizers.RMSprop(0.01)

    def call(self, x):
        return self.first(x)

    def descend(self, loss, weights, optimizer=None):
        with tf.GradientTape() as tape:
            value = loss()
        (optimizer or self.optimizer).apply(tape.gradient(value, weights), weights)
        return value

    def noise(self, x, width):
        return keras.random.normal((ops.shape(x)[0], width), seed=self.seeds)

    def train_step(self, data):
        self.tracker.update_state(self.step(self, data[0]))
        return {"own": self.tracker.result()}

    def test_step(self, data):
        return {"spread": ops.var(self.first(data[0]))}


def vae(model, x):
    def loss():
        mean, log_variance = ops.split(model.first(x), 2, 1)
        decoded = model.second(mean + ops.exp(log_variance / 2) * model.noise(x, 4))
        return ops.mean(ops.sum((decoded - x) ** 2 + mean**2 + ops.exp(log_variance) - log_variance, 1)) / 8

    return model.descend(loss, model.trainable_weights)


def wgan(model, real):
    generator, critic = model.first, model.second

    def critic_loss():
        fake = generator(model.noise(real, 4))
        between = real + keras.random.uniform((ops.shape(real)[0], 1), seed=model.seeds) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(between)
            score = critic(between)
        slope = tf.norm(tape.gradient(score, between), axis=1)
        return ops.mean(critic(fake)) - ops.mean(critic(real)) + ops.mean((slope - 1) ** 2)

    for _ in range(2):
        model.descend(critic_loss, critic.trainable_weights)
    fooling = lambda: -ops.mean(critic(generator(model.noise(real, 4))))  # noqa: E731
    return model.descend(fooling, generator.trainable_weights, model.other_optimizer)


def distillation(model, x):
    teacher = ops.softmax(model.second(x) / 2)
    loss = lambda: keras.losses.KLDivergence()(teacher, ops.softmax(model.first(x) / 2))  # noqa: E731
    return model.descend(loss, model.first.trainable_weights)


def simclr(model, x):
    def loss():
        count = ops.shape(x)[0]
        views = ops.concatenate([x + 0.1 * model.noise(x, 4) for _ in range(2)])
        z = ops.normalize(model.second(model.first(views)))
        logits = z @ ops.transpose(z) - 1e3 * tf.eye(2 * count)
        return ops.mean(ops.sparse_categorical_crossentropy(ops.roll(ops.arange(2 * count), count), logits, True))

    return model.descend(loss, model.trainable_weights)


def texts(*rest):
    vectorize = layers.TextVectorization(vocabulary=list("abcdef"))
    return keras.Sequential([keras.Input((), dtype="string"), vectorize, layers.Embedding(8, 3), *rest])


class Of(keras.Model):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.own_call = layer, call

    def call(self, x):
        return self.own_call(self.layer, x)


def stateful():
    lstm = layers.LSTM(2, stateful=True, use_cudnn=False)
    return keras.Sequential([keras.Input((2, 2), batch_size=8), lstm])


def time_major(layer, x):
    return ops.transpose(layer(ops.transpose(x, (1, 0, 2))), (1, 0, 2))


def spectrogram(layer, samples):
    return ops.mean(layer(tf.abs(tf.signal.stft(samples, 4, 2))))


def ragged_mean(layer, ids):
    return tf.reduce_sum(tf.ragged.map_flat_values(layer, ids), 1)


def case(make, loss="mse", x=X, y=Y, size=7, optimizer=lambda: keras.optimizers.SGD(0.05, momentum=0.5), **compiling):
    return make, loss, x, y, size, optimizer, compiling


CASES = {
    "in-batch softmax": case(lambda: with_loss(in_batch_softmax), None),
    "hardest negative": case(lambda: with_loss(hardest_negative), None),
    "dice by class": case(lambda: dense(activation="sigmoid"), keras.losses.Dice(axis=(0,)), y=BINARY, metrics=["auc"]),
    "circle": case(lambda: dense(layers.UnitNormalization()), keras.losses.Circle(gamma=2), y=LABELS),
    "soft f1": case(lambda: dense(activation="sigmoid"), soft_f1, y=BINARY),
    "variance": case(lambda: dense(Adding(lambda h: ops.sum(ops.var(h, 0))))),
    "gram matrix": case(lambda: dense(Adding(lambda h: ops.mean((h @ ops.transpose(h)) ** 2)))),
    "masked mean": case(lambda: dense(Adding(lambda h: ops.sum(ops.relu(h)) / ops.sum(ops.cast(h > 0, "float32"))))),
    "boolean mask": case(dense, lambda y, h: ops.mean(tf.boolean_mask((y - h) ** 2, y > 0))),
    "class centres": case(lambda: dense(Centres())),
    "codebook": case(lambda: dense(Codebook())),
    "memory bank": case(lambda: dense(MemoryBank())),
    "padded texts": case(lambda: texts(layers.GlobalAveragePooling1D(), layers.Dense(2)), x=TEXTS),
    "outputs as wide as the longest text": case(texts, lambda y, h: ops.mean(h**2), x=TEXTS, size=16),
    "time major": case(
        lambda: Of(layers.GRU(2, return_sequences=True, use_cudnn=False), time_major),
        x=normal(8, 3, 2),
        y=normal(8, 3, 2),
        size=8,
    ),
    "output is the loss": case(lambda: Of(dense(), lambda layer, x: ops.var(layer(x))), lambda y, h: h),
    "unbatched spectrogram": case(lambda: Of(layers.Dense(2), spectrogram), lambda y, h: h**2, x=X[:, 0], size=8),
    "stateful LSTM": case(stateful, x=X.reshape(16, 2, 2), size=8),
    "hard-coded batch size": case(lambda: dense(FixedNoise()), size=8),
    "VAE": case(lambda: Stepping(vae, dense(units=8), dense(units=4)), None),
    "WGAN": case(lambda: Stepping(wgan, dense(units=4), dense(units=1)), None),
    "distillation": case(lambda: Stepping(distillation, dense(), dense()), None),
    "SimCLR": case(lambda: Stepping(simclr, dense(layers.BatchNormalization(), units=4), dense()), None, size=8),
    "ragged ids": case(lambda: Of(layers.Embedding(6, 2), ragged_mean), x=IDS),
    "SciPy sparse": case(
        lambda: keras.Sequential([keras.Input((4,), sparse=True), layers.Dense(3), layers.Dense(2)]),
        x=scipy.sparse.csr_matrix(X * (X > 0)),
    ),
    "TensorFlow sparse": case(
        lambda: keras.Sequential([keras.Input((4,), sparse=True), layers.Dense(2)]), x=tf.sparse.from_dense(X * (X > 0))
    ),
    "repeated ids under Adam": case(
        lambda: keras.Sequential([layers.Embedding(5, 1), layers.Flatten()]),
        x=integers(3, 16, 2),
        optimizer=keras.optimizers.Adam,
    ),
}
SCALAR_OUTPUTS = {"output is the loss", "unbatched spectrogram"}


def built(name, wrap):
    make, loss, x, y, size, optimizer, compiling = CASES[name]
    keras.utils.set_random_seed(0)
    model = wrap(make())
    model.compile(optimizer(), loss, jit_compile=False, **compiling)
    return model, x, y, size


def outcome(name, wrap, everything):
    model, x, y, size = built(name, wrap)
    found = [model.fit(x, y, size, epochs=2, shuffle=False, verbose=0).history]
    if everything:
        found.append(model.evaluate(x, y, size, verbose=0, return_dict=True))
        found.append(model.predict_on_batch(x[:size]) if name in SCALAR_OUTPUTS else model.predict(x, size, verbose=0))
    return model, [*found, [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]]


def modes(name):
    """By default, one mode for each case but the longest."""
    first, second = ["central", "replicated"][:: 1 if list(CASES).index(name) % 2 else -1]
    is_long = name in ("WGAN", "circle", "dice by class", "ragged ids", "SciPy sparse", "soft f1")
    return [
        pytest.param(name, first, marks=[pytest.mark.slow] * is_long),
        pytest.param(name, second, marks=pytest.mark.slow),
    ]


@pytest.mark.quick(1)
@pytest.mark.parametrize(("name", "mode"), [case for name in CASES for case in modes(name)])
def test_it_equals_the_plain_model(name, mode):
    everything = name.startswith(("output", "unbatched", "dice", "VAE", "ragged", "SciPy", "stateful"))
    options = {"xla": False, "variable_mode": mode, "batch_norm": "sync"}
    _, plain = outcome(name, lambda model: model, everything)
    _, actual = outcome(name, lambda model: towers.parallelize(model, cpus(3), **options), everything)
    tf.nest.assert_same_structure(actual, plain)
    assert_close(actual, plain, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_verify_agrees(name):
    model, x, y, size = built(name, lambda model: towers.parallelize(model, cpus(3), xla=False))
    found = towers.verify(model, x, y) if size == 7 else towers.verify(model, x[:size], y[:size])
    assert found.ok, found


def test_a_decoders_sparse_output():
    def decode(layer, x):
        logits = ops.transpose(layer(x), (1, 0, 2))
        return tf.nn.ctc_greedy_decoder(logits, tf.fill([tf.shape(x)[0]], 5))[0][0]

    model, x = Of(layers.Dense(3), decode), normal(7, 5, 2)
    model(x)
    plain = tf.function(model.predict_step)(x)
    actual = towers.parallelize(model, cpus(3)).make_predict_function()([x])
    np.testing.assert_array_equal(tf.sparse.to_dense(actual, -1), tf.sparse.to_dense(plain, -1))


@pytest.mark.slow
def test_micro_batches_with_a_loss_that_needs_the_global_batch():
    _, plain = outcome("in-batch softmax", lambda model: model, False)
    _, actual = outcome(
        "in-batch softmax", lambda model: towers.parallelize(model, cpus(2), micro_batches=2, xla=False), False
    )
    assert_close(actual, plain, 1e-4)


@pytest.mark.slow
def test_local_batch_norm_is_that_of_tower_fn():
    def make():
        keras.utils.set_random_seed(0)
        return dense(layers.BatchNormalization(momentum=0.5))

    model, twin, optimizer = towers.parallelize(make(), cpus(3), batch_norm="local"), make(), keras.optimizers.SGD(0.1)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    loss = towers.tower_fn(lambda x, y: (twin(x, training=True) - y) ** 2, devices=cpus(3), xla=False)
    for size in (8, 8, 7):
        assert_close(model.train_on_batch(X[:size], Y[:size]), loss.step(optimizer, X[:size], Y[:size]).loss)
    assert_close(model.get_weights(), twin.get_weights())
