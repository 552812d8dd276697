"""Reading an ncnn model, layer by layer, into ops."""

import difflib
import math
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from tinynet._util.paths import PathLike
from tinynet.backends.base import Backend
from tinynet.inference.interface import Constructors, Model
from tinynet.inference.signature import Endpoint
from tinynet.interop.common.imported_graph import ImportedGraph, shape_per_input
from tinynet.interop.common.layer_recovery import build_model
from tinynet.interop.common.untrusted import check_supported, errors_located, loading
from tinynet.interop.ncnn import (
    import_arithmetic,
    import_layers,
    import_norms,
    import_resize,
    import_sequences,
    import_shapes,
)
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.file_format import LayerLine, file_names, spatial_rank
from tinynet.interop.ncnn.layer_reader import LayerReader, LayerRule
from tinynet.interop.ncnn.parser import BinReader, read_lines
from tinynet.ir.tensor import Tensor
from tinynet.layers.tracing import Input

RULES: dict[str, LayerRule] = {
    **import_arithmetic.RULES,
    **import_layers.RULES,
    **import_norms.RULES,
    **import_resize.RULES,
    **import_sequences.RULES,
    **import_shapes.RULES,
}
_KEEP_SHAPE = {*import_arithmetic.ELEMENTWISE_RULES, *import_norms.RULES}
_KEEP_CHANNELS = {*_KEEP_SHAPE, "Padding", "Interp", *import_layers.POOLINGS}
# The layer types that store nothing in the .bin file, and so can be passed over. Those that are added last have no
# import rule; most of them decode detections.
_WEIGHTLESS = {*import_arithmetic.RULES, *import_resize.RULES, *import_shapes.RULES, *import_layers.POOLINGS}
_WEIGHTLESS -= {"MemoryData", "Padding", "PReLU"}
_WEIGHTLESS |= {"ArgMax", "DetectionOutput", "PriorBox", "Proposal", "YoloDetectionOutput", "Yolov3DetectionOutput"}
_SEARCH_COST = 16  # charged for each layer that is searched, so that many inputs cannot take quadratic time


def _implied_shape(blob: str, lines: Sequence[LayerLine], graph: ImportedGraph) -> list[int | None] | None:
    """Infer what can be known of an input's shape from the first layer with weights. pnnx writes no input shapes."""
    graph.charge(len(lines) * _SEARCH_COST)
    reached, shape_kept = {blob}, True
    for line in lines:
        if reached.isdisjoint(line.inputs):
            continue
        params = line.params
        if line.kind in import_layers.CONVOLUTIONS:
            width = params[ids.ConvolutionParam.KERNEL.width]
            kernel: list[Any] = [
                params.get(key, width) for key in ids.ConvolutionParam.KERNEL[: spatial_rank(line.kind)]
            ]
            weights_per_channel = math.prod(map(int, kernel)) * int(params[ids.ConvolutionParam.NUM_OUTPUT])
            weight_count = params[ids.ConvolutionParam.WEIGHT_DATA_SIZE]
            groups = params.get(ids.ConvolutionParam.GROUP, 1)
            return [int(weight_count) * int(groups) // weights_per_channel, *[None] * len(kernel)]
        if line.kind == "InnerProduct" and shape_kept:
            return [
                int(params[ids.InnerProductParam.WEIGHT_DATA_SIZE]) // int(params[ids.InnerProductParam.NUM_OUTPUT])
            ]
        if line.kind in _KEEP_CHANNELS:
            reached.update(line.outputs)
            shape_kept = shape_kept and line.kind in _KEEP_SHAPE
    return None


def _unread_blobs(lines: Sequence[LayerLine]) -> list[str]:
    """The blobs that no layer consumes, which are a model's outputs."""
    consumed = {name for line in lines for name in (line.outputs if line.kind == "Input" else line.inputs)}
    names = [name for line in lines for name in line.outputs if name not in consumed]
    if all(re.fullmatch(r"out(put_)?\d+", name) for name in names):  # tinynet and pnnx number their outputs.
        names.sort(key=lambda name: (len(name), name))
    return names


def _lines_for(outputs: Sequence[str], lines: Sequence[LayerLine]) -> list[LayerLine]:
    """The layers that give the `outputs`, and those whose weights lie before theirs in the .bin file."""
    blobs = [name for line in lines for name in line.outputs]
    if unknown := [name for name in outputs if name not in blobs]:
        nearest = ", ".join(map(repr, difflib.get_close_matches(unknown[0], blobs, cutoff=0)))
        raise ValueError(f"it has no blob {unknown[0]!r} to give as an output; the nearest names are {nearest}")
    kept, needed = list[LayerLine](), set(outputs)
    for line in reversed(lines):
        if not needed.isdisjoint(line.outputs) or line.kind == "Input" or (kept and line.kind not in _WEIGHTLESS):
            kept.append(line)
            needed.update(line.inputs)
    return kept[::-1]


def _read(
    lines: list[LayerLine], bin_file: BinReader, graph: ImportedGraph, input_shape: Any, outputs: Sequence[str] | None
) -> None:
    """Apply each layer's rule in turn."""
    lines = lines if outputs is None else _lines_for(outputs, lines)
    check_supported([line.kind for line in lines], lambda kind: kind in RULES or kind == "Input", "layer types")
    graph.charge(edges=sum(len(line.inputs) + len(line.outputs) for line in lines))
    given = iter(shape_per_input(input_shape, sum(line.kind == "Input" for line in lines)))
    blobs: dict[str, Tensor] = {}
    for line in lines:
        with errors_located(f"{line.kind} layer {line.name[:80]!r}"):
            if missing := [name for name in line.inputs if name not in blobs]:
                raise ValueError(f"no earlier layer gives its input {missing[0]!r}")
            layer = LayerReader(line, [blobs[name] for name in line.inputs], graph, bin_file)
            result: Tensor | Sequence[Tensor]
            if line.kind == "Input":
                stated, shape = layer.read_shape(0), next(given)  # To ncnn, the file's shape is only a hint.
                declared = None if shape is not None else stated or _implied_shape(line.outputs[0], lines, graph)
                graph.inputs.append(result := Input(graph.sample_shape(declared, shape, line.name)))
                graph.input_endpoints += map(Endpoint, line.outputs)
            else:
                result = RULES[line.kind](layer)
            if unread := sorted(key for key, value in line.params.items() if value and key not in ids.HINTS):
                raise ValueError(f"its settings {unread} are not supported")
            results = [result] if isinstance(result, Tensor) else result
            if len(results) != len(line.outputs) or any(name in blobs for name in line.outputs):
                raise ValueError(f"it gives {len(results)} blobs, each of which needs a new name")
            for name, y in zip(line.outputs, results, strict=True):
                graph.name_nodes(y, unquote(line.name))
                blobs[name] = y
    if outputs is None:
        bin_file.check_finished()
        outputs = _unread_blobs(lines)
    graph.outputs, graph.output_endpoints = [blobs[name] for name in outputs], list(map(Endpoint, outputs))


def load(
    stem: PathLike, backend: Backend, input_shape: Any, outputs: Sequence[str] | None, constructors: Constructors
) -> Model:
    """Import the model in `stem`.param and `stem`.bin."""
    param_name, bin_name = file_names(stem)
    with loading(param_name):
        lines, bin_file = read_lines(param_name), BinReader(bin_name)
        graph = ImportedGraph.for_file_size(len(bin_file.data))
        return build_model(graph, lambda: _read(lines, bin_file, graph, input_shape, outputs), backend, constructors)
