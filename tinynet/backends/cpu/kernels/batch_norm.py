"""Calls of the kernel for batch norm's statistics, which reads each block once, while it is still in cache."""

from tinynet._cpu import lib
from tinynet.backends.cpu.buffers import whole_cache_lines
from tinynet.backends.cpu.layout import Layout
from tinynet.ir.tensor import Tensor
from tinynet.ops.normalization import channel_mean, channel_variance

MOMENTS = (channel_mean, channel_variance)
_WORDS_PER_DOUBLE = 2


def emit_moments(layout: Layout, x: Tensor, wanted: list[Tensor]) -> None:
    """Compute `wanted`, which is the mean of `x`, its variance or both. They are ready in the next stage."""
    builder, view = layout.builder, layout.view(x)
    channel_words = view.cells * view.lanes
    cycles = builder.machine.moments_cycles_per_vector * view.words / builder.simd_width
    splits_rows = builder.splits_rows(channel_words) and not builder.splits_channels(view.channels, view.words)
    shards = builder.shards(cycles, pieces=1 if splits_rows else view.channels)
    row_ranges = shards if splits_rows else 1
    partial_words = whole_cache_lines(_WORDS_PER_DOUBLE * lib.MOMENT_DOUBLES * view.channels)
    partials = builder.allocate(partial_words * row_ranges * builder.thread_groups, batched=False)
    sizes = {"channels": view.channels, "count": channel_words, "from_stride": view.stride, "row_ranges": row_ranges}

    per_shard = partial_words if row_ranges > 1 else 0
    operands = {
        "partials": builder.write(partials, per_thread_group=partial_words * row_ranges, per_shard=per_shard),
        "from": builder.read(view.start),
    }
    builder.call(lib.KERNEL_MOMENTS, operands | sizes, shards, channels=view.channels if row_ranges == 1 else 0)

    # The kernel always writes both results, so one that is not wanted gets a scratch buffer.
    starts = {y.op: layout.start(y) for y in wanted}
    mean, variance = (starts.get(op) or builder.allocate(view.channels, batched=False) for op in MOMENTS)
    operands = {"partials": builder.write(partials), "mean": builder.write(mean), "variance": builder.write(variance)}
    if builder.is_remainder:  # it continues from the other blocks, and replaces their results
        operands["earlier"] = builder.read(layout.moments[x])
    layout.moments[x] = partials
    sizes["partial_stride"] = partial_words // _WORDS_PER_DOUBLE
    builder.call(lib.KERNEL_MERGE_MOMENTS, operands | sizes, 1, builder.stage.next())
