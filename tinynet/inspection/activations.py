"""The output of each layer, as arrays and as images."""

from typing import TYPE_CHECKING, Any

from tinynet.inference.interface import Model
from tinynet.inspection.stages import output_names, stages
from tinynet.ir.tensor import Array
from tinynet.pictures.images import image_grid

if TYPE_CHECKING:
    from PIL.Image import Image

_TILE_PIXELS = 48  # By default, a channel's longer side is enlarged to about this size.
_VALUE_PIXELS = 8  # the default size of one value of a vector
_MAX_VALUES_PER_ROW = 32  # A single sample's vector that is longer than this is drawn as a square.


def layer_outputs(model: Model, x: Any) -> dict[str, Array]:
    """Predict `x` with a temporary model that has every layer's output as an output."""
    names = output_names([stage for stage in stages(model.network) if stage.layer])
    if not names:
        return {}
    probe = model.constructors.graph(model.inputs, list(names), backend=model.backend, seed=model.seed)
    return dict(zip(names.values(), probe.predict(x), strict=True))


def _image(output: Array, zoom: int | None) -> "Image":
    """Draw one layer's output as a grid, with a row for each sample if there are several."""
    samples, rank = len(output), output.ndim - 1
    if rank < 2:  # a tile for each value
        tiles, target_pixels = output.reshape(-1, 1, 1), _VALUE_PIXELS
    else:  # a tile for each channel, or for all channels of a signal
        tiles, target_pixels = output.reshape(-1, *output.shape[-2:]), _TILE_PIXELS
    tiles_per_sample = len(tiles) // samples
    columns = tiles_per_sample if samples > 1 or (rank < 2 and tiles_per_sample <= _MAX_VALUES_PER_ROW) else None
    zoom = max(1, target_pixels // max(tiles.shape[1:])) if zoom is None else zoom
    return image_grid(tiles, columns=columns, zoom=zoom, limits=None)


def layer_images(model: Model, x: Any, zoom: int | None) -> dict[str, "Image"]:
    """Draw the result of `layer_outputs`."""
    if not len(model.samples(x)[0]):
        raise ValueError("x must hold at least one sample to draw")
    return {name: _image(output, zoom) for name, output in layer_outputs(model, x).items()}
