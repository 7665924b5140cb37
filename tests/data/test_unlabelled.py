"""What `towers predict` reads is prepared exactly as the evaluation's examples are."""

import numpy as np
import pytest

from tests.support.images import write_image_folder
from towers import TowersError
from towers.data.images import Pixels
from towers.data.options import DataOptions
from towers.data.sources import open_data
from towers.data.splits import Position
from towers.data.unlabelled import read_unlabelled

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 4, 4), np.uint8)


def inputs(split):
    return np.concatenate([block.tensors[0] for block in split.blocks(Position())])


def read(path, **options):
    """The inputs and their names, and the training's data."""
    options = DataOptions(**options, eval=options["train"])
    data = open_data(options, Pixels(), 2, 0)
    split, names = read_unlabelled(str(path), options, data)
    return inputs(split), list(names), data


def test_a_tables_columns_are_found_by_name_and_read_as_in_training(tmp_path):
    (tmp_path / "train.csv").write_text("code;y\nA1;a\nB2;b\n")
    (tmp_path / "new.csv").write_text("note;code\n;007\n\n;12\nx;3\n")
    options = {"format": "table", "train": f"{tmp_path}/train.csv", "label": "y", "args": {"delimiter": ";"}}
    found, names, _ = read(tmp_path / "new.csv", **options)
    assert (list(found), names) == ([b"007", b"12", b"3"], ["0", "1", "2"])
    with pytest.raises(TowersError, match="is a folder, but the model was trained on the columns code"):
        read(tmp_path, **options)


@pytest.mark.slow
def test_images_come_in_the_order_of_their_paths(tmp_path):
    folder = write_image_folder(tmp_path, ("b", "a"), each=1)
    found, names, data = read(folder, format="image_folder", train=folder, image_size=4, args={"flip": True})
    assert names == ["a/0.jpg", "b/0.jpg"]
    np.testing.assert_array_equal(found, inputs(data.eval))


@pytest.mark.parametrize("name", ["new.npy", "train.npz"])
def test_arrays_are_scaled_as_in_training(tmp_path, name):
    np.savez(tmp_path / "train.npz", x=PIXELS, y=[0, 1, 0])
    np.save(tmp_path / "new.npy", PIXELS)
    np.testing.assert_allclose(
        read(tmp_path / name, format="npz", train=f"{tmp_path}/train.npz")[0], PIXELS / 255, 1e-6
    )


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (PIXELS / 255, r"examples of float64 \(4, 4\), but the model was trained on examples of uint8 \(4, 4\)"),
        (PIXELS[0], r"examples of uint8 \(4,\), but"),
        (PIXELS[:0], "has no examples"),
        (np.array([{}]), "Cannot read .*new.npy"),
    ],
    ids=["scaled", "one example", "none", "pickled"],
)
def test_arrays_that_are_unlike_the_trainings_are_refused(tmp_path, array, message):
    np.savez(tmp_path / "train.npz", x=PIXELS, y=[0, 1, 0])
    np.save(tmp_path / "new.npy", array)
    with pytest.raises(TowersError, match=message):
        read(tmp_path / "new.npy", format="npz", train=f"{tmp_path}/train.npz")
