"""Where tensors lie: [channel][row][column][lane] for a block of samples, and plainly if they are unbatched."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tinynet.backends.cpu.plan_builder import Buffer, BufferRef, PlanBuilder, spread
from tinynet.ir.tensor import Array, Shape, Tensor, constant
from tinynet.ir.variable import Variable, aligned_zeros
from tinynet.ops.movement import reshape, storage


class TensorView(NamedTuple):
    """A tensor as `channels` runs of `cells` times `lanes` words, `stride` apart."""

    place: BufferRef
    channels: int
    cells: int
    lanes: int
    stride: int

    @property
    def words(self) -> int:
        return self.channels * self.stride


def own_memory(array: Array) -> BufferRef:
    return BufferRef(Buffer(array.size, array=array))


class Layout:
    """Gives each tensor of a program its memory, the first time that it is asked for."""

    def __init__(self, builder: PlanBuilder, nodes: Sequence[Tensor], homes: dict[Tensor, Variable]) -> None:
        self.builder, self.homes = builder, homes
        self.places: dict[Tensor, BufferRef] = {}
        self.packed_by_channel: dict[Tensor, TensorView] = {}  # results that lie as nchwc.py left them
        # A gap between channels only works if every reshape of the memory agrees on what a channel is.
        self._packed = {storage(n) for n in nodes if n.op is reshape and n.shape[:1] != n.inputs[0].shape[:1]}

    def overwrite(self, old: Tensor, new: Tensor) -> bool:
        """Put `new` in the memory of `old`, if they lie alike and nothing in a later stage has read that."""
        place = self.place(old)
        alike = (storage(old) in self._packed) == (new in self._packed) and not place.buffer.private
        if not alike or max(place.buffer.uses)[0] > self.builder.stage:
            return False
        self.places[new] = place
        return True

    def planes(self, tensor: Tensor) -> TensorView:
        owner = storage(tensor)
        owner = self.homes.get(owner, owner)
        channels = tensor.shape[0] if tensor.shape else 1
        cells, lanes = tensor.size // channels, self.builder.lanes if tensor.batched else 1
        gaps = tensor.batched and channels > 1 and cells > 1 and owner not in self._packed
        stride = spread(cells * lanes) if gaps else cells * lanes
        if owner not in self.places:
            if isinstance(owner, Variable):
                self.places[owner] = own_memory(owner.host())
            elif owner.op is constant:
                array = aligned_zeros(owner.shape)
                array[...] = owner.attrs["value"]
                self.places[owner] = own_memory(array)
            else:
                self.places[owner] = self.builder.allocate(channels * stride, batched=tensor.batched)
        return TensorView(self.places[owner], channels, cells, lanes, stride)

    def place(self, tensor: Tensor) -> BufferRef:
        return self.planes(tensor).place

    def strides(self, tensor: Tensor) -> Shape:
        """For each axis of a sample."""
        planes, shape = self.planes(tensor), tensor.shape
        return tuple(math.prod(shape[a + 1 :]) * planes.lanes if a else planes.stride for a in range(len(shape)))


def merge_loops(sizes: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """The fewest nested loops, two at least, that visit the same cells of every operand in the same order."""
    merged: list[int] = []
    steps: list[Sequence[int]] = []
    for size, step in zip(sizes, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if merged and all(outer == inner * size for outer, inner in zip(steps[-1], step, strict=True)):
            merged[-1] *= size
            steps[-1] = step
        else:
            merged.append(size)
            steps.append(step)
    while len(merged) < 2:
        merged.insert(0, 1)
        steps.insert(0, [int(not steps)] * len(strides))
    return merged, [list(operand) for operand in zip(*steps, strict=True)]
