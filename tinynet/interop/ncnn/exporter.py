"""Exporting a model as ncnn's .param and .bin files."""

import contextlib
import math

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


def _takes_other_sizes(model: Model) -> bool:
    """Whether the model also works with one or all of the spatial axes of its inputs twice or half as long."""
    built_for = [x.shape for x in model.inputs]
    spatial_axes = range(1, max(map(len, built_for)))
    for changed in [spatial_axes, *((axis,) for axis in spatial_axes)]:
        for factor in (2, 0.5):
            shapes = [
                tuple(math.ceil(size * factor) if axis in changed else size for axis, size in enumerate(shape))
                for shape in built_for
            ]
            if shapes != built_for:
                with contextlib.suppress(Exception):  # A user's own layer may refuse a size with any kind of error.
                    model.trace(shapes)
                    return True
    return False


def _check_sizes(model: Model, writer: NcnnWriter) -> None:
    """Refuse to write a file for one size of a model that takes many, since ncnn would run it at any size unchecked."""
    if writer.size_fixed_by is not None and _takes_other_sizes(model):
        shapes = ", ".join(str(x.shape) for x in model.inputs)
        raise ValueError(
            f"the model takes several sizes, but {writer.size_fixed_by!r} ties its ncnn file to samples of {shapes}, "
            "and ncnn would give wrong results at other sizes without an error; "
            "pass any_size=False to export it for that size only"
        )


def export_ncnn(model: Model, stem: PathLike, options: ExportOptions) -> None:
    """Write `stem`.param and `stem`.bin. If that fails, earlier files of those names stay whole."""
    writer = NcnnWriter.translate(model, _RULES, options)
    text = writer.param_text()
    if options.any_size:
        _check_sizes(model, writer)
    param_path, bin_path = file_names(stem)
    with atomic_write(param_path) as param_file, atomic_write(bin_path) as bin_file:
        param_file.write(text.encode())
        param_file.flush()  # A full disk must stop the export before either file is replaced.
        bin_file.writelines(writer.bin_chunks)
