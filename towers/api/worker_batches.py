"""What a call of `function` has to settle with the other workers before it runs."""

import dataclasses
import itertools
from collections.abc import Sequence

import tensorflow as tf

from towers.cluster.barrier import Activity, digest
from towers.cluster.collectives import HOST
from towers.cluster.workers import Workers
from towers.compiler.tracing.arguments import Arguments
from towers.compiler.tracing.global_trace import GlobalTrace
from towers.core.options import StepOptions
from towers.core.splitting import Span, length_of
from towers.errors import TowersError
from towers.runtime.workers import CrossWorker


def given_global_batch(arguments: Arguments, workers: Workers, towers: int) -> Arguments:
    """Of a call in which every worker has the whole batch, and computes the rows that its `towers` would get."""
    size = arguments.batch_size
    own = None if size is None else Span(0, size).share(workers.index, workers.count, towers).size
    return dataclasses.replace(arguments, given="whole", local_batch_size=own)


def given_in_shares(arguments: Arguments, workers: Workers, has_ended: bool = False) -> Arguments:
    """Of a call whose batch is all workers' rows, in their order. A worker without any takes the others' shapes."""
    if stray := arguments.left_out_of_batch:
        kind = "Tensor" if isinstance(stray[0], tf.Tensor) else type(stray[0]).__name__
        raise TowersError(
            f"With rows='own', every positional array is this worker's share of the batch, and so must be dense and as "
            f"long as the first, but one is a {kind} of shape {stray[0].shape}. Pad ragged rows, and pass what is the "
            "same on all workers by keyword."
        )
    shapes = [tensor.shape[1:].as_list() for tensor in arguments.batch]
    if not tf.executing_eagerly():
        if any(None in shape for shape in shapes):
            raise TowersError("With rows='own', a call in a tf.function needs fixed lengths on all axes but the first.")
        return arguments.as_share_of(None)
    checksum = digest(shapes)
    shares, checksums, ended = workers.poll(
        arguments.batch_size or 0, checksum, has_ended, doing=Activity.READING
    ).T.tolist()
    if all(ended):
        raise StopIteration
    if len(set(checksums)) > 1:
        agreed = zip(arguments.batch, _shapes_of_rows(shapes, shares, workers), strict=True)
        arguments = arguments.replacing({id(tensor): _shaped(tensor, row) for tensor, row in agreed})
    return arguments.as_share_of(sum(shares), tuple(shares))


def _shapes_of_rows(own: list[list[int]], shares: Sequence[int], workers: Workers) -> list[list[int]]:
    everyones = list(zip(workers.layout.tasks, workers.gather(own), strict=True))
    (first, agreed), *others = list(itertools.compress(everyones, shares)) or everyones[:1]
    for task, theirs in everyones:
        if theirs != agreed and ((task, theirs) in others or len(theirs) != len(agreed)):
            raise TowersError(
                f"The workers' shares do not make one batch: the rows of {first} have the shapes {agreed}, but those "
                f"of {task} have {theirs}. Pad them to the same lengths on every worker."
            )
    return agreed


def _shaped(tensor: tf.Tensor, row: list[int]) -> tf.Tensor:
    return tensor if length_of(tensor) else tf.reshape(tensor, [0, *row])


def global_batch_on_each(
    trace: GlobalTrace, workers: Workers, devices: Sequence[str], options: StepOptions, *tensors: tf.Tensor
) -> list[tf.Tensor]:
    """The whole batch's tensors, for a call that is not shared out. Every worker then makes all of it."""
    shares = {trace.arguments[at]: tensor for at, tensor in enumerate(tensors) if not trace.must_agree[at]}
    common = list(itertools.compress(tensors, trace.must_agree))
    with tf.device(HOST):
        joined = CrossWorker.begin(workers, len(devices), options, "whole", Span(0, 0), common=common).all_gather(
            shares
        )
        gathered = {value: tf.ensure_shape(tensor, trace.input_specs[value].shape) for value, tensor in joined.items()}
    return list(map(gathered.get, trace.arguments, tensors))
