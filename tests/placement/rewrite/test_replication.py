import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.served_models import contents, expected, public_model, save_tf1, save_tf2, serving
from tests.support.simulated_gpus import real_placer
from towers import cli
from towers.placement.read.model_file import read_model

BATCH = tf.TensorSpec([None, 2])


@pytest.fixture(scope="module", params=[save_tf1, save_tf2])
def model(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("model") / "model")


def interface(path):
    return {
        key: (signature.method_name, [{name: (t.dtype, t.tensor_shape) for name, t in side.items()} for side in sides])
        for key, signature in read_model(path).meta_graphs[0].signature_def.items()
        if key != "__saved_model_init_op"
        for sides in [(signature.inputs, signature.outputs)]
    }


def save(folder, **signatures):
    module = tf.Module()
    module.count = tf.Variable(0.0)
    functions = {
        key: tf.function(lambda *args, fn=fn: fn(module.count, *args), autograph=False).get_concrete_function(*specs)
        for key, (fn, *specs) in signatures.items()
    }
    tf.saved_model.save(module, str(folder), functions)
    return folder


@pytest.mark.parametrize("count", [2, 3])
def test_requests_of_any_size_come_back_in_order_and_every_device_works(model, count, tmp_path):
    devices = [f"CPU:{index + 1}" for index in range(count)]
    assert cli.main(["replicate", str(model), str(tmp_path / "out"), "--devices", ",".join(devices)]) == 0
    assert interface(tmp_path / "out") == interface(model)
    assert contents(tmp_path / "out" / "variables") == contents(model / "variables")
    with serving(tmp_path / "out", cpus=4) as server:
        for size in (0, 1, 2, 5, *np.random.default_rng(count).integers(3, 40, 4)):
            x = np.random.default_rng(size).random((size, 3), np.float32)
            np.testing.assert_allclose(server(x=x)["y"], expected(x), rtol=1e-6)
            assert server.devices_of("MatMul") == server.devices_of("ReadVariable") == devices
        assert list(server("lookup", words=["two", "six", "zero"])["ids"]) == [2, -1, 0]


def test_a_replicated_model_also_loads_in_python(model, tmp_path):
    towers.replicate(model, tmp_path / "out", ["cpu:1", "cpu:2"])
    loaded, x = tf.saved_model.load(str(tmp_path / "out")), tf.ones((3, 3))
    trace = towers.trace_placement(loaded.signatures["serving_default"], x=x)
    np.testing.assert_allclose(trace.result["y"], expected(x))
    assert {op.device for op in trace.ops if "MatMul" in op.type} == {"/device:CPU:1", "/device:CPU:2"}
    assert loaded.signatures["lookup"](words=tf.constant(["one"]))["ids"].numpy().tolist() == [1]


def test_replicas_on_gpus_place_without_soft_placement(model, tmp_path):
    towers.replicate(model, tmp_path / "out", ["gpu:0", "gpu:1"])
    verdict = real_placer(read_model(tmp_path / "out").graphs[0], gpus=2)
    assert verdict["ok"], verdict
    products = {
        (name[:9], on) for name, on in verdict["placement"].items() if re.search("^replica.*(hidden|MatMul)$", name)
    }
    assert products == {("replica_0", "/device:GPU:0"), ("replica_1", "/device:GPU:1")}


def test_a_signature_may_feed_the_middle_of_another(tmp_path):
    towers.replicate(save_tf1(tmp_path / "in", as_text=True), tmp_path / "out", ["cpu:0", "cpu:1"])
    hidden = np.arange(6).reshape(3, 2)
    with serving(tmp_path / "out", cpus=2) as server:
        np.testing.assert_equal(server("from hidden", hidden=hidden), {"y": 8 * hidden + 1, "same": hidden})


