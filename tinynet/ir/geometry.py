"""The one geometry behind convolution, deconvolution, pooling and dense layers.

It connects a *wide* side (a convolution's input, a deconvolution's output) to a *narrow* side (a convolution's output,
a deconvolution's input). A *cell* is a spatial position, and a *tap* is a position in the kernel. Along each axis,
narrow cell i and tap t meet wide cell

    i·stride + t·dilation − offset.

A cell outside the wide side takes no part, so padding is never stored: every padding mode is an offset and a size.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tinynet._util.checks import check_choice, check_int_tuple
from tinynet._util.intmath import ceil_div
from tinynet.ir.tensor import Array, Shape

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]
Table: TypeAlias = tuple[str, ...]  # a connection table: a row of "0" and "1" for each channel of one side

SAME = ("same", "same_lower")
CAUSAL = "causal"  # the padding with which no output depends on a later input
MAX_SPAN = 2**20  # the most cells in a stride, a pad or a dilated kernel


class Axis(NamedTuple):
    """One spatial axis: the sizes of the two sides, and the window that slides over the wide one."""

    wide: int
    narrow: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    offset: int = 0  # the padding before the wide side

    def cells_of_tap(self, tap: int) -> tuple[range, range]:
        """The narrow cells for which a tap lands inside the wide side, and the wide cells where it lands."""
        shift = tap * self.dilation - self.offset
        first = max(0, ceil_div(-shift, self.stride))
        stop = max(first, min(self.narrow, (self.wide - 1 - shift) // self.stride + 1))
        return range(first, stop), range(first * self.stride + shift, stop * self.stride + shift, self.stride)

    @property
    def tap_period(self) -> int:
        """The distance between consecutive taps of one stride phase."""
        return self.stride // math.gcd(self.stride, self.dilation)

    def stride_phases(self) -> list[range]:
        """The polyphase decomposition: for each stride phase p, the taps that land on it, which may be none.

        Wide cell w has the phase p and the position q for which w + offset = q·stride + p. Each tap t of that phase
        connects it to narrow cell q − t·dilation // stride, so a phase of a deconvolution is a convolution of stride 1.
        Phases that begin beyond the end of the wide side are left out.
        """
        period = self.tap_period
        first_taps = {tap * self.dilation % self.stride: tap for tap in range(min(self.kernel, period))}
        count = min(self.stride, self.wide + self.offset)
        return [range(first_taps.get(phase, self.kernel), self.kernel, period) for phase in range(count)]


class Geometry(NamedTuple):
    """The axes and channels of a linear or pooling op. A dense layer has no axes."""

    axes: tuple[Axis, ...]
    wide_channels: int
    narrow_channels: int
    groups: int = 1
    table: Table | None = None  # a row for each narrow channel; the weights of unconnected pairs count as zero

    @property
    def wide_shape(self) -> Shape:
        """(wide channels, *wide sizes)."""
        return (self.wide_channels, *[axis.wide for axis in self.axes])

    @property
    def narrow_shape(self) -> Shape:
        """(narrow channels, *narrow sizes)."""
        return (self.narrow_channels, *[axis.narrow for axis in self.axes])

    @property
    def weight_shape(self) -> Shape:
        """(narrow channels, wide channels of a group, *kernel sizes)."""
        return (self.narrow_channels, self.wide_channels // self.groups, *[axis.kernel for axis in self.axes])

    @property
    def plane(self) -> tuple[Axis, Axis]:
        """The axes as (rows, columns), with missing ones of size 1, so that kernels need only the 2-D case."""
        if len(self.axes) > 2:
            raise ValueError(f"a geometry of {len(self.axes)} axes is no plane; lower its op to 2-D first")
        rows, columns = (Axis(1, 1), Axis(1, 1), *self.axes)[-2:]
        return rows, columns


def table_array(table: Table) -> Array:
    """A connection table as a matrix of booleans."""
    characters = np.frombuffer("".join(table).encode(), np.uint8)
    return np.equal(characters, ord("1")).reshape(len(table), -1)


def table_rows(connected: Array) -> Table:
    """A matrix of booleans as a connection table, which is hashable and can be stored in a model file."""
    return tuple(row.tobytes().decode() for row in connected.astype(np.uint8) + ord("0"))


def window_extent(kernel: int, dilation: int) -> int:
    """The cells from the first tap of a dilated kernel to its last."""
    return dilation * (kernel - 1) + 1


def split_same_padding(total: int, mode: str) -> tuple[int, int]:
    """`total` cells of padding as (before, after). "same" puts an odd cell after, and "same_lower" puts it before."""
    total = max(total, 0)
    before = (total + 1) // 2 if mode == "same_lower" else total // 2
    return before, total - before


def same_padding(size: int, kernel: int, stride: int, dilation: int, mode: str) -> tuple[int, int]:
    """The (before, after) padding with which a convolution of `size` cells gives ceil(size / stride) cells."""
    covered = (ceil_div(size, stride) - 1) * stride + window_extent(kernel, dilation)
    return split_same_padding(covered - size, mode)


def check_padding(padding: Padding, rank: int) -> str | tuple[Shape, ...]:
    """A user's padding as "causal" or one of the "same" modes, or as a (before, after) pair for each axis."""
    if isinstance(padding, str):
        if padding == CAUSAL and rank != 1:
            raise ValueError(
                f'padding "causal" is for 1-D layers; on {rank} axes, give a (before, after) pair for each'
            )
        modes: dict[str, str | tuple[Shape, ...]] = {"valid": ((0, 0),) * rank}
        modes |= {mode: mode for mode in (*SAME, CAUSAL)}
        return check_choice(padding, modes, "padding")
    return check_margins(padding, rank, "padding")


