"""The memory layout of tensors.

A block of a batched tensor is stored as [channel][row][column][lane], with one sample in each lane (CHWN). An unbatched
tensor is stored in row-major order. A *cell* is one position in a channel, such as a pixel.
"""

import copy
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from tinynet.backends.cpu.buffers import Buffer, BufferRef, conflict_free_stride
from tinynet.backends.cpu.plan_builder import PlanBuilder
from tinynet.ir.tensor import Array, Shape, Tensor, constant
from tinynet.ir.variable import Variable, aligned_zeros
from tinynet.ops.movement import reshape, storage

_MIN_LOOPS = 2  # the kernels treat the two innermost loops specially


class TensorView(NamedTuple):
    """A tensor in memory: `channels` contiguous runs of `cells` × `lanes` words, which begin `stride` words apart."""

    start: BufferRef
    channels: int
    cells: int
    lanes: int
    stride: int

    @property
    def words(self) -> int:
        return self.channels * self.stride


def _existing_memory(array: Array) -> BufferRef:
    return BufferRef(Buffer(array.size, array=array))


class Layout:
    """Gives each tensor of a program its buffer, the first time that it is asked for."""

    def __init__(self, builder: PlanBuilder, nodes: Sequence[Tensor], homes: dict[Tensor, Variable]) -> None:
        """The tensors in `homes` are written straight into a variable."""
        self.builder = builder
        self.nchwc_results: dict[Tensor, TensorView] = {}  # images that were computed in NCHWc layout
        self.kept_for_gradient: dict[Tensor, Any] = {}  # buffers that a fused op leaves for its backward pass
        self.moments: dict[Tensor, BufferRef] = {}  # where the batch statistics of a tensor have been merged
        self._homes = homes
        self._main: Layout | None = None  # if this is the remainder's, that of the other blocks
        self._own_sums: Container[Tensor] = ()
        self._starts: dict[Tensor, BufferRef] = {}
        # Channels can be padded apart only if every reshape of the buffer agrees on what a channel is.
        self._contiguous = {storage(x) for x in nodes if x.op is reshape and x.shape[:1] != x.inputs[0].shape[:1]}

    def for_remainder(self, builder: PlanBuilder, sums: Container[Tensor]) -> "Layout":
        """The layout for a remainder's builder. It shares this one's unbatched tensors, except for `sums`."""
        other = copy.copy(self)
        other.builder, other._main, other._own_sums = builder, self, sums
        other.nchwc_results, other.kept_for_gradient, other._starts = {}, {}, {}
        return other

    def view(self, tensor: Tensor) -> TensorView:
        """Where and how a tensor lies."""
        owner = storage(tensor)
        owner = self._homes.get(owner, owner)
        channels = tensor.shape[0] if tensor.shape else 1
        cells = tensor.size // channels
        lanes = self.builder.lanes if tensor.batched else 1
        may_pad = tensor.batched and channels > 1 and cells > 1 and owner not in self._contiguous
        stride = conflict_free_stride(cells * lanes) if may_pad else cells * lanes
        if owner not in self._starts:
            self._starts[owner] = self._new_buffer(owner, channels * stride)
        return TensorView(self._starts[owner], channels, cells, lanes, stride)

    def view_or_spare(self, tensor: Tensor | None, like: TensorView) -> TensorView:
        """The view of a result or, if nothing needs one that a kernel always writes, of a spare buffer."""
        if tensor is not None:
            return self.view(tensor)
        return like._replace(start=self.builder.allocate(like.words, batched=like.start.buffer.batched))

    def _new_buffer(self, owner: Tensor, words: int) -> BufferRef:
        if self._main and not owner.batched and owner not in self._own_sums:
            return self._main.start(owner)
        if isinstance(owner, Variable):
            return _existing_memory(owner.host())
        if owner.op is constant:
            array = aligned_zeros(owner.shape)
            array[...] = owner.attrs["value"]
            return _existing_memory(array)
        # A vector of pixels may begin at the last cell of an image.
        overrun = self.builder.simd_width if owner.batched and self.builder.lanes == 1 else 0
        start = self.builder.allocate(words + overrun, batched=owner.batched)
        start.buffer.tensor_words = words
        return start

    def start(self, tensor: Tensor) -> BufferRef:
        """The position of a tensor's first word."""
        return self.view(tensor).start

    def strides(self, tensor: Tensor) -> Shape:
        """The stride in words along each axis of a sample."""
        view, shape = self.view(tensor), tensor.shape
        return tuple(math.prod(shape[axis + 1 :]) * view.lanes if axis else view.stride for axis in range(len(shape)))

    def try_overwrite_channels(self, old: Tensor, new: Tensor) -> bool:
        """As `try_overwrite`, for a tensor whose channels may be fewer. Each takes the place of one of `old`."""
        fits = new.shape[1:] == old.shape[1:] and 1 < new.shape[0] <= old.shape[0]
        return fits and self.try_overwrite(old, new)

    def try_overwrite(self, old: Tensor, new: Tensor) -> bool:
        """Put `new` in the buffer of `old`, and return whether that was possible.

        Both must have the same layout, and no call in a later stage may use `old`.
        """
        start = self.start(old)
        same_layout = (storage(old) in self._contiguous) == (new in self._contiguous) and not start.buffer.private
        if not same_layout or max(start.buffer.uses).stage > self.builder.stage:
            return False
        self._starts[new] = start
        return True

    def try_overwrite_nchwc(self, old: Tensor, new: Tensor) -> bool:
        """As `try_overwrite`, for a kernel that works in NCHWc layout."""
        view = self.nchwc_results.get(old)
        if view is None or max(view.start.buffer.uses).stage > self.builder.stage:
            return False
        self.nchwc_results[new] = view
        return True

    def place(self, tensor: Tensor, start: BufferRef) -> None:
        """Let a tensor that no call has used yet lie at `start`, in a buffer that it does not own."""
        self._starts[tensor] = start

    def forget(self, tensor: Tensor) -> None:
        """Let a tensor that is about to be computed again have a new buffer."""
        self._starts.pop(tensor, None)
        self.nchwc_results.pop(tensor, None)


def merge_loops(sizes: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """Loop coalescing: the fewest nested loops, but at least two, that visit the same words in the same order.

    `strides` has a stride in each loop for each operand, and so has the result.
    """
    merged_sizes: list[int] = []
    merged_steps: list[Sequence[int]] = []  # for each loop, the stride of each operand
    for size, steps in zip(sizes, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if merged_sizes and all(outer == inner * size for outer, inner in zip(merged_steps[-1], steps, strict=True)):
            merged_sizes[-1] *= size
            merged_steps[-1] = steps
        else:
            merged_sizes.append(size)
            merged_steps.append(steps)
    while len(merged_sizes) < _MIN_LOOPS:
        is_innermost = not merged_sizes
        merged_sizes.insert(0, 1)
        merged_steps.insert(0, [1 if is_innermost else 0] * len(strides))
    return merged_sizes, [list(operand) for operand in zip(*merged_steps, strict=True)]
