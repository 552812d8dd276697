"""Export rules for the ops that move values: reshaping, slicing, padding and resizing."""

import itertools
import math

import numpy as np

from tinynet.interop.common.graph_writer import ExportRule, as_slice
from tinynet.interop.common.windows import square_factor, upsampling_factors
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.writer import NcnnWriter
from tinynet.ir.tensor import Op, Tensor
from tinynet.ops.indexing import resize
from tinynet.ops.interpolation import Resampling, interpolate
from tinynet.ops.movement import axis_index, concat, index, pad, reshape, transpose
from tinynet.ops.padding import pad_with_copies
from tinynet.ops.rearranging import crop_like, shuffle_channels
from tinynet.ops.sizes import expect_shape, with_sizes
from tinynet.ops.upsampling import pixel_shuffle, upsample, upsample_linear

_PAD_TYPES = {"edge": ids.PaddingType.REPLICATE, "reflect": ids.PaddingType.REFLECT}
_FEWEST_INTERPOLATED_CELLS = 4  # Bicubic Interp reads out of bounds on a shorter axis.
_MAX_EXACT_SCALE = 8  # Interp multiplies by 1/scale in float32, which for some larger scales picks the previous cell.


def _reshape(writer: NcnnWriter, node: Tensor) -> str:
    writer.require_fixed_size(node)
    if len(node.shape) < 2:
        return writer.emit_unary(node, "Flatten")
    return writer.emit_unary(node, "Reshape", writer.shape_params(node.shape))


def _transpose(writer: NcnnWriter, node: Tensor) -> str:
    order_type = ncnn.permute_orders(len(node.shape)).index(tuple(node.attrs["axes"]))
    return writer.emit_unary(node, "Permute", {ids.PermuteParam.ORDER_TYPE: order_type})


def _concat(writer: NcnnWriter, node: Tensor) -> str:
    inputs = [writer.name_of(x) for x in node.inputs]
    return writer.emit("Concat", inputs, {ids.ConcatParam.AXIS: axis_index(node.attrs["axis"], node)})


def _index(writer: NcnnWriter, node: Tensor) -> str | Tensor:
    (x,), items = node.inputs, node.attrs["items"]
    slices = [as_slice(item) for item in items]
    # On an axis that is shorter than n, x[-n:] starts at the first cell, but Crop would start before it. Only the
    # model's own ops can meet such an axis; the slices that stand in for padding are known to fit.
    if node in writer.labels and any(isinstance(item, tuple) and (item[0] or 0) < -1 for item in items[1:]):
        writer.require_fixed_size(x)
    for axis, part in enumerate(slices):
        if (part.step or 1) == 1:
            continue
        if all(other == slice(None) for other in slices[:axis] + slices[axis + 1 :]):
            return _strided_slice(writer, x, axis, part)
        # Take the strided axis in an op of its own, and then the other axes.
        remaining = tuple((None,) if other == axis else item for other, item in enumerate(items))
        return index(x[*[slice(None)] * axis, part], items=remaining)
    name = writer.name_of(x)
    if cropped := {axis: part for axis, part in enumerate(slices) if part.start or part.stop is not None}:
        params = {
            ids.CropParam.STARTS: [
                max(part.start or 0, -ncnn.OPEN_END, -x.shape[axis]) for axis, part in cropped.items()
            ],
            ids.CropParam.ENDS: [
                ncnn.OPEN_END if part.stop is None else min(part.stop, ncnn.OPEN_END) for part in cropped.values()
            ],
            ids.CropParam.AXES: list(cropped),
        }
        name = writer.emit("Crop", [name], params)
    dropped = [axis for axis, item in enumerate(items) if isinstance(item, int)]
    if not node.shape:  # A scalar stays a vector of one value.
        dropped = dropped[1:]
    return writer.emit("Squeeze", [name], {ids.SqueezeParam.AXES: dropped}) if dropped else name


def _strided_slice(writer: NcnnWriter, x: Tensor, axis: int, part: slice) -> str | Tensor:
    """ncnn's Crop has no step, so reshape the axis into rows of `step` cells and keep the start of each row."""
    if part == slice(None, None, -1):
        return writer.emit("Flip", [writer.name_of(x)], {ids.FlipParam.AXES: [axis]})
    if axis:
        writer.require_fixed_size(x)
    cells, leading = range(x.shape[axis])[part], [slice(None)] * axis
    y, step = x[*leading, min(cells) : max(cells) + 1], abs(cells.step)
    if step > 1 and len(cells) > 1:
        outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        rows = pad(reshape(y, shape=(outer, y.shape[axis], -1)), widths=((0, 0), (0, step - 1), (0, 0)))
        rows = reshape(rows, shape=(outer, len(cells), -1))[:, :, :inner]
        y = reshape(rows, shape=(*x.shape[:axis], len(cells), *x.shape[axis + 1 :]))
    return y[*leading, ::-1] if cells.step < 0 else y


def _pad(writer: NcnnWriter, node: Tensor) -> str | None:
    mode = node.attrs.get("mode")
    if mode and (mode not in _PAD_TYPES or len(node.shape) > 3 or np.any(node.attrs["widths"][0])):
        return None  # Slices and joins stand in for wrapping, and for copies of whole channels.
    innermost_first = [np.broadcast_to(pair, 2).tolist() for pair in reversed(node.attrs["widths"])]
    if len(innermost_first) > 3 and any(innermost_first[3]):
        raise writer.unsupported("padding on the first of four axes")
    param_ids = (*ids.PaddingParam.WIDTH, *ids.PaddingParam.HEIGHT, *ids.PaddingParam.DEPTH)
    params = [*zip(param_ids, itertools.chain(*innermost_first), strict=False)]
    params += [(ids.PaddingParam.TYPE, _PAD_TYPES[mode])] if mode else []
    return writer.emit_unary(node, "Padding", dict(sorted(params)))


