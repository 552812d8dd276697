"""Inputs whose first axis may have any size, although for all others it holds the channels.

They are the ids and padding masks, which have one value for each time step, and the inputs that an imported model
declares so, such as channels-last images.
"""

from collections.abc import Sequence
from typing import Any

from tinynet.inference.input_checks import as_array, as_samples
from tinynet.ir.tensor import Array, Tensor, topological
from tinynet.ops.attention import attention
from tinynet.ops.sizes import expect_shape
from tinynet.passes.index_inputs import index_uses


def find_free_inputs(outputs: Sequence[Tensor]) -> set[Tensor]:
    """Return the tensors behind `outputs` that are vectors of ids, mask an attention or are declared as free."""
    nodes = topological(outputs)
    attended = [x for node in nodes if node.op is attention for x in node.inputs]
    declared = {node.inputs[0] for node in nodes if node.op is expect_shape and node.attrs["shape"][:1] == (None,)}
    return declared | {x for x in (*attended, *(use.indices for use in index_uses(nodes))) if len(x.shape) == 1}


def as_free_samples(value: Any, x: Tensor, what: str) -> Array:
    """Return the user's data for the free input `x`, with any sizes."""
    array = as_array(value, what)
    return array if array.ndim == len(x.shape) + 1 and all(array.shape[1:]) else as_samples(array, x.shape, what)
