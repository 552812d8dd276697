"""Which linear ops stay float32: as few as keep the model close to the float32 one.

One backward pass ranks all the ops, and a bisection finds how many must stay. So the model runs a number of times
that grows with the logarithm of its depth, where trying each op in turn would take quadratic time.
"""

import bisect
from collections import deque
from collections.abc import Sequence

import numpy as np

from tinynet.backends.base import Data
from tinynet.ir.tensor import Tensor, as_tensor, input_
from tinynet.ops.reductions import sum_
from tinynet.passes.autodiff import gradients
from tinynet.passes.program import Program
from tinynet.quantization.calibration import rounding_errors
from tinynet.quantization.closeness import Reference
from tinynet.quantization.measuring import Samples
from tinynet.quantization.sites import FlatGraph, Site

_BACKWARD_BATCH = 16  # a backward pass holds every layer's values at once
_SECOND_CHANCES = 12  # runs that try to return ops to int8 after the bisection, as the ranking is only an estimate


def _by_harm(graph: FlatGraph, samples: Samples, references: Sequence[Reference]) -> list[Site]:
    """The candidates, starting with the one whose rounding moves the outputs most, to first order.

    Each op's rounding error is added to its output, times a probe that is zero. The gradient for that probe, of a
    random projection of the outputs, is what the error would do to the projection.
    """
    errors = {site: error for site, (_, error) in rounding_errors(graph).items()}
    probes = {site: input_(shape=(1,)) for site in errors}

    def probed(site: Site, x: Tensor) -> Tensor:
        return site.in_float32(x) + probes[site] * errors[site] if site in probes else site.in_float32(x)

    values = graph.rebuilt(probed)
    weights = [input_(shape=y.shape) for y in graph.outputs]
    projection = sum((sum_(values[y] * w) for y, w in zip(graph.outputs, weights, strict=True)), as_tensor(0.0))
    found = zip(probes.values(), gradients(projection, list(probes.values())), strict=True)
    effects = tuple(probe if gradient is None else gradient for probe, gradient in found)
    rng, count = np.random.default_rng(0), samples.data.count
    arrays = [*samples.data.arrays, *(reference.weights(rng) for reference in references)]
    arrays += [np.zeros((count, 1), np.float32)] * len(probes)
    program = Program((*graph.inputs, *weights, *probes.values()), effects)
    measured = np.array(samples.backend.compile(program).run(Data(arrays, count), _BACKWARD_BATCH), np.float64)
    squares = np.sort(np.where(np.isfinite(measured), measured, 0)[..., 0] ** 2, axis=1)
    harm = dict(zip(probes, squares[:, : references[0].counted].sum(1), strict=True))
    return sorted(harm, key=lambda site: -harm[site])


def choose_int8(graph: FlatGraph, samples: Samples, quantile: float, tolerance: float) -> set[Site]:
    """Candidates that, all in int8, were measured to keep every output within `tolerance`."""
    references = [Reference(y, quantile) for y in samples.measure(graph.inputs, graph.outputs_with([]))]

    def close(int8: Sequence[Site]) -> bool:
        outputs = samples.measure(graph.inputs, graph.outputs_with(int8))
        return all(reference.distance(y) <= tolerance for reference, y in zip(references, outputs, strict=True))

    if close(graph.candidates):
        return set(graph.candidates)
    ranked = _by_harm(graph, samples, references)
    count = bisect.bisect_left(range(len(ranked)), True, lo=1, key=lambda count: close(ranked[count:]))
    int8 = ranked[count:]
    groups = deque([ranked[: count - 1]] if count > 1 else [])  # the last of those that stay has just been tried
    for _ in range(_SECOND_CHANCES):
        if not groups:
            break
        group = groups.popleft()
        if close(int8 + group):
            int8 += group
        elif half := len(group) // 2:
            groups.extendleft([group[:half], group[half:]])  # the less harmful half comes next
    return set(int8)
