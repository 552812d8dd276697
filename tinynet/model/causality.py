"""Checking that a model never looks ahead in time, so that it can run on a sequence chunk by chunk.

Input: a traced model, all of whose inputs have time as their last axis.
Output: its inference graph, in which the ops that depend on the inputs are primitives, and each one's time axis.
Invariant: a step of an output depends only on the inputs up to that step, and only scans and convolutions look back.
Method: a forward dataflow analysis, during the expansion of composites.
"""

import enum
import math
from collections.abc import Sequence
from typing import TypeAlias

from tinynet.ir.geometry import Axis, window_extent
from tinynet.ir.rewrite import Match, OpsWhere, Rule, apply_rules, expand
from tinynet.ir.tensor import Tensor, topological
from tinynet.layers.tracing import layer_output
from tinynet.ops.attention import attention
from tinynet.ops.convolution import gather, scatter
from tinynet.ops.indexing import take_rows
from tinynet.ops.integer import quantize
from tinynet.ops.movement import axis_index, concat, embed, extract, index, reshape, transpose
from tinynet.ops.pointwise import POINTWISE, broadcast
from tinynet.ops.pooling import window_max
from tinynet.ops.reductions import REDUCTIONS
from tinynet.ops.scan import SCAN_OPS, scan_final, scan_loop, scan_sequence, scan_state
from tinynet.passes.resolve_modes import pin_mode

LAST_AXIS = -1


class Timeless(enum.Enum):
    """The kinds of tensor that depend on the sequence but have no time axis."""

    IN_CELL = enum.auto()  # a value within one step of a scan
    LATEST = enum.auto()  # a value as of the last step so far, such as a final state


Timing: TypeAlias = int | Timeless  # a time axis counts from the end


class _NotStreamable(Exception):
    """Its argument completes a sentence about the layer."""


_ACROSS_STEPS = "moves or combines values across time steps"


def _scan_timing(node: Tensor, timings: Sequence[Timing | None]) -> Timing:
    """The timing of one of a scan's ops. `timings` has its inputs', with None where the sequence has no effect."""
    if node.op is scan_loop and node.attrs["reverse"]:
        raise _NotStreamable("looks ahead, since it also runs backwards in time")
    if node.op in (scan_sequence, scan_final):
        return LAST_AXIS if node.op is scan_sequence else Timeless.LATEST
    if node.op is scan_state and timings[0] is not None:
        raise _NotStreamable("takes its initial state from the inputs, but a stream carries the state itself")
    if node.op is not scan_state and (timings[0] != LAST_AXIS or set(timings[1:]) - {None, Timeless.IN_CELL}):
        raise _NotStreamable("scans something other than the steps of the input, such as a mask made from lengths")
    return Timeless.IN_CELL


def _check_window(node: Tensor, axis: Axis) -> None:
    """A window may reach back, and forwards to the end of its own stride."""
    ahead = window_extent(axis.kernel, axis.dilation) - axis.offset - axis.stride
    if ahead > 0:
        advice = '; give it padding="causal"' if node.op is gather else ""
        raise _NotStreamable(f"looks {ahead} step{'s' * (ahead > 1)} ahead{advice}")
    if axis.wide % axis.stride:
        raise _NotStreamable(f"has a stride of {axis.stride}, so it needs a multiple of that many steps at a time")
    if axis.wide != axis.narrow * axis.stride or axis.offset < 0 or (axis.offset and node.op is not gather):
        raise _NotStreamable("pads the sequence in a way that chunks cannot reproduce")


def _takes_last_step(node: Tensor) -> bool:
    """Whether a node is x[..., -1]."""
    return node.op is index and tuple(node.attrs["items"][len(node.inputs[0].shape) - 1 :]) == (-1,)


def _reshaped_axis(old: Sequence[int], new: Sequence[int], axis: int) -> int:
    """Where a reshape leaves the time axis: at an axis of the same size, with as many elements ahead of it."""
    before = math.prod(old[:axis])
    kept = [a for a in range(-len(new), 0) if new[a] == old[axis] and math.prod(new[:a]) == before]
    if not kept:
        raise _NotStreamable(_ACROSS_STEPS)
    return axis if axis in kept else kept[-1]


