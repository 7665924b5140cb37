"""`tower_fn`: a function of one shard becomes a function of the whole batch."""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from towers.cluster.joining import spread
from towers.compat.optimizers import Optimizer
from towers.compat.tensorflow.variables import hidden_variable
from towers.core.pinning import Pin, device_list
from towers.devices.configure import default_devices
from towers.devices.names import parse_device
from towers.errors import TowersError
from towers.step.call import Compiled, Request, Traced
from towers.step.graph.step import Program
from towers.step.graph.workers import agreed_tuning
from towers.step.memory import explaining_out_of_memory
from towers.step.modes.replicated import refresh, variable_home
from towers.step.options import StepOptions, parse_options
from towers.step.passes.randomness import keyed_on_call_and_shard
from towers.step.result import Result
from towers.step.tracing.signature import Signature, Signatures
from towers.step.tracing.trace import Model
from towers.step.tuning.choice import Tuning
from towers.step.tuning.trial import fastest
from towers.step.verify import Verification, verify

_SUSPICIOUS_TRACES = 20
_RETRACING = (
    "%s has been traced for %d different calls, which is slow. "
    "Pass numbers that change as tensors or NumPy scalars, and keep one optimizer."
)


def tower_fn(
    fn: Callable[..., Any] | None = None, *, devices: Any = None, seed: int | None = None, **options: Any
) -> Any:
    """Makes `fn`, which returns the loss of one shard, run on every device. A decorator, bare or with arguments.

    Args:
        fn: Takes one tower's shard, and returns its loss, or a dict with `loss`, `weight`, `regularization`
            and any other outputs. It is traced, like a `tf.function`.
        devices: One for each tower. By default, those of `configure_devices`.
        seed: Makes the random ops in `fn` repeat between runs.
        **options: `variable_mode`, `variable_device`, `xla`, `batch_norm`, `micro_batches`, `global_clip_norm`.
    """
    checked = parse_options(options)
    if seed is not None and not hasattr(seed, "__index__"):
        raise TowersError(f"seed must be an integer or None, not {seed!r}.")
    if fn is None:
        return functools.partial(tower_fn, devices=devices, seed=seed, **options)
    if not callable(fn):
        raise TowersError(f"tower_fn takes a function, not {fn!r}. Name its other arguments: tower_fn(devices=...).")
    return TowerFunction(fn, devices, None if seed is None else int(seed), checked)


@dataclasses.dataclass(eq=False)
class _World:
    """What a function keeps for eager execution, or for one `tf.Graph`."""

    is_graph: bool
    devices: list[str]
    model: Model
    calls: tf.Variable | None = None
    variables: dict[int, Any] = dataclasses.field(default_factory=dict)
    mirrored: dict[int, Any] = dataclasses.field(default_factory=dict)
    compiled: dict[Hashable, list[tuple[Traced, list[bool], Compiled]]] = dataclasses.field(default_factory=dict)


