"""Small SavedModels with devices in them, and a loader that works as TensorFlow Serving's does."""

import contextlib
import dataclasses
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.support.docs import ROOT

v1 = tf.compat.v1
WEIGHTS = np.arange(6, dtype=np.float32).reshape(3, 2)


def expected(x):
    """What the signature serving_default of both models computes."""
    return 8 * (np.asarray(x, np.float32) @ WEIGHTS) + 1


def save_tf1(folder, devices=("/gpu:0", "/job:ps/task:0/cpu:0"), as_text=False):
    """Has a reference and a resource variable, a loop of Switch and Merge, and a table read from an asset."""
    work, state = devices
    with tf.Graph().as_default():
        x, words = v1.placeholder(tf.float32, [None, 3], "x"), v1.placeholder(tf.string, [None], "words")
        weights = v1.Variable(WEIGHTS, name="weights", use_resource=False)
        bias = v1.Variable(1.0, name="bias", use_resource=True)
        hidden = tf.matmul(x, weights, name="hidden")
        v1.disable_control_flow_v2()
        try:
            y = tf.add(v1.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, 2 * h), (0, hidden))[1], bias, name="y")
        finally:
            v1.enable_control_flow_v2()
        ids = tf.lookup.StaticHashTable(_vocabulary(folder), -1).lookup(words)
        define = v1.saved_model.predict_signature_def
        signatures = {
            "serving_default": define({"x": x}, {"y": y}),
            "from hidden": define({"hidden": hidden}, {"y": y, "same": hidden}),
            "lookup": define({"words": words}, {"ids": ids}),
        }
        builder = v1.saved_model.Builder(str(folder))
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            assets, init = v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS), v1.tables_initializer()
            builder.add_meta_graph_and_variables(session, ["serve"], signatures, assets, main_op=init)
    # Pinned afterwards, since this process has no such devices to save from.
    for node in builder._saved_model.meta_graphs[0].graph_def.node:
        if node.name.startswith(("weights", "bias")):
            node.device = state
        elif node.name in ("hidden", "y"):
            node.device = work
    builder.save(as_text)
    return Path(folder)


def save_tf2(folder, device="/gpu:0"):
    """Has its devices inside nested functions and in its saved objects, an int32 variable, and a table."""
    model = tf.Module()
    model.weights, model.bias, model.rounds = tf.Variable(WEIGHTS), tf.Variable(1.0), tf.Variable(3)
    model.table = tf.lookup.StaticHashTable(_vocabulary(folder), -1)

    @tf.function(autograph=False)
    def project(x):
        with tf.device(device):
            return tf.matmul(x, model.weights)

    @tf.function(input_signature=[tf.TensorSpec([None, 3])], autograph=False)
    def serve(x):
        looped = tf.while_loop(lambda i, _: i < model.rounds, lambda i, h: (i + 1, 2 * h), (0, project(x)))[1]
        return {"y": looped + model.bias}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def lookup(words):
        return {"ids": model.table.lookup(words)}

    options = tf.saved_model.SaveOptions(experimental_variable_policy="save_variable_devices")
    tf.saved_model.save(model, str(folder), {"serving_default": serve, "lookup": lookup}, options)
    return Path(folder)


def public_model(name):
    """A model from the folder of public graphs beside the checkout. Skips the test without it."""
    path = ROOT.parent / "shared" / "saved_graphs" / name
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return path


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@dataclasses.dataclass
class Server:
    """After a call, `ran` has the op types that ran on each device, such as `CPU:1`."""

    session: v1.Session
    signatures: dict
    ran: dict = None

    def __call__(self, key="serving_default", **inputs):
        signature, metadata = self.signatures[key], v1.RunMetadata()
        feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
        fetches = {name: info.name for name, info in signature.outputs.items()}
        outputs = self.session.run(fetches, feeds, v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), metadata)
        self.ran = {
            stats.device.partition("device:")[2]: {
                node.timeline_label.partition(" = ")[2].partition("(")[0] for node in stats.node_stats
            }
            for stats in metadata.step_stats.dev_stats
        }
        return outputs

    def devices_of(self, op):
        return sorted(device for device, ops in self.ran.items() if any(op in name for name in ops))


@contextlib.contextmanager
def serving(folder, cpus=1):
    """Loads the model into a Session that has `cpus` CPUs and no soft placement."""
    config = v1.ConfigProto(device_count={"CPU": cpus, "GPU": 0}, allow_soft_placement=False)
    with v1.Session(graph=tf.Graph(), config=config) as session:
        yield Server(session, v1.saved_model.load(session, ["serve"], str(folder)).signature_def)


def _vocabulary(folder):
    path = Path(f"{folder}.words.txt")
    path.write_text("zero\none\ntwo\n", encoding="utf-8")
    index = tf.lookup.TextFileIndex
    return tf.lookup.TextFileInitializer(str(path), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
