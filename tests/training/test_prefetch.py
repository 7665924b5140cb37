"""Input that waits on the towers' devices. Logical CPUs stand in for the GPUs that it is meant for."""

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.runs import config, tensors
from towers.training import prefetch


def test_each_tower_gets_its_shard_of_every_full_batch():
    examples = tf.range(12, dtype=tf.int64)
    [shards] = prefetch.on_towers((examples,), 5, ["/cpu:1", "/cpu:2"])
    assert [(shard.device[-5:], shard.numpy().tolist()) for shard in shards] == [
        ("CPU:1", [[0, 1, 2], [5, 6, 7]]),
        ("CPU:2", [[3, 4], [8, 9]]),
    ]


@pytest.mark.quick(1)
@pytest.mark.parametrize("step", [{}, {"micro_batches": 2, "variable_mode": "replicated"}], ids=str)
def test_a_run_ends_with_the_same_bits(tmp_path, monkeypatch, step):
    """Three uneven towers, and a short batch at the end of each epoch."""
    sections = {"devices": {"count": 3}, "step": step, "train": {"batch_size": 7, "steps": 12, "checkpoint_every": 12}}
    towers.run(config(tmp_path / "plain", **sections))
    sent, send = [], prefetch.on_towers
    monkeypatch.setattr(prefetch, "is_worth_it", lambda devices: True)
    monkeypatch.setattr(prefetch, "on_towers", lambda *args: sent.append(1) or send(*args))

    towers.run(config(tmp_path / "prefetched", **sections))

    assert sent
    np.testing.assert_equal(tensors(tmp_path / "prefetched"), tensors(tmp_path / "plain"))
