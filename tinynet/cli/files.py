"""Opening a model in any format, writing it in the format that a suffix names, and reading samples."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tinynet as tn
from tinynet._util.atomic_write import check_writable
from tinynet._util.intmath import ceil_div
from tinynet._util.paths import file_size
from tinynet.interop.tiny_dnn.parser import HEAD_BYTES, looks_like_model
from tinynet.ir.tensor import Array, Shape

# For each suffix of an output, the options that its export takes.
_OPTIONS = {
    ".safetensors": (),
    ".onnx": ("float16", "input_names", "output_names", "opset", "any_size"),
    ".param": ("float16", "input_names", "output_names", "any_size"),
    ".c": ("name", "stream", "int8_input", "int8_output", "self_test"),
}
OUTPUT_SUFFIXES = tuple(_OPTIONS)
_FLAGS = {"input_names": "--input-name", "output_names": "--output-name", "any_size": "--fixed-size"}
_SAFETENSORS_MARK = b"\0\0\0\0{"  # at byte 4: the upper half of the header's length, and the start of the header
_NPY_MARK = b"\x93NUMPY"
_MOST_IMAGES = 512  # of a folder; calibration needs no more


def _head(path: Path) -> bytes:
    file_size(path)  # This refuses what is no regular file, such as a folder or a pipe.
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def _format_of(path: Path) -> str:
    if path.suffix.lower() == ".onnx":
        return "ONNX"
    if path.suffix == ".param" or (path.suffix == ".bin" and path.with_suffix(".param").exists()):
        return "ncnn"
    head = _head(path)
    if head[4:].startswith(_SAFETENSORS_MARK) or path.suffix == ".safetensors":
        return "tinynet"
    if looks_like_model(head):
        return "tiny-dnn"
    raise ValueError(f"{path} is not a model of tinynet, ONNX (.onnx), ncnn (.param) or tiny-dnn")


def open_model(arguments: Namespace, backend: str = "auto") -> tuple[tn.Graph, str]:
    """The model that the arguments name, and the name of its format."""
    path, shapes = arguments.model, arguments.input_shape
    kind = _format_of(path)
    batching = {"batch_axis": arguments.batch_axis, "per_sample": arguments.per_sample}
    if kind != "ONNX" and (arguments.batch_axis is not True or arguments.per_sample):
        raise ValueError("--batch-axis and --per-sample are only for an ONNX model")
    if kind not in ("ONNX", "ncnn") and arguments.until:
        raise ValueError("--until is only for an ONNX or ncnn model")
    if kind == "ONNX":
        net = tn.load_onnx(path, backend, input_shape=shapes, outputs=arguments.until, **batching)
    elif kind == "ncnn":
        net = tn.load_ncnn(path.with_suffix(".param"), backend, input_shape=shapes, outputs=arguments.until)
    elif kind == "tiny-dnn":
        net = tn.load_tiny_dnn(path, backend, weights=arguments.weights is None)
    else:
        net = tn.load(path, backend)
    if arguments.weights:
        net.load_weights(arguments.weights)
    if shapes and shapes != [x.shape for x in net.inputs]:
        inputs, outputs = net.trace(shapes)
        resized = tn.Graph(inputs, outputs if len(outputs) > 1 else outputs[0], backend=backend, name=net.name)
        resized.classes, resized.signature = net.classes, net.signature
        return resized, kind
    return net, kind


def _given_options(arguments: Namespace) -> dict[str, Any]:
    """The options for an export that are on the command line. The parser leaves the others out."""
    return {key: value for key, value in vars(arguments).items() if any(key in keys for keys in _OPTIONS.values())}


def _files_of(output: Path) -> list[Path]:
    """The output, and for ncnn the file of weights beside it."""
    return [output, output.with_suffix(".bin")] if output.suffix == ".param" else [output]


def check_output(arguments: Namespace) -> None:
    """Refuse an output that could not be written, before any work is done."""
    path = arguments.output
    if path.suffix not in OUTPUT_SUFFIXES:
        raise ValueError(f"the suffix of {path} names no format; use one of {', '.join(OUTPUT_SUFFIXES)}")
    for key in _given_options(arguments):
        if key not in _OPTIONS[path.suffix]:
            suffixes = " or ".join(suffix for suffix, keys in _OPTIONS.items() if key in keys)
            flag = _FLAGS.get(key, f"--{key.replace('_', '-')}")
            raise ValueError(f"{flag} is only for an output that ends in {suffixes}")
    check_writable(path)
    for source in filter(None, (arguments.model, arguments.weights)):
        if source.exists() and any(target.exists() and target.samefile(source) for target in _files_of(path)):
            raise ValueError(f"writing {path} would replace {source}, which is being read; choose another name")


def write_model(net: tn.Graph, arguments: Namespace) -> None:
    """Write a model to the output that the arguments name, and say what was written."""
    path, options = arguments.output, _given_options(arguments)
    if path.suffix == ".c":
        print(f"wrote {net.export_c(path, **options)}")
        return
    writers: dict[str, Callable[..., None]] = {".onnx": net.export_onnx, ".param": net.export_ncnn}
    writers.get(path.suffix, net.save)(path, **options)
    print(f"wrote {', '.join(map(str, _files_of(path)))}")


def read_samples(path: Path, shape: Shape) -> Array:
    """The array in a .npy file, or images from all over a folder, brought to the shape of one sample."""
    if path.is_dir():
        if len(shape) != 3:
            raise ValueError(f"{path} is a folder, but samples of {shape} are not images; give a .npy file")
        paths = tn.datasets.image_paths(path)
        chosen = paths[:: ceil_div(len(paths), _MOST_IMAGES)]
        return np.stack([tn.pictures.read_image(image, size=shape[1:], channels=shape[0]) for image in chosen])
    if not _head(path).startswith(_NPY_MARK):
        raise ValueError(f"{path} is neither a .npy file, as numpy.save writes, nor a folder of images")
    try:
        samples: Array = np.load(path, mmap_mode="r")
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    return samples
