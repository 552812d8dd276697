"""Calls of the kernels that move or generate values: copies, inputs and outputs, quantization and random numbers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tinynet._cpu import lib
from tinynet.backends.cpu.buffers import BufferRef, Stage
from tinynet.backends.cpu.fused_ops import epilogue_of
from tinynet.backends.cpu.layout import Layout, TensorView, merge_loops
from tinynet.backends.cpu.machine import WORD_BYTES, Machine
from tinynet.backends.cpu.plan_builder import Fields, PlanBuilder
from tinynet.ir.tensor import Tensor
from tinynet.ops.movement import View, copies, embed


class CopyLoop(NamedTuple):
    """One loop of a strided copy."""

    size: int
    from_stride: int = 1
    to_stride: int = 1

    def reversed(self) -> "CopyLoop":
        """The loop of the copy in the other direction."""
        return CopyLoop(self.size, self.to_stride, self.from_stride)


def copy_cycles(machine: Machine, words: int, simd_width: int) -> float:
    """The estimated time for one thread to copy so many words."""
    return machine.copy_cycles + machine.copy_cycles_per_vector * words / simd_width


def _copy_shards(builder: PlanBuilder, words: int) -> int:
    return builder.shards(copy_cycles(builder.machine, words, builder.simd_width))


def emit_copy(
    builder: PlanBuilder,
    source: BufferRef,
    target: BufferRef,
    loops: Sequence[CopyLoop],
    stage: Stage | None = None,
    pair_distance: int = 0,
) -> None:
    """Copy between two strided views. The loops may come in any order. For `pair_distance`, see CopyArgs in plan.h."""
    contiguous = 2 if pair_distance == 1 else 1  # the stride of a sequential read; adjacent pairs take two floats
    # Loops are ordered so that writes are sequential. If reads are then strided, the loop along which they are
    # contiguous goes second to last, where the kernel transposes tiles in registers.
    ordered = sorted((loop for loop in loops if loop.size > 1), key=lambda loop: -abs(loop.to_stride))
    ordered[:-1] = sorted(ordered[:-1], key=lambda loop: loop.from_stride == contiguous)
    strides = [[loop.from_stride for loop in ordered], [loop.to_stride for loop in ordered]]
    sizes, (from_strides, to_strides) = merge_loops([loop.size for loop in ordered], strides)
    fields = {
        "from": builder.read(source),
        "to": builder.write(target),
        "nest": (len(sizes), sizes),
        "from_stride": from_strides,
        "to_stride": to_strides,
        "split_rows": source.buffer.batched and from_strides[-2] == contiguous and builder.splits_rows(sizes[-2]),
        "pair_distance": pair_distance,
    }
    cycles = copy_cycles(builder.machine, math.prod(sizes), builder.simd_width)
    shards = builder.shards(cycles, stage, pieces=math.prod(sizes[:-1]) / builder.simd_width)
    builder.call(lib.KERNEL_COPY, fields, shards, stage, remark="to bfloat16" if pair_distance else "")


def emit_clear(builder: PlanBuilder, target: BufferRef, words: int, *, partial_sum: bool = False) -> None:
    """Write zeros. A `partial_sum` exists once for each thread group, and is cleared only before its first block."""
    to = builder.write(target, per_thread_group=words if partial_sum else 0)
    fields = {"to": to, "count": words, "first_block_only": partial_sum}
    builder.call(lib.KERNEL_CLEAR, fields, builder.shards(words / builder.simd_width))


def emit_move(layout: Layout, node: Tensor) -> None:
    """Compute a transpose, concat, extract or embed, with one copy for each input."""
    result = layout.view(node)
    if node.op is embed:
        emit_clear(layout.builder, result.start, result.words)
    input_views = [View(0, layout.strides(x)) for x in node.inputs]
    moves = copies(node, input_views, View(0, layout.strides(node)))
    for x, (shape, source, target) in zip(node.inputs, moves, strict=True):
        loops = [*map(CopyLoop, shape, source.strides, target.strides), CopyLoop(result.lanes)]
        emit_copy(layout.builder, layout.start(x).shifted(source.offset), result.start.shifted(target.offset), loops)


def _transfer_sizes(view: TensorView) -> Fields:
    """A tensor without padding between its channels is transferred as one long channel."""
    if view.stride == view.cells * view.lanes:
        return {"channels": 1, "cells": view.channels * view.cells, "channel_stride": view.stride}
    return {"channels": view.channels, "cells": view.cells, "channel_stride": view.stride}


def emit_pack_input(layout: Layout, x: Tensor, base: int, *, check_finite: bool) -> None:
    """Fill the input `x` from the caller's array, whose index among the run's base addresses is `base`."""
    builder, view = layout.builder, layout.view(x)
    fields = {"block": builder.write(view.start), "array": base, "check_finite": check_finite}
    builder.call(lib.KERNEL_PACK_INPUT, fields | _transfer_sizes(view), _copy_shards(builder, view.words))


def emit_quantize_input(layout: Layout, words: Tensor, base: int, *, check_finite: bool) -> None:
    """Compute a `pack_words` node of a vector straight from the caller's array, as `emit_pack_input` takes it."""
    builder, count = layout.builder, words.inputs[0].size
    fields = {
        "to": builder.write(layout.start(words)),
        "count": count,
        "array": base,
        "check_finite": check_finite,
        "epilogue": epilogue_of(words).fields(),
    }
    builder.call(lib.KERNEL_QUANTIZE_INPUT, fields, _copy_shards(builder, count * builder.lanes))


