"""Batch norm's statistics as one kernel, which reads its input while that is still in cache."""

from tinynet._cpu import lib
from tinynet.backends.cpu.builder import padded
from tinynet.backends.cpu.layout import Layout
from tinynet.graph.normalization import channel_mean, channel_variance
from tinynet.graph.tensor import Tensor

MOMENTS = (channel_mean, channel_variance)


def add_moments(layout: Layout, x: Tensor, wanted: list[Tensor]) -> None:
    """`wanted` is the mean of `x`, its variance, or both."""
    builder, planes = layout.builder, layout.planes(x)
    copy = padded(2 * lib.MOMENT_DOUBLES * planes.channels)
    gathered = builder.allocate(copy * builder.teams, batched=False)
    sizes = {"channels": planes.channels, "count": planes.cells * planes.lanes, "from_stride": planes.stride}
    fields = {"from": builder.ref(planes.place), "gathered": builder.ref(gathered, writes=True, team=copy)}
    builder.call(lib.KERNEL_MOMENTS, "Moments", fields | sizes, builder.parts(3 * planes.words / builder.isa.lanes))
    places = {y.op: layout.place(y) for y in wanted}
    mean, variance = (places.get(op) or builder.allocate(planes.channels, batched=False) for op in MOMENTS)
    fields = {
        "gathered": builder.ref(gathered),
        "mean": builder.ref(mean, writes=True),
        "variance": builder.ref(variance, writes=True),
    }
    builder.call(lib.KERNEL_MERGE, "Moments", fields | sizes | {"team_stride": copy // 2}, 1, builder.stage + 1)
