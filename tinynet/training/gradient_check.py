"""Checking gradient rules against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tinynet._util.checks import check_bool, check_int, check_positive
from tinynet.backends.reference import evaluate
from tinynet.inference.input_checks import as_array, check_finite, common_length
from tinynet.ir.tensor import Array, Tensor, as_tensor
from tinynet.ir.variable import Variable
from tinynet.layers.network import layers_in, variables_in
from tinynet.layers.tracing import Input, as_tensors, strip_layer_marks
from tinynet.ops.reductions import sum_
from tinynet.passes.autodiff import gradients
from tinynet.passes.lower import lower
from tinynet.passes.resolve_modes import RandomState, resolve_modes

_DIRECTIONS = 2  # Random directions for each input and parameter. A wrong entry shows along almost any.
_STEPS = (1e-6, 1e-8, 1e-4)  # Tried in turn: a kink may lie within the first step, or rounding may swamp it.
_NEGLIGIBLE = 1e-6  # A gradient below this fraction of the largest has its error measured against the largest.


def weighted_total(outputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """Return Σ output · weight, a scalar whose gradient with respect to each output is its weight."""
    return sum((sum_(y * w, batch=y.batched) for y, w in zip(outputs, weights, strict=True)), as_tensor(0.0))


def gradient_check(
    function: Callable[..., Any], *arrays: ArrayLike, training: bool = True, tolerance: float = 1e-5, seed: int = 0
) -> float:
    """Compare the gradients of a layer, model or function of tensors with central differences, in float64.

    For a random weighted sum f of the outputs, each input and parameter x is checked along random directions d:

        error = |(f(x + h·d) − f(x − h·d)) / 2h − ∇f · d| / ‖∇f‖

    No parameter that has a value is changed. Returns the largest error, and raises `ValueError`, naming the input or
    parameter, if it is above `tolerance`.

    Args:
        function: What to check. It gets a tensor for each array.
        *arrays: A few samples for each input, of shape (N, ...). Keep them off kinks, such as exact zeros into a relu.
        training: Whether layers run in training mode.
        tolerance: The largest error that passes.
        seed: Determines the directions, the weights of the sum, and any random numbers that the function draws.
    """
    check_positive(tolerance, "tolerance")
    rng = np.random.default_rng(check_int(seed, "seed", 0))
    samples = [as_array(array, "each input") for array in arrays]
    if not samples or not (count := common_length(samples)):
        raise ValueError("gradient_check needs an array with at least one sample for each input")
    for array in samples:
        check_finite(array, "an input")
    inputs = [Input(array.shape[1:]) for array in samples]
    traced = as_tensors(function(*inputs), "what the function returns")
    outputs, _ = resolve_modes(strip_layer_marks(traced), RandomState(seed), training=check_bool(training, "training"))

    values: dict[Tensor, Array] = {x: array.astype(np.float64) for x, array in zip(inputs, samples, strict=True)}
    names = {x: f"input {position}" for position, x in enumerate(inputs)}
    owners = {v: f"{layer.label}." for layer in layers_in(traced) for v in layer.variables.values()}
    for variable in variables_in(traced):
        if variable.version:
            values[variable] = variable.value.astype(np.float64)
        else:  # Use a temporary value, so that the seed of the model that it joins later still initialises it.
            values[variable] = variable.drawn(rng).astype(np.float64)
        if variable.learned:
            names[variable] = owners.get(variable, "") + variable.name
    weights = [Input(y.shape) if y.batched else as_tensor(rng.standard_normal(y.shape)) for y in outputs]
    values |= {w: rng.standard_normal((count, *w.shape)) for w in weights if w.batched}

    total = weighted_total(outputs, weights)
    symbolic = [as_tensor(0.0) if g is None else g for g in gradients(total, list(names))]
    analytic = dict(zip(names, evaluate(lower(symbolic), values, count, np.float64), strict=True))
    forward = lower([total])
    norms = {source: float(np.linalg.norm(gradient.ravel())) for source, gradient in analytic.items()}
    for source, norm in norms.items():
        if not np.isfinite(norm):
            raise ValueError(f"the gradient for {names[source]} holds NaN or infinity at these values")

    def central_difference(source: Tensor, direction: Array, step: float) -> float:
        ahead, behind = (
            float(evaluate(forward, values | {source: values[source] + h * direction}, count, np.float64)[0])
            for h in (step, -step)
        )
        return (ahead - behind) / (2 * step)

    worst, largest = 0.0, max(norms.values())
    for source in [*names] * _DIRECTIONS:
        direction = rng.standard_normal(values[source].shape)
        direction = source.masked(direction) if isinstance(source, Variable) else direction
        expected = float(np.sum(analytic[source] * direction))
        scale = norms[source] if norms[source] > _NEGLIGIBLE * largest else largest or 1.0
        for step in _STEPS:
            measured = central_difference(source, direction, step)
            if (error := abs(measured - expected) / scale) <= tolerance:
                break
        else:
            raise ValueError(
                f"the gradient for {names[source]} is wrong: along a random direction it gives a slope of "
                f"{expected:.6g}, but finite differences give {measured:.6g} (relative error {error:.2g})"
            )
        worst = max(worst, error)
    return worst
