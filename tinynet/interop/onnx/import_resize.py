"""Import rules for ONNX's Resize and Upsample.

Scales and coordinates are computed in float32 and in ONNX Runtime's order of operations. Nearest mode rounds
them, so the last bit decides which cell is read: 6 / 1.2 is 5 in float32, and just below 5 in float64.
"""

from collections.abc import Callable

import numpy as np

from tinynet._util.checks import check_choice
from tinynet.interop.common import interpolation
from tinynet.interop.onnx.node_reader import FROM_BATCH_SIZE, NodeReader, Value, make_constant, rule
from tinynet.ir.tensor import Array
from tinynet.ops.upsampling import upsample, upsample_linear

_TIE = 1e-6  # a coordinate this close to the middle between two cells counts as a tie
_GENERAL_SIZE = 3  # the shortest axis that has an inner cell, and so shows what a mode does at every size
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda v: np.floor(v) + (v - np.floor(v) - 0.5 > _TIE),
    "round_prefer_ceil": lambda v: np.floor(v) + (v - np.floor(v) - 0.5 >= -_TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _scales(node: NodeReader) -> dict[int, tuple[np.float32, int]]:
    """For each of ONNX's axes that is scaled, its scale and its new size."""
    shape, policy = node.shape(), node.attribute("keep_aspect_ratio_policy", "stretch")
    axes = [node.onnx_axis(axis) for axis in node.attribute("axes", range(len(shape)))]
    old = np.array([shape[axis] for axis in axes], np.float32)
    if node.has(3) and (sizes := node.constant_input(3)).value.size:
        node.inputs[3], node.graph.fixed_size = (
            make_constant(sizes.value, sizes.origins & ~np.uint8(FROM_BATCH_SIZE)),
            True,
        )
        new = node.numbers(3)
        scales = np.array(new, np.float32) / old
        if policy != "stretch":
            scales[:] = {"not_larger": min, "not_smaller": max}[policy](scales)
            new = scales * old + 0.5
    else:
        scales = np.array(node.numbers(2 if node.opset >= 11 else 1, "scales"), np.float32)
        new = scales * old
    return {axis: (scale, int(size)) for axis, scale, size in zip(axes, scales, new, strict=True) if scale != 1}


def _source_coordinates(cells: Array, size: int, scale: np.float32, mode: str) -> Array:
    """Where each output cell lies on an input axis of `size` cells."""
    count, cells = len(cells), cells.astype(np.float32)
    shifted = (cells + 0.5) / scale
    offset = np.float32(size / 2) * (1 - count / (scale * size))
    modes: dict[str, Array] = {
        "half_pixel": shifted - 0.5,
        "pytorch_half_pixel": (shifted - 0.5) * (count > 1),
        "half_pixel_symmetric": (offset + (cells.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32),
        "align_corners": cells * (size - 1) / max(count - 1, 1),
        "asymmetric": cells / scale,
        "tf_half_pixel_for_nn": shifted,
    }
    return check_choice(mode, modes, "coordinate_transformation_mode")


@rule("Resize", "Upsample")
def _resize(node: NodeReader) -> Value:
    node.ignore("extrapolation_value")
    x, old = node.tensor(), node.opset < 11
    mode, coefficient = node.attribute("mode", "nearest"), node.attribute("cubic_coeff_a", -0.75)
    cubic = check_choice(mode, {"nearest": None, "linear": None, "cubic": coefficient}, "mode")
    transformation = node.attribute("coordinate_transformation_mode", "asymmetric" if old else "half_pixel")
    rounded = check_choice(
        node.attribute("nearest_mode", "floor" if old else "round_prefer_floor"), _ROUNDINGS, "rounding"
    )
    antialias, exclude_outside = (
        node.attribute("antialias", 0) and mode != "nearest",
        bool(node.attribute("exclude_outside", 0)),
    )
    scales = {node.sample_axis(axis): found for axis, found in _scales(node).items()}

    def sources(size: int, scale: np.float32, count: int) -> Array:
        coordinates = _source_coordinates(interpolation.output_cells(node.graph, count), size, scale, transformation)
        if mode != "nearest":
            return coordinates
        return (np.ceil if old and scale < 1 else rounded)(coordinates).clip(0, size - 1)

    def is_upsampling(scale: np.float32) -> bool:
        """Whether tinynet's own op reads the same cells, which lets the model take any size."""
        if not scale.is_integer() or mode == "cubic" or transformation == "align_corners":
            return False
        cells = interpolation.output_cells(node.graph, _GENERAL_SIZE * int(scale))
        own_coordinates = cells // scale if mode == "nearest" else (cells + 0.5) / scale - 0.5
        return np.allclose(sources(_GENERAL_SIZE, scale, len(cells)), own_coordinates, rtol=0, atol=_TIE)

    if all(count == x.shape[axis] for axis, (_, count) in scales.items()):  # a copy, even if a scale is not quite 1
        node.graph.fixed_size |= bool(scales)
        return x
    if len(x.shape) in (2, 3) and 0 not in scales and all(is_upsampling(scale) for scale, _ in scales.values()):
        factors = tuple(int(scales[axis][0]) if axis in scales else 1 for axis in range(1, len(x.shape)))
        return (upsample if mode == "nearest" else upsample_linear)(x, scale=factors)
    for axis, (scale, count) in scales.items():
        if antialias and count == x.shape[axis]:  # antialiasing leaves out an axis that keeps its size
            continue
        coordinates, filter_scale = sources(x.shape[axis], scale, count), max(1 / float(scale), 1) if antialias else 1
        x = interpolation.interpolate_axis(
            node.graph, x, axis, coordinates, cubic=cubic, filter_scale=filter_scale, exclude_outside=exclude_outside
        )
    return x
