"""Replacing each `grad` op by the ops that compute it.

Input: a graph whose modes and random draws are resolved, so that a gradient sees the dropout masks of its forward pass.
Output: the same graph without `grad` ops.
Invariant: nodes that do not depend on a `grad` are unchanged. A gradient holds a lowered copy of its forward pass,
which `lower` later merges with the original.
Method: reverse-mode differentiation, innermost first. Autodiff lowers its graph, which keeps the identity of leaves
only. So each source x becomes x + ε for a leaf ε of its own, and the gradient by ε is the gradient by x.
"""

from collections.abc import Sequence

from tinynet.ir.rewrite import Match, OpsWhere, apply_rules, rule
from tinynet.ir.tensor import Spec, Tensor, private_op, topological
from tinynet.ops.derivatives import grad
from tinynet.ops.pointwise import broadcast_like
from tinynet.ops.scan import scan_loop, states_of
from tinynet.passes.autodiff import gradients


@private_op
def perturbation(*, number: int, spec: Spec) -> Spec:
    """A leaf that stands for zero, and is never computed."""
    return spec


@private_op
def perturbed(x: Tensor, epsilon: Tensor) -> Spec:
    """x + ε, for a `perturbation` ε."""
    return x.spec


perturbed.differentiate(lambda y, dy: [dy, dy])


@rule(grad)
def _differentiate(match: Match) -> Tensor:
    y, source = match.node.inputs
    (gradient,) = gradients(y, [source.inputs[1]])
    return broadcast_like(0.0 if gradient is None else gradient, source)


@rule(perturbed)
def _drop_perturbation(match: Match) -> Tensor:
    return match.node.inputs[0]


@rule(scan_loop)
def _keep_bound_states(match: Match) -> Tensor:
    """A loop names its states to bind them, not to read them, so there they stay unperturbed."""
    clock, *tensors = match.node.inputs
    states = [x.inputs[0] if x.op is perturbed else x for x in states_of(match.node)]
    return match.node.with_inputs([clock, *states, *tensors[len(states) :]])


def resolve_gradients(outputs: Sequence[Tensor]) -> list[Tensor]:
    """`outputs` without `grad` ops."""
    numbers: dict[Tensor, int] = {}
    for y, x in (node.inputs for node in topological(outputs) if node.op is grad):
        if x not in set(topological([y])):
            raise ValueError(
                f"grad(y, x) needs a y that was computed from x, but {y!r} does not depend on {x!r}; pass the very "
                "tensor that went in, and index the result: grad(y, x)[0], not grad(y, x[0])"
            )
        numbers.setdefault(x, len(numbers))
    if not numbers:
        return list(outputs)

    @rule(OpsWhere(lambda op: True), when=lambda match: match.original in numbers)
    def perturb_source(match: Match) -> Tensor:
        return perturbed(match.node, perturbation(number=numbers[match.original], spec=match.node.spec))

    outputs = apply_rules("perturb_sources", outputs, [perturb_source, _keep_bound_states])
    outputs = apply_rules("resolve_gradients", outputs, [_differentiate])
    return apply_rules("drop_perturbations", outputs, [_drop_perturbation])
