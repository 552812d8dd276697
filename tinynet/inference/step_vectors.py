"""Inputs with one value for each time step: ids and padding masks. Unlike other vectors, they may have any length."""

from collections.abc import Sequence
from typing import Any

from tinynet.inference.input_checks import as_array, as_samples
from tinynet.ir.tensor import Array, Tensor, topological
from tinynet.ops.attention import attention
from tinynet.passes.index_inputs import index_uses


def find_step_vectors(outputs: Sequence[Tensor]) -> set[Tensor]:
    """Return the vectors behind `outputs` that are looked up as ids, or that mask an attention."""
    nodes = topological(outputs)
    attended = [x for node in nodes if node.op is attention for x in node.inputs]
    return {x for x in (*attended, *(use.indices for use in index_uses(nodes))) if len(x.shape) == 1}


def as_steps(value: Any, x: Tensor, what: str) -> Array:
    """Return the user's data for the step vector `x` as (N, steps)."""
    array = as_array(value, what)
    return array if array.ndim == 2 and array.shape[1] else as_samples(array, x.shape, what)
