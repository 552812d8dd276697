"""Giving recurrent layers, attention and layer norm, and their gradients, to kernels of their own.

Input: one of those ops or a `deferred_gradient` of one, during lowering.
Output: one of this back end's own ops, or a `fused_result` of one.
Invariant: the result follows the same formula, up to rounding. Nodes that one call serves share it.
Method: instruction selection before macro expansion, and common subexpression elimination.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tinynet.backends.cpu.fused_ops import fused_result
from tinynet.backends.cpu.kernels.attention import fused_attention, fused_attention_gradient
from tinynet.backends.cpu.kernels.layer_norm import fused_layer_norm, fused_layer_norm_gradient
from tinynet.backends.cpu.kernels.recurrence import OUTPUTS, WEIGHTS, fused_recurrence, fused_recurrence_gradient
from tinynet.ir.rewrite import Match, Rule, rule
from tinynet.ir.tensor import Op, Spec, Tensor
from tinynet.ops.attention import attention
from tinynet.ops.normalization import layer_norm
from tinynet.ops.pointwise import broadcast_like, where
from tinynet.ops.recurrent import CELLS, recurrence
from tinynet.ops.reductions import reduce_sum, resolve_axes
from tinynet.passes.deferred_gradients import Pullback, deferred_gradient

Attrs: TypeAlias = Mapping[str, Any]
Seeds: TypeAlias = Sequence[tuple[Attrs, Tensor]]  # the attributes of each call, and the gradient of its result


def _batched(x: Tensor) -> Tensor:
    return broadcast_like(x, Spec(x.shape, True))


def _zero_state(operands: Sequence[Tensor]) -> Tensor:
    return broadcast_like(0.0, Spec(operands[2].shape[1:], True))


def _all_steps(operands: Sequence[Tensor], attrs: Attrs) -> Tensor:
    x, weight_ih, weight_hh, bias_ih, bias_hh, *more = operands
    cell, masked = CELLS[attrs["cell"]], attrs["masked"]
    if not more[masked:]:
        more += [_zero_state(operands)] * cell.states
    weights = weight_ih, weight_hh, bias_ih + bias_hh if cell.adds_projections else bias_ih, bias_hh
    settings = {name: attrs[name] for name in ("cell", "reverse", "masked")}
    return fused_recurrence(_batched(x), *weights, *map(_batched, more), **settings)


def _without_padding(sequence: Tensor, steps: Tensor) -> Tensor:
    """The kernel's outputs are its states, which a step of padding keeps."""
    return where(steps.inputs[WEIGHTS.stop], sequence, 0.0) if steps.attrs["masked"] else sequence


def _recurrence_forward(node: Tensor) -> Tensor:
    steps, final = _all_steps(node.inputs, node.attrs), node.attrs["final"]
    if final is None:
        return _without_padding(fused_result(steps, index=OUTPUTS, spec=node.spec), steps)
    return fused_result(steps, index=final, spec=node.spec)


def _recurrence_backward(operands: Sequence[Tensor], seeds: Seeds) -> Tensor:
    steps, by_final = _all_steps(operands, seeds[0][0]), {attrs["final"]: dy for attrs, dy in seeds}
    masks = steps.inputs[WEIGHTS.stop :][: steps.attrs["masked"]]
    finals = [by_final.get(state, _zero_state(operands)) for state in range(CELLS[steps.attrs["cell"]].states)]
    outputs = [_without_padding(by_final[None], steps)] if None in by_final else []
    return fused_recurrence_gradient(steps, *masks, *finals, *outputs)


def _attention_backward(operands: Sequence[Tensor], seeds: Seeds) -> Tensor:
    ((attrs, dy),) = seeds
    return fused_attention_gradient(dy, *map(_batched, operands), **attrs)


def _layer_norm_backward(operands: Sequence[Tensor], seeds: Seeds) -> Tensor:
    ((attrs, dy),) = seeds
    return fused_layer_norm_gradient(operands[0], operands[1], dy, eps=attrs["eps"])


def _normalized_cells(operands: Sequence[Tensor], attrs: Attrs) -> int:
    """The cells of a sample in a layer norm that the kernel has, or else 0."""
    x = operands[0]
    supported = [operand.batched for operand in operands] == [True, False, False]
    return x.size // x.shape[0] if supported and resolve_axes(x, attrs["axis"]) == (0,) else 0


class _Kernels(NamedTuple):
    """How an op and its gradients become this back end's own ops."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Sequence[Tensor], Seeds], Tensor]  # its results are the operands' gradients
    weights: Sequence[int] = ()  # the operands whose gradients it sums over the batch
    across_lanes: Callable[[Sequence[Tensor], Attrs], int] | None = None  # how many values may lie across the lanes


_KERNELS: dict[Op[...], _Kernels] = {
    recurrence: _Kernels(_recurrence_forward, _recurrence_backward, WEIGHTS, lambda operands, _: operands[2].shape[1]),
    attention: _Kernels(lambda node: fused_attention(*map(_batched, node.inputs), **node.attrs), _attention_backward),
    layer_norm: _Kernels(
        lambda node: fused_layer_norm(*node.inputs, eps=node.attrs["eps"]),
        _layer_norm_backward,
        (1, 2),
        _normalized_cells,
    ),
}


def sequence_rules(simd_width: int) -> list[Rule]:
    """The rules leave an op to the general kernels if its own would leave most lanes empty."""

    def suits(kernels: _Kernels, operands: Sequence[Tensor], attrs: Attrs) -> bool:
        return kernels.across_lanes is None or 2 * kernels.across_lanes(operands, attrs) >= simd_width

    @rule(_KERNELS)
    def fuse_forward_pass(match: Match) -> Tensor | None:
        node, kernels = match.node, _KERNELS[match.node.op]
        return kernels.forward(node) if suits(kernels, node.inputs, node.attrs) else None

    @rule(deferred_gradient)
    def fuse_backward_pass(match: Match) -> Tensor | None:
        pullback: Pullback = match.node.attrs["pullback"]
        kernels, position = _KERNELS[pullback.op], match.node.attrs["position"]
        operands, gradients = pullback.split(match.node.inputs)
        if not suits(kernels, operands, pullback.calls[0]):
            return None
        backward = kernels.backward(operands, list(zip(pullback.calls, gradients, strict=True)))
        result = fused_result(backward, index=position, spec=Spec(match.node.shape, position not in kernels.weights))
        return result if result.spec == match.node.spec else reduce_sum(result, axes=(), batch=True)

    return [fuse_forward_pass, fuse_backward_pass]
