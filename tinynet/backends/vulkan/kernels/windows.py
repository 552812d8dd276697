"""Which cells and taps meet along one axis of a `Geometry`, as symbolic indices."""

import math

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.spirv.indices import Index, Mask, within
from tinynet.ir.geometry import Axis


def wide_cell(axis: Axis, narrow: Index, tap: Index) -> Index:
    """The wide cell that a narrow cell meets through a tap. It may lie in the padding."""
    return narrow * axis.stride + tap * axis.dilation - axis.offset


def phase_taps(axis: Axis) -> int:
    """The most taps that reach one wide cell."""
    return ceil_div(axis.kernel, axis.tap_period)


def narrow_cell(axis: Axis, wide: Index, turn: Index) -> tuple[Index, Index, Mask]:
    """The narrow cell and the tap of a wide cell's term number `turn`, and the condition that there is such a tap.

    This is `Axis.stride_phases` for a cell that only the shader knows. The tap t must solve
    t·dilation ≡ wide + offset (mod stride). The narrow cell may lie outside its side.
    """
    common, step = math.gcd(axis.stride, axis.dilation), axis.tap_period
    reach, missed = divmod(wide + axis.offset, common)
    spacing = axis.dilation // common
    first = reach % step * pow(spacing, -1, step) % step
    cell = reach // step if spacing == 1 else (reach - first * spacing) // step
    tap = first + turn * step
    return cell - turn * spacing, tap, within(missed, 1) + within(tap, axis.kernel)
