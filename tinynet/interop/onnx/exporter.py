"""Exporting a model as an ONNX file."""

from tinynet._util.atomic_write import atomic_write
from tinynet._util.paths import PathLike
from tinynet.inference.interface import Model
from tinynet.interop.onnx import export_arithmetic, export_layers, export_recurrent, export_shapes
from tinynet.interop.onnx.writer import OnnxWriter

_RULES = export_arithmetic.RULES | export_layers.RULES | export_recurrent.RULES | export_shapes.RULES


def export_onnx(model: Model, path: PathLike, *, any_size: bool) -> None:
    """Write the model to `path`. If that fails, an earlier file of that name stays whole."""
    data = OnnxWriter.translate(model, _RULES, any_size=any_size).serialize(model.label, model.classes)
    with atomic_write(path) as file:
        file.write(data)
