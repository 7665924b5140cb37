"""The JAX contender: Keras's `fit` under `DataParallel`. It needs only Keras and JAX, in an environment of their own:

python -m venv jax && jax/bin/pip install jax keras==VERSION    # for GPUs, "jax[cuda12]"
python scripts/benchmark.py --jax_python jax/bin/python
"""

import itertools
import os

os.environ["KERAS_BACKEND"] = "jax"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The other contenders are on the same GPUs.

import jax
import keras
from benchmarks.fit import fit_timer
from benchmarks.timers import Timers

from towers.check.models import BENCHMARK_MODELS, optimizer_for, random_batch


def make(contender: str, name: str, count: int, batch_size: int) -> Timers:
    if name == "resnet":
        raise NotImplementedError("slim's ResNet needs TensorFlow")
    # With a thread for each of only two cores, queued steps take them all, and the all-reduce waits for ever.
    os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count() or 1, 4 * count)))
    jax.config.update("jax_num_cpu_devices", count)
    devices = jax.devices()[:count]
    if len(devices) < count:
        raise NotImplementedError(f"JAX cannot split {len(devices)} GPUs into {count} devices")
    distribution = keras.distribution.DataParallel(devices=devices)
    keras.distribution.set_distribution(distribution)
    model = BENCHMARK_MODELS[name]()
    batch = random_batch(model, batch_size)
    timer = fit_timer(
        model,
        optimizer_for(model),
        lambda: (batch for _ in itertools.count()),  # Ready batches: sharding them beforehand is no faster on CPUs.
        lambda: jax.block_until_ready([weight.value for weight in model.weights]),
    )
    return Timers(timer)
