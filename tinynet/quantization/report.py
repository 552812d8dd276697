"""Measuring the saturation and the error of an int8 model, layer by layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinynet._util.names import unique_name
from tinynet.inference.interface import Model, is_model, network_of
from tinynet.inspection.tables import ShowsAsTable, TextTable
from tinynet.ir.rewrite import Uses, substitute
from tinynet.ir.tensor import Tensor, topological
from tinynet.layers.network import Network, variables_in
from tinynet.layers.tracing import layer_output
from tinynet.ops.integer import saturates
from tinynet.ops.reductions import mean
from tinynet.passes.program import Program
from tinynet.quantization.linear import LINEAR, has_weights, without_output_gain
from tinynet.quantization.samples import SampleSet
from tinynet.serialization.serialize import random_state_variables
from tinynet.serialization.traced_layer import TracedLayer

_TINY = 1e-60  # keeps an output that is all zeros from dividing by zero


class LayerReport(NamedTuple):
    """The measurements of one int8 layer."""

    input_scale: float
    saturation: float  # the fraction of its input values that are clipped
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


def _joined_graphs(model: Model, original: Model, samples: SampleSet) -> tuple[Program, list[Tensor]]:
    """Return the int8 program, and the original's outputs on that program's inputs and random numbers."""
    program, float32_program = (net.inference(samples.shapes).program() for net in (model, original))
    float32_sources = [*float32_program.inputs, *random_state_variables(original)]
    int8_sources = [*program.inputs, *random_state_variables(model)]
    return program, substitute(float32_program.outputs, dict(zip(float32_sources, int8_sources, strict=True)))


def _paired_linear_ops(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pair each linear op of the int8 graph with that of the float32 graph, by their order."""
    linears, references = ([node for node in topological(ends) if node.op in LINEAR] for ends in (outputs, expected))
    if [y.shape for y in (*linears, *outputs)] != [y.shape for y in (*references, *expected)]:
        raise ValueError("original has other layers than the int8 model, so it is not the one that was quantized")
    return list(zip(linears, references, strict=True))


def quantization_report(model: Model, x: Any, original: Model) -> QuantizationReport:
    """Run both models on `x` in one program, and compare their linear ops pair by pair."""
    if not is_model(original):
        raise TypeError(f"original must be the float32 model, not {type(original).__name__}")
    # Tracing makes new nodes, so an int8 op is identified by its input scale and its weights.
    int8_names, float32_names = {}, list[str]()
    for node, name in _linear_ops(model.network):
        if node.inputs[0].dtype == "int8":
            int8_names[node.inputs[0].attrs["scale"], node.inputs[1]] = name
        else:
            float32_names.append(name)
    original_is_int8 = any(variable.dtype == "int8" for variable in variables_in(original.outputs))
    if model is original or original_is_int8 or not (int8_names or float32_names):
        raise ValueError("ask the int8 model for the report, and give it the float32 one as original")
    samples = SampleSet(model, x, "x")
    program, expected = _joined_graphs(model, original, samples)

    uses = Uses(program.outputs)
    scales: dict[str, float] = {}
    compared, saturated = [], []
    for linear, reference in _paired_linear_ops(program.outputs, expected):
        quantized, weight = linear.inputs[:2]
        if quantized.dtype == "int8":
            scale = quantized.attrs["scale"]
            scales[unique_name(int8_names[scale, weight], scales)] = scale
            saturated.append(mean(saturates(quantized.inputs[0], **quantized.attrs)))
            scaled = uses.consumers(linear)[0]
            biased = uses.consumers(scaled)[0]
            compared.append((without_output_gain(biased), reference))
    compared += zip(program.outputs, expected, strict=True)
    squares = [mean(value**2) for actual, reference in compared for value in (actual - reference, reference)]

    means = [float(values.mean(dtype=np.float64)) for values in samples.measure(program.inputs, saturated + squares)]
    saturations, powers = means[: len(saturated)], means[len(saturated) :]
    errors = [(noise / max(signal, _TINY)) ** 0.5 for noise, signal in zip(powers[::2], powers[1::2], strict=True)]
    layers = dict(zip(scales, map(LayerReport, scales.values(), saturations, errors), strict=True))
    return QuantizationReport(layers, tuple(errors[len(layers) :]), tuple(dict.fromkeys(float32_names)))
