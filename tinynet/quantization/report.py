"""What int8 costs a model, layer by layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinynet.inference.interface import Model, network_of
from tinynet.inspection.text import Table, Tabular, unique
from tinynet.ir.rewrite import consumers, rewrite
from tinynet.ir.tensor import Tensor, topological
from tinynet.layers.network import Network, variables_in
from tinynet.layers.tracing import layer_output
from tinynet.ops.integer import INT8_MAX
from tinynet.ops.reductions import mean
from tinynet.quantization.linear import LINEAR, has_weights, without_output_gain
from tinynet.quantization.measuring import Samples
from tinynet.serialization.serialize import random_state_variables
from tinynet.serialization.traced_layer import TracedLayer


class LayerReport(NamedTuple):
    input_scale: float
    saturation: float  # the share of its input values that lie beyond ±127 steps
    error: float  # of its output before the activation, with all that earlier layers add


@dataclass(frozen=True, repr=False)
class QuantizationReport(Tabular):
    """An error is the root mean square of the difference from the float32 model, over that of the float32 values."""

    layers: dict[str, LayerReport]
    output_errors: tuple[float, ...]
    float32_layers: tuple[str, ...]  # those with weights that were skipped, or that int8 would have harmed

    def table(self) -> Table:
        rows = [["Layer", "Input scale", "Saturated", "Error"]]
        rows += [[k, f"{r.input_scale:.3g}", f"{r.saturation:.3%}", f"{r.error:.2%}"] for k, r in self.layers.items()]
        notes = ["Error of the output: " + ", ".join(f"{error:.2%}" for error in self.output_errors)]
        notes.append("Left in float32: " + (", ".join(self.float32_layers) or "none"))
        return Table.of("int8 against float32", rows, notes, numeric=3)


def _linear_ops(network: Network, prefix: str = "") -> Iterator[tuple[Tensor, str]]:
    """Each linear op with weights in a network or its recorded layers, and the name of its layer."""
    for node in network.nodes:
        if node.op in LINEAR and has_weights(node):
            yield node, prefix.rstrip("/") or node.op.name
        elif node.op is layer_output:
            layer = node.attrs["call"].layer
            inner = layer.traces[0].network if isinstance(layer, TracedLayer) else network_of(layer)
            if inner is not None:
                yield from _linear_ops(inner, f"{prefix}{layer.label}/")


def quantization_report(model: Model, x: Any, original: Model) -> QuantizationReport:
    if not isinstance(original, Model):
        raise TypeError(f"original must be the float32 model, not {type(original).__name__}")
    names, float32 = {}, list[str]()
    for node, name in _linear_ops(model.network):
        if node.inputs[0].dtype == "int8":
            names[node.inputs[0].attrs["scale"], node.inputs[1]] = name
        else:
            float32.append(name)
    if model is original or not (names or float32) or any(v.dtype == "int8" for v in variables_in(original.outputs)):
        raise ValueError("ask the int8 model for the report, and give it the float32 one as original")
    samples = Samples(model, x, "x")
    ours, theirs = (net.inference(samples.shapes).program() for net in (model, original))
    # On the same inputs and the same random numbers
    given = zip(
        [*theirs.inputs, *random_state_variables(original)], [*ours.inputs, *random_state_variables(model)], strict=True
    )
    expected = rewrite(theirs.outputs, lambda node: node, dict(given))
    nodes = topological(ours.outputs)
    linears, references = ([n for n in graph if n.op in LINEAR] for graph in (nodes, topological(expected)))
    if [y.shape for y in (*linears, *ours.outputs)] != [y.shape for y in (*references, *expected)]:
        raise ValueError("original has other layers than the int8 model, so it is not the one that was quantized")

    users = consumers(nodes)
    scales: dict[str, float] = {}
    pairs, clipped = [], []
    for linear, reference in zip(linears, references, strict=True):
        steps, weight = linear.inputs[:2]
        if steps.dtype == "int8":
            scale = steps.attrs["scale"]
            scales[unique(names[scale, weight], scales)] = scale
            clipped.append(mean(abs(steps.inputs[0]) > (INT8_MAX + 0.5) * scale))
            pairs.append((without_output_gain(users[users[linear][0]][0]), reference))  # after multiplier and bias
    pairs += zip(ours.outputs, expected, strict=True)
    squares = [mean(value**2) for actual, reference in pairs for value in (actual - reference, reference)]
    means = [float(values.mean(dtype=np.float64)) for values in samples.measure(ours.inputs, clipped + squares)]
    saturations, totals = means[: len(clipped)], means[len(clipped) :]
    errors = [(gap / max(size, 1e-60)) ** 0.5 for gap, size in zip(totals[::2], totals[1::2], strict=True)]
    layers = dict(zip(scales, map(LayerReport, scales.values(), saturations, errors), strict=True))
    return QuantizationReport(layers, tuple(errors[len(layers) :]), tuple(dict.fromkeys(float32)))
