"""Turning the scans of a graph into `loop` ops, which is the form that back ends run.

Input: a graph in which the cells of scans are ordinary nodes (`ops/scan.py`).
Output: a graph with a `loop` for each scan, whose `Body` is a graph of its own, and a `loop_result` for each result.
Invariant: every computed tensor of a body is batched and differs from step to step. All else is computed once, outside
the loop, and passed in. Loops do not nest, and a loop of one step is replaced by its body.
Method: closure conversion, which also hoists what is invariant.
"""

import textwrap
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tinynet.ir.printing import Names, format_graph
from tinynet.ir.rewrite import Uses, substitute
from tinynet.ir.tensor import Spec, Tensor, input_, private_op, scalar, topological
from tinynet.ir.verify import report_pass
from tinynet.ops.movement import reshape
from tinynet.ops.pointwise import broadcast_like
from tinynet.ops.scan import (
    next_states_of,
    scan_final,
    scan_loop,
    scan_sequence,
    scan_state,
    scan_step,
    states_of,
    stepwise_among,
)


class Port(NamedTuple):
    """An input or an output of a body. If it is one step of a sequence, `time_axis` is that sequence's time axis."""

    tensor: Tensor
    time_axis: int | None = None


@dataclass(frozen=True, eq=False)
class Body:
    """One step of a loop. Its first `states` inputs are the states, and as many outputs are their next values."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    states: int
    steps: int
    reverse: bool

    @property
    def graph(self) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The tensors of the inputs, and those of the outputs."""
        return tuple(port.tensor for port in self.inputs), tuple(port.tensor for port in self.outputs)

    def __str__(self) -> str:
        inputs, outputs = self.graph
        names = Names(topological([*inputs, *outputs]))
        lines = f"{format_graph([*inputs, *outputs], names)}\nreturn {', '.join(names[y] for y in outputs)}"
        direction = " in reverse" * self.reverse
        return f"{{steps {self.steps}{direction}, states {self.states}:\n{textwrap.indent(lines, '    ')}\n}}"


@private_op
def loop(*operands: Tensor, body: Body) -> Spec:
    """Run `body` for each step, with an operand for each of its inputs. Its values are read through `loop_result`."""
    return Spec((), True)


@private_op
def loop_result(source: Tensor, *, index: int) -> Spec:
    """What a loop makes of its body's output `index`: a state after the last step, or a value at every step."""
    body: Body = source.attrs["body"]
    value, axis = body.outputs[index]
    shape = value.shape if axis is None else (*value.shape[:axis], body.steps, *value.shape[axis:])
    return Spec(shape, True, value.dtype)


def placeholder(like: Tensor | Spec) -> Tensor:
    """A new input of a given type."""
    return Tensor(input_, (), {"shape": like.shape}, like.shape, like.batched, like.dtype)


def _batched(x: Tensor) -> Tensor:
    return broadcast_like(x, Spec(x.shape, True))


class CellGraph:
    """The stepwise nodes that a loop's next states and some further `values` need, and what they read."""

    def __init__(self, source: Tensor, values: Sequence[Tensor], stepwise: Container[Tensor]) -> None:
        self.states = states_of(source)
        self.outputs = [*next_states_of(source), *values]

        def within_cell(node: Tensor) -> Sequence[Tensor]:
            return node.inputs if node in stepwise and node.op not in (scan_state, scan_step) else ()

        reached = topological([*self.states, *self.outputs], inputs_of=within_cell)
        self.steps = [node for node in reached if node.op is scan_step]
        self.captured = [node for node in reached if node not in stepwise and scalar(node) is None]
        self.computed = [node for node in reached if within_cell(node)]
        # The tensors outside the loop that the states, the steps and the captured tensors stand for.
        self.operands = [*(x.inputs[0] for x in (*self.states, *self.steps)), *self.captured]
        reads_foreign_state = sum(node.op is scan_state for node in reached) > len(self.states)
        if reads_foreign_state or any(x in stepwise for x in self.operands):
            raise ValueError("a scan or a recurrent layer cannot run inside the cell of another, or read its values")
        if lengths := {x.inputs[0].shape[-1] for x in self.steps} - {source.size}:
            raise ValueError(f"the sequences of a scan must have one length, not {source.size} and {min(lengths)}")
        if not all(node.batched for node in self.computed):
            raise ValueError("the cell of a scan cannot sum over the batch, as batch norm does; try LayerNorm")

    @property
    def inputs(self) -> list[Tensor]:
        """The states, the steps and the captured tensors."""
        return [*self.states, *self.steps, *self.captured]


