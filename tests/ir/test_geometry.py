"""The formulas of the geometry, against enumeration."""

import itertools

from tinynet.ir.geometry import Axis, same_padding


def test_the_stride_phases_hold_exactly_the_taps_that_reach_each_cell():
    for kernel, stride, dilation, offset in itertools.product(range(1, 6), range(1, 5), range(1, 5), range(3)):
        axis = Axis(3, 2, kernel, stride, dilation, offset)
        for cell in range(axis.wide):
            reaching = [tap for tap in range(kernel) if (cell + offset - tap * dilation) % stride == 0]
            assert list(axis.stride_phases()[(cell + offset) % stride]) == reaching


def test_same_padding_is_the_least_that_fits_every_window():
    for size, kernel, stride, dilation in itertools.product(range(1, 8), range(1, 5), range(1, 4), range(1, 3)):
        last_cell = range(0, size, stride)[-1] + (kernel - 1) * dilation
        before, after = same_padding(size, kernel, stride, dilation, "same")
        assert before + after == len(range(size, last_cell + 1))
        assert after - before in (0, 1)
        assert same_padding(size, kernel, stride, dilation, "same_lower") == (after, before)
