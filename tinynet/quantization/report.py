"""Measuring the saturation and the error of an int8 model, layer by layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinynet.inference.interface import Model, network_of
from tinynet.inspection.tables import ShowsAsTable, TextTable, unique_name
from tinynet.ir.rewrite import Uses, substitute
from tinynet.ir.tensor import Tensor, topological
from tinynet.layers.network import Network, variables_in
from tinynet.layers.tracing import layer_output
from tinynet.ops.integer import INT8_MAX
from tinynet.ops.reductions import mean
from tinynet.quantization.linear import LINEAR, has_weights, without_output_gain
from tinynet.quantization.samples import SampleSet
from tinynet.serialization.serialize import random_state_variables
from tinynet.serialization.traced_layer import TracedLayer

_TINY = 1e-60  # keeps an output that is all zeros from dividing by zero


class LayerReport(NamedTuple):
    """The measurements of one int8 layer."""

    input_scale: float
    saturation: float  # the fraction of its input values that are clipped to ±127
    error: float  # of its output before the activation, including the error from earlier layers


@dataclass(frozen=True, repr=False)
class QuantizationReport(ShowsAsTable):
    """How an int8 model differs from its original. Each error is RMS(int8 − float32) / RMS(float32)."""

    layers: dict[str, LayerReport]
    output_errors: tuple[float, ...]
    float32_layers: tuple[str, ...]  # those with weights that were skipped, or that int8 would have harmed

    def table(self) -> TextTable:
        rows = [["Layer", "Input scale", "Saturated", "Error"]]
        rows += [
            [name, f"{layer.input_scale:.3g}", f"{layer.saturation:.3%}", f"{layer.error:.2%}"]
            for name, layer in self.layers.items()
        ]
        notes = ["Error of the output: " + ", ".join(f"{error:.2%}" for error in self.output_errors)]
        notes.append("Left in float32: " + (", ".join(self.float32_layers) or "none"))
        return TextTable.from_rows("int8 against float32", rows, notes, numeric_columns=3)


def _linear_ops(network: Network, prefix: str = "") -> Iterator[tuple[Tensor, str]]:
    """Each linear op with weights in a network or its traced layers, and the name of its layer."""
    for node in network.nodes:
        if node.op in LINEAR and has_weights(node):
            yield node, prefix.rstrip("/") or node.op.name
        elif node.op is layer_output:
            layer = node.attrs["call"].layer
            inner = layer.traces[0].network if isinstance(layer, TracedLayer) else network_of(layer)
            if inner is not None:
                yield from _linear_ops(inner, f"{prefix}{layer.label}/")


def quantization_report(model: Model, x: Any, original: Model) -> QuantizationReport:
    """Run both models on `x` in one program, and compare their linear ops pair by pair."""
    if not isinstance(original, Model):
        raise TypeError(f"original must be the float32 model, not {type(original).__name__}")
    names, float32_names = {}, list[str]()
    for node, name in _linear_ops(model.network):
        if node.inputs[0].dtype == "int8":
            names[node.inputs[0].attrs["scale"], node.inputs[1]] = name
        else:
            float32_names.append(name)
    if (
        model is original
        or not (names or float32_names)
        or any(variable.dtype == "int8" for variable in variables_in(original.outputs))
    ):
        raise ValueError("ask the int8 model for the report, and give it the float32 one as original")
    samples = SampleSet(model, x, "x")
    int8_program, float32_program = (net.inference(samples.shapes).program() for net in (model, original))
    # Join both graphs, so that they read the same inputs and the same random numbers.
    given = zip(
        [*float32_program.inputs, *random_state_variables(original)],
        [*int8_program.inputs, *random_state_variables(model)],
        strict=True,
    )
    expected = substitute(float32_program.outputs, dict(given))
    nodes = topological(int8_program.outputs)
    linears, references = ([node for node in graph if node.op in LINEAR] for graph in (nodes, topological(expected)))
    if [y.shape for y in (*linears, *int8_program.outputs)] != [y.shape for y in (*references, *expected)]:
        raise ValueError("original has other layers than the int8 model, so it is not the one that was quantized")

    uses = Uses(int8_program.outputs, nodes)
    scales: dict[str, float] = {}
    pairs, clipped = [], []
    for linear, reference in zip(linears, references, strict=True):
        quantized, weight = linear.inputs[:2]
        if quantized.dtype == "int8":
            scale = quantized.attrs["scale"]
            scales[unique_name(names[scale, weight], scales)] = scale
            clipped.append(mean(abs(quantized.inputs[0]) > (INT8_MAX + 0.5) * scale))
            scaled = uses.consumers(linear)[0]
            biased = uses.consumers(scaled)[0]
            pairs.append((without_output_gain(biased), reference))
    pairs += zip(int8_program.outputs, expected, strict=True)
    squares = [mean(value**2) for actual, reference in pairs for value in (actual - reference, reference)]
    means = [float(values.mean(dtype=np.float64)) for values in samples.measure(int8_program.inputs, clipped + squares)]
    saturations, totals = means[: len(clipped)], means[len(clipped) :]
    errors = [
        (squared_error / max(squared_signal, _TINY)) ** 0.5
        for squared_error, squared_signal in zip(totals[::2], totals[1::2], strict=True)
    ]
    layers = dict(zip(scales, map(LayerReport, scales.values(), saturations, errors), strict=True))
    return QuantizationReport(layers, tuple(errors[len(layers) :]), tuple(dict.fromkeys(float32_names)))
