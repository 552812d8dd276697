"""The import rule for ncnn's Interp. Coordinates are computed in float32, so that they round as ncnn's do."""

import numpy as np

from tinynet.interop.common import interpolation
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.layer_reader import LayerReader, LayerRule
from tinynet.ir.tensor import Array, Tensor
from tinynet.ops.upsampling import upsample, upsample_linear

_CHECKED_AXIS_LENGTH = 4096  # Up to this length, Interp's rounding is compared with that of plain upsampling.
_IS_NEAREST: dict[int, bool] = {ids.ResizeType.NEAREST: True, ids.ResizeType.BILINEAR: False}


def _nearest_sources(cells: Array, step: np.float32) -> Array:
    """Return the input cell that each output cell reads. Near an integer, float32 rounding decides which it is."""
    return np.asarray(np.floor(cells.astype(np.float32) * step))


def _repeats_cells(scale: int, step: np.float32) -> bool:
    """Tell whether nearest Interp is plain repetition. For some scales, such as 41, it reads the previous cell."""
    cells = np.arange(_CHECKED_AXIS_LENGTH)
    return np.array_equal(_nearest_sources(cells * scale, step), cells)


def _read_sampling(layer: LayerReader) -> tuple[list[int], Array, Array]:
    """Return, for each spatial axis, the output size, the scale and the step between outputs in input cells."""
    old = np.array(layer.x.shape[1:], np.float32)
    rank = len(old)
    stated_scales = [
        layer.read_float(ids.InterpParam.HEIGHT_SCALE, 1),
        layer.read_float(ids.InterpParam.WIDTH_SCALE, 1),
    ]
    stated_sizes = [layer.read_int(ids.InterpParam.OUTPUT_HEIGHT), layer.read_int(ids.InterpParam.OUTPUT_WIDTH)]
    scales = np.array(stated_scales, np.float32)[-rank:]
    # Stated sizes count only as a pair, also in 1-D, but each one alone changes how its axis is sampled.
    sizes = stated_sizes[-rank:] if all(stated_sizes) else [int(size) for size in scales * old]
    new, has_size = np.array(sizes, np.float32), np.array(stated_sizes[-rank:], bool)
    layer.graph.fixed_size |= bool(has_size.any())
    return sizes, np.where(has_size, new / old, scales), np.where(has_size, old / new, 1 / scales)


def _interp(layer: LayerReader) -> Tensor:
    y, nearest = layer.x, layer.read_choice(ids.InterpParam.RESIZE_TYPE, _IS_NEAREST, "type")
    align_corners = layer.read_int(ids.InterpParam.ALIGN_CORNERS)
    if len(y.shape) not in (2, 3):
        raise ValueError(f"it cannot resize samples of {y.shape}")
    sizes, scales, steps = _read_sampling(layer)
    if all(scale.is_integer() and scale > 0 for scale in scales):  # tinynet's own ops then work at any input size.
        factors = tuple(map(int, scales))
        if nearest and all(map(_repeats_cells, factors, steps)):
            return upsample(y, scale=factors)
        if not nearest and not align_corners:
            return upsample_linear(y, scale=factors)
    if tuple(sizes) == y.shape[1:]:  # ncnn copies the input, even if a scale is not quite 1.
        layer.graph.fixed_size = True
        return y
    for axis, (size, step) in enumerate(zip(sizes, steps, strict=True), 1):
        if size == y.shape[axis] and not nearest:
            continue
        cells = interpolation.output_cells(layer.graph, size)
        if nearest:
            sources = _nearest_sources(cells, step)
        elif align_corners:
            sources = cells * (y.shape[axis] - 1) / max(size - 1, 1)
        else:
            sources = (cells + 0.5) * step - 0.5
        y = interpolation.interpolate_axis(layer.graph, y, axis, sources)
    return y


RULES: dict[str, LayerRule] = {"Interp": _interp}
