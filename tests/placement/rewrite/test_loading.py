import gc
import shutil
import tempfile

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.served_models import expected, save_tf1, save_tf2

X = [[1, 2, 3]]


@pytest.fixture(scope="module", params=[save_tf1, save_tf2])
def model(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("model") / "model")


def test_two_copies_each_run_wholly_on_their_own_device(model):
    copies = {device: towers.load_on(model, device) for device in ("/device:CPU:1", "/device:CPU:2")}
    gc.collect()
    for device, signatures in copies.items():
        trace = towers.trace_placement(signatures["serving_default"], x=X)
        np.testing.assert_allclose(trace.result["y"], expected(X))
        assert list(trace.devices) == [device]
        assert trace.result["y"].device.endswith(device)
        assert signatures["lookup"](["one"])["ids"].numpy().tolist() == [1]
    with pytest.raises(towers.TowersError, match="Did you mean 'words'"):
        signatures["lookup"](word=["one"])


def test_a_missing_device_is_not_hidden_by_soft_placement(model):
    with pytest.raises(towers.TowersError, match="There is no /device:GPU:0"):
        towers.load_on(model, "gpu:0")


def test_lost_variables_are_named_and_leave_nothing_behind(model, tmp_path, monkeypatch):
    broken = shutil.copytree(model, tmp_path / "broken", ignore=shutil.ignore_patterns("*.data-*"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(towers.TowersError, match=r"(?s)Cannot load .*broken/variables"):
        towers.load_on(broken, "cpu:1")
    assert not list(tmp_path.glob("towers-*"))


def test_a_signature_may_return_a_reference_variable(tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        step = tf.compat.v1.placeholder(tf.float32, [])
        count = tf.compat.v1.Variable(1.0, use_resource=False)
        session.run(count.initializer)
        tf.compat.v1.saved_model.simple_save(
            session, str(tmp_path / "m"), {"step": step}, {"n": count.assign_add(step)}
        )
    add = towers.load_on(tmp_path / "m", "cpu:1")["serving_default"]
    assert [add(step=2)["n"].numpy() for _ in range(2)] == [3, 5]


def test_a_bare_graph_has_no_signatures(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.no_op()
    with pytest.raises(towers.TowersError, match="need a SavedModel folder"):
        towers.load_on(tf.io.write_graph(graph, str(tmp_path), "graph.pbtxt"), "cpu:0")
