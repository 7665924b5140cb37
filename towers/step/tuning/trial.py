"""Settles `xla: auto` by timing the step's towers and reduction, which change nothing, under each tuning."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from towers.step.call import Traced
from towers.step.graph.step import Program
from towers.step.graph.timing import until_update
from towers.step.passes.packing import LARGE_BYTES
from towers.step.tuning.choice import Tuning

_ROUNDS, _SECONDS = 15, 3.0
_MARGIN = 0.95
"""A later candidate must be clearly faster, so that noise seldom decides."""
_SEEN_FROM_OUTSIDE = frozenset({"EagerPyFunc", "Print", "PrintV2", "PyFunc"})


def fastest(traced: Traced, build: Callable[[Tuning], Program], tensors: Sequence[tf.Tensor]) -> tuple[Tuning, Program]:
    """Candidates take turns, and each is judged by its best time, which other work on the machine cannot lower."""
    programs = {tuning: build(tuning) for tuning in candidates(traced)}
    best = next(iter(programs))
    if len(programs) == 1:
        return best, programs[best]
    runs = {}
    for tuning, program in programs.items():
        # What XLA cannot compile is no candidate. A fault of the model's own is raised by the first.
        with contextlib.suppress(*() if tuning == best else (tf.errors.OpError,)):
            run = _timer(program, tensors)
            run()
            runs[tuning] = run
    seconds = {tuning: run() for tuning, run in runs.items()}
    deadline = time.monotonic() + _SECONDS
    for _ in range(_ROUNDS):
        if len(runs) > 1 and time.monotonic() < deadline:
            seconds = {tuning: min(seconds[tuning], run()) for tuning, run in runs.items()}
    for tuning in runs:
        if seconds[tuning] < _MARGIN * seconds[best]:
            best = tuning
    return best, programs[best]


def candidates(traced: Traced) -> Iterator[Tuning]:
    """The rule's choice, and then those that could beat it."""
    rule = Tuning().within(traced.options)
    yield rule
    trace = traced.first
    types = {kind for node in trace.nodes if node.op for kind in (node.type, *node.op.inner_types())}
    has_effects = types & _SEEN_FROM_OUTSIDE or any(item.dtype == tf.resource for item in trace.captures.values())
    if traced.options.xla != "auto" or has_effects:
        return
    # Between CPUs a tensor is handed over, not copied, so packing a large one may cost more than it saves.
    if traced.is_on_cpus and any(
        (spec.shape.num_elements() or 0) * spec.dtype.size >= LARGE_BYTES for spec in trace.sums.values()
    ):
        rule = dataclasses.replace(rule, packed=False)
        yield rule
    # XLA's CPU convolutions are several times slower than oneDNN's, and take long to compile.
    if not traced.signature.is_relaxed and not (traced.is_on_cpus and any("Conv" in kind for kind in types)):
        yield dataclasses.replace(rule, xla=True)


def _timer(program: Program, tensors: Sequence[tf.Tensor]) -> Callable[[], float]:
    compute = until_update(program, tensors)

    def run() -> float:
        started = time.perf_counter()
        compute().result.skipped.numpy()  # It depends on every gradient, so GPUs have finished.
        return time.perf_counter() - started

    return run
