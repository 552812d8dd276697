"""What the calibration data says of each linear op: the range of its input, and the bias that rounding gives it."""

import math
from typing import NamedTuple

import numpy as np

from tinynet.ir.tensor import Array, Tensor
from tinynet.ops.integer import INT8_MAX
from tinynet.ops.movement import reshape
from tinynet.ops.reductions import max_, mean
from tinynet.quantization.measuring import Samples, outlier_count
from tinynet.quantization.sites import FlatGraph, Site

_SMALLEST_PEAK, _LARGEST_PEAK = 1e-20, 1e30  # between these, scales and their reciprocals fit float32
_RANKS = 3  # the fall from a channel's largest sample to this one shows how heavy its tail is
_FEWEST_VALUES = 16  # of a channel, for its range to mean anything
_STANDARD_ERRORS = 3.0  # a mean error within so many of zero may be chance, and correcting it would add noise


class Range(NamedTuple):
    """The largest magnitudes in a linear op's input."""

    peak: float
    seen: Array  # for each channel
    likely: Array  # for each channel, on new data; infinite if the channel was too seldom active to tell


def _by_channel(x: Tensor) -> Tensor:
    return reshape(x, shape=(x.shape[0], -1))


def measure_ranges(graph: FlatGraph, samples: Samples, quantile: float) -> dict[Site, Range]:
    """The range of each candidate's input, which also sets its input scale."""
    sites, count = graph.candidates, samples.data.count
    outliers = outlier_count(count, quantile)
    tensors = [max_(abs(_by_channel(site.node.inputs[0])), axis=1) for site in sites]
    largest = [np.zeros((_RANKS, *tensor.shape), np.float32) for tensor in tensors]
    sample_peaks = []
    for part in samples.in_parts(graph.inputs, tensors):
        sample_peaks.append([values.max(1) for values in part])
        joined = map(np.concatenate, zip(largest, part, strict=True))
        largest = [np.sort(values, axis=0)[-outliers - _RANKS :].copy() for values in joined]
    ranges = {}
    for site, peaks, top in zip(sites, np.concatenate(sample_peaks, axis=1), largest, strict=True):
        if not peaks.max() < _LARGEST_PEAK:
            raise ValueError(f"on the calibration data, the input of {site.name} reaches {peaks.max()}")
        peak = float(np.quantile(peaks, quantile)) or float(peaks.max())
        peak = peak if peak > _SMALLEST_PEAK else 1.0  # any scale suits an input that is always zero
        site.input_scale = float(np.float32(peak / INT8_MAX))
        seen, lower = top[[_RANKS - 1, max(_RANKS - (count - outliers), 0)]].astype(np.float64)
        known = (lower > 0) & (count * math.prod(site.node.inputs[0].shape[1:]) >= _FEWEST_VALUES)
        likely = np.divide(seen * seen, lower, out=np.full_like(seen, np.inf), where=known)
        ranges[site] = Range(peak, np.minimum(seen, peak), likely)
    return ranges


def rounding_errors(graph: FlatGraph) -> dict[Site, tuple[Tensor, Tensor]]:
    """For each candidate, its float32 input and what int8 adds to its output on that input."""
    values = graph.rebuilt(Site.in_float32)
    inputs = {site: values[site.node.inputs[0]] for site in graph.candidates}
    return {site: (x, site.in_int8(x) - values[site.node]) for site, x in inputs.items()}


def correct_biases(graph: FlatGraph, samples: Samples) -> None:
    """Take the mean rounding error of each output channel off its bias.

    Each op is measured on its float32 input, so that one pass serves them all.
    """
    errors, tensors = rounding_errors(graph), []
    for site, (x, error) in errors.items():
        tensors += [max_(abs(site.gained(x))), mean(_by_channel(error), axis=1)]
    measured = samples.measure(graph.inputs, tensors)
    for site, peaks, means in zip(errors, measured[::2], measured[1::2], strict=True):
        means = means[peaks <= (INT8_MAX + 0.5) * site.input_scale]  # a saturated sample's error is not one of rounding
        if len(means) > 1 and np.isfinite(means).all():
            shift, spread = means.mean(0, dtype=np.float64), means.std(0, dtype=np.float64, ddof=1)
            site.correction = np.where(np.abs(shift) * math.sqrt(len(means)) > _STANDARD_ERRORS * spread, -shift, 0.0)
