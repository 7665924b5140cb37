"""Small training runs, and what they leave behind."""

import json

import numpy as np
import tensorflow as tf

from towers import cli


def config(folder, **sections):
    """A config that trains in about a second. The keys given for `train` and `step` are added to its own."""
    train = {"batch_size": 8, "steps": 6, "log_every": 1, "checkpoint_every": 2, **sections.pop("train", {})}
    return {
        "model": {"name": "mlp", "args": {"hidden": [6]}},
        "data": {"name": "synthetic", "args": {"shape": [4, 4, 1], "num_classes": 3, "size": 32}},
        "devices": {"count": 2},
        "step": {"xla": False, **sections.pop("step", {})},
        "train": train,
        "output_dir": str(folder),
        **sections,
    }


def command(name, settings, folder, *flags):
    """Runs `towers NAME` on these settings, saved in `folder`, and returns its exit status."""
    (folder / "job.yaml").write_text(json.dumps(settings))
    return cli.main([name, "--config", str(folder / "job.yaml"), *flags])


def tensors(folder):
    """The newest checkpoint, read by TensorFlow alone."""
    reader = tf.train.load_checkpoint(tf.train.latest_checkpoint(f"{folder}/checkpoints"))
    names = reader.get_variable_to_shape_map().keys() - {"towers/state"}
    return {name: np.asarray(reader.get_tensor(name)) for name in sorted(names)}


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
