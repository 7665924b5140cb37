"""`tower_fn`: a function of one shard becomes a function of the whole batch."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from towers.compat.optimizers import Optimizer
from towers.core.splitting import length_of
from towers.errors import TowersError
from towers.step.call import Call, Request
from towers.step.door import Door, World, decorate
from towers.step.graph.calls import Calls
from towers.step.graph.running import StepRunner
from towers.step.graph.step import Step
from towers.step.memory import explaining_out_of_memory
from towers.step.options import parse_options
from towers.step.result import Result
from towers.step.tracing.signature import Signature, Signatures
from towers.step.tracing.trace import UserFunction
from towers.step.tuning.choice import Tuning
from towers.step.tuning.trial import candidates, settle
from towers.step.verify import Verification, verify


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
    return decorate(TowerFunction, "tower_fn", fn, devices, seed, parse_options(options))


class TowerFunction(Door):
    """A function under `tower_fn`. Positional tensors are split; scalars and keywords go whole to each tower."""

    @functools.cached_property
    def _signatures(self) -> Signatures:
        return Signatures()

    @functools.cached_property
    def _functions(self) -> dict[World, UserFunction]:
        return {}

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
        return verify(self._function(), signature, tensors, world.devices, self._options, tuning)

    def _run(self, request: Request, batch: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
        with self._world().one_call:
            signature, tensors = self._signatures.read(batch, kwargs)
            runner = self._runner(request, signature, tensors)
            with self._explaining_memory(signature, tensors):
                return runner(tensors)

    def _explaining_memory(self, signature: Signature, tensors: Sequence[tf.Tensor]) -> Any:
        rows = length_of(tensors[signature.is_split.index(True)]) or 0
        return explaining_out_of_memory(rows, self._world().devices, self._options.micro_batches)

    def _function(self) -> UserFunction:
        world = self._world()
        return self._functions.setdefault(world, UserFunction(self._fn, world.pin, self._options.batch_norm == "sync"))

    def _runner(self, request: Request, signature: Signature, tensors: Sequence[tf.Tensor]) -> StepRunner:
        world = self._world()
        variants = world.runners.setdefault((request.key, signature, world.is_graph and tf.inside_function()), [])
        for call, trainable, runner in variants:
            if trainable == call.trainable:
                return runner

        self._warn_if_retracing()
        if request.optimizer is not None:
            Optimizer.of(request.optimizer)
        call = Call.trace(self._function(), request, signature, world.devices, self._options)
        world.variables |= {id(variable): variable for variable in call.first.variables}
        runner = StepRunner(self._tuned_step(call, tensors), signature.specs)
        if update := runner.step.mode.update:
            self._note_updated(update.variables.values())
        if not call.captures_callers_tensors:
            variants.append((call, call.trainable, runner))
        return runner

    def _tuned_step(self, call: Call, tensors: Sequence[tf.Tensor]) -> Step:
        """The first eager call with gradients runs the trial."""
        build = functools.partial(call.step, randomness=self._randomness, calls=Calls(lambda: self.calls))
        is_relaxed = call.signature.is_relaxed
        if self._tuning is not None or not call.request.gradients or not tf.executing_eagerly():
            return build((self._tuning or Tuning()).within(self._options, is_relaxed))
        trace = call.first
        tunings = list(
            candidates(
                trace.nodes, trace.captures.values(), trace.sums.values(), self._options, call.devices, is_relaxed
            )
        )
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
