"""Simulated GPUs that run steps, count every copy, and run out of memory.

TensorFlow's placer, partitioner, executor and allocator are the real ones, and so are each kernel's dtypes and
host-memory rules. The arithmetic is the CPU's. There is no XLA, no cuDNN and no timing. TensorFlow's own ring
stands in for NCCL in towers' steps. `NcclAllReduce` is a float32 stand-in, whose bytes are not counted.

The GPUs must exist before TensorFlow starts, so they are used in another process:

    @on_gpus                                                       # this test runs in one that has four
    python -m tests.support.running_gpus 4 towers.train --config digits    # any module, with its arguments

A process that such a module spawns with `multiprocessing` gets as many GPUs of its own.
"""

import atexit
import ctypes
import functools
import importlib
import json
import os
import runpy
import select
import subprocess
import sys
import traceback
from typing import NamedTuple

import pytest
import tensorflow as tf

from tests.support.simulated_gpus import compiled, environment, require_simulated_gpus, simulate_gpus

GPUS = [f"/gpu:{index}" for index in range(4)]
_TIMEOUT_S = 300


class Traffic(NamedTuple):
    copies: int
    bytes: int


def on_gpus(test):
    """Its parameters must be plain JSON, and so not fixtures. One that hangs fails, and the next gets a new process."""

    @functools.wraps(test)
    def in_the_other_process(**parameters):
        require_simulated_gpus()
        server = _server()
        print(json.dumps([test.__code__.co_filename, test.__name__, parameters]), file=server.stdin, flush=True)
        answer = server.stdout.readline() if select.select([server.stdout], [], [], _TIMEOUT_S)[0] else ""
        if not answer:
            _server.cache_clear()
            server.kill()
            pytest.fail(f"The process with the GPUs hung, or died with status {server.wait()}.")
        if failure := json.loads(answer):
            pytest.fail(failure, pytrace=False)

    return in_the_other_process


def on_fresh_gpus(test):
    """For a test of memory. An allocator that earlier tests used hands out their chunks, at up to twice the size."""

    @functools.wraps(test)
    def in_a_new_process(**parameters):
        if _server.cache_info().currsize:
            _server().communicate()
            _server.cache_clear()
        on_gpus(test)(**parameters)

    return in_a_new_process


def command(count, module, *arguments, megabytes=2048):
    """`subprocess` arguments for `python -m MODULE ...` on `count` GPUs. oneDNN would rewrite their ops for the CPU."""
    require_simulated_gpus()
    return {
        "args": [sys.executable, "-m", "tests.support.running_gpus", str(count), module, *map(str, arguments)],
        "env": environment() | {"TF_ENABLE_ONEDNN_OPTS": "0", "SIMULATED_GPU_MB": str(megabytes)},
        "text": True,
    }


def take_traffic():
    """What each GPU has copied since the last call, by direction: `to_host`, `from_host` and `between_gpus`."""
    plugin, out = ctypes.CDLL(compiled("plugin")), (ctypes.c_int64 * 2)()

    def take(direction, gpu):
        plugin.take_traffic(direction, gpu, out)
        return Traffic(*out)

    names = ("to_host", "from_host", "between_gpus")
    return {name: [take(direction, gpu) for gpu in _gpus()] for direction, name in enumerate(names)}


def take_peaks():
    """The most bytes that each GPU has held since the last call."""
    peaks = [tf.config.experimental.get_memory_info(f"GPU:{gpu}")["peak"] for gpu in _gpus()]
    for gpu in _gpus():
        tf.config.experimental.reset_memory_stats(f"GPU:{gpu}")
    return peaks


def _gpus():
    return range(int(os.environ["SIMULATED_GPUS"]))


def _start(count):
    simulate_gpus(count)
    importlib.import_module("towers.cluster.nccl").IMPLEMENTATION = "ring"
    assert ctypes.CDLL(compiled("kernels")).run_cpu_code_on_gpus() > 1000
    tf.config.optimizer.set_experimental_options({"layout_optimizer": False})  # CPU convolutions take only NHWC.


@functools.cache
def _server():
    server = subprocess.Popen(**command(len(GPUS), "serve"), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(lambda: server.poll() is None and server.communicate())
    return server


def _serve():
    answers, load = os.fdopen(os.dup(1), "w"), functools.cache(runpy.run_path)
    os.dup2(2, 1)
    for file, name, parameters in map(json.loads, sys.stdin):
        try:
            load(file)[name].__wrapped__(**parameters)
            print("null", file=answers, flush=True)
        except BaseException:
            print(json.dumps(traceback.format_exc()), file=answers, flush=True)


if __name__ == "__main__":
    _start(int(sys.argv[1]))
    sys.argv = sys.argv[2:]
    _serve() if sys.argv == ["serve"] else runpy.run_module(sys.argv[0], run_name="__main__")
elif __name__ == "__mp_main__":  # multiprocessing imports the main module again in each process that it spawns.
    _start(len(_gpus()))
