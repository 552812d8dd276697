"""Import rules for the ONNX operators that combine the values along some axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinynet.interop.common import emulated_math
from tinynet.interop.common.untrusted import SamplesMixed
from tinynet.interop.onnx.node_reader import NodeReader, Result, rule
from tinynet.interop.onnx.symbolic import apply
from tinynet.interop.onnx.values import Computed, KnownArray, Layout, make_constant, make_symbolic
from tinynet.ir.tensor import Tensor
from tinynet.ops import activations as act
from tinynet.ops import normalization as norm
from tinynet.ops import pointwise as pw
from tinynet.ops.indexing import argmax
from tinynet.ops.movement import pad
from tinynet.ops.reductions import cumsum, logsumexp, max_, mean, min_, sum_

_INT64 = np.dtype(np.int64)
_MAX_RANKED = 4096  # TopK compares each pair of cells


def _product(node: NodeReader, x: Tensor, *, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    for one_axis in axis:
        node.sizes.concrete(node.sizes.of(x)[one_axis])
        x = node.sizes.index(_running_product(x, one_axis), {one_axis: (-1, None, 1)})
    return x if keepdims else node.sizes.drop_axes(x, axis)


def _running_product(x: Tensor, axis: int) -> Tensor:
    """As `cumsum`, whose rounds each double the number of cells that a result covers."""
    for distance in (2**level for level in range((x.shape[axis] - 1).bit_length())):
        widths = tuple((distance * (other == axis), 0) for other in range(len(x.shape)))
        earlier = x[*[slice(None)] * axis, :-distance]
        x = x * pw.where(pad(pw.equal(earlier, earlier), widths=widths), pad(earlier, widths=widths), 1.0)
    return x


_SUMS: dict[str, Callable[..., Tensor]] = {  # These can run over the batch too.
    "ReduceSum": sum_,
    "ReduceMean": mean,
    "ReduceSumSquare": lambda x, **reduction: sum_(x * x, **reduction),
    "ReduceL1": lambda x, **reduction: sum_(abs(x), **reduction),
    "ReduceL2": lambda x, **reduction: pw.sqrt(sum_(x * x, **reduction)),
    "ReduceLogSum": lambda x, **reduction: pw.log(sum_(x, **reduction)),
}
_REDUCTIONS = _SUMS | {"ReduceMax": max_, "ReduceMin": min_, "ReduceLogSumExp": logsumexp}
# The reductions that shape arithmetic uses, for integers and for symbolic sizes.
_ON_SIZES = {"ReduceProd": "multiply", "ReduceSum": "add", "ReduceMax": "maximum", "ReduceMin": "minimum"}


def _reduce_known(node: NodeReader, x: KnownArray, axes: list[int], keepdims: bool) -> KnownArray:
    name = _ON_SIZES[node.kind]
    node.graph.charge(x.value.size)
    if x.symbols is None:
        return make_constant(getattr(np, name).reduce(x.value, tuple(axes), keepdims=keepdims).astype(x.dtype))
    numbers, function = x.symbols, np.frompyfunc(functools.partial(apply, name), 2, 1)
    for axis in axes:
        numbers = function.reduce(numbers, axis, keepdims=True)
    return make_symbolic(numbers if keepdims else numbers.squeeze(tuple(axes)), x.dtype)


def _reduce_over_batch(node: NodeReader, x: Computed, axes: list[int], keepdims: bool) -> Computed:
    """Reduce along axes among which is the batch. The result is the same for all samples."""
    own_axes = tuple(x.layout.sample_axis(axis) for axis in axes if axis != x.layout.omitted)
    node.graph.mixes_samples = True
    if node.kind in _SUMS:
        y = _SUMS[node.kind](x.tensor, axis=own_axes, keepdims=keepdims, batch=True)
    elif node.kind in ("ReduceMax", "ReduceMin") and len(axes) == x.rank:
        sign = 1.0 if node.kind == "ReduceMax" else -1.0
        y = emulated_math.batch_max(max_(x.tensor * sign)) * sign
        y = node.sizes.reshape(y, (1,) * len(own_axes) * keepdims)
    else:
        raise SamplesMixed
    return Computed(y, Layout(x.layout.omitted if keepdims else None), x.dtype)


@rule(*_REDUCTIONS, "ReduceProd")
def _reduce(node: NodeReader) -> Result:
    keepdims, noop_if_empty = bool(node.attribute("keepdims", 1)), node.attribute("noop_with_empty_axes", 0)
    axes = sorted(set(map(node.axis, node.numbers(1, "axes") or range(0 if noop_if_empty else len(node.shape())))))
    if isinstance(known := node.value(), KnownArray) and known.dtype.kind != "f" and node.kind in _ON_SIZES:
        return _reduce_known(node, known, axes, keepdims)
    x = node.computed()
    if x.layout.has_batch and x.layout.axis in axes:
        y = _reduce_over_batch(node, x, axes, keepdims)
    else:
        y = node.layouts.reduce(_REDUCTIONS.get(node.kind, functools.partial(_product, node)), x, axes, keepdims)
    is_exact = y.dtype.kind == "f" or node.kind in (*_ON_SIZES, "ReduceSumSquare", "ReduceL1")
    return y if is_exact else y.holding(emulated_math.truncate(y.tensor))


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(node: NodeReader) -> Result:
    x = node.computed()
    if x.layout.axis is None and x.rank and node.sizes.is_one(node.dims()[0]):
        x = node.layouts.from_whole(x.tensor, Layout(0), x.dtype)
    if node.kind != "GlobalLpPool":
        return node.layouts.reduce(max_ if node.kind == "GlobalMaxPool" else mean, x, range(2, x.rank), True)
    power = node.attribute("p", 2)
    sums = node.layouts.reduce(sum_, x.holding(abs(x.tensor) ** power), range(2, x.rank), True)
    return sums.holding(sums.tensor ** (1 / power))


@rule("ArgMax", "ArgMin")
def _arg_extreme(node: NodeReader) -> Result:
    from_end, x = node.attribute("select_last_index", 0), node.computed()

    def position(tensor: Tensor, *, axis: tuple[int], keepdims: bool) -> Tensor:
        tensor = tensor if node.kind == "ArgMax" else -tensor
        if not from_end:
            return argmax(tensor, axis=axis[0], keepdims=keepdims)
        last = node.sizes.numbers([node.sizes.of(tensor)[axis[0]] - 1])
        return last - argmax(node.sizes.index(tensor, {axis[0]: (None, None, -1)}), axis=axis[0], keepdims=keepdims)

    axes, keepdims = [node.axis(node.attribute("axis", 0))], bool(node.attribute("keepdims", 1))
    return node.layouts.reduce(position, x, axes, keepdims)._replace(dtype=_INT64)


def _hardmax(node: NodeReader, x: Tensor, *, axis: int) -> Tensor:
    return pw.equal(argmax(x, axis=axis, keepdims=True), node.sizes.positions_along(x, axis))


@rule("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: NodeReader) -> Result:
    """Before opset 13, these work on all the axes from `axis` on, flattened into one."""
    op: Any = {"Softmax": act.softmax, "LogSoftmax": act.log_softmax}.get(node.kind, functools.partial(_hardmax, node))
    first = node.axis(node.attribute("axis", -1 if node.opset >= 13 else 1))
    x, axes = node.along(*([first] if node.opset >= 13 else range(first, len(node.shape()))))
    if len(axes) == 1:
        return op(x, axis=axes[0])  # type: ignore[no-any-return]
    sizes = node.sizes.of(x)
    flat = node.sizes.reshape(x, (*sizes[: axes[0]], math.prod(sizes[axes[0] :])))
    return node.sizes.reshape(op(flat, axis=axes[0]), sizes)


@rule("LpNormalization")
def _lp_normalization(node: NodeReader) -> Result:
    (x, (axis,)), power = node.along(node.attribute("axis", -1)), node.attribute("p", 2)
    if power not in (1, 2):
        raise ValueError(f"its p must be 1 or 2, not {power}")
    if power == 2:
        return norm.l2_norm(x, axis=axis, eps=emulated_math.positive_eps(0))
    return emulated_math.divide_unless_zero(x, sum_(abs(x), axis=axis, keepdims=True))


@rule("CumSum", "CumProd")
def _running(node: NodeReader) -> Result:
    x, (axis,) = node.along(*node.numbers(1))
    backwards = {axis: (None, None, -1)} if node.attribute("reverse", 0) else {}
    x, neutral = node.sizes.index(x, backwards) if backwards else x, float(node.kind == "CumProd")
    if node.attribute("exclusive", 0):
        shifted = pad(x, widths=tuple((int(other == axis), 0) for other in range(len(x.shape))))
        x = pw.where(node.sizes.positions_along(x, axis), node.sizes.index(shifted, {axis: (None, -1, 1)}), neutral)
    if node.kind == "CumSum":
        y = cumsum(x, axis=axis)
    else:
        node.sizes.concrete(node.sizes.of(x)[axis])
        y = _running_product(x, axis)
    return node.sizes.index(y, backwards) if backwards else y


@rule("TopK")
def _top_k(node: NodeReader) -> tuple[Result, ...]:
    """A cell's rank is the number of cells that beat it, where the earlier of two equal cells wins."""
    node.ignore("sorted")
    (x, (axis,)), sizes = node.along(node.attribute("axis", -1)), node.sizes
    (count,) = np.ravel(node.symbols(1, "k"))
    if x.shape[axis] > _MAX_RANKED or not 0 < sizes.concrete(count) <= x.shape[axis]:
        raise ValueError(f"it takes {count} of {x.shape[axis]} values, and can rank at most {_MAX_RANKED:,}")
    key, cells = x if node.attribute("largest", 1) else -x, sizes.positions_along(x, axis)
    row, column = sizes.insert_axes(key, [axis]), sizes.insert_axes(key, [axis + 1])
    is_earlier = sizes.insert_axes(cells, [1]) < cells
    ranks = sum_((column > row) + pw.equal(column, row) * is_earlier, axis=axis, keepdims=True)
    is_chosen = pw.equal(ranks, sizes.insert_axes(sizes.positions(count), range(1, len(cells.shape) + 1)))
    values, indices = (sum_(pw.where(is_chosen, y, 0.0), axis=axis + 1) for y in (sizes.insert_axes(x, [axis]), cells))
    return values, Computed(indices, node.layout, _INT64)
