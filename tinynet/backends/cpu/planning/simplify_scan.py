"""Rules that move a small input projection into the loop that reads it.

Input: the cell of a scan, during lowering.
Output: an equivalent cell, which is lowered in turn.
Invariant: the result is the same up to the order of summation.
Method: rematerialization. With samples across the lanes, the product for one step is as efficient as that for all. A
projection to many more channels then costs less to compute in the L1 cache than to store and load for every step.
"""

from tinynet.ir.geometry import Axis, Geometry
from tinynet.ir.rewrite import Match, rule
from tinynet.ir.tensor import Tensor
from tinynet.ops.convolution import gather
from tinynet.ops.movement import concat, reshape
from tinynet.ops.pointwise import add
from tinynet.ops.scan import scan_step

_MIN_WIDENING = 4  # output channels for each input channel


def _is_matrix_product(node: Tensor, axes: tuple[Axis, ...]) -> bool:
    """Whether a node is a float32 gather over these axes in which every input channel meets every output channel."""
    if node.op is not gather or node.inputs[0].dtype != "float32":
        return False
    return bool(node.attrs["geometry"] == Geometry(axes, node.inputs[0].shape[0], node.shape[0]))


@rule(scan_step)
def project_in_cell(match: Match) -> Tensor | None:
    """A step of a convolution with one tap is a dense layer on a step of its input."""
    (projected,) = match.node.inputs
    steps = projected.shape[-1]
    if not _is_matrix_product(projected, (Axis(steps, steps),)):
        return None
    x, weight, *bias = projected.inputs
    outputs, inputs, _ = weight.shape
    if outputs < _MIN_WIDENING * inputs:
        return None
    return gather(scan_step(x), reshape(weight, shape=(outputs, inputs)), *bias, geometry=Geometry((), inputs, outputs))


@rule(add, when=lambda match: all(_is_matrix_product(x, ()) for x in match.node.inputs))
def join_projections(match: Match) -> Tensor | None:
    """U·h + V·x, for a step x, is one product of the joined matrices and the joined vectors."""
    first, second = match.node.inputs
    (h, u, *first_bias), (x, v, *second_bias) = first.inputs, second.inputs
    if x.op is not scan_step or first.shape != second.shape or (first_bias and second_bias):
        return None
    geometry = Geometry((), h.size + x.size, first.size)
    return gather(concat(h, x), concat(u, v, axis=1), *first_bias, *second_bias, geometry=geometry)


SCAN_RULES = (project_in_cell, join_projections)
