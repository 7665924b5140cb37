"""A factory's strings and examples of different lengths."""

import numpy as np
import pytest
import tensorflow as tf

from towers import TowersError
from towers.data.geometry import Augmentation
from towers.data.images import Pixels, Preparation
from towers.data.shares import FULL_BATCH, Share
from towers.data.splits import Position
from towers.data.stream import StreamSplit

IDS, TAGS = [[1], [2, 3, 4], [5, 6]], [[1], [0, 1, 2], [2, 2]]
PADDED_IDS, PADDED_TAGS = [[1, 0, 0], [2, 3, 4], [5, 6, 0]], [[1, 0, 0], [0, 1, 2], [2, 2, 0]]
WEIGHTS = [[1, 0, 0], [1, 1, 1], [1, 1, 0]]


def first_batch(dataset, batched=False, share=FULL_BATCH):
    prepare = Preparation(False, None, Pixels(), Augmentation(), None)
    split = StreamSplit("data", dataset, prepare, True, 3, 0, batched, lambda: dataset)
    rows = next(next(split.blocks(Position(), share)).batches(3))
    assert all(map(tf.TensorSpec.is_compatible_with, tf.nest.flatten(split.spec), tf.nest.flatten(rows)))
    return tf.nest.map_structure(lambda leaf: leaf.numpy().tolist(), rows)


def slices(*parts):
    return tf.data.Dataset.from_tensor_slices(parts)


@pytest.mark.parametrize("kind", ["dense", "ragged", "batched"])
@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ([[0, 1, 0]], ([0, 1, 0],)),
        ([TAGS], (PADDED_TAGS, WEIGHTS)),
        ([TAGS, [2.0, 1.0, 3.0]], (PADDED_TAGS, [[2, 0, 0], [1, 1, 1], [3, 3, 0]])),
        ([TAGS, [[2.0], [1.0, 0.0, 4.0], [1.0, 1.0]]], (PADDED_TAGS, [[2, 0, 0], [1, 0, 4], [1, 1, 0]])),
    ],
    ids=["classes", "tags", "weighted rows", "weighted tags"],
)
def test_examples_are_padded_and_padded_labels_have_no_weight(kind, targets, expected):
    dataset = slices(*map(tf.ragged.constant, [IDS, *targets]))
    dataset = {"dense": dataset.map(lambda *row: row), "ragged": dataset, "batched": dataset.batch(3)}[kind]
    assert first_batch(dataset, kind == "batched") == (PADDED_IDS, *expected)


def test_a_worker_pads_to_the_global_batchs_longest_example():
    assert first_batch(slices(tf.ragged.constant(IDS), [0, 1, 0]), share=Share(1, 2)) == ([[5, 6, 0]], [0])


def test_texts_and_words_stay_text():
    dataset = slices(["a", "b c", "d"], [0, 1, 0]).map(lambda x, y: ({"text": x, "words": tf.strings.split(x)}, y))
    words = [[b"a", b""], [b"b", b"c"], [b"d", b""]]
    assert first_batch(dataset)[0] == {"text": [b"a", b"b c", b"d"], "words": words}


@pytest.mark.parametrize(
    "example",
    [lambda n: (tf.zeros([n, n, 3]), 0), lambda n: (np.float32(0), {"tags": tf.range(n)})],
    ids=["images", "labels without weights"],
)
def test_what_padding_would_falsify_is_refused(example):
    with pytest.raises(TowersError, match=r"different shapes.*data\.image_size.*padded_batch"):
        first_batch(tf.data.Dataset.range(1, 4).map(example))
