import csv
import json
import os
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.clusters import Tasks, training
from tests.support.docs import ROOT
from tests.support.reference import assert_close
from tests.support.runs import command, config, logged, tensors
from towers.training.scoring.evaluation import Evaluator

X, Y = np.random.default_rng(0).normal(size=(20, 3)).astype("f"), np.arange(20) % 2


def data(split):
    return tf.data.Dataset.from_tensor_slices((X, Y))


def model():
    layer = keras.layers.Dense(2, kernel_initializer=keras.initializers.GlorotUniform(1))
    return keras.Sequential([keras.Input((3,)), layer])


class Meddler(keras.callbacks.Callback):
    """Writes down what it is told, changes the weights at each kind of call, and stops the run in its third epoch."""

    def _note(self, *event):
        kernel = self.model.weights[0]
        kernel.assign(kernel * 0.9)
        with Path("events.jsonl").open("a") as file:
            print(json.dumps(event), file=file)

    def on_train_begin(self, logs=None):
        self._note("begin", self.params["epochs"], self.params["steps"])

    def on_epoch_begin(self, epoch, logs=None):
        self._note("epoch", epoch, int(self.model.optimizer.iterations))

    def on_epoch_end(self, epoch, logs=None):
        self._note("scores", epoch, logs["val_loss"], logs["val_accuracy"])
        self.model.stop_training = epoch == 2

    def on_train_end(self, logs=None):
        self._note("end")


def loggers():
    return [keras.callbacks.CSVLogger("log.csv", append=True), keras.callbacks.TensorBoard("board")]


def mlflow_callback():
    import mlflow

    return mlflow.keras.MlflowCallback()


def failing():
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs["val_acc"])


def scheduler():
    return keras.callbacks.ReduceLROnPlateau()


def restoring():
    return keras.callbacks.EarlyStopping(restore_best_weights=True)


def no_callback():
    return print


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # Workers take their factories from this file.


def settings(folder, callback, train=None, **sections):
    return config(
        folder / "run",
        model={"factory": f"{__file__}:model"},
        data={"factory": f"{__file__}:data"},
        optimizer={"name": "sgd", "learning_rate": 0.5},
        callbacks=[f"{__file__}:{callback}"],
        train={"steps": None, "epochs": 4, "log_every": 2, **(train or {})},
        **sections,
    )


def assert_as_in_fit(folder):
    def events():
        lines = (folder / "events.jsonl").read_text().splitlines()
        (folder / "events.jsonl").unlink()
        return list(map(json.loads, lines))

    ours, plain = events(), model()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    plain.compile(keras.optimizers.SGD(0.5), loss, metrics=["accuracy"], run_eagerly=True)
    plain.fit(X, Y, 8, 4, validation_data=(X, Y), callbacks=[Meddler()], shuffle=False, verbose=0)
    for mine, theirs in zip(ours, events(), strict=True):
        assert mine[0] == theirs[0] and mine[1:] == pytest.approx(theirs[1:], rel=1e-5)
    summary = json.loads((folder / "run/summary.json").read_text())
    assert (summary["step"], summary["stopped_early"]) == (9, True)
    exported = keras.models.load_model(folder / "run/export/model.keras")
    assert_close(exported.weights[0] * 0.9, plain.weights[0])
    assert_close(summary["eval"]["loss"], loss(Y, exported(X)))


def test_a_callback_is_told_and_obeyed_as_in_fit(tmp_path):
    towers.run(settings(tmp_path, "Meddler", step={"variable_mode": "replicated"}))
    assert_as_in_fit(tmp_path)


@pytest.mark.slow
def test_a_callback_that_only_the_chief_has_is_obeyed_by_two_workers(tmp_path):
    with Tasks(training(settings(tmp_path, "Meddler"), tmp_path), tmp_path, workers=2) as tasks:
        assert tasks.statuses() == [0, 0], tasks.logs
    assert_as_in_fit(tmp_path)


@pytest.mark.slow
def test_keras_own_loggers_get_every_epoch_though_a_signal_cuts_an_evaluation_short(tmp_path, monkeypatch):
    evaluate, calls = Evaluator.__call__, []

    def signalled(*arguments):
        calls.append(None)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return evaluate(*arguments)

    monkeypatch.setattr(Evaluator, "__call__", signalled)
    assert [command("train", settings(tmp_path, "loggers"), tmp_path) for _ in range(2)] == [75, 0]
    expected = [entry["eval"]["loss"] for entry in logged(tmp_path / "run") if entry["step"] % 3 == 0]
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [(int(row["epoch"]), float(row["val_loss"])) for row in rows] == list(enumerate(expected))
    assert len(rows) == 4 and list((tmp_path / "board/validation").iterdir())


@pytest.mark.slow
@pytest.mark.mlflow
def test_mlflows_own_callback_logs_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    mlflow = pytest.importorskip("mlflow")
    with mlflow.start_run() as run:
        towers.run(settings(tmp_path, "mlflow_callback"))
    mlflow.flush_async_logging()

    client, entries = mlflow.MlflowClient(), [entry for entry in logged(tmp_path / "run") if "eval" in entry]
    for name in ("loss", "accuracy"):
        history = sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, f"val_{name}"))
        assert history == [(epoch, entry["eval"][name]) for epoch, entry in enumerate(entries)] and len(history) == 4
    assert client.get_run(run.info.run_id).data.params["optimizer_momentum"] == "0.0"


@pytest.mark.slow
def test_a_callback_that_fails_is_named_and_the_run_is_saved(tmp_path):
    with pytest.raises(towers.TowersError, match=r"LambdaCallback\.on_epoch_end failed: KeyError.*callbacks\.py, line"):
        towers.run(settings(tmp_path, "failing"))
    assert tensors(tmp_path / "run")["global_step"] == 3


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        ("scheduler", "ReduceLROnPlateau would change what the trainer owns; use optimizer.schedule"),
        pytest.param("restoring", "use train.monitor and train.patience", marks=pytest.mark.slow),
        pytest.param("no_callback", "returned <built-in function print>. Return a Keras 3", marks=pytest.mark.slow),
        pytest.param("logers", "Did you mean 'loggers'", marks=pytest.mark.slow),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, callback, message):
    with pytest.raises(towers.TowersError, match=message):
        towers.run(settings(tmp_path, callback))
    assert not (tmp_path / "run").exists()
