"""Import rules for the ncnn layers that make or move values."""

import itertools
import math
from typing import Any

import numpy as np

from tinynet._util.checks import check_shape
from tinynet.interop.common import emulated_spatial
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.layer_reader import LayerReader, LayerRule
from tinynet.ir.tensor import Tensor
from tinynet.ops import pointwise as pw
from tinynet.ops.movement import axis_index, concat, index, reshape, transpose
from tinynet.ops.rearranging import crop_like, shuffle_channels
from tinynet.ops.sizes import INPUT_SIZE, SIZE_FUNCTIONS, with_sizes
from tinynet.ops.upsampling import pixel_shuffle

_MOST_FREE_PARTS = 4  # of a Slice whose sizes follow the input's; each part doubles the length of the formulas
_PAD_MODES: dict[int, str] = {
    ids.PaddingType.CONSTANT: "constant",
    ids.PaddingType.REPLICATE: "edge",
    ids.PaddingType.REFLECT: "reflect",
}


def _reshape(layer: LayerReader) -> Tensor:
    sizes = layer.read_shape(ids.UNSET)
    # A size of 0 copies the input's size of the same id.
    x, axes = layer.x, {size_id: axis for axis, size_id in enumerate(ids.SIZE_IDS[len(layer.x.shape)])}
    copied = [(INPUT_SIZE, 0, axes[size_id]) if size_id in axes else 1 for size_id in ids.SIZE_IDS[len(sizes)]]
    shape = tuple(size or formula for size, formula in zip(sizes, copied, strict=True))
    y = with_sizes(x, x, op=reshape.name, settings=(("shape", shape),))
    is_free = min(sizes) <= 0 and len(x.shape) > 1 and len(shape) > 1 and x.batched
    return y if is_free else reshape(x, shape=y.shape)


def _expand_dims(layer: LayerReader) -> Tensor:
    axes = tuple(layer.read_list(ids.ExpandDimsParam.AXES))
    return reshape(layer.x, shape=np.expand_dims(np.broadcast_to(0, layer.x.shape), axes).shape)


def _squeeze(layer: LayerReader) -> Tensor:
    axes = {axis_index(axis, layer.x) for axis in layer.read_list(ids.SqueezeParam.AXES)}
    shape = tuple(size for axis, size in enumerate(layer.x.shape) if size > 1 or axis not in axes)
    return reshape(layer.x, shape=shape or (1,))


def _permute(layer: LayerReader) -> Tensor:
    orders = dict(enumerate(ncnn.permute_orders(len(layer.x.shape))))
    return transpose(layer.x, axes=layer.read_choice(ids.PermuteParam.ORDER_TYPE, orders, "order"))


def _concat(layer: LayerReader) -> Tensor:
    parts = [pw.broadcast_like(x, x.spec._replace(batched=True)) for x in layer.inputs]
    return concat(*parts, axis=layer.read_int(ids.ConcatParam.AXIS))


def _crop_by_offsets(layer: LayerReader) -> Tensor:
    """Crop to stated sizes, or to the sizes of a second input."""
    x, *references = layer.inputs
    by_size = (ids.CropParam.OFFSET, ids.CropParam.OUTPUT_SIZE, ids.CropParam.END_OFFSET)
    settings = {size: [layer.read_int(param_ids[size]) for param_ids in by_size] for size in ids.Size}
    offsets, sizes, end_offsets = zip(*(settings[size] for size in ids.SIZE_IDS[len(x.shape)]), strict=True)
    if min(offsets + end_offsets) < 0:
        raise ValueError("offsets that are negative, or that come from an input, are not supported")
    if references:
        return crop_like(x, *references, offsets=offsets)
    x = x[*(slice(start, -end or None) for start, end in zip(offsets, end_offsets, strict=True))]
    return x[*(slice(None if size == ids.UNSET else size) for size in sizes)]


def _crop(layer: LayerReader) -> Tensor:
    starts, ends = layer.read_list(ids.CropParam.STARTS), layer.read_list(ids.CropParam.ENDS)
    if not starts:
        return _crop_by_offsets(layer)
    y = layer.x
    for axis, start, end in zip(layer.read_list(ids.CropParam.AXES) or range(len(starts)), starts, ends, strict=True):
        part = slice(None if start == ids.UNSET else start, None if end in (ids.UNSET, 0) else end)
        y = emulated_spatial.slice_axis(y, axis_index(axis, y), part)
    return y


