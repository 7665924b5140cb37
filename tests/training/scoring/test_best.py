"""A run that overfits: its rate is cut, it stops early, and the best of its evaluations is what it leaves."""

import json
import os
import shutil
import signal
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support import running_gpus
from tests.support.clusters import Tasks, training
from tests.support.docs import ROOT
from tests.support.reference import assert_close
from tests.support.runs import command, config, logged, tensors
from towers.training.scoring.evaluation import Evaluator
from towers.training.storage import checkpoints

pytestmark = pytest.mark.every_commit
RANDOM = np.random.default_rng(1)
X = RANDOM.normal(size=(49, 8)).astype("f")
Y = (X[:, 0] + RANDOM.normal(size=49) > 0).astype("int64")
TRAIN, EVAL = slice(24), slice(24, None)


def data(split):
    rows = TRAIN if split == "train" else EVAL
    return tf.data.Dataset.from_tensor_slices((X[rows], Y[rows]))


def model():
    return keras.Sequential([keras.Input((8,)), keras.layers.Dense(2, kernel_initializer="zeros", name="logits")])


def settings(folder, train=None, **sections):
    schedule = {"name": "plateau", "args": {"patience": 2, "decay_rate": 0.5}}
    length = {"steps": None, "epochs": 30, "log_every": 100, "checkpoint_every": 4, "keep_checkpoints": 1}
    sections = {
        "model": {"factory": f"{__file__}:model"},
        "data": {"factory": f"{__file__}:data"},
        "optimizer": {"name": "sgd", "learning_rate": 0.15, "schedule": schedule},
        "metrics": ["accuracy", "auc"],
        **sections,
    }
    return config(folder, train={**length, "monitor": "loss", "patience": 5, **(train or {})}, **sections)


@pytest.fixture(scope="module")
def plain():
    """Keras's `fit` with its own callbacks. Returns its history, and the model with the best weights."""
    reference = model()
    reference.compile(keras.optimizers.SGD(0.15), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=0),
        keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
    ]
    options = {"validation_data": (X[EVAL], Y[EVAL]), "callbacks": callbacks, "shuffle": False, "verbose": 0}
    history = reference.fit(X[TRAIN], Y[TRAIN], 8, 30, **options).history
    assert 0 < np.argmin(history["val_loss"]) < len(history["val_loss"]) - 1 < 29
    assert len(set(history["learning_rate"])) == 3
    return history, reference


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    towers.run(settings(folder, step={"variable_mode": "replicated"}))
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def assert_as_plain(folder, plain):
    (history, reference), summary = plain, summary_of(folder)
    assert_close([entry["eval"]["loss"] for entry in logged(folder)], history["val_loss"])
    assert_close([entry["learning_rate"] for entry in logged(folder)], history["learning_rate"])
    best_step, last_step = 3 * (np.argmin(history["val_loss"]) + 1), 3 * len(history["val_loss"])
    assert (summary["step"], summary["stopped_early"], summary["best"]["step"]) == (last_step, True, best_step)
    assert checkpoints.saved_steps(folder / "checkpoints") == [best_step, last_step]
    auc = keras.metrics.AUC()(Y[EVAL], tf.nn.softmax(reference(X[EVAL]))[:, 1])
    assert_close([summary["best"]["loss"], summary["best"]["auc"]], [min(history["val_loss"]), auc])
    served = tf.saved_model.load(f"{folder}/export/saved_model").signatures["serving_default"](inputs=X)
    assert_close(served["outputs"], reference(X))


def test_early_stopping_ends_as_keras_does_with_its_own_callbacks(finished, plain):
    assert_as_plain(finished, plain)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["central", "sharded"])
def test_early_stopping_matches_keras_in_every_mode(tmp_path, plain, mode):
    towers.run(settings(tmp_path, step={"variable_mode": mode}, devices={"count": 3}))
    assert_as_plain(tmp_path, plain)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["central", "replicated", "sharded"])
def test_early_stopping_of_a_bundled_model_matches_keras(tmp_path, plain, mode):
    zeros = {"logits/kernel": tf.Variable(tf.zeros([8, 2])), "logits/bias": tf.Variable(tf.zeros(2))}
    init = {"checkpoint": tf.compat.v1.train.Saver(zeros).save(None, str(tmp_path / "zeros"))}
    linear = {"name": "mlp", "args": {"hidden": []}}
    towers.run(settings(tmp_path / "run", model=linear, init=init, step={"variable_mode": mode}))
    assert_as_plain(tmp_path / "run", plain)


