"""A score of the trainer's is what the same Keras metric gives when it sees the whole evaluation set at once."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import metrics

from tests.support.runs import config
from towers import TowersError
from towers.training.config.reading import load_config
from towers.training.opening import open_job
from towers.training.scoring.evaluation import Evaluator

RANDOM = np.random.default_rng(0)
X, IDS = RANDOM.normal(size=(25, 3)).astype("f") * 2, RANDOM.integers(0, 4, 25)
TAGS, VALUES = RANDOM.integers(0, 2, (25, 3)).astype("f"), RANDOM.normal(size=25).astype("f")
WEIGHTS = RANDOM.random(25).astype("f") * (np.arange(25) % 5 > 0)
YES, HOT = IDS % 2, np.eye(4, dtype="f")[IDS]
TOKENS = RANDOM.integers(0, 4, (25, 3))
IS_REAL = np.arange(3) <= np.arange(25)[:, None] % 3
LABELS = {"ids": IDS, "hot": HOT, "yes": YES, "tags": TAGS, "values": VALUES, "tokens": np.where(IS_REAL, TOKENS, -1)}


def data(split, labels, weighted):
    weights = IS_REAL.astype("f") if labels == "tokens" else WEIGHTS.astype("f")
    return tf.data.Dataset.from_tensor_slices((X, LABELS[labels], *[weights] * weighted))


def model(outputs, activation=None, per_token=False):
    layers = [keras.layers.Reshape((3, 1))] * per_token + [keras.layers.Dense(outputs, activation)]
    return keras.Sequential([keras.Input((3,)), *layers])


def own_loss():
    return keras.losses.sparse_categorical_crossentropy


def precision_of_class_2():
    return metrics.Precision(class_id=2)


class Margin(metrics.Mean):
    """Written for `fit`, which gives it class numbers and logits."""

    def update_state(self, labels, outputs, sample_weight=None):
        super().update_state(tf.gather(outputs, labels, batch_dims=1) - outputs[:, 0], sample_weight)


def on_logits():
    return metrics.AUC(from_logits=True)


def above_zero():
    return metrics.Precision(thresholds=0)


def of_each_class():
    return metrics.F1Score()


def no_metric():
    return 3


def evaluator(folder, names, labels, weighted=False, loss="cross_entropy", step=None, **args):
    """On three towers, in batches of 8, 8, 8 and 1."""
    settings = config(
        folder,
        model={"factory": f"{__file__}:model", "args": args},
        data={"factory": f"{__file__}:data", "args": {"labels": labels, "weighted": weighted}},
        loss={"factory": loss} if ":" in loss else {"name": loss},
        metrics=[f"{__file__}:{name}" if name in globals() else name for name in names],
        devices={"count": 3},
        step=step or {},
    )
    return Evaluator(open_job(load_config(settings)))


def of_four_classes(outputs):
    given = tf.nn.softmax(outputs)
    return {
        "auc": (metrics.AUC(multi_label=True), HOT, given),
        "f1_score": (metrics.F1Score("macro"), HOT, given),
        "recall": (metrics.Recall(), HOT, given),
        "mean_iou": (metrics.MeanIoU(4, dtype="float32"), IDS, np.argmax(given, 1)),
        "sparse_categorical_crossentropy": (metrics.SparseCategoricalCrossentropy(from_logits=True), IDS, outputs),
        "categorical_accuracy": (metrics.CategoricalAccuracy(), HOT, outputs),
        "precision_of_class_2": (precision_of_class_2(), HOT, given),
    }


def of_yes(given):
    kinds = {"auc": metrics.AUC, "precision": metrics.Precision, "false_negatives": metrics.FalseNegatives}
    return {name: (kind(), YES[:, None], given) for name, kind in kinds.items()}


def of_one_output(given):
    return of_yes(given) | {"f1_score": (metrics.F1Score("macro", 0.5), YES[:, None], given)}


def of_tags(outputs):
    kinds = {"auc": metrics.AUC(), "f1_score": metrics.F1Score("macro", 0.5), "recall": metrics.Recall()}
    return {name: (metric, TAGS, tf.sigmoid(outputs)) for name, metric in kinds.items()}


def of_values(outputs):
    kinds = {"r2_score": metrics.R2Score, "rmse": metrics.RootMeanSquaredError, "mse": metrics.MeanSquaredError}
    return {name: (kind(), VALUES[:, None], outputs) for name, kind in kinds.items()}


def of_tokens(outputs):
    given, ids = tf.nn.softmax(outputs)[IS_REAL], TOKENS[IS_REAL]
    return {
        "f1_score": (metrics.F1Score("macro"), np.eye(4)[ids], given),
        "mean_iou": (metrics.MeanIoU(4, dtype="float32"), ids, np.argmax(given, 1)),
        "sparse_categorical_crossentropy": (metrics.SparseCategoricalCrossentropy(), ids, given),
    }


def of_raw_outputs(outputs):
    return {"sparse_categorical_accuracy": (metrics.SparseCategoricalAccuracy(), IDS, outputs)}


def of_ones_own(outputs):
    return {"Margin": (Margin(), IDS, outputs)}


BINARY = {"loss": "binary_cross_entropy", "outputs": 1, "labels": "yes"}
CASES = {
    "classes, weighted": (of_four_classes, {"labels": "ids", "outputs": 4, "weighted": True}),
    "two logits": (lambda outputs: of_yes(tf.nn.softmax(outputs)[:, 1:]), {"labels": "yes", "outputs": 2}),
    "one-hot rows": (of_four_classes, {"labels": "hot", "outputs": 4, "step": {"variable_mode": "replicated"}}),
    "one logit": (lambda outputs: of_one_output(tf.sigmoid(outputs)), BINARY | {"weighted": True}),
    "a sigmoid": (of_one_output, BINARY | {"activation": "sigmoid", "step": {"micro_batches": 2}}),
    "tags": (of_tags, BINARY | {"labels": "tags", "outputs": 3}),
    "regression": (of_values, {"labels": "values", "outputs": 1, "loss": "mse", "weighted": True}),
    "padded tokens": (of_tokens, {"labels": "tokens", "outputs": 4, "per_token": True, "weighted": True}),
    "own metric": (of_ones_own, {"labels": "ids", "outputs": 4, "weighted": True}),
    "own loss": (of_raw_outputs, {"labels": "ids", "outputs": 4, "loss": f"{__file__}:own_loss"}),
}


@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.slow] * (n > 0)) for n, c in enumerate(CASES)])
def test_a_metric_equals_plain_keras(tmp_path, case):
    references, settings = CASES[case]
    shape = (25, *[3] * settings.get("per_token", 0), settings["outputs"])
    scoring = evaluator(tmp_path, references(tf.zeros(shape)), **settings)
    weights = WEIGHTS if settings.get("weighted") and "per_token" not in settings else None

    scores = scoring()

    for name, (metric, labels, outputs) in references(scoring.job.model.source(X)).items():
        assert scores[name] == pytest.approx(float(metric(labels, outputs, sample_weight=weights)), rel=1e-5), name
    assert scoring() == scores, "An evaluation must forget the one before."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("f1_scor", "there is no 'f1_scor'. Did you mean 'f1score'"),
        ("precision_at_recall", "cannot score these outputs.*'recall'.*file.py:function"),
        ("of_each_class", r"a result of shape \(4,\)"),
        ("no_metric", "must return a Keras metric, not 3"),
        ("on_logits", "from_logits=True, which is for logits"),
        ("above_zero", "thresholds=0, which is for logits"),
    ],
)
def test_a_mistake_is_named(tmp_path, name, message):
    with pytest.raises(TowersError, match=message):
        evaluator(tmp_path, [name], "ids", outputs=4)


def test_keras_says_which_values_are_better(tmp_path):
    directions = evaluator(tmp_path, ["auc", "mse", "false_positives"], "yes", outputs=2).directions
    assert directions == {"loss": False, "auc": True, "mse": False, "false_positives": None}
