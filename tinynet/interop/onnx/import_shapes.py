"""Reading the ONNX operators that make or move values. On constants, they are the arithmetic of shapes."""

import itertools
import math

import numpy as np

from tinynet._util.checks import check_int_tuple
from tinynet._util.intmath import ceil_div
from tinynet.interop.common.formulas import cut, padded
from tinynet.interop.onnx.node import BATCH, SIZE, Known, Node, Value, known, rule
from tinynet.interop.onnx.parser import dtype_of
from tinynet.ir.geometry import SAME
from tinynet.ir.tensor import Shape, Spec, Tensor
from tinynet.ops.movement import concat, reshape, transpose
from tinynet.ops.normalization import standardize
from tinynet.ops.pointwise import broadcast_like, equal, floor, where
from tinynet.ops.upsampling import pixel_shuffle

# These leave the type of their values as it is.
MOVES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Slice", "Split", "Gather"}
MOVES |= {"Pad", "Expand", "Tile", "DepthToSpace", "SpaceToDepth", "MaxPool"}


@rule("Constant")
def _constant(n: Node) -> Value:
    if "value" in n.attributes:
        return known(n.context.file.array(n.setting("value")))
    for name, dtype in (("float", np.float32), ("floats", np.float32), ("int", np.int64), ("ints", np.int64)):
        if f"value_{name}" in n.attributes:
            return known(np.array(n.setting(f"value_{name}"), dtype))
    raise ValueError("only dense constants of numbers are supported")


@rule("Identity", "Dropout")
def _identity(n: Node) -> Value:
    n.ignore("ratio", "seed")
    if n.array(2, False):
        raise ValueError("it is in training mode; export the model in inference mode")
    return n.value()


@rule("Shape")
def _shape(n: Node) -> Value:
    x, shape = n.value(), n.shape()
    marks = [0] * len(shape)
    if isinstance(x, Tensor):
        first = SIZE * (x.op is transpose)
        marks = [BATCH * x.batched] * n.lead + [SIZE if axis else first for axis in range(len(x.shape))]
    part = slice(n.setting("start"), n.setting("end"))
    return known(np.array(shape[part], np.int64), marks[part])


@rule("Cast", "CastLike")
def _cast(n: Node) -> Value:
    n.ignore("saturate", "round_mode")
    if n.kind == "Cast":
        dtype = dtype_of(n.setting("to"))
    elif isinstance(like := n.value(1), Known):
        dtype = like.value.dtype
    elif like in n.context.whole:
        raise ValueError("casting like an integer tensor is not supported")
    else:
        dtype = np.dtype(np.float32)
    if isinstance(x := n.value(), Known):
        n.draft.charge(x.value.size)
        return known(x.value.astype(dtype), x.marks)
    if dtype.kind == "f":  # everything is computed in float32
        return x * 1.0 if x in n.context.whole else x
    y = 1 - equal(x, 0.0) if dtype.kind == "b" else where(x, floor(x), -floor(-x))
    n.context.whole.add(y)
    return y


def _target(n: Node, position: int) -> tuple[list[int], bool]:
    """A shape that is an input, and whether its first size came from the batch size."""
    sizes = n.known(position)
    if sizes.value.ndim != 1 or sizes.value.size > 32 or sizes.value.dtype.kind != "i":
        raise ValueError(f"its input {position} is not a shape")
    per_sample = bool(n.context.lead and sizes.value.size and sizes.marks[0] & BATCH)
    n.settled(known(sizes.value[per_sample:], sizes.marks[per_sample:]))
    return sizes.value.tolist(), per_sample


@rule("Expand", "ConstantOfShape")
def _expand(n: Node) -> Value:
    target, per_sample = _target(n, int(n.kind == "Expand"))
    if n.kind == "ConstantOfShape":
        fill = n.setting("value")
        n.inputs = [known(np.float32(0) if fill is None else n.context.file.array(fill).reshape(()))]
    shape = np.broadcast_shapes(n.shape(), tuple(target))
    if n.constant and not per_sample:
        n.draft.charge(math.prod(shape))
        return n.moved(lambda x: np.broadcast_to(x, shape))
    n.lead, n.constant = n.context.lead, False
    x = n.tensor(0, len(shape))
    if n.lead and (shape[0] not in (1, n.context.batch) or (x.batched and len(n.shape()) < len(shape))):
        raise n.off_batch()
    return broadcast_like(x, Spec(shape[n.lead :], per_sample or x.batched))


