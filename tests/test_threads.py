"""Each thread gets what it would get alone."""

import concurrent.futures
import copy
import subprocess
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.reference import assert_close, cpus

X = np.random.default_rng(0).normal(size=(12, 3)).astype("f")


def together(*works):
    with concurrent.futures.ThreadPoolExecutor(len(works)) as pool:
        return [future.result(120) for future in [pool.submit(work) for work in works]]


def test_two_parallelized_models_fit_side_by_side_and_a_plain_one_after_them():
    class Rendezvous(keras.regularizers.Regularizer):
        """Lets the other thread start, so that the two models are traced at overlapping times."""

        def __call__(self, x):
            threading.Event().wait(0.05)
            return tf.zeros([])

    def fit(wrap):
        layer = keras.layers.Dense(3, kernel_initializer="ones", kernel_regularizer=Rendezvous())
        model = wrap(keras.Sequential([keras.Input((3,)), layer]))
        model.compile("sgd", "mse", metrics=["mae"])
        return model.fit(X, X, batch_size=6, epochs=2, shuffle=False, verbose=0).history, model.get_weights()

    alone = fit(lambda model: model)
    both = together(*[lambda: fit(lambda model: towers.parallelize(model, cpus(2), xla=False))] * 2)
    assert_close([*both, fit(lambda model: model)], [alone] * 3)


@pytest.mark.parametrize("mode", ["central", "replicated"])
def test_four_threads_call_one_step(mode):
    w, count, steps, optimizer = tf.Variable(0.0), tf.Variable(0), tf.Variable(0), keras.optimizers.SGD(0.01)

    @towers.tower_fn(devices=cpus(2), xla=False, variable_mode=mode)
    def function(x):
        count.assign(count + 1)
        return {"loss": (w - x) ** 2 / 2, "noise": tf.random.normal([1])}

    together(*[lambda: [function.step(optimizer, np.ones(2, "f"), global_step=steps) for _ in range(50)]] * 4)
    assert_close([count, steps, optimizer.iterations, function.calls, w], [200, 200, 200, 200, 1 - 0.99**200])


def test_counts_are_kept_through_a_callers_function_too():
    count, total = tf.Variable(0), tf.Variable(0.0, trainable=False)

    @towers.tower_fn(devices=cpus(2))
    def function(x):
        count.assign_add(1), total.assign_sub(0.5)
        return tf.linalg.inv(x)

    call = tf.function(lambda x: function(x).loss).get_concrete_function(x := tf.eye(64, batch_shape=[2]))
    together(*[lambda: [call(x) for _ in range(50)]] * 4)
    assert (count, total) == (200, -100)


def test_a_plain_batch_norm_runs_while_a_synced_one_is_traced():
    synced, plain, tracing, done = (
        *(keras.layers.BatchNormalization() for _ in range(2)),
        *(threading.Event() for _ in range(2)),
    )
    expected = keras.layers.BatchNormalization()(X, training=True)

    @towers.tower_fn(devices=cpus(2), batch_norm="sync")
    def function(x):
        tracing.set()
        done.wait(60)
        return {"y": synced(x, training=True)}

    def meanwhile():
        tracing.wait(60)
        try:
            return plain(X, training=True)
        finally:
            done.set()

    assert_close(together(lambda: function(X).outputs["y"], meanwhile), [expected] * 2)


@pytest.mark.slow
def test_a_thread_may_start_training_after_the_main_one_has_ended():
    script = """
import threading, keras, tensorflow as tf, towers
w, function = tf.Variable(0.0), towers.tower_fn(lambda x: w * x, xla=False)

def train():
    threading.main_thread().join()
    function.step(keras.optimizers.SGD(1.0), tf.ones(2))
    print(float(w))

threading.Thread(target=train).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "-1.0\n", done.stderr


def test_the_lock_does_not_keep_a_function_from_being_copied():
    assert copy.deepcopy(towers.tower_fn(tf.abs, devices=cpus(2)))(-np.ones(2, "f")).loss == 1
