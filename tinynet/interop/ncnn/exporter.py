"""Exporting a model as ncnn's .param and .bin files."""

from tinynet._util.atomic_write import atomic_write
from tinynet._util.paths import PathLike
from tinynet.inference.interface import Model
from tinynet.interop.common.graph_writer import ExportOptions, ExportRule
from tinynet.interop.ncnn import export_arithmetic, export_layers, export_sequences, export_shapes
from tinynet.interop.ncnn.file_format import file_names
from tinynet.interop.ncnn.writer import NcnnWriter
from tinynet.ir.tensor import Op, Tensor
from tinynet.ops.modes import random
from tinynet.ops.pooling import max_pool_positions, window_pick
from tinynet.ops.reductions import batch_size
from tinynet.ops.upsampling import max_unpool

_UNSUPPORTED: dict[Op[...], str] = {
    random: "random sampling",
    max_unpool: "max unpooling",
    max_pool_positions: "the positions that max unpooling needs",
    window_pick: "picking from windows",
    batch_size: "what depends on the batch",
}


def _refuse(writer: NcnnWriter, node: Tensor) -> None:
    raise writer.unsupported(_UNSUPPORTED[node.op])


_RULES: dict[Op[...], ExportRule] = {
    **dict.fromkeys(_UNSUPPORTED, _refuse),
    **export_arithmetic.RULES,
    **export_layers.RULES,
    **export_sequences.RULES,
    **export_shapes.RULES,
}


def export_ncnn(model: Model, stem: PathLike, options: ExportOptions) -> None:
    """Write `stem`.param and `stem`.bin. If that fails, earlier files of those names stay whole."""
    writer = NcnnWriter.translate(model, _RULES, options)
    text = writer.param_text()
    param_path, bin_path = file_names(stem)
    with atomic_write(param_path) as param_file, atomic_write(bin_path) as bin_file:
        param_file.write(text.encode())
        param_file.flush()  # A full disk must stop the export before either file is replaced.
        bin_file.writelines(writer.bin_chunks)
