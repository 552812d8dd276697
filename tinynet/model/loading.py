"""Opening model files. The readers are imported on first use, to keep `import tinynet` quick."""

from collections.abc import Sequence
from typing import TypeAlias, cast

from tinynet._util.checks import check_bool
from tinynet._util.paths import PathLike, checked_path
from tinynet.backends import get_backend
from tinynet.backends.base import Backend
from tinynet.inference.signature import check_names
from tinynet.model.model import CONSTRUCTORS, Graph

InputShapes: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]] | None


def load(path: PathLike, backend: str | Backend = "auto", *, precision: str | None = None) -> Graph:
    """Return the model in a file that `save` or `fit`'s checkpoint wrote. Loading runs no code from the file."""
    from tinynet.serialization.model_file import ModelFile

    return cast(Graph, ModelFile(path).build(CONSTRUCTORS, get_backend(backend, precision)))


def load_onnx(
    path: PathLike,
    backend: str | Backend = "auto",
    *,
    precision: str | None = None,
    input_shape: InputShapes = None,
    batch_axis: bool = True,
) -> Graph:
    """Return a feedforward ONNX model as a tinynet model, which can be trained further.

    Args:
        path: The .onnx file.
        backend: The back end that the model runs on.
        precision: "float32" (the default) or "mixed", as for `Graph`.
        input_shape: The shape of one sample (a list of them, for several inputs), if the file leaves it open.
        batch_axis: If False, the file's inputs have no batch axis, so the whole of each is one sample.
    """
    from tinynet.interop.onnx import importer

    batch_axis = check_bool(batch_axis, "batch_axis")
    return cast(
        Graph, importer.load(checked_path(path), get_backend(backend, precision), input_shape, batch_axis, CONSTRUCTORS)
    )


def load_ncnn(
    stem: PathLike,
    backend: str | Backend = "auto",
    *,
    precision: str | None = None,
    input_shape: InputShapes = None,
    outputs: str | Sequence[str] | None = None,
) -> Graph:
    """Return the model in ncnn's `stem`.param and `stem`.bin, which can be trained further.

    `outputs` names the blobs to give, which by default are those that no layer reads. See `load_onnx` for the rest.
    """
    from tinynet.interop.ncnn import importer

    names = None if outputs is None else check_names(outputs, "outputs")
    return cast(
        Graph, importer.load(checked_path(stem), get_backend(backend, precision), input_shape, names, CONSTRUCTORS)
    )


def load_tiny_dnn(
    path: PathLike, backend: str | Backend = "auto", *, precision: str | None = None, weights: bool = True
) -> Graph:
    """Return a network that tiny-dnn saved as JSON, binary or portable binary, which can be trained further.

    Args:
        path: The file. Its content tells its format.
        backend: The back end that the model runs on.
        precision: "float32" (the default) or "mixed", as for `Graph`.
        weights: If False, the network gets new weights, and the file need not hold any.
    """
    from tinynet.interop.tiny_dnn import importer

    weights = check_bool(weights, "weights")
    return cast(Graph, importer.load(checked_path(path), get_backend(backend, precision), weights, CONSTRUCTORS))
