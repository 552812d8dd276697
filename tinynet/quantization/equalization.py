"""Cross-layer equalization: channels share one input scale, so small ones are amplified and their weights shrunk.

That changes nothing in float32. The gain goes into the weights of the op before, where only ops that commute with it
lie between (Nagel et al., 2019). Elsewhere it is a multiplication before the rounding (Xiao et al., 2023).
"""

from collections.abc import Mapping

import numpy as np

from tinynet.ir.rewrite import consumers
from tinynet.ir.tensor import Array, Tensor, topological
from tinynet.ops.activations import leaky_relu, prelu, relu
from tinynet.ops.convolution import dense
from tinynet.ops.integer import INT8_MAX
from tinynet.ops.movement import pad, reshape
from tinynet.ops.pooling import avg_pool, max_pool
from tinynet.ops.reductions import max_, mean, resolve_axes, sum_
from tinynet.ops.upsampling import avg_unpool, upsample, upsample_linear
from tinynet.quantization.calibration import Range
from tinynet.quantization.sites import FlatGraph, Site, by_group, scale_inputs, scale_outputs

_COMMUTING = (relu, leaky_relu, prelu, max_pool, avg_pool, avg_unpool, upsample, upsample_linear, reshape)
_HEADROOM = 1.4  # one channel's range is less certain than the whole tensor's
_LARGEST_GAIN = 1e8
_PEAK_TO_RMS = 3.0  # assumed of every channel, to predict the noise
# The factor by which the predicted error must fall. A multiplication takes time, so it has to do more.
_WORTH_FOLDING, _WORTH_MULTIPLYING = 1.25, 1.5


def _commutes(node: Tensor) -> bool:
    """Whether a positive gain for each channel can be applied before an op as well as after it."""
    if node.op in (mean, sum_, max_):
        return 0 not in resolve_axes(node.inputs[0], node.attrs["axis"]) and node.batched
    if node.op is pad:
        return node.shape[0] == node.inputs[0].shape[0]
    return node.op in _COMMUTING


def _producer(site: Site, graph: FlatGraph, users: Mapping[Tensor, list[Tensor]]) -> Site | None:
    """The site whose output channels can take this one's gains, because nothing else sees them."""
    x, shapes = site.node.inputs[0], []
    while len(users[x]) == 1 and x not in graph.outputs and x.shape:
        shapes.append(x.shape)
        if x in graph.sites:
            # A reshape on the way may split channels, but not mix them. Only a dense op may read the split ones.
            whole = all(shape[0] % x.shape[0] == 0 for shape in shapes)
            fits = whole and (site.node.op is dense or shapes[0][0] == x.shape[0])
            return graph.sites[x] if fits and not graph.sites[x].skipped else None
        if not _commutes(x):
            break
        x = x.inputs[0]
    return None


class _Balance:
    """One op's weights against its input's ranges. Arrays are (groups, outputs, input channels), or broadcast to it."""

    def __init__(self, site: Site, found: Range, channels: int, *, per_channel: bool) -> None:
        weight = by_group(site.node, site.weight)
        groups, outputs = weight.shape[:2]
        weight = weight.reshape(groups, outputs, channels // groups, -1)
        self.taps, self.peak, self.per_channel = weight.shape[3], found.peak, per_channel
        self.largest = np.abs(weight).max(3).astype(np.float64)
        self.power = np.einsum("goct,goct->goc", weight, weight, dtype=np.float64)
        self.seen, self.likely = (a.reshape(groups, 1, channels // groups, -1).max(3) for a in found[1:])

    def _weight_ranges(self, ranges: Array) -> Array:
        """For each output, what its weight scale must cover if each input channel is divided by its range."""
        return np.asarray((self.largest * ranges).max(2 if self.per_channel else None, keepdims=True))

    def ranges(self) -> Array:
        """For each input channel, the magnitude that should become 127 steps."""
        if self.per_channel and self.largest.shape[2] == 1:  # depthwise: the weight scales undo any gain
            wanted = self.likely
        else:
            # At the range `limit`, a channel's weights would start to set a weight scale. The geometric mean of
            # that and its own range gives the weights and the inputs an equal share of their steps.
            rows = self._weight_ranges(self.seen)
            share = (self.largest / np.where(rows > 0, rows, np.inf)).max(1, keepdims=True)
            limit = 1 / np.maximum(share, 1 / (self.peak * _LARGEST_GAIN))
            wanted = np.sqrt(np.minimum(self.likely, limit) * limit)
        return np.asarray(np.clip(wanted * _HEADROOM, self.peak / _LARGEST_GAIN, self.peak))

    def error(self, ranges: Array) -> float:
        """The relative RMS error that uniform rounding noise in inputs and weights would give the outputs."""
        variance = (self.seen / _PEAK_TO_RMS) ** 2
        signal = np.einsum("goc,gc->go", self.power, variance[:, 0])
        noise = np.einsum("goc,gc->go", self.power, np.where(self.seen > 0, ranges**2, 0)[:, 0])
        noise += self._weight_ranges(ranges)[..., 0] ** 2 * self.taps * (variance / ranges**2).sum(2)
        shares = np.divide(noise / (12 * INT8_MAX**2), signal, out=np.zeros_like(signal), where=signal > 0)
        return float(np.sqrt(np.minimum(shares, 1).mean()))


def equalize(graph: FlatGraph, ranges: Mapping[Site, Range], *, per_channel: bool) -> None:
    """Give gains to the input channels of the sites where that pays. Input scales hold as they are."""
    users = consumers(topological(graph.outputs))
    for site in reversed(graph.candidates):  # from the end, since a folded gain changes the weights before it
        producer, inputs = _producer(site, graph, users), site.node.inputs[0].shape[0]
        balance = _Balance(site, ranges[site], producer.node.shape[0] if producer else inputs, per_channel=per_channel)
        wanted = balance.ranges()
        worth = _WORTH_FOLDING if producer else _WORTH_MULTIPLYING
        if not balance.error(wanted) * worth < balance.error(np.full_like(wanted, balance.peak)):
            continue
        gain = (balance.peak / wanted).astype(np.float32).ravel()
        if producer:
            site.weight = scale_inputs(site.node, site.weight, np.repeat(1 / gain, inputs // len(gain)))
            producer.weight, producer.output_gain = scale_outputs(producer.node, producer.weight, gain), gain
        else:
            site.input_gain = gain
