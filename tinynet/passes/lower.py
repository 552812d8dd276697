"""Lowering: expanding composite ops into primitives, folding constants and merging equal nodes."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tinynet.ir.rewrite import expand, hashable_attr
from tinynet.ir.tensor import Op, Tensor, as_tensor, constant, input_, scalar, topological
from tinynet.ir.variable import variable
from tinynet.ops.movement import extract, reshape
from tinynet.ops.pointwise import POINTWISE, add, broadcast, broadcast_like, divide, multiply, subtract
from tinynet.ops.reductions import reduce_max, reduce_sum

Expansions: TypeAlias = Mapping[Op[...], Callable[[Tensor], Tensor]]

_NEUTRAL = {add: 0.0, subtract: 0.0, multiply: 1.0, divide: 1.0}


def _within(outer: range, inner: range) -> range:
    """The cells of `outer` at the positions `inner`."""
    step = outer.step * inner.step if len(inner) > 1 else 1
    return range(outer[inner[0]], outer[inner[-1]] + (1 if step > 0 else -1), step)


def _simplified(node: Tensor) -> Tensor:
    op, inputs = node.op, node.inputs
    if op is reshape:
        x = inputs[0]
        if x.shape == node.shape:
            return x
        if x.op is constant:
            return as_tensor(x.attrs["value"].reshape(node.shape))
        return reshape(x.inputs[0], shape=node.shape) if x.op is reshape else node
    if op is extract and node.attrs["ranges"] == tuple(map(range, inputs[0].shape)):
        return inputs[0]
    if op is extract and inputs[0].op is extract:  # peeling cells off one by one would copy the rest each time
        return extract(inputs[0].inputs[0], ranges=tuple(map(_within, inputs[0].attrs["ranges"], node.attrs["ranges"])))
    if (op is reduce_sum or op is reduce_max or op is broadcast) and inputs[0].spec == node.spec:
        return inputs[0]
    if op not in POINTWISE:
        return node
    if any(x.op is broadcast for x in inputs):  # work on the small tensor, and broadcast last
        small = op(*(x.inputs[0] if x.op is broadcast else x for x in inputs), **node.attrs)
        return broadcast_like(small, node)
    if op is not broadcast and all(x.op is constant for x in inputs):
        with np.errstate(all="ignore"):
            return as_tensor(POINTWISE[op](*(x.attrs["value"] for x in inputs)))
    if op in _NEUTRAL:
        if scalar(inputs[1]) == _NEUTRAL[op]:
            return broadcast_like(inputs[0], node)
        if op in (add, multiply) and scalar(inputs[0]) == _NEUTRAL[op]:
            return broadcast_like(inputs[1], node)
    return node


def lower(
    outputs: Sequence[Tensor], keep: Container[Op[...]] = (), expansions: Expansions | None = None
) -> list[Tensor]:
    """Expand composites other than `keep`, fold constants, drop ops that do nothing and merge equal nodes.

    `expansions` replaces any op in the caller's own way; one that returns its node leaves it as it is.
    """
    own = expansions or {}
    done: dict[Tensor, Tensor] = {}
    known: dict[Hashable, Tensor] = {}

    def visit(node: Tensor) -> Tensor:
        op = node.op
        if op is input_ or op is variable:
            return node
        key = (op, node.inputs, *map(hashable_attr, node.attrs.values()))
        result = known.get(key)
        if result is None:
            if op in own:
                result = own[op](node)
            else:
                result = expand(node) if op.composite and op not in keep else _simplified(node)
            if result is not node:
                (result,) = run([result])
            known[key] = done[result] = result
        return result

    def run(roots: Sequence[Tensor]) -> list[Tensor]:
        for node in topological(roots, done):
            done[node] = visit(node.with_inputs([done[x] for x in node.inputs]))
        return [done[root] for root in roots]

    return run(outputs)
