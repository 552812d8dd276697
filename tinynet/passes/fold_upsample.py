"""Folding nearest-neighbour upsampling into the convolution after it.

Input: a program that is being lowered with `UPSAMPLING_RULES`. Upsampling is then a `scatter` with constant weights.
Output: the lowered program, with each such pair that it pays to fold replaced by one strided deconvolution.
Invariant: outputs keep their values up to rounding. The new weights are ops on the old ones.
Method: a resize-convolution rewritten as a transposed (sub-pixel) convolution. Taps that meet copies of one cell add
their weights first, which leaves 4/9 of the products for a 3×3 kernel and a scale of 2. Sum pooling is the adjoint of
upsampling, so the input gradient and the weight gradient fold as well.
"""

import functools
import math
import operator
from typing import NamedTuple

from tinynet.ir.geometry import Axis, Geometry, window_extent
from tinynet.ir.rewrite import Match, rule, substitute
from tinynet.ir.tensor import Op, Tensor, constant, is_filled
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import gather, scatter, weight_gradient
from tinynet.ops.integer import int8_to_float, quantize
from tinynet.ops.movement import embed, reshape, transpose
from tinynet.passes.autodiff import gradients

_MAX_SCALE = 8  # sums of int8 weights must fit 16 bits
_MIN_CELLS = 64  # on smaller images, adding up the weights costs as much as it saves


def pooling_weight(node: Tensor) -> float | None:
    """The single weight of a gather or scatter that only pools or unpools each channel. None for any other."""
    geometry = node.attrs["geometry"]
    _, weight, *bias = node.inputs
    is_depthwise = geometry.groups == geometry.wide_channels == geometry.narrow_channels
    if bias or weight.op is not constant or not is_depthwise or geometry.table:
        return None
    first = float(weight.attrs["value"].flat[0])
    return first if is_filled(weight, first) else None


class _Fold(NamedTuple):
    """How a linear op with one upsampled side becomes a deconvolution whose strides are the upsampling's scales."""

    original: Geometry
    folded: Geometry
    gain: float  # the weight of the upsampling or pooling
    flipped: bool  # whether the upsampled side is the wide one, so that kernels reverse and the channel axes swap

    def fold_weights(self, weight: Tensor) -> Tensor:
        """The deconvolution's weights: the original kernel convolved, along each axis, with a box of the scale."""
        _, group_channels, *kernel = self.original.weight_shape
        by_group = reshape(weight, shape=(self.original.groups, -1, group_channels, math.prod(kernel)))
        # With the taps outermost, each copy and sum below handles long contiguous runs.
        taps_first = transpose(by_group, axes=(3, 0, 2, 1) if self.flipped else (3, 0, 1, 2))
        taps = reshape(taps_first, shape=(*kernel, -1))
        for axis_number in range(len(kernel)):
            taps = self._convolve_with_box(taps, axis_number)
        matrix = reshape(taps * self.gain, shape=(-1, taps.shape[-1]))
        return reshape(transpose(matrix, axes=(1, 0)), shape=self.folded.weight_shape)

    def _convolve_with_box(self, taps: Tensor, axis_number: int) -> Tensor:
        original, folded = self.original.axes[axis_number], self.folded.axes[axis_number]
        shape = (*taps.shape[:axis_number], folded.kernel, *taps.shape[axis_number + 1 :])
        shifted_copies = []
        for shift in range(folded.stride):
            positions = range(shift, shift + original.kernel * original.dilation, original.dilation)
            ranges = [range(size) for size in shape]
            ranges[axis_number] = positions[::-1] if self.flipped else positions
            shifted_copies.append(embed(taps, ranges=tuple(ranges), shape=shape))
        return functools.reduce(operator.add, shifted_copies)

    def unfold_gradient(self, folded_gradient: Tensor) -> Tensor:
        """The original weights' gradient from that of the folded ones, by the adjoint of `fold_weights`."""
        weight = Variable("weight", self.original.weight_shape)
        placeholder = Variable("gradient", folded_gradient.shape)  # keeps autodiff out of the real gradient's graph
        (gradient,) = gradients(self.fold_weights(weight) * placeholder, [weight])
        assert gradient is not None
        return substitute([gradient], {placeholder: folded_gradient})[0]


