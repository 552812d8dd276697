"""Grids for the results of int8 convolutions, which ONNX Runtime must round to bytes to run them in integers.

Input: the flat graph and its int8 sites. Output: `result_grid` in those whose result is needed as floats, as
by a sum. Invariant: tinynet's own results are unchanged, and with all those roundings the model was measured to stay
close to float32.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from tinynet.ir.rewrite import Uses
from tinynet.ir.tensor import Array, Tensor, topological
from tinynet.ir.variable import Variable
from tinynet.ops.activations import clip, relu
from tinynet.ops.convolution import dense
from tinynet.ops.integer import SCALE_RANGE, UINT8_MAX, dequantize_linear, quantize_linear
from tinynet.ops.movement import reshape, transpose
from tinynet.ops.pointwise import where
from tinynet.ops.pooling import max_pool
from tinynet.ops.upsampling import upsample
from tinynet.quantization.calibration import headroom, measure_bounds
from tinynet.quantization.linear import Grid
from tinynet.quantization.linear_sites import FlatGraph, LinearSite, by_group
from tinynet.quantization.mixed_precision import admit_by_halves
from tinynet.quantization.output_error import OutputReference, distances
from tinynet.quantization.samples import SampleSet

CLAMPS = (relu, clip)
ON_BYTES = (
    reshape,
    transpose,
    max_pool,
    upsample,
)  # They only select values, and their ONNX operators take bytes.
_MIN_CHANNELS = 8  # With fewer inputs or outputs in a group, the float32 convolution is the faster one.
_MAX_ERROR_GROWTH = 2.0  # The added roundings are as many as the model's own, but not equalized.


def _needed_as_floats(graph: FlatGraph, int8: Collection[LinearSite], uses: Uses) -> list[LinearSite]:
    """The int8 convolutions whose results do not go straight to another int8 site, and so get no scale from it.

    Those after which no linear op follows are left out, so that the model's outputs are not cut to 256 levels.
    """
    hidden, found = set(topological([node.inputs[0] for node in graph.sites])), []
    for site in graph.candidates:
        first = consumer = uses.only_consumer(site.node)
        while consumer is not None and consumer.op in (*CLAMPS, *ON_BYTES):
            consumer = uses.only_consumer(consumer)
        reader = None if consumer is None else graph.sites.get(consumer)
        has_scale = reader is not None and reader in int8 and (reader.input_offset is None or consumer is first)
        gains_time = site.node.op is not dense and min(by_group(site.node, site.weight).shape[1:3]) >= _MIN_CHANNELS
        if site in int8 and gains_time and site.node in hidden and not has_scale:
            found.append(site)
    return found


def _rounded(y: Tensor, grid: Grid) -> Tensor:
    steps = quantize_linear(y, **grid._asdict(), unsigned=True)
    return dequantize_linear(steps, **grid._asdict(), unsigned=True)


def _clamped(y: Tensor, consumer: Tensor | None) -> Tensor:
    """`y` after its only consumer if that is a clamp, since what is cut off anyway needs no steps."""
    return consumer.with_inputs([y]) if consumer is not None and consumer.op in CLAMPS else y


def note_result_grids(
    graph: FlatGraph,
    int8: Collection[LinearSite],
    samples: SampleSet,
    evaluation_samples: SampleSet,
    references: Sequence[OutputReference],
    tolerance: float | None,
) -> None:
    """Set the sites' `result_grid`, those with most work first, as far as that adds little to the outputs' error."""
    uses = Uses(graph.outputs)
    sites = _needed_as_floats(graph, int8, uses)
    if not sites:
        return
    values = graph.values_with(int8)
    results = [_clamped(values[site.node], uses.only_consumer(site.node)) for site in sites]
    grids = {}
    for site, (lows, highs) in zip(sites, measure_bounds(graph, samples, results), strict=True):
        low, high = min(lows.min(), 0), max(highs.max(), 0)
        scale = float(np.float32((high - low) * headroom(site.node, samples) / UINT8_MAX))
        if SCALE_RANGE[0] < scale < SCALE_RANGE[1]:
            grids[site] = Grid(scale, round(UINT8_MAX * -low / (high - low)))

    # Planning takes longer than a trial, so one program serves them all, with a switch for each rounding.
    switches = {site: Variable("is_rounded", ()) for site in grids}

    def build(site: LinearSite, x: Tensor) -> Tensor:
        y = site.build_int8(x) if site in int8 else site.build_float32(x)
        return where(switches[site], _rounded(y, grids[site]), y) if site in grids else y

    nodes = graph.replace_sites(build)
    trial = evaluation_samples.compile(graph.inputs, [nodes[y] for y in graph.outputs])

    def error_with(rounded: Collection[LinearSite]) -> Array:
        for site, switch in switches.items():
            switch.value = float(site in rounded)
        return distances(references, trial.run(evaluation_samples.data))

    limits = np.minimum(error_with([]) * _MAX_ERROR_GROWTH, tolerance or np.inf)
    by_work = sorted(grids, key=lambda site: site.weight.size * math.prod(site.node.shape[1:]))
    for site in admit_by_halves([], by_work, lambda rounded: bool((error_with(rounded) <= limits).all())):
        site.result_grid = grids[site]
