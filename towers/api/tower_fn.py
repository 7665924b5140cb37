"""`tower_fn`: a function of one shard becomes a function of the whole batch."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from towers.api.entry_point import COMPILED_STEPS, Door, World, decorate
from towers.api.failures import blaming_towers
from towers.api.manual_call import Call, Request
from towers.api.reference import Named, descending, named_step, plain_step
from towers.api.result import Result
from towers.api.verify import Verification, compare
from towers.cluster.joining import alone, current_workers
from towers.compat.optimizers import Optimizer
from towers.compiler.ir.lines import line_of
from towers.compiler.manual.signature import Signature, Signatures
from towers.compiler.manual.trace import UserFunction
from towers.compiler.randomness import without_randomness
from towers.core.options import StepOptions, parse_tower_fn_options
from towers.core.splitting import length_of
from towers.errors import TowersError
from towers.runtime.call_counter import Calls
from towers.runtime.manual_step import Step
from towers.runtime.out_of_memory import explaining_out_of_memory
from towers.runtime.runner import Runner, StepRunner
from towers.runtime.tuning.choice import Tuning
from towers.runtime.tuning.trial import candidates, settle

_RATE_TO_VERIFY = 0.01

_ROWS_MEET = (
    "In %s, the %s at %s:%d works across the rows of one shard, so the result is not the whole batch's. %s"
    "Use towers.function, which sees the whole batch, or current_tower().all_sum or all_gather."
)
_SUM_FOR_A_MEAN = "It is a sum, but a returned float scalar is taken for the shard's mean. "


def tower_fn(
    fn: Callable[..., Any] | None = None,
    *,
    devices: Any = None,
    seed: int | None = None,
    reduce_retracing: bool = False,
    **options: Any,
) -> Any:
    """Makes `fn`, which returns the loss of one shard, run on every device. A decorator, bare or with arguments.

    Args:
        fn: Takes one tower's shard, and returns its loss, or a dict with `loss`, `weight`, `regularization`
            and any other outputs. It is traced, like a `tf.function`.
        devices: One for each tower. By default, those of `configure_devices`.
        seed: Makes the random ops in `fn` repeat between runs.
        reduce_retracing: Leaves a length open, in place of tracing again, once it has changed.
        **options: `variable_mode`, `variable_device`, `xla`, `batch_norm`, `micro_batches`, `global_clip_norm`,
            `all_reduce`.
    """
    kind = functools.partial(TowerFunction, reduce_retracing=reduce_retracing)
    return decorate(kind, "tower_fn", fn, devices, seed, parse_tower_fn_options(options))


class TowerFunction(Door):
    """A function under `tower_fn`. Positional tensors are split; scalars and keywords go whole to each tower."""

    _warns = True

    def __init__(
        self,
        fn: Callable[..., Any],
        devices: Any,
        seed: int | None,
        options: StepOptions,
        reduce_retracing: bool = False,
    ) -> None:
        super().__init__(fn, devices, seed, options)
        self._signatures = Signatures(reduce_retracing)
        self._functions: dict[World, UserFunction] = {}

    def _with(self, fn: Callable[..., Any]) -> Door:
        return type(self)(fn, self._devices, self._seed, self._options, self._signatures.reduce_retracing)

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

    @alone()
    def verify(self, *batch: Any, **kwargs: Any) -> Verification:
        """Compares two steps, with randomness off, with plain TensorFlow's. Restores the variables."""
        world, (signature, tensors) = self._world(), self._signatures.copy().read(batch, kwargs)
        function, descent = self._function(), tf.compat.v1.train.GradientDescentOptimizer(_RATE_TO_VERIFY)

        def on_one_device(*tensors: tf.Tensor) -> Named:
            args, kwargs = signature.arguments(tensors)
            with function.store.scope():
                return descending(self._fn, call.first.trained, descent)(*args, **kwargs)

        def on_towers(*tensors: tf.Tensor) -> Named:
            result = step.run(*tensors)
            return named_step(result.loss, result.grad_norm, result.gradients or [])

        with world.one_call:
            call = self._fitted_call(Request(True, optimizer=descent), signature)
            call = dataclasses.replace(call, options=call.options.model_copy(update={"global_clip_norm": 1.0}))
            with blaming_towers():
                step = call.step(self._choice(not call.is_open), without_randomness, Calls(), self.calls_sync)
            rows = lambda tensors: tf.shape(tensors[signature.is_split.index(True)])[0]  # noqa: E731
            specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
            plain = plain_step(on_one_device, specs, rows, world.pin, without_randomness, world.devices[0])
            runner = Runner(on_towers, signature.specs)
            return compare(plain, lambda *given: runner(given), tensors, world.host)

    def _run(self, request: Request, batch: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
        with self._world().one_call:
            signature, tensors = self._signatures.read(batch, kwargs)
            runner = self._runner(request, signature, tensors)
            with self._explaining_memory(signature, tensors), self._syncing_after_a_failure(), blaming_towers():
                return runner(tensors)

    def _explaining_memory(self, signature: Signature, tensors: Sequence[tf.Tensor]) -> Any:
        rows = length_of(tensors[signature.is_split.index(True)]) or 0
        return explaining_out_of_memory(rows, self._world().devices, self._parts or self._options.parts)

    def _function(self) -> UserFunction:
        world = self._world()
        return self._functions.setdefault(world, UserFunction(self._fn, world.pin, self._options.batch_norm == "sync"))

    def _runner(self, request: Request, signature: Signature, tensors: Sequence[tf.Tensor]) -> StepRunner:
        world = self._world()
        key = request.key, signature, world.is_graph and tf.inside_function(), current_workers()
        variants = world.runners.setdefault(key, [])
        for call, trainable, runner in variants:
            if trainable == call.trainable:
                return runner

        steps = 1 + sum(len(others) for (asked, *_), others in world.runners.items() if asked == request.key)
        self._warn_if_retracing(steps)
        if request.optimizer is not None:
            Optimizer.of(request.optimizer)
        call = self._fitted_call(request, signature)
        world.variables |= {id(variable): variable for variable in call.first.variables}
        with blaming_towers():
            step = self._tuned_step(call, tensors, may_compile=not call.is_open and steps <= COMPILED_STEPS)
            runner = StepRunner(step, signature.specs)
            self._warn_if_rows_meet(call)
        self._note_copied(runner.step.mode)
        if not call.captures_callers_tensors:
            variants.append((call, call.trainable, runner))
        return runner

    def _fitted_call(self, request: Request, signature: Signature) -> Call:
        @functools.cache
        def traced(parts: int) -> Call:
            with self._tracing():
                return Call.trace(
                    self._function(), request, signature, self._world().devices, self._world().options.in_parts(parts)
                )

        def call(options: StepOptions) -> Call:
            return dataclasses.replace(traced(options.parts), options=options)

        def step(options: StepOptions) -> Step:
            return call(options).step(Tuning(), self._randomness, Calls(), calls_sync=True)

        variables = traced(self._options.parts).first.variables
        return call(self._fitted(step, variables, signature.specs, signature.batch_size))

    def _warn_if_rows_meet(self, call: Call) -> None:
        if self._warns and call.has_shards and (node := call.meeting):
            self._warns = False
            logging.warning(_ROWS_MEET, self._name, node.type, *line_of(node), _SUM_FOR_A_MEAN * call.findings.is_sum)

    def _tuned_step(self, call: Call, tensors: Sequence[tf.Tensor], may_compile: bool) -> Step:
        """Under `xla="measure"`, the first eager call with gradients runs the trial."""
        calls, trace = self._calls(), call.first
        build = functools.partial(call.step, randomness=self._randomness, calls=calls, calls_sync=self.calls_sync)
        if not (self._is_to_be_measured and call.request.gradients):
            return build(self._choice(may_compile))
        rule, sums = self._choice(may_compile), trace.sums.values()
        tunings = list(candidates(rule, trace.nodes, trace.captures.values(), sums, call.devices, may_compile))
        with self._explaining_memory(call.signature, tensors):
            self._tuning, step = settle(tunings, build, tensors)
        return step


def _listed(variables: Iterable[Any] | None) -> list[Any] | None:
    if variables is None:
        return None
    if hasattr(variables, "assign"):
        raise TowersError("variables takes a list of variables. Write variables=[variable].")
    return list(variables)
