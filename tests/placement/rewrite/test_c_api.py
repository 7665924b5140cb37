"""The C++ loader that TensorFlow Serving and the C and Rust bindings use, on the files that towers writes."""

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.served_models import expected, save_tf1, save_tf2
from towers import cli
from towers.placement.read.model_file import read_model

LIBRARY = Path(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2")
pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="needs TensorFlow's Linux library")


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def call(name, *arguments, returns=c_void_p):
    function = ctypes.CDLL(str(LIBRARY))[f"TF_{name}"]
    function.restype = returns
    result = function(*arguments)
    return c_void_p(result) if returns is c_void_p else result


def checked(name, *arguments):
    status = call("NewStatus")
    result = call(name, *arguments, status)
    assert not call("GetCode", status, returns=c_int), call("Message", status, returns=c_char_p)
    return result


def predict(folder, config, x):
    options, graph = call("NewSessionOptions"), call("NewGraph")
    checked("SetConfig", options, config, c_size_t(len(config)))
    tags = (c_char_p * 1)(b"serve")
    session = checked("LoadSessionFromSavedModel", options, None, bytes(folder), tags, 1, graph, None)
    signature = read_model(folder).meta_graphs[0].signature_def["serving_default"]
    feed, fetch = (
        ctypes.byref(Output(call("GraphOperationByName", graph, name.encode()), int(index)))
        for name, index in (signature.inputs["x"].name.split(":"), signature.outputs["y"].name.split(":"))
    )
    request = call("AllocateTensor", tf.float32.as_datatype_enum, (c_int64 * 2)(*x.shape), 2, c_size_t(x.nbytes))
    ctypes.memmove(call("TensorData", request), x.tobytes(), x.nbytes)
    answer = c_void_p()
    checked("SessionRun", session, None, feed, ctypes.byref(request), 1, fetch, ctypes.byref(answer), 1, None, 0, None)
    data = ctypes.string_at(call("TensorData", answer), call("TensorByteSize", answer, returns=c_size_t))
    checked("DeleteSession", session)
    return np.frombuffer(data, np.float32).reshape(len(x), -1)


@pytest.mark.parametrize("save", [save_tf1, save_tf2])
def test_placed_and_replicated_models_run_under_a_written_config(save, tmp_path):
    assert cli.main(["devices", "--config-proto", str(tmp_path / "config.pb"), "--kind=cpu", "--count=3"]) == 0
    model, x = save(tmp_path / "model"), np.arange(15, dtype=np.float32).reshape(5, 3)
    towers.place(model, tmp_path / "placed", all="cpu:2")
    towers.replicate(model, tmp_path / "replicated", ["cpu:1", "cpu:2"])
    for name in ("placed", "replicated"):
        np.testing.assert_allclose(predict(tmp_path / name, (tmp_path / "config.pb").read_bytes(), x), expected(x))
