"""Import rules for the ONNX operators that make or move values. On constants, they compute shapes."""

import itertools
import math

import numpy as np

from tinynet._util.checks import check_int_tuple
from tinynet._util.intmath import ceil_div
from tinynet.interop.common.emulated_math import ceil
from tinynet.interop.common.emulated_spatial import pad_with_mode, slice_axis
from tinynet.interop.onnx.node_reader import (
    FROM_BATCH_SIZE,
    FROM_SPATIAL_SIZE,
    KnownArray,
    NodeReader,
    Value,
    make_constant,
    rule,
)
from tinynet.interop.onnx.parser import MAX_RANK, dtype_of
from tinynet.ir.geometry import SAME
from tinynet.ir.tensor import Shape, Spec, Tensor, input_
from tinynet.ops.indexing import take
from tinynet.ops.movement import concat, reshape, transpose
from tinynet.ops.normalization import standardize
from tinynet.ops.pointwise import broadcast_like, equal, floor, where
from tinynet.ops.upsampling import pixel_shuffle

_OPEN_END = 2**40  # Exporters write huge numbers for a slice that runs to the end of its axis.
# These operators keep the element type of their input.
DATA_MOVEMENT = {
    "Identity",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Concat",
    "Slice",
    "Split",
    "Gather",
}
DATA_MOVEMENT |= {"Pad", "Expand", "Tile", "DepthToSpace", "SpaceToDepth", "MaxPool"}


@rule("Constant")
def _constant(node: NodeReader) -> Value:
    if "value" in node.attributes:
        return make_constant(node.context.file.array(node.attribute("value")))
    for name, dtype in (("float", np.float32), ("floats", np.float32), ("int", np.int64), ("ints", np.int64)):
        if f"value_{name}" in node.attributes:
            return make_constant(np.array(node.attribute(f"value_{name}"), dtype))
    raise ValueError("only dense constants of numbers are supported")


@rule("Identity", "Dropout")
def _identity(node: NodeReader) -> Value:
    node.ignore("ratio", "seed")
    if node.array(2, False):
        raise ValueError("it is in training mode; export the model in inference mode")
    return node.value()


@rule("Shape")
def _shape(node: NodeReader) -> Value:
    x, shape = node.value(), node.shape()
    origins = [0] * len(shape)
    if isinstance(x, Tensor):
        # After a transpose, the first axis may be a spatial one too.
        first = FROM_SPATIAL_SIZE * (x.op is transpose)
        origins = [FROM_BATCH_SIZE * x.batched] * node.batch_axes + [
            FROM_SPATIAL_SIZE if axis else first for axis in range(len(x.shape))
        ]
    part = slice(node.attribute("start"), node.attribute("end"))
    return make_constant(np.array(shape[part], np.int64), origins[part])


@rule("Cast", "CastLike")
def _cast(node: NodeReader) -> Value:
    node.ignore("saturate", "round_mode")
    if node.kind == "Cast":
        dtype = dtype_of(node.attribute("to"))
    elif isinstance(like := node.value(1), KnownArray):
        dtype = like.value.dtype
    elif like in node.context.integers:
        raise ValueError("casting like an integer tensor is not supported")
    else:
        dtype = np.dtype(np.float32)
    if isinstance(x := node.value(), KnownArray):
        node.graph.charge(x.value.size)
        return make_constant(x.value.astype(dtype), x.origins)
    if dtype.kind == "f":  # everything is computed in float32
        return x * 1.0 if x in node.context.integers else x
    y = 1 - equal(x, 0.0) if dtype.kind == "b" else where(x, floor(x), ceil(x))
    node.context.integers.add(y)
    return y


