"""Data as it lies on people's disks: links, labels.txt, and several splits in one place."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.support.images import write_image_folder, write_tfrecord
from towers import TowersError
from towers.data.formats.arrays import read_npz
from towers.data.formats.class_names import read_labels
from towers.data.formats.image_folder import images_in, read_image_folder
from towers.data.formats.tfrecord import read_tfrecord
from towers.data.images import Pixels
from towers.data.options import DataOptions
from towers.data.sources import open_data


def stored(table):
    return table.read(tf.range(len(table), dtype=tf.int64)).numpy().tolist()


def test_linked_folders_are_read_once(tmp_path):
    root, store = Path(write_image_folder(tmp_path / "d", ("a", "a/real"), each=1)), tmp_path / "store"
    write_image_folder(store, ("x", "y"), each=1)
    links = {"a/more": store / "x", "a/latest": "real", "a/real/up": "..", "a/more/back": root / "a", "b": store / "y"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    table = read_image_folder(str(root))
    names = [f"{root}/{name}/0.jpg" for name in ("a", "a/more", "a/real", "b")]
    assert ([table.name_row(row) for row in range(len(table))], list(table.labels)) == (names, [0, 0, 0, 1])
    assert images_in(root) == names


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("blue", "../gone", r"a broken link: \.\./gone"),
        ("red/more", "gone", "a broken link"),
        ("red/9.jpg", "gone.jpg", "a broken link"),
        ("red/self", "self", "a broken link"),
        ("red/all", "..", "a link back to"),
        ("red/up", "../..", "a link back to"),
        ("all", ".", "a link back to"),
    ],
)
def test_a_link_that_leads_nowhere_or_to_every_class_is_named(tmp_path, link, target, message):
    root = write_image_folder(tmp_path / "d", each=1)
    Path(root, link).symlink_to(target)
    with pytest.raises(TowersError, match=f"d/{link} is {message}"):
        read_image_folder(root)


@pytest.mark.parametrize("name", ["a\nb", "a\r", "a\u2028b"])
def test_a_folders_name_of_two_lines_is_refused(tmp_path, name):
    with pytest.raises(TowersError, match=r"name 'a\\.*' holds a line break"):
        read_image_folder(write_image_folder(tmp_path, (name, "c"), each=1))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("# Flowers: 2\n\n0:daisy\n#1:tulip\n 1 : rose: red\n", ("daisy", "rose: red")),
        ("\n2:#\r0:daisy", ("daisy", "1", "#")),
        ("# Flowers\r\ndaisy \r\nC#\r\n\r\n", ("daisy", "C#")),
        ("\n", ()),
    ],
)
def test_labels_are_read_as_people_write_them(tmp_path, text, names):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.txt") == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ndaisy\nrose", "line 1: an empty line may or may not stand for a class"),
        ("daisy\n#rose\ntulip", "line 2: '#rose' may or may not"),
        ("0:a\n4000000000:c", "line 2: 4000000000 is past the limit of 1,000,000"),
        ("9" * 5000 + ":c", "line 1: 9+ is past the limit"),
        ("0:wild\nrose\n1:daisy", "line 2: 'rose' lacks a number"),
        ("0:a\n1:", "line 2: '1:' lacks a number or a name"),
        ("0:a\n0:b", "line 2: class 0 is both 'a' and 'b'"),
        ("wild\u2028rose\ndaisy", "line 1: .* holds a line break"),
    ],
    ids=lambda value: value[-20:],
)
def test_labels_that_could_shift_are_refused(tmp_path, text, message):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    with pytest.raises(TowersError, match=rf"labels\.txt, {message}"):
        read_labels(tmp_path / "labels.txt")


def write_shards(folder, names):
    for name in names.split():
        write_tfrecord(folder / name, [name.encode()], [0])


@pytest.mark.parametrize(
    ("train", "held_out", "unused"),
    [
        ("train-0 train-1", "validation-0 validation-1", ""),
        ("flowers_train_0.tfrecord", "flowers_val_0.tfrecord", "flowers_test_0.tfrecord"),
        ("test_set-train.tfrecord-0", "test_set-test.tfrecord-0", ""),
        ("flowersTrain0", "flowersTest0", ""),
        ("contest-0 more-0 train-0", "", ""),
        ("validation-0 validation-1", "", ""),
    ],
)
def test_each_split_of_a_folder_goes_to_its_use(tmp_path, train, held_out, unused):
    write_shards(tmp_path, f"{train} {held_out} {unused}")
    table = read_tfrecord(str(tmp_path))
    assert stored(table) == train.encode().split()
    assert (stored(table.held_out) if table.held_out else []) == held_out.encode().split()


def test_a_folder_of_unclear_splits_needs_a_pattern(tmp_path, caplog):
    write_shards(tmp_path, "extra-0 train-0 validation-0")
    with pytest.raises(TowersError, match=r"extra-0, train-0, validation-0.*a pattern each"):
        read_tfrecord(str(tmp_path))
    assert len(read_tfrecord(f"{tmp_path}/*")) == 3
    assert "several splits" in caplog.text
    (tmp_path / "train-1").symlink_to("gone")
    with pytest.raises(TowersError, match=r"Cannot read \S+train-1: No such file"):
        read_tfrecord(f"{tmp_path}/train-*")


def test_gzipped_records_are_read_in_any_order(tmp_path):
    files = [bytes([n]) * (n + 1) for n in range(8)]
    for shard in range(4):
        write_tfrecord(tmp_path / f"d-{shard}", files[2 * shard : 2 * shard + 2], [2 * shard, 2 * shard + 1])
    (tmp_path / "d-0").write_bytes(gzip.compress((tmp_path / "d-0").read_bytes()))
    records = [record.numpy() for record in tf.data.TFRecordDataset(str(tmp_path / "d-2"))]
    with tf.io.TFRecordWriter(str(tmp_path / "d-2"), "GZIP") as writer:
        for record in records:
            writer.write(record)
    table, rows = read_tfrecord(str(tmp_path)), [5, 0, 7, 4, 1, 2]
    assert list(table.read(tf.constant(rows, tf.int64)).numpy()) == [files[row] for row in rows]
    assert list(table.labels) == list(range(8))
    (tmp_path / "d-2").write_bytes((tmp_path / "d-2").read_bytes()[:-6])
    with pytest.raises(TowersError, match=r"d-2 as gzip.*cut short"):
        read_tfrecord(str(tmp_path))


def test_a_plain_record_whose_length_spells_gzips_mark_is_read(tmp_path):
    path, length = tmp_path / "d", 0x088B1F
    write_tfrecord(path, [bytes(length)], [0])
    image = bytes(2 * length + 16 - path.stat().st_size)
    write_tfrecord(path, [image], [0])
    assert path.read_bytes().startswith(b"\x1f\x8b\x08")
    assert len(read_tfrecord(str(path))) == 1


@pytest.mark.parametrize(
    ("names", "held_out"),
    [
        ("x_train y_train x_test y_test", [2]),
        ("X_train y_train X_test y_test X_val y_val", [4]),
        ("x_train y_train", None),
        ("x y x_test y_test", None),
    ],
)
def test_each_split_of_an_npz_goes_to_its_use(tmp_path, names, held_out):
    np.savez(tmp_path / "d.npz", **{name: [number] for number, name in enumerate(names.split())})
    table = read_npz(str(tmp_path / "d.npz"))
    assert (stored(table), list(table.labels)) == ([0], [1])
    assert (table.held_out and stored(table.held_out)) == held_out


def test_an_npz_like_mnists_is_evaluated_on_its_test_images(tmp_path):
    path, images = str(tmp_path / "mnist.npz"), np.zeros((5, 4, 4), np.uint8)
    np.savez(path, x_train=images[:3], y_train=[0, 1, 2], x_test=images[3:], y_test=[2, 0])
    for extra in ({}, {"eval": path}):
        data = open_data(DataOptions(format="npz", train=path, **extra), Pixels(), batch_size=4, seed=0)
        assert (list(data.train.labels), list(data.eval.labels)) == ([0, 1, 2], [2, 0])
    np.savez(path, x_train=images[:3], y_train=[0, 1, 2], x_test=images[3:])
    with pytest.raises(TowersError, match="needs both x_test and y_test"):
        read_npz(path)
