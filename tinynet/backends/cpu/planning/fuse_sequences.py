"""Giving recurrent layers and attention, and their gradients, to kernels of their own.

Input: a `recurrence`, an `attention` or a `deferred_gradient` of one, during lowering.
Output: a `fused_result` of one of this back end's own ops, whose batched operands have the shapes that it needs.
Invariant: the result follows the same formula, up to rounding. Nodes that one call serves share it.
Method: instruction selection before macro expansion, and common subexpression elimination.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tinynet.backends.cpu.conv.recurrence import OUTPUTS, WEIGHTS, fused_recurrence, fused_recurrence_gradient
from tinynet.backends.cpu.fused_ops import fused_result
from tinynet.backends.cpu.kernels.attention import fused_attention, fused_attention_gradient
from tinynet.ir.rewrite import Match, Rule, rule
from tinynet.ir.tensor import Spec, Tensor
from tinynet.ops.attention import attention
from tinynet.ops.pointwise import broadcast_like, where
from tinynet.ops.recurrent import CELLS, recurrence
from tinynet.ops.reductions import reduce_sum
from tinynet.passes.deferred_gradients import Pullback, deferred_gradient


def _batched(x: Tensor) -> Tensor:
    return broadcast_like(x, Spec(x.shape, True))


def _gradient_result(source: Tensor, index: int, operand: Tensor) -> Tensor:
    """The gradient of an operand that the kernel has for each sample, even if all samples share it."""
    gradient = fused_result(source, index=index, spec=Spec(operand.shape, True))
    return gradient if operand.batched else reduce_sum(gradient, axes=(), batch=True)


def _zero_state(operands: Sequence[Tensor]) -> Tensor:
    return broadcast_like(0.0, Spec(operands[2].shape[1:], True))


def _forward_pass(operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> Tensor:
    x, weight_ih, weight_hh, bias_ih, bias_hh, *more = operands
    cell, masked = CELLS[attrs["cell"]], attrs["masked"]
    if not more[masked:]:
        more += [_zero_state(operands)] * cell.states
    weights = weight_ih, weight_hh, bias_ih + bias_hh if cell.adds_projections else bias_ih, bias_hh
    settings = {name: attrs[name] for name in ("cell", "reverse", "masked")}
    return fused_recurrence(_batched(x), *weights, *map(_batched, more), **settings)


def _without_padding(sequence: Tensor, forward: Tensor) -> Tensor:
    """The kernel's outputs are its states, which a step of padding keeps."""
    return where(forward.inputs[WEIGHTS.stop], sequence, 0.0) if forward.attrs["masked"] else sequence


def _fuse_recurrence(match: Match) -> Tensor:
    node = match.node
    forward, final = _forward_pass(node.inputs, node.attrs), node.attrs["final"]
    if final is None:
        return _without_padding(fused_result(forward, index=OUTPUTS, spec=node.spec), forward)
    return fused_result(forward, index=final, spec=node.spec)


def _fuse_recurrence_gradient(match: Match) -> Tensor:
    pullback: Pullback = match.node.attrs["pullback"]
    (operands, seeds), position = pullback.split(match.node.inputs), match.node.attrs["position"]
    forward = _forward_pass(operands, pullback.calls[0])
    by_final = {attrs["final"]: dy for attrs, dy in zip(pullback.calls, seeds, strict=True)}
    finals = [by_final.get(state, _zero_state(operands)) for state in range(CELLS[forward.attrs["cell"]].states)]
    outputs = [_without_padding(by_final[None], forward)] if None in by_final else []
    masks = forward.inputs[WEIGHTS.stop :][: forward.attrs["masked"]]
    backward = fused_recurrence_gradient(forward, *masks, *finals, *outputs)
    if position in WEIGHTS:
        return fused_result(backward, index=position, spec=match.node.spec)
    return _gradient_result(backward, position, operands[position])


@rule(attention)
def _fuse_attention(match: Match) -> Tensor:
    return fused_attention(*map(_batched, match.node.inputs), **match.node.attrs)


@rule(deferred_gradient, when=lambda match: match.node.attrs["pullback"].op is attention)
def _fuse_attention_gradient(match: Match) -> Tensor:
    pullback: Pullback = match.node.attrs["pullback"]
    (operands, (dy,)), position = pullback.split(match.node.inputs), match.node.attrs["position"]
    backward = fused_attention_gradient(dy, *map(_batched, operands), **pullback.calls[0])
    return _gradient_result(backward, position, operands[position])


def sequence_rules(simd_width: int) -> list[Rule]:
    """A recurrent layer whose units would leave most lanes empty stays a scan, which puts samples across the lanes."""

    def fills_lanes(match: Match) -> bool:
        node = match.node
        op = node.attrs["pullback"].op if node.op is deferred_gradient else node.op
        return op is recurrence and 2 * node.inputs[2].shape[1] >= simd_width

    return [
        Rule("fuse_recurrence", (recurrence,), _fuse_recurrence, fills_lanes),
        Rule("fuse_recurrence_gradient", (deferred_gradient,), _fuse_recurrence_gradient, fills_lanes),
        _fuse_attention,
        _fuse_attention_gradient,
    ]