def _resize(writer: NcnnWriter, node: Tensor) -> str | None:
    scales, nearest = upsampling_factors(node), node.op is upsample
    if len(scales) > 2 or (nearest and max(scales) > _MAX_EXACT_SCALE):
        return None
    if not nearest and 1 in node.inputs[0].shape[1:]:  # Bilinear Interp reads out of bounds on an axis of one cell.
        return None
    height, width = [1, *scales][-2:]
    params = {
        ids.InterpParam.RESIZE_TYPE: ids.ResizeType.NEAREST if nearest else ids.ResizeType.BILINEAR,
        ids.InterpParam.HEIGHT_SCALE: float(height),
        ids.InterpParam.WIDTH_SCALE: float(width),
    }
    return writer.emit_unary(node, "Interp", params)


def _pixel_shuffle(writer: NcnnWriter, node: Tensor) -> str | None:
    if (scale := square_factor(node)) is None:
        return None
    return writer.emit_unary(node, "PixelShuffle", {ids.PixelShuffleParam.UPSCALE_FACTOR: scale})


def _resize_to_size(writer: NcnnWriter, node: Tensor) -> str | None:
    if len(node.shape) != 3 or 1 in node.inputs[0].shape[1:]:
        return None
    nearest = node.attrs["mode"] == "nearest"
    params = {
        ids.InterpParam.RESIZE_TYPE: ids.ResizeType.NEAREST if nearest else ids.ResizeType.BILINEAR,
        ids.InterpParam.OUTPUT_HEIGHT: node.shape[1],
        ids.InterpParam.OUTPUT_WIDTH: node.shape[2],
    }
    return writer.emit_unary(node, "Interp", params)


def _interpolate(writer: NcnnWriter, node: Tensor) -> str | None:
    """Interp resizes images by two scales or to two sizes, in some of the ways that `interpolate` has."""
    if len(node.shape) != 3:
        return None
    method, (_, *sizes), (_, *scales) = Resampling(*node.attrs["resampling"]), node.attrs["sizes"], node.attrs["scales"]
    by_scales = sizes == [None, None] and None not in scales
    if not (by_scales or (scales == [None, None] and None not in sizes)) or node.shape[0] != node.inputs[0].shape[0]:
        return None
    plain = method._replace(cubic_coefficient=ncnn.CUBIC_COEFFICIENT, antialias=False, exclude_outside=False)
    is_smooth = method.mode != "nearest" and method.transformation in ("half_pixel", "align_corners")
    if method != plain or not is_smooth or min(node.inputs[0].shape[1:]) < _FEWEST_INTERPOLATED_CELLS:
        return None
    param_ids = ids.InterpParam
    params: dict[int, float] = {
        param_ids.RESIZE_TYPE: next(code for code, mode in ncnn.RESIZE_MODES.items() if mode == method.mode),
        param_ids.ALIGN_CORNERS: int(method.transformation == "align_corners"),
    }
    if by_scales:
        params |= {param_ids.HEIGHT_SCALE: float(scales[0]), param_ids.WIDTH_SCALE: float(scales[1])}
    else:
        params |= {param_ids.OUTPUT_HEIGHT: sizes[0], param_ids.OUTPUT_WIDTH: sizes[1]}
    return writer.emit_unary(node, "Interp", dict(sorted(params.items())))


def _with_sizes(writer: NcnnWriter, node: Tensor) -> str | None:
    """Reshape takes one size of -1. ncnn has no other way to follow the input's sizes."""
    shape = dict(node.attrs["settings"]).get("shape") if node.attrs["op"] == reshape.name else None
    if not shape or sum(not isinstance(size, int) or size < 0 for size in shape) != 1:
        return None
    return writer.emit_unary(
        node, "Reshape", writer.shape_params(tuple(n if isinstance(n, int) else -1 for n in shape))
    )


def _shuffle_channels(writer: NcnnWriter, node: Tensor) -> str | None:
    params = {ids.ShuffleChannelParam.GROUP: node.attrs["groups"]}
    return writer.emit_unary(node, "ShuffleChannel", params) if len(node.shape) == 3 else None


def _crop_like(writer: NcnnWriter, node: Tensor) -> str:
    param_ids = [ids.CropParam.OFFSET[size] for size in ids.SIZE_IDS[len(node.shape)]]
    params = dict(sorted(zip(param_ids, node.attrs["offsets"], strict=True)))
    return writer.emit("Crop", list(map(writer.name_of, node.inputs)), params)


RULES: dict[Op[...], ExportRule] = {
    resize: _resize_to_size,
    interpolate: _interpolate,
    with_sizes: _with_sizes,
    expect_shape: lambda writer, node: node.inputs[0],
    shuffle_channels: _shuffle_channels,
    crop_like: _crop_like,
    reshape: _reshape,
    transpose: _transpose,
    concat: _concat,
    index: _index,
    pad: _pad,
    pad_with_copies: _pad,
    upsample: _resize,
    upsample_linear: _resize,
    pixel_shuffle: _pixel_shuffle,
}
