import json

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.docs import ROOT
from tests.support.images import picture, write_image_folder
from tests.support.runs import command, config, tensors
from towers import cli

SIZE, NARROW = 139, {"depth_multiplier": 0.05, "min_depth": 4}


def inception(images, classes):
    slim = towers.load_slim()
    from tf_slim.nets import inception_v3

    with slim.arg_scope(inception_v3.inception_v3_arg_scope()):
        return inception_v3.inception_v3(images, classes, is_training=False, **NARROW)[0]


@pytest.mark.slow
def test_the_example_tunes_the_heads_of_a_tf1_checkpoint(tmp_path, capsys):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inception(tf.zeros([1, SIZE, SIZE, 3]), 1001)
        session.run(tf.compat.v1.global_variables_initializer())
        old = tf.compat.v1.train.Saver().save(session, f"{tmp_path}/old.ckpt", write_meta_graph=False)
    photos = write_image_folder(tmp_path / "photos", ("rosé", "green"), each=4)
    changes = {
        "model.args": json.dumps(NARROW),
        "data.train": photos,
        "data.eval": photos,
        "data.image_size": SIZE,
        "init.checkpoint": old,
        "devices.count": 2,
        "step.xla": "false",
        "train.steps": 2,
        "train.batch_size": 4,
        "output_dir": tmp_path / "run",
    }
    flags = [f"--set={key}={value}" for key, value in changes.items()]
    assert cli.main(["train", "--config", str(ROOT / "examples/fine_tune.yaml"), *flags, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)["eval"]
    assert (scores["top_5_accuracy"], scores["examples"]) == (1, 8)

    new, reader = tensors(tmp_path / "run"), tf.train.load_checkpoint(old)
    body = [name for name in reader.get_variable_to_shape_map() if "Logits" not in name]
    changed = {name.rpartition("/")[2] for name in body if not np.array_equal(new[name], reader.get_tensor(name))}
    assert changed == {"moving_mean", "moving_variance"}
    assert np.any(new["InceptionV3/AuxLogits/Conv2d_2b_1x1/biases"]) and np.any(
        new["InceptionV3/Logits/Conv2d_1c_1x1/biases"]
    )
    mean = "InceptionV3/Conv2d_1a_3x3/BatchNorm/moving_mean"
    assert np.any(new[f"{mean}/ExponentialMovingAverage"]) and np.any(
        new[f"{mean}/ExponentialMovingAverage"] != new[mean]
    )
    assert (tmp_path / "run/export/labels.txt").read_text(encoding="utf-8") == "green\nrosé\n"

    pixels = picture(0, 0, (SIZE, SIZE))
    serve = tf.saved_model.load(f"{tmp_path}/run/export/saved_model").signatures["serving_default"]
    served = serve(image_bytes=tf.io.encode_png(pixels)[None])["outputs"]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        logits = inception(tf.constant(pixels[None] / 127.5 - 1, tf.float32), 2)
        averages = {f"{v.op.name}/ExponentialMovingAverage": v for v in tf.compat.v1.global_variables()}
        tf.compat.v1.train.Saver(averages).restore(session, f"{tmp_path}/run/checkpoints/ckpt-2")
        np.testing.assert_allclose(served, session.run(logits), rtol=1e-3, atol=1e-8)


def test_an_unreadable_image_is_named_and_the_steps_before_it_are_kept(tmp_path, capsys):
    photos = write_image_folder(tmp_path / "photos", each=8)
    settings = config(
        tmp_path / "run",
        data={"format": "image_folder", "train": photos, "image_size": 4},
        train={"batch_size": 1, "steps": 16, "checkpoint_every": 100},
    )
    (tmp_path / "photos/red/3.jpg").write_text("not found")
    assert command("train", settings, tmp_path) == 2
    assert "red/3.jpg" in capsys.readouterr().err.splitlines()[-1]
    assert 0 < tensors(tmp_path / "run")["global_step"] < 16


def test_a_model_of_arrays_can_be_exported_again_to_take_files(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (8, 5, 5), np.uint8)
    np.savez(tmp_path / "d.npz", x=images, y=np.arange(8) % 2)
    settings = config(tmp_path / "run", data={"format": "npz", "train": "d.npz"}, train={"precision": "mixed_bfloat16"})

    def served(**inputs):
        return tf.saved_model.load(f"{tmp_path}/run/export/saved_model").signatures["serving_default"](**inputs)

    assert command("train", settings, tmp_path) == 0
    expected = served(inputs=(images / 255).astype("float32"))["outputs"].numpy()
    assert command("export", settings, tmp_path, "--set", "export.input=image_bytes") == 0
    assert served(image_bytes=tf.io.encode_png(images[..., None]))["outputs"].numpy() == pytest.approx(
        expected, abs=1e-2
    )
