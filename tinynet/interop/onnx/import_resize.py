"""Import rules for ONNX's Resize, Upsample and GridSample."""

import functools
import math
from typing import Any

import numpy as np

from tinynet._util.checks import check_choice
from tinynet.interop.onnx.node_reader import NodeReader, Result, rule
from tinynet.interop.onnx.symbolic import value_of
from tinynet.ir.tensor import Tensor, as_tensor
from tinynet.ops.indexing import MAX_FLOAT_ROWS, take
from tinynet.ops.integer import round_to_even
from tinynet.ops.interpolation import Resampling, resolve_scales
from tinynet.ops.pointwise import add, floor, maximum, minimum

_GRID_MODES = {"linear": "linear", "bilinear": "linear", "nearest": "nearest"}


def _targets(node: NodeReader) -> dict[int, tuple[Any, float | None]]:
    """For each axis that may change, its new size, which may be symbolic, and its scale. Either may be None."""
    policy = node.attribute("keep_aspect_ratio_policy", "stretch")
    axes = [node.axis(axis) for axis in node.attribute("axes", range(len(node.shape())))]
    if not (node.has(3) and node.shape(3) != (0,)):
        scales = node.numbers(2 if node.opset >= 11 else 1, "scales")
        return {axis: (None, scale) for axis, scale in zip(axes, scales, strict=True) if scale != 1}
    old, new = [node.dims()[axis] for axis in axes], node.symbols(3)
    if policy == "stretch":
        return {axis: (size, None) for axis, size, before in zip(axes, new, old, strict=True) if size != before}
    present, wanted = (np.array(list(map(node.sizes.concrete, sizes)), np.float32) for sizes in (old, new))
    scale = {"not_larger": min, "not_smaller": max}[policy](wanted / present)
    return {axis: (int(scale * size + 0.5), float(scale)) for axis, size in zip(axes, present, strict=True)}


def _resampling(node: NodeReader) -> Resampling:
    is_old = node.opset < 11
    return Resampling(
        node.attribute("mode", "nearest"),
        node.attribute("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel"),
        node.attribute("nearest_mode", "inward" if is_old else "round_prefer_floor"),
        node.attribute("cubic_coeff_a", -0.75),
        bool(node.attribute("antialias", 0)),
        bool(node.attribute("exclude_outside", 0)),
    )


@rule("Resize", "Upsample")
def _resize(node: NodeReader) -> Result:
    node.ignore("extrapolation_value")
    resampling, targets = _resampling(node), _targets(node)
    if node.layout.has_batch and targets.get(node.layout.axis or 0) == (1, None):  # The file is for one sample.
        raise ValueError("it resizes the batch to one sample")
    x, axes = node.along(*targets)
    by_axis = dict(zip(axes, targets.values(), strict=True))
    sizes, scales = zip(*(by_axis.get(axis, (None, None)) for axis in range(len(x.shape))), strict=True)
    shape, factors = resolve_scales(x.shape, list(map(value_of, sizes)), scales)
    by_size = [axis for axis in axes if sizes[axis] is not None]
    is_free = node.sizes.any_free([*sizes, *(node.sizes.of(x)[axis] for axis in by_size)])
    if not is_free and (upsampled := resampling.as_upsampling(x, factors)) is not None and upsampled.shape == shape:
        for axis in by_size:  # The layer goes by its factor, so that must not change.
            node.sizes.concrete(node.sizes.of(x)[axis])
            node.sizes.concrete(sizes[axis])
        return upsampled if targets else x
    node.graph.charge(sum(shape[axis] for axis in axes))
    return node.sizes.apply("interpolate", x, sizes=sizes, scales=scales, resampling=resampling)


def _grid_taps(coordinate: Tensor, size: Tensor, mode: str, padding: str) -> list[tuple[Tensor, Tensor]]:
    """The cells of one axis that a coordinate reads, each with its weight. Cells outside the axis get none."""
    if padding == "border":
        coordinate = minimum(maximum(coordinate, 0.0), size - 1)
    below = floor(coordinate)
    taps = [(below, below + 1 - coordinate), (below + 1, coordinate - below)]
    if mode == "nearest":
        taps = [(round_to_even(coordinate), as_tensor(1.0))]
    return [(minimum(maximum(cell, 0.0), size - 1), weight * (cell >= 0) * (cell < size)) for cell, weight in taps]


@rule("GridSample")
def _grid_sample(node: NodeReader) -> Result:
    mode = check_choice(node.attribute("mode", "linear"), _GRID_MODES, "mode")
    padding, aligned = node.attribute("padding_mode", "zeros"), node.attribute("align_corners", 0)
    check_choice(padding, dict.fromkeys(("zeros", "border")), "padding_mode")

    def sample(x: Tensor, grid: Tensor) -> list[Tensor]:
        channels, *spatial = node.sizes.of(x)
        if grid.shape[-1] != len(spatial) or math.prod(x.shape[1:]) > MAX_FLOAT_ROWS:
            raise ValueError(f"a grid of {node.shape(1)} cannot sample a value of {node.shape(0)}")
        taps = [(as_tensor(0.0), as_tensor(1.0))]  # positions in the flattened image, and their weights
        for axis, count in enumerate(spatial):
            size, share = node.sizes.numbers([count]), (grid[..., -1 - axis] + 1) * 0.5
            own = _grid_taps(share * (size - 1) if aligned else share * size - 0.5, size, mode, padding)
            taps = [(start * size + cell, weight * factor) for start, weight in taps for cell, factor in own]
        flat = node.sizes.reshape(x, (channels, math.prod(spatial)))
        return [functools.reduce(add, (take(flat, cells, axis=1) * weight for cells, weight in taps))]

    return node.layouts.map_rows(sample, node.computed(0), node.computed(1))[0]
