"""Calls of the kernel in native/cpu/kernels/column_pairs.h, for one sample in the plain layout.

Input: pooling or a depthwise convolution on floats, with a kernel and a stride of two columns and no padding.
Output: one call.
Invariant: no cell outside the image is read.
Method: the even and the odd columns are separated in registers, which spares the polyphase copies of both images.
"""

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.sliding_window import is_sliding_window, window_axis
from tinynet.backends.cpu.fused_ops import NO_EPILOGUE, Epilogue
from tinynet.backends.cpu.layout import TensorView
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import Fields, PlanBuilder

_PAIR = 2


def applies(conv: ConvProblem) -> bool:
    """Whether the kernel can take a gather on floats, or max pooling."""
    if conv.groups == 1 or conv.inputs > 1 or conv.outputs > 1 or not conv.x.kernel == conv.x.in_step == _PAIR:
        return False
    return all(
        is_sliding_window(axis) and window_axis(axis).offset == 0 and axis.inside_fraction() == 1
        for axis in (conv.y, conv.x)
    )


def estimate(target: Target, conv: ConvProblem) -> float:
    """The cycles for one sample."""
    machine, vectors = target.machine, conv.groups * conv.y.out_size * ceil_div(conv.x.out_size, target.simd_width)
    return vectors * (machine.pooling_cycles_per_vector + machine.pooling_cycles_per_tap * conv.y.kernel)


def emit_column_pairs(
    builder: PlanBuilder,
    conv: ConvProblem,
    x: TensorView,
    y: TensorView,
    fields: Fields,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    """Compute an op for which `applies` holds. `fields` has the weights and any bias, or else `pools`."""
    common = {
        "input": builder.read(x.start),
        "output": builder.write(y.start),
        "channels": x.channels,
        "input_stride": x.stride,
        "output_stride": y.stride,
        "rows": window_axis(conv.y),
        "columns": window_axis(conv.x),
        "low": epilogue.low,
        "high": epilogue.high,
        "split_rows": builder.splits_rows(conv.output_cells) and conv.y.out_size >= builder.group_size,
    }
    builder.call(lib.KERNEL_COLUMN_PAIRS, common | fields, builder.shards(estimate(builder.target, conv)))
