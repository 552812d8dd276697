"""The int8 pass: mark each linear op, decide on the flat graph what it becomes, then put that in its place."""

import copy
import warnings
from collections.abc import Container, Iterable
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
from tinynet.ops.integer import MAX_INT8_TERMS
from tinynet.ops.normalization import batch_norm_inference
from tinynet.passes.fold_batch_norm import fold_batch_norms
from tinynet.passes.lower import lower
from tinynet.passes.resolve_modes import RandomState, resolve_modes
from tinynet.quantization.calibration import correct_biases, measure_ranges
from tinynet.quantization.equalization import equalize
from tinynet.quantization.linear import LINEAR, has_weights, stored
from tinynet.quantization.measuring import Samples
from tinynet.quantization.rebuilding import Path, rebuild
from tinynet.quantization.selection import choose_int8
from tinynet.quantization.sites import FlatGraph, SharedWeights, Site

_JUDGED_SAMPLES = 1024  # enough for means and errors; only the ranges need every sample


def _values(tensors: Iterable[Tensor]) -> list[Array]:
    resolved, _ = resolve_modes(strip_layer_marks(list(tensors)), RandomState(0), training=False)
    return evaluate(lower(resolved))


class _Pass:
    """Ops are told apart across traces by a variable that only they read, as their second input."""

    def __init__(self) -> None:
        self.marks: dict[Tensor, tuple[Path, Tensor]] = {}
        self.sites: dict[Tensor, Site] = {}
        self.folded: set[Tensor] = set()

    def mark(self, node: Tensor, path: Path) -> Tensor:
        x, second, *rest = node.inputs
        if node.op is batch_norm_inference:
            return node.with_inputs([x, copy.deepcopy(second) if isinstance(second, Variable) else second, *rest])
        if not has_weights(node):
            return node
        weight = stored("weight", _values([second])[0])
        self.marks[weight] = path, second
        return node.with_inputs([x, weight, *rest])

    def flatten(self, inference: Inference, skip: set[str]) -> FlatGraph:
        norms = {norm for norm in inference.folded() if norm.inputs[0].inputs[1] in self.marks}
        self.folded = {norm.inputs[1] for norm in norms}
        outputs = fold_batch_norms(inference.outputs, norms)
        for node in topological(outputs):
            sources = topological(node.inputs[1:2]) if node.op in LINEAR else []
            for mark in (source for source in sources if source in self.marks):
                (path, origin), (weight, *bias) = self.marks[mark], _values(node.inputs[1:])
                name, skipped = "/".join(path) or f"the model's {node.op.name} op", skip.intersection(_enclosing(path))
                if not skipped and weight.size // node.shape[0] > MAX_INT8_TERMS:
                    raise ValueError(
                        f"{name} sums {weight.size // node.shape[0]:,} products, and int8 allows "
                        f"{MAX_INT8_TERMS:,}; keep it in float32 by naming it in skip="
                    )
                self.sites[mark] = Site(name, node, origin, weight, bias, bool(skipped))
        return FlatGraph(inference.inputs, outputs, {site.node: site for site in self.sites.values()})

    def replace(self, int8: Container[Site], node: Tensor, path: Path) -> Tensor:
        x, mark = node.inputs[:2]
        if mark in self.folded:
            return x
        if mark not in self.sites:
            return node
        site = self.sites[mark]
        return site.in_int8(x) if site in int8 else site.in_float32(x)


def _enclosing(path: Path) -> list[str]:
    return ["/".join(path[:end]) for end in range(1, len(path) + 1)]


def _calibrate(
    graph: FlatGraph, samples: Samples, per_channel: bool, quantile: float, tolerance: float | None
) -> set[Site]:
    """Settle the scales, weights and bias of each candidate, and give those that become int8."""
    equalize(graph, measure_ranges(graph, samples, quantile), per_channel=per_channel)
    shared: SharedWeights = {}
    for site in graph.candidates:
        site.round(shared, per_channel=per_channel)
    judged = samples.at_most(_JUDGED_SAMPLES)
    correct_biases(graph, judged)
    return set(graph.candidates) if tolerance is None else choose_int8(graph, judged, quantile, tolerance)


def quantize_model(
    model: Model, calibration: Any, per_channel: bool, quantile: float, skip: Iterable[str], tolerance: float | None
) -> Model:
    check_bool(per_channel, "per_channel")
    if tolerance is not None:
        check_positive(tolerance, "tolerance")
    if not 0 < check_float(quantile, "quantile") <= 1:
        raise ValueError(f"quantile must be above 0 and at most 1, not {quantile}")
    if any(variable.dtype == "int8" for variable in variables_in(model.outputs)):
        raise ValueError("this model is int8 already; quantize the float32 model that it came from")
    samples = Samples(model, calibration, "calibration")
    if not any(array.any() for array in samples.data.arrays):
        raise ValueError("the calibration data is all zeros, which gives no scales; pass a few hundred typical samples")
    model.trace(samples.shapes)  # sizes that do not fit are refused in the user's own layers' words
    work = _Pass()
    marked = rebuild(model, work.mark, partial(copy.deepcopy, memo={}))
    names = {name: name for path, _ in work.marks.values() for name in _enclosing(path)}
    skipped = {check_choice(name, names, "layer to skip") for name in ([skip] if isinstance(skip, str) else skip)}
    graph = work.flatten(marked.inference(samples.shapes), skipped)
    if not graph.candidates:
        raise ValueError("there is nothing to quantize: no dense, convolution or deconvolution layer is left")
    int8 = _calibrate(graph, samples, per_channel, quantile, tolerance)
    if not int8:
        warnings.warn(
            f"every layer stays float32, since none keeps the outputs within tolerance={tolerance} in int8; "
            "if a few calibration samples are outliers, pass quantile=0.99, or else raise tolerance",
            stacklevel=3,
        )
    return rebuild(marked, partial(work.replace, int8))