def _formula(function: str, *arguments: Any) -> Any:
    """A formula of `ops.sizes`, or its value if it depends on no size."""
    return (
        SIZE_FUNCTIONS[function](*arguments) if all(isinstance(n, int) for n in arguments) else (function, *arguments)
    )


def _slice(layer: LayerReader) -> list[Tensor]:
    """Split the input along an axis, either into parts of given sizes or at given indices."""
    x = layer.x
    axis = axis_index(layer.read_int(ids.SliceParam.AXIS), x)
    bounds: list[Any] = [0]
    if sizes := layer.read_list(ids.SliceParam.SIZES):
        length = (INPUT_SIZE, 0, axis) if axis and len(sizes) <= _MOST_FREE_PARTS else x.shape[axis]
        layer.graph.fixed_size |= axis > 0 and isinstance(length, int)
        for position, size in enumerate(sizes):
            equal_share = _formula("floor_divide", _formula("subtract", length, bounds[-1]), len(sizes) - position)
            bounds.append(_formula("add", bounds[-1], equal_share if size == ids.UNSET else size))
    else:
        bounds += [*layer.read_list(ids.SliceParam.INDICES), None]
    parts = []
    for start, stop in itertools.pairwise(bounds):
        items = (*[(None, None, None)] * axis, (start, stop, None))
        is_free = isinstance(start, tuple) or isinstance(stop, tuple)
        parts.append(
            with_sizes(x, x, op=index.name, settings=(("items", items),)) if is_free else index(x, items=items)
        )
    return parts


def _shuffle_channels(layer: LayerReader) -> Tensor:
    shuffled = shuffle_channels(layer.x, groups=layer.read_int(ids.ShuffleChannelParam.GROUP, 1))
    if layer.read_int(ids.ShuffleChannelParam.REVERSE):
        return shuffle_channels(layer.x, groups=shuffled.shape[0] // shuffled.attrs["groups"])
    return shuffled


def _flip(layer: LayerReader) -> Tensor:
    axes = {axis_index(axis, layer.x) for axis in layer.read_list(ids.FlipParam.AXES)}
    return layer.x[*(slice(None, None, -1 if axis in axes else 1) for axis in range(len(layer.x.shape)))]


def _padding(layer: LayerReader) -> Tensor:
    id_pairs = (ids.PaddingParam.DEPTH, ids.PaddingParam.HEIGHT, ids.PaddingParam.WIDTH)
    pads = [(0, 0), *((layer.read_int(begin_id), layer.read_int(end_id)) for begin_id, end_id in id_pairs)]
    mode, fill = layer.read_choice(ids.PaddingParam.TYPE, _PAD_MODES, "type"), layer.read_float(ids.PaddingParam.VALUE)
    return emulated_spatial.pad_with_mode(layer.x, pads[-len(layer.x.shape) :], mode, fill)


def _pixel_shuffle(layer: LayerReader) -> Tensor:
    scale = layer.read_int(ids.PixelShuffleParam.UPSCALE_FACTOR, 1)
    layer.graph.charge(layer.x.shape[0] * scale * scale)
    return pixel_shuffle(layer.x, scale=scale)


def _memory_data(layer: LayerReader) -> Tensor:
    shape = check_shape(layer.read_shape(0) or [1], "its shape")
    read = (
        layer.bin_file.read_untagged if layer.read_int(ids.MemoryDataParam.LOAD_TYPE, 1) else layer.bin_file.read_tagged
    )
    return layer.graph.constant(read(math.prod(shape)).reshape(shape))


RULES: dict[str, LayerRule] = {
    "Concat": _concat,
    "Crop": _crop,
    "ExpandDims": _expand_dims,
    "Flatten": lambda layer: reshape(layer.x, shape=(-1,)),
    "Flip": _flip,
    "MemoryData": _memory_data,
    "Padding": _padding,
    "Permute": _permute,
    "PixelShuffle": _pixel_shuffle,
    "Reshape": _reshape,
    "ShuffleChannel": _shuffle_channels,
    "Slice": _slice,
    "Squeeze": _squeeze,
}
