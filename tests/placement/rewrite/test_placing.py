import json
import random

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.served_models import contents, expected, public_model, save_tf1, save_tf2, serving
from tests.support.simulated_gpus import real_placer
from towers import cli
from towers.placement.read.model_file import all_nodes, read_model
from towers.placement.rewrite.moves import read_moves

v1 = tf.compat.v1
X = [[1.0, 2, 3], [4, 5, 6]]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        "tf1": save_tf1(folder / "tf1"),
        "text": save_tf1(folder / "text", as_text=True),
        "tf2": save_tf2(folder / "tf2"),
    }


def stored(path):
    return {node.name: node.device for _, node in all_nodes(read_model(path).graphs[0])}


def write_graph(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize("kind", ["tf1", "text", "tf2"])
def test_a_cleared_model_loads_on_one_cpu_and_keeps_everything_else(models, kind, tmp_path):
    before, out = contents(models[kind]), tmp_path / "new" / "1"
    assert "GPU" in str(stored(models[kind])).upper()
    assert towers.place(models[kind], out, clear=True).changed > 0
    with serving(out) as server:
        np.testing.assert_allclose(server(x=X)["y"], expected(X))
        assert list(server("lookup", words=["two", "six"])["ids"]) == [2, -1]
    assert contents(models[kind]) == before
    assert contents(out).keys() == before.keys()
    assert all(name.startswith(("saved_model", "fingerprint")) for name, _ in contents(out).items() - before.items())
    old, new = read_model(models[kind]), read_model(out)
    assert (new.is_text, new.meta_graphs[0].signature_def) == (kind == "text", old.meta_graphs[0].signature_def)
    assert "device: " not in str(new.proto)


@pytest.mark.parametrize("kind", ["tf1", "tf2"])
def test_mapped_ops_run_on_their_new_device(models, kind, tmp_path, capsys):
    flags = ["--map", "/gpu:0=/cpu:2", "--map=/job:ps=/cpu:1", "--json"]
    assert cli.main(["place", str(models[kind]), str(tmp_path / "out"), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["changed"] > 0
    with serving(tmp_path / "out", cpus=3) as server:
        np.testing.assert_allclose(server(x=X)["y"], expected(X))
        assert server.devices_of("MatMul") == ["CPU:2"]


@pytest.mark.parametrize("kind", ["tf1", "tf2"])
def test_variables_take_the_ops_that_are_tied_to_them(models, kind, tmp_path):
    towers.place(models[kind], tmp_path / "out", all="cpu:1", variables="cpu:2")
    with serving(tmp_path / "out", cpus=3) as server:
        np.testing.assert_allclose(server(x=X)["y"], expected(X))
        assert (server.devices_of("MatMul"), server.devices_of("Variable")) == (["CPU:1"], ["CPU:2"])


@pytest.mark.parametrize("kind", ["tf1", "tf2"])
def test_all_on_a_gpu_places_without_soft_placement(models, kind, tmp_path):
    done = towers.place(models[kind], tmp_path / "out", all="/gpu:1")
    verdict = real_placer(read_model(tmp_path / "out").graphs[0], gpus=2)
    assert verdict["ok"], verdict
    assert {device for name, device in verdict["placement"].items() if name.endswith(("hidden", "MatMul"))} == {
        "/device:GPU:1"
    }
    assert any(reason.startswith("RestoreV2") for reason in done.kept_on_cpu.values())


def test_a_loop_over_image_files_places_on_a_gpu(tmp_path):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def serve(files):
        return tf.exp(tf.map_fn(lambda file: tf.io.decode_png(file, 3) / 255, files, fn_output_signature=tf.float32))

    tf.saved_model.save(tf.Module(), str(tmp_path / "in"), serve)
    towers.place(tmp_path / "in", tmp_path / "out", all="gpu:1")
    verdict = real_placer(read_model(tmp_path / "out").graphs[0], gpus=2)
    assert verdict["ok"], verdict
    assert [device for name, device in verdict["placement"].items() if name.endswith("/Exp")] == ["/device:GPU:1"]


def test_saved_objects_move_and_the_fingerprint_follows(models, tmp_path):
    towers.place(models["tf2"], tmp_path / "out", all="/gpu:1")
    objects = read_model(tmp_path / "out").meta_graphs[0].object_graph_def.nodes
    devices = {tf.as_dtype(o.variable.dtype): o.variable.device for o in objects if o.HasField("variable")}
    assert devices == {tf.float32: "/device:GPU:1", tf.int32: "/device:CPU:0"}
    old, new = (tf.saved_model.experimental.read_fingerprint(str(path)) for path in (models["tf2"], tmp_path / "out"))
    assert new.checkpoint_hash == old.checkpoint_hash
    assert new.saved_model_checksum != old.saved_model_checksum
    np.testing.assert_allclose(
        tf.saved_model.load(str(tmp_path / "out")).signatures["serving_default"](x=X)["y"], expected(X)
    )


def test_functions_of_an_input_pipeline_stay_on_the_cpu(tmp_path):
    with tf.Graph().as_default() as graph:
        rows = tf.data.Dataset.from_tensors([1.0]).map(tf.autograph.experimental.do_not_convert(tf.exp))
        tf.sin(v1.data.make_one_shot_iterator(rows).get_next())
    tf.io.write_graph(graph, str(tmp_path), "in.pb", as_text=False)
    towers.place(tmp_path / "in.pb", tmp_path / "out.pb", all="gpu")
    devices = stored(tmp_path / "out.pb")
    assert (devices["Exp"], devices["Sin"]) == ("/device:CPU:0", "/device:GPU:0")


def test_a_model_exported_from_four_towers_loads_on_one_cpu(tmp_path):
    with tf.Graph().as_default(), v1.Session(config=towers.session_config()) as session:
        x = v1.placeholder(tf.float32, [None, 3])
        devices = [f"/cpu:{index}" for index in range(4)]
        built = towers.build_towers(lambda x: x @ v1.get_variable("w", [3, 2]), (x,), devices, variable_device="/cpu:5")
        y = tf.concat([tower.outputs for tower in built], 0)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "in"), {"x": x}, {"y": y})
        reference = session.run(y, {x: X})
    towers.place(tmp_path / "in", tmp_path / "out", clear=True)
    with serving(tmp_path / "out") as server:
        np.testing.assert_array_equal(server(x=X)["y"], reference)


def test_half_plus_two_for_a_gpu_runs_on_a_cpu(tmp_path):
    towers.place(public_model("serving_half_plus_two_gpu"), tmp_path / "out", clear=True)
    with serving(tmp_path / "out") as server:
        assert server(x=[[1], [2], [5]])["y"].ravel().tolist() == [2.5, 3, 4.5]


@pytest.mark.parametrize(
    ("pairs", "before", "after"),
    [
        ({"/gpu:0": "/gpu:1", "/gpu:1": "/gpu:0"}, "/device:GPU:1", "/device:GPU:0"),
        ({"gpu:0": "cpu:1"}, "/job:worker/task:1/gpu:0", "/job:worker/task:1/device:CPU:1"),
        ({"/job:ps": ""}, "/job:ps/replica:0/task:1/cpu:0", "/device:CPU:0"),
        ({"gpu": "cpu:0", "gpu:3": "gpu:1"}, "/gpu:3", "/device:GPU:1"),
        ({"gpu": "cpu:0", "gpu:3": "gpu:1"}, "/gpu:2", "/device:CPU:0"),
        ({"gpu": ""}, "/gpu:2", ""),
        ({"gpu:1": "cpu:0"}, "/gpu:10", "/gpu:10"),
        ({"gpu:1": "cpu:0"}, "/device:GPU:*", "/device:GPU:*"),
        ({"": "gpu:1"}, "", "/device:GPU:1"),
        ({"": "gpu:1"}, "/cpu:0", "/cpu:0"),
    ],
)
def test_map(pairs, before, after):
    assert read_moves(False, None, pairs.items(), None).apply(before) == after


@pytest.mark.parametrize("seed", range(5))
def test_a_permutation_of_devices_is_undone_by_its_inverse(seed, tmp_path):
    rng, names = random.Random(seed), [f"/device:GPU:{index}" for index in range(12)]
    nodes = [f'node {{ name: "n{index}" op: "NoOp" device: "{rng.choice(names)}" }}' for index in range(40)]
    source, shuffled = write_graph(tmp_path / "a.pbtxt", "\n".join(nodes)), rng.sample(names, len(names))
    forward = dict(zip(names, shuffled, strict=True))
    done = towers.place(source, tmp_path / "b.pbtxt", map=forward)
    assert done.changed == sum(forward[device] != device for device in stored(source).values())
    towers.place(tmp_path / "b.pbtxt", tmp_path / "c.pbtxt", map=zip(shuffled, names, strict=True))
    assert stored(tmp_path / "c.pbtxt") == stored(source)


def test_an_unknown_op_is_reported_and_kept(tmp_path, capsys):
    source = write_graph(tmp_path / "in.pbtxt", 'node { name: "a" op: "MyOp" attr { key: "k" value { i: 7 } } }')
    assert cli.main(["place", str(source), str(tmp_path / "out.pbtxt"), "--all", "GPU:1"]) == 0
    assert "MyOp" in capsys.readouterr().out
    (node,) = read_model(tmp_path / "out.pbtxt").graphs[0].node
    assert (node.op, node.attr["k"].i, node.device) == ("MyOp", 7, "/device:GPU:1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Nothing to change"),
        (["--clear", "--all", "gpu:0"], "Give one"),
        (["--map", "gpu:0"], "OLD=NEW"),
        (["--map", "gpu:0=cpu:0", "--map", "/device:GPU:0=cpu:1"], "mapped to both"),
        (["--map", "gpu:7=cpu:0"], "'/gpu:0', '/job:ps/task:0/cpu:0'"),
        (["--all", "cuda:0"], "not a device name"),
        (["--all="], "names no device"),
    ],
)
def test_bad_flags_write_nothing(models, flags, message, tmp_path, capsys):
    assert cli.main(["place", str(models["tf1"]), str(tmp_path / "out"), *flags]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
