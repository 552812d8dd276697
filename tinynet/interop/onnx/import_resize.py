"""Import rules for ONNX's Resize and Upsample."""

from typing import Any

import numpy as np

from tinynet.interop.onnx.node_reader import NodeReader, Result, rule
from tinynet.interop.onnx.symbolic import value_of
from tinynet.ops.interpolation import Resampling, resolve_scales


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
            node.sizes.concrete(node.sizes.of(x)[axis]), node.sizes.concrete(sizes[axis])
        return upsampled if targets else x
    node.graph.charge(sum(shape[axis] for axis in axes))
    return node.sizes.apply("interpolate", x, sizes=sizes, scales=scales, resampling=resampling)
