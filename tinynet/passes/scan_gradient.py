"""The gradient of a scan, which is a scan in the other direction (backpropagation through time).

Input: a `scan_loop`, and the gradients of its results.
Output: the gradients of its initial states, of its sequences and of the tensors that its cell captures.
Invariant: the backward loop sums nothing over the batch. It leaves its operands for all steps, so that each weight's
gradient is one product over all steps and samples.
Method: the cell is differentiated once. The forward values that its gradient reads become further sequences of the
forward loop, and the gradients of the states are the states of the backward loop.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import TypeAlias

from tinynet._util.intmath import ceil_div
from tinynet.ir.geometry import Axis, Geometry, window_extent
from tinynet.ir.rewrite import substitute
from tinynet.ir.tensor import Spec, Tensor, as_tensor, private_op, topological
from tinynet.ops.convolution import weight_gradient
from tinynet.ops.indexing import add_rows
from tinynet.ops.movement import pad, reshape, transpose
from tinynet.ops.pointwise import broadcast_like
from tinynet.ops.reductions import reduce_sum
from tinynet.ops.scan import scan_final, scan_loop, scan_sequence, scan_state, scan_step, stepwise_among
from tinynet.passes.loops import CellGraph, placeholder
from tinynet.passes.lower import lower_for_gradients

Differentiate: TypeAlias = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor | None]]


@private_op
def seeded(y: Tensor, dy: Tensor) -> Spec:
    """A term of a loss that gives `y` the gradient `dy`. It is never computed."""
    return Spec((), True)


seeded.differentiate(lambda term, _: [term.inputs[1], None])


def _zeros_like(x: Tensor) -> Tensor:
    return broadcast_like(0.0, Spec(x.shape, True))


def _steps_end_to_end(sequence: Tensor, length: int) -> Tensor:
    """(channels, n, ..., steps) as (channels, steps · length, ...), with each step's n cells padded to `length`."""
    rank = len(sequence.shape)
    x = transpose(sequence, axes=(0, rank - 1, *range(1, rank - 1)))
    x = pad(x, widths=[(0, length - size if axis == 2 else 0) for axis, size in enumerate(x.shape)])
    return reshape(x, shape=(x.shape[0], -1, *x.shape[3:]))


def _weight_gradient_over_steps(wide: Tensor, narrow: Tensor, geometry: Geometry) -> Tensor:
    steps = wide.shape[-1]
    if not geometry.axes:  # a dense layer at each step is a convolution with one tap
        total = weight_gradient(wide, narrow, geometry=geometry._replace(axes=(Axis(steps, steps),)))
        return reshape(total, shape=geometry.weight_shape)
    # The steps are laid along the first axis, with so many zeros between them that no window reaches two.
    axis = geometry.axes[0]
    gap = window_extent(axis.kernel, axis.dilation) + abs(axis.offset)
    period = max(axis.narrow, ceil_div(axis.wide, axis.stride)) + ceil_div(gap, axis.stride)
    joined = axis._replace(wide=steps * period * axis.stride, narrow=steps * period)
    operands = _steps_end_to_end(wide, period * axis.stride), _steps_end_to_end(narrow, period)
    return weight_gradient(*operands, geometry=geometry._replace(axes=(joined, *geometry.axes[1:])))


def _sum_over_steps(node: Tensor, sequences: Sequence[Tensor]) -> Tensor:
    """A sum over the batch, also summed over the steps, given each of its operands at every step."""
    if node.op is weight_gradient:
        return _weight_gradient_over_steps(sequences[0], sequences[1], node.attrs["geometry"])
    if node.op is add_rows:  # the ids of all steps are more ids
        values = reshape(transpose(sequences[0], axes=(0, 2, 1)), shape=(-1, node.shape[1]))
        return add_rows(values, reshape(sequences[1], shape=(-1,)), **node.attrs)
    if node.op is not reduce_sum:
        raise ValueError(f"the weights of {node.op.name} cannot be trained in the cell of a scan; apply it before")
    total = reduce_sum(sequences[0], axes=(*node.attrs["axes"], len(node.shape)), batch=True)
    return reshape(total, shape=node.shape)


