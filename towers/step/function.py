"""`tower_fn`: a function of one shard becomes a function of the whole batch."""

import dataclasses
import functools
import secrets
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from towers.cluster.joining import spread
from towers.compat.optimizers import Optimizer
from towers.compat.tensorflow.variables import hidden_variable
from towers.compat.versions import TENSORFLOW
from towers.core.pinning import Pin, device_list
from towers.core.splitting import length_of
from towers.devices.configure import default_devices
from towers.devices.names import parse_device
from towers.errors import TowersError
from towers.step.call import Call, Request
from towers.step.graph.running import Runner
from towers.step.graph.step import Step
from towers.step.memory import explaining_out_of_memory
from towers.step.modes.interface import mode_of, variable_home
from towers.step.options import StepOptions, parse_options
from towers.step.passes.randomness import keyed_on_call_and_shard
from towers.step.result import Result
from towers.step.tracing.signature import Signature, Signatures
from towers.step.tracing.trace import UserFunction
from towers.step.tuning.choice import Tuning
from towers.step.tuning.trial import candidates, settle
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
    TENSORFLOW.require()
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
    """What a function keeps for eager execution, or for one `tf.Graph`.

    A step reads its variables early and writes them late, so threads take turns through `one_call`.
    """

    is_graph: bool
    devices: list[str]
    function: UserFunction
    calls: tf.Variable | None = None
    one_call: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    variables: dict[int, Any] = dataclasses.field(default_factory=dict)
    updated: dict[int, Any] = dataclasses.field(default_factory=dict)
    runners: dict[Hashable, list[tuple[Call, list[bool], Runner]]] = dataclasses.field(default_factory=dict)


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
        with self._world().one_call:
            self._runner(request, *self._signatures.read(batch, kwargs))

    def verify(self, *batch: Any, **kwargs: Any) -> Verification:
        """Compares the loss and gradients with one device's, randomness off and batch norm synced. Changes nothing."""
        world, (signature, tensors) = self._world(), self._signatures.read(batch, kwargs)
        tuning = (self._tuning or Tuning()).within(self._options, signature.is_relaxed)
        return verify(world.function, signature, tensors, world.devices, self._options, tuning)

    def sync(self) -> tf.Operation | None:
        """Makes replicated towers see an `assign` or a restore. In a `tf.Graph`, returns the op that does."""
        world = self._world()
        with world.one_call:
            return mode_of(self._options, world.devices).sync(list(world.updated.values()))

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
            world.runners.clear()

    def _run(self, request: Request, batch: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
        with self._world().one_call:
            signature, tensors = self._signatures.read(batch, kwargs)
            runner = self._runner(request, signature, tensors)
            with self._explaining_memory(signature, tensors):
                return runner(tensors)

    def _explaining_memory(self, signature: Signature, tensors: Sequence[tf.Tensor]) -> Any:
        rows = length_of(tensors[signature.is_split.index(True)]) or 0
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
            function = UserFunction(self._fn, pin, self._options.batch_norm == "sync")
            self._worlds.setdefault(graph, _World(graph is not None, devices, function))
        return self._worlds[graph]

    def _runner(self, request: Request, signature: Signature, tensors: Sequence[tf.Tensor]) -> Runner:
        world = self._world()
        variants = world.runners.setdefault((request.key, signature, world.is_graph and tf.inside_function()), [])
        for call, trainable, runner in variants:
            if trainable == call.trainable:
                return runner

        if len(world.runners) == _SUSPICIOUS_TRACES:
            logging.warning(_RETRACING, getattr(self, "__name__", "A function"), _SUSPICIOUS_TRACES)
        if request.optimizer is not None:
            Optimizer.of(request.optimizer)
        call = Call.trace(world.function, request, signature, world.devices, self._options)
        world.variables |= {id(variable): variable for variable in call.first.variables}
        runner = Runner(self._tuned_step(call, tensors), signature.specs)
        if update := runner.step.mode.update:
            world.updated |= update.variables
            with tf.init_scope():
                self.sync()  # Another function may have made the copies, and long ago.
        if not call.captures_callers_tensors:
            variants.append((call, call.trainable, runner))
        return runner

    def _tuned_step(self, call: Call, tensors: Sequence[tf.Tensor]) -> Step:
        """The first eager call with gradients runs the trial."""
        randomness = functools.partial(keyed_on_call_and_shard, seed=self._seed, entropy=self._entropy)
        build = functools.partial(call.step, randomness=randomness, calls=lambda: self.calls)
        is_relaxed = call.signature.is_relaxed
        if self._tuning is not None or not call.request.gradients or not tf.executing_eagerly():
            return build((self._tuning or Tuning()).within(self._options, is_relaxed))
        tunings = list(candidates(call.first, self._options, call.devices, is_relaxed))
        with self._explaining_memory(call.signature, tensors):
            self._tuning, step = settle(tunings, build, tensors)
        return step


def step_of(
    function: TowerFunction, optimizer: Any, batch: tuple[Any, ...], variables: list[Any]
) -> tuple[Step, list[tf.Tensor]]:
    """The step behind `function.step`, and the tensors that it takes."""
    signature, tensors = function._signatures.read(batch, {})
    return function._runner(Request(True, variables, optimizer), signature, tensors).step, tensors


def _listed(variables: Iterable[Any] | None) -> list[Any] | None:
    if variables is None:
        return None
    if hasattr(variables, "assign"):
        raise TowersError("variables takes a list of variables. Write variables=[variable].")
    return list(variables)
