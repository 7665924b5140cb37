"""A trace of the whole batch, read as nodes over the step's tensors and variables."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.compat.keras.variables import as_known, backend_variable, is_split, name_of
from towers.compat.tensorflow.graphs import as_returned
from towers.compat.tensorflow.variables import is_result_of_a_write
from towers.compiler.ir.effects import reads_after_python, written_handles
from towers.compiler.ir.nodes import LOOPS, Node, Values, prune, read_function
from towers.compiler.tracing.traced_call import StepKey, TracedCall
from towers.compiler.tracing.tracer import observations_of
from towers.errors import TowersError


@dataclasses.dataclass(frozen=True, eq=False)
class WholeTrace:
    """The nodes read the dense `arguments`, the handles of the `variables` and the `captures`, and give the `results`.

    `function` is what they were read from, and has these `inputs`. It `updates` if it calls an optimizer. The
    `unmanaged` variables are among the captures, and may be written.
    """

    function: Any
    inputs: list[str]
    specs: dict[str, tf.TensorSpec]
    nodes: list[Node]
    arguments: list[str]
    is_split: list[bool]
    batch_size: int | None
    own_rows: int | None
    is_given_whole: bool
    variables: dict[str, Any]
    unmanaged: list[Any]
    captures: dict[str, tf.Tensor]
    results: list[str]
    updates: bool

    @property
    def own_specs(self) -> list[tf.TensorSpec]:
        """Those of the dense tensors that this process is given."""
        specs = zip(map(self.specs.__getitem__, self.arguments), self.is_split, strict=True)
        rows = self.batch_size if self.is_given_whole else self.own_rows
        return [tf.TensorSpec([rows, *s.shape[1:]], s.dtype) if is_split else s for s, is_split in specs]

    @functools.cached_property
    def written(self) -> list[Any]:
        handles = {handle for node in self.nodes for handle in written_handles(node)}
        return [variable for handle, variable in self.variables.items() if handle in handles] + self.unmanaged

    @property
    def has_split_table(self) -> bool:
        return any(map(is_split, self.variables.values()))

    def given(self, tensors: Sequence[tf.Tensor]) -> Values:
        """All that the nodes read from outside, for a call on these dense tensors."""
        handles = {name: backend_variable(variable).handle for name, variable in self.variables.items()}
        return dict(zip(self.arguments, tensors, strict=True)) | self.captures | handles

    def function_inputs(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """All that `function` takes, its captures included."""
        return list(map(self.given(tensors).__getitem__, self.inputs))

    @property
    def python_may_assign(self) -> bool:
        """Whether the code has a variable read after a `py_function`, which may write it unseen."""
        return any(reads_after_python(self.function.graph))

    def returned(self, tensors: Sequence[tf.Tensor]) -> Any:
        """What the function returns, made of its dense results."""
        return as_returned(self.function, tensors)


def read_trace(call: TracedCall, key: StepKey) -> WholeTrace:
    graph, seen = call.function.graph, observations_of(call.function)
    passed = {id(item.handle): as_known(item) for item in call.passed.values() if not is_result_of_a_write(item)}
    owners = seen.ledger.known_owners(graph) | passed
    inputs, captures = _named_inputs(call)
    arguments = [inputs[at] for at in call.inputs]
    shapes = dict(zip(arguments, key.shapes, strict=True))
    specs = {
        name: tf.TensorSpec(shapes.get(name, tensor.shape), tensor.dtype)
        for name, tensor in zip(inputs, graph.inputs, strict=True)
    }
    nodes, results = read_function(graph, inputs, opens_xla=True)
    nodes = prune(nodes, results)
    known, aliased = {name: owners[id(item)] for name, item in captures.items() if id(item) in owners}, _aliased(nodes)
    variables = {name: variable for name, variable in known.items() if name not in aliased}
    unmanaged = [variable for name, variable in known.items() if name in aliased]
    if tables := list(filter(is_split, unmanaged)):
        raise TowersError(
            f"'{name_of(tables[0])}' is split by rows, so its handle cannot be passed on, nor used in a dataset. "
            "Look its rows up in the function itself."
        )
    return WholeTrace(
        call.function,
        inputs,
        specs,
        nodes,
        arguments,
        list(key.is_split),
        key.batch_size,
        key.own_rows,
        key.given in ("alone", "whole"),
        variables,
        unmanaged,
        {name: item for name, item in captures.items() if name not in variables},
        results,
        bool(seen.optimizers),
    )


def _named_inputs(call: TracedCall) -> tuple[list[str], dict[str, tf.Tensor]]:
    """The names of the function's inputs, and the tensors behind those that are the same in every call.

    A variable that is passed counts as captured. If the function also captures it, both inputs have one name.
    """
    graph = call.function.graph
    first = len(graph.inputs) - len(call.function.captured_inputs)
    fixed = {at: item.handle for at, item in call.passed.items()} | dict(enumerate(graph.external_captures, first))
    by_id = {id(tensor): f"capture/{at}" for at, tensor in fixed.items()}
    names = [by_id[id(fixed[at])] if at in fixed else f"argument/{at}" for at in range(len(graph.inputs))]
    return names, {names[at]: tensor for at, tensor in fixed.items()}


def _aliased(nodes: Sequence[Node]) -> set[str]:
    """Handles that go on under another name, or inside a dataset. No mode could keep track of their variables' uses."""

    def hands_on(node: Node) -> bool:
        if node.op is None or node.type in LOOPS:
            return False
        is_dataset = any("Dataset" in kind for kind in (node.type, *node.op.inner_types()))
        return is_dataset or tf.resource in {tensor.dtype for tensor in node.op.source.outputs}

    return {name for node in filter(hands_on, nodes) for name in node.inputs}
