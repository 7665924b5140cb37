"""Seeded random graphs that try every placement rule: variables, strings, colocation, wildcards, calls and loops."""

import contextlib
import random

import tensorflow as tf

v1 = tf.compat.v1
_USUAL = ["/gpu:0", "/gpu:1", "/cpu:0", "/device:GPU:*", "/device:CPU:*", "/job:localhost", "/device:GPU:1"]
_ABSENT = ["/gpu:2", "/cpu:1", "/job:localhost/replica:0/task:0/device:GPU:3", "/device:TPU:0"]


def random_graph(seed):
    """A graph with no devices yet."""
    with tf.Graph().as_default() as graph:
        _Builder(random.Random(seed), [v1.placeholder(tf.float32, [])], [], depth=0).grow(8)
    return graph.as_graph_def()


def with_random_devices(graph_def, seed):
    """A copy with devices and `_class` attributes scattered over it, function bodies included."""
    rng = random.Random(seed)
    copy = v1.GraphDef.FromString(graph_def.SerializeToString())
    pinned, colocated = rng.choice([0.02, 0.1, 0.3, 0.9]), rng.choice([0, 0.03, 0.15])
    devices = _USUAL + _ABSENT * (rng.random() < 0.2) + ["/job:ps/task:0"] * (rng.random() < 0.05)
    by_age = sorted(copy.library.function, key=lambda function: int(function.signature.name.rpartition("_")[2]))
    for nodes in [copy.node, *(function.node_def for function in by_age)]:
        for node in nodes:
            node.device = rng.choice(devices) if rng.random() < pinned else ""
            if rng.random() < colocated:
                node.attr["_class"].list.s.append(f"loc:@{rng.choice(nodes).name}".encode())
    return copy


class _Builder:
    def __init__(self, rng, values, variables, depth):
        self.rng, self.values, self.variables, self.depth = rng, list(values), list(variables), depth

    def grow(self, count):
        moves = [self.arithmetic, self.arithmetic, self.metadata, self.strings, self.use_variable, self.use_variable]
        moves += [self.tensor_list, self.unusual_kernel]
        moves += [self.call, self.cond, self.case, self.loop] * (self.depth < 2)
        moves += [self.variable, self.variable, self.variable, self.dataset, self.old_control_flow] * (self.depth == 0)
        for _ in range(count):
            wait = self.rng.random() < 0.15 and self.values[-1].graph is v1.get_default_graph()
            with tf.control_dependencies([self.values[-1]]) if wait else contextlib.nullcontext():
                self.values.append(tf.cast(self.rng.choice(moves)(), tf.float32))
        return self.values[-1]

    def pick(self):
        return self.rng.choice(self.values)

    def inner(self, *arguments):
        variables = [variable for variable in self.variables if hasattr(variable, "handle")]
        return _Builder(self.rng, [self.pick(), *arguments], variables, self.depth + 1).grow(2) + 1

    def arithmetic(self):
        dtype = self.rng.choice([tf.float32, tf.int32, tf.int64, tf.int16])
        op = self.rng.choice([tf.add, tf.maximum, tf.math.floormod, lambda a, _: tf.identity(tf.identity(a))])
        return op(tf.cast(self.pick(), dtype), tf.cast(self.rng.choice([self.pick(), 2]), dtype))

    def metadata(self):
        return self.rng.choice([tf.raw_ops.Size, tf.raw_ops.Rank, tf.raw_ops.Identity])(input=self.pick())

    def strings(self):
        return tf.strings.length(tf.identity(tf.strings.as_string(self.pick())))

    def unusual_kernel(self):
        """One that only a GPU has, or one that prefers the CPU."""
        if self.rng.random() < 0.3:
            return tf.raw_ops.NcclAllReduce(input=self.pick(), reduction="sum", num_devices=1, shared_name="sum")
        return tf.raw_ops.OptionalHasValue(optional=tf.identity(tf.raw_ops.OptionalFromValue(components=[self.pick()])))

    def variable(self):
        dtype = self.rng.choice([tf.float32, tf.float32, tf.int32, tf.int64])
        self.variables.append(v1.Variable(tf.ones([], dtype), use_resource=self.rng.random() < 0.6))
        return self.variables[-1] + 1

    def use_variable(self):
        if not self.variables:
            return self.arithmetic()
        variable, other = self.rng.choice(self.variables), self.rng.choice(self.variables)
        if variable is not other and all(hasattr(v, "handle") and v.dtype == tf.float32 for v in (variable, other)):
            tf.raw_ops.ResourceApplyAdagrad(var=variable.handle, accum=other.handle, lr=0.1, grad=self.pick())
        return variable.assign_add(tf.cast(self.pick(), variable.dtype.base_dtype)) * 2

    def tensor_list(self):
        item = self.rng.choice([self.pick(), tf.strings.as_string(self.pick())])
        items = tf.raw_ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=item.dtype)
        items = tf.identity(tf.raw_ops.TensorListPushBack(input_handle=items, tensor=item))
        return tf.raw_ops.TensorListLength(input_handle=items)

    def dataset(self):
        data = tf.identity(tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(self.pick()).prefetch(1)))
        data = tf.data.experimental.from_variant(data, tf.TensorSpec([])).prefetch(1)
        return v1.data.make_initializable_iterator(data).get_next()

    def call(self):
        marks = self.rng.choice([{}, {}, {}, {"jit_compile": True}, {"experimental_attributes": {"_noinline": True}}])
        return tf.function(self.inner, autograph=False, **marks)(self.pick())

    def cond(self):
        return tf.cond(self.pick() > 0, self.inner, self.inner)

    def case(self):
        return tf.switch_case(tf.cast(self.pick(), tf.int32), [self.inner, lambda: self.pick() * 2])

    def loop(self):
        return tf.while_loop(lambda x: x < 3, lambda x: [tf.reshape(self.inner(x), [])], [tf.reshape(self.pick(), [])])[
            0
        ]

    def old_control_flow(self):
        v1.disable_control_flow_v2()
        try:
            if self.rng.random() < 0.5:
                return tf.cond(self.pick() > 0, lambda: tf.cast(self.use_variable(), tf.float32), self.pick)
            return tf.while_loop(lambda x: x < 3, lambda x: [x + 1], [self.pick()])[0]
        finally:
            v1.enable_control_flow_v2()
