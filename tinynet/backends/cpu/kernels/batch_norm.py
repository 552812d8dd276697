"""Batch norm's statistics as one kernel, which reads its input while that is still in cache."""

from tinynet._cpu import lib
from tinynet.backends.cpu.layout import Layout
from tinynet.backends.cpu.plan_builder import padded
from tinynet.ir.tensor import Tensor
from tinynet.ops.normalization import channel_mean, channel_variance

MOMENTS = (channel_mean, channel_variance)


def add_moments(layout: Layout, x: Tensor, wanted: list[Tensor]) -> None:
    """`wanted` is the mean of `x`, its variance, or both."""
    builder, planes = layout.builder, layout.planes(x)
    count, parts = planes.cells * planes.lanes, builder.parts(3 * planes.words / builder.isa.lanes)
    copy, regions = padded(2 * lib.MOMENT_DOUBLES * planes.channels), parts if builder.by_region(count) else 1
    gathered = builder.allocate(copy * regions * builder.teams, batched=False)
    sizes = {"channels": planes.channels, "count": count, "from_stride": planes.stride, "regions": regions}
    own = builder.ref(gathered, writes=True, team=copy * regions, part=copy if regions > 1 else 0)
    builder.call(lib.KERNEL_MOMENTS, "Moments", {"from": builder.ref(planes.place), "gathered": own} | sizes, parts)
    places = {y.op: layout.place(y) for y in wanted}
    mean, variance = (places.get(op) or builder.allocate(planes.channels, batched=False) for op in MOMENTS)
    fields = {
        "gathered": builder.ref(gathered),
        "mean": builder.ref(mean, writes=True),
        "variance": builder.ref(variance, writes=True),
    }
    builder.call(lib.KERNEL_MERGE, "Moments", fields | sizes | {"copy_stride": copy // 2}, 1, builder.stage + 1)
