import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.runs import command, config
from towers.training.config.reading import load_config
from towers.training.opening import open_job

X = np.random.default_rng(0).normal(size=(24, 3)).astype("f")


def rows(split, last, weight=1):
    """Only the last example has the label `last` and this weight."""
    labels, weights = np.float32([0, 1] * 11 + [0, last]), np.float32([1] * 23 + [weight])
    return tf.data.Dataset.from_tensor_slices((X, labels, weights))


def settings_for(folder, data):
    return config(folder / "run", data=data, loss={"name": "binary_cross_entropy"}, train={"steps": 3})


def arrays(folder, name, pair):
    np.savez(folder / name, x=X, y=np.resize(pair, len(X)))
    return str(folder / name)


@pytest.mark.parametrize(("pair", "wrong"), [((1, 2), "2"), ((-1, 1), "-1"), ((0.0, 255.0), "255")])
@pytest.mark.parametrize("split", ["train", "eval"])
def test_stored_labels_beyond_0_and_1_are_refused_before_any_training(pair, wrong, split, tmp_path, capsys):
    fine = arrays(tmp_path, "fine.npz", np.array([0, 1], type(pair[0])))
    data = {"format": "npz", "train": fine, "eval": fine, split: arrays(tmp_path, "wrong.npz", pair)}
    assert command("train", settings_for(tmp_path, data), tmp_path) == 2
    assert f"wrong.npz has the label {wrong}, but binary_cross_entropy" in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("pair", [(1, 2), (-1, 1)])
def test_a_tables_labels_beyond_0_and_1_are_refused(pair, tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{row / 7},{pair[row % 2]}\n" for row in range(8)))
    with pytest.raises(towers.TowersError, match=r"t\.csv.* has the label .*takes 0 for no and 1 for yes"):
        towers.run(settings_for(tmp_path, {"format": "table", "train": str(tmp_path / "t.csv"), "label": "y"}))


def test_a_factorys_label_is_refused_when_it_comes(tmp_path):
    with pytest.raises(towers.TowersError, match="'train' data has the label 2, but binary_cross_entropy"):
        towers.run(settings_for(tmp_path, {"factory": f"{__file__}:rows", "args": {"last": 2}}))


@pytest.mark.parametrize("args", [{"last": 0.3}, {"last": -1, "weight": 0}])
def test_a_probability_and_a_label_without_weight_are_taken(args, tmp_path):
    settings = settings_for(tmp_path, {"factory": f"{__file__}:rows", "args": args})
    job = open_job(load_config(settings, ["train.batch_size=24"]))
    assert job.data.train.sample().tensors[1][-1] == np.float32(args["last"])
