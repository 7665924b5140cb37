"""Measures a config's throughput over tower counts, and where a step's time goes."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from towers.data.splits import Position
from towers.runtime.runner import dry_run
from towers.training.config.schema import Config
from towers.training.job import Job
from towers.training.learner import Learner
from towers.training.opening import open_job
from towers.training.team import own_devices

_REPEATS, _TRACED_STEPS = 5, 10
ADVICE = {
    "input": "Store the examples decoded and at the model's size, simplify data.preprocess, or give it more cores.",
    "compute": "That is where the time should go. On GPUs, try train.precision=mixed_float16, or add towers.",
    "reduction": "Raise train.batch_size, and on GPUs use step.variable_mode=replicated.",
    "update": "Raise train.batch_size, use adam, adamw or sgd, and on GPUs use step.variable_mode=replicated.",
}


@dataclasses.dataclass(frozen=True)
class Run:
    """`step_ms`, which `phases_ms` add up to, is on the real input; `synthetic_step_ms` is on one repeated batch."""

    towers: int
    batch_size: int
    step_ms: float
    synthetic_step_ms: float
    examples_per_second: float
    first_step_s: float
    phases_ms: dict[str, float]
    bottleneck: str
    advice: str
    tuning: dict[str, bool] | None


def bench(config: Config, counts: Sequence[int], per_tower: bool, seconds: float, trace: Path | None) -> Iterator[Run]:
    """Yields a run for each tower count. With `per_tower`, the config's batch size is each tower's."""
    counts = counts or [len(own_devices(config))]
    own_devices(_with_towers(config, max(counts), per_tower))  # Logical devices can be made only once.
    for count in counts:
        yield _measure(open_job(_with_towers(config, count, per_tower)), seconds, trace and trace / f"towers_{count}")


def _with_towers(config: Config, count: int, per_tower: bool) -> Config:
    batch_size = config.train.batch_size * (count if per_tower else 1)
    devices = config.devices.model_copy(update={"count": count})
    train = config.train.model_copy(update={"batch_size": batch_size})
    return config.model_copy(update={"devices": devices, "train": train})


def _measure(job: Job, seconds: float, trace: Path | None) -> Run:
    learner, sample = Learner(job, total_steps=2**31), job.data.train.sample()
    started = time.perf_counter()
    learner.prepare(None)
    learner.step(*sample.tensors).loss.numpy()
    first_step_s = time.perf_counter() - started

    batches, train_on = _full_batches(job, sample.size), _step_for_any_batch(learner)
    step, tensors = learner.function.step_of(*sample.tensors)
    times = milliseconds(
        {
            "compute": dry_run(step.towers_only, tensors),
            "reduction": dry_run(step.rehearse, tensors),
            "update": lambda: train_on(sample.tensors),
            "input": lambda: train_on(next(batches)),
        },
        seconds,
    )
    if trace:
        _record(lambda: train_on(next(batches)), trace)
    # Each timing contains the one before it. Noise can reverse two, and the phase between them then counts as 0.
    ends = list(itertools.accumulate(reversed(times.values()), min))[::-1]
    phases = {name: end - start for name, start, end in zip(times, [0, *ends], ends, strict=False)}
    bottleneck = max(phases, key=phases.__getitem__)
    return Run(
        towers=len(job.devices),
        batch_size=sample.size,
        step_ms=times["input"],
        synthetic_step_ms=times["update"],
        examples_per_second=1000 * sample.size / times["input"],
        first_step_s=first_step_s,
        phases_ms=phases,
        bottleneck=bottleneck,
        advice=ADVICE[bottleneck],
        tuning=learner.function.tuning,
    )


def _step_for_any_batch(learner: Learner) -> Callable[[Any], Any]:
    """Lengths that vary are left open, as in the training, or a trace for each would be timed."""
    spec = learner.job.data.train.spec

    def step(batch: Any) -> Any:
        return learner.step(*batch)

    is_static = all(leaf.shape[1:].is_fully_defined() for leaf in tf.nest.flatten(spec))
    return step if is_static else tf.function(step, [spec], autograph=False)


def _full_batches(job: Job, size: int) -> Iterator[tuple[Any, ...]]:
    """The training batches, without the short last ones, whose tracing would be timed."""
    for block in job.data.train.blocks(Position()):
        yield from (batch for batch in block.batches(size) if tf.nest.flatten(batch)[0].shape[0] == size)


def milliseconds(works: dict[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """Median times. The last work, the input, gets the mean of one unbroken run, so prefetching has no head start."""

    def time_once(work: Callable[[], Any]) -> float:
        started, count = time.perf_counter(), 0
        while not count or time.perf_counter() - started < seconds / len(works) / _REPEATS:
            work()
            count += 1
        tf.test.experimental.sync_devices()
        return 1000 * (time.perf_counter() - started) / count

    *others, last = works
    repeats = [{name: time_once(works[name]) for name in others} for _ in range(_REPEATS + 1)][1:]
    times = {name: statistics.median(each[name] for each in repeats) for name in others}
    return times | {last: statistics.mean([time_once(works[last]) for _ in range(_REPEATS + 1)][1:])}


def _record(step: Callable[[], Any], folder: Path) -> None:
    with tf.profiler.experimental.Profile(str(folder)):
        for number in range(_TRACED_STEPS):
            with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
                step()
