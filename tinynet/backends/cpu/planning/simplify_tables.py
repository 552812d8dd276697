"""Dropping connection tables that save less than they cost.

Input: a gather, a scatter or a weight gradient with a connection table, during lowering.
Output: the same op on all pairs of channels, if the cost models expect that to be faster.
Invariant: the pairs that the table leaves out have weights of zero, and gradients of zero.
Method: a sparse product loads a vector for nearly every multiplication, and cannot use Winograd's algorithm.
"""

import numpy as np

from tinynet.backends.cpu.conv import forward
from tinynet.backends.cpu.conv.gradient_choice import choose_vectorization
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.winograd_plan import plan_convolution
from tinynet.backends.cpu.machine import Target
from tinynet.ir.geometry import table_array
from tinynet.ir.rewrite import Match, Rule, rule
from tinynet.ir.tensor import Tensor, as_tensor
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import gather, scatter, weight_gradient
from tinynet.ops.pointwise import where


def unconnected_are_zero(node: Tensor) -> bool:
    """Whether an op's weights are a variable whose mask zeroes every pair that its connection table leaves out."""
    table = node.attrs["geometry"].table
    if table is None or not isinstance(weight := node.inputs[1], Variable) or weight.mask is None:
        return False
    return not np.broadcast_to(weight.mask, weight.shape)[~table_array(table)].any()


def _cycles(target: Target, conv: ConvProblem, is_gradient: bool) -> float:
    """The estimated time for one vector of samples."""
    lanes = target.simd_width
    if is_gradient:
        return choose_vectorization(target, conv, lanes).cycles
    direct = forward.estimate(target, conv, lanes)
    winograd = plan_convolution(target, conv, lanes, direct, False)
    return winograd.cycles if winograd else direct


def table_rules(target: Target) -> tuple[Rule, ...]:
    """The rules, with the costs of a target."""

    @rule((gather, scatter, weight_gradient), when=lambda match: match.node.attrs["geometry"].table is not None)
    def drop_table(match: Match) -> Tensor | None:
        node, sparse = match.node, match.node.attrs["geometry"]
        is_gradient = node.op is weight_gradient
        if node.inputs[0].dtype == "int8" or not (is_gradient or unconnected_are_zero(node)):
            return None
        full = sparse._replace(table=None)
        cycles = [
            _cycles(target, ConvProblem(geometry, node.op is scatter), is_gradient) for geometry in (full, sparse)
        ]
        if cycles[0] >= cycles[1]:
            return None
        result = node.op(*node.inputs, geometry=full)
        if not is_gradient:
            return result
        connected = table_array(sparse.table).astype(np.float32)
        return where(as_tensor(connected.reshape(*connected.shape, *[1] * len(sparse.axes))), result, 0.0)

    return () if target.options.keeps_tables else (drop_table,)
