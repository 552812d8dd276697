"""Reading an ncnn model, layer by layer, into ops."""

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
from tinynet.interop.ncnn import import_arithmetic, import_layers, import_norms, import_resize, import_shapes
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.file_format import LayerLine, file_names
from tinynet.interop.ncnn.layer_reader import LayerReader, LayerRule
from tinynet.interop.ncnn.parser import BinReader, read_lines
from tinynet.ir.tensor import Tensor
from tinynet.layers.tracing import Input

RULES: dict[str, LayerRule] = {
    **import_arithmetic.RULES,
    **import_layers.RULES,
    **import_norms.RULES,
    **import_resize.RULES,
    **import_shapes.RULES,
}
_KEEP_SHAPE = {*import_arithmetic.ELEMENTWISE_RULES, *import_norms.RULES}
_KEEP_CHANNELS = {*_KEEP_SHAPE, "Padding", "Interp", "Pooling", "Pooling1D"}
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
            kernel: list[Any] = (
                [width] if line.kind.endswith("1D") else [width, params.get(ids.ConvolutionParam.KERNEL.height, width)]
            )
            weights_per_channel = math.prod(map(int, kernel)) * int(params[ids.ConvolutionParam.NUM_OUTPUT])
            weight_count, groups = (
                params[ids.ConvolutionParam.WEIGHT_DATA_SIZE],
                params.get(ids.ConvolutionParam.GROUP, 1),
            )
            return [int(weight_count) * int(groups) // weights_per_channel, *[None] * len(kernel)]
        if line.kind == "InnerProduct" and shape_kept:
            return [
                int(params[ids.InnerProductParam.WEIGHT_DATA_SIZE]) // int(params[ids.InnerProductParam.NUM_OUTPUT])
            ]
        if line.kind in _KEEP_CHANNELS:
            reached.update(line.outputs)
            shape_kept = shape_kept and line.kind in _KEEP_SHAPE
    return None


def _read(lines: list[LayerLine], bin_file: BinReader, graph: ImportedGraph, input_shape: Any) -> None:
    """Apply each layer's rule in turn. The blobs that no layer consumes become the outputs."""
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
    bin_file.check_finished()
    consumed = {name for line in lines for name in (line.outputs if line.kind == "Input" else line.inputs)}
    outputs = [name for name in blobs if name not in consumed]
    if all(re.fullmatch(r"out(put_)?\d+", name) for name in outputs):  # tinynet and pnnx number their outputs.
        outputs.sort(key=lambda name: (len(name), name))
    graph.outputs, graph.output_endpoints = [blobs[name] for name in outputs], list(map(Endpoint, outputs))


def load(stem: PathLike, backend: Backend, input_shape: Any, constructors: Constructors) -> Model:
    """Import the model in `stem`.param and `stem`.bin."""
    param_name, bin_name = file_names(stem)
    with loading(param_name):
        lines, bin_file = read_lines(param_name), BinReader(bin_name)
        graph = ImportedGraph.for_file_size(len(bin_file.data))
        return build_model(graph, lambda: _read(lines, bin_file, graph, input_shape), backend, constructors)
