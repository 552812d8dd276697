"""Data movement: ops that rearrange the elements of a sample without changing them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tinynet._util.checks import check_int, check_int_tuple, check_shape
from tinynet.ir.tensor import Shape, Spec, Tensor, composite, primitive
from tinynet.ops.pointwise import broadcast_like

Ranges: TypeAlias = tuple[range, ...]  # a strided slice: the indices that it takes along each axis


def axis_index(axis: int, x: Tensor) -> int:
    """A user's axis of `x`, which may count from the end, as an index from 0."""
    rank = len(x.shape)
    if not -rank <= check_int(axis, "axis", -(2**31)) < rank:
        raise ValueError(f"a sample of {x.shape} has no axis {axis}; axes leave out the batch, so channels are axis 0")
    return axis % rank


@primitive
def reshape(x: Tensor, *, shape: Shape) -> Spec:
    """The same values in another shape, in which one size may be -1."""
    sizes = check_shape(shape, "the new shape", -1)
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known:
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    if -1 in sizes or math.prod(sizes) != x.size:
        raise ValueError(f"cannot reshape {x.shape}, which has {x.size} values, to {shape}")
    return Spec(sizes, x.batched, x.dtype)


def storage(tensor: Tensor) -> Tensor:
    """The tensor that owns the memory of `tensor`. A reshape is a view, with no memory of its own."""
    while tensor.op is reshape:
        tensor = tensor.inputs[0]
    return tensor


@primitive
def transpose(x: Tensor, *, axes: Shape) -> Spec:
    """The axes of each sample in a new order."""
    if sorted(check_shape(axes, "axes", 0)) != list(range(len(x.shape))):
        raise ValueError(f"axes {axes} must name each axis of a sample of {x.shape} once")
    return Spec(tuple(x.shape[axis] for axis in axes), x.batched, x.dtype)


@primitive
def concat(*parts: Tensor, axis: int = 0) -> Spec:
    """Tensors joined along an axis of the sample; by default, their channels."""
    if not parts:
        raise ValueError("concat needs at least one tensor")
    first = parts[0]
    axis = axis_index(axis, first)
    if len({(len(p.shape), p.shape[:axis], p.shape[axis + 1 :], p.batched, p.dtype) for p in parts}) > 1:
        raise ValueError(f"cannot join {', '.join(map(repr, parts))} along axis {axis}: all else must agree")
    joined = sum(part.shape[axis] for part in parts)
    return Spec((*first.shape[:axis], joined, *first.shape[axis + 1 :]), first.batched, first.dtype)


@primitive
def extract(x: Tensor, *, ranges: Ranges) -> Spec:
    """A strided slice: the elements at `ranges`, which has one range for each axis."""
    return Spec(tuple(map(len, ranges)), x.batched, x.dtype)


@primitive
def embed(x: Tensor, *, ranges: Ranges, shape: Shape) -> Spec:
    """The adjoint of `extract`: zeros of `shape`, with the elements of `x` at `ranges`."""
    return Spec(shape, x.batched, x.dtype)


def _concat_ranges(y: Tensor) -> list[Ranges]:
    """Where each input of a concatenation lies in its result."""
    axis = axis_index(y.attrs["axis"], y)
    edges = [0, *itertools.accumulate(part.shape[axis] for part in y.inputs)]
    return [
        tuple(range(start, stop) if a == axis else range(size) for a, size in enumerate(y.shape))
        for start, stop in itertools.pairwise(edges)
    ]


def _inverse_permutation(axes: Shape) -> Shape:
    return tuple(axes.index(axis) for axis in range(len(axes)))


reshape.differentiate(lambda y, dy: [reshape(dy, shape=y.inputs[0].shape)])
transpose.differentiate(lambda y, dy: [transpose(dy, axes=_inverse_permutation(y.attrs["axes"]))])
concat.differentiate(lambda y, dy: [extract(dy, ranges=ranges) for ranges in _concat_ranges(y)])
extract.differentiate(lambda y, dy: [embed(dy, ranges=y.attrs["ranges"], shape=y.inputs[0].shape)])
embed.differentiate(lambda y, dy: [extract(dy, ranges=y.attrs["ranges"])])


