"""Reverse-mode differentiation: gradients are more ops in the same graph."""

from collections import defaultdict
from collections.abc import Sequence

from tinynet.ir.tensor import OPS, Tensor, as_tensor, composite, topological
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import gather, scatter, weight_gradient
from tinynet.ops.movement import extract, reshape
from tinynet.ops.pointwise import POINTWISE, broadcast_like
from tinynet.ops.pooling import window_max, window_place
from tinynet.ops.reductions import reduce_max, reduce_sum
from tinynet.passes.lower import lower
from tinynet.passes.slice_gradients import Piece, joined

# Primitives, by the names that users know them under.
_PUBLIC_NAMES = {
    gather: "conv",
    scatter: "deconv",
    window_max: "max_pool",
    window_place: "max_unpool",
    reduce_max: "max",
    reduce_sum: "sum",
}


@composite
def gradient_of(gradient: Tensor, *, op: str) -> Tensor:
    """`gradient`, labelled with the op whose rule gave it, so that an error can name that op."""
    return gradient


def _public_name(node: Tensor) -> str:
    if node.op is gather and not node.attrs["geometry"].axes:
        return "dense"
    return _PUBLIC_NAMES.get(node.op, node.op.name)


def _fitted(gradient: Tensor, x: Tensor) -> Tensor:
    """Sum away the axes along which `x` was broadcast."""
    shape = (1,) * (len(gradient.shape) - len(x.shape)) + x.shape
    axes = tuple(axis for axis, size in enumerate(gradient.shape) if size != shape[axis])
    batch = gradient.batched and not x.batched
    if axes or batch:
        gradient = reduce_sum(gradient, axes=axes, batch=batch)
    return gradient if gradient.shape == x.shape else reshape(gradient, shape=x.shape)


def _masked(gradient: Tensor, x: Tensor) -> Tensor:
    """Zero where a variable's mask holds it at zero, as the gradient through a connection table already is."""
    if not isinstance(x, Variable) or x.mask is None:
        return gradient
    return gradient if gradient.op is weight_gradient and gradient.attrs["geometry"].table else gradient * x.mask


def gradients(loss: Tensor, sources: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of the sum of `loss` for each source (a variable or an input); None where it has no influence."""
    (loss,) = lower([loss], keep={op for op in OPS.values() if op.gradient})
    nodes = topological([loss])
    active = set(sources)
    for node in nodes:
        if not active.isdisjoint(node.inputs):
            active.add(node)
    found = {loss: broadcast_like(as_tensor(1.0), loss)}
    slices: defaultdict[Tensor, list[Piece]] = defaultdict(list)

    def add(x: Tensor, gradient: Tensor, name: str) -> None:
        gradient = _masked(gradient, x)
        found[x] = gradient_of(found[x] + gradient if x in found else gradient, op=name)

    for node in reversed(nodes):
        if node in slices:
            add(node, joined(slices.pop(node), node.shape), "a slice")
        if not node.inputs or node not in found or node not in active:
            continue
        if node.op is extract:
            slices[node.inputs[0]].append(Piece(found[node], node.attrs["ranges"]))
            continue
        if node.op.gradient is None:
            raise ValueError(f"{node.op.name} has no gradient, so nothing before it can be trained")
        for x, gradient in zip(node.inputs, node.op.gradient(node, found[node]), strict=True):
            if gradient is not None and x in active:
                gradient = _fitted(gradient, x) if node.op in POINTWISE else broadcast_like(gradient, x)
                add(x, gradient, _public_name(node))
    return [found.get(source) for source in sources]
