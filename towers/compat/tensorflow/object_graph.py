"""The object graph inside a `tf.train.Checkpoint`, which has no public reader."""

from typing import Any

from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


def saved_objects(reader: Any) -> list[Any]:
    """The nodes, root first, each with `children` and `attributes`. A name-based checkpoint has none."""
    return list(TrackableObjectGraph.FromString(reader.get_tensor(_KEY)).nodes) if reader.has_tensor(_KEY) else []
