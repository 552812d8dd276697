"""Finding the linear ops of an imported graph that can compute in integers.

Input: a graph in QDQ form, in which `dequantize_linear` gives activations and the weights are dequantized constants.
Output: the same graph with `graph.int8_weights` filled in, and without the rounding that those ops now do themselves.
Invariant: each value stays the same, except that a tie may round the other way.
Method: follow each grid (a scale and a zero point) through the ops that keep values on it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tinynet.interop.common.imported_graph import ImportedGraph, Int8Weights, fingerprint
from tinynet.interop.common.windows import conv_geometry
from tinynet.ir.rewrite import Match, OpsWhere, Rule, Uses, apply_rules
from tinynet.ir.tensor import Array, Tensor, as_tensor, constant, input_, topological
from tinynet.ops.activations import clip, relu
from tinynet.ops.convolution import deconv, per_channel
from tinynet.ops.integer import (
    INT8_MAX,
    INT8_MIN,
    MAX_INT8_TERMS,
    UINT8_MAX,
    dequantize_linear,
    quantize_linear,
    signed_zero_point,
)
from tinynet.ops.movement import index, pad, reshape, transpose
from tinynet.ops.padding import pad_for_conv, pad_with_copies
from tinynet.ops.pooling import avg_pool, max_pool
from tinynet.ops.reductions import mean
from tinynet.ops.upsampling import pixel_shuffle, upsample, upsample_linear
from tinynet.passes.fold_batch_norm import output_channel_shape
from tinynet.quantization.linear import LINEAR

# These only move or select values, so they commute with any function that keeps the order of values.
_SELECTING = {reshape, transpose, index, max_pool, upsample, pixel_shuffle, pad_with_copies, pad_for_conv}
_KEEPING_GRID = _SELECTING | {pad, relu}  # These add zeros, and zero lies on every grid.
_ROUNDING_ERROR = 1e-6  # relative, of a few float32 operations
# The values of these often lie exactly between two steps, so a file's rounding of ties to even is kept after them.
_AVERAGING = (avg_pool, mean, upsample_linear, input_)
_MAX_TERMS = MAX_INT8_TERMS * INT8_MAX // -INT8_MIN  # A file's weights may be −128.


def _rounding(x: Tensor, grid: Mapping[str, Any], clips: Sequence[Tensor]) -> Tensor:
    """Round `x` to a grid, where the file then applies `clips` to the bytes. tinynet exports activations so."""
    scale, zero_point = grid["scale"], grid["zero_point"]
    for node in clips:
        low, high = ((node.attrs[bound] - zero_point) * scale for bound in ("low", "high"))
        if (node.attrs["low"], node.attrs["high"], zero_point, grid["unsigned"]) == (0, INT8_MAX, 0, True):
            x, grid = x if x.op is relu else relu(x), {**grid, "unsigned": False}  # These are int8's own limits.
        else:
            x = clip(x, low=low, high=high)
    return dequantize_linear(quantize_linear(x, **grid), **grid)


def _dequantize_early(graph: ImportedGraph, node: Tensor) -> Tensor | None:
    """Move a `dequantize_linear` before the ops that only select values, and so next to its `quantize_linear`."""
    chain, x = list[Tensor](), node.inputs[0]
    while x.op in _SELECTING or x.op is clip:
        graph.charge(edges=1)
        chain.insert(0, x)
        x = x.inputs[0]
    clips = [step for step in chain if step.op is clip]
    if x.op is quantize_linear and x.attrs == node.attrs:
        y = _rounding(x.inputs[0], node.attrs, clips) if clips else node.with_inputs([x])
    elif clips:
        return None
    else:
        y = node.with_inputs([x])
    for step in chain:
        y = y if step.op is clip else step.with_inputs([y])
    return y


def _is_rounding(node: Tensor) -> bool:
    """Whether a node is the second of a pair that rounds values to a grid."""
    return node.op is dequantize_linear and node.inputs[0].op is quantize_linear and node.inputs[0].attrs == node.attrs


def _grid_of(node: Tensor) -> tuple[float, int]:
    return node.attrs["scale"], signed_zero_point(node)


def _whole_steps(graph: ImportedGraph, linear: Tensor) -> tuple[Array, Array] | None:
    """A linear op's weights as whole numbers, in the shape of `output_channel_shape`, and the scales for that shape."""
    weight = linear.inputs[1]
    graph.charge(weight.size)
    values = weight.attrs["value"].astype(np.float32).reshape(output_channel_shape(linear))
    groups, _, outputs, _ = values.shape
    # A file may spell the dequantization out, in which case the largest weight is taken to be the last step.
    guesses = [np.abs(values).max(axes).ravel() / top for top in (INT8_MAX, -INT8_MIN) for axes in ((1, 3), None)]
    for scale in (*graph.weight_scales.get(fingerprint(values), ()), *guesses):
        if scale.size not in (1, outputs, groups * outputs):
            continue
        graph.charge(weight.size)
        scales = np.resize(scale, (groups, 1, outputs, 1))
        steps = np.rint(values / np.where(scales, scales, 1))
        if np.allclose(steps * scales, values, _ROUNDING_ERROR, 0) and np.ptp(steps, axis=(1, 3)).max() <= UINT8_MAX:
            return steps, scales
    return None


