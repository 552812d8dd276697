"""Resizing with arbitrary scales, as a product with a fixed matrix along each axis."""

import numpy as np

from tinynet.interop.common.emulated_spatial import dense_along_axis, dense_axis_weights
from tinynet.interop.common.imported_graph import ImportedGraph
from tinynet.ir.tensor import Array, Tensor
from tinynet.ops.interpolation import filter_matrix

# Roughly how many temporary values each output cell takes, which count against the import's budget.
_VALUES_PER_FILTER_ROW, _VALUES_PER_POSITION = 32, 4


def interpolate_axis(graph: ImportedGraph, x: Tensor, axis: int, sources: Array) -> Tensor:
    """Sample `x` at the fractional positions `sources` along an axis, linearly."""
    graph.charge(len(sources) * (x.shape[axis] + _VALUES_PER_FILTER_ROW))
    matrix = filter_matrix(x.shape[axis], sources)
    weight = dense_axis_weights(graph, matrix, x)
    graph.fixed_weights.add(weight)
    graph.fixed_size = True
    return dense_along_axis(x, weight, axis=axis)


def output_cells(graph: ImportedGraph, count: int) -> Array:
    """Return the indices of the cells on an output axis, after charging for them."""
    if count < 1:
        raise ValueError("it resizes an axis to nothing")
    graph.charge(_VALUES_PER_POSITION * count)
    return np.arange(count, dtype=np.float64)
