"""Depthwise convolution of one sample in NCHWc layout, with the kernel in native/cpu/kernels/depthwise.h.

Input: a depthwise gather on floats or on words of integers, with its operands in NCHWc layout.
Output: one call.
Invariant: no cell outside the image is read.
Method: a sliding window along each row, which loads an input once for all the taps of a filter's row.
"""

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.conv.indirection import AxisPlan
from tinynet.backends.cpu.conv.operands import LinearOperands
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import PlanBuilder

_FORMS = {(2, 2), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1)}  # the widths and column strides that depthwise.h has


def _offset(axis: AxisPlan) -> int:
    return -axis.unbounded[0].taps[0][1]


def _is_sliding_window(axis: AxisPlan) -> bool:
    """Whether each output cell reads adjacent input cells, in the order of the taps."""
    if axis.out_step > 1 or axis.positions != range(axis.out_size):
        return False
    return axis.unbounded[0].taps == [(tap, tap - _offset(axis)) for tap in range(axis.kernel)]


def has_kernel(conv: ConvProblem) -> bool:
    """Whether the kernel can take a depthwise op's window."""
    slides = _is_sliding_window(conv.y) and _is_sliding_window(conv.x)
    return slides and (conv.x.kernel, conv.x.in_step) in _FORMS and _offset(conv.x) < conv.x.kernel


def estimate(target: Target, conv: ConvProblem, ukernel: int) -> float:
    """The cycles for one sample."""
    machine, y, x = target.machine, conv.y, conv.x
    tiles = ceil_div(x.out_size, lib.DEPTHWISE_TILE)
    loads = x.out_size * x.in_step + 2 * tiles * x.kernel
    per_tap_row = max(x.out_size * x.kernel / machine.fmas_per_cycle, loads / machine.loads_per_cycle)
    per_output = machine.accumulator_cycles if ukernel == lib.UKERNEL_LANEWISE else machine.reduced_accumulator_cycles
    per_row = y.kernel * per_tap_row + x.out_size * per_output + tiles * machine.tile_cycles
    return ceil_div(conv.groups * conv.outputs, target.simd_width) * y.out_size * per_row


def emit_depthwise(
    builder: PlanBuilder, conv: ConvProblem, operands: LinearOperands, weight_stride: int, split_rows: bool
) -> None:
    """Compute an op for which `has_kernel` holds. `weight_stride` leads to the weights of the next channel block."""
    x, y, weight, vectors, ukernel, epilogue = operands
    rows, columns = ((a.in_size, a.out_size, a.kernel, a.in_step, _offset(a)) for a in (conv.y, conv.x))
    fields = {
        "input": builder.read(x.start),
        "output": builder.write(y.start),
        "weights": builder.read(weight),
        **{name: builder.read(vector) for name, vector in zip(("bias", "scale"), vectors, strict=False)},
        "channel_blocks": y.channels,
        "input_stride": x.stride,
        "output_stride": y.stride,
        "weight_stride": weight_stride,
        "rows": rows,
        "columns": columns,
        "epilogue": epilogue.fields(),
        "ukernel": ukernel,
        "split_rows": split_rows,
    }
    shards = builder.group_size if split_rows else builder.shards(estimate(builder.target, conv, ukernel))
    builder.call(lib.KERNEL_DEPTHWISE, fields, shards, remark=f"channels across lanes, {conv.taps} taps")
