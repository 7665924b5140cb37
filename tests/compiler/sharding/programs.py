"""Random steps. Each piece takes two `[batch, WIDTH]` values and gives a third, so that any pieces fit together.

All is float64, so that rounding neither hides a fault nor changes the outcome of a comparison.
"""

import dataclasses

import numpy as np
import tensorflow as tf

WIDTH, CLASSES = 4, 8


@dataclasses.dataclass(frozen=True)
class Given:
    """A call's inputs and the step's variables. Adding `x`, whose elements all differ, breaks ties."""

    x: tf.Tensor
    sequences: tf.Tensor
    ids: tf.Tensor
    kernel: tf.Variable
    table: tf.Variable
    state: tf.Variable
    memory: tf.Variable
    calls: tf.Variable

    @property
    def batch_size(self):
        return tf.shape(self.x)[0]

    @property
    def seed(self):
        return tf.stack([self.calls, 3])

    @property
    def is_kept(self):
        return self.ids % 3 > 0


def _count(x):
    return tf.cast(tf.maximum(tf.shape(x)[0], 1), x.dtype)


def _normalized(a, b, g):
    mean, variance = tf.nn.moments(a, 0)
    return (a - mean) * tf.math.rsqrt(variance + 0.1)


def _halves(a, b, g):
    one, other = tf.split(tf.tanh(tf.concat([a, b], 0) @ g.kernel), 2)
    return one * other


def _masked(a, b, g):
    kept = tf.boolean_mask(a, g.is_kept)
    return b + tf.reduce_sum(tf.tanh(kept @ g.kernel), 0) / _count(kept)


def _masked_and_put_back(a, b, g):
    at = tf.where(g.is_kept)
    return tf.tensor_scatter_nd_add(b, at, tf.gather_nd(a, at) @ g.kernel)


def _merged_with_time(a, b, g):
    steps = g.sequences * a[:, None]
    return tf.reduce_mean(tf.reshape(tf.tanh(tf.reshape(steps, [-1, WIDTH]) @ g.kernel), tf.shape(steps)), 1)


def _merged_time_first(a, b, g):
    steps = tf.transpose(g.sequences, [1, 0, 2]) * a
    return tf.reduce_sum(tf.reshape(tf.tanh(tf.reshape(steps, [-1, WIDTH]) @ g.kernel), tf.shape(steps)), 0)


def _attention(a, b, g):
    weights = tf.nn.softmax(tf.einsum("btw,bw->bt", g.sequences, a))
    return tf.squeeze(weights[:, None] @ g.sequences, 1)


def _scanned(a, b, g):
    steps = tf.transpose(g.sequences, [1, 0, 2])
    return tf.reduce_mean(tf.scan(lambda h, step: tf.tanh(h @ g.kernel + step), steps, a), 0)


def _picked(a, b, g):
    logits = tf.tile(a @ tf.transpose(g.table), [1, 2])
    one = tf.gather_nd(logits, tf.stack([tf.range(g.batch_size), g.ids], 1))
    return b * one[:, None] + tf.gather(logits, g.ids[:, None] + 3, batch_dims=1)


def _padded(a, b, g):
    return tf.tanh(tf.pad(a, [[1, 0], [0, 0]]) @ g.kernel)[:-1]


def _other_lengths(a, b, g):
    """The branches give different numbers of examples."""
    some = tf.cond(g.calls % 2 == 0, lambda: a * b, lambda: a[:1] + tf.ones([2, WIDTH], a.dtype))
    return b + tf.reduce_sum(some, 0) / _count(some)


def _growing(a, b, g):
    def body(examples):
        return [tf.concat([tf.tanh(examples), b[:1]], 0)]

    (examples,) = tf.while_loop(lambda _: True, body, [a], [tf.TensorShape([None, WIDTH])], maximum_iterations=2)
    return b + tf.reduce_mean(examples, 0)


