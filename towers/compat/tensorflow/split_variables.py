"""A variable that is sharded by rows over GPUs, and which Keras, optimizers and checkpoints take for an ordinary one.

Its own handle is a placeholder on the host, and holds no value. A step is traced with that handle, and the compiler
rewrites the ops on it into ops on the shards. All other code reads and writes the shards through the host, and uses the
handle only as the target of gradients. An op that does run on the handle fails.
"""

import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops, while_v2

from towers.compat.hooks import Hook
from towers.compat.tensorflow.graphs import is_being_compiled, is_being_saved, temporary_variable
from towers.compat.versions import TENSORFLOW
from towers.errors import TowersError

HOST = "/device:CPU:0"
_SETTINGS = ("name", "trainable", "constraint", "synchronization", "aggregation")
_WRITES = ("assign_", "scatter_", "batch_scatter_", "_strided_slice_assign")
_is_one_variable = contextvars.ContextVar("is_one_variable", default=False)
_by_handle: weakref.WeakValueDictionary[int, "SplitVariable"] = weakref.WeakValueDictionary()
_GRADIENT = "TowersReadOfSplitVariable"
_NOT_A_VARIABLE = "of a table that is split by rows: do this within towers.function"


@dataclasses.dataclass(frozen=True)
class RowSplit:
    """How a table of `rows` rows is sharded: one equal block for each of the `gpus`. The last may be shorter."""

    rows: int
    gpus: tuple[str, ...]

    @property
    def sizes(self) -> list[int]:
        return [min(self._block_size, self.rows - start) for start in range(0, self.rows, self._block_size)]

    @property
    def devices(self) -> tuple[str, ...]:
        return self.gpus[: len(self.sizes)]

    @property
    def _block_size(self) -> int:
        return -(-self.rows // len(self.gpus))

    def shard(self, full_value: tf.Tensor) -> list[tf.Tensor]:
        with tf.device(HOST):
            return tf.split(full_value, self.sizes)

    def shard_or_repeat(self, value: tf.Tensor) -> list[tf.Tensor]:
        """Shards an operand that has all the rows, or repeats one that has a single row and is broadcast."""
        with tf.device(HOST):
            is_one = tf.equal(tf.shape(value)[0], 1)
            repeated = tf.tile(value, [tf.where(is_one, len(self.sizes), 1), 1])
            return tf.split(repeated, tf.where(is_one, 1, self.sizes), num=len(self.sizes))

    def route(self, indices: tf.Tensor, items: tf.Tensor) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """For each shard, the indices that fall in it, counted from its start, and their items.

        An index that is out of range stays so, in the first shard or the last.
        """
        with tf.device(HOST):
            count, indices = len(self.sizes), tf.cast(indices, tf.int64)
            owners = tf.clip_by_value(indices // self._block_size, 0, count - 1)
            own, owners = indices - owners * self._block_size, tf.cast(owners, tf.int32)
            return list(zip(*(tf.dynamic_partition(each, owners, count) for each in (own, items)), strict=True))

    def gather(self, shards: Sequence[tf.Tensor], indices: tf.Tensor, take: Callable[..., tf.Tensor]) -> tf.Tensor:
        """Calls `take(shard, indices)` on each GPU. The rows are gathered on the current device."""
        width = shards[0].shape[1]
        with tf.device(HOST):
            shape = tf.concat([tf.shape(indices), [width]], 0)
            routed = self.route(tf.reshape(indices, [-1]), tf.range(tf.size(indices)))
        found = []
        for shard, device, (own, _) in zip(shards, self.devices, routed, strict=True):
            with tf.device(device):
                found.append(take(shard, own))
        rows = tf.dynamic_stitch([positions for _, positions in routed], found)
        rows.set_shape([indices.shape.num_elements(), width])
        return tf.ensure_shape(tf.reshape(rows, shape), indices.shape.concatenate([width]))


class SplitVariable(resource_variable_ops.UninitializedVariable):
    """Its `shards` are ordinary variables, one on each device of the `split`. Checkpoints do not list them."""

    def __init__(self, value: tf.Tensor, split: RowSplit, kwargs: dict[str, Any]) -> None:
        """`kwargs` are a variable creator's."""
        settings = {name: kwargs.get(name) for name in _SETTINGS}
        with tf.init_scope(), ops.colocate_with(None, ignore_existing=True), tf.device(None):
            with tf.device(HOST):
                super().__init__(shape=value.shape, dtype=value.dtype, **settings)
                self._handle: tf.Tensor = _unusable(self._handle)
            self.split, self.shards = split, list[tf.Variable]()
            for device, rows in zip(split.devices, split.shard(value), strict=True):
                with tf.device(device):
                    self.shards.append(resource_variable_ops.ResourceVariable(rows, trainable=False, name="rows"))
        _by_handle.update((id(each._handle), self) for each in (self, *self.shards))

    @classmethod
    def _variable_call(cls, *args: Any, **kwargs: Any) -> None:
        """Constructs the variable directly, without going through the variable creators."""

    def __tf_tracing_type__(self, context: Any) -> Any:
        return super().__tf_tracing_type__(context) if _is_one_variable.get() else _ThisTable(weakref.ref(self))

    def look_up(self, indices: tf.Tensor) -> tf.Tensor:
        """Only these rows leave their GPUs. No tape records it."""
        return self.split.gather(self.shards, indices, lambda shard, own: shard.sparse_read(own))

    def gathered(self) -> tf.Tensor:
        """The shards' values, concatenated on the host."""
        self._require_no_xla()
        values = []
        for shard in self.shards:
            with tf.device(shard.device):
                values.append(shard.value())
        with tf.device(HOST):
            return tf.concat(values, 0)

    def store(self, full_value: tf.Tensor) -> Any:
        self._require_no_xla()
        writes = []
        for shard, rows in zip(self.shards, self.split.shard(full_value), strict=True):
            with tf.device(shard.device):
                writes.append(shard.assign(rows, read_value=False))
        return None if tf.executing_eagerly() else tf.group(writes)

    def assign(self, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True) -> Any:
        if _uses_its_own_handle():
            return super().assign(value, use_locking, name, read_value)
        with tf.device(HOST):
            value = tf.convert_to_tensor(value, self.dtype)
            self.shape.assert_is_compatible_with(value.shape)
            written = self.store(value)
        return self if read_value else written

    def sparse_read(self, indices: Any, name: Any = None) -> tf.Tensor:
        if _uses_its_own_handle():
            return super().sparse_read(indices, name)
        with tf.device(HOST):
            return tf.gather(self.value(), indices, name=name)

    def gather_nd(self, indices: Any, name: Any = None) -> tf.Tensor:
        if _uses_its_own_handle():
            return super().gather_nd(indices, name)
        with tf.device(HOST):
            return tf.gather_nd(self.value(), indices, name=name)

    def read_value(self) -> tf.Tensor:
        with contextlib.nullcontext() if _uses_its_own_handle() else tf.device(HOST):
            return super().read_value()

    def is_initialized(self, name: Any = None) -> tf.Tensor:
        return tf.constant(True)

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        if _uses_its_own_handle():
            return super()._read_variable_op(no_copy)
        resource_variable_ops.variable_accessed(self)
        with record.stop_recording():
            full_value = self.gathered()
            if not tf.executing_eagerly():
                full_value = _as_read_from(full_value, tf.convert_to_tensor(self.handle))
        record.record_operation("ReadVariableOp", [full_value], [self.handle], lambda x: [x], lambda x: [x])
        return full_value

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        [value] = restored_tensors.values()
        return self.assign(value, read_value=False)

    def _require_no_xla(self) -> None:
        if is_being_compiled():
            raise TowersError(
                f"'{self.name.removesuffix(':0')}' is split by rows over several GPUs, and XLA compiles a function "
                "for one. Pass jit_compile=False, or run the model with towers.parallelize or towers.function."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class _ThisTable(tf.types.experimental.TraceType):
    """The type of an argument of a `tf.function`. A trace that has captured one table's shards serves no other."""

    table: weakref.ref[SplitVariable]

    def is_subtype_of(self, other: object) -> bool:
        return self == other

    def most_specific_common_supertype(self, others: Sequence[object]) -> "_ThisTable | None":
        return self if all(self == other for other in others) else None

    def placeholder_value(self, placeholder_context: Any) -> SplitVariable | None:
        return self.table()

    def to_tensors(self, value: SplitVariable) -> list[tf.Tensor]:
        resource_variable_ops.variable_accessed(value)
        return [value.handle]

    def flatten(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([], tf.resource)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ThisTable) and self.table() is other.table()

    def __hash__(self) -> int:
        return 0


def _unusable(handle: tf.Tensor) -> tf.Tensor:
    """A resource that passes for `handle` in a trace, but on which every variable op fails.

    An empty variable would be read and written without an error. This resource's name is advice, which TensorFlow's
    error quotes.
    """
    if not tf.executing_eagerly():
        return handle
    other = tf.raw_ops.MutexV2(shared_name=_NOT_A_VARIABLE)
    other._handle_data = handle._handle_data
    vars(other).update(vars(handle))
    return other


def _as_read_from(full_value: tf.Tensor, handle: tf.Tensor) -> tf.Tensor:
    """`full_value`, whose gradient goes to `handle`. What a tape has recorded does not reach beyond its own graph.

    `tf.custom_gradient` would hand the handle on, and its gradient would then ask it for its shape.
    """
    first = tf.function(lambda full_value, _: full_value, autograph=False).get_concrete_function(full_value, handle)
    with tf.device(HOST), tf.compat.v1.get_default_graph().gradient_override_map({"PartitionedCall": _GRADIENT}):
        [result] = tf.raw_ops.PartitionedCall(args=[full_value, handle], Tout=[full_value.dtype], f=first)
    result.set_shape(full_value.shape)
    return result


@tf.RegisterGradient(_GRADIENT)
def _to_the_handle(op: tf.Operation, gradient: Any) -> tuple[None, Any]:
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        if isinstance(graph, while_v2._WhileBodyGradFuncGraph):  # It too would ask the handle for its shape.
            raise TowersError(
                "Outside a step of towers, no gradient can be taken through a loop that reads a table which is split "
                "by rows. Look its rows up before the loop, or use towers.function."
            )
        graph = graph.outer_graph
    return None, gradient


def _through_the_host(write: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(write)
    def method(table: SplitVariable, /, *args: Any, **kwargs: Any) -> Any:
        if _uses_its_own_handle():
            return write(table, *args, **kwargs)
        with tf.device(HOST):
            handle = temporary_variable(table.gathered())
            full_value = resource_variable_ops.BaseResourceVariable(shape=table.shape, dtype=table.dtype, handle=handle)
            write(full_value, *args, **kwargs)
            table.store(full_value.value())
        return table

    return method


for _name, _write in vars(resource_variable_ops.BaseResourceVariable).items():
    if _name.startswith(_WRITES):
        setattr(SplitVariable, _name, _through_the_host(_write))


def split_like(variable: tf.Variable) -> contextlib.AbstractContextManager[None]:
    """If `variable` is split, variables of its shape that are created inside the block are split in the same way."""

    def create_alike(create: Callable[..., tf.Variable], /, **kwargs: Any) -> tf.Variable:
        value = first_value(kwargs)
        if value.shape == variable.shape:
            return SplitVariable(value, variable.split, kwargs)
        return create(**kwargs | {"initial_value": lambda: value})

    return tf.variable_creator_scope(create_alike) if isinstance(variable, SplitVariable) else contextlib.nullcontext()


def first_value(kwargs: dict[str, Any]) -> tf.Tensor:
    """The initial value of the variable that a creator's arguments describe, made on the host."""
    with tf.init_scope(), tf.device(None), tf.device(HOST):
        value = kwargs["initial_value"]
        value = value() if callable(value) else value
        return tf.convert_to_tensor(getattr(value, "wrapped_value", value), kwargs.get("dtype"))


def _trace_a_function() -> None:
    with tf.Graph().as_default():
        tf.function(lambda: None, autograph=False).get_concrete_function()


_FIND_TRACE, _KEEP_TRACE = (
    Hook(
        "Splitting a table by rows",
        TENSORFLOW,
        f"tensorflow.core.function.polymorphism.function_cache:FunctionCache.{name}",
        _trace_a_function,
    )
    for name in ("lookup", "add")
)


@contextlib.contextmanager
def as_one_variable() -> Iterator[None]:
    """What is traced inside the block uses a split variable's own handle, and must be rewritten or saved to run.

    So a `tf.function` that uses one keeps those traces apart from its others.
    """

    def apart(context: Any) -> Any:
        return context._replace(context=(context.context, as_one_variable))

    def uses_a_table(trace: Any) -> bool:
        return any(id(tensor) in _by_handle for tensor in trace.graph.external_captures)

    def find(lookup: Any, cache: Any, signature: Any, context: Any) -> Any:
        shared = lookup(cache, signature, context)
        return lookup(cache, signature, apart(context)) if shared is None or uses_a_table(shared) else shared

    def keep(add: Any, cache: Any, trace: Any, context: Any) -> None:
        add(cache, trace, apart(context) if uses_a_table(trace) else context)

    if _is_one_variable.get():
        yield
        return
    token = _is_one_variable.set(True)
    try:
        with _FIND_TRACE.using(find), _KEEP_TRACE.using(keep):
            yield
    finally:
        _is_one_variable.reset(token)


def _uses_its_own_handle() -> bool:
    return tf.inside_function() and (_is_one_variable.get() or is_being_saved())


def table_of_shard(handle: Any) -> SplitVariable | None:
    """The split variable that has a shard with this handle, if any."""
    table = _by_handle.get(id(handle))
    return None if table is None or table._handle is handle else table


def shards_of(variable: tf.Variable) -> list[tf.Variable]:
    """The variables that hold this one's values."""
    return list(variable.shards) if isinstance(variable, SplitVariable) else [variable]
