"""Automatic differentiation.

Input: a loss, in a graph whose modes are resolved, and the variables or inputs to differentiate it by.
Output: their gradients, as further nodes of the same graph. Back ends therefore need no code for a backward pass.
Invariant: a gradient has the shape of its tensor, and is batched exactly if that is. It is zero where a variable's
mask holds the variable at zero.
Method: reverse-mode differentiation by graph transformation, with one vector-Jacobian product for each op.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from tinynet.ir.tensor import Tensor, as_tensor, composite, topological
from tinynet.ir.variable import Variable
from tinynet.ir.verify import report_pass
from tinynet.ops.convolution import gather, scatter, weight_gradient
from tinynet.ops.movement import extract, reshape
from tinynet.ops.pointwise import POINTWISE, broadcast_like
from tinynet.ops.pooling import window_max, window_place
from tinynet.ops.reductions import reduce_max, reduce_sum
from tinynet.ops.scan import scan_final, scan_sequence
from tinynet.passes.deferred_gradients import deferred_gradients, shared_pass
from tinynet.passes.lower import DEFERRED_OPS, lower_for_gradients
from tinynet.passes.scan_gradient import scan_gradients
from tinynet.passes.slice_gradients import SliceGradient, sum_slice_gradients

# Primitives, by the names under which users know them.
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


def _unbroadcast(gradient: Tensor, x: Tensor) -> Tensor:
    """Sum a gradient over the axes, including the batch, along which `x` was broadcast."""
    aligned_shape = (1,) * (len(gradient.shape) - len(x.shape)) + x.shape
    axes = tuple(axis for axis, size in enumerate(gradient.shape) if size != aligned_shape[axis])
    over_batch = gradient.batched and not x.batched
    if axes or over_batch:
        gradient = reduce_sum(gradient, axes=axes, batch=over_batch)
    return gradient if gradient.shape == x.shape else reshape(gradient, shape=x.shape)


def _apply_mask(gradient: Tensor, x: Tensor) -> Tensor:
    """Zero a gradient where the mask of variable `x` holds it at zero."""
    if not isinstance(x, Variable) or x.mask is None:
        return gradient
    if gradient.op is weight_gradient and gradient.attrs["geometry"].table:
        return gradient  # the connection table has done so already
    return gradient * x.mask


def _dependents(nodes: Sequence[Tensor], sources: Sequence[Tensor]) -> set[Tensor]:
    """`sources`, and those of the topologically ordered `nodes` that depend on them (activity analysis)."""
    active = set(sources)
    for node in nodes:
        if not active.isdisjoint(node.inputs):
            active.add(node)
    return active


def gradients(loss: Tensor, sources: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of the sum of `loss` for each source, or None for a source that has no influence on it.

    The sources are leaves. `ops.grad` also takes intermediate tensors.
    """
    (loss,) = lower_for_gradients([loss])
    nodes = topological([loss])
    active = _dependents(nodes, sources)
    adjoints = {loss: broadcast_like(as_tensor(1.0), loss)}
    # The gradients of a tensor's slices wait until all are known, since they are much cheaper to add up together.
    pending_slices: defaultdict[Tensor, list[SliceGradient]] = defaultdict(list)
    # Those of a scan's results wait too, since one backward loop serves them all.
    pending_scans: defaultdict[Tensor, dict[Tensor, Tensor]] = defaultdict(dict)
    # And so do those of nodes that share a backward pass, until the earliest of them.
    pending_passes: defaultdict[Hashable, dict[Tensor, Tensor]] = defaultdict(dict)
    earliest = {shared_pass(node): node for node in reversed(nodes) if node.op in DEFERRED_OPS}

    def accumulate(x: Tensor, gradient: Tensor, op_name: str) -> None:
        gradient = _apply_mask(gradient, x)
        adjoints[x] = gradient_of(adjoints[x] + gradient if x in adjoints else gradient, op=op_name)

    for node in reversed(nodes):
        if node in pending_slices:
            accumulate(node, sum_slice_gradients(pending_slices.pop(node), node.shape), "a slice")
        if node in pending_scans:
            for x, total in scan_gradients(node, pending_scans.pop(node), active, gradients):
                accumulate(x, _unbroadcast(total, x), "scan")
        if node.op in DEFERRED_OPS:
            key = shared_pass(node)
            if node in adjoints and node in active:
                pending_passes[key][node] = adjoints[node]
            if node is earliest[key] and key in pending_passes:
                for x, total in deferred_gradients(pending_passes.pop(key), active, gradients):
                    accumulate(x, total, node.op.name)
            continue
        if not node.inputs or node not in adjoints or node not in active:
            continue
        if node.op in (scan_sequence, scan_final):
            pending_scans[node.inputs[0]][node] = adjoints[node]
            continue
        if node.op is extract:
            pending_slices[node.inputs[0]].append(SliceGradient(adjoints[node], node.attrs["ranges"]))
            continue
        if node.op.gradient is None:
            raise ValueError(f"{node.op.name} has no gradient, so nothing before it can be trained")
        for x, gradient in zip(node.inputs, node.op.gradient(node, adjoints[node]), strict=True):
            if gradient is not None and x in active:
                gradient = _unbroadcast(gradient, x) if node.op in POINTWISE else broadcast_like(gradient, x)
                accumulate(x, gradient, _public_name(node))
    report_pass("autodiff", [adjoints[source] for source in sources if source in adjoints])
    return [adjoints.get(source) for source in sources]
