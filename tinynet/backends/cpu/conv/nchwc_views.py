"""Images of one sample in NCHWc layout, [channel block][cell][lane], and the copies from and to the plain layout.

In such a `TensorView`, a channel block counts as a channel, and its channels as lanes. A block always has one vector's
worth of channels, so in a tensor of words with several integers each it has fewer lanes than a vector.
"""

from tinynet.backends.cpu.buffers import BufferRef
from tinynet.backends.cpu.kernels.packing import Packing
from tinynet.backends.cpu.layout import TensorView
from tinynet.backends.cpu.plan_builder import PlanBuilder


def _packing(plain: TensorView, lanes: int, groups: int) -> Packing:
    channels = plain.channels // groups
    return Packing(groups, channels * plain.stride, channels, plain.stride, [(plain.cells, 1)], lanes)


def _view(packing: Packing, start: BufferRef, cells: int) -> TensorView:
    blocks = packing.groups * packing.channel_blocks
    return TensorView(start, blocks, cells, packing.simd_width, packing.channel_block_words)


def allocate_nchwc(builder: PlanBuilder, plain: TensorView, lanes: int, groups: int = 1) -> TensorView:
    """An empty image of the size of `plain`. Each of the `groups` of its channels begins a new block."""
    packing = _packing(plain, lanes, groups)
    return _view(packing, builder.allocate(packing.words, batched=True), plain.cells)


def to_nchwc(builder: PlanBuilder, plain: TensorView, lanes: int) -> TensorView:
    """A copy of `plain`, which the calls of one stage share."""
    derived, key = plain.start.buffer.derived, ("nchwc", plain, lanes, builder.stage)
    if key not in derived:
        packing = _packing(plain, lanes, 1)
        derived[key] = _view(packing, packing.pack(builder, plain.start, builder.stage), plain.cells)
    packed: TensorView = derived[key]
    return packed


def from_nchwc(builder: PlanBuilder, packed: TensorView, plain: TensorView, groups: int = 1) -> None:
    """Copy an image that `allocate_nchwc` gave into `plain`."""
    _packing(plain, packed.lanes, groups).unpack(builder, packed.start, plain.start, builder.stage)


def splits_pixels(builder: PlanBuilder, weights_per_input: int, cells: int, resident: bool = False) -> bool:
    """Whether threads keep to row ranges, which they do unless each would read more in weights than it saves on inputs.

    Weights that are `resident` in each core's cache cost nothing to share.
    All threads then take part however little work there is, or else their rows would move to another core and back.
    """
    return builder.splits_rows(cells * builder.simd_width) and (resident or weights_per_input < cells)
