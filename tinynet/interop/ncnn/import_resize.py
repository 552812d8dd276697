"""The import rule for ncnn's Interp. Coordinates are computed in float32, so that they round as ncnn's do."""

import numpy as np

from tinynet.interop.common import interpolation
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.layer_reader import LayerReader, LayerRule
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.ops.interpolation import Resampling, interpolate
from tinynet.ops.upsampling import upsample, upsample_linear

_CHECKED_AXIS_LENGTH = 4096  # Up to this length, Interp's rounding is compared with that of plain upsampling.


def _nearest_sources(cells: Array, step: np.float32) -> Array:
    """Return the input cell that each output cell reads. Near an integer, float32 rounding decides which it is."""
    return np.asarray(np.floor(cells.astype(np.float32) * step))


def _repeats_cells(scale: int, step: np.float32) -> bool:
    """Tell whether nearest Interp is plain repetition. For some scales, such as 41, it reads the previous cell."""
    cells = np.arange(_CHECKED_AXIS_LENGTH)
    return np.array_equal(_nearest_sources(cells * scale, step), cells)


def _nearest(layer: LayerReader, sizes: Shape, steps: Array) -> Tensor:
    """Pick the cells that ncnn does at the present size."""
    y, layer.graph.fixed_size = layer.x, True
    if sizes == y.shape[1:]:  # ncnn copies the input, even if a scale is not quite 1.
        return y
    for axis, (size, step) in enumerate(zip(sizes, steps, strict=True), 1):
        sources = _nearest_sources(interpolation.output_cells(layer.graph, size), step)
        y = interpolation.interpolate_axis(layer.graph, y, axis, sources)
    return y


def _interp(layer: LayerReader) -> Tensor:
    x, mode = layer.x, layer.read_choice(ids.InterpParam.RESIZE_TYPE, ncnn.RESIZE_MODES, "type")
    align_corners, rank = layer.read_int(ids.InterpParam.ALIGN_CORNERS), len(x.shape) - 1
    if rank not in (1, 2):
        raise ValueError(f"it cannot resize samples of {x.shape}")
    old = np.array(x.shape[1:], np.float32)
    stated_scales = [layer.read_float(key, 1) for key in (ids.InterpParam.HEIGHT_SCALE, ids.InterpParam.WIDTH_SCALE)]
    stated_sizes = [layer.read_int(key) for key in (ids.InterpParam.OUTPUT_HEIGHT, ids.InterpParam.OUTPUT_WIDTH)]
    scales, has_size = np.array(stated_scales[-rank:], np.float32), np.array(stated_sizes[-rank:], bool)
    # Stated sizes count only as a pair, also in 1-D, but each one alone changes how its axis is sampled.
    sizes = tuple(stated_sizes[-rank:] if all(stated_sizes) else map(int, scales * old))
    steps = np.where(has_size, old / np.array(sizes, np.float32), 1 / scales)
    if not has_size.any() and all(scale.is_integer() and scale > 0 for scale in scales):
        factors = tuple(map(int, scales))
        if mode == "nearest" and all(map(_repeats_cells, factors, steps)):
            return upsample(x, scale=factors)
        if mode == "linear" and not align_corners:
            return upsample_linear(x, scale=factors)
    is_exact = not has_size.any() and (np.frexp(scales)[0] == 0.5).all()  # Powers of two leave nothing to round.
    if mode == "nearest" and not is_exact:
        return _nearest(layer, sizes, steps)
    transformation = "asymmetric" if mode == "nearest" else "align_corners" if align_corners else "half_pixel"
    # ncnn leaves an axis alone if its scale does not change its size, which for these scales depends on that size.
    layer.graph.fixed_size |= bool((has_size.any() and not all(stated_sizes)) or ((scales > 1) & (scales < 1.5)).any())
    scales = np.where((sizes == old) & (old > 1) & (mode != "nearest"), 1, scales)
    return interpolate(
        x,
        sizes=(None, *(size if given else None for size, given in zip(sizes, has_size, strict=True))),
        scales=(None, *(None if given else float(scale) for scale, given in zip(scales, has_size, strict=True))),
        resampling=tuple(Resampling(mode, transformation, "floor", ncnn.CUBIC_COEFFICIENT, False, False)),
    )


RULES: dict[str, LayerRule] = {"Interp": _interp}
