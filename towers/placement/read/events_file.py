"""Finds the graph in TensorBoard's events files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf
from google.protobuf import message

from towers.compat.tensorflow.registry import GraphDef, MetaGraphDef
from towers.errors import TowersError


def events_files(path: Path) -> list[Path]:
    """This events file, or those in this folder, newest first."""
    files = path.glob("*tfevents*") if path.is_dir() else [path]
    return sorted((file for file in files if "tfevents" in file.name and file.is_file()), reverse=True)


def read_events(files: list[Path]) -> tuple[Path, GraphDef]:
    """The last graph in the first of these files that has one."""
    for file in files:
        graph = None
        # A run that is still going, or was killed, leaves half a record at the end.
        with contextlib.suppress(tf.errors.OpError, message.DecodeError):
            for graph in _graphs(file):  # noqa: B007
                pass
        if graph is not None:
            return file, graph
    raise TowersError(
        f"{files[0]} is an events file, but holds no graph, or is cut short before it. "
        "Write one with tf.summary.graph or FileWriter(logdir, graph), or give the saved model."
    )


def _graphs(file: Path) -> Iterator[GraphDef]:
    for event in tf.compat.v1.train.summary_iterator(str(file)):
        if event.graph_def:
            yield GraphDef.FromString(event.graph_def)
        if event.meta_graph_def:
            yield MetaGraphDef.FromString(event.meta_graph_def).graph_def
        for value in event.summary.value:
            if value.metadata.plugin_data.plugin_name.startswith("graph_run_metadata"):
                traced = tf.compat.v1.RunMetadata.FromString(b"".join(value.tensor.string_val))
                yield from (function.pre_optimization_graph for function in traced.function_graphs)
