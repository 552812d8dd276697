"""Calibration: measuring the range of each linear op's input, and the bias that quantization adds to its output."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinynet.ir.tensor import Array, Tensor
from tinynet.ops.integer import INT8_MAX, saturates
from tinynet.ops.movement import reshape
from tinynet.ops.reductions import max_, mean
from tinynet.quantization.linear_sites import FlatGraph, LinearSite
from tinynet.quantization.samples import SampleSet, outlier_count

_MIN_PEAK, _MAX_PEAK = 1e-20, 1e30  # Between these, scales and their reciprocals fit float32.
_TAIL_SAMPLES = 3  # The spread among this many of a channel's largest samples estimates how heavy its tail is.
_MIN_VALUES_PER_CHANNEL = 16  # With fewer, a channel's observed range says nothing about new data.
_MIN_HEADROOM, _HEADROOM_OF_ONE_VALUE = 1.1, 3.0
_STANDARD_ERRORS = 3.0  # A mean error closer to zero than this may be chance, so correcting it would add noise.


class InputRange(NamedTuple):
    """The largest magnitudes in a linear op's input."""

    peak: float  # of the whole tensor
    observed: Array  # for each channel, on the calibration data
    predicted: Array  # for each channel, on new data; infinite if the channel was too seldom active to tell


def _by_channel(x: Tensor) -> Tensor:
    """Reshape to (channels, everything else)."""
    return reshape(x, shape=(x.shape[0], -1))


def measure_ranges(graph: FlatGraph, samples: SampleSet, quantile: float) -> dict[LinearSite, InputRange]:
    """Measure the range of each candidate's input, and set its input scale from the `quantile` of the samples'
    peaks.
    """
    sites, count = graph.candidates, samples.data.count
    outliers = outlier_count(count, quantile)
    tensors = [max_(abs(_by_channel(site.node.inputs[0])), axis=1) for site in sites]
    largest = [np.zeros((_TAIL_SAMPLES, *tensor.shape), np.float32) for tensor in tensors]
    sample_peaks = []
    for batch in samples.measure_batches(graph.inputs, tensors):
        sample_peaks.append([values.max(1) for values in batch])
        joined = map(np.concatenate, zip(largest, batch, strict=True))
        largest = [np.sort(values, axis=0)[-outliers - _TAIL_SAMPLES :].copy() for values in joined]
    ranges = {}
    for site, peaks, top in zip(sites, np.concatenate(sample_peaks, axis=1), largest, strict=True):
        if not peaks.max() < _MAX_PEAK:
            raise ValueError(f"on the calibration data, the input of {site.name} reaches {peaks.max()}")
        peak = float(np.quantile(peaks, quantile)) or float(peaks.max())
        peak = peak if peak > _MIN_PEAK else 1.0  # Any scale suits an input that is always zero.
        site.input_scale = float(np.float32(peak / INT8_MAX))
        # `top` ascends, and ends with the outliers. Extrapolate from the largest inlier by its ratio to a lower one.
        observed = top[_TAIL_SAMPLES - 1].astype(np.float64)
        lower = top[max(_TAIL_SAMPLES - (count - outliers), 0)].astype(np.float64)
        reliable = (lower > 0) & (count * math.prod(site.node.inputs[0].shape[1:]) >= _MIN_VALUES_PER_CHANNEL)
        predicted = np.divide(observed * observed, lower, out=np.full_like(observed, np.inf), where=reliable)
        ranges[site] = InputRange(peak, np.minimum(observed, peak), predicted)
    return ranges


def measure_bounds(graph: FlatGraph, samples: SampleSet, tensors: Sequence[Tensor]) -> list[tuple[Array, Array]]:
    """Return the least and the greatest value in each channel of each tensor."""
    extremes = [max_(_by_channel(side), axis=1) for x in tensors for side in (-x, x)]
    batches = [[values.max(0) for values in batch] for batch in samples.measure_batches(graph.inputs, extremes)]
    reach = [np.max(values, axis=0).astype(np.float64) for values in zip(*batches, strict=True)]
    return [(-below, above) for below, above in zip(reach[::2], reach[1::2], strict=True)]


def headroom(x: Tensor, samples: SampleSet) -> float:
    """The factor by which to widen the measured range of `x`. It is larger where a channel has shown fewer values."""
    return _MIN_HEADROOM + _HEADROOM_OF_ONE_VALUE / math.sqrt(samples.data.count * math.prod(x.shape[1:]))


def rounding_errors(graph: FlatGraph) -> dict[LinearSite, tuple[Tensor, Tensor]]:
    """Return, for each candidate, its float32 input and the error that int8 adds to its output on that input."""
    values = graph.replace_sites(LinearSite.build_float32)
    inputs = {site: values[site.node.inputs[0]] for site in graph.candidates}
    return {site: (x, site.build_int8(x) - values[site.node]) for site, x in inputs.items()}


def correct_biases(graph: FlatGraph, samples: SampleSet) -> None:
    """Subtract the mean quantization error of each output channel from its bias (Nagel et al., 2019).

    Each op is measured on its float32 input, so that one pass over the data serves all of them. The same pass gives the
    `squared_error` that is left. The sites must have no correction yet.
    """
    errors, tensors = rounding_errors(graph), []
    for site, (x, error) in errors.items():
        clipped = saturates(site.prepare_input(x), site.input_scale, site.zero_point)
        tensors += [max_(clipped), mean(_by_channel(error), axis=1), mean(error**2)]
    measured = samples.measure(graph.inputs, tensors)
    for site, is_clipped, all_means, squares in zip(errors, measured[::3], measured[1::3], measured[2::3], strict=True):
        # Leave out the samples that saturate, as their error comes from clipping and not from rounding.
        means = all_means[is_clipped == 0]
        if len(means) > 1 and np.isfinite(means).all():
            mean_error, deviation = means.mean(0, dtype=np.float64), means.std(0, dtype=np.float64, ddof=1)
            site.correction = np.where(
                np.abs(mean_error) * math.sqrt(len(means)) > _STANDARD_ERRORS * deviation, -mean_error, 0.0
            )
        # The mean of (error + correction)², with the square multiplied out.
        change = site.correction * (2 * all_means.mean(0, dtype=np.float64) + site.correction)
        site.squared_error = float(squares.mean(dtype=np.float64) + change.mean())