def _fold_axis(axis: Axis, window: Axis, flipped: bool) -> Axis | None:
    """One axis of the deconvolution, if `window` repeats each cell and `axis` has a stride of 1."""
    scale, span = window.stride, window_extent(axis.kernel, axis.dilation) - 1
    size, offset = (axis.narrow, span - axis.offset) if flipped else (axis.wide, axis.offset)
    repeats_cells = window == Axis(window.narrow * scale, window.narrow, scale, scale)
    if not repeats_cells or scale > _MAX_SCALE or axis.stride > 1 or offset < 0:
        return None
    return Axis(size, window.narrow, span + scale, scale, 1, offset)


def _plan_fold(linear: Tensor, resampling: Tensor, resampling_op: Op[...], *, flipped: bool) -> _Fold | None:
    """The fold of `linear` with an upsampling (`scatter`) or a pooling (`gather`), if it is valid and saves work."""
    if resampling.op is not resampling_op or (gain := pooling_weight(resampling)) is None:
        return None
    original, windows = linear.attrs["geometry"], resampling.attrs["geometry"].axes
    if original.table or linear.inputs[1].op is constant or math.prod(w.wide for w in windows) < _MIN_CELLS:
        return None
    axes = []
    for axis, window in zip(original.axes, windows, strict=True):
        if (folded_axis := _fold_axis(axis, window, flipped)) is None:
            return None
        axes.append(folded_axis)
    wide, narrow = original.wide_channels, original.narrow_channels
    if flipped:
        wide, narrow = narrow, wide
    folded = Geometry(tuple(axes), wide, narrow, original.groups)
    # Both count the products for each cell of the small image.
    products_before = math.prod(original.weight_shape) * math.prod(axis.stride for axis in axes)
    products_after = math.prod(folded.weight_shape)
    return _Fold(original, folded, gain, flipped) if products_after < products_before else None


@rule((gather, scatter))
def fold_upsampled_input(match: Match) -> Tensor | None:
    """linear(upsample(x)) is a deconvolution of x."""
    node = match.node
    upsampled, weight, *bias = node.inputs
    if fold := _plan_fold(node, upsampled, scatter, flipped=node.op is gather):
        return scatter(upsampled.inputs[0], fold.fold_weights(weight), *bias, geometry=fold.folded)
    return None


@rule(gather, when=lambda match: match.node.inputs[0].op in (gather, scatter))
def fold_pooled_output(match: Match) -> Tensor | None:
    """pool(linear(x)) is a strided convolution of x. The input gradient of an upsampled convolution has this form."""
    linear = match.node.inputs[0]
    x, weight, *bias = linear.inputs
    if bias or x.dtype != "float32":
        return None
    if fold := _plan_fold(linear, match.node, gather, flipped=linear.op is scatter):
        return gather(x, fold.fold_weights(weight), geometry=fold.folded)
    return None


@rule(weight_gradient)
def fold_upsampled_weight_gradient(match: Match) -> Tensor | None:
    """A weight gradient with an upsampled operand follows from that of the folded deconvolution."""
    wide, narrow = match.node.inputs
    for upsampled, other, flipped in ((wide, narrow, True), (narrow, wide, False)):
        if fold := _plan_fold(match.node, upsampled, scatter, flipped=flipped):
            return fold.unfold_gradient(weight_gradient(other, upsampled.inputs[0], geometry=fold.folded))
    return None


@rule((gather, scatter), when=lambda match: match.node.inputs[0].op is quantize)
def fold_upsampled_int8_input(match: Match) -> Tensor | None:
    """linear(quantize(upsample(x))) is a deconvolution of quantize(x).

    Its weights are whole numbers of up to 16 bits, held as float32. Only a back end that can multiply int8 inputs by
    those may use this rule, so it is not among `UPSAMPLING_RULES`.
    """
    node = match.node
    quantized, weight = node.inputs[:2]
    (upsampled,) = quantized.inputs
    fold = _plan_fold(node, upsampled, scatter, flipped=node.op is gather)
    if fold is None or fold.gain != 1:
        return None
    small = quantize(upsampled.inputs[0], **quantized.attrs)
    return scatter(small, fold.fold_weights(int8_to_float(weight)), geometry=fold.folded)


UPSAMPLING_RULES = (fold_upsampled_input, fold_pooled_output, fold_upsampled_weight_gradient)
