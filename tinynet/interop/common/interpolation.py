"""Resizing with arbitrary scales, as a product with a fixed matrix along each axis."""

import math

import numpy as np

from tinynet.interop.common.emulated_spatial import dense_along_axis, dense_axis_weights
from tinynet.interop.common.imported_graph import ImportedGraph
from tinynet.ir.tensor import Array, Tensor


def interpolate_axis(
    graph: ImportedGraph,
    x: Tensor,
    axis: int,
    sources: Array,
    *,
    cubic: float | None = None,
    filter_scale: float = 1.0,
    exclude_outside: bool = False,
) -> Tensor:
    """Sample `x` at the fractional positions `sources` along an axis.

    The filter is linear or, if `cubic` gives its coefficient, Keys' cubic. `filter_scale` widens it for
    antialiasing. Cells beyond the ends repeat the edge or, with `exclude_outside`, get no weight.
    """
    size, radius = x.shape[axis], math.ceil((1 if cubic is None else 2) * filter_scale)
    graph.charge(len(sources) * (size + 16 * radius))
    sources = sources.astype(np.float64)
    cells = np.floor(sources)[:, None].astype(np.int64) + np.arange(1 - radius, radius + 1)
    distance = abs(cells - sources[:, None]) / filter_scale
    if cubic is None:
        weights = np.maximum(1 - distance, 0)
    else:
        near, far = (
            ((cubic + 2) * distance - (cubic + 3)) * distance**2 + 1,
            cubic * (((distance - 5) * distance + 8) * distance - 4),
        )
        weights = np.where(distance <= 1, near, far * (distance < 2))
    weights *= (cells >= 0) & (cells < size) if exclude_outside else 1
    matrix = np.zeros((len(sources), size))
    np.add.at(matrix, (np.arange(len(sources))[:, None], cells.clip(0, size - 1)), weights / weights.sum(1)[:, None])
    weight = dense_axis_weights(graph, matrix, x)
    graph.fixed_weights.add(weight)
    graph.fixed_size = True
    return dense_along_axis(x, weight, axis=axis)


def output_cells(graph: ImportedGraph, count: int) -> Array:
    """Return the indices of the cells on an output axis, after charging for them."""
    if count < 1:
        raise ValueError("it resizes an axis to nothing")
    graph.charge(4 * count)
    return np.arange(count, dtype=np.float64)
