"""The TensorFlow contenders. Each makes a function that trains for a number of steps and returns their seconds."""

import functools
import importlib
import time

import tensorflow as tf
from benchmarks import fit, models

import towers

STEPS_IN_A_LOOP = 10


def losses(model, x, y):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))


def gradients(model, x, y, batch_size):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(losses(model, x, y)) / batch_size
    return loss, tape.gradient(loss, model.trainable_variables)


def build(name, batch_size):
    model, optimizer = models.MODELS[name](), models.optimizer(name)
    optimizer.build(model.trainable_variables)
    return model, optimizer, tuple(map(tf.constant, models.batch(model, batch_size)))


def timed(step, *batch):
    """Calls `step(*batch)` eagerly. The result's `loop` calls it from a loop in a `tf.function` instead."""

    @tf.function
    def several_steps(*batch):
        loss = tf.constant(0.0)
        for _ in tf.range(STEPS_IN_A_LOOP):
            loss = step(*batch)
        return loss

    def seconds(function, calls):
        started = time.perf_counter()
        for _ in range(calls):
            loss = function(*batch)
        float(loss)  # Waits for the devices.
        return time.perf_counter() - started

    def loop(count):
        calls = -(-count // STEPS_IN_A_LOOP)
        return seconds(several_steps, calls) * count / (calls * STEPS_IN_A_LOOP)

    run = functools.partial(seconds, step)
    run.loop = loop
    return run


def with_towers(name, devices, batch_size, **options):
    with towers.pin_variables(devices[0] if options.get("variable_mode") == "replicated" else "/cpu:0"):
        model, optimizer, batch = build(name, batch_size)
    function = towers.tower_fn(functools.partial(losses, model), devices=devices, **options)
    run = timed(lambda x, y: function.step(optimizer, x, y).loss, *batch)
    run.note = lambda: function.tuning
    return run


def with_function(name, devices, batch_size, **options):
    with towers.pin_variables(devices[0]):
        model, optimizer, batch = build(name, batch_size)

    @towers.function(devices=devices, **options)
    def step(x, y):
        loss, found = gradients(model, x, y, batch_size)
        optimizer.apply(found, model.trainable_variables)
        return loss

    run = timed(step, *batch)
    run.note = lambda: step.tuning
    return run


def without(module, *arguments):
    """`towers_no_xla`, with one speed-up off as if its probe had failed."""
    found = importlib.import_module(f"towers.compat.{module}")
    for probe in found.PROBES.values() if hasattr(found, "PROBES") else [found.PROBE]:
        probe.allows = lambda: False
    return with_towers(*arguments, xla=False)


def one_device(name, devices, batch_size):
    with tf.device(devices[0]):
        model, optimizer, batch = build(name, batch_size)

    @tf.function
    def step(x, y):
        with tf.device(devices[0]):
            loss, found = gradients(model, x, y, batch_size)
            optimizer.apply(found, model.trainable_variables)
        return loss

    return timed(step, *batch)


def by_hand(name, devices, batch_size):
    with tf.device("/cpu:0"):
        model, optimizer, batch = build(name, batch_size)

    def total(parts):
        if isinstance(parts[0], tf.IndexedSlices):
            values, indices = (tf.concat([getattr(part, key) for part in parts], 0) for key in ("values", "indices"))
            return tf.IndexedSlices(values, indices, parts[0].dense_shape)
        return tf.add_n(parts)

    @tf.function
    def step(x, y):
        results = []
        for device, *shard in zip(devices, tf.split(x, len(devices)), tf.split(y, len(devices)), strict=True):
            with tf.device(device):
                results.append(gradients(model, *shard, batch_size))
        with tf.device("/cpu:0"):
            summed = [total(parts) for parts in zip(*(found for _, found in results), strict=True)]
            optimizer.apply(summed, model.trainable_variables)
            return tf.add_n([loss for loss, _ in results])

    return timed(step, *batch)


def mirrored_strategy(devices):
    """With its fastest reduction: NCCL on GPUs, and one device's sum on CPUs."""
    reduction = tf.distribute.NcclAllReduce() if "GPU" in devices[0] else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy(devices, reduction)


def on_strategy(make_strategy, name, devices, batch_size):
    strategy = make_strategy(devices)
    with strategy.scope():
        model, optimizer, batch = build(name, batch_size)
    shards = next(iter(strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(batch))))

    def replica(x, y):
        loss, found = gradients(model, x, y, batch_size)
        optimizer.apply(found, model.trainable_variables)
        return loss

    step = tf.function(lambda shards: strategy.reduce("SUM", strategy.run(replica, shards), None))
    return timed(step, shards)


def fitting(model, optimizer, batch):
    data = tf.data.Dataset.from_tensors(batch).repeat()
    return fit.fitting(model, optimizer, lambda: data)


def keras_fit(name, devices, batch_size):
    with mirrored_strategy(devices).scope():
        return fitting(*build(name, batch_size))


def parallelize(name, devices, batch_size):
    with towers.pin_variables():
        model, optimizer, batch = build(name, batch_size)
    return fitting(towers.parallelize(model, devices), optimizer, batch)


CONTENDERS = {
    "towers": with_towers,
    "function": with_function,
    "towers_no_xla": functools.partial(with_towers, xla=False),
    "towers_replicated": functools.partial(with_towers, variable_mode="replicated"),
    "towers_100k": lambda name, *rest: with_towers(f"{name}_100k", *rest),  # Beside `embedding`, in the same run.
    **{
        f"without_{module.rpartition('.')[2]}": functools.partial(without, module)
        for module in ("keras.fused_updates", "keras.layer_norm", "tensorflow.handles", "tensorflow.small_updates")
    },
    "parallelize": parallelize,
    "central": functools.partial(
        on_strategy, lambda devices: tf.distribute.experimental.CentralStorageStrategy(devices, "/cpu:0")
    ),
    "mirrored": functools.partial(on_strategy, mirrored_strategy),
    "by_hand": by_hand,
    "keras_fit": keras_fit,
    "one_device": one_device,
}


def make(contender, name, count, batch_size):
    return CONTENDERS[contender](name, towers.configure_devices(count, virtual=True), batch_size)
