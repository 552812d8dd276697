"""Calls of the kernel for batch norm's statistics, which reads each block once, while it is still in cache."""

from tinynet._cpu import lib
from tinynet.backends.cpu.buffers import whole_cache_lines
from tinynet.backends.cpu.layout import Layout, TensorView
from tinynet.backends.cpu.plan_builder import Fields
from tinynet.ir.tensor import Tensor
from tinynet.ops.normalization import channel_mean, channel_variance

MOMENTS = (channel_mean, channel_variance)
_WORDS_PER_DOUBLE = 2


class PartialMoments:
    """The statistics of a tensor's channels, of which each thread group keeps `per_group` sets."""

    def __init__(self, layout: Layout, x: Tensor, per_group: int) -> None:
        self._layout, self._x, self._per_group = layout, x, per_group
        self._channels = x.shape[0]
        self._words = whole_cache_lines(_WORDS_PER_DOUBLE * lib.MOMENT_DOUBLES * self._channels)
        self._start = layout.builder.allocate(self._words, batched=False)

    def write(self) -> Fields:
        """The Ref through which the next call adds a block."""
        return self._layout.builder.write_partials(self._start, self._words, self._per_group)

    def merge(self, wanted: list[Tensor]) -> None:
        """Compute `wanted`, which is the mean, the variance or both, in the next stage."""
        layout, builder = self._layout, self._layout.builder
        # The kernel always writes both results, so one that is not wanted gets a scratch buffer.
        starts = {y.op: layout.start(y) for y in wanted}
        mean, variance = (starts.get(op) or builder.allocate(self._channels, batched=False) for op in MOMENTS)
        fields = {
            "partials": builder.write(self._start),
            "mean": builder.write(mean),
            "variance": builder.write(variance),
            "channels": self._channels,
            "row_ranges": self._per_group,
            "partial_stride": self._words // _WORDS_PER_DOUBLE,
        }
        if builder.is_remainder:  # it continues from the other blocks, and replaces their results
            fields["earlier"] = builder.read(layout.moments[self._x])
        layout.moments[self._x] = self._start
        builder.call(lib.KERNEL_MERGE_MOMENTS, fields, 1, builder.stage.next())


def emit_moments(layout: Layout, x: Tensor, wanted: list[Tensor], nchwc: TensorView | None = None) -> None:
    """Compute `wanted`, which is the mean of `x`, its variance or both. They are ready in the next stage.

    `nchwc` is the view of `x` if that is read in NCHWc layout.
    """
    builder, view = layout.builder, nchwc or layout.view(x)
    channel_words = view.cells * view.lanes
    cycles = builder.machine.moments_cycles_per_vector * view.words / builder.simd_width
    splits_rows = builder.splits_rows(channel_words) and not builder.splits_channels(view.channels, view.words)
    shards = builder.shards(cycles, pieces=1 if splits_rows else view.channels)
    row_ranges = shards if splits_rows else 1
    partials = PartialMoments(layout, x, row_ranges)
    sizes = {"channels": x.shape[0], "count": channel_words, "from_stride": view.stride, "row_ranges": row_ranges}
    operands = {"partials": partials.write(), "from": builder.read(view.start), "nchwc": bool(nchwc)}
    builder.call(lib.KERNEL_MOMENTS, operands | sizes, shards, channels=view.channels if row_ranges == 1 else 0)
    partials.merge(wanted)
