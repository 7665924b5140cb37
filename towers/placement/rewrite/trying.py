"""Tries a model's signatures on made-up rows, to catch one whose answer for a row depends on the other rows."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from towers.compat.tensorflow.registry import MetaGraphDef
from towers.compat.tensorflow.saved_model_files import SavedModelLoader
from towers.placement.read.serving import is_batched

_ROWS = 3
_OPEN_AXIS = 32
_MAX_VALUES = 100_000_000
_TOLERANCE = 1e-3


@dataclasses.dataclass(frozen=True)
class Findings:
    """`mixing` says how each faulty signature failed, and `untried` why others could not be judged."""

    mixing: dict[str, str]
    untried: dict[str, str]


class _NoVerdictError(Exception):
    pass


def try_rows(folder: Path, meta: MetaGraphDef, keys: Sequence[str]) -> Findings:
    """Loads the model on the CPU, and runs each signature three times."""
    findings = Findings({}, {})
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        try:
            SavedModelLoader(str(folder)).load(session, meta.meta_info_def.tags, clear_devices=True)
        except (tf.errors.OpError, ValueError, KeyError) as error:
            return Findings({}, dict.fromkeys(keys, f"the model does not load here ({_first_line(error)})"))
        for key in keys:
            try:
                if fault := _fault(session, meta.signature_def[key]):
                    findings.mixing[key] = fault
            except _NoVerdictError as error:
                findings.untried[key] = str(error)
            except (tf.errors.OpError, ValueError) as error:
                findings.untried[key] = f"it fails on made-up input ({type(error).__name__})"
    return findings


def _fault(session: tf.compat.v1.Session, signature: Any) -> str | None:
    """Only the middle row's neighbours change, so the same kernels run, and rounding cannot pass for a fault."""
    rng = np.random.default_rng(0)
    first = {info.name: _made_up(info, rng) for _, info in sorted(signature.inputs.items())}
    second = dict(first)
    for _, info in sorted(signature.inputs.items()):
        if is_batched(info):
            second[info.name] = _made_up(info, rng)
            second[info.name][1] = first[info.name][1]
    fetches = {key: info.name for key, info in signature.outputs.items()}
    before, again, after = (session.run(fetches, feeds) for feeds in (first, first, second))
    for key in sorted(fetches):
        if np.shape(before[key])[:1] != (_ROWS,):
            return f"has no batch axis in its output '{key}': {_ROWS} rows gave the shape {np.shape(before[key])}"
        if _differ(before[key], again[key]):
            raise _NoVerdictError(f"its output '{key}' is random")
        if _differ(before[key][1:2], after[key][1:2]):
            return f"mixes rows: its output '{key}' for one row changes with the others, as in training-mode batch norm"
    return None


def _made_up(info: Any, rng: np.random.Generator) -> np.ndarray:
    dtype, known = tf.as_dtype(info.dtype).base_dtype, tf.TensorShape(info.tensor_shape)
    if known.rank is None or not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise _NoVerdictError(f"rows cannot be made up for a {dtype.name} input of shape {known}")
    shape = [size if size is not None else _OPEN_AXIS if axis else _ROWS for axis, size in enumerate(known.as_list())]
    if math.prod(shape) > _MAX_VALUES:
        raise _NoVerdictError("its input is too large")
    if not is_batched(info):  # Most often a keep probability or a training flag.
        return np.full(shape, dtype.is_floating, dtype.as_numpy_dtype)
    return (rng.random(shape) if dtype.is_floating else rng.integers(0, 2, shape)).astype(dtype.as_numpy_dtype)


def _differ(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape or one.dtype == object:
        return not np.array_equal(one, other)
    one, other = (np.nan_to_num(values.astype(complex), posinf=0, neginf=0) for values in (one, other))
    return bool(np.abs(one - other).max(initial=0) > _TOLERANCE * np.abs(one).max(initial=0))


def _first_line(error: Exception) -> str:
    return getattr(error, "message", str(error)).strip().partition("\n")[0][:200]