def test_a_keras_export(tmp_path):
    layers = [keras.layers.Conv1D(2, 2), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    network = keras.Sequential([keras.Input((4, 3)), *layers, keras.layers.Flatten()])
    network.export(tmp_path / "in", verbose=False)
    towers.replicate(tmp_path / "in", tmp_path / "out", ["cpu:0", "cpu:1"])
    x = np.random.default_rng(0).random((5, 4, 3), np.float32)
    reference = network(x).numpy()
    with serving(tmp_path / "out", cpus=2) as server:
        (name,) = server.signatures["serving_default"].inputs
        np.testing.assert_allclose(server(**{name: x})["output_0"], reference, atol=1e-6)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    add = tf.function(lambda count: count.assign_add(1.0), autograph=False)
    return save(
        tmp_path_factory.mktemp("mixed"),
        counts=(lambda count, x: x + add(count), BATCH),
        fixed=(lambda _, x: x + 1, tf.TensorSpec([4, 2])),
        total=(lambda _, x: tf.reduce_sum(x, 0), BATCH),
        vague=(lambda _, x, y: x * y, BATCH, tf.TensorSpec(None)),
        scaled=(lambda _, x, y, k: tf.reshape(x + y, [tf.shape(x)[0], -1]) * k, BATCH, BATCH, tf.TensorSpec([])),
        doubled=(lambda _, x: tf.concat([x, x], 0), BATCH),
        centred=(lambda _, x: x - tf.reduce_mean(x, 0), BATCH),
        noisy=(lambda _, x: tf.nn.dropout(x, 0.5) + tf.random.normal([]), BATCH),
        text=(lambda _, x: tf.io.decode_base64(tf.concat([x, x], 0) + "="), tf.TensorSpec([None], tf.string)),
    )


def test_every_refusal_comes_at_once_with_its_reason(mixed, tmp_path, capsys):
    assert cli.main(["replicate", str(mixed), str(tmp_path / "out"), "--devices=cpu:0,cpu:1"]) == 2
    error = capsys.readouterr().err
    assert "'counts' writes state, in AssignAddVariableOp" in error
    assert "'fixed' has no batch axis: 'args_0' has shape [4, 2]" in error
    assert "'total' has no batch axis in its output 'output_0' of shape [2]" in error
    assert "'vague' has no shape for its input 'args_1'" in error
    assert "'doubled' has no batch axis in its output 'output_0': 3 examples gave the shape (6, 2)" in error
    assert "'centred' mixes examples" in error
    assert "--signatures noisy,scaled,text," in error
    assert not list(tmp_path.iterdir())


def test_scalars_are_replicated_and_batch_sizes_are_checked_as_it_runs(mixed, tmp_path):
    done = towers.replicate(mixed, tmp_path / "out", ["cpu:0", "cpu:1"], signatures=["scaled", "text", "noisy"])
    assert list(done.unchecked) == ["noisy", "text"]
    with serving(tmp_path / "out", cpus=2) as server:
        assert server("scaled", args_0=[[1, 2]], args_1=[[1, 1]], args_2=3)["output_0"].tolist() == [[6, 9]]
        with pytest.raises(tf.errors.InvalidArgumentError, match="differ in length"):
            server("scaled", args_0=[[1, 2]], args_1=[[1, 1], [2, 2]], args_2=3)
        with pytest.raises(tf.errors.InvalidArgumentError, match="one row per example"):
            server("text", args_0=["YWI", "YWI"])


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    text, ids = tf.TensorSpec([None], tf.string), tf.TensorSpec([None, None], tf.int32)
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["cat", "dog"], [1.0, 2.0]), 0.0)

    def words(x):
        return tf.ragged.map_flat_values(module.table.lookup, tf.strings.split(x))

    def parsed(x):
        features = {"ids": tf.io.VarLenFeature(tf.int64), "needed": tf.io.FixedLenFeature([2], tf.float32)}
        return tf.sparse.to_dense(tf.io.parse_example(x, features)["ids"])

    functions = {
        "wide": (lambda x: words(x).to_tensor(), text),
        "wide_and_random": (lambda x: words(x).to_tensor() + tf.random.normal([]), text),
        "wide_by_commas": (lambda x: tf.strings.to_number(tf.strings.split(x, ",")).to_tensor(), text),
        "wide_examples": (parsed, text),
        "wide_mask": (tf.sequence_mask, tf.TensorSpec([None], tf.int32)),
        "wide_rounded_up": (
            lambda x: tf.sequence_mask(x, (tf.reduce_max(x) + 63) // 64 * 64),
            tf.TensorSpec([None], tf.int32),
        ),
        "wide_trimmed": (lambda x: tf.RaggedTensor.from_tensor(x, padding=-1).to_tensor(), ids),
        "mean": (lambda x: tf.reduce_mean(words(x).to_tensor(), 1), text),
        "last": (lambda x: words(x).to_tensor()[:, -1], text),
        "fine_sum": (lambda x: tf.reduce_sum(words(x).to_tensor(), 1), text),
        "fine_fixed": (lambda x: tf.cast(words(x).to_tensor(shape=[None, 5]), tf.int32), text),
        "fine_follows": (lambda x: tf.one_hot(x, 3)[:, 1:], ids),
        "fine_tokens": (module.table.lookup, tf.TensorSpec([None, None], tf.string)),
        "label": (lambda x: tf.reduce_mean(words(x).to_tensor(), 1) > 9, text),
    }
    signatures = {
        key: tf.function(lambda x, fn=fn: {"y": fn(x)}, autograph=False).get_concrete_function(spec)
        for key, (fn, spec) in functions.items()
    }
    folder = tmp_path_factory.mktemp("padded")
    tf.saved_model.save(module, str(folder), signatures)
    return folder


def test_padding_to_the_longest_example_is_refused_where_it_shows(padded, tmp_path):
    with pytest.raises(towers.TowersError) as raised:
        towers.replicate(padded, tmp_path / "out", ["cpu:0", "cpu:1"])
    reasons = dict(re.findall(r"^  '(\w+)' (.*)", str(raised.value), re.MULTILINE))
    for kind in ("", "_and_random", "_by_commas", "_examples", "_mask", "_rounded_up", "_trimmed"):
        assert reasons.pop(f"wide{kind}").startswith("has an output 'y' that is as wide as the batch's longest example")
    for key in ("mean", "last"):
        assert re.search("'y' .* pads to the batch's longest example, in RaggedTensorToTensor", reasons.pop(key))
    assert not reasons


def test_padding_that_does_not_show_is_accepted(padded, tmp_path):
    keys = ["fine_sum", "fine_fixed", "fine_follows", "fine_tokens", "label"]
    done = towers.replicate(padded, tmp_path / "out", ["cpu:0", "cpu:1"], signatures=keys)
    assert list(done.unchecked) == ["label"] and "pads to the batch's longest example" in done.unchecked["label"]
    with serving(tmp_path / "out", cpus=2) as server:
        assert server("fine_sum", x=["cat", "dog dog cat", ""])["y"].tolist() == [1, 5, 0]


def test_text_vectorization(tmp_path):
    def classifier(*, masks=False, length=None):
        layers = [
            keras.layers.TextVectorization(vocabulary=["cat", "dog"], output_sequence_length=length),
            keras.layers.Embedding(4, 8, mask_zero=masks),
            keras.layers.GlobalAveragePooling1D(),
        ]
        return keras.Sequential([keras.Input((1,), dtype="string"), *layers])

    networks = {"plain": classifier(), "masked": classifier(masks=True), "fixed": classifier(length=6)}
    archive = keras.export.ExportArchive()
    for key, network in networks.items():
        archive.track(network)
        archive.add_endpoint(key, network.__call__, [tf.TensorSpec([None, 1], tf.string)])
    archive.write_out(str(tmp_path / "in"))
    with pytest.raises(towers.TowersError, match=r"(?s)'plain' mixes examples.*output_sequence_length.*fixed,masked,"):
        towers.replicate(tmp_path / "in", tmp_path / "out", ["cpu:0", "cpu:1"])
    done = towers.replicate(tmp_path / "in", tmp_path / "out", ["cpu:0", "cpu:1"], signatures=["fixed", "masked"])
    assert not done.unchecked


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs --devices"),
        (["--devices", "gpu:0,/device:GPU:0"], "listed twice"),
        (["--devices", "0,1"], "not a device name"),
        (["--devices", "gpu:0,gpu:1", "--signatures", "scaeld"], "Did you mean 'scaled'"),
    ],
)
def test_bad_flags(mixed, flags, message, tmp_path, capsys):
    assert cli.main(["replicate", str(mixed), str(tmp_path / "out"), *flags]) == 2
    assert message in capsys.readouterr().err


def test_half_plus_two_with_its_example_signatures(tmp_path):
    done = towers.replicate(public_model("serving_half_plus_two_gpu"), tmp_path / "out", ["cpu:0", "cpu:1"])
    assert not done.unchecked
    features = [{"x": tf.train.Feature(float_list=tf.train.FloatList(value=[x]))} for x in (1, 2, 5)]
    examples = [tf.train.Example(features=tf.train.Features(feature=f)).SerializeToString() for f in features]
    with serving(tmp_path / "out", cpus=2) as server:
        assert server(x=[[1], [2], [5]])["y"].ravel().tolist() == [2.5, 3, 4.5]
        assert server("regress_x_to_y", inputs=examples)["outputs"].ravel().tolist() == [2.5, 3, 4.5]


def test_the_counter_is_refused(tmp_path):
    with pytest.raises(towers.TowersError, match="'incr_counter_by' writes state, in AssignAdd"):
        towers.replicate(public_model("serving_counter"), tmp_path / "out", ["cpu:0", "cpu:1"])