PER_EXAMPLE = [
    lambda a, b, g: a @ g.kernel,
    lambda a, b, g: a * b + g.state,
    lambda a, b, g: tf.nn.softmax(a) - b[:, ::-1],
    lambda a, b, g: a + tf.gather(g.table, g.ids),
    lambda a, b, g: a * tf.gather(g.memory, g.ids),
    lambda a, b, g: tf.where(g.is_kept[:, None], a, b),
    lambda a, b, g: tf.concat([a[:, :1], b[:, 1:]], 1),
    lambda a, b, g: tf.transpose(g.kernel @ tf.transpose(a)),
    lambda a, b, g: tf.reshape(tf.sin(tf.reshape(a, [-1])), [-1, WIDTH]),
    lambda a, b, g: tf.reduce_sum(tf.stack([a, b]) ** 2, 0),
    lambda a, b, g: a * tf.one_hot(g.ids % WIDTH, WIDTH, dtype=a.dtype),
    lambda a, b, g: a + tf.random.stateless_normal(tf.shape(a), g.seed, dtype=a.dtype),
    lambda a, b, g: a * tf.random.stateless_uniform([g.batch_size, 1], g.seed, dtype=a.dtype),
    lambda a, b, g: a * tf.random.stateless_uniform([WIDTH], g.seed, dtype=a.dtype),
    lambda a, b, g: a + tf.cast(tf.range(g.batch_size), a.dtype)[:, None] / _count(a),
    lambda a, b, g: tf.ones_like(a) @ g.kernel + tf.zeros([g.batch_size, 1], a.dtype),
    _merged_with_time,
    _attention,
    _scanned,
    _picked,
]
REDUCING = [
    lambda a, b, g: a - tf.reduce_mean(b, 0),
    lambda a, b, g: a * tf.reduce_sum(b),
    lambda a, b, g: a - tf.reduce_max(b + g.x, 0, keepdims=True),
    lambda a, b, g: a + tf.reduce_logsumexp(b, 0),
    lambda a, b, g: a @ tf.matmul(a, b, transpose_a=True) / _count(a),
    lambda a, b, g: tf.gather(tf.math.unsorted_segment_sum(a, g.ids % 2, 2), g.ids % 2),
    lambda a, b, g: tf.broadcast_to(tf.reduce_mean(a, 0), tf.shape(b)),
    lambda a, b, g: a * tf.cast(tf.reduce_any(g.ids == 0), a.dtype) + b,
    _normalized,
]
MIXING = [
    lambda a, b, g: tf.roll(a, 1, 0) * b,
    lambda a, b, g: tf.cumsum(a, 0),
    lambda a, b, g: tf.gather(a, tf.argsort(b[:, 0] + g.x[:, 0])),
    lambda a, b, g: a + tf.stop_gradient(tf.sort(b, 0)),
    lambda a, b, g: tf.nn.softmax(a @ tf.transpose(b)) @ a,
    lambda a, b, g: tf.reduce_mean(tf.sin(a[:, None] - b[None]), 0),
    lambda a, b, g: a[::-1] + b[0],
    lambda a, b, g: tf.reshape(tf.transpose(a), [-1, WIDTH]),
    lambda a, b, g: tf.transpose(tf.reshape(a, [WIDTH, -1])),
    lambda a, b, g: tf.nn.softmax(a, 0),
    lambda a, b, g: tf.tile(a, [2, 1])[1::2] + tf.repeat(b, 2, 0)[: g.batch_size],
    lambda a, b, g: a * tf.cast(tf.argmax(b + g.x, 0), a.dtype),
    lambda a, b, g: tf.transpose(tf.random.stateless_normal([WIDTH, g.batch_size], g.seed, dtype=a.dtype)) * a,
    _halves,
    _masked,
    _masked_and_put_back,
    _merged_time_first,
    _padded,
    _other_lengths,
    _growing,
]
WRITES = [
    lambda a, g: g.state.assign(tf.reduce_mean(a, 0)),
    lambda a, g: g.state.assign_add(tf.reduce_sum(a, 0) / 8),
    lambda a, g: g.state.assign(a[-1]),
    lambda a, g: g.memory.scatter_add(tf.IndexedSlices(a / 4, g.ids)),
    lambda a, g: g.memory[:1].assign(a[:1]),
    lambda a, g: g.kernel.assign(0.9 * g.kernel),
]


def _pick(rng, options):
    return options[rng.integers(len(options))]


def _write(rng):
    write = _pick(rng, WRITES)

    def piece(a, b, g):
        write(tf.stop_gradient(a), g)
        return b + g.state

    return piece


