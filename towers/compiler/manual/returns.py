"""Reads what a function under `tower_fn` returns, as sums that towers can add up."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf
from absl import logging

from towers.compiler.manual.composites import Composite, CompositeSpec, spec_of
from towers.core.averaging import widened, zero_unless
from towers.errors import TowersError

MEAN, SUM, GATHER = "mean", "sum", "gather"


class Kind(enum.IntEnum):
    """What a region gives for a variable. A gradient of a float8 range is the range's new value."""

    GRADIENT = enum.auto()
    SPARSE_VALUES = enum.auto()
    SPARSE_INDICES = enum.auto()
    FLOAT8_RANGE = enum.auto()
    AVERAGED_VALUE = enum.auto()
    AVERAGED_CHANGE = enum.auto()
    SUMMED_CHANGE = enum.auto()


class Key(NamedTuple):
    """Variables are numbered in the order of their first use."""

    kind: Kind
    number: int


ResultKey: TypeAlias = str | Key
"""Tells a region's results apart. What the function itself returns has a string, such as "loss"."""


@dataclasses.dataclass(frozen=True)
class Output:
    """One leaf of a function's other outputs, and how the towers' values are merged."""

    name: str
    merge: str
    dtype: tf.DType


@dataclasses.dataclass(frozen=True)
class CompositeOutput:
    """A ragged or sparse output of this static shape in a tower, and the names of its parts among the rows."""

    names: tuple[str, ...]
    spec: CompositeSpec
    shape: tf.TensorShape


@dataclasses.dataclass(frozen=True, eq=False)
class Returned:
    """One tower's share.

    `sums` has `loss` (weighted), `weight` and `regularization` (times the shard's size) where there are any.
    `weight_per_example` is set where the shapes alone say what a row weighs. `is_shards_mean` says that the loss is a
    scalar without a weight. `may_be_a_mean_of_nothing` says that a shard of weight 0 may have a gradient of NaN.
    """

    sums: dict[str, tf.Tensor]
    gathers: dict[str, tf.Tensor]
    outputs: dict[str, Any]
    weight_per_example: int | None = None
    is_shards_mean: bool = False
    may_be_a_mean_of_nothing: bool = False


_LIKE_WEIGHT = ("weights", "sample_weight", "sample_weights")


