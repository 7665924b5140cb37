"""One program for every task of a cluster. Each check compares with plain TensorFlow on the global batch.

It prints a JSON line for each check. Its argument says how the last worker then fails: kill, freeze, stall or none.
--only-fail leaves out the checks.
"""

import json
import os
import signal
import sys
import time
import traceback

import keras
import numpy as np
import tensorflow as tf

import towers
from towers.compiler.scheduling.buckets import LARGE_BYTES, MIN_BUCKET_BYTES

TIMEOUT_S = 30 if "--only-fail" in sys.argv else 120
cluster = towers.join_cluster(timeout_s=TIMEOUT_S)
devices = towers.configure_devices(2, kind="cpu")
SERVERS = [f"/job:ps/task:{n}" for n, _ in enumerate(json.loads(os.environ["TF_CONFIG"])["cluster"].get("ps", []))]
HOME = SERVERS or "/cpu:0"


def own(array, boundaries):
    """This worker's examples. The first `count - 1` of the `boundaries` separate the workers' shares."""
    return np.split(array, boundaries[: cluster.count - 1])[cluster.index]


def pair(build):
    """A model that starts differently on each worker, and a plain one that starts as the chief's does."""
    keras.utils.set_random_seed(cluster.index)
    with towers.pin_variables(HOME):
        model = build()
    keras.utils.set_random_seed(0)
    return model, build()


def train_both(models, loss_of, batches, *, global_loss=None, **options):
    model, plain = models
    function = towers.tower_fn(lambda *batch: loss_of(model, *batch), devices=devices, **{"xla": False, **options})
    optimizer, plain_optimizer = keras.optimizers.SGD(0.1, 0.9), keras.optimizers.SGD(0.1, 0.9)
    for batch, boundaries in batches:
        result = function.step(optimizer, *(own(array, boundaries) for array in batch))
        with tf.GradientTape() as tape:
            loss = global_loss(plain, *batch) if global_loss else tf.reduce_mean(loss_of(plain, *batch))
        gradients = map(tf.convert_to_tensor, tape.gradient(loss, plain.trainable_variables))
        plain_optimizer.apply(list(gradients), plain.trainable_variables)
        np.testing.assert_allclose(result.loss, loss, rtol=1e-4)
    require_equal(model, plain)
    return result


def require_equal(model, plain):
    for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def floats(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def mlp(*middle):
    layers = [keras.layers.Dense(5, "tanh", kernel_regularizer="l2"), *middle, keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((3,)), *layers])


def squares(model, x, y):
    return tf.square(model(x, training=True)[:, 0] - y)


def weighted_uneven_and_empty_shards():
    def loss(model, x, y, weight):
        return {"loss": squares(model, x, y), "weight": weight, "regularization": sum(model.losses)}

    def of_global_batch(model, x, y, weight):
        return tf.reduce_sum(squares(model, x, y) * weight) / weight.sum() + sum(model.losses)

    splits = [(8, [4, 6]), (7, [4, 6]), (4, [0, 2]), (4, [4, 4])]
    batches = [((floats(n, n, 3), floats(9, n), np.abs(floats(10, n))), boundaries) for n, boundaries in splits]
    models = pair(mlp)
    train_both(models, loss, batches, global_loss=of_global_batch, xla="auto")
    if SERVERS:
        assert {tf.DeviceSpec.from_string(v.value.device).task for v in models[0].variables} == {0, 1}
        assert all("/job:ps" in variable.value.device for variable in models[0].variables)


def sparse_gradients_stay_sparse():
    def build():
        return keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(50, 4), keras.layers.Dense(1)])

    ids = np.array([3, 7, 3, 9, 7, 3], np.int32)
    batches = [((ids, floats(1, 6)), [4, 5]), ((ids[:4], floats(2, 4)), [4, 4])]
    rows = train_both(pair(build), squares, batches, micro_batches=2).gradients[0][0]
    assert sorted(rows.indices.numpy()) == [3, 7, 9]


def sync_batch_norm_and_all_gather():
    def contrast(mine, everyone):
        return tf.reduce_logsumexp(mine * tf.transpose(everyone), 1)

    def loss(model, x):
        mine = model(x, training=True)
        return contrast(mine, towers.current_tower().all_gather(mine))

    def of_global_batch(model, x):
        return tf.reduce_mean(contrast(*[model(x, training=True)] * 2))

    batches = [((floats(3, 6, 3),), [4, 5]), ((floats(4, 4, 3),), [0, 2])]
    mode = "central" if SERVERS else "replicated"
    models = pair(lambda: mlp(keras.layers.BatchNormalization()))
    train_both(models, loss, batches, global_loss=of_global_batch, batch_norm="sync", variable_mode=mode)


