"""Copies that put channels across the lanes, for products whose samples and pixels are too few to fill them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.kernels.copy import copy
from tinynet.backends.cpu.plan_builder import BufferRef, PlanBuilder, spread


class Packing(NamedTuple):
    """From a tensor with these strides to [group][vector of channels][*inner][lane]."""

    groups: int
    group_stride: int
    channels: int  # of one group
    channel_stride: int
    inner: Sequence[tuple[int, int]]  # (size, stride)
    vector: int

    @property
    def vectors(self) -> int:
        return ceil_div(self.channels, self.vector)

    @property
    def vector_words(self) -> int:
        return spread(math.prod(size for size, _ in self.inner) * self.vector)

    @property
    def group_words(self) -> int:
        return self.vectors * self.vector_words

    @property
    def words(self) -> int:
        return self.groups * self.group_words

    def move(self, builder: PlanBuilder, plain: BufferRef, packed: BufferRef, *, back: bool, stage: int) -> None:
        """Lanes past the last channel are left as they are: no result that is kept depends on them."""
        whole, rest = divmod(self.channels, self.vector)
        shared, stride = [(self.groups, self.group_stride, self.group_words)], self.vector
        for size, plain_stride in reversed(self.inner):
            shared.append((size, plain_stride, stride))
            stride *= size
        for first, count, lanes in ((0, whole, self.vector), (whole, 1, rest)):
            if count and lanes:
                here = plain.shifted(first * self.vector * self.channel_stride)
                there = packed.shifted(first * self.vector_words)
                vectors = (count, self.vector * self.channel_stride, self.vector_words)
                dimensions = [*shared, vectors, (lanes, self.channel_stride, 1)]
                if back:
                    copy(builder, there, here, [(size, b, a) for size, a, b in dimensions], stage)
                else:
                    copy(builder, here, there, dimensions, stage)

    def packed(self, builder: PlanBuilder, plain: BufferRef, stage: int, *, private: bool = False) -> BufferRef:
        packed = builder.allocate(self.words, batched=plain.buffer.batched)
        if private:
            builder.make_private(packed)
        self.move(builder, plain, packed, back=False, stage=stage)
        return packed