def _time_axis(node: Tensor, axis: int, fixed_inputs: Sequence[Tensor]) -> int:
    """The time axis of a primitive, whose inputs all have theirs at `axis`, except the `fixed_inputs`.

    Those do not depend on the sequence, as weights and constants do not.
    """
    op, x = node.op, node.inputs[0]
    from_start = len(x.shape) + axis
    if op in POINTWISE or op is quantize:
        sources = (other.inputs[0] if other.op is broadcast else other for other in fixed_inputs)
        if any(other.shape[axis:][:1] > (1,) and len(other.shape) >= -axis for other in sources):
            raise _NotStreamable("depends on each step's position in the whole sequence")
        return axis
    if op in (gather, scatter, window_max) and from_start > 0 and axis == LAST_AXIS:
        _check_window(node, node.attrs["geometry"].axes[axis])
        return axis
    if op is take_rows and fixed_inputs and axis == LAST_AXIS:  # ids give the rows, and a table the columns
        return axis - 1 if fixed_inputs[0] is x else axis
    if op is reshape:
        return _reshaped_axis(x.shape, node.shape, axis)
    if op is transpose:
        return list(node.attrs["axes"]).index(from_start) - len(x.shape)
    if op in (extract, embed) and node.attrs["ranges"][axis] == range(max(x.shape[axis], node.shape[axis])):
        return axis
    if op in REDUCTIONS and node.batched and from_start not in node.attrs["axes"]:
        return axis
    if op is concat and axis_index(node.attrs["axis"], node) != from_start and not fixed_inputs:
        return axis
    raise _NotStreamable(_ACROSS_STEPS)


class CausalGraph:
    """A model's inference `outputs`, with the `timings` of all tensors that depend on the `inputs`.

    Making it raises a ValueError that names the first layer which cannot be streamed.
    """

    def __init__(self, inputs: Sequence[Tensor], traced: Sequence[Tensor]) -> None:
        self.timings: dict[Tensor, Timing] = dict.fromkeys(inputs, LAST_AXIS)
        self._nodes = topological(traced)
        self._current = inputs[0]  # the traced node whose expansion is being visited
        pinned = dict(zip(self._nodes, pin_mode(self._nodes, inputs, training=False), strict=True))
        self._traced = {new: old for old, new in reversed(pinned.items())}
        outputs = [pinned[y] for y in traced]
        rule = Rule("follow_time", OpsWhere(lambda _: True), self._visit)
        try:
            self.outputs = apply_rules("causality", outputs, [rule], fixpoint=True, merge_equal=True)
        except _NotStreamable as error:
            raise ValueError(f"cannot stream this model: {self._culprit()} {error}") from None

    def _culprit(self) -> str:
        """The innermost layer whose call contains the current node. Inner layers' marks come before outer ones'."""
        for mark in (node for node in self._nodes if node.op is layer_output):
            call = mark.attrs["call"]
            if self._current in set(topological([mark], set(call.inputs))):
                return str(call.layer.label)
        return f"the op {self._current.op.name}"

    def _visit(self, match: Match) -> Tensor:
        node = match.node
        self._current = self._traced.get(match.original, self._current)
        timings = [self.timings.get(x) for x in node.inputs]
        found = {timing for timing in timings if timing is not None}
        if node.op is attention and any(isinstance(timing, int) for timing in timings[1:]):
            raise _NotStreamable(
                "attends to other steps, which a stream does not keep; call predict on a window instead"
            )
        if _takes_last_step(node) and timings[0] == LAST_AXIS:
            self.timings[node] = Timeless.LATEST
        elif node.op.composite and found:
            return expand(node)
        elif node.op in SCAN_OPS:
            self.timings[node] = _scan_timing(node, timings)
        elif len(found) > 1:
            raise _NotStreamable(_ACROSS_STEPS)
        elif found:
            timing, fixed = found.pop(), [x for x in node.inputs if x not in self.timings]
            self.timings[node] = _time_axis(node, timing, fixed) if isinstance(timing, int) else timing
        return node
