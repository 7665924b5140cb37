"""A library outside the supported range gives one message, and only to those who use it."""

import tomllib

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support import runs
from tests.support.docs import ROOT
from towers.compat.versions import KERAS, TENSORFLOW, TF_KERAS, blaming_versions

X = np.ones((2, 1), "f")


def test_the_package_asks_for_what_the_code_accepts():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {library.requirement for library in (TENSORFLOW, KERAS, TF_KERAS)} <= set(needed)


@pytest.mark.parametrize("version", ["3.7.0", "3.17.0.dev2026", "4.0.0"])
def test_another_keras_stops_only_what_uses_keras(version, monkeypatch, tmp_path):
    monkeypatch.setattr(keras, "__version__", version)
    w, model = tf.Variable(0.0), keras.Sequential([keras.layers.Dense(1)])
    function = towers.tower_fn(lambda x: w * x, devices=["/cpu:0"], xla=False)
    function.step(tf.compat.v1.train.GradientDescentOptimizer(1.0), X)
    assert w == -1
    for use in (
        lambda: function.step(keras.optimizers.SGD(), X),
        lambda: towers.tower_fn(model)(X),
        lambda: towers.parallelize(model),
        lambda: towers.run(runs.config(tmp_path)),
    ):
        with pytest.raises(towers.TowersError, match=rf'^[^\n]*Keras {version}\..*pip install "keras>=3.8,<3.17"\.$'):
            use()


def test_another_tensorflow_still_reads_graphs(monkeypatch):
    monkeypatch.setattr(tf, "__version__", "2.23.0-rc0")
    assert towers.inspect(tf.Graph()).nodes == 0
    for use in (lambda: towers.tower_fn(abs), lambda: towers.build_towers(abs, (X,), ["/cpu:0"])):
        with pytest.raises(towers.TowersError, match=r'TensorFlow 2.23.0-rc0\..*"tensorflow>=2.18,<2.23"'):
            use()


def test_a_missing_name_is_blamed_on_the_version_only_if_that_is_unsupported(monkeypatch):
    with pytest.raises(ImportError), blaming_versions():
        raise ImportError
    monkeypatch.setattr(tf, "__version__", "2.16.2")
    with pytest.raises(towers.TowersError, match=r"TensorFlow 2\.16\.2"), blaming_versions():
        raise ImportError
