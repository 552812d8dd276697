"""The int8 pass: mark each linear op, fold and calibrate on the flat graph, then put int8 ops in their places."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tinynet import checks
from tinynet.backends.reference import evaluate
from tinynet.graph.folding import fold_batch_norms
from tinynet.graph.integer import LIMIT, MAX_TERMS
from tinynet.graph.modes import RandomState, random, resolve
from tinynet.graph.normalization import batch_norm_inference
from tinynet.graph.reductions import batch_size, max_
from tinynet.graph.rewrite import lower
from tinynet.graph.tensor import Array, Tensor, input_, topological
from tinynet.graph.variable import Variable
from tinynet.layers.base import unmarked
from tinynet.layers.network import variables_in
from tinynet.quantization.linear import LINEAR, int8_linear, round_weights, stored
from tinynet.quantization.measuring import Samples
from tinynet.quantization.rebuilding import Path, rebuild
from tinynet.runner import Runner


@dataclass
class _Site:
    """One use of a linear op."""

    path: Path
    origin: Tensor  # the weights that it may share with other uses
    weight: Array
    bias: list[Array]
    input_scale: float | None = None  # None if it stays float32


def _values(tensors: Iterable[Tensor]) -> list[Array]:
    resolved, _ = resolve(unmarked(list(tensors)), RandomState(0), training=False)
    return evaluate(lower(resolved))


def _has_weights(linear: Tensor) -> bool:
    """Whether it applies stored weights to samples; fixed filters and weights that vary stay as they are."""
    x, weight, *bias = linear.inputs
    varies = any(node.op in (input_, random, batch_size) for node in topological([weight, *bias]))
    return x.batched and not varies and any(isinstance(node, Variable) for node in topological([weight]))


class _Pass:
    """Ops are told apart across traces by a variable that only they read, as their second input."""

    def __init__(self, per_channel: bool) -> None:
        self.per_channel = per_channel
        self.marks: dict[Tensor, tuple[Path, Tensor]] = {}
        self.sites: dict[Tensor, _Site] = {}
        self.folded: set[Tensor] = set()
        self.weights: dict[tuple[Tensor, bytes], Variable] = {}

    def mark(self, node: Tensor, path: Path) -> Tensor:
        x, second, *rest = node.inputs
        if node.op is batch_norm_inference:
            return node.with_inputs([x, copy.deepcopy(second) if isinstance(second, Variable) else second, *rest])
        if not _has_weights(node):
            return node
        weight = stored("weight", _values([second])[0])
        self.marks[weight] = path, second
        return node.with_inputs([x, weight, *rest])

    def calibrate(self, marked: Runner, samples: Samples, quantile: float, skip: set[str]) -> None:
        inference = marked.inference(samples.shapes)
        norms = {norm for norm in inference.folded() if norm.inputs[0].inputs[1] in self.marks}
        self.folded = {norm.inputs[1] for norm in norms}
        peaks = {}
        for node in topological(fold_batch_norms(inference.outputs, norms)):
            sources = topological(node.inputs[1:2]) if node.op in LINEAR else []
            for mark in (source for source in sources if source in self.marks):
                weight, *bias = _values(node.inputs[1:])
                self.sites[mark] = site = _Site(*self.marks[mark], weight, bias)
                if skip.isdisjoint(_enclosing(site.path)):
                    if weight.size // node.shape[0] > MAX_TERMS:
                        raise ValueError(
                            f"{_name(site, node)} sums {weight.size // node.shape[0]:,} products, and int8 allows "
                            f"{MAX_TERMS:,}; keep it in float32 by naming it in skip="
                        )
                    peaks[mark] = max_(abs(node.inputs[0])), _name(site, node)
        if not peaks:
            raise ValueError("there is nothing to quantize: no dense, convolution or deconvolution layer is left")
        measured = samples.measure(inference.inputs, [peak for peak, _ in peaks.values()])
        for (mark, (_, name)), values in zip(peaks.items(), measured, strict=True):
            if not values.max() < 1e30:
                raise ValueError(f"on the calibration data, the input of {name} reaches {values.max()}")
            peak = float(np.quantile(values, quantile)) or float(values.max())
            peak = peak if peak > 1e-20 else 1.0  # any scale suits an input that is always zero
            self.sites[mark].input_scale = float(np.float32(peak / LIMIT))

    def replace(self, node: Tensor, path: Path) -> Tensor:
        mark = node.inputs[1]
        if mark in self.folded:
            return node.inputs[0]
        if mark not in self.sites:
            return node
        site = self.sites[mark]
        mask = site.origin.mask if isinstance(site.origin, Variable) else None
        if site.input_scale is None:
            bias = [stored("bias", value, learned=True) for value in site.bias]
            return node.op(node.inputs[0], stored("weight", site.weight, learned=True, mask=mask), *bias, **node.attrs)
        steps, scale = round_weights(node, site.weight, per_channel=self.per_channel)
        weight = self.weights.setdefault(
            (site.origin, steps.tobytes()), stored("weight", steps, dtype="int8", mask=mask)
        )
        return int8_linear(node, weight, scale, site.input_scale, *site.bias)


def _enclosing(path: Path) -> list[str]:
    return ["/".join(path[:end]) for end in range(1, len(path) + 1)]


def _name(site: _Site, node: Tensor) -> str:
    return "/".join(site.path) or f"the model's {node.op.name} op"


def quantize_model(model: Runner, calibration: Any, per_channel: bool, quantile: float, skip: Iterable[str]) -> Runner:
    if not 0 < checks.real(quantile, "quantile") <= 1:
        raise ValueError(f"quantile must be above 0 and at most 1, not {quantile}")
    if any(variable.dtype == "int8" for variable in variables_in(model.outputs)):
        raise ValueError("this model is int8 already; quantize the float32 model that it came from")
    samples = Samples(model, calibration, "calibration")
    if not any(array.any() for array in samples.data.arrays):
        raise ValueError("the calibration data is all zeros, which gives no scales; pass a few hundred typical samples")
    model.trace(samples.shapes)  # sizes that do not fit are refused in the user's own layers' words
    work = _Pass(checks.flag(per_channel, "per_channel"))
    marked = rebuild(model, work.mark, partial(copy.deepcopy, memo={}))
    names = {name: name for path, _ in work.marks.values() for name in _enclosing(path)}
    skipped = {checks.choice(name, names, "layer to skip") for name in ([skip] if isinstance(skip, str) else skip)}
    work.calibrate(marked, samples, quantile, skipped)
    return rebuild(marked, work.replace)
