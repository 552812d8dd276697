"""Calls of the kernels that move values."""

import math
from collections.abc import Sequence
from typing import Any

from tinynet._cpu import lib
from tinynet.backends.cpu.layout import Layout, TensorView, merge_loops
from tinynet.backends.cpu.plan_builder import WORD, BufferRef, PlanBuilder
from tinynet.ir.tensor import Tensor
from tinynet.ops.movement import View, copies, embed

Dimension = tuple[int, int, int]  # a size, and the strides of the source and the target


def copy_cycles(words: int, vector: int) -> float:
    return 50 + 3 * words / vector


def copy(
    builder: PlanBuilder,
    source: BufferRef,
    target: BufferRef,
    dimensions: Sequence[Dimension],
    stage: int | None = None,
) -> None:
    # Writes go in order; where reads then jump, their own contiguous axis comes next, so that tiles are transposed.
    ordered = sorted((d for d in dimensions if d[0] > 1), key=lambda d: -abs(d[2]))
    ordered[:-1] = sorted(ordered[:-1], key=lambda d: d[1] == 1)
    sizes, (reads, writes) = merge_loops([d[0] for d in ordered], [[d[1] for d in ordered], [d[2] for d in ordered]])
    by_region = source.buffer.batched and reads[-2] == 1 and builder.by_region(sizes[-2])
    fields = {
        "from": builder.ref(source),
        "to": builder.ref(target, writes=True),
        "by_region": by_region,
        "nest": (len(sizes), sizes),
    }
    parts = builder.parts(copy_cycles(math.prod(sizes), builder.isa.lanes), stage)
    builder.call(lib.KERNEL_COPY, "Copy", fields | {"from_stride": reads, "to_stride": writes}, parts, stage)


def clear(
    builder: PlanBuilder, target: BufferRef, words: int, *, team: int = 0, first_block_only: bool = False
) -> None:
    fields = {"to": builder.ref(target, writes=True, team=team), "count": words, "first_block_only": first_block_only}
    builder.call(lib.KERNEL_CLEAR, "Clear", fields, builder.parts(words / builder.isa.lanes))


def add_move(layout: Layout, node: Tensor) -> None:
    """A transpose, concat, extract or embed."""
    target = layout.planes(node)
    if node.op is embed:
        clear(layout.builder, target.place, target.words)
    views = [View(0, layout.strides(x)) for x in node.inputs]
    for x, (shape, source, goal) in zip(node.inputs, copies(node, views, View(0, layout.strides(node))), strict=True):
        dimensions = [*zip(shape, source.strides, goal.strides, strict=True), (target.lanes, 1, 1)]
        copy(layout.builder, layout.place(x).shifted(source.offset), target.place.shifted(goal.offset), dimensions)


def _runs(planes: TensorView) -> dict[str, Any]:
    gaps = planes.stride != planes.cells * planes.lanes
    channels, cells = (planes.channels, planes.cells) if gaps else (1, planes.channels * planes.cells)
    return {"channels": channels, "cells": cells, "channel_stride": planes.stride}


def transfer(layout: Layout, tensor: Tensor, array: int, *, feeds: bool, check: bool = False) -> None:
    """Between a tensor and the run's array number `array`, which has a row for each sample or else for each step."""
    builder, planes = layout.builder, layout.planes(tensor)
    block = builder.ref(planes.place, writes=feeds)
    if tensor.batched:
        fields = _runs(planes) | {"block": block, "array": array, "check": check}
        parts = builder.parts(copy_cycles(planes.words, builder.isa.lanes))
        builder.call(lib.KERNEL_FEED if feeds else lib.KERNEL_EMIT, "Transfer", fields, parts)
    else:
        fields = {"from": block, "to": {"base": array, "step": tensor.size * WORD}, "nest": (2, [1, tensor.size])}
        builder.call(lib.KERNEL_COPY, "Copy", fields | {"from_stride": [0, 1], "to_stride": [0, 1]}, 1)


def quantize(builder: PlanBuilder, x: TensorView, y: TensorView, packs: int, inverse: float) -> None:
    fields = {"from": builder.ref(x.place), "to": builder.ref(y.place, writes=True), "packs": packs, "inverse": inverse}
    sizes = {"channels": x.channels, "count": x.cells * x.lanes, "from_stride": x.stride, "to_stride": y.stride}
    builder.call(
        lib.KERNEL_QUANTIZE, "Quantize", fields | sizes, builder.parts(copy_cycles(x.words, builder.isa.lanes))
    )


def add_random(layout: Layout, node: Tensor) -> None:
    builder, planes = layout.builder, layout.planes(node)
    stream, step = (builder.ref(layout.place(x)) for x in node.inputs)
    fields = {"stream": stream, "step": step, "to": builder.ref(planes.place, writes=True), "batched": node.batched}
    runs = {"channels": planes.channels, "cells": planes.cells, "channel_stride": planes.stride}
    parts = builder.parts(10 * planes.words / builder.isa.lanes)
    builder.call(lib.KERNEL_RANDOM, "Random", fields | runs | {"salt": node.attrs["salt"]}, parts)
