import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.runs import command, config, files, logged, tensors
from towers import cli

USER_CODE = """
import keras, numpy as np, tensorflow as tf

rng = np.random.default_rng(0)
X, Y, W = rng.normal(size=(11, 3)).astype("float32"), rng.integers(0, 4, 11), rng.random(11).astype("float32")
KERNEL = rng.normal(size=(3, 4)).astype("float32")

def data(split, wrong_label=False):
    labels = np.where(np.arange(11) == 10, 9, Y) if wrong_label else Y
    return tf.data.Dataset.from_tensor_slices(({"x": X}, labels, W))

def model():
    print("A factory may print.")
    inputs = {"x": keras.Input((3,), name="x")}
    layer = keras.layers.Dense(4, use_bias=False, kernel_regularizer=keras.regularizers.L2(0.01), name="out")
    model = keras.Model(inputs, layer(inputs["x"]))
    layer.set_weights([KERNEL])
    return model

def tokens(split, first_id=1):
    def pad(length):
        ids = tf.range(length) % 5
        return ids + first_id, ids, tf.ones(length)
    return tf.data.Dataset.range(2, 13).map(pad).padded_batch(4, padding_values=(np.int64(0), np.int64(-1), 0.0))

def table():
    rows = tf.Variable(tf.zeros([6, 5]), name="rows")
    return lambda ids, training: tf.gather(rows, ids)

def loss(scale):
    return lambda labels, outputs: scale * tf.reduce_sum((outputs - tf.one_hot(labels, 5)) ** 2, -1)

def confidence(labels, outputs):
    return tf.reduce_max(outputs, -1)
"""


@pytest.fixture
def user(tmp_path):
    (tmp_path / "user.py").write_text(USER_CODE)
    return f"{tmp_path}/user.py"