def _target_shape(node: NodeReader, position: int) -> tuple[list[int], bool]:
    """Read an input that is a shape, and tell whether its first size came from the batch size."""
    sizes = node.constant_input(position)
    if sizes.value.ndim != 1 or sizes.value.size > MAX_RANK or sizes.value.dtype.kind != "i":
        raise ValueError(f"its input {position} is not a shape")
    follows_batch = bool(node.context.batch_axes and sizes.value.size and sizes.origins[0] & FROM_BATCH_SIZE)
    node.embed(make_constant(sizes.value[follows_batch:], sizes.origins[follows_batch:]))
    return sizes.value.tolist(), follows_batch


@rule("Expand", "ConstantOfShape")
def _expand(node: NodeReader) -> Value:
    target, follows_batch = _target_shape(node, 1 if node.kind == "Expand" else 0)
    if node.kind == "ConstantOfShape":
        fill = node.attribute("value")
        node.inputs = [make_constant(np.float32(0) if fill is None else node.context.file.array(fill).reshape(()))]
    shape = np.broadcast_shapes(node.shape(), tuple(target))
    if node.all_constant and not follows_batch:
        node.graph.charge(math.prod(shape))
        return node.rearrange(lambda x: np.broadcast_to(x, shape))
    node.batch_axes, node.all_constant = node.context.batch_axes, False
    x = node.tensor(0, len(shape))
    if node.batch_axes and (
        shape[0] not in (1, node.context.batch_size) or (x.batched and len(node.shape()) < len(shape))
    ):
        raise node.batch_axis_error()
    return broadcast_like(x, Spec(shape[node.batch_axes :], follows_batch or x.batched))


def _reshaped(node: NodeReader, shape: Shape, batch_axis: int | None) -> Value:
    """Reshape the first input to one of ONNX's shapes. `batch_axis` is the axis that grows with an open batch size."""
    if math.prod(shape) != math.prod(node.shape()):
        raise ValueError(f"cannot reshape {node.shape()} to {shape}")
    if node.all_constant:
        return node.rearrange(lambda x: x.reshape(shape))
    x = node.tensor()
    if not node.batch_axes:
        return reshape(x, shape=shape)
    batch = node.context.batch_size if x.batched else 1
    if shape[:1] == (batch or 1,) and (batch or batch_axis == 0):
        return reshape(x, shape=shape[1:])
    # Converters from Keras use two irregular shapes: with an axis before the batch, and with a row for each pixel.
    if batch_axis == 1 and shape[:2] == (1, batch or 1):
        y = reshape(x, shape=shape[2:])
    elif len(shape) == 2 and not shape[0] % (batch or 1) and (batch or batch_axis == 0):
        y = reshape(x, shape=(-1, shape[1]))
    else:
        raise node.batch_axis_error()
    node.context.irregular_shapes[y] = shape
    return y


@rule("Reshape")
def _reshape(node: NodeReader) -> Value:
    x, allow_zero = node.value(), node.attribute("allowzero", 0)
    if isinstance(x, Tensor) and x.op is standardize and x.inputs[0].op is reshape:  # the end of a group norm
        source = x.inputs[0].inputs[0]
        fits = source.shape and not source.shape[0] % x.shape[0]
        if fits and node.constant_input(1).value.tolist() == [node.shape()[0], *source.shape]:
            return standardize(source, axis=tuple(range(1, len(source.shape))), groups=x.shape[0], eps=x.attrs["eps"])
    target, follows_batch = _target_shape(node, 1)
    copied = target[:1] == [0] and not (isinstance(x, Tensor) and x in node.context.irregular_shapes)
    inferred_axis = target.index(-1) if -1 in target else None
    batch_axis = 0 if follows_batch or copied else inferred_axis
    sizes = [node.shape()[axis] if not size and not allow_zero else size for axis, size in enumerate(target)]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = math.prod(node.shape()) // -math.prod(sizes)
    return _reshaped(node, tuple(sizes), batch_axis)


