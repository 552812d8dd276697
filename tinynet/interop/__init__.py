"""Models to and from ONNX and ncnn files. The modules of this package are imported only when they are used."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from tinynet._util.checks import check_bool
from tinynet._util.paths import PathLike, checked_path
from tinynet.backends import get_backend
from tinynet.backends.base import Backend

if TYPE_CHECKING:
    from tinynet.model.model import Graph

Shapes: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]] | None


def load_onnx(
    path: PathLike, backend: str | Backend = "auto", *, input_shape: Shapes = None, batch_axis: bool = True
) -> "Graph":
    """A feedforward ONNX model as a tinynet model, which can be trained further.

    `input_shape` is that of one sample (a list of them, for several inputs), where the file leaves it open.
    With `batch_axis=False`, the whole of each input is one sample.
    """
    from tinynet.interop.onnx import importer

    return importer.load(checked_path(path), get_backend(backend), input_shape, check_bool(batch_axis, "batch_axis"))


def load_ncnn(stem: PathLike, backend: str | Backend = "auto", *, input_shape: Shapes = None) -> "Graph":
    """The model in ncnn's `stem`.param and `stem`.bin, which can be trained further. See `load_onnx`."""
    from tinynet.interop.ncnn import importer

    return importer.load(checked_path(stem), get_backend(backend), input_shape)
