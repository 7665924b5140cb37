"""Keras's metrics, which add up their own state over the whole evaluation set."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from towers.errors import TowersError
from towers.settings import describe
from towers.training.recipe.measures import shaped_like, weights_for
from towers.training.recipe.readings import Reading

MakeMetric = Callable[[Reading | None], Any]
_BASES = ("Metric", "Mean", "MeanMetricWrapper", "Sum")
_SHORT = {
    "mse": "meansquarederror",
    "rmse": "rootmeansquarederror",
    "mape": "meanabsolutepercentageerror",
    "msle": "meansquaredlogarithmicerror",
}
_OF_ONE_CLASS = ("AUC", "Binary", "False", "Precision", "Recall", "Sensitivity", "Specificity", "True")
"""A metric whose name starts with one of these is for binary classification."""


_KINDS = {
    name.lower(): kind
    for name, kind in vars(keras.metrics).items()
    if inspect.isclass(kind) and issubclass(kind, keras.Metric) and name not in _BASES
}


def by_name() -> dict[str, MakeMetric]:
    """By their names in lower case, without underscores."""
    makers: dict[str, MakeMetric] = {name: functools.partial(_with_defaults, kind) for name, kind in _KINDS.items()}
    return makers | {short: makers[name] for short, name in _SHORT.items()}


def from_factory(factory: Callable[[], Any]) -> MakeMetric:
    def make(reading: Reading | None) -> Any:
        if not isinstance(metric := factory(), keras.Metric):
            raise TypeError(f"it takes no arguments, and so must return a Keras metric, not {metric!r}")
        return metric

    return make


def _with_defaults(kind: type, reading: Reading | None) -> Any:
    """The metric, with the arguments that make it reduce a classifier's probabilities to one number."""
    wanted: dict[str, Any] = {}
    if reading:
        wanted = {"average": "macro", "num_classes": reading.classes, "sparse_y_pred": False}
        wanted |= {"threshold": 0.5} if not reading.exclusive else {"multi_label": reading.outputs > 2}
    if "IoU" in kind.__name__:  # By default it counts in integers, and rounds the examples' weights down.
        wanted["dtype"] = "float64"
    return kind(**{key: wanted[key] for key in inspect.signature(kind).parameters if key in wanted})


def _for_logits(metric: Any) -> str | None:
    settings = metric.get_config()
    idioms = {"from_logits": True, "threshold": 0, "thresholds": 0}
    return next((f"{key}={value}" for key, value in idioms.items() if settings.get(key) in (value, [value])), None)


@dataclasses.dataclass(frozen=True)
class KerasMetric:
    """A stateful Keras metric. It lives on the host, and gets each batch's gathered outputs."""

    metric: Any
    reading: Reading | None

    @classmethod
    def of(cls, name: str, make: MakeMetric, reading: Reading | None, outputs: Any, batch: Any) -> "KerasMetric":
        """`outputs` and `batch` are specs."""
        try:
            with tf.device("/cpu:0"):
                made = cls(make(reading), reading)
                tf.function(made.update, autograph=False).get_concrete_function(outputs, *batch[1:])
                result = tf.convert_to_tensor(made.metric.result())
        except Exception as error:
            raise TowersError(
                f"metrics: {name} cannot score these outputs. {describe(error)} To give a Keras metric its arguments, "
                "name a function that makes it, as file.py:function."
            ) from error
        if reading and made._is_known and (setting := _for_logits(made.metric)):
            raise TowersError(
                f"metrics: {name} has {setting}, which is for logits, but a classifier's metrics are given "
                "probabilities. Remove it."
            )
        if result.shape.num_elements() != 1:
            raise TowersError(f"metrics: {name} gives a result of shape {result.shape}. Have it give one number.")
        return made

    @property
    def _is_known(self) -> bool:
        """Whether it is one of Keras's. Any other is given the labels and the outputs as they are, as in `fit`."""
        return type(self.metric) in _KINDS.values()

    def reset(self) -> None:
        self.metric.reset_state()

    def update(self, outputs: Any, labels: Any, weights: tf.Tensor | None = None) -> None:
        if self._is_known and not tf.nest.is_nested(outputs) and not tf.nest.is_nested(labels):
            labels, outputs = self._as_it_expects(labels, outputs if outputs.shape.rank > 1 else outputs[:, None])
            if weights is not None:
                weights = tf.reshape(weights_for(outputs[..., 0], weights), [-1])
            labels = tf.reshape(labels, [-1] if labels.shape.rank < outputs.shape.rank else [-1, labels.shape[-1]])
            outputs = tf.reshape(outputs, [-1, outputs.shape[-1]])
        self.metric.update_state(labels, outputs, sample_weight=weights)

    def result(self) -> float:
        return float(tf.reshape(self.metric.result(), []))

    def _as_it_expects(self, labels: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        reading, kind = self.reading, type(self.metric).__name__
        if reading is None:
            are_ids = labels.shape.rank < outputs.shape.rank and outputs.shape[-1] != 1
            return labels if are_ids else shaped_like(labels, outputs), outputs
        if kind.startswith("Sparse") or getattr(self.metric, "sparse_y_pred", None) is False:
            scores = reading.of_each_class(outputs)
            ids = tf.clip_by_value(reading.true(labels, outputs), 0, scores.shape[-1] - 1)  # Padding has any label.
            return ids if getattr(self.metric, "sparse_y_true", True) else tf.one_hot(ids, scores.shape[-1]), scores
        scores = reading.probabilities(outputs)
        if not reading.exclusive or (labels.shape.rank == outputs.shape.rank and labels.shape[-1] != 1):
            targets = shaped_like(labels, scores)
        else:
            targets = tf.one_hot(reading.true(labels, outputs), reading.outputs, dtype=scores.dtype)
        is_yes_or_no = reading.exclusive and reading.outputs == 2 and kind.startswith(_OF_ONE_CLASS)
        if is_yes_or_no and getattr(self.metric, "class_id", None) is None:
            return targets[..., 1:], scores[..., 1:]
        return targets, scores