@rule("Flatten")
def _flatten(node: NodeReader) -> Value:
    axis, shape = node.attribute("axis", 1), node.shape()
    return _reshaped(node, (math.prod(shape[:axis]), math.prod(shape[axis:])), 0 if shape[:axis] else 1)


@rule("Squeeze")
def _squeeze(node: NodeReader) -> Value:
    shape = node.shape()
    ones = [axis for axis, size in enumerate(shape) if size == 1 and axis >= node.batch_axes]
    axes = set(map(node.onnx_axis, node.numbers(1, "axes", ones)))
    irregular = isinstance(x := node.value(), Tensor) and x in node.context.irregular_shapes
    if node.batch_axes and ((axes != {0} or len(shape) < 3) if irregular else 0 in axes):
        raise node.batch_axis_error()
    return _reshaped(node, tuple(size for axis, size in enumerate(shape) if axis not in axes), 0)


@rule("Unsqueeze")
def _unsqueeze(node: NodeReader) -> Value:
    shape, given = list(node.shape()), node.numbers(1, "axes")
    axes = sorted(node.onnx_axis(axis, len(shape) + len(given)) for axis in given)
    for axis in axes:
        shape.insert(axis, 1)
    return _reshaped(node, tuple(shape), next(a for a in itertools.count() if a not in axes))


@rule("Transpose")
def _transpose(node: NodeReader) -> Value:
    order = list(node.attribute("perm", range(len(node.shape()))[::-1]))
    if node.all_constant:
        return node.rearrange(lambda x: x.transpose(order))
    if node.batch_axes and order[0]:
        raise node.batch_axis_error()
    return transpose(node.tensor(), axes=tuple(axis - node.batch_axes for axis in order[node.batch_axes :]))


@rule("Concat")
def _concat(node: NodeReader) -> Value:
    axis, positions = node.sample_axis(node.attribute("axis")), range(len(node.inputs))
    if node.all_constant:
        return node.rearrange(lambda *parts: np.concatenate(parts, axis), *map(node.constant_input, positions))
    parts = [node.tensor(position) for position in positions if 0 not in node.shape(position)]
    batched = any(x.batched for x in parts)
    return concat(*(broadcast_like(x, Spec(x.shape, batched)) for x in parts), axis=axis)


def _apply_slices(node: NodeReader, parts: dict[int, slice]) -> Value:
    """Slice the first input along ONNX's axes. A slice of the batch axis must keep all of it."""
    items = tuple(parts.get(axis, slice(None)) for axis in range(len(node.shape())))
    if node.all_constant:
        return node.rearrange(lambda x: x[items])
    if node.batch_axes and items[0] != slice(None):
        batch_size = node.context.batch_size or 2**31 - 1
        if range(batch_size)[items[0]] != range(batch_size):
            raise node.batch_axis_error()
    return node.tensor()[items[node.batch_axes :]]


@rule("Slice")
def _slice(node: NodeReader) -> Value:
    starts, ends = node.numbers(1, "starts"), node.numbers(2, "ends")
    axes, steps = node.numbers(3, "axes", range(len(starts))), node.numbers(4, default=[1] * len(starts))
    parts = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        first = max(start, -node.shape()[node.onnx_axis(axis)]) if step < 0 else start or None
        parts[node.onnx_axis(axis)] = slice(first, None if end * step >= _OPEN_END else end, step)
    return _apply_slices(node, parts)


