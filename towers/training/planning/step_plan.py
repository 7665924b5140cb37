"""`towers.plan`: of a saved model, or of the training step that a config describes."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from towers.errors import TowersError
from towers.placement.predict.placer import check_gpus
from towers.placement.predict.planning import Memory, ModelSource, Plan, graph_of, plan_graph
from towers.placement.predict.problems import Problem
from towers.placement.read.graph import Graph, GraphNode, reachable
from towers.placement.report.tables import size
from towers.training.config.reading import ConfigSource, load_config

MAX_TOWERS = 256
_FILLS_REPLICAS = re.compile(r"/parameters/(cond|All|VarIsInitializedOp)")
_SIZE = re.compile(r"\s*(\d{1,15}(?:\.\d+)?)\s*([KMGT])(?:i?B)?\s*", re.IGNORECASE)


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
    return _plan_step(config, gpus, soft, None if memory is None else _bytes_in(memory))


def _plan_step(config: ConfigSource, gpus: int, soft: bool, limit: int | None) -> Plan:
    # Imported here, because a saved model's plan has no use for Keras and the trainer.
    from towers.step.modes.interface import mode_of
    from towers.training.planning.step_graph import step_graph

    graph_def, learner = step_graph(load_config(config), gpus)
    found = plan_graph(graph_def, gpus, soft, _in_every_step)
    has_copies = mode_of(learner.job.config.step, learner.job.devices).has_copies
    memory = [_memory(found, learner, f"/device:GPU:{index}", has_copies) for index in range(gpus)]
    too_large = [_too_large(use, limit) for use in memory if limit is not None and use.total > limit]
    return dataclasses.replace(
        found,
        ok=found.ok and not too_large,
        problems=found.problems + too_large,
        memory=memory,
        fits=None if limit is None else not too_large,
    )


def _in_every_step(graph: Graph) -> set[GraphNode]:
    """What the batch leads to, and all that this needs: no initializer, nor the first filling of the replicas."""
    batch = [node for node in graph.nodes if node.op == "Placeholder"]
    fed = reachable(batch, lambda node: (edge.target for edge in node.consumers))
    needed = reachable(fed, lambda node: (edge.source for edge in (*node.inputs.values(), *node.controls)))
    return {node for node in needed if not _FILLS_REPLICAS.search(node.name)}


def _memory(found: Plan, learner: Any, device: str, has_copies: bool) -> Memory:
    held = found.variable_bytes.get(device, 0)
    slots = [s for s in learner.optimizer.variables if has_copies or found.placement.get(s.handle.op.name) == device]
    state, gradients = min(_bytes_of(slots), held), _bytes_of(learner.job.trainable)
    variables = held - state
    received = sum(transfer.bytes for transfer in found.transfers if transfer.destination == device)
    return Memory(device, variables, state, gradients, received, variables + state + gradients + received)


def _too_large(use: Memory, limit: int) -> Problem:
    message = f"{use.device} needs {size(use.total)} before any activations, and has {size(limit)}."
    fix = (
        "Keep variables and optimizer state on the CPU (step.variable_mode: central), or train fewer (train.trainable)."
    )
    return Problem("out_of_memory", "", message, fix)


def _bytes_of(variables: Iterable[Any]) -> int:
    return sum(tf.TensorShape(v.shape).num_elements() * tf.as_dtype(v.dtype).size for v in variables)


def _bytes_in(memory: int | str) -> int:
    """Cards are sold in binary units under decimal names, so 16GB is 16GiB."""
    if isinstance(memory, int) and memory > 0:
        return memory
    if not (match := _SIZE.fullmatch(str(memory))):
        raise TowersError(f"{memory!r} is not a memory size. Write it with its unit, like 16GiB or 512MiB.")
    return int(float(match[1]) * 1024 ** (1 + "KMGT".index(match[2].upper())))
