"""Repairs tf-slim, which was last released for TensorFlow 2.2."""

import contextlib
import functools
import importlib
import sys
import types
import warnings
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.layers import normalization
from tensorflow.python.ops import array_ops, control_flow_ops, variable_scope

from towers.compat.hooks import Probe
from towers.compat.tensorflow.variables import keeping_device
from towers.compat.versions import TENSORFLOW, TF_KERAS

# Names that slim still takes from TensorFlow's private modules, with what they have become.
MOVED_NAMES = (
    (ops, "Tensor", tf.Tensor),
    (ops, "IndexedSlices", tf.IndexedSlices),
    (array_ops, "stack", tf.stack),
    (array_ops, "unstack", tf.unstack),
    (control_flow_ops, "Assert", tf.Assert),
    (control_flow_ops, "case", tf.compat.v1.case),
    (control_flow_ops, "cond", tf.compat.v1.cond),
    (control_flow_ops, "while_loop", tf.compat.v1.while_loop),
    (variable_scope, "variable", tf.compat.v1.Variable),
)


@functools.cache
def load_slim() -> types.ModuleType:
    """Returns `tf_slim`, repaired for the installed TensorFlow."""
    TENSORFLOW.require()
    slim = _repaired()
    _PROBE.require()
    return slim


def _repaired() -> types.ModuleType:
    for module, name, value in MOVED_NAMES:
        vars(module).setdefault(name, value)
    # TensorFlow looks for slim's batch norm under tf_keras.legacy_tf_layers, which has moved into tf_keras.src.
    normalization.normalization = importlib.import_module("tf_keras.src.legacy_tf_layers.normalization")
    slim = importlib.import_module("tf_slim")
    variables: Any = importlib.import_module("tf_slim.ops.variables")
    variables.ops = types.SimpleNamespace(**{**vars(ops), "device": _variable_device})
    layers: Any = importlib.import_module("tf_slim.layers.layers")
    layers._add_variable_to_collections = _add_variable_to_collections
    # slim's own use of TensorFlow's old layers is nothing that its users can change.
    warnings.filterwarnings("ignore", r"`(layer\.(apply|updates)|tf\.layers\.\w+)` (is deprecated|will be removed)")
    return slim


def _builds_a_layer() -> bool:
    with tf.Graph().as_default():
        sys.modules["tf_slim"].batch_norm(tf.zeros([2, 1]), variables_collections=["probe"])
        return len(tf.compat.v1.get_collection("probe")) == 3


_PROBE = Probe("tf-slim", TF_KERAS, _builds_a_layer)


def _add_variable_to_collections(variable: Any, collections: Any, kind: str) -> None:
    """slim's asks `variable in collection`, which compares values inside a `tf.function`."""
    for name in (collections.get(kind) if isinstance(collections, dict) else collections) or ():
        collection = tf.compat.v1.get_collection_ref(name)
        known = set(map(id, collection))
        collection += [part for part in getattr(variable, "_variable_list", [variable]) if id(part) not in known]


def _variable_device(device: Any) -> contextlib.AbstractContextManager[Any]:
    """The scope that slim opens for a variable's `device` argument, made to win over a pin."""
    return keeping_device(ops.device(device)) if device else contextlib.nullcontext()


def slim_is_imported() -> bool:
    return "tf_slim" in sys.modules


def repair_if_imported() -> None:
    """Applies the repair when the program uses slim. Others are spared the import."""
    if slim_is_imported():
        load_slim()
