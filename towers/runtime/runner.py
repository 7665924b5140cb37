"""Runs a step: eagerly, inside a caller's `tf.function`, or in a `Session`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorflow as tf

from towers.compat.tensorflow.functions import on_gradient
from towers.compat.tensorflow.graphs import call, leave_results_in_place
from towers.compat.tensorflow.handles import eager_function, is_for_eager_calls_only
from towers.compiler.ir.nodes import trace_function
from towers.core.splitting import Shards
from towers.errors import TowersError
from towers.runtime.progress import with_progress
from towers.runtime.workers import calling_workers


class Runner:
    """Calls `build`, which adds a step's ops, as a TensorFlow function: one for eager calls, and one for graphs."""

    def __init__(self, build: Callable[..., Any], specs: Sequence[tf.TensorSpec], is_compiled: bool = False) -> None:
        self._build, self._specs, self._is_compiled = build, specs, is_compiled

    def __call__(self, tensors: Sequence[Any]) -> Any:
        with tf.device(None), calling_workers():
            if not any(isinstance(item, Shards) for item in tensors):
                if tf.executing_eagerly():
                    return self._for_eager_calls(tensors)
                if not is_for_eager_calls_only():
                    return _without_gradient(call(self._for_graphs, tensors))
            # The trainer's loop or Keras's step, each traced once. No other graph can share what is made for them.
            inputs = [item.tensors if isinstance(item, Shards) else item for item in tensors]
            specs = [
                tuple(tf.TensorSpec(shard.shape, shard.dtype) for shard in item) if isinstance(item, tuple) else spec
                for item, spec in zip(inputs, self._specs, strict=True)
            ]
            return _without_gradient(call(trace_function(self._run, specs), tf.nest.flatten(inputs)))

    @functools.cached_property
    def _for_eager_calls(self) -> Callable[[Sequence[tf.Tensor]], Any]:
        return with_progress(eager_function(self._run, self._specs), self._is_compiled)

    @functools.cached_property
    def _for_graphs(self) -> Any:
        return trace_function(self._run, self._specs)

    def _run(self, *inputs: Any) -> Any:
        """A tuple among the inputs stands for the tensors of `Shards`."""
        results = self._build(*(Shards(item) if isinstance(item, tuple) else item for item in inputs))
        leave_results_in_place()
        return results


def _without_gradient(results: Any) -> Any:
    """A step's ops are copies, which have lost their `stop_gradient`s and custom gradients."""

    def refuse() -> NoReturn:
        raise TowersError(
            "A gradient is taken through a step that towers has split over the devices, by tf.gradients or by a tape "
            "around a tf.function that was traced without one. Take the gradient inside the step, or call that "
            "tf.function outside the tape."
        )

    on_gradient(results, refuse)
    return results


def dry_run(build: Callable[..., Any], tensors: Sequence[tf.Tensor]) -> Callable[[], Any]:
    """A function that runs a step's `towers_only` or `rehearse` on this batch, and so changes nothing."""
    runner = Runner(build, [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors])
    return functools.partial(runner._for_eager_calls, tensors)
