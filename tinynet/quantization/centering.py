"""Centering: finer steps for inputs that lie to one side of 0, where a symmetric range wastes many.

Input: the calibrated flat graph. Output: a copy in which some sites have a finer input scale. An input that is never
negative gets a zero point. One whose channels vary little around their levels has those levels subtracted. Invariant:
each such site was measured to have a smaller error than before.
"""

import copy
from dataclasses import replace

import numpy as np

from tinynet.ir.geometry import SAME, check_margins
from tinynet.ir.tensor import Array, Tensor
from tinynet.ops.convolution import conv, dense
from tinynet.ops.integer import INT8_MAX, SCALE_RANGE
from tinynet.quantization.calibration import correct_biases, headroom, measure_bounds, rounding_errors
from tinynet.quantization.linear import ONE_SIDED
from tinynet.quantization.linear_sites import FlatGraph, LinearSite
from tinynet.quantization.samples import SampleSet

_MIN_REFINEMENT = 1.5  # by which offsets must shrink the step, as adding them takes time
_MAX_REFINEMENT = 2.0**16  # Finer steps would be below float32's own. So an input that never varied is left alone.


def _bias_can_undo_offsets(linear: Tensor) -> bool:
    """Tell whether each output sums all of its channel's weights, at any input size. With padding, some do not."""
    if linear.op is not conv:
        return linear.op is dense
    padding = linear.attrs["padding"]
    kernel = linear.inputs[1].shape[2:]
    if isinstance(padding, str):
        is_padded = padding in SAME and max(kernel) > 1
    else:
        is_padded = bool(np.any(check_margins(padding, len(kernel), "padding")))
    return not is_padded and linear.attrs["table"] is None


def _centered(site: LinearSite, low: Array, high: Array, samples: SampleSet) -> LinearSite:
    """Return a copy of a site, with finer steps if the bounds of its input's channels allow them."""
    site = copy.copy(site)
    one_sided = low.min() >= 0
    scale = site.input_scale / 2 if one_sided else site.input_scale
    finer = float(np.float32((high - low).max() * headroom(site.node.inputs[0], samples) / (2 * INT8_MAX)))
    finest = max(scale / _MAX_REFINEMENT, SCALE_RANGE[0])
    if _bias_can_undo_offsets(site.node) and finest < finer < scale / _MIN_REFINEMENT:
        site.input_scale, site.input_offset = finer, (-(low + high) / 2).astype(np.float32)
    elif one_sided:
        site.input_scale, site.zero_point = scale, ONE_SIDED
    site.correction = 0.0
    return site


def center_inputs(graph: FlatGraph, samples: SampleSet, evaluation_samples: SampleSet) -> FlatGraph | None:
    """Return the graph with each input centered for which that lowers the error, or None if there is none."""
    inputs = [site.prepare_input(x) for site, (x, _) in rounding_errors(graph).items()]
    bounds = zip(graph.candidates, measure_bounds(graph, samples, inputs), strict=True)
    sites = {site.node: _centered(site, low, high, samples) for site, (low, high) in bounds}
    centered = replace(graph, sites={**graph.sites, **sites})
    correct_biases(centered, evaluation_samples)
    better = {
        node: site
        for node, site in sites.items()
        if site.input_scale < graph.sites[node].input_scale and site.squared_error < graph.sites[node].squared_error
    }
    return replace(graph, sites={**graph.sites, **better}) if better else None
