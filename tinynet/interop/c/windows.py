"""Direct loops for the ops that slide a window: pooling, and the convolutions that are no matrix product."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np

from tinynet._util.intmath import ceil_div
from tinynet.interop.c.memory import flat_position
from tinynet.interop.c.step import Step
from tinynet.interop.c.syntax import C_TYPES, Index, affine, divided, grouped, plus
from tinynet.ir.geometry import Axis, Geometry, table_array, window_extent
from tinynet.ir.tensor import Shape, Tensor
from tinynet.ops.convolution import scatter

_MOST_UNROLLED_TAPS = 25
_CHANNEL_BLOCK = 128  # the most channels of a cell that are accumulated at once, on the stack


class Tap(NamedTuple):
    """A position in the kernel, its number when counted row by row, and the input cell that it meets."""

    position: Index
    number: str
    cell: Index


def range_checks(value: str, lowest: int, highest: int, size: int) -> list[str]:
    """The conditions under which `value`, which lies from `lowest` to `highest`, is an index into `size` cells."""
    return [f"{value} >= 0"] * (lowest < 0) + [f"{value} < {size}"] * (highest >= size)


@contextmanager
def _taps(step: Step, geometry: Geometry, cell: Index, *, transposed: bool) -> Iterator[Tap]:
    """Loop over the taps that connect a narrow `cell` to the wide side or, if `transposed`, the reverse."""
    kernel = geometry.weight_shape[2:]
    with step.loops("k", kernel) as position:
        conditions, met = [], []  # `met` is the cell on the other side that the tap connects to.
        for n, (axis, at, tap) in enumerate(zip(geometry.axes, cell, position, strict=True)):
            reach = (axis.kernel - 1) * axis.dilation
            if transposed:
                shifted = step.let("int", f"at{n}", affine([(at, 1), (tap, -axis.dilation)], axis.offset))
                bounds = axis.offset - reach, axis.wide - 1 + axis.offset, axis.narrow * axis.stride
                conditions += range_checks(shifted, *bounds) + [f"{shifted} % {axis.stride} == 0"] * (axis.stride > 1)
                met.append(divided(shifted, axis.stride))
            else:
                met.append(step.let("int", f"at{n}", affine([(at, axis.stride), (tap, axis.dilation)], -axis.offset)))
                last = (axis.narrow - 1) * axis.stride + reach - axis.offset
                conditions += range_checks(met[-1], -axis.offset, last, axis.wide)
        with step.provided(conditions):
            yield Tap(position, flat_position(position, kernel), met)


# Adds the statements for one tap and channel. It receives the tap, the output's index, and the accumulators' index.
_Update = Callable[[Tap, Index, str], None]


def _accumulate(
    step: Step,
    node: Tensor,
    accumulators: dict[str, tuple[str, str]],
    update: _Update,
    outcome: Callable[[str, str], str] | None = None,
    *,
    transposed: bool = False,
    cells: AbstractContextManager[Index] | None = None,
) -> None:
    """The loops of a window op, with the channels innermost.

    `accumulators` has the type and the initial value of each array. An element of the result is `outcome(channel, j)`,
    or else element j of the first array. `cells` writes the loops over the cells, if these are not all.
    """
    channels, geometry = node.shape[0], node.attrs["geometry"]
    block = min(channels, _CHANNEL_BLOCK)
    with cells or step.loops("i", node.shape[1:]) as cell, step.loop("first", channels, block) as first:
        count = step.run_length("count", channels, first, block)
        step.add(*(f"{c_type} {name}[{block}];" for name, (c_type, _) in accumulators.items()))
        with step.loop("j", block, vector=True) as j:
            step.add(*(f"{name}[{j}] = {initial};" for name, (_, initial) in accumulators.items()))
        with _taps(step, geometry, cell, transposed=transposed) as tap, step.loop("j", count, vector=True) as j:
            update(tap, [plus(first, j), *cell], j)
        with step.loop("j", count, vector=True) as j:
            channel = plus(first, j)
            step.store([channel, *cell], outcome(channel, j) if outcome else f"{next(iter(accumulators))}[{j}]")


def with_bias(step: Step, node: Tensor, total: str, channel: str) -> str:
    """A linear op's result, from the sum of its products."""
    total = f"(float){total}" if node.inputs[0].dtype == "int8" else total
    return " + ".join([total, *(step.load(step.operand(bias), [channel]) for bias in node.inputs[2:])])


def _connected(step: Step, geometry: Geometry, narrow_channel: str, wide_channel: str) -> list[str]:
    """The condition under which a connection table joins two channels."""
    if geometry.table is None:
        return []
    position = affine([(narrow_channel, geometry.wide_channels), (wide_channel, 1)])
    return [step.lookup(table_array(geometry.table).ravel().astype(int).tolist(), position, "A connection table")]


def _interior(axis: Axis) -> range:
    """The narrow cells of an axis whose taps all avoid the padding."""
    last = (axis.wide - window_extent(axis.kernel, axis.dilation) + axis.offset) // axis.stride
    return range(max(ceil_div(axis.offset, axis.stride), 0), min(last + 1, axis.narrow))


