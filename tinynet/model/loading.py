"""Opening model files. The readers are imported on first use, to keep `import tinynet` quick."""

from collections.abc import Sequence
from typing import TypeAlias, cast

import numpy as np

from tinynet._util.checks import check_bool
from tinynet._util.paths import PathLike, checked_path
from tinynet.backends import get_backend
from tinynet.backends.base import Backend
from tinynet.inference.signature import check_names
from tinynet.model.model import CONSTRUCTORS, Graph

InputShapes: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]] | None


def load(path: PathLike, backend: str | Backend = "auto", *, precision: str | None = None) -> Graph:
    """Return the model in a model file or a checkpoint. Loading runs no code from the file.

    Args:
        path: A file that `save` wrote, or the checkpoint of a `fit`.
        backend: The back end that the model runs on.
        precision: "float32" (the default) or "mixed", as for `Graph`.
    """
    from tinynet.serialization.model_file import ModelFile

    return cast(Graph, ModelFile(path).build(CONSTRUCTORS, get_backend(backend, precision)))


def load_onnx(
    path: PathLike | bytes,
    backend: str | Backend = "auto",
    *,
    precision: str | None = None,
    input_shape: InputShapes = None,
    outputs: str | Sequence[str] | None = None,
    batch_axis: bool | int | Sequence[int | None] = True,
    per_sample: bool = False,
    int8: bool = True,
) -> Graph:
    """Return an ONNX model as a tinynet model, which can be trained further. It takes and gives the batch first.

    Args:
        path: The .onnx file, or its content.
        backend: The back end that the model runs on.
        precision: "float32" (the default) or "mixed", as for `Graph`.
        input_shape: The shape of one sample (a list of them, for several inputs), if the file leaves it open.
        outputs: The names of the values to give in place of the file's outputs. Only what they need is read.
        batch_axis: The axis of the inputs that holds the batch, or a list with an axis or None for each input. True
            finds them. With False there is none, so the whole of each input is one sample.
        per_sample: Compute what the file gives for a batch of 1, even if it mixes the samples of a larger one.
        int8: Keep quantized layers in integers. With False they round as the file says, but in float32, and can train.
    """
    from tinynet.interop.onnx import importer

    source = bytes(path) if isinstance(path, bytes | bytearray | memoryview) else checked_path(path)
    names = None if outputs is None else check_names(outputs, "outputs")
    axes = bool(batch_axis) if isinstance(batch_axis, np.bool_) else batch_axis
    options = importer.Options(input_shape, axes, check_bool(per_sample, "per_sample"), names, check_bool(int8, "int8"))
    return cast(Graph, importer.load(source, get_backend(backend, precision), options, CONSTRUCTORS))


def load_ncnn(
    stem: PathLike,
    backend: str | Backend = "auto",
    *,
    precision: str | None = None,
    input_shape: InputShapes = None,
    outputs: str | Sequence[str] | None = None,
) -> Graph:
    """Return the model in a pair of ncnn files, which can be trained further.

    Args:
        stem: The path of the .param and .bin files, without the suffix.
        backend: The back end that the model runs on.
        precision: "float32" (the default) or "mixed", as for `Graph`.
        input_shape: The shape of one sample (a list of them, for several inputs), if the file leaves it open.
        outputs: The names of the blobs to give. By default they are those that no layer reads.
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
