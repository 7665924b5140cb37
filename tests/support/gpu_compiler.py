"""XLA's real GPU compiler, without a GPU. It runs nothing, and autotunes nothing.

    with recorded_programs() as programs:
        step(x, y)
    kernels = sum(program.compiled("H100").kernels for program in programs)

It needs g++, the Linux wheel of TensorFlow 2.22, whose C++ interface it uses, and `nvidia-cuda-nvcc-cu12`.
"""

import contextlib
import ctypes
import functools
import importlib.metadata
import re
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.profiler.internal import _pywrap_profiler

from tests.support.simulated_gpus import compiled, require_simulated_gpus
from towers.compat.tensorflow import xla
from towers.compat.tensorflow.graphs import OpRecord, call
from towers.compiler.xla.lowering import StageTrial

GPUS = {"A100": 2, "H100": 8, "H200": 9, "P100": 11, "V100": 13}  # Positions in xla::gpu::GpuModel.
_NO_LAUNCH = {"bitcast", "constant", "get-tuple-element", "parameter", "tuple"}


class Compiled(NamedTuple):
    hlo: str
    temporary_bytes: int

    @property
    def kernels(self):
        """Instructions of the entry computation that launch something. A loop counts as one."""
        entry = self.hlo[self.hlo.index("\nENTRY ") :]
        opcodes = re.findall(r"^\s+(?:ROOT )?\S+ = .*? ([a-z][a-z-]*)\(", entry, re.MULTILINE)
        return sum(opcode not in _NO_LAUNCH for opcode in opcodes)


class Program(NamedTuple):
    """A concrete function that a step gives to XLA, or the op that calls one, and the tensors that it is given."""

    function: Any
    arguments: list

    def lowered(self):
        """TensorFlow refuses variables for a device that is not there, so a program with some gets the CPU's HLO."""
        known = {at: xla.constant_value(x) for at, x in enumerate(self.arguments) if x.dtype.is_integer}
        known = {at: value for at, value in known.items() if value is not None}
        variables = xla.variables_like(self.arguments)
        given = known | variables
        specs = [tf.TensorSpec(x.shape, x.dtype) for at, x in enumerate(self.arguments) if at not in given]

        def argument(value):
            return tf.constant(value) if isinstance(value, np.ndarray) else value.handle

        def with_what_is_given(*tensors):
            rest = iter(tensors)
            places = range(len(self.arguments))
            inputs = [argument(given[at]) if at in given else next(rest) for at in places]
            is_op = isinstance(self.function, tf.Operation)
            return OpRecord.of(self.function).copy(*inputs) if is_op else call(self.function, inputs)

        lower = tf.function(with_what_is_given, autograph=False, jit_compile=True).experimental_get_compiler_ir(*specs)
        return lower(stage="hlo_serialized", platform_name=None if variables else "GPU")

    def compiled(self, gpu="H100"):
        library, proto = _library(), self.lowered()
        answer = library.compile(proto, ctypes.c_long(len(proto)), GPUS[gpu], str(_cuda()).encode())
        head, text = answer.decode().split("\n", 1)
        assert head != "error", text
        return Compiled(text, int(head))


@contextlib.contextmanager
def recorded_programs():
    """Lists the programs of the steps that are built inside the block. Towers that share one list it once."""
    programs, caller = [], StageTrial.caller

    def record(trial):
        programs.append(Program(trial.function, list(trial.arguments)))
        return caller(trial)

    with mock.patch.object(StageTrial, "caller", record):
        yield programs


def compiles_something(run):
    """Whether XLA compiles a program for the CPU while `run()` runs, as the profiler sees it."""
    session = _pywrap_profiler.ProfilerSession()
    session.start("", {"python_tracer_level": 0})
    try:
        run()
    finally:
        trace = session.stop()
    return b"CpuCompiler::" in trace


def require_gpu_compiler():
    if not tf.__version__.startswith("2.22."):
        pytest.skip("the GPU compiler is called through TensorFlow 2.22's C++ interface")
    require_simulated_gpus()


def _cuda():
    return importlib.metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc")


@functools.cache
def _library():
    require_gpu_compiler()
    external = f"{tf.sysconfig.get_include()}/external"
    flags = (f"-I{external}/highwayhash", f"-I{external}/farmhash_archive/src")
    for name in ("framework", "cc"):  # Linking against them takes many minutes.
        ctypes.CDLL(f"{tf.sysconfig.get_lib()}/libtensorflow_{name}.so.2", ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(compiled("gpu_compiler", flags))
    library.compile.restype = ctypes.c_char_p
    return library