class TowerFunction:
    """A function under `tower_fn`. Positional tensors are split; scalars and keywords go whole to each tower."""

    def __init__(self, fn: Callable[..., Any], devices: Any, seed: int | None, options: StepOptions) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._devices, self._seed, self._options = fn, devices, seed, options
        self._entropy = secrets.randbits(63)
        self._signatures = Signatures()
        self._worlds: dict[tf.Graph | None, _World] = {}
        self._tuning: Tuning | None = None

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: Any, owner: type | None = None) -> "TowerFunction":
        """A decorated method becomes a function of its own for each object."""
        if instance is None:
            return self
        bound = TowerFunction(self._fn.__get__(instance, owner), self._devices, self._seed, self._options)
        return vars(instance).setdefault(self._attribute, bound)

    def __call__(self, *batch: Any, **kwargs: Any) -> Result:
        """The loss and the outputs, without gradients."""
        return self._run(Request(), batch, kwargs)

    def gradients(self, *batch: Any, variables: Iterable[Any] | None = None, **kwargs: Any) -> Result:
        """Also the averaged `(gradient, variable)` pairs, of all trainable variables or of `variables`."""
        return self._run(Request(True, _listed(variables)), batch, kwargs)

    def step(
        self,
        optimizer: Any,
        *batch: Any,
        variables: Iterable[Any] | None = None,
        global_step: Any = None,
        **kwargs: Any,
    ) -> Result:
        """Also one update, which `global_step` counts. In a `tf.Graph`, the result's `train_op` makes it."""
        return self._run(Request(True, _listed(variables), optimizer, global_step), batch, kwargs)

    def prepare(
        self,
        optimizer: Any,
        *batch: Any,
        variables: Iterable[Any] | None = None,
        global_step: Any = None,
        **kwargs: Any,
    ) -> None:
        """Makes variables and slots and settles `tuning`, as the first `step` would, but trains nothing."""
        request = Request(True, _listed(variables), optimizer, global_step)
        self._compiled(request, *self._signatures.read(batch, kwargs))

    def verify(self, *batch: Any, **kwargs: Any) -> Verification:
        """Compares the loss and gradients with one device's, randomness off and batch norm synced. Changes nothing."""
        world, (signature, tensors) = self._world(), self._signatures.read(batch, kwargs)
        tuning = (self._tuning or Tuning()).within(self._options, signature.is_relaxed)
        return verify(world.model, signature, tensors, world.devices, self._options, tuning)

    def sync(self) -> tf.Operation | None:
        """Makes replicated towers see an `assign` or a restore. In a `tf.Graph`, returns the op that does."""
        return refresh(list(self._world().mirrored.values()))

    @property
    def variables(self) -> list[Any]:
        """Every variable that the function has used, from its first call on."""
        return list(self._world().variables.values())

    @property
    def calls(self) -> tf.Variable:
        """Counts the calls that drew random numbers, and keys the next draws. Checkpoint it to resume exactly."""
        world = self._world()
        if world.calls is None:
            host = str(parse_device(world.devices[0]).host)
            world.calls = hidden_variable(lambda: tf.constant(0, tf.int64), "calls", host)
        return world.calls

    @property
    def tuning(self) -> dict[str, bool] | None:
        """How the step is compiled, once that is settled. Set it to an earlier value to skip the trial."""
        return None if self._tuning is None else dataclasses.asdict(self._tuning)

    @tuning.setter
    def tuning(self, choice: dict[str, bool] | None) -> None:
        self._tuning = None if choice is None else Tuning.parse(choice).within(self._options)
        for world in self._worlds.values():
            world.compiled.clear()

    def _run(self, request: Request, batch: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
        signature, tensors = self._signatures.read(batch, kwargs)
        compiled = self._compiled(request, signature, tensors)
        with self._explaining_memory(signature, tensors):
            return compiled(tensors)

    def _explaining_memory(self, signature: Signature, tensors: Sequence[tf.Tensor]) -> Any:
        rows = tensors[signature.is_split.index(True)].shape[0] or 0
        return explaining_out_of_memory(rows, self._world().devices, self._options.micro_batches)

    def _world(self) -> _World:
        graph = None
        if not tf.compat.v1.executing_eagerly_outside_functions():
            with tf.init_scope():
                graph = tf.compat.v1.get_default_graph()
        if graph not in self._worlds:
            asked = default_devices() if self._devices is None else self._devices
            devices = spread([str(device) for device in device_list(asked, "devices")])
            pin = Pin(device_list(variable_home(self._options, devices), "variable_device"))
            self._worlds[graph] = _World(
                graph is not None, devices, Model(self._fn, pin, self._options.batch_norm == "sync")
            )
        return self._worlds[graph]

    def _compiled(self, request: Request, signature: Signature, tensors: Sequence[tf.Tensor]) -> Compiled:
        world = self._world()
        variants = world.compiled.setdefault((request.key, signature, world.is_graph and tf.inside_function()), [])
        for traced, trainable, compiled in variants:
            if trainable == traced.trainable:
                return compiled

        if len(world.compiled) == _SUSPICIOUS_TRACES:
            logging.warning(_RETRACING, getattr(self, "__name__", "A function"), _SUSPICIOUS_TRACES)
        if request.optimizer is not None:
            Optimizer.of(request.optimizer)
        traced = Traced.make(world.model, request, signature, world.devices, self._options)
        world.variables |= {id(variable): variable for variable in traced.first.variables}
        random = functools.partial(keyed_on_call_and_shard, seed=self._seed, entropy=self._entropy)

        def build(tuning: Tuning) -> Program:
            return traced.program(tuning, random, lambda: self.calls)

        if self._tuning is None and request.gradients and tf.executing_eagerly():
            with self._explaining_memory(signature, tensors):
                self._tuning, program = agreed_tuning(lambda: fastest(traced, build, tensors), build)
        else:
            program = build((self._tuning or Tuning()).within(self._options, signature.is_relaxed))
        compiled = Compiled(program, signature)
        if updates := program.updates:
            world.mirrored |= {id(variable): variable for variable in updates.mirrored}
            with tf.init_scope():
                self.sync()  # Another function may have made the copies, and long ago.
        if not traced.captures_callers_tensors:
            variants.append((traced, traced.trainable, compiled))
        return compiled


def program_of(
    function: TowerFunction, optimizer: Any, batch: tuple[Any, ...], variables: list[Any]
) -> tuple[Program, list[tf.Tensor]]:
    """The program behind `function.step`, and the tensors that it takes."""
    signature, tensors = function._signatures.read(batch, {})
    return function._compiled(Request(True, variables, optimizer), signature, tensors).program, tensors


def _listed(variables: Iterable[Any] | None) -> list[Any] | None:
    if variables is None:
        return None
    if hasattr(variables, "assign"):
        raise TowersError("variables takes a list of variables. Write variables=[variable].")
    return list(variables)
