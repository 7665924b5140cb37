import keras
import numpy as np
import pytest
import tensorflow as tf

import towers


def network(classes=3, named=True):
    name = (lambda text: text) if named else (lambda text: None)
    layers = [
        keras.layers.Dense(4, name=name("body")),
        keras.layers.BatchNormalization(name=name("norm")),
        keras.layers.Dropout(0.5),
        keras.layers.Dense(classes, name=name("head")),
    ]
    model = keras.Sequential([keras.Input((2,)), *layers], name=name("net"))
    model.set_weights([np.random.default_rng().random(weight.shape) for weight in model.weights])
    return model


def save(model, folder, kind):
    if kind == "object":
        tf.train.Checkpoint(step=tf.Variable(1), model=model).save(folder / "ckpt")
        return folder
    if kind == "name":
        names, values = [weight.path for weight in model.weights], model.get_weights()
        tf.raw_ops.SaveV2(
            prefix=f"{folder}/model.ckpt-5", tensor_names=names, shape_and_slices=[""] * 8, tensors=values
        )
        return folder / "model.ckpt-5.index"
    (model.save if kind == ".keras" else model.save_weights)(folder / f"net{kind}")
    return folder / f"net{kind}"


@pytest.mark.parametrize("kind", ["name", "object", ".keras", ".weights.h5"])
@pytest.mark.parametrize("whole", [True, False], ids=["model", "list"])
def test_a_body_is_loaded_under_a_new_head(tmp_path, kind, whole):
    old, new = network(), network(classes=5)
    path, before = save(old, tmp_path, kind), new.get_weights()
    with pytest.raises(towers.TowersError, match=r"net/head/kernel is \(4, 3\) there and \(4, 5\) here"):
        towers.warm_start(new if whole else new.variables, path)
    np.testing.assert_equal(new.get_weights(), before)

    report = towers.warm_start(new if whole else new.variables, path, exclude=["head"])
    np.testing.assert_equal(new.get_weights(), old.get_weights()[:6] + before[6:])
    assert (len(report.loaded), report.excluded) == (6, ("net/head/kernel", "net/head/bias"))


@pytest.mark.parametrize("kind", ["object", ".weights.h5"])
def test_a_model_is_matched_by_structure_when_keras_numbered_its_layers(tmp_path, kind):
    old, new = network(named=False), network(named=False)
    towers.warm_start(new, save(old, tmp_path, kind))
    np.testing.assert_equal(new.get_weights(), old.get_weights())


def test_a_tf1_saver_is_read(tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(tf.compat.v1.get_variable("conv/weights", initializer=[1.0, 2.0]).initializer)
        path = tf.compat.v1.train.Saver().save(session, f"{tmp_path}/model.ckpt")
    variable, renamed = tf.Variable([0.0, 0.0], name="conv/weights"), tf.Variable([0.0, 0.0])
    towers.warm_start([variable], path)
    towers.warm_start({"conv/weights": renamed}, tmp_path)
    assert list(variable.numpy()) == list(renamed.numpy()) == [1, 2]


def test_mistakes_are_named(tmp_path):
    path = save(network(), tmp_path, "name")
    with pytest.raises(towers.TowersError, match=r"'net/haed' matches no variable\. Did you mean 'net/head'"):
        towers.warm_start(network(), path, ["net/haed"])
    with pytest.raises(towers.TowersError, match="no value for 1 of 1 variables: other"):
        towers.warm_start([tf.Variable(1.0, name="other")], path)
    for missing in ("nothing", "nothing.keras", "nothing.weights.h5"):
        with pytest.raises(towers.TowersError, match=f"Cannot read weights from .*{missing}"):
            towers.warm_start(network(), tmp_path / missing)
