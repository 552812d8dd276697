"""Calls of the kernels behind augmentation: affine resampling, and moving samples along the batch."""

import numpy as np

from tinynet._cpu import lib
from tinynet._util.intmath import round_up
from tinynet.backends.cpu.buffers import conflict_free_stride, whole_cache_lines
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.layout import Layout
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import Fields
from tinynet.ir.rewrite import Match, rule
from tinynet.ir.tensor import Tensor
from tinynet.ops.movement import pad
from tinynet.ops.warping import warp

_WARP_COPIES = 12  # a warp takes about as long as so many copies of its result
_BORDER_ROWS, _BORDER_COLUMNS = 2, 3  # of a warp's table, which WarpArgs in plan.h describes
_SPARE_VECTORS = 3  # at the end of a table


@rule(warp)
def keep_planar_warp(match: Match) -> Tensor | None:
    """The kernel takes images, so a signal becomes an image of one row. A volume is left to the op's definition."""
    node = match.node
    x, transform = node.inputs
    if len(x.shape) != 2:
        return node if len(x.shape) == 3 else None
    # The transform gets a first row and column, which map the image's only row to itself.
    planar = pad(transform, widths=((1, 0), (1, 0))) + np.eye(2, 3) * [1, 0, 0]
    row = warp(x[:, None], planar, size=(1, node.shape[1]), fill=node.attrs["fill"], nearest=node.attrs["nearest"])
    return row.reshape(node.shape)


def warp_cycles(target: Target, node: Tensor, lanes: int) -> float:
    """The estimated time for one thread to warp one block."""
    return copy_cycles(target.machine, _WARP_COPIES * node.size * lanes, target.simd_width)


def emit_warp(layout: Layout, node: Tensor, base: int | None = None) -> None:
    """Compute a `warp` of images. With `base`, they are read from the caller's array, as `emit_pack_input` takes it."""
    builder, width = layout.builder, layout.builder.simd_width
    transform, result = layout.view(node.inputs[1]), layout.view(node)
    channels, height, columns = node.inputs[0].shape
    source: Fields = {"array": base}
    if base is None:
        view = layout.view(node.inputs[0])
        source = {"from": builder.read(view.start), "from_stride": view.stride}
    table_row = round_up(2 * (columns + _BORDER_COLUMNS), width)
    table_words = conflict_free_stride(whole_cache_lines((height + _BORDER_ROWS) * table_row + _SPARE_VECTORS * width))
    fields = {
        "transform": builder.read(transform.start),
        "to": builder.write(result.start),
        "tables": builder.scratch(table_words * min(builder.lanes, width)),
        "channels": channels,
        "transform_stride": transform.stride,
        "to_stride": result.stride,
        "height": height,
        "width": columns,
        "rows": node.shape[1],
        "columns": node.shape[2],
        "table_row": table_row,
        "table_words": table_words,
        "fill": node.attrs["fill"],
        "nearest": node.attrs["nearest"],
    }
    builder.call(lib.KERNEL_WARP, source | fields, builder.shards(warp_cycles(builder.target, node, builder.lanes)))


def emit_roll(layout: Layout, node: Tensor) -> None:
    """Compute a `roll_batch`, and go on to the next batched stage, since a block needs a sample of its neighbour."""
    builder = layout.builder
    source, result = layout.view(node.inputs[0]), layout.view(node)
    edge = builder.allocate(node.size, batched=True)
    shards = min(result.channels, builder.shards(copy_cycles(builder.machine, result.words, builder.simd_width)))
    sizes = {
        "channels": result.channels,
        "cells": result.cells,
        "from_stride": source.stride,
        "to_stride": result.stride,
        "step": node.attrs["step"],
        "thread_groups": builder.thread_groups,
    }
    refs = {"from": builder.read(source.start), "edge": builder.write(edge), "to": builder.write(result.start)}
    builder.call(lib.KERNEL_ROLL_LANES, refs | sizes, shards)
    builder.stage = builder.stage.next().next()
    builder.call(lib.KERNEL_ROLL_EDGE, {"edge": builder.read(edge), "to": builder.write(result.start)} | sizes, shards)
