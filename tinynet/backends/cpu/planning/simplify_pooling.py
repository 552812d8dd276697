"""Training through max pooling on the pooled tensors.

Input: a lowered program that has the gradient of max pooling.
Output: an equivalent one, in which batch norm, a ReLU and the sums of their gradients see only the cells that win.
Invariant: every window passes its gradient to the same cell as before, unless that gradient is zero.
Method: algebraic simplification. The gradient of pooling is zero in all other cells. Batch norm and ReLU are monotonic,
so a window's winner is known before the batch's statistics are. The large tensor is then read only once after it has
left the cache, and its gradient never outlives a stage.
"""

from tinynet.backends.cpu.fused_ops import Normalization
from tinynet.backends.cpu.kernels.batch_norm import MOMENTS
from tinynet.backends.cpu.planning.fuse_batch_norm import as_normalization, batch_norm_relu_backward
from tinynet.ir.rewrite import Match, rule
from tinynet.ir.tensor import Tensor, scalar
from tinynet.ops.normalization import channel_mean
from tinynet.ops.pointwise import divide, greater, maximum, minimum, multiply, sqrt, subtract, where
from tinynet.ops.pooling import window_argmax, window_max, window_pick, window_place
from tinynet.ops.reductions import reduce_sum
from tinynet.passes.program import Program


def _picked(pooling: Tensor) -> Normalization | None:
    """If a window op takes a batch norm with a ReLU, that batch norm on the winners, which `window_pick` gives.

    They are the largest inputs, or the least if the channel's weight is negative.
    """
    norm = as_normalization(pooling.inputs[0])
    if not norm or norm.low != 0 or norm.scale.op is not divide or norm.scale.inputs[1].op is not sqrt:
        return None
    weight = norm.scale.inputs[0]
    taps = window_argmax(norm.x * (greater(weight, 0.0) - greater(0.0, weight)), **pooling.attrs)
    return norm._replace(x=window_pick(norm.x, taps, **pooling.attrs))


def _is_only_pooled(match: Match) -> bool:
    """Whether nothing else needs the input of a pooling, such as a skip connection."""
    readers = match.uses.consumers(match.original.inputs[0])
    return {reader.op for reader in readers} == {window_max, window_argmax}


@rule(window_max, when=_is_only_pooled)
def pool_before_batch_norm(match: Match) -> Tensor | None:
    """Only the winners are normalized."""
    if not (norm := _picked(match.node)):
        return None
    result = maximum((norm.x - norm.mean) * norm.scale + norm.shift, norm.low)
    return minimum(result, norm.high) if norm.high < float("inf") else result


def _is_pooling_gradient(x: Tensor) -> bool:
    return x.op is window_place and x.inputs[1].op is window_argmax and x.attrs == x.inputs[1].attrs


@rule(batch_norm_relu_backward, when=lambda match: _is_pooling_gradient(match.node.inputs[4]))
def mask_winners_of_batch_norm(match: Match) -> Tensor | None:
    """Only the winners are masked. Where the ReLU makes ties, the mask is zero whichever cell wins."""
    x, mean, scale, shift, placed, high = match.node.inputs
    dy, taps = placed.inputs
    norm = _picked(taps)
    if not norm or as_normalization(taps.inputs[0]) != Normalization(x, mean, scale, shift, 0, norm.high):
        return None
    if scalar(high) != norm.high:
        return None
    masked = batch_norm_relu_backward(norm.x, mean, scale, shift, dy, high)
    return window_place(masked, norm.x.inputs[1], **placed.attrs)


@rule(where, when=lambda match: _is_pooling_gradient(match.node.inputs[1]))
def mask_winners(match: Match) -> Tensor | None:
    """The same for a plain ReLU, whose whole result then need not be kept."""
    activation, placed, otherwise = match.node.inputs
    dy, taps = placed.inputs
    if taps.inputs[0] is not activation or scalar(otherwise) != 0:
        return None
    return window_place(where(window_max(activation, **placed.attrs), dy, 0.0), taps, **placed.attrs)


def _sums_each_channel(match: Match) -> bool:
    node = match.node
    return bool(node.attrs["batch"]) and node.attrs["axes"] == tuple(range(1, len(node.shape)))


@rule(reduce_sum, when=_sums_each_channel)
def sum_winners(match: Match) -> Tensor | None:
    """The gradients of a bias and of batch norm's weights are sums over the winners alone."""
    (term,) = match.node.inputs
    if _is_pooling_gradient(term):
        return reduce_sum(term.inputs[0], **match.node.attrs)
    if term.op is not multiply or not _is_pooling_gradient(term.inputs[0]) or term.inputs[1].op is not subtract:
        return None
    (dy, taps), (x, mean) = term.inputs[0].inputs, term.inputs[1].inputs
    if mean.op is not channel_mean or mean.inputs[0] is not x or x.spec != term.inputs[0].spec:
        return None
    return reduce_sum(dy * (window_pick(x, taps, **taps.attrs) - mean), **match.node.attrs)


def simplify_pooling(program: Program) -> Program:
    """Run the pass."""
    if not any(map(_is_pooling_gradient, program.nodes)):
        return program
    return program.lower(
        keep=MOMENTS, rules=(pool_before_batch_norm, mask_winners_of_batch_norm, mask_winners, sum_winners)
    )
