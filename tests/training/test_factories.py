"""A factory's model may combine examples. The trainer still gives one device's result."""

import json
import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.clusters import Tasks, training
from tests.support.reference import assert_close
from tests.support.runs import command, config, logged, tensors

FACTORIES = """
import keras
import numpy as np
import tensorflow as tf

X, Y = np.random.default_rng(0).integers(0, 5, (9, 2)), np.arange(9) % 3

class Across(keras.layers.Layer):
    def call(self, h):
        self.add_loss(0.1 * keras.ops.sum(h**2))
        self.add_loss(keras.ops.mean(keras.ops.softmax(h @ keras.ops.transpose(h), 0) ** 2))
        return h - keras.ops.mean(h, 0)

def model():
    table = keras.layers.Embedding(5, 2, keras.initializers.RandomNormal(stddev=1, seed=1), name="table")
    last = keras.layers.Dense(3, kernel_initializer=keras.initializers.GlorotUniform(2), name="last")
    return keras.Sequential([keras.Input((2,), dtype="int64"), table, keras.layers.Flatten(), Across(), last])

def data(training):
    return tf.data.Dataset.from_tensor_slices((X, Y))
"""


@pytest.fixture
def user(tmp_path):
    (tmp_path / "user.py").write_text(FACTORIES)
    return tmp_path / "user.py"


def settings(user, name, **sections):
    factories = {"model": {"factory": f"{user}:model"}, "data": {"factory": f"{user}:data"}}
    return config(user.parent / name, optimizer={"name": "adam", "learning_rate": 0.01}, **factories, **sections)


@pytest.mark.quick(1)
@pytest.mark.parametrize("step", [{"variable_mode": "replicated"}, {"micro_batches": 2}])
def test_a_factorys_model_trains_and_scores_as_plain_keras(user, step, capsys):
    own = runpy.run_path(str(user))
    model, optimizer, losses = own["model"](), keras.optimizers.Adam(0.01), []

    def cross_entropy():
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(own["Y"], model(own["X"])))

    for _ in range(6):
        with tf.GradientTape() as tape:
            losses.append(cross_entropy() + sum(model.losses))
        optimizer.apply(list(map(tf.convert_to_tensor, tape.gradient(losses[-1], model.weights))), model.weights)
    job = settings(user, "run", step=step, train={"batch_size": 9})

    summary = towers.run(job)

    assert_close([entry["loss"] for entry in logged(user.parent / "run")], losses)
    assert_close(summary["eval"]["loss"], cross_entropy())
    if "variable_mode" in step:
        capsys.readouterr()
        assert command("verify", job, user.parent, "--json") == 0
        assert json.loads(capsys.readouterr().out)["ok"]


@pytest.mark.slow
def test_two_workers_of_which_one_is_sometimes_without_examples(user):
    towers.run(settings(user, "one", devices={"count": 1}))
    with Tasks(training(settings(user, "two"), user.parent), user.parent, workers=2) as tasks:
        assert tasks.statuses() == [0, 0], tasks.logs
    assert_close(tensors(user.parent / "two"), tensors(user.parent / "one"), 1e-4)
    evaluations = [logged(user.parent / name)[-1]["eval"]["loss"] for name in ("two", "one")]
    np.testing.assert_allclose(*evaluations, rtol=1e-4)
