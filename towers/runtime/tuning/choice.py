"""The choices in how a step is compiled, and the rule for them. None changes a result beyond rounding."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from towers.cluster.joining import current_workers
from towers.compat.hooks import hooked
from towers.compat.tensorflow import xla
from towers.compiler.scheduling.tower_program import Target
from towers.core.options import StepOptions
from towers.core.pinning import home_of
from towers.devices.hardware import are_cpus, are_gpus
from towers.devices.names import parse_device
from towers.errors import TowersError
from towers.runtime.modes.interface import mode_of


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Whether XLA compiles the towers, and whether large tensors travel in buckets as small ones do."""

    xla: bool = False
    packed: bool = True

    @classmethod
    def parse(cls, choice: Any) -> "Tuning":
        keys = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(choice, dict) or not all(key in keys and isinstance(on, bool) for key, on in choice.items()):
            raise TowersError(f"tuning takes a dict of True or False for {' and '.join(keys)}, not {choice!r}.")
        return cls(**choice)

    @classmethod
    def by_rule(cls, devices: Sequence[str]) -> "Tuning":
        """XLA is for GPUs, unless ops must be deterministic, which not all of XLA's are.

        Between CPUs a tensor is passed by reference, not copied, so packing a large one gains nothing.
        """
        names = list(map(parse_device, devices))
        are_local = all(name.job in (None, "localhost") for name in names)
        are_known = tf.compat.v1.executing_eagerly_outside_functions()  # A graph's devices come with its Session.
        wants_xla = are_local and are_known and are_gpus(devices) and not xla.is_determinism_required()
        return cls(xla=wants_xla and xla.works_on(names[0].kind), packed=not (are_local and are_cpus(devices)))

    def within(self, options: StepOptions, may_compile: bool = True) -> "Tuning":
        """This choice, as far as the `xla` option leaves it open. Only `xla=True` overrides `may_compile`."""
        is_given = isinstance(options.xla, bool)
        return dataclasses.replace(self, xla=bool(options.xla) if is_given else self.xla and may_compile)

    def target(self, devices: Sequence[str], options: StepOptions, variables: Iterable[Any]) -> Target:
        """Small sums stay on the GPUs if the variables do. Between workers, each bucket is a collective."""
        first, has_workers = parse_device(devices[0]), current_workers() is not None
        streams = mode_of(options, devices).streams_weights
        is_on_gpus = are_gpus(devices[:1]) and any(are_gpus([home_of(item)]) for item in variables)
        return Target(
            devices=devices,
            primary=devices[0] if is_on_gpus and not has_workers else str(first.host),
            has_peers=len(devices) > 1 or has_workers,
            has_micro_batches=options.num_micro_batches > 1,
            xla=("GPU" if are_gpus(devices[:1]) else "CPU") if self.xla else None,
            packed=(self.packed or has_workers) and not streams,
            streams_weights=streams,
            compresses=has_workers and options.compress != "none",
        )


@contextlib.contextmanager
def noting_layers_without_jit() -> Iterator[list[Any]]:
    """Lists the layers called inside the block that have `supports_jit = False`. An LSTM sets that as it is called."""
    found: list[Any] = []

    def note(call: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = call(layer, *args, **kwargs)
        if not layer.supports_jit:
            found.append(layer)
        return result

    with hooked(keras.Layer, "__call__", note):
        yield found
