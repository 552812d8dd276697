"""Gradients that stay one node until they are lowered, so that a back end can give them a kernel of their own.

Input: calls of a composite on the same operands, and the gradients of their results.
Output: a `deferred_gradient` for each wanted operand.
Invariant: lowering expands those to what differentiating the composite's definition gives.
Method: that definition is differentiated once on placeholders, when the first expansion asks for it.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tinynet.ir.rewrite import expand, hashable_attr, substitute
from tinynet.ir.tensor import Op, Spec, Tensor, as_tensor
from tinynet.ops.attention import attention
from tinynet.ops.pointwise import broadcast_like
from tinynet.ops.recurrent import recurrence
from tinynet.passes.loops import placeholder
from tinynet.passes.scan_gradient import Differentiate, seeded


@dataclass(frozen=True, eq=False)
class Pullback:
    """The backward pass of some calls of `op`. Its inputs are their operands and then the gradient of each result."""

    op: Op[...]
    calls: tuple[Mapping[str, Any], ...]  # the attributes of each
    inputs: tuple[Spec, ...]
    wanted: tuple[int, ...]  # the positions of the operands whose gradients it gives
    differentiate: Differentiate

    def split(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The operands, and the gradients of the results."""
        return inputs[: -len(self.calls)], inputs[-len(self.calls) :]

    @cached_property
    def definition(self) -> tuple[list[Tensor], dict[int, Tensor | None]]:
        """Placeholders for the inputs, and the gradient of each wanted operand in terms of them."""
        free = list(map(placeholder, self.inputs))
        operands, seeds = self.split(free)
        terms = [seeded(expand(self.op(*operands, **attrs)), dy) for attrs, dy in zip(self.calls, seeds, strict=True)]
        found = self.differentiate(sum(terms, as_tensor(0.0)), [operands[position] for position in self.wanted])
        return free, dict(zip(self.wanted, found, strict=True))

    def __str__(self) -> str:
        return self.op.name


def _deferred_gradient(*inputs: Tensor, pullback: Pullback, position: int) -> Tensor:
    """The gradient of the operand at `position`."""
    free, gradients = pullback.definition
    gradient = gradients[position]
    assert gradient is not None
    return broadcast_like(substitute([gradient], dict(zip(free, inputs, strict=True)))[0], inputs[position])


deferred_gradient = Op(_deferred_gradient, composite=True, registered=False)
deferred_gradient.infer_type = lambda *inputs, pullback, position: inputs[position].spec


def shared_pass(node: Tensor) -> Hashable:
    """A key that is equal for nodes which one backward pass serves, such as a layer's outputs and final states."""
    return node.op, node.inputs, *(hashable_attr(value) for name, value in node.attrs.items() if name != "final")


def _mask_position(node: Tensor) -> int | None:
    """A mask only selects, and so has no gradient."""
    if node.op is recurrence:
        return 5 if node.attrs["masked"] else None  # after the sequence and the four weights
    return 3 if node.op is attention else None  # after the query, the key and the value


def deferred_gradients(
    adjoints: Mapping[Tensor, Tensor], active: set[Tensor], differentiate: Differentiate
) -> list[tuple[Tensor, Tensor]]:
    """Pairs of an `active` operand and its gradient, given those of some nodes that have the same `shared_pass`."""
    node = next(iter(adjoints))
    inputs = (*node.inputs, *adjoints.values())
    wanted = tuple(
        position for position, x in enumerate(node.inputs) if x in active and position != _mask_position(node)
    )
    calls, specs = tuple(y.attrs for y in adjoints), tuple(x.spec for x in inputs)
    pullback = Pullback(node.op, calls, specs, wanted, differentiate)
    return [(inputs[position], deferred_gradient(*inputs, pullback=pullback, position=position)) for position in wanted]