def check_margins(widths: Padding, rank: int, what: str) -> tuple[Shape, ...]:
    """A user's widths as a (before, after) pair for each axis. With one axis, two numbers are its pair."""
    items = widths if isinstance(widths, Sequence) and not isinstance(widths, str) else (widths,) * rank
    if rank == 1 and len(items) == 2 and not isinstance(items[0], Sequence):
        return (check_int_tuple(items, 2, what, 0),)
    if len(items) != rank:
        raise ValueError(f"{what} takes a number or a (before, after) pair for each of {rank} axes, not {widths!r}")
    return tuple(check_int_tuple(item, 2, what, 0) for item in items)


def ceil_mode_padding(rank: int, size: Sizes, stride: Sizes | None, padding: Padding) -> str | tuple[Shape, ...]:
    """The padding with which pooling keeps a last, partial window, at every input size.

    Another stride − 1 cells at the end round the output size up. At most size − 1 in all keep a cell of the input in
    the last window. The named modes give ceil(n / stride) cells already.
    """
    pads = check_padding(padding, rank)
    if isinstance(pads, str):
        return pads
    sizes, strides = check_int_tuple(size, rank, "size"), check_int_tuple(stride or size, rank, "stride")
    return tuple(
        (before, max(after, min(after + step - 1, taps - 1)))
        for (before, after), taps, step in zip(pads, sizes, strides, strict=True)
    )


def check_output(
    padding: Padding, output_padding: Sizes, output_size: Sizes | None, rank: int
) -> tuple[Shape, Shape | None]:
    """A deconvolution's `output_padding` and `output_size` for each axis. Its padding mode allows only one of them."""
    extra_cells = check_int_tuple(output_padding, rank, "output_padding", 0)
    if padding in SAME and any(extra_cells):
        raise ValueError(f"output_padding does not go with padding={padding!r}; give output_size instead")
    if padding not in SAME and output_size is not None:
        raise ValueError(f'output_size goes with padding "same" or "same_lower", not {padding!r}; use output_padding')
    return extra_cells, None if output_size is None else check_int_tuple(output_size, rank, "output_size")


def conv_padding(size: int, kernel: int, stride: int, dilation: int, padding: str | Shape) -> Shape:
    """The (before, after) padding of one axis of a convolution, for a mode or a pair from `check_padding`."""
    if padding == CAUSAL:
        return window_extent(kernel, dilation) - 1, 0
    return same_padding(size, kernel, stride, dilation, padding) if isinstance(padding, str) else padding


def _conv_axis(size: int, kernel: int, stride: int, dilation: int, padding: str | Shape) -> Axis:
    before, after = conv_padding(size, kernel, stride, dilation, padding)
    narrow = (before + size + after - window_extent(kernel, dilation)) // stride + 1
    return Axis(size, narrow, kernel, stride, dilation, before)


def _deconv_axis(
    size: int, kernel: int, stride: int, dilation: int, padding: str | Shape, extra_cells: int, output_size: int | None
) -> Axis:
    uncropped = (size - 1) * stride + window_extent(kernel, dilation)
    if padding == CAUSAL:
        before, wide = 0, size * stride + extra_cells
    elif isinstance(padding, str):
        wide = output_size or size * stride
        before, _ = split_same_padding(uncropped - wide, padding)
    else:
        before, after = padding
        wide = uncropped + extra_cells - before - after
    return Axis(wide, size, kernel, stride, dilation, before)


def resolve_conv_axes(
    sizes: Shape,
    kernel: Sizes,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    *,
    transposed: bool = False,
    output_padding: Sizes = 0,
    output_size: Sizes | None = None,
) -> tuple[Axis, ...]:
    """The axes of a convolution on an input of `sizes` or, if `transposed`, of a deconvolution."""
    rank = len(sizes)
    pads = check_padding(padding, rank)
    extra_cells, output_sizes = check_output(padding, output_padding, output_size, rank)
    kernels = check_int_tuple(kernel, rank, "kernel")
    strides = check_int_tuple(stride, rank, "stride")
    dilations = check_int_tuple(dilation, rank, "dilation")
    axes = []
    for i, size in enumerate(sizes):
        window = kernels[i], strides[i], dilations[i]
        pad = pads if isinstance(pads, str) else pads[i]
        if transposed:
            axis = _deconv_axis(size, *window, pad, extra_cells[i], output_sizes[i] if output_sizes else None)
        else:
            axis = _conv_axis(size, *window, pad)
        extent = window_extent(axis.kernel, axis.dilation)
        if min(axis.wide, axis.narrow) < 1:
            cause = "padding crops all of its output" if transposed else f"it is smaller than the window of {extent}"
            raise ValueError(f"an input of size {sizes} gives no output on axis {i}: {cause}; change size or padding")
        if max(axis.stride, axis.dilation, extent, axis.offset) > MAX_SPAN:
            raise ValueError(f"strides, pads and dilated kernels may span at most {MAX_SPAN:,} cells")
        axes.append(axis)
    return tuple(axes)
