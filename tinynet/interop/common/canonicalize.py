"""Canonicalizing an imported graph, so that ordinary layers can be recognized in it.

Converters wrap ops in transposes and spell single ops out as several. This pass sinks transposes towards the
outputs until they cancel, merges reshapes, and turns known patterns back into one op.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinynet.interop.common.spelled_out import recognize_spelled_out
from tinynet.ir.rewrite import Match, OpsWhere, apply_rules, rule
from tinynet.ir.tensor import Array, Op, Shape, Tensor, as_tensor, constant
from tinynet.ops import activations as act
from tinynet.ops.integer import dequantize_linear, quantize_linear
from tinynet.ops.movement import axis_index, concat, index, pad, reshape, transpose
from tinynet.ops.normalization import group_norm, layer_norm, scale_shift, standardize
from tinynet.ops.padding import pad_with_copies
from tinynet.ops.pointwise import POINTWISE, add, broadcast, multiply, power, sigmoid, tanh, where
from tinynet.ops.reductions import max_, mean, resolve_axes, sum_

ACTIVATIONS: set[Op[...]] = {act.relu, act.leaky_relu, act.clip, act.mish, act.hard_swish, act.elu, act.selu}
ACTIVATIONS |= {act.gelu, act.silu, act.softplus, act.softsign, act.asinh, sigmoid, tanh}
_ELEMENTWISE = (ACTIVATIONS | {power, quantize_linear, dequantize_linear, *POINTWISE}) - {broadcast}


def per_channel_values(other: Tensor, x: Tensor) -> Array | None:
    """Return `other` as a vector if it is a constant that broadcasts against `x` by channel, else None."""
    if other.op is not constant or not x.shape or len(other.shape) > len(x.shape):
        return None
    shape = (1,) * (len(x.shape) - len(other.shape)) + other.shape
    return other.attrs["value"].ravel() if shape[0] == other.size == x.shape[0] else None


def _transposed(x: Tensor, axes: Shape) -> Tensor:
    """Transpose `x`, folding the permutation into a constant or into an earlier transpose."""
    if x.op is constant:
        value = x.attrs["value"]
        return as_tensor(value.reshape((1,) * (len(axes) - value.ndim) + x.shape).transpose(axes)) if value.ndim else x
    if x.op is transpose:
        x, axes = x.inputs[0], tuple(x.attrs["axes"][axis] for axis in axes)
    return x if axes == tuple(range(len(axes))) else transpose(x, axes=axes)


def _sink_transpose(node: Tensor, axes: Shape) -> Tensor | None:
    """Rewrite op(transpose(x)) as transpose(op(x)), or return None if the op does not allow it."""
    op, x, attrs = node.op, node.inputs[0], node.attrs
    inverse = tuple(map(axes.index, range(len(axes))))
    if op in _ELEMENTWISE or op is concat:
        if len(node.shape) != len(axes) or any(
            operand.op is not constant and len(operand.shape) != len(axes) for operand in node.inputs
        ):
            return None
        cancels = [
            operand.op is transpose and operand.attrs["axes"] == axes for operand in node.inputs if operand.batched
        ]
        if cancels.count(True) < cancels.count(False):
            return None  # It would add more transposes than it removes.
        new_attrs = {"axis": axes[axis_index(attrs["axis"], node)]} if op is concat else attrs
        return _transposed(op(*(_transposed(operand, inverse) for operand in node.inputs), **new_attrs), axes)
    changed: dict[str, Any]
    if x.op is not transpose:
        return None
    if op in (act.softmax, act.log_softmax):
        changed = {"axis": axes[axis_index(attrs["axis"], x)]}
    elif op in (pad, pad_with_copies):
        changed = {"widths": tuple(attrs["widths"][axis] for axis in inverse)}
    elif op is index and len(node.shape) == len(axes):
        items = [*attrs["items"], *[(None, None, None)] * len(axes)]
        changed = {"items": tuple(items[axis] for axis in inverse)}
    elif op in (sum_, mean, max_, layer_norm):
        reduced = tuple(axes[axis] for axis in resolve_axes(x, attrs["axis"]))
        if op is layer_norm and list(reduced) != sorted(reduced):
            return None
        changed = {"axis": tuple(sorted(reduced))}
        if len(node.shape) < len(axes):
            kept = [axis for axis in axes if axis not in reduced]
            axes = tuple(map(sorted(kept).index, kept))
    else:
        return None
    return _transposed(op(x.inputs[0], *node.inputs[1:], **attrs | changed), axes)


def _simplified_reshape(node: Tensor) -> Tensor:
    """Drop a reshape, merge it into its input, or turn it into a transpose that can sink."""
    (x,), rank = node.inputs, len(node.shape)
    if x.shape == node.shape:
        return x
    if x.op is reshape:
        return _simplified_reshape(reshape(x.inputs[0], shape=node.shape))
    pools_globally = x.op in (mean, max_) and x.attrs["keepdims"] and x.attrs["axis"] == tuple(range(1, len(x.shape)))
    if pools_globally and node.shape == x.shape[:1]:
        return x.op(*x.inputs, **x.attrs | {"keepdims": False})
    if len(x.shape) == rank:  # converters write Reshape for a Transpose that moves no value
        for axes in ((rank - 1, *range(rank - 1)), (*range(1, rank), 0)):
            non_unit = [axis for axis in axes if x.shape[axis] > 1]
            if tuple(x.shape[axis] for axis in axes) == node.shape and non_unit == sorted(non_unit):
                return _transposed(x, axes)
    return node


def _recognize_prelu(node: Tensor) -> Tensor | None:
    """where(x, x, x·slopes) is PReLU."""
    condition, positive, negative = node.inputs
    if condition is positive and negative.op is multiply:
        x, factor = negative.inputs
        if x is condition and (slopes := per_channel_values(factor, x)) is not None:
            return act.prelu(x, as_tensor(slopes))
    return None


def _recognize_silu_and_mish(node: Tensor) -> Tensor | None:
    """x·sigmoid(x) is SiLU, and x·tanh(softplus(x)) is Mish."""
    for x, gate in (node.inputs, node.inputs[::-1]):
        if gate.op is sigmoid and gate.inputs[0] is x:
            return act.silu(x)
        if gate.op is tanh and gate.inputs[0].op is act.softplus and gate.inputs[0].inputs[0] is x:
            return act.mish(x)
    return None


def _recognize_affine(node: Tensor) -> Tensor | None:
    """x·scale + shift, with constants for each channel, is `scale_shift` or the end of a group norm."""
    for product, offset in (node.inputs, node.inputs[::-1]):
        if product.op is multiply and product.batched and (shift := per_channel_values(offset, product)) is not None:
            for x, factor in (product.inputs, product.inputs[::-1]):
                if x.shape == product.shape and factor.shape and (scale := per_channel_values(factor, x)) is not None:
                    return _affine(x, scale, shift)
    return None


# By the last op of each pattern.
_PATTERNS: dict[Op[...], Callable[[Tensor], Tensor | None]] = {
    where: _recognize_prelu,
    multiply: _recognize_silu_and_mish,
    add: _recognize_affine,
}


@rule(_PATTERNS)
def recognize_pattern(match: Match) -> Tensor | None:
    return _PATTERNS[match.node.op](match.node)


def _affine(x: Tensor, scale: Array, shift: Array) -> Tensor:
    vectors = as_tensor(np.ravel(scale)), as_tensor(np.ravel(shift))
    if x.op is standardize and x.attrs["groups"] is not None:
        return group_norm(x.inputs[0], *vectors, groups=x.attrs["groups"], eps=x.attrs["eps"])
    return scale_shift(x, *vectors)


@rule(transpose)
def merge_transposes(match: Match) -> Tensor:
    return _transposed(match.node.inputs[0], match.node.attrs["axes"])


@rule(reshape)
def simplify_reshape(match: Match) -> Tensor:
    return _simplified_reshape(match.node)


@rule(OpsWhere(lambda op: True))
def sink_transpose(match: Match) -> Tensor | None:
    """Move a transpose from an op's inputs to its output. A pattern may then show in the op."""
    first = next((x for x in match.node.inputs if x.op is transpose), None)
    moved = None if first is None else _sink_transpose(match.node, first.attrs["axes"])
    if moved is None:
        return None
    inner = moved.inputs[0] if moved.op is transpose else moved
    if inner.op in _PATTERNS and (found := _PATTERNS[inner.op](inner)) is not None:
        return found if inner is moved else moved.with_inputs([found])
    return moved


def canonicalize(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the canonical form of each tensor."""
    rules = [merge_transposes, simplify_reshape, sink_transpose, recognize_pattern]
    return apply_rules("canonicalize", recognize_spelled_out(tensors), rules)