@pytest.mark.slow
@pytest.mark.parametrize("ps", [0, 1])
def test_early_stopping_on_two_workers_matches_keras(tmp_path, plain, ps, monkeypatch):
    """The last batch of the evaluation has one example, so a worker gets none."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # They take their factories from this file.
    with Tasks(training(settings(tmp_path / "run"), tmp_path), tmp_path, workers=2, ps=ps) as tasks:
        assert tasks.statuses() == [0] * (2 + ps), tasks.logs
    assert_as_plain(tmp_path / "run", plain)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["replicated", "sharded"])
def test_early_stopping_predictions_and_class_counts_on_three_gpus_match_keras(tmp_path, plain, mode):
    job = settings(tmp_path / "run", step={"variable_mode": mode}, devices={"count": 3}, loss={"class_weights": [1, 1]})
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    np.save(tmp_path / "x.npy", X)

    def on_gpus(*words):
        arguments = running_gpus.command(3, "towers", *words, "--config", tmp_path / "job.yaml", "--json")
        done = subprocess.run(**arguments, cwd=ROOT, capture_output=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert on_gpus("train")["devices"] == [f"/device:GPU:{index}" for index in range(3)]
    assert_as_plain(tmp_path / "run", plain)
    given = tf.nn.softmax(plain[1](X)).numpy()
    assert on_gpus("evaluate")["confusion"] == tf.math.confusion_matrix(Y[EVAL], given[EVAL].argmax(1)).numpy().tolist()
    on_gpus("predict", tmp_path / "x.npy", "--output", tmp_path / "out.csv")
    columns = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1, unpack=True)
    assert_close(list(columns), [np.arange(49), given.argmax(1), given.max(1)])


@pytest.mark.slow
def test_evaluate_and_export_take_the_best(run, tmp_path, capsys):
    best = summary_of(run)["best"]
    for name in ("evaluate", "export"):
        assert command(name, settings(run), tmp_path, "--json") == 0
        printed = json.loads(capsys.readouterr().out)
        assert {"step": printed["step"], **printed["eval"]} == pytest.approx(best, rel=1e-6)
    assert command("evaluate", settings(run, {"monitor": "auc"}), tmp_path) == 2
    assert "best is that with the lowest loss, but the config monitors auc" in capsys.readouterr().err
    assert command("evaluate", settings(run, {"monitor": None, "patience": None}), tmp_path, "--json") == 0
    assert json.loads(capsys.readouterr().out)["eval"] == pytest.approx(summary_of(run)["eval"], rel=1e-6)


@pytest.mark.slow
def test_a_run_that_has_stopped_stays_so_until_its_patience_is_raised(run, tmp_path, capsys):
    before = summary_of(run)
    assert command("train", settings(run, step={"variable_mode": "replicated"}), tmp_path) == 0
    out, err = capsys.readouterr()
    assert f"Already stopped early, at step {before['step']}. Raise train.patience" in err
    assert f"stopped early.\nThe best, which is exported, is step {before['best']['step']}: loss 0." in out
    assert summary_of(run) == before

    after = towers.run(settings(run, {"patience": 6}))
    assert (after["step"], after["best"]) == (before["step"] + 3, before["best"])


@pytest.mark.slow
def test_a_lost_best_is_found_missing_before_the_training(run):
    (run / f"checkpoints/ckpt-{summary_of(run)['best']['step']}.index").unlink()
    with pytest.raises(towers.TowersError, match="holds this run's best weights, but is damaged or gone"):
        towers.run(settings(run, {"patience": 9}))


@pytest.mark.slow
@pytest.mark.parametrize("which", ["best", "last"])
def test_an_evaluation_that_a_signal_cuts_short_is_made_up_for(finished, tmp_path, monkeypatch, which):
    """Its checkpoint is then saved twice, and a kill falls between the moves of the two files."""
    job, uninterrupted = settings(tmp_path / "run", step={"variable_mode": "replicated"}), summary_of(finished)
    step = uninterrupted["best"]["step"] if which == "best" else uninterrupted["step"]
    evaluate, calls, folder = Evaluator.__call__, [], tmp_path / "run/checkpoints"

    def signalled(*arguments):
        calls.append(None)
        if len(calls) == step // 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return evaluate(*arguments)

    monkeypatch.setattr(Evaluator, "__call__", signalled)
    assert command("train", job, tmp_path) == 75
    assert logged(tmp_path / "run")[-1]["step"] == step and "eval" not in logged(tmp_path / "run")[-1]
    (folder / ".partial").mkdir()
    (folder / f"ckpt-{step}.index").replace(folder / f".partial/ckpt-{step}.index")
    shutil.copy(finished / f"checkpoints/ckpt-{step}.index", folder)

    assert towers.run(job) == uninterrupted
    assert [entry["eval"] for entry in logged(tmp_path / "run")] == [entry["eval"] for entry in logged(finished)]
    np.testing.assert_equal(tensors(tmp_path / "run"), tensors(finished))
