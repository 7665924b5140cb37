"""The trainer's step as a graph, for GPUs that need not be there."""

from typing import Any

import tensorflow as tf

from towers.data.sources import Data
from towers.training.config.schema import Config
from towers.training.job import build_job, count_classes, load_data
from towers.training.learner import Learner


def step_graph(config: Config, gpus: int, data: Data | None = None) -> tuple[Any, Learner]:
    """The `GraphDef` of one training step on /gpu:0 to /gpu:N-1, fed from the CPU, and the learner that made it."""
    data, size = data or load_data(config), config.train.batch_size
    spec = data.train.spec
    if config.model.name and "num_classes" not in config.model.args:
        count_classes(config, data)  # Reads a factory's labels now, which cannot be done in a graph.
    total_steps = config.train.steps or (config.train.epochs or 1) * data.train.batches_per_epoch()
    with tf.Graph().as_default() as graph:
        job = build_job(config, [f"/gpu:{index}" for index in range(gpus)] or ["/cpu:0"], data)
        with tf.device("/cpu:0"):
            batch = tf.nest.map_structure(
                lambda leaf: tf.compat.v1.placeholder(leaf.dtype, [size, *leaf.shape[1:]], "batch"), spec
            )
        learner = Learner(job, total_steps)
        learner.step(*batch)
    return graph.as_graph_def(add_shapes=True), learner