def _branches(rng, depth):
    one, other = (chain(rng, rng.integers(1, 3), depth + 1) for _ in range(2))
    choose = _pick(rng, [lambda a, g: g.calls % 2 == 0, lambda a, g: tf.reduce_sum(a + g.x) > 0])
    return lambda a, b, g: tf.cond(choose(a, g), lambda: one(a, b, g), lambda: other(a, b, g))


def _loop(rng, depth):
    inner, has_sum = chain(rng, rng.integers(1, 3), depth + 1), rng.random() < 0.5
    goes_on = _pick(rng, [lambda n, h, g: n < g.calls % 3, lambda n, h, g: n < 2, _while_small])

    def piece(a, b, g):
        def body(number, h, total):
            h = tf.ensure_shape(inner(h, b, g), a.shape)
            return number + 1, h, total + tf.reduce_mean(h, 0) if has_sum else total

        start = 0, a, tf.ones([WIDTH], a.dtype)
        _, h, total = tf.while_loop(lambda number, h, _: goes_on(number, h, g), body, start)
        return h * total

    return piece


def _while_small(number, h, g):
    return (number < 2) & (tf.reduce_mean(h + g.x) < 0.3)


def _piece(rng, depth, is_per_example):
    makers = [
        (6, lambda: _pick(rng, PER_EXAMPLE)),
        (2 * (not is_per_example), lambda: _pick(rng, REDUCING)),
        (3 * (not is_per_example), lambda: _pick(rng, MIXING)),
        (1 * (not is_per_example), lambda: _write(rng)),
        ([1, 0.3, 0][depth], lambda: _branches(rng, depth)),
        ([1, 0.3, 0][depth], lambda: _loop(rng, depth)),
    ]
    weights = np.array([weight for weight, _ in makers])
    return makers[rng.choice(len(makers), p=weights / weights.sum())][1]()


def chain(rng, length, depth=0):
    """A sequence of pieces. Each reads the last value, and any earlier one. Half of all bodies keep examples apart."""
    is_per_example = depth > 0 and rng.random() < 0.5
    plan = [(_piece(rng, depth, is_per_example), rng.integers(2 + number)) for number in range(length)]

    def run(a, b, g):
        values = [b, a]
        for piece, earlier in plan:
            values.append(tf.ensure_shape(tf.tanh(piece(values[-1], values[earlier], g)), a.shape))
        return values[-1]

    return run


def _gradients(loss, sources):
    with tf.GradientTape() as tape:
        tape.watch(sources)
        value, result = loss()
    return value, result, tape.gradient(value, sources, unconnected_gradients="zero")


def program(rng):
    """A `make` for `same_as_tf_function`."""
    model, order = chain(rng, rng.integers(2, 6)), rng.choice([0, 1, 2], p=[0.2, 0.65, 0.15])
    reduce = _pick(rng, [tf.reduce_mean, tf.reduce_sum])

    def make():
        numbers = np.random.default_rng(0)
        shapes = [WIDTH, WIDTH], [CLASSES, WIDTH], [WIDTH], [CLASSES, WIDTH]
        variables = [tf.Variable(numbers.normal(size=shape) / 2, at < 2) for at, shape in enumerate(shapes)]
        variables.append(tf.Variable(0, False))

        @tf.autograph.experimental.do_not_convert
        def step(x, sequences, ids):
            given = Given(x, sequences, ids, *variables)

            def loss():
                result = model(x @ given.kernel, x, given)
                return reduce(result * x), result

            def penalized():
                value, result, (slope,) = _gradients(loss, [x])
                return value + tf.reduce_mean(slope**2), result

            results = _gradients([loss, penalized][order - 1], [x, given.kernel, given.table]) if order else loss()
            if order:
                _descend(variables[:2], results[2][1:])
            given.calls.assign_add(1)
            return tf.nest.map_structure(tf.convert_to_tensor, results), given.kernel + given.state

        return step, lambda: variables

    return make


def _descend(variables, gradients):
    for variable, gradient in zip(variables, gradients, strict=True):
        if isinstance(gradient, tf.IndexedSlices):
            variable.scatter_sub(tf.IndexedSlices(0.1 * gradient.values, gradient.indices))
        else:
            variable.assign_sub(0.1 * tf.tanh(gradient))


def batch(rng, size, steps):
    return (
        rng.normal(size=(size, WIDTH)),
        rng.normal(size=(size, steps, WIDTH)),
        rng.integers(0, CLASSES, size, "int32"),
    )
