"""Packing: copies that put channels across the lanes, for GEMMs with too few samples or pixels to fill them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.buffers import BufferRef, Stage, conflict_free_stride
from tinynet.backends.cpu.kernels.copy import CopyLoop, emit_copy
from tinynet.backends.cpu.plan_builder import PlanBuilder


class Packing(NamedTuple):
    """The map from a plain tensor with these strides to [group][channel block][*inner][lane].

    A channel block is one vector of channels. Lanes past a group's last channel are never initialized, and no result
    that is kept depends on them.
    """

    groups: int
    group_stride: int
    channels: int  # in one group
    channel_stride: int
    inner: Sequence[tuple[int, int]]  # the size and the stride of each further axis
    simd_width: int
    pair_distance: int = 0  # if not 0, `pack` makes words of two bfloat16 from floats that are so far apart

    @property
    def channel_blocks(self) -> int:
        return ceil_div(self.channels, self.simd_width)

    @property
    def channel_block_words(self) -> int:
        return conflict_free_stride(math.prod(size for size, _ in self.inner) * self.simd_width)

    @property
    def group_words(self) -> int:
        return self.channel_blocks * self.channel_block_words

    @property
    def words(self) -> int:
        return self.groups * self.group_words

    def _copies(self, plain: BufferRef, packed: BufferRef) -> Iterator[tuple[BufferRef, BufferRef, list[CopyLoop]]]:
        """The copies from plain to packed: one for the full channel blocks, and one for a last partial block."""
        width = self.simd_width
        loops, packed_stride = [CopyLoop(self.groups, self.group_stride, self.group_words)], width
        for size, plain_stride in reversed(self.inner):
            loops.append(CopyLoop(size, plain_stride, packed_stride))
            packed_stride *= size
        full_blocks, remainder = divmod(self.channels, width)
        plain_block_stride = width * self.channel_stride
        for first, count, lanes in ((0, full_blocks, width), (full_blocks, 1, remainder)):
            if count and lanes:
                over_blocks = CopyLoop(count, plain_block_stride, self.channel_block_words)
                over_lanes = CopyLoop(lanes, self.channel_stride, 1)
                source, target = (
                    plain.shifted(first * plain_block_stride),
                    packed.shifted(first * self.channel_block_words),
                )
                yield source, target, [*loops, over_blocks, over_lanes]

    def pack(self, builder: PlanBuilder, plain: BufferRef, stage: Stage, *, private: bool = False) -> BufferRef:
        """A packed copy of `plain`, made in `stage`. For `private`, see `PlanBuilder.make_private`."""
        packed = builder.allocate(self.words, batched=plain.buffer.batched)
        if private:
            builder.make_private(packed)
        for source, target, loops in self._copies(plain, packed):
            emit_copy(builder, source, target, loops, stage, self.pair_distance)
        return packed

    def unpack(self, builder: PlanBuilder, packed: BufferRef, plain: BufferRef, stage: Stage) -> None:
        """Copy `packed` back into `plain`, in `stage`."""
        for target, source, loops in self._copies(plain, packed):
            emit_copy(builder, source, target, [loop.reversed() for loop in loops], stage)


def pack_channel_vectors(
    builder: PlanBuilder, vectors: Sequence[BufferRef], channels: int, stage: Stage
) -> list[BufferRef]:
    """Copies of vectors with a value for each channel, such as biases, that are padded to whole channel blocks."""
    packing = Packing(1, 0, channels, 1, [], builder.simd_width)
    return [packing.pack(builder, vector, stage) for vector in vectors]
