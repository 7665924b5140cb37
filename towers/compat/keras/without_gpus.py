"""Has Keras trace a model as it would on a machine that has no GPU.

Keras picks its ops by the devices that it sees while it traces: cuDNN's for an LSTM or a GRU, and channels-first
convolutions that a CPU cannot run. A graph that is saved must not depend on them.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend

from towers.compat.hooks import Hook, hooked
from towers.compat.tensorflow.graphs import Function, trace_again
from towers.compat.versions import KERAS

_FEATURE = "Exporting from a machine with GPUs"


def _recurrent_hook(kind: str) -> Hook:
    def use() -> None:
        with tf.Graph().as_default():
            layer = getattr(keras.layers, kind)(1, kernel_initializer="zeros", recurrent_initializer="zeros", seed=0)
            layer(tf.zeros([1, 1, 1]))

    return Hook(_FEATURE, KERAS, f"keras.layers:{kind}.inner_loop", use)


def _convolve() -> None:
    with tf.Graph().as_default():
        keras.ops.depthwise_conv(tf.zeros([1, 1, 1, 1]), tf.zeros([1, 1, 1, 1]), data_format="channels_first")


_RECURRENT = [_recurrent_hook("LSTM"), _recurrent_hook("GRU")]
_NN = backend.nn.conv.__module__ if hasattr(backend, "nn") else backend.ops.nn.conv.__module__
# Older versions ask TensorFlow each time. Newer ones remember its first answer.
_CPU_ONLY = Hook(_FEATURE, KERAS, f"{_NN}:_cpu_only", _convolve) if hasattr(sys.modules[_NN], "_cpu_only") else None


@contextlib.contextmanager
def tracing_without_gpus() -> Iterator[None]:
    """For use inside the function that is traced. Where there is no GPU, it does nothing."""
    with contextlib.ExitStack() as stack:
        if tf.config.list_logical_devices("GPU"):
            for hook in _RECURRENT:  # Also for `use_cudnn=True`, which would refuse to do without.
                stack.enter_context(hook.using(_plain_loop))
            if _CPU_ONLY:
                stack.enter_context(_CPU_ONLY.using(lambda _: True))
            for name in ("list_logical_devices", "list_physical_devices"):
                stack.enter_context(hooked(tf.config, name, _only_cpus))
            stack.enter_context(hooked(Function, "__call__", _traced_anew))
        yield


def _plain_loop(_: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return keras.layers.RNN.inner_loop(layer, *args, **kwargs)


def _only_cpus(list_devices: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
    return [device for device in list_devices(*args, **kwargs) if device.device_type == "CPU"]


def _traced_anew(call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A `tf.function` inside the model would bring the ops of an earlier trace. Traces for XLA suit every device."""
    if function.experimental_get_tracing_count() and not function._jit_compile and not tf.executing_eagerly():
        with contextlib.suppress(Exception):  # What worked when it was traced need not work now.
            return trace_again(function, args, kwargs)(*args, **kwargs)
    return call(function, *args, **kwargs)
