"""`towers.plan`: of a saved model, or of the training step that a config describes."""

import dataclasses
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from towers.compat.tensorflow.split_variables import shards_of
from towers.devices.sizes import bytes_in
from towers.errors import TowersError
from towers.placement.predict.placer import check_gpus
from towers.placement.predict.planning import Memory, ModelSource, Plan, graph_of, plan_graph
from towers.placement.predict.problems import Problem
from towers.placement.read.graph import Graph, GraphNode, reachable
from towers.training.config.reading import ConfigSource, load_config

if TYPE_CHECKING:
    from towers.compiler.memory.peaks import Peak

MAX_TOWERS = 256
_FILLS_REPLICAS = re.compile(r"/parameters/(cond|All|VarIsInitializedOp)")


def plan(
    model: ModelSource | None = None,
    gpus: int = 1,
    *,
    soft: bool = False,
    config: ConfigSource | None = None,
    memory: int | str | None = None,
) -> Plan:
    """Where TensorFlow would put every op on a machine with `gpus` GPUs, and all that would stop it. Needs no GPU.

    Args:
        model: The path of a SavedModel, a .meta file or a GraphDef; or a `tf.Graph` or `GraphDef`. It is never run.
        gpus: How many GPUs the machine has.
        soft: Whether soft placement is allowed.
        config: In place of `model`, what `towers.run` takes. Its training step is planned with a tower on each GPU.
        memory: With `config`, each GPU's memory, in bytes or like "16GiB".
    """
    check_gpus(gpus)
    if model is not None and config is None and memory is None:
        return plan_graph(graph_of(model), gpus, soft)
    if model is not None or config is None:
        raise TowersError("Plan either a model or a config. Only a config's step is checked against a memory size.")
    if gpus > MAX_TOWERS:
        raise TowersError(f"A step can be planned for at most {MAX_TOWERS} GPUs, not {gpus:,}.")
    return _plan_step(config, gpus, soft, None if memory is None else bytes_in(memory))


def _plan_step(source: ConfigSource, gpus: int, soft: bool, limit: int | None) -> Plan:
    # Imported here, because a saved model's plan has no use for Keras and the trainer.
    from towers.training.job import load_data
    from towers.training.planning.modes import MODES, Modes, with_step
    from towers.training.planning.step_graph import step_graph

    config = load_config(source)
    modes = Modes(config, [f"/gpu:{index}" for index in range(gpus)] or ["/cpu:0"], load_data(config), limit)
    choice = modes.choose()
    graph_def, learner = step_graph(with_step(config, choice.step), modes.devices, modes.data, limit)
    found = plan_graph(graph_def, gpus, soft, _in_every_step)
    if not gpus:
        return dataclasses.replace(found, fits=None if limit is None else True)
    peaks = modes.search(choice.step.mode_on(modes.devices)).peaks(choice.step.num_micro_batches) or ()
    problems = []
    if limit is not None and choice.peak.total > limit:
        problems.append(Problem("out_of_memory", "", *modes.refusal(choice, limit)))
    return dataclasses.replace(
        found,
        ok=found.ok and not problems,
        problems=found.problems + problems,
        memory=[_memory(found, learner, peak) for peak in peaks],
        fits=None if limit is None else not problems,
        modes=[modes.fit(mode) for mode in MODES],
        choice=choice.why,
    )


def _in_every_step(graph: Graph) -> set[GraphNode]:
    """The nodes that depend on the batch, and their inputs: no initializer, nor the replicas' first broadcast."""
    batch = [node for node in graph.nodes if node.op == "Placeholder"]
    fed = reachable(batch, lambda node: (edge.target for edge in node.consumers))
    needed = reachable(fed, lambda node: (edge.source for edge in (*node.inputs.values(), *node.controls)))
    return {node for node in needed if not _FILLS_REPLICAS.search(node.name)}


def _memory(found: Plan, learner: Any, peak: "Peak") -> Memory:
    from towers.compat.keras.variables import backend_variable

    def at_home(variables: Iterable[Any]) -> list[Any]:
        shards = (shard for variable in variables for shard in shards_of(backend_variable(variable)))
        return [shard for shard in shards if found.placement.get(shard.handle.op.name) == peak.device]

    mode, slots, trained = learner.job.mode, learner.optimizer.variables, learner.job.trainable
    held = found.variable_bytes.get(peak.device, 0)
    state = min(_bytes_of(slots if mode.has_copies else at_home(slots)), held)
    gradients = _bytes_of(at_home(trained) if mode.streams_weights else trained)
    received = sum(transfer.bytes for transfer in found.transfers if transfer.destination == peak.device)
    total = held + gradients + received
    return Memory(peak.device, held - state, state, gradients, received, total, peak.activations, peak.total)


def _bytes_of(variables: Iterable[Any]) -> int:
    return sum(tf.TensorShape(v.shape).num_elements() * tf.as_dtype(v.dtype).size for v in variables)