def _reshaped(n: Node, shape: Shape, growing: int | None) -> Value:
    """`growing` is the axis whose size follows the batch size, where the file leaves that open."""
    if math.prod(shape) != math.prod(n.shape()):
        raise ValueError(f"cannot reshape {n.shape()} to {shape}")
    if n.constant:
        return n.moved(lambda x: x.reshape(shape))
    x = n.tensor()
    if not n.lead:
        return reshape(x, shape=shape)
    batch = n.context.batch if x.batched else 1
    if shape[:1] == (batch or 1,) and (batch or growing == 0):
        return reshape(x, shape=shape[1:])
    # Converters from Keras pass through two other forms: with an axis before the batch, and with all cells as rows.
    if growing == 1 and shape[:2] == (1, batch or 1):
        y = reshape(x, shape=shape[2:])
    elif len(shape) == 2 and not shape[0] % (batch or 1) and (batch or growing == 0):
        y = reshape(x, shape=(-1, shape[1]))
    else:
        raise n.off_batch()
    n.context.passing[y] = shape
    return y


@rule("Reshape")
def _reshape(n: Node) -> Value:
    x, zeros = n.value(), n.setting("allowzero", 0)
    if isinstance(x, Tensor) and x.op is standardize and x.inputs[0].op is reshape:  # group norm's usual spelling
        source = x.inputs[0].inputs[0]
        fits = source.shape and not source.shape[0] % x.shape[0]
        if fits and n.known(1).value.tolist() == [n.shape()[0], *source.shape]:
            return standardize(source, axis=tuple(range(1, len(source.shape))), groups=x.shape[0], eps=x.attrs["eps"])
    target, per_sample = _target(n, 1)
    copied = target[:1] == [0] and not (isinstance(x, Tensor) and x in n.context.passing)
    growing = 0 if per_sample or copied else target.index(-1) if -1 in target else None
    sizes = [n.shape()[axis] if not size and not zeros else size for axis, size in enumerate(target)]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = math.prod(n.shape()) // -math.prod(sizes)
    return _reshaped(n, tuple(sizes), growing)


@rule("Flatten")
def _flatten(n: Node) -> Value:
    axis, shape = n.setting("axis", 1), n.shape()
    return _reshaped(n, (math.prod(shape[:axis]), math.prod(shape[axis:])), 0 if shape[:axis] else 1)


@rule("Squeeze")
def _squeeze(n: Node) -> Value:
    shape = n.shape()
    ones = [axis for axis, size in enumerate(shape) if size == 1 and axis >= n.lead]
    axes = set(map(n.whole_axis, n.numbers(1, "axes", ones)))
    passing = isinstance(x := n.value(), Tensor) and x in n.context.passing
    if n.lead and ((axes != {0} or len(shape) < 3) if passing else 0 in axes):
        raise n.off_batch()
    return _reshaped(n, tuple(size for axis, size in enumerate(shape) if axis not in axes), 0)


@rule("Unsqueeze")
def _unsqueeze(n: Node) -> Value:
    shape, given = list(n.shape()), n.numbers(1, "axes")
    axes = sorted(n.whole_axis(axis, len(shape) + len(given)) for axis in given)
    for axis in axes:
        shape.insert(axis, 1)
    return _reshaped(n, tuple(shape), next(a for a in itertools.count() if a not in axes))


@rule("Transpose")
def _transpose(n: Node) -> Value:
    order = list(n.setting("perm", range(len(n.shape()))[::-1]))
    if n.constant:
        return n.moved(lambda x: x.transpose(order))
    if n.lead and order[0]:
        raise n.off_batch()
    return transpose(n.tensor(), axes=tuple(axis - n.lead for axis in order[n.lead :]))


@rule("Concat")
def _concat(n: Node) -> Value:
    axis, positions = n.axis(n.setting("axis")), range(len(n.inputs))
    if n.constant:
        return n.moved(lambda *parts: np.concatenate(parts, axis), *map(n.known, positions))
    parts = [n.tensor(position) for position in positions if 0 not in n.shape(position)]
    batched = any(x.batched for x in parts)
    return concat(*(broadcast_like(x, Spec(x.shape, batched)) for x in parts), axis=axis)


def _cut(n: Node, parts: dict[int, slice]) -> Value:
    items = tuple(parts.get(axis, slice(None)) for axis in range(len(n.shape())))
    if n.constant:
        return n.moved(lambda x: x[items])
    if n.lead and items[0] != slice(None):
        whole = n.context.batch or 2**31 - 1
        if range(whole)[items[0]] != range(whole):
            raise n.off_batch()
    return n.tensor()[items[n.lead :]]