@composite
def index(x: Tensor, *, items: tuple[Any, ...]) -> Tensor:
    """`x[...]`: for each leading axis, a position or a (start, stop, step) as in a Python slice."""
    if not isinstance(items, tuple | list) or len(items) > len(x.shape):
        raise ValueError(f"the indices {items} do not fit a sample of {x.shape}; they leave out the batch axis")
    ranges, shape = [], []
    whole_axes = [(None, None, None)] * (len(x.shape) - len(items))
    for size, item in zip(x.shape, [*items, *whole_axes], strict=True):
        if isinstance(item, Sequence):
            ranges.append(range(size)[slice(*item)])
            shape.append(len(ranges[-1]))
            if shape[-1] == 1:  # a huge step would overflow a kernel's strides
                ranges[-1] = range(ranges[-1].start, ranges[-1].start + 1)
        elif -size <= check_int(item, "an index", -(2**63)) < size:
            ranges.append(range(item % size, item % size + 1))
        else:
            raise ValueError(f"index {item} is outside an axis of size {size} in {x.shape}")
    if 0 in shape:
        raise ValueError(f"the slice {items} of {x.shape} is empty")
    return reshape(extract(x, ranges=tuple(ranges)), shape=tuple(shape))


def check_pad_widths(x: Tensor, widths: Sequence[Sequence[int]]) -> list[Shape]:
    """A user's widths as a (before, after) pair for each axis of `x`."""
    if len(widths) != len(x.shape):
        raise ValueError(f"pad needs a (before, after) pair for each axis of {x.shape}, not {widths}")
    return [check_int_tuple(pair, 2, "a pad width", 0) for pair in widths]


@composite
def expand_dims(x: Tensor, *, axes: Shape) -> Tensor:
    """`x[None]`: new axes of size 1, at these rising positions of the result."""
    shape = list(x.shape)
    for axis in check_shape(axes, "axes", 0):
        if axis > len(shape):
            raise ValueError(f"a sample of {x.shape} has no place for a new axis {axis}")
        shape.insert(axis, 1)
    return reshape(x, shape=tuple(shape))


@composite
def stack(*parts: Tensor, axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis of the sample."""
    if len({part.shape for part in parts}) != 1:
        raise ValueError(f"stack needs one or more tensors of one shape, not {[part.shape for part in parts]}")
    axis = axis_index(axis, expand_dims(parts[0], axes=(0,)))
    common = Spec(parts[0].shape, any(part.batched for part in parts))
    return concat(*(expand_dims(broadcast_like(part, common), axes=(axis,)) for part in parts), axis=axis)


@composite
def pad(x: Tensor, *, widths: Sequence[Sequence[int]]) -> Tensor:
    """Zeros around each sample: one (before, after) pair for each axis."""
    pairs = check_pad_widths(x, widths)
    ranges = tuple(range(before, before + size) for (before, _), size in zip(pairs, x.shape, strict=True))
    return embed(x, ranges=ranges, shape=tuple(r.stop + after for r, (_, after) in zip(ranges, pairs, strict=True)))


class View(NamedTuple):
    """A strided view: element (i, j, ...) lies at offset + i·strides[0] + j·strides[1] + ..."""

    offset: int
    strides: Shape

    def within(self, ranges: Ranges) -> "View":
        """The view of the slice `ranges` of this one."""
        pairs = list(zip(ranges, self.strides, strict=True))
        return View(self.offset + sum(r.start * s for r, s in pairs), tuple(r.step * s for r, s in pairs))


MOVES = (transpose, concat, extract, embed)  # the movement primitives that copy; `reshape` is free


def copies(y: Tensor, sources: Sequence[View], target: View) -> list[tuple[Shape, View, View]]:
    """A node of `MOVES` as one strided copy (shape, source view, target view) for each of its inputs.

    `sources` and `target` are the views of its inputs and its result. For `embed`, zero the target first.
    """
    source = sources[0]
    if y.op is transpose:
        return [(y.shape, View(source.offset, tuple(source.strides[axis] for axis in y.attrs["axes"])), target)]
    if y.op is extract:
        return [(y.shape, source.within(y.attrs["ranges"]), target)]
    places = _concat_ranges(y) if y.op is concat else [y.attrs["ranges"]]
    return [(x.shape, view, target.within(ranges)) for x, view, ranges in zip(y.inputs, sources, places, strict=True)]