def _cell_gradients(
    source: Tensor, cell: CellGraph, seeds: Sequence[Tensor], wanted: Sequence[Tensor], differentiate: Differentiate
) -> tuple[dict[Tensor, Tensor], dict[Tensor, Tensor]]:
    """The gradients of the `wanted` inputs of a cell in one step, given those of its outputs.

    They are built on placeholders, so that no pass sees past the cell. The second result says what the backward loop
    reads for each of those, and for each value of the forward pass.
    """
    free = {x: placeholder(x) for x in cell.inputs}
    free_seeds = list(map(placeholder, seeds))
    forward = [*cell.inputs, *cell.computed]
    copies = substitute([*forward, *cell.outputs], free)
    terms = [seeded(broadcast_like(y, dy), dy) for y, dy in zip(copies[len(forward) :], free_seeds, strict=True)]
    found = differentiate(sum(terms, as_tensor(0.0)), [free[x] for x in wanted])
    gradients = {x: gradient for x, gradient in zip(wanted, found, strict=True) if gradient is not None}
    lowered = lower_for_gradients([*copies[: len(forward)], *gradients.values()])
    reads = dict(zip(free_seeds, seeds, strict=True))
    at_hand = {*cell.steps, *cell.captured}
    for x, copy in zip(forward, lowered, strict=False):
        reads.setdefault(copy, x if x in at_hand else scan_step(scan_sequence(source, x)))
    return dict(zip(gradients, lowered[len(forward) :], strict=True)), reads


def scan_gradients(
    source: Tensor, adjoints: Mapping[Tensor, Tensor], active: Container[Tensor], differentiate: Differentiate
) -> list[tuple[Tensor, Tensor]]:
    """Pairs of an `active` tensor outside the loop `source` and its gradient, which may be batched though it is not.

    `adjoints` has the gradients of the loop's `scan_sequence` and `scan_final` nodes. `differentiate` is
    `autodiff.gradients`, which calls this.
    """
    sequences = [y for y in adjoints if y.op is scan_sequence]
    values = [y.inputs[1] for y in sequences]
    cell = CellGraph(source, values, stepwise_among(topological([source, *values])))
    operand_of = dict(zip(cell.inputs, cell.operands, strict=True))
    finals = {y.attrs["index"]: dy for y, dy in adjoints.items() if y.op is scan_final}
    states = [scan_state(finals.get(index, _zeros_like(x)), index=index) for index, x in enumerate(cell.states)]
    seeds = [*states, *(scan_step(adjoints[y]) for y in sequences)]
    wanted = [x for x in cell.inputs if x.op is scan_state or operand_of[x] in active]
    gradients, reads = _cell_gradients(source, cell, seeds, wanted, differentiate)

    # The gradient of an unbatched tensor is linear in some sums over the batch, which are taken after the loop.
    shared = {x: gradient for x, gradient in gradients.items() if not x.batched}
    unbatched = topological(shared.values(), inputs_of=lambda node: () if node.batched else node.inputs)
    sums = [node for node in unbatched if not node.batched and any(x.batched for x in node.inputs)]
    needed = [*(gradients[x] for x in gradients if x.batched), *(x for node in sums for x in node.inputs)]
    in_loop = dict(zip(needed, substitute(needed, reads), strict=True))

    next_states = [in_loop[gradients[x]] if x in gradients else _zeros_like(x) for x in cell.states]
    carried = list(cell.states)
    for x in cell.captured:
        if x.batched and x in gradients:  # a further state adds up its gradient
            carried.append(x)
            states.append(scan_state(_zeros_like(x), index=len(states)))
            next_states.append(states[-1] + in_loop[gradients[x]])
    reverse = not source.attrs["reverse"]
    backward = scan_loop(
        source.inputs[0], *states, *next_states, *in_loop.values(), states=len(states), reverse=reverse
    )

    def at_every_step(node: Tensor) -> Tensor:
        value = in_loop[node]
        is_sequence = value.op is scan_step and value.inputs[0].batched
        return value.inputs[0] if is_sequence else scan_sequence(backward, value)

    totals = {node: _sum_over_steps(node, list(map(at_every_step, node.inputs))) for node in sums}
    results = {x: scan_final(backward, index=index) for index, x in enumerate(carried)}
    results |= {x: at_every_step(gradients[x]) for x in cell.steps if x in gradients}
    results |= zip(shared, substitute(list(shared.values()), reads | totals), strict=True)
    return [(operand_of[x], gradient) for x, gradient in results.items() if operand_of[x] in active]
