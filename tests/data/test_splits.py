import itertools

import numpy as np
import pytest

from towers import TowersError
from towers.data.images import Pixels
from towers.data.options import DataOptions
from towers.data.sources import open_data
from towers.data.splits import Position

USER_CODE = """
import keras, numpy as np, tensorflow as tf

def numbers(split, count=23, batch=0):
    images = np.arange(count * 16, dtype="float32").reshape(count, 4, 4, 1) / 2
    dataset = tf.data.Dataset.from_tensor_slices((images, np.arange(count))).shuffle(count)
    return dataset.batch(batch) if batch else dataset.filter(lambda image, label: True)

def endless(split):
    return numbers(split, count=7).repeat() if split == "train" else None

def uneven(split):
    return numbers(split).map(lambda image, label: (image[: 3 + label % 2], label))

contrast = keras.layers.RandomContrast(0.5)

def jitter(image, training):
    if not training:
        return image
    image = tf.image.random_crop(tf.image.random_flip_left_right(tf.cast(image, tf.float32)), (3, 3, 1))
    if tf.random.uniform([]) < 0.5:
        image += tf.random.normal(tf.shape(image))
    return contrast(image, training=True)
"""


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "user.py").write_text(USER_CODE)
    np.savez(tmp_path / "d.npz", x=np.random.default_rng(0).integers(0, 255, (23, 4, 4, 1), np.uint8), y=np.arange(23))
    npz = {"format": "npz", "train": f"{tmp_path}/d.npz", "eval": f"{tmp_path}/d.npz"}
    factory, jitter = {"factory": f"{tmp_path}/user.py:numbers"}, {"preprocess": f"{tmp_path}/user.py:jitter"}
    return {
        "plain": npz,
        "augmented": {**npz, "args": {"flip": True, "shift": 1, "crop": 0.5}},
        "preprocessed": {**npz, **jitter},
        "factory": {**factory, **jitter},
        "uneven": {"factory": f"{tmp_path}/user.py:uneven", **jitter, "image_size": 2},
        "batched": {**factory, **jitter, "args": {"batch": 5}, "batched": True},
    }


def batches(options, start, count, seed=0):
    split = open_data(DataOptions(**options), Pixels(), 5, seed).train
    split.sample()
    return list(itertools.islice((batch for block in split.blocks(start) for batch in block.batches(5)), count))


@pytest.mark.quick(1)
@pytest.mark.parametrize("kind", ["augmented", "preprocessed", "factory", "uneven", "batched"])
def test_a_batch_depends_only_on_the_seed_and_its_position(sources, kind):
    whole = batches(sources[kind], Position(), 15)
    resumed = batches(sources[kind], Position(1, 2 if kind == "batched" else 10), 8)
    np.testing.assert_equal(*([[np.array(leaf) for leaf in batch] for batch in run] for run in (resumed, whole[7:])))

    epochs = [[np.concatenate(part) for part in zip(*whole[at : at + 5], strict=True)] for at in (0, 5)]
    assert [len(batch[1]) for batch in whole[:5]] == [5, 5, 5, 5, 3]
    assert sorted(epochs[0][1]) == sorted(epochs[1][1]) == list(range(23))
    assert list(epochs[0][1]) != list(epochs[1][1])
    first, second = (images[np.argsort(labels)] for images, labels in epochs)
    assert (first != second).any(axis=(1, 2, 3)).mean() > 0.8


@pytest.mark.slow
def test_an_endless_shuffle_resumes_whatever_was_read_before(sources):
    options = {"factory": sources["factory"]["factory"].replace(":numbers", ":endless")}
    whole = batches(options, Position(), 8)
    split = open_data(DataOptions(**options), Pixels(), 5, 0).train
    assert set(split.labels) == set(range(7))
    resumed = next(split.blocks(Position(0, 25))).tensors[1][:15]
    assert list(resumed) == [label for batch in whole[5:] for label in batch[1]]


@pytest.mark.parametrize("kind", ["factory", "batched"])
def test_workers_can_tell_that_their_factories_differ_in_order(sources, kind):
    splits = (open_data(DataOptions(**sources[kind]), Pixels(), 5, seed).train for seed in (0, 0, 1))
    first, again, other = (split.order_checksum() for split in splits)
    assert first == again != other


def test_the_seed_changes_the_order(sources):
    first, second = (list(batches(sources["plain"], Position(), 1, seed)[0][1]) for seed in (0, 1))
    assert first != second


def test_flips_and_shifts_are_those_of_numpy(sources):
    stored = np.load(sources["plain"]["train"])["x"] / 255
    seen = set()
    for images, labels in batches({**sources["plain"], "args": {"flip": True, "shift": 1}}, Position(), 40):
        for image, label in zip(images.numpy(), labels.numpy(), strict=True):
            padded = np.pad(stored[label], ((1, 1), (1, 1), (0, 0)), "edge")
            ways = itertools.product(range(3), range(3), (1, -1))
            (way,) = [(y, x, s) for y, x, s in ways if np.allclose(padded[y : y + 4, x : x + 4][:, ::s], image)]
            seen.add(way)
    assert len(seen) == 18


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("return [1]", "Return a tf.data.Dataset"),
        ("return tf.data.Dataset.range(3)", r"Yield \(inputs, labels\)"),
        ("return tf.data.Dataset.from_tensors((1, 2)).repeat()", "never ends"),
        ("return tf.data.Dataset.from_tensors((1, 2)).take(0)", "has no examples"),
        ("return {}['key']", r"KeyError: 'key' \(.*bad\.py, line 3\)"),
        ("return (", "could not be imported: SyntaxError"),
    ],
)
def test_a_bad_factory_is_explained(tmp_path, code, message):
    (tmp_path / "bad.py").write_text(f"import tensorflow as tf\ndef make(split):\n    {code}\n")
    with pytest.raises(TowersError, match=message):
        batches({"factory": f"{tmp_path}/bad.py:make"}, Position(), 1)
