"""What each layer gives, as arrays and as pictures."""

from typing import TYPE_CHECKING, Any

from tinynet.inference.interface import Model
from tinynet.inspection.stages import output_names, stages
from tinynet.ir.tensor import Array
from tinynet.pictures.images import image_grid

if TYPE_CHECKING:
    from PIL.Image import Image

_TILE = 48  # pixels that a channel's longer side is enlarged towards
_CELL = 8  # the same for one value of a vector
_ROW = 32  # values of a vector that are drawn in one row


def layer_outputs(model: Model, x: Any) -> dict[str, Array]:
    names = output_names([stage for stage in stages(model.network) if stage.layer])
    if not names:
        return {}
    probe = model.constructors.graph(model.inputs, list(names), backend=model.backend, seed=model.seed)
    return dict(zip(names.values(), probe.predict(x), strict=True))


def _image(output: Array, zoom: int | None) -> "Image":
    samples, rank = len(output), output.ndim - 1
    if rank < 2:  # a tile for each value
        tiles, goal = output.reshape(-1, 1, 1), _CELL
    else:  # a tile for each channel, or for all channels of a signal
        tiles, goal = output.reshape(-1, *output.shape[-2:]), _TILE
    each = len(tiles) // samples
    columns = each if samples > 1 or (rank < 2 and each <= _ROW) else None
    zoom = max(1, goal // max(tiles.shape[1:])) if zoom is None else zoom
    return image_grid(tiles, columns=columns, zoom=zoom, limits=None)


def layer_images(model: Model, x: Any, zoom: int | None) -> dict[str, "Image"]:
    if not len(model.samples(x)[0]):
        raise ValueError("x must hold at least one sample to draw")
    return {name: _image(output, zoom) for name, output in layer_outputs(model, x).items()}