def _single_step(cell: CellGraph, operands: Sequence[Tensor]) -> list[Tensor]:
    """The results of a loop of one step, without the loop."""
    given = {x: reshape(operand, shape=x.shape) for x, operand in zip(cell.inputs, operands, strict=True)}
    outputs = list(map(_batched, substitute(cell.outputs, given)))
    return [*outputs[: len(cell.states)], *(reshape(y, shape=(*y.shape, 1)) for y in outputs[len(cell.states) :])]


def _loop_results(
    source: Tensor,
    cell: CellGraph,
    operands: Sequence[Tensor],
    sequences: Sequence[Tensor],
    time_first: Container[Tensor],
) -> list[Tensor]:
    """The final states and then the `sequences`, as results of a new `loop`."""

    def time_axis(sequence: Tensor) -> int:
        return 0 if sequence in time_first else len(sequence.shape) - 1

    inputs = {x: Port(placeholder(x), time_axis(x.inputs[0]) if x.op is scan_step else None) for x in cell.inputs}
    values = map(_batched, substitute(cell.outputs, {x: port.tensor for x, port in inputs.items()}))
    outputs = tuple(map(Port, values, [*[None] * len(cell.states), *map(time_axis, sequences)]))
    body = Body(tuple(inputs.values()), outputs, len(cell.states), source.size, source.attrs["reverse"])
    node = loop(*operands, body=body)
    return [loop_result(node, index=index) for index in range(len(outputs))]


def _operands(cell: CellGraph, rebuilt: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The cell's operands in the new graph, each batched if the cell takes it so."""
    if not all(x in rebuilt for x in cell.operands):
        raise ValueError("the cell of a scan cannot read a result of the same scan")
    pairs = zip(cell.inputs, cell.operands, strict=True)
    return [_batched(rebuilt[x]) if inner.batched else rebuilt[x] for inner, x in pairs]


def outline_loops(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The same graph with `loop` ops in place of its scans."""
    nodes = topological(outputs)
    stepwise, uses = stepwise_among(nodes), Uses(outputs, nodes)
    if not stepwise.isdisjoint(outputs):
        raise ValueError("a value inside the cell of a scan is used outside it; return it from the cell instead")
    sequences: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    time_first = set()  # sequences that only pass from loop to loop, for which each step's values lie together
    for node in nodes:
        if node.op is scan_sequence:
            sequences[node.inputs[0]].append(node)
            if not uses.is_output(node) and all(reader.op is scan_step for reader in uses.consumers(node)):
                time_first.add(node)
        elif node.op is scan_loop and (
            uses.is_output(node) or any(reader.op not in (scan_sequence, scan_final) for reader in uses.consumers(node))
        ):
            raise ValueError("the loop of a scan has no value of its own")
    loops = [node for node in nodes if node.op is scan_loop]
    cells = {node: CellGraph(node, [y.inputs[1] for y in sequences[node]], stepwise) for node in loops}

    def outer_inputs(node: Tensor) -> Sequence[Tensor]:
        """A node's inputs without the stepwise ones, so that a walk stays outside the cells."""
        if node in cells:
            return cells[node].operands
        return node.inputs[:1] if node.op is scan_sequence else node.inputs

    rebuilt: dict[Tensor, Tensor] = {}
    results: dict[Tensor, list[Tensor]] = {}
    for node in topological(outputs, inputs_of=outer_inputs):
        if cell := cells.get(node):
            operands = _operands(cell, rebuilt)
            if node.size == 1:
                results[node] = _single_step(cell, operands)
            else:
                results[node] = _loop_results(node, cell, operands, sequences[node], time_first)
            rebuilt |= zip(sequences[node], results[node][len(cell.states) :], strict=True)
        elif node.op is scan_final and node.inputs[0] in results:
            rebuilt[node] = results[node.inputs[0]][node.attrs["index"]]
        elif node not in rebuilt and all(x in rebuilt for x in node.inputs):  # or else `_operands` will report a cycle
            rebuilt[node] = node.with_inputs([rebuilt[x] for x in node.inputs])
    outlined = [rebuilt[y] for y in outputs]
    report_pass("outline_loops", outlined)
    return outlined
