"""Cross-layer equalization. All channels of an input share one scale, so small ones are amplified and their weights
shrunk.

Input: the flat graph and the ranges of its sites' inputs. Output: gains and rescaled weights in the sites.
Invariant: the float32 result is unchanged, apart from rounding.

Where only positively homogeneous ops lie between two linear ops, the gain is folded into the first one's weights
(Nagel et al., 2019). Elsewhere it is a multiplication before the quantization, as in SmoothQuant (Xiao et al.,
2023).
"""

from collections.abc import Mapping

import numpy as np

from tinynet.ir.rewrite import Uses
from tinynet.ir.tensor import Array, Tensor
from tinynet.ops.activations import leaky_relu, prelu, relu
from tinynet.ops.convolution import dense
from tinynet.ops.integer import INT8_MAX
from tinynet.ops.movement import pad, reshape
from tinynet.ops.padding import pad_for_conv, pad_with_copies
from tinynet.ops.pooling import avg_pool, max_pool
from tinynet.ops.reductions import max_, mean, resolve_axes, sum_
from tinynet.ops.upsampling import avg_unpool, upsample, upsample_linear
from tinynet.quantization.calibration import InputRange
from tinynet.quantization.linear_sites import FlatGraph, LinearSite, by_group, scale_inputs, scale_outputs

_POSITIVELY_HOMOGENEOUS = (relu, leaky_relu, prelu, max_pool, avg_pool, avg_unpool, upsample, upsample_linear, reshape)
_HEADROOM = 1.4  # widens each channel's range, which is less certain than the whole tensor's
_UNIFORM_NOISE_DIVISOR = 12  # Rounding to steps of s adds noise of variance s² / 12.
_MAX_GAIN = 1e8
_PEAK_TO_RMS = 3.0  # assumed for every channel, to predict the signal's variance from its range
# The factor by which the predicted error must fall. A separate multiplication takes time, so it must gain more.
_MIN_BENEFIT_FOLDED, _MIN_BENEFIT_MULTIPLIED = 1.25, 1.5


def _commutes(node: Tensor) -> bool:
    """Tell whether a positive gain for each channel has the same effect before an op as after it."""
    if node.op in (mean, sum_, max_):
        return 0 not in resolve_axes(node.inputs[0], node.attrs["axis"]) and node.batched
    if node.op in (pad, pad_with_copies, pad_for_conv):
        return node.shape[0] == node.inputs[0].shape[0]
    return node.op in _POSITIVELY_HOMOGENEOUS


def _producer(site: LinearSite, graph: FlatGraph, uses: Uses) -> LinearSite | None:
    """Find the earlier site into which this one's input gains can be folded, because nothing else sees its output."""
    x, shapes = site.node.inputs[0], []
    while uses.only_consumer(x) is not None and x.shape:
        shapes.append(x.shape)
        if x in graph.sites:
            # A reshape on the way may split channels, but not mix them. Only a dense op may read the split ones.
            unmixed = all(shape[0] % x.shape[0] == 0 for shape in shapes)
            fits = unmixed and (site.node.op is dense or shapes[0][0] == x.shape[0])
            return graph.sites[x] if fits and not graph.sites[x].skipped else None
        if not _commutes(x):
            break
        x = x.inputs[0]
    return None


class _ChannelBalancer:
    """Trades the precision of one op's input channels against that of its weights.

    Arrays have the shape (groups, outputs, input channels), or broadcast to it.
    """

    def __init__(self, site: LinearSite, input_range: InputRange, channels: int, *, per_channel: bool) -> None:
        weight = by_group(site.node, site.weight)
        groups, outputs = weight.shape[:2]
        weight = weight.reshape(groups, outputs, channels // groups, -1)
        self.taps, self.peak, self.per_channel = weight.shape[3], input_range.peak, per_channel
        self.max_weight = np.abs(weight).max(3).astype(np.float64)
        self.squared_weights = np.einsum("goct,goct->goc", weight, weight, dtype=np.float64)
        self.observed, self.predicted = (
            per_input.reshape(groups, 1, channels // groups, -1).max(3)
            for per_input in (input_range.observed, input_range.predicted)
        )

    def _weight_ranges(self, ranges: Array) -> Array:
        """Return the range of each output's weights after each input channel is divided by its range."""
        return np.asarray((self.max_weight * ranges).max(2 if self.per_channel else None, keepdims=True))

    def ranges(self) -> Array:
        """Choose, for each input channel, the magnitude that should map to 127."""
        if self.per_channel and self.max_weight.shape[2] == 1:  # depthwise: the weight scales undo any gain
            target_ranges = self.predicted
        else:
            # At the range `limit`, a channel's weights would start to set a weight scale. The geometric mean of
            # that and its own range gives the weights and the inputs an equal share of their steps.
            weight_ranges = self._weight_ranges(self.observed)
            share = (self.max_weight / np.where(weight_ranges > 0, weight_ranges, np.inf)).max(1, keepdims=True)
            limit = 1 / np.maximum(share, 1 / (self.peak * _MAX_GAIN))
            target_ranges = np.sqrt(np.minimum(self.predicted, limit) * limit)
        return np.asarray(np.clip(target_ranges * _HEADROOM, self.peak / _MAX_GAIN, self.peak))

    def error(self, ranges: Array) -> float:
        """Predict the outputs' relative RMS error from uniform rounding noise in the inputs and the weights."""
        variance = (self.observed / _PEAK_TO_RMS) ** 2
        signal = np.einsum("goc,gc->go", self.squared_weights, variance[:, 0])
        noise = np.einsum("goc,gc->go", self.squared_weights, np.where(self.observed > 0, ranges**2, 0)[:, 0])
        noise += self._weight_ranges(ranges)[..., 0] ** 2 * self.taps * (variance / ranges**2).sum(2)
        noise_ratios = np.divide(
            noise / (_UNIFORM_NOISE_DIVISOR * INT8_MAX**2), signal, out=np.zeros_like(signal), where=signal > 0
        )
        return float(np.sqrt(np.minimum(noise_ratios, 1).mean()))


def equalize(graph: FlatGraph, ranges: Mapping[LinearSite, InputRange], *, per_channel: bool) -> None:
    """Give gains to the input channels of the sites where that lowers the predicted error. Input scales stay valid."""
    uses = Uses(graph.outputs)
    for site in reversed(graph.candidates):  # Go backwards, since a folded gain changes the weights before it.
        producer, inputs = _producer(site, graph, uses), site.node.inputs[0].shape[0]
        balancer = _ChannelBalancer(
            site, ranges[site], producer.node.shape[0] if producer else inputs, per_channel=per_channel
        )
        target_ranges = balancer.ranges()
        min_benefit = _MIN_BENEFIT_FOLDED if producer else _MIN_BENEFIT_MULTIPLIED
        if not balancer.error(target_ranges) * min_benefit < balancer.error(np.full_like(target_ranges, balancer.peak)):
            continue
        gain = (balancer.peak / target_ranges).astype(np.float32).ravel()
        if producer:
            site.weight = scale_inputs(site.node, site.weight, np.repeat(1 / gain, inputs // len(gain)))
            producer.weight, producer.output_gain = scale_outputs(producer.node, producer.weight, gain), gain
        else:
            site.input_gain = gain
