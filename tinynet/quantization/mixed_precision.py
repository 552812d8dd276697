"""Mixed precision: choosing as few linear ops to stay float32 as keep the model within its tolerance.

Input: the calibrated flat graph. Output: the sites that become int8. Invariant: that very choice was measured to
be within the tolerance, unless it is empty.

One backward pass ranks all ops by first-order sensitivity, and a bisection finds how many must stay. The number
of runs therefore grows with the logarithm of the model's depth, where trying each op in turn would take quadratic
time.
"""

import bisect
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from tinynet.backends.base import Data
from tinynet.ir.tensor import Tensor, as_tensor, input_
from tinynet.ops.reductions import sum_
from tinynet.passes.autodiff import gradients
from tinynet.passes.program import Program
from tinynet.quantization.calibration import rounding_errors
from tinynet.quantization.linear_sites import FlatGraph, LinearSite
from tinynet.quantization.output_error import OutputReference, distances
from tinynet.quantization.samples import SampleSet

_BACKWARD_BATCH = 16  # It is small because a backward pass holds every layer's activations at once.
_REFINEMENT_RUNS = 12  # runs that try to return ops to int8 after the bisection, as the ranking is only an estimate


def _rank_by_sensitivity(
    graph: FlatGraph, samples: SampleSet, references: Sequence[OutputReference]
) -> list[LinearSite]:
    """Sort the candidates by how much their quantization error moves the outputs, largest first.

    Each op's error is added to its output, times a probe input that is zero. The gradient of a random projection
    of the outputs with respect to that probe is the first-order effect of the error on the projection.
    """
    errors = {site: error for site, (_, error) in rounding_errors(graph).items()}
    probes = {site: input_(shape=(1,)) for site in errors}

    def probed(site: LinearSite, x: Tensor) -> Tensor:
        return site.build_float32(x) + probes[site] * errors[site] if site in probes else site.build_float32(x)

    values = graph.replace_sites(probed)
    weights = [input_(shape=y.shape) for y in graph.outputs]
    projection = sum((sum_(values[y] * w) for y, w in zip(graph.outputs, weights, strict=True)), as_tensor(0.0))
    found = zip(probes.values(), gradients(projection, list(probes.values())), strict=True)
    effects = tuple(probe if gradient is None else gradient for probe, gradient in found)
    rng, count = np.random.default_rng(0), samples.data.count
    arrays = [*samples.data.arrays, *(reference.random_projection(rng) for reference in references)]
    arrays += [np.zeros((count, 1), np.float32)] * len(probes)
    program = Program((*graph.inputs, *weights, *probes.values()), effects)
    measured = np.array(samples.backend.compile(program).run(Data(arrays, count), _BACKWARD_BATCH), np.float64)
    squares = np.sort(np.where(np.isfinite(measured), measured, 0)[..., 0] ** 2, axis=1)
    sensitivity = dict(zip(probes, squares[:, : references[0].inlier_count].sum(1), strict=True))
    return sorted(sensitivity, key=lambda site: -sensitivity[site])


def admit_by_halves(
    admitted: list[LinearSite], others: list[LinearSite], passes: Callable[[list[LinearSite]], bool]
) -> list[LinearSite]:
    """Add `others` to `admitted` if together they pass, or else try their halves in the same way, the later first."""
    groups = deque([others] if others else [])
    for _ in range(_REFINEMENT_RUNS):
        if not groups:
            break
        group = groups.popleft()
        if passes(admitted + group):
            admitted = admitted + group
        elif half := len(group) // 2:
            groups.extendleft([group[:half], group[half:]])
    return admitted


def choose_int8(
    graph: FlatGraph, samples: SampleSet, references: Sequence[OutputReference], tolerance: float
) -> set[LinearSite]:
    """Return candidates that, all in int8 together, keep every output within `tolerance`."""

    def within_tolerance(int8: Sequence[LinearSite]) -> bool:
        return bool(distances(references, samples.measure(graph.inputs, graph.outputs_with(int8))).max() <= tolerance)

    if within_tolerance(graph.candidates):
        return set(graph.candidates)
    ranked = _rank_by_sensitivity(graph, samples, references)
    # Find the smallest number of the most sensitive ops that must stay float32.
    count = bisect.bisect_left(range(len(ranked)), True, lo=1, key=lambda count: within_tolerance(ranked[count:]))
    return set(admit_by_halves(ranked[count:], ranked[: count - 1], within_tolerance))  # ranked[count - 1] has failed.