@pytest.mark.slow
def test_the_digits_config_reaches_97_percent_and_leaves_a_whole_run(tmp_path, capsys):
    flags = ["--config", "digits", "--set", f"output_dir={tmp_path}", "--json"]
    assert cli.main(["train", *flags]) == 0
    out, err = capsys.readouterr()
    summary = json.loads(out)
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert (summary["step"], summary["examples"], summary["towers"]) == (20 * 23, 20 * 1437, 2)
    assert summary["eval"]["accuracy"] >= 0.97 and summary["eval"]["examples"] == 360
    assert "/device:CPU:1  tower_1  32" in err and "examples/s" in err and "\x1b" not in err
    assert {"step", "loss", "learning_rate", "examples_per_second", "input_wait_fraction"} < logged(tmp_path)[0].keys()

    digits = np.load(towers.__path__[0] + "/data/formats/digits.npz")
    images, labels = (digits["x"][::5, ..., None] / 16).astype("float32"), digits["y"][::5]
    served = tf.saved_model.load(f"{tmp_path}/export/saved_model").signatures["serving_default"](inputs=images)
    assert np.mean(np.argmax(served["outputs"], 1) == labels) == pytest.approx(summary["eval"]["accuracy"])
    np.testing.assert_allclose(
        keras.models.load_model(tmp_path / "export/model.keras")(images), served["outputs"], atol=1e-4
    )
    assert (tmp_path / "export/labels.txt").read_text().split() == list("0123456789")
    stored = (tmp_path / "export/saved_model/saved_model.pb").read_bytes()
    assert b"tower_" not in stored and b"CPU:1" not in stored

    assert cli.main(["evaluate", *flags, "--set", "devices.count=3"]) == 0
    assert json.loads(capsys.readouterr().out)["eval"] == pytest.approx(summary["eval"], rel=1e-4)
    assert cli.main(["verify", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["max_error"] < 1e-4


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("count", "step"), [(1, {}), (4, {"variable_mode": "replicated"}), (3, {"micro_batches": 2, "xla": True})]
)
def test_training_and_scoring_equal_plain_tensorflow(tmp_path, user, capsys, count, step):
    settings = config(
        tmp_path / "run",
        model={"factory": f"{user}:model"},
        data={"factory": f"{user}:data"},
        loss={"args": {"label_smoothing": 0.1}},
        optimizer={"name": "SGD", "learning_rate": 0.5, "schedule": {"warmup_steps": 2}},
        devices={"count": count},
        step=step,
        train={"steps": 4, "log_every": 2, "ema": 0.25},
    )
    assert command("train", settings, tmp_path, "--json") == 0
    summary = json.loads(capsys.readouterr().out)

    exec(USER_CODE, given := {})
    x, y, w, kernel = given["X"], given["Y"], given["W"], tf.Variable(given["KERNEL"])

    def mean_loss(kernel, rows):
        each = tf.nn.softmax_cross_entropy_with_logits(np.eye(4)[y[rows]] * 0.9 + 0.025, x[rows] @ kernel)
        return tf.reduce_sum(each * w[rows]) / w[rows].sum()

    average = kernel.numpy()
    for done, (rows, rate) in enumerate(zip([slice(8), slice(8, 11)] * 2, [0.25, 0.5, 0.5, 0.5], strict=True), 1):
        with tf.GradientTape() as tape:
            loss = mean_loss(kernel, rows) + 0.01 * tf.reduce_sum(kernel**2)
        kernel.assign_sub(rate * tape.gradient(loss, kernel))
        average += (kernel.numpy() - average) * (1 - min(0.25, (1 + done) / (10 + done)))
    saved = tensors(tmp_path / "run")
    np.testing.assert_allclose(saved["out/kernel"], kernel, atol=1e-5)
    np.testing.assert_allclose(saved["out/kernel/ExponentialMovingAverage"], average, atol=1e-5)
    accuracy = np.average(np.argmax(x @ average, 1) == y, weights=w)
    expected = {"loss": float(mean_loss(tf.constant(average), slice(11))), "accuracy": accuracy, "examples": 11}
    assert summary["eval"] == pytest.approx(expected, rel=1e-5)
    assert (summary["loss"], summary["examples"]) == (pytest.approx(float(loss), rel=1e-5), 22)
    served = tf.saved_model.load(f"{tmp_path}/run/export/saved_model").signatures["serving_default"](x=x[:1])
    np.testing.assert_allclose(served["outputs"], x[:1] @ average, atol=1e-5)


def test_padded_batches_a_plain_function_and_a_loss_of_ones_own(tmp_path, user):
    summary = towers.run(
        config(
            tmp_path / "run",
            model={"factory": f"{user}:table"},
            data={"factory": f"{user}:tokens", "batched": True},
            loss={"factory": f"{user}:loss", "args": {"scale": 2}},
            metrics=["accuracy", f"{user}:confidence"],
            optimizer={"name": "sgd", "learning_rate": 0.8},
            train={"steps": None, "epochs": 6},
        )
    )
    assert (summary["step"], summary["examples"], logged(tmp_path / "run")[0]["loss"]) == (18, 66, pytest.approx(2))
    assert summary["eval"] == pytest.approx({"loss": 0, "accuracy": 1, "confidence": 1, "examples": 11}, abs=1e-3)


def test_an_op_that_fails_is_one_line_and_exit_1(tmp_path, user, capsys):
    data = {"factory": f"{user}:tokens", "batched": True, "args": {"first_id": 70}}
    assert command("train", config(tmp_path / "run", model={"factory": f"{user}:table"}, data=data), tmp_path) == 1
    assert "is not in [0, 6)" in capsys.readouterr().err.splitlines()[-1]


def test_regression_without_evaluation_data(tmp_path):
    x = np.random.default_rng(0).normal(size=(32, 2))
    np.savez(tmp_path / "d.npz", x=x, y=x @ [1.0, -2.0])
    settings = config(
        tmp_path / "run",
        model={"name": "mlp", "args": {"hidden": []}},
        data={"format": "npz", "train": tmp_path / "d.npz"},
        loss={"name": "mse"},
        optimizer={"name": "sgd", "learning_rate": 0.2},
        train={"steps": 40, "checkpoint_every": 100},
    )
    assert towers.run(settings)["eval"] is None
    np.testing.assert_allclose(tensors(tmp_path / "run")["logits/kernel"], [[1], [-2]], atol=1e-3)


def test_bad_input_exits_2_with_one_message_and_writes_nothing(tmp_path, user, capsys):
    factories = {"model": {"factory": f"{user}:model"}, "train": {"batch_size": 16}}
    cases = {
        "has the label 2, but the model's 2 classes": {"model": {"name": "mlp", "args": {"num_classes": 2}}},
        "has the label 9": {**factories, "data": {"factory": f"{user}:data", "args": {"wrong_label": True}}},
        "data.train: there is no": {"data": {"format": "npz", "train": "absent.npz"}},
        "has no function 'modle'. Did you mean 'model'": {"model": {"factory": f"{user}:modle"}},
        "A GPU was asked for": {"devices": {"kind": "gpu"}},
        "GPU:3": {"step": {"variable_device": "/gpu:3"}},
        "train.trainable: the prefix 'logit_' matches no variable": {"train": {"trainable": ["logit_"]}},
        "Cannot read weights from": {"init": {"checkpoint": "absent"}},
        "Did you mean 'accuracy'": {"metrics": ["acuracy"]},
        "The loss does not fit the labels": {"loss": {"factory": f"{user}:loss", "args": {"scale": 1}}},
        "needs data that is stored as images": {"export": {"input": "image_bytes"}},
        "computes nothing in half precision": {
            "model": {"factory": f"{user}:table"},
            "data": {"factory": f"{user}:tokens", "batched": True},
            "train": {"precision": "mixed_bfloat16"},
        },
    }
    for message, sections in cases.items():
        assert command("train", config(tmp_path / "run", **sections), tmp_path) == 2, message
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    for name in ("evaluate", "export"):
        assert command(name, config(tmp_path / "run"), tmp_path) == 2
        assert "There is no checkpoint" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(towers.TowersError, match=r"config\.yaml would be overwritten"):
        towers.run(config(tmp_path))
    assert files(tmp_path) == {tmp_path / "config.yaml": b"mine"}


@pytest.mark.parametrize(("value", "message"), [('{"cluster": {"worker": ["a", "b"]}}', 'no "task"'), ("{", "JSON")])
def test_a_malformed_cluster_is_refused(tmp_path, monkeypatch, value, message):
    monkeypatch.setenv("TF_CONFIG", value)
    with pytest.raises(towers.TowersError, match=message):
        towers.run(config(tmp_path))
