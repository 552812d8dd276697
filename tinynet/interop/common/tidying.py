"""Rewrites of an imported graph: transposes move towards the outputs until they cancel, and idioms become one op."""

from typing import Any

import numpy as np

from tinynet.ir.tensor import Array, Op, Shape, Tensor, as_tensor, constant
from tinynet.ops import activations as act
from tinynet.ops.movement import axis_index, concat, index, pad, reshape, transpose
from tinynet.ops.normalization import group_norm, layer_norm, scale_shift, standardize
from tinynet.ops.pointwise import POINTWISE, add, broadcast, multiply, power, sigmoid, tanh, where
from tinynet.ops.reductions import max_, mean, resolve_axes, sum_

ACTIVATIONS: set[Op[...]] = {act.relu, act.leaky_relu, act.clip, act.mish, act.hard_swish, act.elu, act.selu}
ACTIVATIONS |= {act.gelu, act.silu, act.softplus, act.softsign, act.asinh, sigmoid, tanh}
_ELEMENTWISE = (ACTIVATIONS | {power, *POINTWISE}) - {broadcast}


def channel_values(other: Tensor, x: Tensor) -> Array | None:
    """A constant as a vector, if against `x` it has a value for each channel."""
    if other.op is not constant or not x.shape or len(other.shape) > len(x.shape):
        return None
    shape = (1,) * (len(x.shape) - len(other.shape)) + other.shape
    return other.attrs["value"].ravel() if shape[0] == other.size == x.shape[0] else None


def _transposed(x: Tensor, axes: Shape) -> Tensor:
    if x.op is constant:
        value = x.attrs["value"]
        return as_tensor(value.reshape((1,) * (len(axes) - value.ndim) + x.shape).transpose(axes)) if value.ndim else x
    if x.op is transpose:
        x, axes = x.inputs[0], tuple(x.attrs["axes"][axis] for axis in axes)
    return x if axes == tuple(range(len(axes))) else transpose(x, axes=axes)


def _before_transpose(node: Tensor, axes: Shape) -> Tensor | None:
    """A node as the same op on its inputs in their earlier order, and then the transpose."""
    op, x, attrs = node.op, node.inputs[0], node.attrs
    back = tuple(map(axes.index, range(len(axes))))
    if op in _ELEMENTWISE or op is concat:
        if len(node.shape) != len(axes) or any(i.op is not constant and len(i.shape) != len(axes) for i in node.inputs):
            return None
        if sum((i.op is transpose and i.attrs["axes"] == axes) * 2 - 1 for i in node.inputs if i.batched) < 0:
            return None  # it would make more transposes than it moves
        settings = {"axis": axes[axis_index(attrs["axis"], node)]} if op is concat else attrs
        return _transposed(op(*(_transposed(i, back) for i in node.inputs), **settings), axes)
    changed: dict[str, Any]
    if x.op is not transpose:
        return None
    if op in (act.softmax, act.log_softmax):
        changed = {"axis": axes[axis_index(attrs["axis"], x)]}
    elif op is pad:
        changed = {"widths": tuple(attrs["widths"][axis] for axis in back)}
    elif op is index and len(node.shape) == len(axes):
        items = [*attrs["items"], *[(None, None, None)] * len(axes)]
        changed = {"items": tuple(items[axis] for axis in back)}
    elif op in (sum_, mean, max_, layer_norm):
        gone = tuple(axes[axis] for axis in resolve_axes(x, attrs["axis"]))
        if op is layer_norm and list(gone) != sorted(gone):
            return None
        changed = {"axis": tuple(sorted(gone))}
        if len(node.shape) < len(axes):
            kept = [axis for axis in axes if axis not in gone]
            axes = tuple(map(sorted(kept).index, kept))
    else:
        return None
    return _transposed(op(x.inputs[0], *node.inputs[1:], **attrs | changed), axes)


def _reshaped(node: Tensor) -> Tensor:
    (x,), rank = node.inputs, len(node.shape)
    if x.shape == node.shape:
        return x
    if x.op is reshape:
        return _reshaped(reshape(x.inputs[0], shape=node.shape))
    if x.op in (mean, max_) and node.shape == x.shape[:1] and x.attrs["axis"] == tuple(range(1, len(x.shape))):
        return x.op(*x.inputs, **x.attrs | {"keepdims": False})
    if len(x.shape) == rank:  # converters write Reshape for a Transpose that moves no value
        for axes in ((rank - 1, *range(rank - 1)), (*range(1, rank), 0)):
            long = [axis for axis in axes if x.shape[axis] > 1]
            if tuple(x.shape[axis] for axis in axes) == node.shape and long == sorted(long):
                return _transposed(x, axes)
    return node


def _idiom(node: Tensor) -> Tensor:
    if node.op is transpose and node.inputs[0].op is not transpose:
        x = node.inputs[0]
        return node if (inner := _idiom(x)) is x else node.with_inputs([inner])
    if node.op is where and node.inputs[0] is node.inputs[1] and node.inputs[2].op is multiply:
        x, slope = node.inputs[2].inputs
        if x is node.inputs[0] and (slopes := channel_values(slope, x)) is not None:
            return act.prelu(x, as_tensor(slopes))
    if node.op not in (add, multiply):
        return node
    for a, b in (node.inputs, node.inputs[::-1]):
        if node.op is multiply and b.op is sigmoid and b.inputs[0] is a:
            return act.silu(a)
        if node.op is multiply and b.op is tanh and b.inputs[0].op is act.softplus and b.inputs[0].inputs[0] is a:
            return act.mish(a)
        if node.op is add and a.op is multiply and a.batched and (shift := channel_values(b, a)) is not None:
            for x, factor in (a.inputs, a.inputs[::-1]):
                if x.shape == a.shape and factor.shape and (scale := channel_values(factor, x)) is not None:
                    return _affine(x, scale, shift)
    return node


def _affine(x: Tensor, scale: Array, shift: Array) -> Tensor:
    vectors = as_tensor(np.ravel(scale)), as_tensor(np.ravel(shift))
    if x.op is standardize:
        return group_norm(x.inputs[0], *vectors, groups=x.attrs["groups"], eps=x.attrs["eps"])
    return scale_shift(x, *vectors)


def tidied(node: Tensor) -> Tensor:
    """For `rewrite`."""
    if node.op is transpose:
        return _transposed(node.inputs[0], node.attrs["axes"])
    if node.op is reshape:
        return _reshaped(node)
    first = next((x for x in node.inputs if x.op is transpose), None)
    moved = None if first is None else _before_transpose(node, first.attrs["axes"])
    return _idiom(node if moved is None else moved)
