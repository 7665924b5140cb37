"""With no options, `parallelize` is plain Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import towers
from tests.support.reference import cpus
from tests.support.twins import integers, normal

X, Y = normal(12, 4), normal(12, 2, seed=1)
QUIETLY = {"shuffle": False, "verbose": 0}


def same_as_plain(make, use, count=2, **options):
    outcomes = []
    for wrap in (lambda model: model, lambda model: towers.parallelize(model, cpus(count), **options)):
        keras.utils.set_random_seed(0)
        model = wrap(make())
        outcomes.append((use(model), [item.numpy() for item in (*model.variables, *model.optimizer.variables)]))
    for actual, plain in zip(*map(tf.nest.flatten, outcomes[::-1]), strict=True):
        np.testing.assert_allclose(actual, plain, rtol=1e-4, atol=1e-5)
    return outcomes[0][0]


def compiled(*stack, loss="mse", **settings):
    model = keras.Sequential(stack)
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), loss, **settings)
    return model


@pytest.mark.quick(1)
@pytest.mark.parametrize(("count", "options"), [(1, {}), (2, {}), (3, {}), (2, {"micro_batches": 2})], ids=str)
def test_a_convolutional_net_with_batch_norm(count, options):
    images, labels = normal(20, 6, 6, 2), integers(3, 20)

    def make():
        block = layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPool2D()
        head = layers.Flatten(), layers.Dropout(0.2), layers.Dense(3, "softmax")
        return compiled(keras.Input((6, 6, 2)), *block, *head, loss="sparse_categorical_crossentropy")

    def use(model):
        return model.fit(images, labels, batch_size=8, epochs=2, **QUIETLY).history, model.predict(images, verbose=0)

    same_as_plain(make, use, count, **options)


def test_a_gradient_that_is_not_finite_reaches_the_weights_and_the_callbacks():
    class Distance(layers.Layer):
        def call(self, pairs):
            return tf.sqrt(tf.reduce_sum((pairs[:, 0] - pairs[:, 1]) ** 2, -1))

    pairs = normal(12, 2, 4)
    pairs[::4, 1] = pairs[::4, 0]

    def use(model):
        stop = keras.callbacks.TerminateOnNaN()
        return model.fit(pairs, np.ones(12), batch_size=4, epochs=20, callbacks=[stop], **QUIETLY).history["loss"]

    assert np.isnan(
        same_as_plain(lambda: compiled(keras.Input((2, 4)), layers.Dense(3), Distance()), use)
    ).tolist() == [True]


@pytest.mark.quick(1)
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_lengths_are_open_where_keras_leaves_them_open(steps_per_execution):
    class TellingLengths(layers.Layer):
        def call(self, x):
            return tf.reduce_mean(x, 1) + 0.1 * (x.shape[0] or -1) + 0.01 * (x.shape[1] or -1)

    shapes = [(4, 3), (4, 3), (4, 5), (4, 3), (2, 6), (4, 7), (4, 8), (4, 9), (1, 3), (4, 5)]
    batches = [(normal(size, length, 2, seed=length), Y[:size]) for size, length in shapes]
    specs = tf.TensorSpec([None, None, 2]), tf.TensorSpec([None, 2])

    def make():
        stack = keras.Input((None, 2)), layers.Dense(2), TellingLengths()
        return compiled(*stack, steps_per_execution=steps_per_execution)

    def use(model):
        data = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
        history = model.fit(data.apply(tf.data.experimental.assert_cardinality(len(batches))), **QUIETLY).history
        return history, [(model.test_on_batch(x, y), model.predict_on_batch(x)) for x, y in batches[1:6]]

    same_as_plain(make, use)


def test_replicated_towers_see_weights_that_are_set_before_any_call_of_the_train_function():
    def use(model):
        def halve_and_train(*_):
            model.set_weights([weight / 2 for weight in model.get_weights()])
            losses.append(float(model.train_function(iter([(X, Y)]))["loss"]))

        losses = [model.train_on_batch(X, Y)]
        halve_and_train()
        between = keras.callbacks.LambdaCallback(on_epoch_end=halve_and_train)
        history = model.fit(X, Y, batch_size=6, epochs=2, callbacks=[between], **QUIETLY).history
        halve_and_train()
        return losses, history

    same_as_plain(lambda: compiled(keras.Input((4,)), layers.Dense(2)), use, variable_mode="replicated")


@pytest.mark.slow
def test_verify_changes_nothing_that_a_later_fit_sees():
    def use(model):
        if "make_train_function" in vars(model):
            assert towers.verify(model, X[:4], [Y[:4]] * 2).ok
        return model.fit(X, [Y, -Y], batch_size=7, **QUIETLY).history

    def make():
        inputs = keras.Input((4,))
        model = keras.Model(inputs, [layers.Dense(2, name=name)(inputs) for name in "ab"])
        model.compile("sgd", ["mse", "mae"])
        return model

    assert set(same_as_plain(make, use)) == {"loss", "a_loss", "b_loss"}
