"""TensorFlow's op and kernel registries, and the protocol buffers that describe a saved graph."""

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.kernel_def_pb2 import KernelDef, KernelList
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.core.framework.types_pb2 import DataType
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.util.event_pb2 import Event
from tensorflow.python.framework.kernels import get_all_registered_kernels, get_registered_kernels_for_op
from tensorflow.python.framework.op_def_registry import get as find_op

__all__ = [
    "AttrValue",
    "DataType",
    "Event",
    "FunctionDef",
    "GraphDef",
    "KernelDef",
    "KernelList",
    "MetaGraphDef",
    "NodeDef",
    "OpDef",
    "SavedModel",
    "find_op",
    "get_all_registered_kernels",
    "get_registered_kernels_for_op",
]
