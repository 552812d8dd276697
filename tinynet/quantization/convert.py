"""Post-training quantization of a model to int8.

Input: a float32 model and calibration samples. Output: a copy for inference, with the same layers, in which batch
norms are folded and linear ops are int8 as far as the tolerance allows. Invariant: the original model is
unchanged.

The model is copied with a mark on each linear op. Calibration, cross-layer equalization, bias correction,
centering and the choice of precision work on that copy's flat graph. A second copy then puts the results in place of
the marked ops.
"""

import copy
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from tinynet._util.checks import check_bool, check_choice, check_float, check_positive
from tinynet.backends.reference import evaluate
from tinynet.inference.inference_graph import Inference
from tinynet.inference.interface import Model
from tinynet.ir.tensor import Array, Tensor, topological
from tinynet.ir.variable import Variable
from tinynet.layers.network import variables_in
from tinynet.layers.tracing import strip_layer_marks
from tinynet.ops.derivatives import grad
from tinynet.ops.integer import MAX_INT8_TERMS
from tinynet.ops.normalization import batch_norm_inference
from tinynet.ops.scan import stepwise_among
from tinynet.passes.fold_batch_norm import fold_batch_norms
from tinynet.passes.lower import lower
from tinynet.passes.resolve_modes import RandomState, resolve_modes
from tinynet.quantization.calibration import correct_biases, measure_ranges
from tinynet.quantization.centering import center_inputs
from tinynet.quantization.copy_model import LayerPath, copy_model
from tinynet.quantization.equalization import equalize
from tinynet.quantization.linear import LINEAR, has_weights, variable_with_value
from tinynet.quantization.linear_sites import FlatGraph, LinearSite, SharedWeights
from tinynet.quantization.mixed_precision import choose_int8
from tinynet.quantization.output_error import OutputReference
from tinynet.quantization.result_grids import note_result_grids
from tinynet.quantization.samples import SampleSet

_MAX_EVALUATION_SAMPLES = 1024  # This is enough for means and errors. Only the ranges need every sample.


def _evaluate_constants(tensors: Iterable[Tensor]) -> list[Array]:
    resolved, _ = resolve_modes(strip_layer_marks(list(tensors)), RandomState(0), training=False)
    return evaluate(lower(resolved))


class _Quantizer:
    """Carries what was decided on the flat graph back into the model's layers.

    Tracing a model again makes new nodes but keeps its variables. So each op is marked with a variable that only
    it reads, as its second input.
    """

    def __init__(self) -> None:
        self.marks: dict[Tensor, tuple[LayerPath, Tensor]] = {}  # each linear op's layer and original weights
        self.sites: dict[Tensor, LinearSite] = {}  # by mark
        self.folded: set[Tensor] = set()  # the marks of the batch norms that were folded away

    def mark(self, node: Tensor, path: LayerPath) -> Tensor:
        """Give a linear op or a batch norm its own copy of its first parameter."""
        x, parameter, *rest = node.inputs
        if node.op is batch_norm_inference:
            return node.with_inputs(
                [x, copy.deepcopy(parameter) if isinstance(parameter, Variable) else parameter, *rest]
            )
        if not has_weights(node):
            return node
        weight = variable_with_value("weight", _evaluate_constants([parameter])[0])
        self.marks[weight] = path, parameter
        return node.with_inputs([x, weight, *rest])

    def flatten(self, inference: Inference, skip: set[str]) -> FlatGraph:
        """Fold the batch norms of the marked model, and make a site for each marked linear op."""
        norms = {norm for norm in inference.folded() if norm.inputs[0].inputs[1] in self.marks}
        self.folded = {norm.inputs[1] for norm in norms}
        outputs = fold_batch_norms(inference.outputs, norms)
        nodes = topological(outputs)
        in_cells = stepwise_among(nodes)  # Rounding errors would build up over the steps, so these stay float32.
        for node in nodes:
            sources = topological(node.inputs[1:2]) if node.op in LINEAR and node not in in_cells else []
            for mark in (source for source in sources if source in self.marks):
                (path, origin), (weight, *bias) = self.marks[mark], _evaluate_constants(node.inputs[1:])
                name, skipped = (
                    "/".join(path) or f"the model's {node.op.name} op",
                    skip.intersection(_enclosing_layers(path)),
                )
                if not skipped and weight.size // node.shape[0] > MAX_INT8_TERMS:
                    raise ValueError(
                        f"{name} sums {weight.size // node.shape[0]:,} products, and int8 allows "
                        f"{MAX_INT8_TERMS:,}; keep it in float32 by naming it in skip="
                    )
                self.sites[mark] = LinearSite(name, node, origin, weight, bias, bool(skipped))
        return FlatGraph(inference.inputs, outputs, {site.node: site for site in self.sites.values()})

    def replace(self, int8: Mapping[Tensor, LinearSite], node: Tensor, path: LayerPath) -> Tensor:
        """Return the final form of a marked op: nothing for a folded batch norm, else its int8 or float32 ops."""
        x, mark = node.inputs[:2]
        if mark in self.folded:
            return x
        if mark not in self.sites:
            return node
        site = self.sites[mark]
        return int8[site.node].build_int8(x) if site.node in int8 else site.build_float32(x)


