"""Exporting a model as an ONNX file."""

from tinynet._util.atomic_write import atomic_write
from tinynet._util.checks import check_int
from tinynet._util.paths import PathLike
from tinynet.inference.interface import Model
from tinynet.interop.common.graph_writer import ExportOptions
from tinynet.interop.onnx import (
    export_arithmetic,
    export_int8,
    export_layers,
    export_recurrent,
    export_scan,
    export_shapes,
    export_sizes,
    opsets,
)
from tinynet.interop.onnx.writer import OnnxWriter

_RULES = export_arithmetic.RULES | export_layers.RULES | export_shapes.RULES
_RULES |= export_int8.RULES | export_recurrent.RULES | export_scan.RULES | export_sizes.RULES


def export_onnx(model: Model, path: PathLike, options: ExportOptions) -> None:
    """Write the model to `path`. If that fails, an earlier file of that name stays whole."""
    if options.opset is not None and check_int(options.opset, "opset", opsets.OLDEST) > opsets.NEWEST:
        raise ValueError(f"opset must be from {opsets.OLDEST} to {opsets.NEWEST}, not {options.opset}")
    data = OnnxWriter.translate(model, _RULES, options).serialize(model.label, model.classes)
    with atomic_write(path) as file:
        file.write(data)