class _Int8Recovery:
    """The rule that visits each node in turn, and what it knows of those before."""

    def __init__(self, graph: ImportedGraph) -> None:
        self.graph = graph
        self.grids: dict[Tensor, tuple[float, int]] = {}  # the scale and the zero point of each tensor that has them

    def visit(self, match: Match) -> Tensor | None:
        node = match.node
        if _is_rounding(node) and self.grids.get(node.inputs[0].inputs[0]) == _grid_of(node):
            return node.inputs[0].inputs[0]
        if node.op is dequantize_linear:
            self.grids[node] = _grid_of(node)
        elif node.op in _KEEPING_GRID and node.inputs[0] in self.grids:
            self.grids[node] = self.grids[node.inputs[0]]
        elif node.op in LINEAR and node.inputs[0] in self.grids and all(x.op is constant for x in node.inputs[1:]):
            return self._integer_linear(node)
        return None

    def _on_steps(self, linear: Tensor, steps: Array, scales: Array, *bias: Tensor) -> Tensor:
        """A linear op like `linear`, whose weights are recorded as `steps` of the `scales`."""
        weight, x = as_tensor(steps), linear.inputs[0]
        self.graph.int8_weights[weight] = Int8Weights(steps.astype(np.int8), scales.ravel(), *self.grids[x])
        return linear.op(x, weight, *bias, **linear.attrs)

    def _integer_linear(self, linear: Tensor) -> Tensor | None:
        """Weights that have a zero point of their own are shifted into int8, and a sum of the inputs undoes that."""
        shape = linear.inputs[1].shape
        if linear.inputs[1].size // linear.shape[0] > _MAX_TERMS or not (found := _whole_steps(self.graph, linear)):
            return None
        steps, scales = found
        highest, lowest = steps.max((1, 3), keepdims=True), steps.min((1, 3), keepdims=True)
        shifts = np.maximum(highest - INT8_MAX, 0) + np.minimum(lowest - INT8_MIN, 0)
        y = self._on_steps(linear, (steps - shifts).reshape(shape), scales, *linear.inputs[2:])
        if not shifts.any():
            return y
        if conv_geometry(linear).groups == 1:  # All output channels share one sum.
            shape = (shape[0], 1, *shape[2:]) if linear.op is deconv else (1, *shape[1:])
        input_sums = self._on_steps(linear, np.ones(shape), np.ones(1))
        return y + input_sums * per_channel(as_tensor((shifts * scales).ravel()), y)


def _rounded_by_consumers(graph: ImportedGraph, outputs: Sequence[Tensor]) -> set[Tensor]:
    """The tensors whose values reach nothing but int8 ops, which round their inputs themselves."""
    uses, found = Uses(outputs), set[Tensor]()
    for node in reversed(topological(outputs)):
        if not uses.is_output(node) and all(
            user.inputs[1] in graph.int8_weights if user.op in LINEAR else user.op in _KEEPING_GRID and user in found
            for user in uses.consumers(node)
        ):
            found.add(node)
    return found


def _origin(graph: ImportedGraph, x: Tensor) -> Tensor:
    """The op that computed the values of `x`, before those that only move, select or add zeros."""
    while x.op in _KEEPING_GRID:
        graph.charge(edges=1)
        x = x.inputs[0]
    return x


def recover_int8(graph: ImportedGraph, nodes: Sequence[Tensor]) -> list[Tensor]:
    """Run the pass, and return what becomes of each of the graph's `nodes`."""
    if not graph.keeps_int8 or not any(node.op is dequantize_linear for node in nodes):
        return list(nodes)
    early = Rule("dequantize_early", [dequantize_linear], lambda match: _dequantize_early(graph, match.node))
    rebuilt = apply_rules("dequantize_early", nodes, [early])
    visit = Rule("integer_linear", OpsWhere(lambda _: True), _Int8Recovery(graph).visit)
    rebuilt = apply_rules("recover_int8", rebuilt, [visit])
    replacements = dict(zip(nodes, rebuilt, strict=True))
    unneeded = _rounded_by_consumers(graph, [replacements[y] for y in graph.outputs])

    def drop_rounding(match: Match) -> Tensor | None:
        if match.original not in unneeded or not _is_rounding(match.node):
            return None
        x = match.node.inputs[0].inputs[0]
        return None if signed_zero_point(match.node) and _origin(graph, x).op in _AVERAGING else x

    return apply_rules("drop_rounding", rebuilt, [Rule("drop_rounding", [dequantize_linear], drop_rounding)])
