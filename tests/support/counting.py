"""Counts what one device does in a step, from the step's graph. Nothing is run.

    work = work_on(device, step, x, y)
    len(work.programs), work.loose, work.waits

A branch counts as its first side, which is the usual one in towers' steps and in Keras's loss scaling. The second
attempt that a step makes after an assignment is left out.
"""

import collections
import dataclasses
import functools
from unittest import mock

import tensorflow as tf

from tests.support.gpu_compiler import Program
from tests.support.graphs import before
from towers.compat.tensorflow.graphs import OpRecord
from towers.compat.tensorflow.variables import held_by
from towers.compiler.ir.inlining import FUNCTION_ATTRIBUTES, functions_of
from towers.compiler.ir.nodes import BRANCHES, CALLS, LOOPS
from towers.compiler.memory import flat

_VIEWS = {"Bitcast", "EnsureShape", "ExpandDims", "Identity", "IdentityN", "Reshape", "Squeeze", "StopGradient"}
_ON_THE_HOST = {"AssignVariableOp", "Const", "NoOp", "Placeholder", "ReadVariableOp", "Shape", "VarHandleOp"}
"""Like a view, these launch nothing: a variable and the tensors that are read from it or assigned share one buffer."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Work:
    """The `actions` of all devices in program order, and the XLA program of each call on this `device`.

    `waits` is how often the host decides something before a device, whichever waits most, starts its first program.
    """

    device: str
    actions: list
    programs: dict
    variable_bytes: int
    waits: int

    @property
    def own(self):
        return [action for action in self.actions if action.device == self.device]

    @property
    def loose(self):
        """The ops outside XLA that launch a kernel, by type."""
        outside = (action.type for action in self.own if action not in self.programs)
        return collections.Counter(kind for kind in outside if kind not in {*_VIEWS, *_ON_THE_HOST, "Copy"})

    @property
    def copies(self):
        """How many tensors arrive from other devices."""
        return sum(action.type == "Copy" for action in self.own)

    @functools.cached_property
    def compiled(self):
        return {action: program.compiled("H100") for action, program in self.programs.items()}

    @property
    def kernels(self):
        return sum(each.kernels for each in self.compiled.values()) + self.loose.total()

    def peak_bytes(self, with_temporaries=True):
        """The variables, and the most that is alive during any op: tensors between ops, and a program's temporaries."""
        buffers, last_use = {}, {}
        for at, action in enumerate(self.actions):
            is_view = action.type in _VIEWS or (action.type in ("Split", "SplitV") and len(action.inputs[0].shape) == 1)
            for value in action.outputs:
                if is_view:
                    buffers[value] = buffers.get(action.inputs[0])
                elif action.device == self.device and action.type not in _ON_THE_HOST:
                    buffers[value] = value
            last_use |= {buffers.get(value): at for value in (*action.inputs, *action.outputs)}
        freed = collections.Counter()
        for buffer in filter(None, last_use):
            freed[last_use[buffer]] += buffer.bytes
        alive = peak = 0
        for at, action in enumerate(self.actions):
            alive += sum(value.bytes for value in action.outputs if buffers.get(value) is value)
            is_program = with_temporaries and action in self.programs
            peak = max(peak, alive + (self.compiled[action].temporary_bytes if is_program else 0))
            alive -= freed[at]
        return self.variable_bytes + peak


def work_on(device, step, *batch):
    """`batch` has arrays, or the specs of tensors on the host."""
    specs = [tf.TensorSpec(item.shape, item.dtype) for item in batch]
    graph = tf.function(lambda *given: step(*given), autograph=False).get_concrete_function(*specs).graph
    device, ops, run = flat.short_name(device), {}, flat._Flattener._run

    def noting(flattener, op, inputs, *arguments):
        if _is_redo(op):  # All that counts is that the step computes its condition, the first loop variable.
            flattener.actions.append(flat.Action("NoOp", inputs[2].device, inputs[2:3], [], has_effect=True))
            return inputs
        outputs = run(flattener, op, inputs, *arguments)
        if _is_compiled(op):
            ops[outputs[0].maker if outputs else flattener.actions[-1]] = op
        return outputs

    with mock.patch.object(flat, "_inner_graph", _entered), mock.patch.object(flat._Flattener, "_run", noting):
        actions = flat.flatten(graph)
    calls = [action for action in actions if action in ops and action.device == device]
    held = (held_by(handle) for handle, _ in graph.captures if flat.short_name(handle.device or "/cpu:0") == device)
    size = sum(spec.shape.num_elements() * spec.dtype.size for spec in held if spec)
    programs = {action: Program(ops[action], list(ops[action].inputs)) for action in calls}
    firsts = {action.device: ops[action] for action in reversed(actions) if action in ops}
    return Work(device, actions, programs, size, max(map(_branches_before, firsts.values()), default=0))


def _is_compiled(op):
    return op.type in CALLS and op.node_def.attr["_XlaMustCompile"].b


def _is_redo(op):
    return op.type in LOOPS and op.name.endswith("redo")


def _entered(op):
    is_entered = op.type in FUNCTION_ATTRIBUTES and not (_is_compiled(op) or _is_redo(op))
    return functions_of(OpRecord.of(op))[0] if is_entered else None


def _branches_before(op):
    """The host decides a branch, and so has to wait for the device that computes its condition."""
    return sum(each.type in BRANCHES | LOOPS for each in before(op))
