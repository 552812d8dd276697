"""Export rules for the ops that move values. A sample's axis n is ONNX's axis n + 1."""

import numpy as np

from tinynet.interop.common.decompositions import take_as_product
from tinynet.interop.common.graph_writer import ExportRule, as_slice
from tinynet.interop.common.windows import square_factor, upsampling_factors
from tinynet.interop.onnx.opsets import WRAP_PADDING_SINCE
from tinynet.interop.onnx.writer import OnnxWriter, float_scalar
from tinynet.ir.tensor import Op, Tensor
from tinynet.ops.indexing import row_count, take, take_rows
from tinynet.ops.movement import axis_index, concat, index, pad, reshape, transpose
from tinynet.ops.padding import pad_with_copies
from tinynet.ops.rearranging import crop_like, shuffle_channels
from tinynet.ops.upsampling import pixel_shuffle, upsample, upsample_linear

OPEN_END = 2**62  # a slice's open end


def _reshape(writer: OnnxWriter, node: Tensor) -> str:
    if writer.states_sizes and node in writer.open_sized and -1 not in np.ravel(node.attrs["shape"]):
        writer.open_sized.discard(node)  # The model refuses another number of values, and so does this Reshape.
        writer.open_first.discard(node)
        return writer.emit_unary(node, "Reshape", (0, *node.shape))
    writer.require_fixed_size(node)
    if len(node.shape) == 1:
        return writer.emit_unary(node, "Flatten")
    return writer.emit_unary(node, "Reshape", (-1, *node.shape))


def _concat(writer: OnnxWriter, node: Tensor) -> str:
    return writer.emit("Concat", *map(writer.name_of, node.inputs), axis=axis_index(node.attrs["axis"], node) + 1)


def _slice_inputs(part: slice, axis: int) -> list[int]:
    """Return Slice's start, end, axis and step for a Python slice, limited to what int64 arithmetic can take."""
    step = part.step or 1
    first, beyond_last = (0, OPEN_END) if step > 0 else (-1, -OPEN_END)
    start = first if part.start is None else part.start
    end = beyond_last if part.stop is None else part.stop
    return [max(-OPEN_END, min(number, OPEN_END)) for number in (start, end, axis, step)]


def _index(writer: OnnxWriter, node: Tensor) -> str:
    sliced, dropped, y = [], [], writer.name_of(node.inputs[0])
    for axis, item in enumerate(node.attrs["items"], 1):
        if isinstance(item, int):
            dropped.append(axis)
        part = as_slice(item)
        if (part.start, part.stop, part.step or 1) != (None, None, 1):
            sliced.append(_slice_inputs(part, axis))
    y = writer.emit("Slice", y, *zip(*sliced, strict=True)) if sliced else y
    return writer.emit("Squeeze", y, dropped) if dropped else y


def _pad(writer: OnnxWriter, node: Tensor) -> str | None:
    if node.attrs.get("mode") == "wrap" and writer.newest_opset < WRAP_PADDING_SINCE:
        return None
    before, after = np.array([np.broadcast_to(pair, 2) for pair in (0, *node.attrs["widths"])]).T.tolist()
    mode = {"mode": node.attrs["mode"]} if node.op is pad_with_copies else {}
    return writer.emit_unary(node, "Pad", before + after, **mode)


def _resize(writer: OnnxWriter, node: Tensor) -> str:
    scales = np.array([1, 1, *upsampling_factors(node)], np.float32)
    mode = "nearest" if node.op is upsample else "linear"
    return writer.emit("Resize", writer.name_of(node.inputs[0]), "", scales, mode=mode)


def _pixel_shuffle(writer: OnnxWriter, node: Tensor) -> str | None:
    scale = square_factor(node)
    return None if scale is None else writer.emit_unary(node, "DepthToSpace", blocksize=scale, mode="CRD")


def _take(writer: OnnxWriter, node: Tensor) -> str | Tensor | None:
    """Gather takes the same indices for all samples, or a constant table by its first axis."""
    (x, indices), rows = node.inputs, row_count(node)
    axis = axis_index(node.attrs.get("axis", 0), x)
    if not writer.states_sizes or (x in writer.runtime_values and indices in writer.runtime_values):
        writer.require_fixed_size(node)
    if indices not in writer.runtime_values:
        cells = np.floor(writer.constant_of(indices).astype(np.float64).clip(0, rows - 1) + 0.5).astype(np.int64)
        return writer.emit_unary(node, "Gather", cells, axis=axis + 1)
    if node.op is take and (axis or x in writer.runtime_values):
        return None
    if x in writer.runtime_values:  # each sample has a table of its own
        return take_as_product(node)
    table = writer.emit_weights(writer.constant_of(x))
    if indices in writer.id_inputs:
        return writer.emit("Gather", table, writer.as_type(indices, "int64"))
    clamped = writer.emit("Clip", writer.name_of(indices), float_scalar(0), float_scalar(rows - 1))
    return writer.emit("Gather", table, writer.emit_cast(writer.emit("Round", clamped), "int64"))


def _shuffle_channels(writer: OnnxWriter, node: Tensor) -> str:
    order = np.arange(node.shape[0]).reshape(node.attrs["groups"], -1).T.ravel()
    return writer.emit_unary(node, "Gather", order.tolist(), axis=1)


def _crop_like(writer: OnnxWriter, node: Tensor) -> str:
    starts, axes = node.attrs["offsets"], range(1, len(node.shape) + 1)
    sizes = writer.emit("Gather", writer.emit("Shape", writer.name_of(node.inputs[1])), axes)
    return writer.emit("Slice", writer.name_of(node.inputs[0]), starts, writer.emit("Add", sizes, starts), axes)


RULES: dict[Op[...], ExportRule] = {
    shuffle_channels: _shuffle_channels,
    crop_like: _crop_like,
    reshape: _reshape,
    transpose: lambda writer, node: writer.emit_unary(
        node, "Transpose", perm=[0, *(axis + 1 for axis in node.attrs["axes"])]
    ),
    concat: _concat,
    index: _index,
    take: _take,
    take_rows: _take,
    pad: _pad,
    pad_with_copies: _pad,
    upsample: _resize,
    upsample_linear: _resize,
    pixel_shuffle: _pixel_shuffle,
}