def emit_unpack_output(layout: Layout, y: Tensor, base: int) -> None:
    """Write the output `y` to the caller's array, which has a row for each sample or, if unbatched, for each step."""
    builder, view = layout.builder, layout.view(y)
    if y.batched:
        fields = {"block": builder.read(view.start), "array": base}
        builder.call(lib.KERNEL_UNPACK_OUTPUT, fields | _transfer_sizes(view), _copy_shards(builder, view.words))
        return
    fields = {
        "from": builder.read(view.start),
        "to": {"base": base, "per_step": y.size * WORD_BYTES},
        "nest": (2, [1, y.size]),
        "from_stride": [0, 1],
        "to_stride": [0, 1],
    }
    builder.call(lib.KERNEL_COPY, fields, 1)


def emit_quantize(builder: PlanBuilder, node: Tensor, x: TensorView, y: TensorView, nchwc: bool = False) -> None:
    """Compute a `pack_words` node from the floats `x` into the words `y`. With `nchwc`, both have that layout."""
    is_vector = x.stride == 1 and node.size == node.shape[0] and not node.attrs["neighbours"]
    # Each axis is a PaddedAxis of plan.h: its size, the zeros before it and its padded size. Without padding, a channel
    # counts as one row, and so does a whole vector.
    length = x.channels if is_vector else x.cells
    rows, columns = (1, 0, 1), (length, 0, length)
    if padding := node.attrs["padding"]:
        sizes = zip(node.inputs[0].shape[1:], padding, node.shape[1:], strict=True)
        axes = [(size, before, padded) for size, (before, _), padded in sizes]
        rows, columns = [rows, *axes][-2:]  # a signal has only columns
    fields = {
        "from": builder.read(x.start),
        "to": builder.write(y.start),
        "channels": 1 if is_vector else x.channels,
        "from_stride": x.stride,
        "to_stride": y.stride,
        "rows": rows,
        "columns": [cells * x.lanes for cells in columns],
        "adjacent": is_vector or nchwc,
        "neighbour": x.lanes if node.attrs["neighbours"] else 0,
        "epilogue": epilogue_of(node).fields(),
    }
    builder.call(lib.KERNEL_QUANTIZE, fields, _copy_shards(builder, x.words))


def emit_random(layout: Layout, node: Tensor) -> None:
    """Compute a tensor of uniform random numbers."""
    builder, view = layout.builder, layout.view(node)
    stream, step = node.inputs
    fields = {
        "stream": builder.read(layout.start(stream)),
        "step": builder.read(layout.start(step)),
        "to": builder.write(view.start),
        "channels": view.channels,
        "cells": view.cells,
        "channel_stride": view.stride,
        "salt": node.attrs["salt"],
        "batched": node.batched,
    }
    cycles = builder.machine.random_cycles_per_vector * view.words / builder.simd_width
    builder.call(lib.KERNEL_RANDOM, fields, builder.shards(cycles))
