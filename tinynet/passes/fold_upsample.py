"""Folding nearest upsampling into the convolution after it.

Taps that meet copies of one cell can add their weights first. That makes the pair one strided deconvolution, with 4/9
of the products for a 3×3 kernel at twice the size. Average pooling is upsampling's adjoint, so gradients fold as well.
"""

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from tinynet.ir.geometry import Axis, Geometry
from tinynet.ir.rewrite import rewrite
from tinynet.ir.tensor import Op, Spec, Tensor, constant, is_filled, primitive
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import gather, scatter, weight_gradient
from tinynet.ops.integer import quantize
from tinynet.ops.movement import embed, reshape, transpose
from tinynet.ops.pointwise import POINTWISE
from tinynet.passes.autodiff import gradients

_LARGEST_SCALE = 8  # sums of int8 weights must fit 16 bits
_FEWEST_CELLS = 64  # on smaller images, adding up the weights costs what it saves


@primitive
def as_floats(weight: Tensor) -> Spec:
    """int8 weights as numbers that can be added. Only NumPy computes this, when weights are packed into words."""
    if weight.dtype != "int8":
        raise ValueError(f"as_floats takes int8 weights, not {weight!r}")
    return Spec(weight.shape, False)


POINTWISE[as_floats] = lambda weight: weight.astype(np.float32)


def pooling_weight(node: Tensor) -> float | None:
    """The one weight of a gather or scatter that is plain pooling or unpooling of each channel."""
    geometry, (_, weight, *bias) = node.attrs["geometry"], node.inputs
    if bias or weight.op is not constant or not geometry.groups == geometry.wide_channels == geometry.narrow_channels:
        return None
    first = float(weight.attrs["value"].flat[0])
    return first if is_filled(weight, first) and not geometry.table else None


class _Fold(NamedTuple):
    """A linear op of geometry `old` whose one side is enlarged, as a deconvolution `new` with the scales as strides."""

    old: Geometry
    new: Geometry
    gain: float
    turned: bool  # the wide side is enlarged, so kernels flip and the channels change places

    def weights(self, weight: Tensor) -> Tensor:
        old, new = self.old, self.new
        by_group = reshape(weight, shape=(old.groups, -1, old.weight_shape[1], math.prod(old.weight_shape[2:])))
        taps_first = transpose(by_group, axes=(3, 0, 2, 1) if self.turned else (3, 0, 1, 2))  # for long runs
        w = reshape(taps_first, shape=(*old.weight_shape[2:], -1))
        for a, axis in enumerate(old.axes):
            shape = (*w.shape[:a], new.axes[a].kernel, *w.shape[a + 1 :])
            shifted = []
            for shift in range(new.axes[a].stride):
                taps = range(shift, shift + axis.kernel * axis.dilation, axis.dilation)[:: -1 if self.turned else 1]
                ranges = tuple(taps if b == a else range(size) for b, size in enumerate(shape))
                shifted.append(embed(w, ranges=ranges, shape=shape))
            w = functools.reduce(operator.add, shifted)
        return reshape(transpose(reshape(w * self.gain, shape=(-1, w.shape[-1])), axes=(1, 0)), shape=new.weight_shape)

    def gradient(self, folded: Tensor) -> Tensor:
        """The old weights' gradient, from that of the new ones."""
        weight, stand_in = Variable("weight", self.old.weight_shape), Variable("gradient", folded.shape)
        (found,) = gradients(self.weights(weight) * stand_in, [weight])
        assert found is not None
        return rewrite([found], lambda node: node, {stand_in: folded})[0]


def _fold(linear: Tensor, box: Tensor, box_op: Op[...], *, turned: bool) -> _Fold | None:
    """If `box` repeats cells or sums the repeats, on a side of `linear` where that saves products."""
    if box.op is not box_op or (gain := pooling_weight(box)) is None:
        return None
    old, windows = linear.attrs["geometry"], box.attrs["geometry"].axes
    if old.table or linear.inputs[1].op is constant or math.prod(w.wide for w in windows) < _FEWEST_CELLS:
        return None
    axes = []
    for axis, window in zip(old.axes, windows, strict=True):
        scale, reach = window.stride, (axis.kernel - 1) * axis.dilation
        size, offset = (axis.narrow, reach - axis.offset) if turned else (axis.wide, axis.offset)
        repeats = window == Axis(window.narrow * scale, window.narrow, scale, scale)
        if not repeats or scale > _LARGEST_SCALE or axis.stride > 1 or offset < 0:
            return None
        axes.append(Axis(size, window.narrow, reach + scale, scale, 1, offset))
    wide, narrow = (old.wide_channels, old.narrow_channels)[:: -1 if turned else 1]
    new = Geometry(tuple(axes), wide, narrow, old.groups)
    saves = math.prod(new.weight_shape) < math.prod(old.weight_shape) * math.prod(axis.stride for axis in axes)
    return _Fold(old, new, gain, turned) if saves else None


def _is_plain_linear(x: Tensor) -> bool:
    return x.op in (gather, scatter) and len(x.inputs) == 2 and x.inputs[0].dtype == "float32"


def fold_upsample(node: Tensor) -> Tensor | None:
    """A gather, scatter or weight gradient with the upsampling before it or the pooling of it folded in, if any."""
    x, other, *bias = node.inputs
    if node.op is weight_gradient:
        for box, rest, turned in ((x, other, True), (other, x, False)):
            if fold := _fold(node, box, scatter, turned=turned):
                return fold.gradient(weight_gradient(rest, box.inputs[0], geometry=fold.new))
    elif x.op is quantize:
        box = x.inputs[0]
        if (fold := _fold(node, box, scatter, turned=node.op is gather)) and fold.gain == 1:
            return scatter(quantize(box.inputs[0], **x.attrs), fold.weights(as_floats(other)), geometry=fold.new)
    elif fold := _fold(node, x, scatter, turned=node.op is gather):
        return scatter(x.inputs[0], fold.weights(other), *bias, geometry=fold.new)
    elif _is_plain_linear(x) and (fold := _fold(x, node, gather, turned=x.op is scatter)):
        return gather(x.inputs[0], fold.weights(x.inputs[1]), geometry=fold.new)
    return None
