"""Writing the functions of a graph in the order of their calls, including those in the body of a loop."""

from collections.abc import Sequence

from tinynet.interop.c.function import TIME
from tinynet.interop.c.grouping import Group, group_nodes
from tinynet.interop.c.kernels import KERNELS, VIEWS
from tinynet.interop.c.memory import Buffer, Operand, channels_last
from tinynet.interop.c.prepare import result
from tinynet.interop.c.scalar_math import EXPRESSIONS
from tinynet.interop.c.step import Repetition, Step, Storage
from tinynet.ir.rewrite import substitute
from tinynet.ir.tensor import Tensor, topological
from tinynet.ops.integer import quantize
from tinynet.ops.modes import hashed
from tinynet.ops.reductions import REDUCTIONS
from tinynet.passes.loops import Body, loop, loop_result
from tinynet.passes.lower import lower


def _runtime_nodes(storage: Storage, outputs: Sequence[Tensor]) -> list[Tensor]:
    """The nodes that are neither in memory yet nor constant.

    A `quantize` of a constant counts too: in C it gives bytes with the zero point added, which its definition does not.
    """
    nodes: dict[Tensor, None] = {}
    for node in topological(outputs, storage.operands):
        if node.op in (hashed, result, quantize) or any(x in nodes or x in storage.operands for x in node.inputs):
            nodes[node] = None
    if unknown := {node.op for node in nodes}.difference(EXPRESSIONS, REDUCTIONS, VIEWS, KERNELS, (loop, loop_result)):
        names = ", ".join(sorted(op.name for op in unknown))
        raise ValueError(f"cannot export the model as C, which has no code for these ops: {names}; try export_onnx")
    return list(nodes)


def _write_step(storage: Storage, group: Group) -> Operand:
    step = Step(storage, group)
    if group.producer is not None:
        KERNELS[group.producer.op](step, group.producer)
    step.complete()
    storage.functions.append(step)
    return step.target


def _new_operand(like: Tensor, time_axis: int | None = None, steps: int = 1) -> Operand:
    """Workspace for a tensor, or for its value at each of some `steps`."""
    shape = like.shape if time_axis is None else (*like.shape[:time_axis], steps, *like.shape[time_axis:])
    return Operand.packed(Buffer(like.dtype, like.size * steps), shape, channels_last(len(shape)))


def _write_loop(storage: Storage, node: Tensor) -> list[Operand]:
    """Write a loop's body, with copies that bring in each step and take out its results. Return where those are."""
    body: Body = node.attrs["body"]
    states, constants = [], {}
    for (inner, _), outer in zip(body.inputs[: body.states], node.inputs, strict=False):
        states.append(_new_operand(inner))
        storage.operands[inner] = states[-1]
        storage.copy(storage.operand(outer), states[-1], "The state before the first step")

    first_call = len(storage.functions)
    for (inner, axis), outer in zip(body.inputs[body.states :], node.inputs[body.states :], strict=True):
        if axis is not None:
            storage.operands[inner] = _new_operand(inner)
            storage.copy(storage.operand(outer).at(axis, TIME), storage.operands[inner], "One step of a sequence")
        elif outer in storage.operands:
            storage.operands[inner] = storage.operands[outer]
        else:
            constants[inner] = outer
    outputs = substitute(lower(body.graph[1]), constants)
    write_graph(storage, outputs)

    values, sequences = list(map(storage.operand, outputs)), []
    for (y, axis), value in zip(body.outputs[body.states :], values[body.states :], strict=True):
        assert axis is not None
        sequences.append(_new_operand(y, axis, body.steps))
        storage.copy(value, sequences[-1].at(axis, TIME), "The result of one step")
    # A next state may be an old one, or a view of it, which must be set aside before any is replaced.
    old = {state.buffer for state in states}
    next_states = [storage.reordered(x, x.order) if x.buffer in old else x for x in values[: body.states]]
    for value, state in zip(next_states, states, strict=True):
        storage.copy(value, state, "The state for the next step")
    storage.repetitions.append(Repetition(range(first_call, len(storage.functions)), body.steps, body.reverse))
    return states + sequences


def write_graph(storage: Storage, outputs: Sequence[Tensor]) -> None:
    """Add the functions that bring those of `outputs` that are not constant into memory."""
    loop_results: dict[Tensor, list[Operand]] = {}
    for group in group_nodes(_runtime_nodes(storage, outputs), outputs, KERNELS):
        root = group.root
        if root.op is loop:
            loop_results[root] = _write_loop(storage, root)
        elif root.op is loop_result:
            storage.operands[root] = loop_results[root.inputs[0]][root.attrs["index"]]
        elif root.op in VIEWS:
            storage.operands[root] = VIEWS[root.op](storage, root, storage.operands[root.inputs[0]])
        else:
            storage.operands[root] = _write_step(storage, group)