def outputs_and_numbers_are_those_of_the_global_batch():
    with towers.pin_variables(HOME):
        counter = tf.Variable(0, dtype=tf.int64, trainable=False)

    @towers.tower_fn(devices=devices, seed=0)
    def describe(x, names):
        tower = towers.current_tower()
        counter.assign_add(1)
        numbers = tower.offset + tf.range(tower.size), tower.batch_size + 0 * x, tower.all_sum(tf.reduce_sum(x)) + 0 * x
        noise = tf.random.uniform(tf.shape(x))
        return {"numbers": tf.stack(numbers, 1), "names": names, "odd": x % 2 == 1, "n": tower.size, "noise": noise}

    @towers.tower_fn(devices=devices)
    def count(x):
        return {"towers": float(towers.current_tower().count), "x": x}

    x, names = np.arange(5, dtype=np.int32), np.array(["a", "", "çé", "long name", "e"])
    assert count(own(x, [2, 4])).outputs["towers"] == 2 * len(json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"])
    both = tf.function(lambda a, b: (count(a).outputs["x"], count(b).outputs["x"]))(own(x, [2, 4]), own(-x, [2, 4]))
    np.testing.assert_array_equal(both, [x, -x])
    assert count(x[:0]).outputs["x"].shape == [0]
    for boundaries in ([2, 4], [0, 3]):
        outputs = describe(own(x, boundaries), own(names, boundaries)).outputs
        np.testing.assert_array_equal(outputs["numbers"], [[row, 5, 10] for row in x])
        assert [name.decode() for name in outputs["names"].numpy()] == list(names)
        assert list(outputs["odd"].numpy()) == list(x % 2 == 1)
        assert outputs["n"] == len(set(outputs["noise"].numpy())) == 5
    assert counter.numpy() == 2


def primitives_use_the_servers():
    tasks = [f"/job:worker/task:{n}/cpu:1" for n in (0, 1)] if SERVERS else devices
    model, plain = pair(mlp)
    model.set_weights(plain.get_weights())
    x, y = floats(0, 5, 3), floats(1, 5)

    def gradients(model, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(squares(model, x, y))
        return list(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables, strict=True))

    built = towers.build_towers(lambda x, y: gradients(model, x, y), (x, y), tasks, variable_device=HOME)
    averaged = towers.average_gradients([tower.outputs for tower in built], [tower.size for tower in built])
    for (ours, variable), (theirs, _) in zip(averaged, gradients(plain, tf.constant(x), y), strict=True):
        assert ours.device == variable.value.device
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
    if SERVERS:
        assert "/job:worker/replica:0/task:1" in built[1].outputs[0][0].device


def workers_with_three_and_four_batches():
    model, plain = pair(mlp)
    function = towers.tower_fn(lambda x, y: squares(model, x, y), devices=devices, xla=False)
    data = [[(floats(w + n, 2, 3), floats(w * n, 2)) for n in range(3 + w % 2)] for w in range(cluster.count)]
    optimizer, plain_optimizer = keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.1)
    for batch in cluster.batches(data[cluster.index]):
        function.step(optimizer, *batch)
    for number in range(max(map(len, data))):
        x, y = map(np.concatenate, zip(*(own[number] for own in data if number < len(own)), strict=True))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(squares(plain, x, y))
        plain_optimizer.apply(tape.gradient(loss, plain.trainable_variables), plain.trainable_variables)
    require_equal(model, plain)


def large_buckets_travel_side_by_side():
    with towers.pin_variables(HOME):
        weights = [tf.Variable(tf.ones(MIN_BUCKET_BYTES // 4)) for _ in range(3)]

    @towers.tower_fn(devices=devices, xla=False)
    def loss(x):
        return x * sum(number * tf.reduce_sum(weight) for number, weight in enumerate(weights, 1))

    for seed in range(5):
        x = floats(seed, 6)
        for number, (gradient, _) in enumerate(loss.gradients(own(x, [2, 4])).gradients, 1):
            np.testing.assert_allclose(gradient, number * x.mean(), rtol=1e-4)


def collectives_do_not_grow_with_the_variables():
    def collectives(count, packed):
        weights = [tf.Variable(tf.ones(LARGE_BYTES // 4)) for _ in range(count)]
        function = towers.tower_fn(lambda x: x * tf.reduce_sum(tf.add_n(weights)), devices=devices, xla=False)
        function.tuning = {"packed": packed}
        graph = tf.function(function.gradients).get_concrete_function(floats(0, 2, 3)).graph.as_graph_def()
        return sum(node.op.startswith("Collective") for body in graph.library.function for node in body.node_def)

    expected = 0 if SERVERS else 3  # The batch sizes, the total weight, and one bucket.
    assert collectives(2, True) == collectives(30, True) == collectives(30, False) == expected


def unlike_workers_are_refused():
    weight = tf.Variable(tf.zeros(3 + cluster.index))
    cases = {
        r"variable 0: the chief has float32 \(3,\), but /job:worker/task:1": lambda x: x * tf.reduce_sum(weight),
        "not making the same call": lambda x: x if cluster.is_chief else {"loss": x, "more": x},
    }
    for message, fn in cases.items() if cluster.count > 1 else ():
        with np.testing.assert_raises_regex(towers.TowersError, message):
            towers.tower_fn(fn, devices=devices)(floats(0, 2))


def lose_a_worker(how):
    function = towers.tower_fn(lambda x: x, devices=devices)
    started = time.monotonic()
    try:
        function(floats(0, 2))  # The others may fail here already, if the last worker dies before its sum is sent.
        if cluster.index == cluster.count - 1:
            if how == "stall":
                time.sleep(2 * TIMEOUT_S)
            os.kill(os.getpid(), signal.SIGSTOP if how == "freeze" else signal.SIGKILL)
        started = time.monotonic()
        function(floats(0, 2))
    except towers.TowersError as error:
        print(json.dumps({"check": "lost", "error": str(error), "seconds": time.monotonic() - started}))
        sys.exit(1)


CHECKS = [
    weighted_uneven_and_empty_shards,
    sparse_gradients_stay_sparse,
    sync_batch_norm_and_all_gather,
    outputs_and_numbers_are_those_of_the_global_batch,
    primitives_use_the_servers,
    workers_with_three_and_four_batches,
    large_buckets_travel_side_by_side,
    collectives_do_not_grow_with_the_variables,
    unlike_workers_are_refused,
]
for check in () if "--only-fail" in sys.argv else CHECKS:
    try:
        check()
        print(json.dumps({"check": check.__name__, "error": None}))
    except Exception:
        print(json.dumps({"check": check.__name__, "error": traceback.format_exc()}))
if sys.argv[1] != "none":
    lose_a_worker(sys.argv[1])
