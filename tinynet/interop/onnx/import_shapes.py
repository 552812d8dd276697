"""Import rules for the ONNX operators that make or move values. On known arrays, they compute shapes."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinynet._util.checks import check_int, check_int_tuple
from tinynet.interop.common.emulated_spatial import pad_with_mode
from tinynet.interop.onnx.node_reader import NodeReader, Result, rule
from tinynet.interop.onnx.parser import MAX_RANK, dtype_of
from tinynet.interop.onnx.shape_inference import slice_length
from tinynet.interop.onnx.size_tracker import follows_batch
from tinynet.interop.onnx.symbolic import Dim, Size, apply, leaves_of, value_of
from tinynet.interop.onnx.values import (
    EMPTY,
    Entry,
    KnownArray,
    Layout,
    Value,
    make_constant,
    make_symbolic,
)
from tinynet.ir.geometry import SAME
from tinynet.ir.tensor import Tensor
from tinynet.ops.pointwise import equal, where
from tinynet.ops.upsampling import pixel_shuffle

_OPEN_END = 2**31 - 1  # Exporters write at least this for a slice that runs to the end of its axis.


@rule("Constant")
def _constant(node: NodeReader) -> Result:
    if "value" in node.attributes:
        return make_constant(node.context.file.array(node.attribute("value")))
    for name, dtype in (("float", np.float32), ("floats", np.float32), ("int", np.int64), ("ints", np.int64)):
        if f"value_{name}" in node.attributes:
            return make_constant(np.array(node.attribute(f"value_{name}"), dtype))
    raise ValueError("only dense constants of numbers are supported")


@rule("Identity")
def _identity(node: NodeReader) -> Result:
    return node.inputs[0]


@rule("Dropout")
def _dropout(node: NodeReader) -> tuple[Result, ...]:
    node.ignore("ratio", "seed")
    if node.array(2, False) and node.array(1, 0.5):
        raise ValueError("it is in training mode; export the model in inference mode")
    return node.value(), *([node.call("Equal", node.value(), node.value())] if len(node.proto.output) > 1 else [])


@rule("Shape", "Size")
def _shape(node: NodeReader) -> Result:
    dims = [dataclasses.replace(size, is_extent=True) if isinstance(size, Size) else size for size in node.dims()]
    if node.kind == "Size":
        return make_symbolic(math.prod(dims), np.int64)
    return make_symbolic(dims[node.attribute("start") : node.attribute("end")], np.int64)


def _target_shape(node: NodeReader, position: int) -> list[Dim]:
    sizes = node.known(position)
    if sizes.value.ndim != 1 or sizes.value.size > MAX_RANK or sizes.dtype.kind != "i":
        raise ValueError(f"its input {position} is not a shape")
    return list(sizes.objects)


def _settled(node: NodeReader, numbers: Sequence[Any]) -> list[Any]:
    """Numbers that are plain unless they depend on a free size or on the batch size."""
    return [n if follows_batch(n) else node.sizes.settled(n) for n in numbers]


@rule("Expand", "ConstantOfShape")
def _expand(node: NodeReader) -> Result:
    target = _settled(node, _target_shape(node, 1 if node.kind == "Expand" else 0))
    if node.kind == "ConstantOfShape":
        fill = node.attribute("value")
        node.inputs = [make_constant(np.float32(0) if fill is None else node.context.file.array(fill).reshape(()))]
    if not node.is_known(0) or leaves_of(target):
        return node.layouts.expand(node.computed(), target)
    shape = np.broadcast_shapes(node.shape(), tuple(target))
    node.graph.charge(math.prod(shape))
    return node.rearrange(lambda x: np.broadcast_to(x, shape))


@rule("Range")
def _range(node: NodeReader) -> Result:
    node.ignore("stash_type")
    (start,), (limit,), (delta,) = (_settled(node, node.symbols(position)) for position in range(3))
    is_unit_step = delta == 1 and node.dtype.kind != "f"
    count = limit - start if is_unit_step else apply("ceil", apply("divide", limit - start, delta))
    if leaves_of([start, count, delta]):
        return node.sizes.positions(count) * node.sizes.numbers([delta]) + node.sizes.numbers([start])
    node.graph.charge(count)
    return make_constant((start + np.arange(count) * delta).astype(node.dtype))


@rule("EyeLike", "Trilu")
def _diagonal_mask(node: NodeReader) -> Result:
    """Both depend on how far right of the main diagonal each cell lies."""
    rows, columns = map(node.sizes.positions, node.dims()[-2:])
    diagonals = columns - node.sizes.insert_axes(rows, [1])
    if node.kind == "EyeLike":
        node.layout, code = Layout(), node.attribute("dtype")
        node.dtype = node.dtype if code is None else dtype_of(code)
        return equal(diagonals, float(node.attribute("k", 0)))
    x, _ = node.along(-2, -1)
    offset = node.sizes.numbers(node.symbols(1, default=[0]))
    return where(diagonals < offset if node.attribute("upper", 1) else diagonals > offset, 0.0, x)


def _reshaped(node: NodeReader, dims: Sequence[Dim]) -> Value:
    if node.is_known(0) and not leaves_of(dims := _settled(node, dims)):
        return node.rearrange(lambda x: x.reshape(dims))
    return node.layouts.reshape(node.computed(), dims)


@rule("Reshape")
def _reshape(node: NodeReader) -> Result:
    old, allow_zero = node.dims(), node.attribute("allowzero", 0)
    dims = [old[axis] if size == 0 and not allow_zero else size for axis, size in enumerate(_target_shape(node, 1))]
    if inferred := [axis for axis, size in enumerate(dims) if value_of(size) < 0]:
        if len(inferred) > 1 or node.sizes.concrete(dims[inferred[0]]) != -1:
            raise ValueError(f"cannot reshape {node.shape()} to {tuple(map(value_of, dims))}")
        del dims[inferred[0]]
        dims.insert(inferred[0], apply("floor_divide", math.prod(old), math.prod(dims)))
    return _reshaped(node, dims)


@rule("Flatten")
def _flatten(node: NodeReader) -> Result:
    axis, dims = node.attribute("axis", 1), node.dims()
    return _reshaped(node, (math.prod(dims[:axis]), math.prod(dims[axis:])))


@rule("Squeeze")
def _squeeze(node: NodeReader) -> Result:
    given = node.numbers(1, "axes")
    for size in () if given else node.dims():  # Which axes go then depends on the sizes.
        if not follows_batch(size):
            node.sizes.concrete(apply("equal", size, 1))
    axes = sorted(set(map(node.axis, given or [axis for axis, size in enumerate(node.shape()) if size == 1])))
    if node.is_known(0):
        return node.rearrange(lambda x: x.squeeze(tuple(axes)))
    return node.layouts.squeeze(node.computed(), axes)


@rule("Unsqueeze")
def _unsqueeze(node: NodeReader) -> Result:
    given = node.numbers(1, "axes")
    axes = [node.axis(axis, len(node.shape()) + len(given)) for axis in given]
    if len(set(axes)) < len(axes):
        raise ValueError(f"its axes {given} are not distinct")
    if node.is_known(0):
        return node.rearrange(lambda x: np.expand_dims(x, axes))
    return node.layouts.unsqueeze(node.computed(), axes)


@rule("Transpose")
def _transpose(node: NodeReader) -> Result:
    order = list(node.attribute("perm", range(len(node.shape()))[::-1]))
    if node.is_known(0):
        return node.rearrange(lambda x: x.transpose(order))
    return node.layouts.transpose(node.computed(), order)


@rule("Concat")
def _concat(node: NodeReader) -> Result:
    positions = [position for position, x in enumerate(node.inputs) if x is not EMPTY]
    filled = [position for position in positions if 0 not in node.shape(position)] or positions
    axis = node.axis(node.attribute("axis"), len(node.shape(filled[0])))
    if all(map(node.is_known, filled)):
        return node.rearrange(lambda *parts: np.concatenate(parts, axis), *map(node.known, filled))
    return node.layouts.concat([node.computed(position) for position in filled], axis)


def _sliced(node: NodeReader, parts: dict[int, tuple[Any, Any, int]]) -> Entry:
    """Slice the first input by a Python (start, stop, step) for some of its axes."""
    if isinstance(known := node.value(), KnownArray):
        bounds = {axis: _settled(node, part) for axis, part in parts.items()}
        if not leaves_of(itertools.chain(*bounds.values())):
            items = tuple(slice(*bounds.get(axis, [None])) for axis in range(known.value.ndim))
            return node.rearrange(lambda x: x[items])
    x, shape = node.computed(), node.shape()
    for axis, (start, stop, step) in parts.items():
        if not range(shape[axis])[value_of(start) : value_of(stop) : step]:
            node.sizes.concrete(slice_length(node.dims()[axis], start, stop, step))
            return EMPTY
    return node.layouts.slice(x, parts)


@rule("Slice")
def _slice(node: NodeReader) -> Result:
    starts, ends = node.symbols(1, "starts"), node.symbols(2, "ends")
    axes, steps = node.numbers(3, "axes", range(len(starts))), node.numbers(4, default=[1] * len(starts))
    parts = {}
    for axis, start, end, step in zip(map(node.axis, axes), starts, ends, steps, strict=True):
        if step < 0 and value_of(start) < -node.shape()[axis]:  # ONNX starts at the first cell, Python nowhere.
            start = apply("maximum", start, node.dims()[axis] * -1)
        is_open = not isinstance(end, Size) and (end if step > 0 else -end) >= _OPEN_END
        from_first_cell = start == 0 and step > 0
        parts[axis] = None if from_first_cell else start, None if is_open else end, step
    return _sliced(node, parts)


def _split(node: NodeReader, axis: int, sizes: Sequence[Dim]) -> list[Entry]:
    size = node.dims()[axis]
    if sum(map(value_of, sizes)) != value_of(size) or min(map(value_of, sizes)) < 0:
        raise ValueError(f"it cannot split {value_of(size)} values into parts of {list(map(value_of, sizes))}")
    node.sizes.concrete(apply("equal", size, sum(sizes)))
    node.graph.charge(edges=len(sizes))
    edges = itertools.pairwise([None, *itertools.accumulate(sizes[:-1]), None])
    return [_sliced(node, {axis: (start, stop, 1)}) for start, stop in edges]


def _equal_parts(size: Dim, share: Dim, count: int) -> list[Dim]:
    """The sizes of `count` parts, of which the last is what remains."""
    return [*[share] * (count - 1), size - share * (count - 1)]


@rule("Split")
def _split_into_outputs(node: NodeReader) -> tuple[Result, ...]:
    axis, count = node.axis(node.attribute("axis", 0)), len(node.proto.output)
    size, sizes = node.dims()[axis], node.symbols(1, "split")
    if sizes is None:
        sizes = _equal_parts(size, (size if follows_batch(size) else size + (count - 1)) // count, count)
    if len(sizes) != count or node.attribute("num_outputs", count) != count:
        raise ValueError(f"it has {count} outputs for {len(sizes)} parts")
    return tuple(_split(node, axis, sizes))


@rule("SplitToSequence")
def _split_to_sequence(node: NodeReader) -> Result:
    axis, keepdims = node.axis(node.attribute("axis", 0)), node.attribute("keepdims", 1)
    if node.has(1) and node.shape(1):
        return _split(node, axis, node.symbols(1))
    size, (share,) = node.dims()[axis], node.symbols(1, default=[1])
    count = node.sizes.concrete((size + share - 1) // share)
    node.graph.charge(edges=count)
    parts = _split(node, axis, _equal_parts(size, share, count))
    return parts if keepdims or node.has(1) else [node.call("Squeeze", part, make_constant([axis])) for part in parts]


@rule("Tile")
def _tile(node: NodeReader) -> Result:
    """A repeat that is symbolic becomes a broadcast along a new axis, which is then merged with the old one."""
    repeats, layouts = _settled(node, node.symbols(1)), node.layouts
    counts = check_int_tuple(list(map(value_of, repeats)), len(node.shape()), "repeats")
    if node.is_known(0) and not leaves_of(repeats):
        node.graph.charge(math.prod(counts) * max(math.prod(node.shape()), 1))
        return node.rearrange(lambda x: np.tile(x, counts))
    x = node.computed()
    for axis, count in enumerate(repeats):
        if not isinstance(count, Size):
            node.graph.charge(edges=count)
            x = layouts.concat([x] * count, axis)
            continue
        dims = list(layouts.dims(x))
        x = layouts.expand(layouts.unsqueeze(x, [axis]), [count, *[1] * (x.rank - axis)])
        x = layouts.reshape(x, [*dims[:axis], count * dims[axis], *dims[axis + 1 :]])
    return x


def _pad_by_sizes(node: NodeReader, x: Tensor, widths: Sequence[Any], mode: str, fill: float) -> Tensor:
    if mode != "constant":
        return node.sizes.apply("pad_with_copies", x, widths=widths, mode=mode)
    padded = node.sizes.apply("pad", x, widths=widths)
    return where(node.sizes.apply("pad", equal(x, x), widths=widths), padded, fill) if fill else padded


@rule("Pad")
def _pad(node: NodeReader) -> Result:
    mode, pads = node.attribute("mode", "constant"), _settled(node, node.symbols(1, "pads"))
    axes = node.numbers(3, default=range(len(node.shape())))
    (fill,) = np.ravel(node.numbers(2, "value", 0.0)).tolist() or [0.0]
    pairs = zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True)
    padded = {axis: pair for axis, pair in pairs if pair != (0, 0)}
    if isinstance(known := node.value(), KnownArray) and known.symbols is not None and not leaves_of(pads):
        margins = [padded.get(axis, padded.get(axis - known.value.ndim, (0, 0))) for axis in range(known.value.ndim)]
        is_shape = known.value.ndim == 1 and known.value.size <= MAX_RANK  # It stays known, with its symbolic sizes.
        if mode == "constant" and 0 <= min(pads) <= max(pads) <= MAX_RANK and is_shape:
            return node.rearrange(lambda x: np.pad(x, margins, constant_values=fill))
    x, own_axes = node.along(*padded)
    by_axis = dict(zip(own_axes, padded.values(), strict=True))
    widths = [by_axis.get(axis, (0, 0)) for axis in range(len(x.shape))]
    present = [(value_of(before), value_of(after)) for before, after in widths]
    if leaves_of(pads) and min(map(value_of, pads)) >= 0:
        y = _pad_by_sizes(node, x, widths, mode, float(fill))
    else:
        for width in pads:  # The model refuses the sizes at which the widths would differ.
            node.sizes.concrete(width)
        y = pad_with_mode(x, present, mode, float(fill))
    if node.proto.doc_string in SAME and y is not x:  # tinynet wrote this Pad, and its consumer can restore the mode.
        node.context.same_padded[y] = x, node.proto.doc_string, present if mode == "constant" else None, fill
    return y


@rule("DepthToSpace", "SpaceToDepth")
def _rearrange_blocks(node: NodeReader) -> Result:
    block, mode = check_int(node.attribute("blocksize"), "blocksize"), node.attribute("mode", "DCR")
    x, layouts, (batch, channels, height, width) = node.computed(), node.layouts, node.dims()
    if node.kind == "SpaceToDepth":
        x = layouts.reshape(x, (batch, channels, height // block, block, width // block, block))
        x = layouts.transpose(x, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode])
        return layouts.reshape(x, (batch, channels * block * block, height // block, width // block))
    if mode != "CRD":
        x = layouts.reshape(x, (batch, block * block, channels // (block * block), height * width))
        x = layouts.reshape(layouts.transpose(x, (0, 2, 1, 3)), node.dims())
    node.graph.charge(value_of(channels) * block * block)
    return layouts.map_rows(lambda image: [pixel_shuffle(image, scale=block)], x)[0]