def _enclosing_layers(path: LayerPath) -> list[str]:
    """Return the full names of all the layers along a path, such as "block" and "block/conv"."""
    return ["/".join(path[:end]) for end in range(1, len(path) + 1)]


def _calibrate(
    graph: FlatGraph, samples: SampleSet, per_channel: bool, quantile: float, tolerance: float | None
) -> dict[Tensor, LinearSite]:
    """Set the scales, weights and bias of each candidate, and return those that become int8, by node."""
    equalize(graph, measure_ranges(graph, samples, quantile), per_channel=per_channel)
    shared: SharedWeights = {}
    for site in graph.candidates:
        site.quantize_weights(shared, per_channel=per_channel)
    evaluation_samples = samples.subsample(_MAX_EVALUATION_SAMPLES)
    correct_biases(graph, evaluation_samples)
    references = [
        OutputReference(y, quantile) for y in evaluation_samples.measure(graph.inputs, graph.outputs_with([]))
    ]
    int8 = set(graph.candidates)
    if tolerance is not None:
        int8 = choose_int8(graph, evaluation_samples, references, tolerance)
        # Centered inputs can cost time, so they are used only to let more layers be int8.
        has_float32 = len(int8) < len(graph.candidates)
        if has_float32 and (centered := center_inputs(graph, samples, evaluation_samples)):
            more = choose_int8(centered, evaluation_samples, references, tolerance)
            if len(more) > len(int8):
                graph, int8 = centered, more
    note_result_grids(graph, int8, samples, evaluation_samples, references, tolerance)
    return {site.node: site for site in int8}


def quantize_model(
    model: Model, calibration: Any, per_channel: bool, quantile: float, skip: Iterable[str], tolerance: float | None
) -> Model:
    """Return an int8 copy of `model`. `Graph.quantize` describes the arguments."""
    check_bool(per_channel, "per_channel")
    if tolerance is not None:
        check_positive(tolerance, "tolerance")
    if not 0 < check_float(quantile, "quantile") <= 1:
        raise ValueError(f"quantile must be above 0 and at most 1, not {quantile}")
    if any(variable.dtype == "int8" for variable in variables_in(model.outputs)):
        raise ValueError("this model is int8 already; quantize the float32 model that it came from")
    if any(node.op is grad for node in topological(model.outputs)):
        raise ValueError("a model that uses ops.grad cannot be quantized, because int8 layers have no gradient")
    samples = SampleSet(model, calibration, "calibration")
    if not any(array.any() for array in samples.data.arrays):
        raise ValueError("the calibration data is all zeros, which gives no scales; pass a few hundred typical samples")
    model.trace(samples.shapes)  # Sizes that do not fit must be refused in terms of the original layers.
    quantizer = _Quantizer()
    marked = copy_model(model, quantizer.mark, partial(copy.deepcopy, memo={}))
    names = {name: name for path, _ in quantizer.marks.values() for name in _enclosing_layers(path)}
    skipped = {check_choice(name, names, "layer to skip") for name in ([skip] if isinstance(skip, str) else skip)}
    graph = quantizer.flatten(marked.inference(samples.shapes), skipped)
    if not graph.candidates:
        raise ValueError("there is nothing to quantize: no dense, convolution or deconvolution layer is left")
    int8 = _calibrate(graph, samples, per_channel, quantile, tolerance)
    if not int8:
        warnings.warn(
            f"every layer stays float32, since none keeps the outputs within tolerance={tolerance} in int8; "
            "if a few calibration samples are outliers, pass quantile=0.99, or else raise tolerance",
            stacklevel=3,
        )
    quantized = copy_model(marked, partial(quantizer.replace, int8))
    quantized.classes, quantized.signature = model.classes, model.signature
    return quantized