@rule("Slice")
def _slice(n: Node) -> Value:
    starts, ends = n.numbers(1, "starts"), n.numbers(2, "ends")
    axes, steps = n.numbers(3, "axes", range(len(starts))), n.numbers(4, default=[1] * len(starts))
    parts = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        first = max(start, -n.shape()[n.whole_axis(axis)]) if step < 0 else start or None
        parts[n.whole_axis(axis)] = slice(first, None if end * step >= 2**40 else end, step)
    return _cut(n, parts)


@rule("Split")
def _split(n: Node) -> list[Value]:
    axis, count = n.whole_axis(n.setting("axis", 0)), n.setting("num_outputs", len(n.proto.output))
    size, sizes = n.shape()[axis], n.numbers(1, "split")
    if sizes is None:
        share = ceil_div(size, count)
        sizes = [min(share, size - share * part) for part in range(len(n.proto.output))]
    if sum(sizes) != size or min(sizes) < 0 or len(sizes) != count:
        raise ValueError(f"it cannot split {size} values into {count} parts of {sizes}")
    n.draft.one_size |= axis > n.lead
    return [_cut(n, {axis: slice(*ends)}) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@rule("Gather")
def _gather(n: Node) -> Value:
    axis = n.axis(n.setting("axis", 0))
    if n.constant:
        cells = n.known(1)
        n.draft.charge(cells.value.size * math.prod(n.shape()) // max(n.shape()[axis], 1))
        found = n.moved(lambda x: np.take(x, cells.value, axis))
        return known(found.value, found.marks | np.bitwise_or.reduce(cells.marks, None))
    x, chosen = n.tensor(), n.array(1)
    if not chosen.ndim:
        return cut(x, axis, chosen.item())
    n.draft.charge(0, 2 * chosen.size)
    y = concat(*(cut(x, axis, slice(cell, cell + 1 or None)) for cell in chosen.ravel().tolist()), axis=axis)
    return y if chosen.ndim == 1 else reshape(y, shape=(*x.shape[:axis], *chosen.shape, *x.shape[axis + 1 :]))


@rule("Tile")
def _tile(n: Node) -> Value:
    repeats = check_int_tuple(n.numbers(1), len(n.shape()), "repeats")
    if n.constant:
        n.draft.charge(math.prod(repeats) * max(math.prod(n.shape()), 1))
        return n.moved(lambda x: np.tile(x, repeats))
    n.draft.charge(0, sum(repeats))
    y = n.tensor()
    for axis, count in enumerate(repeats):
        y = concat(*[y] * count, axis=n.axis(axis)) if count > 1 else y
    return y


@rule("Pad")
def _pad(n: Node) -> Value:
    x, mode, same = n.tensor(), n.setting("mode", "constant"), n.proto.doc_string
    if same in SAME and n.has(1):  # our own padding by size: the op that reads it can be told so, or else settles it
        n.inputs[1] = known(n.known(1).value)
    pads, axes = n.numbers(1, "pads"), n.numbers(3, default=range(len(n.shape())))
    (fill,) = np.ravel(n.numbers(2, "value", 0.0)).tolist() or [0.0]
    widths = [(0, 0)] * len(x.shape)
    for axis, *pair in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if any(pair):
            widths[n.axis(axis)] = pair[0], pair[1]
    y = padded(n.draft, x, widths, mode, fill)
    if same in SAME:
        y = y * 1.0  # never `x` itself, which has other readers
        n.context.same[y] = x, same, widths if mode == "constant" else None, fill
    return y


@rule("DepthToSpace", "SpaceToDepth")
def _blocks(n: Node) -> Value:
    x, block, mode = n.channels_first(), n.setting("blocksize"), n.setting("mode", "DCR")
    channels, height, width = x.shape
    if n.kind == "SpaceToDepth":
        y = reshape(x, shape=(channels, height // block, block, width // block, block))
        y = transpose(y, axes={"DCR": (2, 4, 0, 1, 3), "CRD": (0, 2, 4, 1, 3)}[mode])
        return reshape(y, shape=(-1, *y.shape[3:]))
    if mode != "CRD":
        x = reshape(transpose(reshape(x, shape=(block * block, -1, height * width)), axes=(1, 0, 2)), shape=x.shape)
    n.draft.charge(channels * block * block)
    return pixel_shuffle(x, scale=block)