@rule("Split")
def _split(node: NodeReader) -> list[Value]:
    axis, count = node.onnx_axis(node.attribute("axis", 0)), node.attribute("num_outputs", len(node.proto.output))
    size, sizes = node.shape()[axis], node.numbers(1, "split")
    if sizes is None:
        share = ceil_div(size, count)
        sizes = [min(share, size - share * part) for part in range(len(node.proto.output))]
    if sum(sizes) != size or min(sizes) < 0 or len(sizes) != count:
        raise ValueError(f"it cannot split {size} values into {count} parts of {sizes}")
    node.graph.fixed_size |= axis > node.batch_axes
    return [_apply_slices(node, {axis: slice(*ends)}) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@rule("Gather")
def _gather(node: NodeReader) -> Value:
    if isinstance(ids := node.value(1), Tensor) and isinstance(node.value(), KnownArray):
        if node.onnx_axis(node.attribute("axis", 0)):
            raise ValueError("indices that depend on the inputs can only look up the first axis of a constant")
        table = node.graph.constant(node.array(0))
        return take(table, ids if ids.op is input_ else where(ids < 0, ids + table.shape[0], ids))
    axis = node.sample_axis(node.attribute("axis", 0))
    if node.all_constant:
        cells = node.constant_input(1)
        node.graph.charge(cells.value.size * math.prod(node.shape()) // max(node.shape()[axis], 1))
        found = node.rearrange(lambda x: np.take(x, cells.value, axis))
        return make_constant(found.value, found.origins | np.bitwise_or.reduce(cells.origins, None))
    x, chosen = node.tensor(), node.array(1)
    if not chosen.ndim:
        return slice_axis(x, axis, chosen.item())
    node.graph.charge(edges=2 * chosen.size)
    y = concat(*(slice_axis(x, axis, slice(cell, cell + 1 or None)) for cell in chosen.ravel().tolist()), axis=axis)
    return y if chosen.ndim == 1 else reshape(y, shape=(*x.shape[:axis], *chosen.shape, *x.shape[axis + 1 :]))


@rule("Tile")
def _tile(node: NodeReader) -> Value:
    repeats = check_int_tuple(node.numbers(1), len(node.shape()), "repeats")
    if node.all_constant:
        node.graph.charge(math.prod(repeats) * max(math.prod(node.shape()), 1))
        return node.rearrange(lambda x: np.tile(x, repeats))
    node.graph.charge(edges=sum(repeats))
    y = node.tensor()
    for axis, count in enumerate(repeats):
        y = concat(*[y] * count, axis=node.sample_axis(axis)) if count > 1 else y
    return y


@rule("Pad")
def _pad(node: NodeReader) -> Value:
    x, mode, same_mode = node.tensor(), node.attribute("mode", "constant"), node.proto.doc_string
    if same_mode in SAME and node.has(1):  # tinynet wrote this Pad. Its consumer restores the mode or fixes the size.
        node.inputs[1] = make_constant(node.constant_input(1).value)
    pads, axes = node.numbers(1, "pads"), node.numbers(3, default=range(len(node.shape())))
    (fill,) = np.ravel(node.numbers(2, "value", 0.0)).tolist() or [0.0]
    widths = [(0, 0)] * len(x.shape)
    for axis, *pair in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if any(pair):
            widths[node.sample_axis(axis)] = pair[0], pair[1]
    y = pad_with_mode(x, widths, mode, fill)
    if same_mode in SAME:
        y = y * 1.0  # The entry needs a tensor of its own, as `x` has other consumers.
        node.context.same_padded[y] = x, same_mode, widths if mode == "constant" else None, fill
    return y


@rule("DepthToSpace", "SpaceToDepth")
def _rearrange_blocks(node: NodeReader) -> Value:
    x, block, mode = node.channels_first(), node.attribute("blocksize"), node.attribute("mode", "DCR")
    channels, height, width = x.shape
    if node.kind == "SpaceToDepth":
        y = reshape(x, shape=(channels, height // block, block, width // block, block))
        y = transpose(y, axes={"DCR": (2, 4, 0, 1, 3), "CRD": (0, 2, 4, 1, 3)}[mode])
        return reshape(y, shape=(-1, *y.shape[3:]))
    if mode != "CRD":
        x = reshape(transpose(reshape(x, shape=(block * block, -1, height * width)), axes=(1, 0, 2)), shape=x.shape)
    node.graph.charge(channels * block * block)
    return pixel_shuffle(x, scale=block)