def read_returned(returned: Any, size: tf.Tensor) -> Returned:
    entries = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    loss, weight, regularization = (entries.pop(key, None) for key in ("loss", "weight", "regularization"))
    share = _read_outputs(entries, size)
    if loss is None:
        if not entries or weight is not None or regularization is not None:
            raise TowersError("The function returned no loss. Return it, or a dict that has it under 'loss'.")
        return share
    loss = widened(_tensor(loss, "loss"))
    if weight is None and (key := next((key for key in _LIKE_WEIGHT if key in entries), None)):
        logging.warning("'%s' is only returned as an output. To weight the loss, return it as 'weight'.", key)
    if not loss.dtype.is_floating:
        raise TowersError(f"The loss is {loss.dtype.name}, which has no gradient. Return floats.")
    rows = tf.cast(size, loss.dtype)
    if weight is not None:
        weight = _weight_like(loss, weight)
        share.sums.update(
            loss=tf.reduce_sum(zero_unless(tf.not_equal(weight, 0), loss) * weight), weight=tf.reduce_sum(weight)
        )
    elif loss.shape.rank == 0:
        share.sums.update(loss=loss * rows, weight=rows)
    else:
        share.sums.update(loss=tf.reduce_sum(loss), weight=tf.cast(tf.size(loss), loss.dtype))
    if regularization is not None:
        regularization = tf.cast(_tensor(regularization, "regularization"), loss.dtype)
        if regularization.shape.rank != 0:
            raise TowersError(
                f"'regularization' must be a scalar, but has shape {regularization.shape}. Add up its terms: "
                "sum(model.losses)."
            )
        share.sums["regularization"] = regularization * rows
    if weight is not None:
        # To drop the NaN, the regularization needs a backward pass of its own, which only a scalar loss is worth.
        return dataclasses.replace(share, may_be_a_mean_of_nothing=loss.shape.rank == 0 or regularization is None)
    if loss.shape.rank == 0:
        return dataclasses.replace(share, weight_per_example=1, is_shards_mean=True)
    elements, static_rows = loss.shape.num_elements(), tf.get_static_value(size)
    is_even = elements is not None and static_rows and elements % static_rows == 0
    return dataclasses.replace(share, weight_per_example=int(elements // static_rows) if is_even else None)


def _read_outputs(entries: dict[str, Any], size: tf.Tensor) -> Returned:
    sums: dict[str, tf.Tensor] = {}
    gathers: dict[str, tf.Tensor] = {}

    def read(key: str, leaf: Any) -> Output | CompositeOutput | None:
        if leaf is None:
            return None
        if isinstance(leaf, Composite):
            spec = spec_of(leaf, f"'{key}'")
            parts = {f"output/{n}": part for n, part in enumerate(spec.output_parts(leaf), len(sums) + len(gathers))}
            gathers.update(parts)
            return CompositeOutput(tuple(parts), spec, leaf.shape)
        name, value = f"output/{len(sums) + len(gathers)}", _tensor(leaf, key)
        if value.shape.rank == 0 and value.dtype.is_floating:
            sums[name] = widened(value) * tf.cast(size, widened(value).dtype)
            return Output(name, MEAN, value.dtype)
        if value.shape.rank == 0 and value.dtype.is_integer:
            sums[name] = tf.cast(value, tf.int64)
            return Output(name, SUM, value.dtype)
        gathers[name] = value if value.shape.rank else tf.expand_dims(value, 0)
        return Output(name, GATHER, value.dtype)

    outputs = {
        key: tf.nest.map_structure(lambda leaf, key=key: read(key, leaf), value) for key, value in entries.items()
    }
    return Returned(sums, gathers, outputs)


def merge_outputs(
    outputs: dict[str, Any], totals: Mapping[ResultKey, tf.Tensor], batch_size: Any, host: str
) -> dict[str, Any]:
    """The outputs of the whole batch, from the towers' sums and joined rows."""

    def merge(output: Output | CompositeOutput | None) -> Any:
        if output is None:
            return None
        if isinstance(output, CompositeOutput):
            with tf.device(host):
                return output.spec.joined([totals[name] for name in output.names], output.shape)
        total = totals[output.name]
        if output.merge == MEAN:
            total = tf.math.divide_no_nan(total, tf.cast(batch_size, total.dtype))
        return total if total.dtype == output.dtype else tf.cast(total, output.dtype)

    return tf.nest.map_structure(merge, outputs)


def _tensor(value: Any, key: str) -> tf.Tensor:
    if key == "loss" and isinstance(value, tuple | list):
        raise TowersError(f"The loss is a {type(value).__name__}. Return one tensor, or a dict with 'loss' and others.")
    if isinstance(value, Composite):
        values = "flat_values" if isinstance(value, tf.RaggedTensor) else "values"
        raise TowersError(f"'{key}' must be a dense tensor, but is a {type(value).__name__}. Return its {values}.")
    try:
        tensor = tf.convert_to_tensor(value)
    except (TypeError, ValueError):
        raise TowersError(f"'{key}' must be a dense tensor, but the function returned {value!r}.") from None
    if tensor.shape.rank is None:
        raise TowersError(f"The rank of '{key}' is unknown, so it cannot be merged. Set it with tf.ensure_shape.")
    return tensor


def _weight_like(loss: tf.Tensor, weight: Any) -> tf.Tensor:
    weight = tf.stop_gradient(tf.cast(_tensor(weight, "weight"), loss.dtype))
    if not weight.shape.is_compatible_with(loss.shape):
        raise TowersError(
            f"'weight' has shape {weight.shape}, but the loss has {loss.shape}, for one tower's shard. "
            "Give each loss its own weight."
        )
    return weight
