"""The one geometry behind convolution, deconvolution, pooling and dense layers.

It links a *wide* side (a convolution's input, a deconvolution's output) to a *narrow* side. Along each axis, narrow
cell i and tap t meet wide cell i·stride + t·dilation − offset; a cell outside the wide side takes no part.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tinynet._util.checks import check_choice, check_int_tuple
from tinynet._util.intmath import ceil_div
from tinynet.ir.tensor import Array, Shape

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]
Table: TypeAlias = tuple[str, ...]  # a row of "0" and "1" for each channel of one side

SAME = ("same", "same_lower")
MAX_SPAN = 2**20  # of a stride, a pad or a dilated kernel


class Axis(NamedTuple):
    wide: int
    narrow: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    offset: int = 0

    def reach(self, tap: int) -> tuple[range, range]:
        """The narrow cells for which a tap lands inside the wide side, and the wide cells where it lands."""
        shift = tap * self.dilation - self.offset
        first = max(0, ceil_div(-shift, self.stride))
        stop = max(first, min(self.narrow, (self.wide - 1 - shift) // self.stride + 1))
        return range(first, stop), range(first * self.stride + shift, stop * self.stride + shift, self.stride)


class Geometry(NamedTuple):
    """Weights have shape (narrow_channels, wide_channels / groups, *kernel). A dense layer has no axes."""

    axes: tuple[Axis, ...]
    wide_channels: int
    narrow_channels: int
    groups: int = 1
    table: Table | None = None  # a row for each narrow channel; weights of unconnected pairs count as zero

    @property
    def wide_shape(self) -> Shape:
        return (self.wide_channels, *(axis.wide for axis in self.axes))

    @property
    def narrow_shape(self) -> Shape:
        return (self.narrow_channels, *(axis.narrow for axis in self.axes))

    @property
    def weight_shape(self) -> Shape:
        return (self.narrow_channels, self.wide_channels // self.groups, *(axis.kernel for axis in self.axes))

    @property
    def plane(self) -> tuple[Axis, Axis]:
        """The axes as (rows, columns), so that kernels need only the 2-D case."""
        rows, columns = (Axis(1, 1), Axis(1, 1), *self.axes)[-2:]
        return rows, columns


def table_array(table: Table) -> Array:
    return np.equal(np.frombuffer("".join(table).encode(), np.uint8), ord("1")).reshape(len(table), -1)


def table_rows(connected: Array) -> Table:
    return tuple(row.tobytes().decode() for row in connected.astype(np.uint8) + ord("0"))


def check_padding(padding: Padding, rank: int) -> str | tuple[Shape, ...]:
    """One of the "same" modes, or a (before, after) pair for each axis."""
    if isinstance(padding, str):
        modes: dict[str, str | tuple[Shape, ...]] = {"valid": ((0, 0),) * rank} | {mode: mode for mode in SAME}
        return check_choice(padding, modes, "padding")
    return check_margins(padding, rank, "padding")


def check_margins(widths: Padding, rank: int, what: str) -> tuple[Shape, ...]:
    """A (before, after) pair for each axis."""
    items = widths if isinstance(widths, Sequence) and not isinstance(widths, str) else (widths,) * rank
    if rank == 1 and len(items) == 2 and not isinstance(items[0], Sequence):
        return (check_int_tuple(items, 2, what, 0),)
    if len(items) != rank:
        raise ValueError(f"{what} takes a number or a (before, after) pair for each of {rank} axes, not {widths!r}")
    return tuple(check_int_tuple(item, 2, what, 0) for item in items)


def check_output(
    padding: Padding, output_padding: Sizes, output_size: Sizes | None, rank: int
) -> tuple[Shape, Shape | None]:
    extra = check_int_tuple(output_padding, rank, "output_padding", 0)
    if padding in SAME and any(extra):
        raise ValueError(f"output_padding does not go with padding={padding!r}; give output_size instead")
    if padding not in SAME and output_size is not None:
        raise ValueError(f'output_size goes with padding "same" or "same_lower", not {padding!r}; use output_padding')
    return extra, None if output_size is None else check_int_tuple(output_size, rank, "output_size")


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
    extra, wanted = check_output(padding, output_padding, output_size, rank)
    kernels, strides = check_int_tuple(kernel, rank, "kernel"), check_int_tuple(stride, rank, "stride")
    dilations = check_int_tuple(dilation, rank, "dilation")
    axes = []
    for a, (n, k, s, d) in enumerate(zip(sizes, kernels, strides, dilations, strict=True)):
        extent = d * (k - 1) + 1
        if isinstance(pads, str):
            wide, narrow = (wanted[a] if wanted else n * s, n) if transposed else (n, ceil_div(n, s))
            cut = max((narrow - 1) * s + extent - wide, 0)
            offset = (cut + (pads == "same_lower")) // 2
        else:
            offset, margin = pads[a][0], sum(pads[a])
            wide, narrow = (
                ((n - 1) * s + extent + extra[a] - margin, n) if transposed else (n, (n + margin - extent) // s + 1)
            )
        if min(wide, narrow) < 1:
            cause = "padding crops all of its output" if transposed else f"it is smaller than the window of {extent}"
            raise ValueError(f"an input of size {sizes} gives no output on axis {a}: {cause}; change size or padding")
        if max(s, d, extent, offset) > MAX_SPAN:
            raise ValueError(f"strides, pads and dilated kernels may span at most {MAX_SPAN:,} cells")
        axes.append(Axis(wide, narrow, k, s, d, offset))
    return tuple(axes)
