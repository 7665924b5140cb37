"""Compares two steps on the towers with two in plain TensorFlow."""

import contextlib
import dataclasses
import functools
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
"""A value is measured against at least this part of all values of its kind. Some gradients are 0 but for rounding."""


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
    """Every variable is left as it was."""

    def verification(*tensors: tf.Tensor) -> Verification:
        errors = _Comparison(plain, on_towers, tensors, host).errors()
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


class _Comparison:
    def __init__(
        self, plain: Reference, on_towers: Callable[..., Named], tensors: Sequence[tf.Tensor], host: str
    ) -> None:
        self._plain, self._on_towers, self._tensors, self._host = plain, on_towers, tensors, host
        self._variables = {
            f"{name_of(item)}\0state/{at}": backend_variable(item) for at, item in enumerate(plain.variables)
        }
        self._start = self._read()

    def errors(self) -> dict[str, tf.Tensor]:
        """Rounding is allowed for by what it does to one device: there, the weights are moved in their last bits."""
        rounding = _HALF_ROUNDING if self._plain.is_half else _ROUNDING
        expected = self._run(lambda: self._plain.run(self._tensors, 0))
        found = self._distances(expected, self._run(lambda: self._on_towers(*self._tensors)))
        noises = [
            self._distances(
                expected,
                self._run(functools.partial(self._plain.run, self._tensors, sign * rounding / 4), sign * rounding),
            )
            for sign in (1, -1)
        ]
        with tf.device(self._host):
            sizes = {name: _distance(value, self._start.get(name)) for name, value in expected.items()}
            weights = [name for name, variable in self._variables.items() if variable.trainable]
            for kind in (weights, [name for name in sizes if name not in self._variables]):
                floor = _FLOOR * tf.norm(tf.stack([tf.constant(0, tf.float64), *(sizes[name] for name in kind)]))
                sizes |= {name: tf.maximum(sizes[name], floor) for name in kind}
            return {
                name: tf.maximum(
                    distance
                    - _MARGIN * tf.maximum(noises[0][name], noises[1][name])
                    - self._resolution(expected[name]),
                    0,
                )
                / tf.maximum(sizes[name], 1e-30)
                for name, distance in found.items()
            }

    def _run(self, step: Callable[[], Named], shift: float = 0) -> Named:
        """What the steps return, and the variables after them."""
        try:
            for number, (name, variable) in enumerate(self._variables.items()):
                if shift and variable.trainable and variable.dtype.is_floating:
                    start = self._start[name]
                    turns = tf.random.stateless_uniform(
                        tf.shape(start), [number, int(shift > 0)], -shift, shift, tf.float64
                    )
                    variable.assign(start + start * tf.cast(turns, start.dtype))
            refresh(self._variables.values())
            returned = {f"{name}\0{number}": value for number in range(_STEPS) for name, value in step().items()}
            with tf.device(self._host):
                return {name: tf.identity(value) for name, value in returned.items()} | self._read()
        finally:
            for name, variable in self._variables.items():
                variable.assign(self._start[name])
            refresh(self._variables.values())

    def _read(self) -> Named:
        values = {name: variable.read_value() for name, variable in self._variables.items()}
        with tf.device(self._host):
            return {name: tf.identity(value) for name, value in values.items()}

    def _distances(self, expected: Named, actual: Named) -> dict[str, tf.Tensor]:
        with tf.device(self._host):
            return {name: _distance(value, actual[name], counts_nan=True) for name, value in expected.items()}

    def _resolution(self, value: tf.Tensor) -> Any:
        return _ROUNDING * _distance(value, None) if value.dtype.is_floating else 0


def _distance(one: tf.Tensor, other: tf.Tensor | None, counts_nan: bool = False) -> tf.Tensor:
    """In the L2 norm, or from 0. It is infinite between two shapes."""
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
