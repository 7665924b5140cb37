"""The workers' shares, put side by side, are one process's batches."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from towers.data.images import Pixels
from towers.data.options import DataOptions
from towers.data.shares import Share
from towers.data.sources import open_data
from towers.data.splits import Position

FACTORY = """
import tensorflow as tf

def rows(split, batched=False, uneven=False):
    data = tf.data.Dataset.range(11).shuffle(11, seed=0)
    side = (lambda n: 6 + n % 3) if uneven else (lambda n: 8)
    data = data.map(lambda n: (tf.cast(tf.fill([side(n), 8, 3], n), tf.uint8), n))
    return data.batch(5) if batched else data
"""


def test_a_share_is_its_towers_shards():
    for size, workers, towers in itertools.product(range(14), (1, 2, 3), (1, 2, 4)):
        expected = np.array_split(np.arange(size), workers * towers)
        for index in range(workers):
            span = Share(index, workers, towers).of(size)
            own = np.concatenate(expected[index * towers : (index + 1) * towers])
            assert list(range(span.offset, span.offset + span.size)) == list(own)


@pytest.fixture(params=["files", "stream", "batched", "uneven"])
def options(request, tmp_path):
    if request.param == "files":
        for number in range(11):
            image = np.random.default_rng(number).integers(0, 255, (9, 9, 3), np.uint8)
            tf.io.write_file(str(tmp_path / str(number % 2) / f"{number}.png"), tf.io.encode_png(image))
        return DataOptions(format="image_folder", train=str(tmp_path), image_size=4)
    (tmp_path / "data.py").write_text(FACTORY)
    args = {} if request.param == "stream" else {request.param: True}
    return DataOptions(factory=f"{tmp_path / 'data.py'}:rows", args=args, batched="batched" in args, image_size=4)


@pytest.mark.quick(1)
def test_the_shares_make_up_each_batch(options):
    def batches(share):
        blocks = open_data(options, Pixels(), 5, 0).train.blocks(Position(), share)
        return list(itertools.islice((batch for block in blocks for batch in block.batches(5)), 4))

    global_batches, shares = batches(Share()), [batches(Share(index, 2, 2)) for index in range(2)]
    assert [[len(batch[1]) for batch in share] for share in shares] == [[3, 3, 1, 3], [2, 2, 0, 2]]
    for expected, *of_workers in zip(global_batches, *shares, strict=True):
        for leaf, *pieces in zip(expected, *of_workers, strict=True):
            np.testing.assert_array_equal(np.concatenate(pieces), leaf)