def _depthwise_interior(step: Step, node: Tensor, interior: list[range]) -> None:
    """The cells that avoid the padding take all their taps in one expression, which keeps the sums in registers."""
    x, weight, axes = step.operand(node.inputs[0]), step.operand(node.inputs[1]), node.attrs["geometry"].axes
    with step.loops("i", list(map(len, interior))) as counters:
        cell = [affine([(counter, 1)], cells.start) for counter, cells in zip(counters, interior, strict=True)]
        first = [affine([(at, axis.stride)], -axis.offset) for at, axis in zip(cell, axes, strict=True)]
        corner = step.let(f"{C_TYPES[x.buffer.dtype]} *", "corner", f"&{step.element(x, ['0', *first])}")
        with step.loop("j", node.shape[0], vector=True) as j:
            step.add(f"{'int32_t sum = 0' if node.inputs[0].dtype == 'int8' else 'float sum = 0.0f'};")
            for taps in itertools.product(*(range(axis.kernel) for axis in axes)):
                shift = [str(tap * axis.dilation) for tap, axis in zip(taps, axes, strict=True)]
                value = x.decoded(f"{corner}[{affine(zip([j, *shift], x.view.strides, strict=True))}]")
                step.add(f"sum += {value} * {step.load(weight, [j, '0', *map(str, taps)])};")
            step.store([j, *cell], with_bias(step, node, "sum", j))


@contextmanager
def _border(step: Step, shape: Shape, interior: list[range]) -> Iterator[Index]:
    """Loop over the cells that are not in the `interior`. They are listed, as GCC vectorizes nothing behind a test."""
    outside = np.ones(shape, bool)
    outside[np.ix_(*interior)] = False
    with step.loop("n", int(outside.sum())) as n:
        positions = [step.lookup(axis.tolist(), n, "The cells at the border") for axis in np.nonzero(outside)]
        yield [step.let("int", f"i{axis}", position) for axis, position in enumerate(positions)]


def direct_convolution(step: Step, node: Tensor) -> None:
    """`gather` or `scatter` as plain loops. It suits depthwise ops, and takes weights that are computed at run time."""
    geometry, transposed = node.attrs["geometry"], node.op is scatter
    x, weight = step.image(node.inputs[0]), step.operand(node.inputs[1])
    inputs, outputs = x.shape[0] // geometry.groups, node.shape[0] // geometry.groups  # of a group

    def update(tap: Tap, index: Index, j: str) -> None:
        with step.loop("c", inputs) as c:
            source = affine([(divided(index[0], outputs), inputs), (c, 1)])
            pair = (source, f"{grouped(index[0])} % {outputs}") if transposed else (index[0], c)
            with step.provided(_connected(step, geometry, *pair)):
                factors = step.load(x, [source, *tap.cell]), step.load(weight, [*pair, *tap.position])
                step.add(f"sums[{j}] += {' * '.join(factors)};")

    sums = {"sums": ("int32_t", "0") if node.inputs[0].dtype == "int8" else ("float", "0.0f")}
    interior, cells = list(map(_interior, geometry.axes)), None
    is_small_depthwise = inputs == outputs == 1 and math.prod(weight.shape[2:]) <= _MOST_UNROLLED_TAPS
    if is_small_depthwise and not transposed and geometry.table is None and all(interior):
        _depthwise_interior(step, node, interior)
        if tuple(map(len, interior)) == node.shape[1:]:
            return
        cells = _border(step, node.shape[1:], interior)
    _accumulate(
        step,
        node,
        sums,
        update,
        lambda c, j: with_bias(step, node, f"sums[{j}]", c),
        transposed=transposed,
        cells=cells,
    )


def weight_gradient(step: Step, node: Tensor) -> None:
    """For each weight, the sum over the cells that it connects."""
    geometry = node.attrs["geometry"]
    wide, narrow = map(step.operand, node.inputs)
    step.order = tuple(range(len(node.shape)))
    with step.elements(node.shape, step.order) as index:
        row, column, *position = index
        channel = affine([(divided(row, node.shape[0] // geometry.groups), node.shape[1]), (column, 1)])
        step.add("float sum = 0.0f;")
        with step.loops("cell", geometry.narrow_shape[1:]) as cell:
            conditions, met = _connected(step, geometry, row, column), []
            for n, (axis, at, tap) in enumerate(zip(geometry.axes, cell, position, strict=True)):
                met.append(step.let("int", f"at{n}", affine([(at, axis.stride), (tap, axis.dilation)], -axis.offset)))
                conditions += range_checks(met[-1], -axis.offset, axis.wide, axis.wide)
            with step.provided(conditions):
                step.add(f"sum += {step.load(wide, [channel, *met])} * {step.load(narrow, [row, *cell])};")
        step.store(index, "sum")


def window_max(step: Step, node: Tensor) -> None:
    """The largest value in each window."""
    x = step.image(node.inputs[0])

    def update(tap: Tap, index: Index, j: str) -> None:
        step.add(f"largest[{j}] = $max(largest[{j}], {step.load(x, [index[0], *tap.cell])});")

    _accumulate(step, node, {"largest": ("float", "-INFINITY")}, update)


def window_argmax(step: Step, node: Tensor) -> None:
    """The number of the first tap with the largest value in each window."""
    x = step.image(node.inputs[0])

    def update(tap: Tap, index: Index, j: str) -> None:
        value = step.let("float", "value", step.load(x, [index[0], *tap.cell]))
        step.add(f"taps[{j}] = $select({value} > largest[{j}], (float){grouped(tap.number)}, taps[{j}]);")
        step.add(f"largest[{j}] = $max(largest[{j}], {value});")

    _accumulate(step, node, {"taps": ("float", "0.0f"), "largest": ("float", "-INFINITY")}, update)


def window_pick_or_place(step: Step, node: Tensor, *, transposed: bool) -> None:
    """The value at each window's named tap or, if `transposed`, the sum of the values whose named tap meets a cell."""
    x, taps = step.image(node.inputs[0]), step.operand(node.inputs[1])

    def update(tap: Tap, index: Index, j: str) -> None:
        source = [index[0], *tap.cell]
        named = step.load(taps, source if transposed else index)
        step.add(f"sums[{j}] += $select({named} == (float){grouped(tap.number)}, {step.load(x, source)}, 0.0f);")

    _accumulate(step, node, {"sums": ("float", "0.0f")}, update, transposed=transposed)
