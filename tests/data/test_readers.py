import gzip
import unicodedata

import numpy as np
import pytest
import tensorflow as tf

from tests.support.images import picture, write_image_folder, write_tfrecord
from towers import TowersError
from towers.data.images import Pixels
from towers.data.options import DataOptions
from towers.data.sources import open_data
from towers.data.splits import Position


def opened(**options):
    return open_data(DataOptions(**options), Pixels(), batch_size=4, seed=0)


def everything(split):
    blocks = [block.tensors for block in split.blocks(Position())]
    return [np.concatenate(part) for part in zip(*blocks, strict=True)]


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def test_digits_are_split_in_two():
    data = opened(name="digits")
    inputs, labels = everything(data.eval)
    assert (len(data.train.table), inputs.shape, inputs.max()) == (1437, (360, 8, 8, 1), 1)
    assert set(labels) == set(range(10))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_is_read_packed_or_not(tmp_path, pack):
    images, labels = np.arange(5 * 6, dtype=np.uint8).reshape(5, 2, 3), np.arange(5, dtype=np.uint8)
    path = tmp_path / "t-images-idx3-ubyte.gz"
    path.write_bytes(pack(idx(images)))
    with pytest.raises(TowersError, match="there is no t-labels-idx1-ubyte"):
        opened(format="idx", train=str(path))
    (tmp_path / "t-labels-idx1-ubyte").write_bytes(idx(labels))
    found = everything(opened(format="idx", train=str(path), eval=str(path)).eval)
    np.testing.assert_allclose(found[0], images[..., None] / 255, rtol=1e-6)
    assert list(found[1]) == list(labels)
    path.write_bytes(pack(idx(images))[:-9])
    with pytest.raises(TowersError, match=r"Cannot read .*t-images"):
        opened(format="idx", train=str(path))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((3, 2)), "y": np.ones(4)}, "3 inputs but 4 labels"),
        ({"images": np.ones(3), "y": np.ones(3)}, "holds images, y"),
        ({"x": np.ones((1, 2)), "y": np.array(["cat"])}, "Store numbers"),
        ({"x": np.array([None]), "y": np.ones(1)}, "Save numbers"),
        ({"x": np.ones((0, 2)), "y": np.ones(0)}, "no examples"),
    ],
)
def test_a_bad_npz_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(TowersError, match=rf"d\.npz.*{message}"):
        opened(format="npz", train=str(tmp_path / "d.npz"))


def test_an_image_folder_as_people_have_it(tmp_path):
    write_image_folder(tmp_path / "train", ("thé", "café"), each=1)
    folder = tmp_path / "eval"
    write_image_folder(folder, [unicodedata.normalize("NFD", name) for name in ("thé", "café")], each=1)
    coffee = folder / unicodedata.normalize("NFD", "café")
    grey, rgba = np.full((5, 7, 1), 51, np.uint8), np.full((9, 9, 4), 255, np.uint8)
    (coffee / "more").mkdir()
    (coffee / "A.JPG").write_bytes(tf.io.encode_png(grey).numpy())
    (coffee / "more" / "b.Png").write_bytes(tf.io.encode_png(rgba).numpy())
    for junk in (coffee / "._0.jpg", coffee / "Thumbs.db", folder / ".DS_Store", folder / "LICENSE.txt"):
        junk.write_text("junk")
    (folder / ".ipynb_checkpoints").mkdir()
    data = opened(format="image_folder", train=str(tmp_path / "train"), eval=str(folder), image_size=8)
    inputs, labels = everything(data.eval)
    assert (data.class_names, list(labels), inputs.shape) == (("café", "thé"), [0, 0, 0, 1], (4, 8, 8, 3))
    np.testing.assert_allclose(inputs[1], 0.2, rtol=1e-5)
    np.testing.assert_allclose(inputs[2], 1.0, rtol=1e-5)


def test_a_bad_image_folder_is_named(tmp_path):
    train, other = write_image_folder(tmp_path / "a"), write_image_folder(tmp_path / "b", ("red", "blue"))
    with pytest.raises(TowersError, match=r"a has green; only .*b has blue"):
        opened(format="image_folder", train=train, eval=other, image_size=8)
    with pytest.raises(TowersError, match=r"Set data\.image_size"):
        opened(format="image_folder", train=train, eval=train)
    broken = tmp_path / "a" / "red" / "3.jpg"
    for content in (broken.read_bytes()[:300], b"", b"<html>"):
        broken.write_bytes(content)
        with pytest.raises(TowersError, match=r"^Cannot read \S+/red/3\.jpg: [^\n]+$"):
            everything(opened(format="image_folder", train=train, eval=train, image_size=8).eval)
    (tmp_path / "a" / "pink").mkdir()
    with pytest.raises(TowersError, match="for the classes pink"):
        opened(format="image_folder", train=train, image_size=8)


def test_records_are_read_from_every_shard(tmp_path):
    pixels = [picture(number, number, (6, 6)) for number in range(7)]
    files = [tf.io.encode_png(image).numpy() for image in pixels]
    for name, rows in (("d-0", range(3)), ("d-1", []), ("d-2", range(3, 7))):
        write_tfrecord(tmp_path / name, [files[row] for row in rows], [row % 2 for row in rows])
    (tmp_path / "labels.txt").write_bytes("\ufeff1:rosé\r\n0:daisy\r\n\r\n".encode())
    data = opened(format="tfrecord", train=str(tmp_path), eval=str(tmp_path / "d-*"), image_size=6)
    inputs, labels = everything(data.eval)
    np.testing.assert_allclose(inputs, np.array(pixels) / 255, atol=1e-6)
    assert (list(labels), data.class_names) == ([0, 1, 0, 1, 0, 1, 0], ("daisy", "rosé"))


def test_a_bad_record_is_named_by_its_file(tmp_path):
    path, good = tmp_path / "d.tfrecord", tf.io.encode_png(picture(0, 0)).numpy()
    options = {"format": "tfrecord", "train": str(path), "eval": str(path), "image_size": 6}
    write_tfrecord(path, [good, good, b"no image"], [0, 1, 0])
    with pytest.raises(TowersError, match=r"d\.tfrecord, record 2"):
        everything(opened(**options).eval)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(TowersError, match=r"Cannot read .*d\.tfrecord: truncated"):
        opened(**options)
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(tf.train.Example().SerializeToString())
    with pytest.raises(TowersError, match=r"d\.tfrecord has a record that is not"):
        opened(**options)
