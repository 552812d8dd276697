"""Calls of the kernel in native/cpu/kernels/sliding_window.h, which writes one sample in NCHWc layout.

Input: a depthwise gather on floats or on words of integers, max pooling, or a gather on a plain image of floats.
Output: one call.
Invariant: no cell outside the image is read.
Method: a window that slides along each row, and loads an input once for all the taps of a filter's row.
"""

from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.buffers import BufferRef, Stage
from tinynet.backends.cpu.conv.indirection import AxisPlan
from tinynet.backends.cpu.conv.nchwc_views import splits_pixels
from tinynet.backends.cpu.conv.operands import LinearOperands
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.fused_ops import NO_EPILOGUE
from tinynet.backends.cpu.kernels.packing import Packing
from tinynet.backends.cpu.layout import TensorView
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import Fields, PlanBuilder

# The widths and column strides that the kernel has.
_POOLING_FORMS = {(2, 2), (3, 1), (3, 2)}
_FILTER_FORMS = _POOLING_FORMS | {(4, 2), (5, 1), (5, 2), (7, 1)}

_CELLS_PER_VECTOR = {lib.UKERNEL_INT16X2: 2, lib.UKERNEL_INT8X4_SWAPPED: 4}  # of an input that holds integers
_SHUFFLES_PER_VECTOR = 2  # to give each lane one channel of those cells


class WindowAxis(NamedTuple):
    """Output cell i reads `kernel` input cells from i·stride − offset on, as in plan.h."""

    input_size: int
    output_size: int
    kernel: int
    stride: int
    offset: int


def window_axis(axis: AxisPlan) -> WindowAxis:
    """Describe an axis for which `is_sliding_window` holds."""
    return WindowAxis(axis.in_size, axis.out_size, axis.kernel, axis.in_step, _offset(axis))


def _offset(axis: AxisPlan) -> int:
    """The cells of padding before the first input cell."""
    return -axis.unbounded[0].taps[0][1]


def is_sliding_window(axis: AxisPlan) -> bool:
    """Whether each output cell reads adjacent input cells, in the order of the taps."""
    if axis.out_step > 1 or axis.positions != range(axis.out_size):
        return False
    return axis.unbounded[0].taps == [(tap, tap - _offset(axis)) for tap in range(axis.kernel)]


def has_kernel(conv: ConvProblem, pooling: bool = False) -> bool:
    """Whether the kernel can take an op's window."""
    is_known = (conv.x.kernel, conv.x.in_step) in (_POOLING_FORMS if pooling else _FILTER_FORMS)
    return is_known and is_sliding_window(conv.y) and is_sliding_window(conv.x) and _offset(conv.x) < conv.x.kernel


def estimate(target: Target, conv: ConvProblem, ukernel: int) -> float:
    """The cycles for one sample."""
    machine, y, x = target.machine, conv.y, conv.x
    tiles = ceil_div(x.out_size, lib.WINDOW_TILE)
    loads = x.out_size * x.in_step + 2 * tiles * x.kernel
    per_tap_row = max(x.out_size * x.kernel / machine.fmas_per_cycle, loads / machine.loads_per_cycle)
    if ukernel == lib.UKERNEL_BROADCAST:  # in a long sum, a tile with few outputs waits for its own results
        per_tap_row = conv.inputs * (max(per_tap_row, tiles * x.kernel * machine.fma_latency_cycles) + tiles)
    per_output = machine.accumulator_cycles
    if cells := _CELLS_PER_VECTOR.get(ukernel):
        products = x.out_size * (x.kernel + cells - 1) / cells
        per_tap_row = (products + _SHUFFLES_PER_VECTOR * loads / cells) / machine.fmas_per_cycle
        per_output = machine.reduced_accumulator_cycles
    per_row = y.kernel * per_tap_row + x.out_size * per_output + tiles * machine.tile_cycles
    return ceil_div(conv.groups * conv.outputs, target.simd_width) * y.out_size * per_row


def _integer_filters(
    builder: PlanBuilder, conv: ConvProblem, ukernel: int, packed: BufferRef, packing: Packing, stage: Stage
) -> tuple[BufferRef, int]:
    """The kernel's weights and the stride of their channel blocks, from those in `packed`."""
    stride = conv.y.kernel * (conv.x.kernel + _CELLS_PER_VECTOR[ukernel] - 1) * builder.simd_width
    filters = builder.allocate(packing.channel_blocks * stride, batched=packed.buffer.batched)
    fields = {
        "from": builder.read(packed),
        "to": builder.write(filters),
        "channel_blocks": packing.channel_blocks,
        "from_stride": packing.channel_block_words,
        "to_stride": stride,
        "rows": conv.y.kernel,
        "columns": conv.x.kernel,
        "ukernel": ukernel,
    }
    builder.call(lib.KERNEL_WINDOW_FILTERS, fields, 1, stage)
    return filters, stride


def emit_filter_windows(
    builder: PlanBuilder, conv: ConvProblem, operands: LinearOperands, packing: Packing, weight_stage: Stage
) -> None:
    """Compute a linear op for which `has_kernel` holds, and whose weights and vectors are packed."""
    x, y, weight, vectors, ukernel, epilogue = operands
    stride = packing.channel_block_words
    if ukernel in _CELLS_PER_VECTOR:
        weight, stride = _integer_filters(builder, conv, ukernel, weight, packing, weight_stage)
    fields: Fields = dict(zip(("weights", "bias", "scale"), map(builder.read, [weight, *vectors]), strict=False))
    emit_sliding_window(builder, conv, ukernel, x, y, fields | {"weight_stride": stride, "epilogue": epilogue.fields()})


def emit_sliding_window(
    builder: PlanBuilder, conv: ConvProblem, ukernel: int, x: TensorView, y: TensorView, fields: Fields
) -> None:
    """Compute an op for which `has_kernel` holds. `fields` has any weights, bias, scale and epilogue."""
    split_rows = splits_pixels(builder, conv.groups * conv.outputs, conv.output_cells) or y.channels == 1
    split_rows = split_rows and conv.y.out_size >= builder.group_size
    common = {
        "input": builder.read(x.start),
        "output": builder.write(y.start),
        "channel_blocks": y.channels,
        "input_channels": conv.inputs,
        "input_stride": x.stride,
        "output_stride": y.stride,
        "rows": window_axis(conv.y),
        "columns": window_axis(conv.x),
        "epilogue": NO_EPILOGUE.fields(),
        "ukernel": ukernel,
        "split_rows": split_rows,
    }
    shards = builder.shards(estimate(builder.target, conv, ukernel))
    if split_rows and builder.splits_rows(conv.output_cells * builder.simd_width):
        shards = builder.group_size
    remark = f"channels across lanes, {conv.taps} taps"
    builder.call(lib.KERNEL_SLIDING_WINDOW, common | fields, shards, remark=remark)
