"""Compares two steps on the towers with two in plain TensorFlow."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from towers.api.reference import Named, Reference
from towers.compat.keras.variables import backend_variable, name_of
from towers.compat.tensorflow.graphs import call
from towers.runtime.modes.copies import refresh

TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-3, 5e-2
_STEPS = 2
_ROUNDING, _HALF_ROUNDING = 4e-7, 1e-3
"""How far the weights are moved to learn what rounding costs: a few units in the last place."""
_MARGIN = 10
"""The towers may differ from plain TensorFlow by this many times what that costs."""
_FLOOR = 1e-4
"""A value is measured against at least this fraction of all values of its kind. Some gradients are only rounding."""


@dataclasses.dataclass(frozen=True)
class Verification:
    """`max_error` is the largest relative error that rounding does not explain, and `worst` names what has it.

    Inside a graph they are tensors.
    """

    ok: Any
    max_error: Any
    worst: Any = None

    def __tf_flatten__(self) -> tuple[None, tuple[Any, ...]]:
        return None, (self.ok, self.max_error, self.worst)

    @classmethod
    def __tf_unflatten__(cls, metadata: None, components: tuple[Any, ...]) -> "Verification":
        return cls(*components)


def compare(plain: Reference, on_towers: Callable[..., Named], tensors: Sequence[tf.Tensor], host: str) -> Verification:
    """Runs both on these tensors, and leaves every variable as it was."""

    def verification(*tensors: tf.Tensor) -> Verification:
        errors = _errors(plain, on_towers, tensors, host)
        with tf.device(host):
            values = tf.stack([tf.constant(0, tf.float64), *errors.values()])
            values = tf.where(tf.math.is_nan(values), tf.constant(float("inf"), tf.float64), values)
            names = ["", *(name.partition("\0")[0] for name in errors)]
            largest, worst = tf.reduce_max(values), tf.gather(names, tf.argmax(values[1:]) + 1 if errors else 0)
            return Verification(largest <= (HALF_PRECISION_TOLERANCE if plain.is_half else TOLERANCE), largest, worst)

    with tf.device(None), _without_tensor_float_32():
        if not tf.executing_eagerly():
            return call(tf.function(verification, autograph=False).get_concrete_function(*tensors), tensors)
        found = verification(*tensors)
    return Verification(bool(found.ok), float(found.max_error), found.worst.numpy().decode())


def _errors(plain: Reference, on_towers: Callable[..., Named], tensors: Sequence[tf.Tensor], host: str) -> Named:
    """The relative error of each result and variable, beyond what rounding explains.

    The cost of rounding is measured on one device, by runs in which the weights are moved in their last bits.
    """
    variables = {f"{name_of(item)}\0state/{at}": backend_variable(item) for at, item in enumerate(plain.variables)}

    def on_host(values: Named) -> Named:
        with tf.device(host):
            return {name: tf.identity(value) for name, value in values.items()}

    def state() -> Named:
        return on_host({name: variable.read_value() for name, variable in variables.items()})

    def run(step: Callable[[], Named], shift: float = 0) -> Named:
        """What the steps return, and the variables after them."""
        try:
            for number, (name, variable) in enumerate(variables.items()):
                if shift and variable.trainable and variable.dtype.is_floating:
                    seed, value = [number, int(shift > 0)], start[name]
                    nudge = tf.random.stateless_uniform(tf.shape(value), seed, -shift, shift, tf.float64)
                    variable.assign(value + value * tf.cast(nudge, value.dtype))
            refresh(variables.values())
            returned = {f"{name}\0{number}": value for number in range(_STEPS) for name, value in step().items()}
            return on_host(returned) | state()
        finally:
            for name, variable in variables.items():
                variable.assign(start[name])
            refresh(variables.values())

    def distances(step: Callable[[], Named], shift: float = 0) -> Named:
        actual = run(step, shift)
        with tf.device(host):
            return {name: _distance(value, actual[name], counts_nan=True) for name, value in expected.items()}

    start, rounding = state(), _HALF_ROUNDING if plain.is_half else _ROUNDING
    expected = run(lambda: plain.run(tensors, 0))
    found = distances(lambda: on_towers(*tensors))
    up = distances(lambda: plain.run(tensors, rounding / 4), rounding)
    down = distances(lambda: plain.run(tensors, -rounding / 4), -rounding)
    with tf.device(host):
        sizes, errors = {name: _distance(value, start.get(name)) for name, value in expected.items()}, {}
        weights = [name for name, variable in variables.items() if variable.trainable]
        for kind in (weights, [name for name in sizes if name not in variables]):
            floor = _FLOOR * tf.norm(tf.stack([tf.constant(0, tf.float64), *(sizes[name] for name in kind)]))
            sizes |= {name: tf.maximum(sizes[name], floor) for name in kind}
        for name, value in expected.items():
            excess = found[name] - _MARGIN * tf.maximum(up[name], down[name])
            resolution = _ROUNDING * _distance(value, None) if value.dtype.is_floating else 0
            errors[name] = tf.maximum(excess - resolution, 0) / tf.maximum(sizes[name], 1e-30)
        return errors


def _distance(one: tf.Tensor, other: tf.Tensor | None, counts_nan: bool = False) -> tf.Tensor:
    """The L2 distance to `other`, or to 0 without one. It is infinite if their shapes differ."""
    other = tf.zeros_like(one) if other is None else other

    def measured() -> tf.Tensor:
        if one.dtype.is_floating or one.dtype.is_integer:
            gaps = tf.cast(one, tf.float64) - tf.cast(other, tf.float64)
        else:
            gaps = tf.cast(tf.abs(one - other) if one.dtype.is_complex else tf.not_equal(one, other), tf.float64)
        counts = tf.not_equal(one, tf.cast(other, one.dtype)) if counts_nan else tf.math.is_finite(gaps)
        return tf.sqrt(2 * tf.nn.l2_loss(tf.where(counts, gaps, tf.zeros_like(gaps))))

    if one.shape.is_fully_defined() and one.shape == other.shape:
        return measured()
    are_alike = tf.equal(tf.size(one), tf.size(other)) & tf.reduce_all(tf.equal(tf.shape(one), tf.shape(other)))
    return tf.cond(are_alike, measured, lambda: tf.constant(float("inf"), tf.float64))


@contextlib.contextmanager
def _without_tensor_float_32() -> Iterator[None]:
    """It rounds products to 10 bits, and differently for each size of batch."""
    was_on = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_on)
