"""Depthwise and pointwise layers that are fused with the batch norms next to them: native/cpu/kernels/separable.h.

Input: the forward or the backward pass of such a layer, on blocks of several samples.
Output: one call, and calls in the next stage that add its partial sums.
Invariant: the call reads each tensor once, and writes only those that a later stage needs.
Method: kernel fusion. Batch norm and ReLU become the layer's prologue, and the statistics its epilogue, which also
holds for their gradients. A depthwise layer is a list of stencils, each for a stride phase and a few of its taps. A
pointwise layer takes a *band* at a time, which is a run of cells in every channel.
"""

import itertools
import math
from typing import NamedTuple, TypeAlias

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.buffers import CACHE_LINE_WORDS
from tinynet.backends.cpu.conv.indirection import AxisPlan, TapShifts, valid_positions
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.fused_ops import ClampGradient, Normalization
from tinynet.backends.cpu.kernels.batch_norm import PartialMoments
from tinynet.backends.cpu.kernels.elementwise import emit_batch_sums
from tinynet.backends.cpu.layout import Layout
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import DeferredArray, Fields, PlanBuilder
from tinynet.ir.tensor import Tensor
from tinynet.passes.fusion import FusedKernel, Kernel

_MIN_CELLS = 16  # in a smaller image, the sums of each channel cost more than its cells
_MIN_BAND_VECTORS = 32  # in a shorter band, summing the lanes of the weight gradient's tiles would cost too much
_COPIES_OF_BAND = 5  # in the backward pass: two tensors, their next bands and the scratch space
_MAX_PADDED_PLANE = 4  # a depthwise layer's padded copy of a channel has at most so many times the image's cells


class NormGradient(NamedTuple):
    """The gradient of the batch norm after a layer: incoming·gain + `correction`.

    The correction is (y − mean)·scale + shift for the layer's output y. `sums` may hold the gradient's sum for each
    channel, which is the gradient of the layer's bias.
    """

    kernel: FusedKernel
    correction: Normalization
    incoming: Tensor
    gain: Tensor
    sums: list[Tensor]


class ForwardPass(NamedTuple):
    """A linear op, with the batch norm that makes its input and the statistics of its result, if it has those."""

    linear: Tensor
    conv: ConvProblem
    norm: Normalization | None
    moments: list[Tensor]

    @property
    def x(self) -> Tensor:
        return self.linear.inputs[0]

    @property
    def kernels(self) -> list[Kernel]:
        return [self.linear, *self.moments]

    @property
    def reads(self) -> list[Tensor]:
        x, *weights = self.linear.inputs
        return [*(self.norm.tensors if self.norm else [x]), *weights]

    @property
    def writes(self) -> list[Tensor]:
        return [self.linear, *self.moments]


class BackwardPass(NamedTuple):
    """Both gradients of a layer with input `x`, with the gradients of the batch norm after it and the ReLU before."""

    d_weights: Tensor
    dx: Tensor
    conv: ConvProblem  # of `dx`
    x: Tensor
    dy: Tensor
    norm: Normalization | None  # that makes `x`
    after: NormGradient | None
    before: ClampGradient | None

    @property
    def kernels(self) -> list[Kernel]:
        return [self.dx, self.d_weights, *(part.kernel for part in (self.after, self.before) if part)]

    @property
    def reads(self) -> list[Tensor]:
        gradient = self.after.kernel.loads if self.after else [self.dy]
        return [*(self.norm.tensors if self.norm else [self.x]), *gradient, self.dx.inputs[1]]

    @property
    def sums(self) -> dict[str, Tensor]:
        """The sums over the batch, by their fields in SeparableArgs."""
        sums = {"d_weights": self.d_weights}
        if self.after:
            sums.update(zip(["d_bias"], self.after.sums, strict=False))
        if self.before:
            sums.update(zip(["dx_sums", "dx_products"], self.before.sums, strict=True))
        return sums

    @property
    def writes(self) -> list[Tensor]:
        return [self.before.result if self.before else self.dx, *self.sums.values()]


SeparablePass: TypeAlias = ForwardPass | BackwardPass


class _Phase(NamedTuple):
    """The output cells of one axis that have the same taps."""

    first_output: int
    outputs: int
    taps: TapShifts  # each with the input cell that it meets at the first output, which may be padding


def _phases(axis: AxisPlan) -> list[_Phase]:
    """The stride phases of an axis that have any outputs."""
    phases = []
    for region in axis.unbounded:
        for first_tap, out_shift in region.phases:
            if positions := valid_positions(out_shift, axis.out_step, axis.out_size):
                taps = [(first_tap + tap, positions.start * axis.in_step + shift) for tap, shift in region.taps]
                phases.append(_Phase(positions.start * axis.out_step + out_shift, len(positions), taps))
    return phases


def _padded_cells(axis: AxisPlan) -> range:
    """The input's cells along an axis, with all the padding that its taps meet."""
    firsts = [(cell, phase.outputs) for phase in _phases(axis) for _, cell in phase.taps]
    last = max((cell + (count - 1) * axis.in_step for cell, count in firsts), default=0)
    return range(min([0, *(cell for cell, _ in firsts)]), max(axis.in_size, last + 1))


def _band_vectors(target: Target, conv: ConvProblem) -> float:
    """The vectors of each channel that a pointwise layer can take at a time, within L2."""
    return target.machine.l2_words / (_COPIES_OF_BAND * (conv.inputs + conv.outputs) * target.simd_width)


def has_kernel(target: Target, conv: ConvProblem) -> bool:
    """Whether a linear op is depthwise, or pointwise with so few channels that memory limits its speed."""
    input_cells = conv.y.in_size * conv.x.in_size
    if conv.connections is not None or max(input_cells, conv.output_cells) < _MIN_CELLS:
        return False
    if conv.groups > 1:
        plane = len(_padded_cells(conv.y)) * len(_padded_cells(conv.x))
        return conv.inputs == conv.outputs == 1 and plane <= _MAX_PADDED_PLANE * max(input_cells, conv.output_cells)
    return conv.is_pointwise and _band_vectors(target, conv) * target.machine.max_band_l2_multiple >= _MIN_BAND_VECTORS


def _stencil_fields(builder: PlanBuilder, conv: ConvProblem) -> Fields:
    """The plane and the stencils of a depthwise op, with the scratch space for the former."""
    (y, x), width, lanes = (conv.y, conv.x), builder.simd_width, builder.lanes
    rows, columns = _padded_cells(y), _padded_cells(x)
    row_stride = len(columns) * width

    def in_plane(row: int, column: int) -> int:
        return (row - rows.start) * row_stride + (column - columns.start) * width

    stencils = []
    for vertical, horizontal in itertools.product(_phases(y), _phases(x)):
        pairs = itertools.product(vertical.taps, horizontal.taps)
        taps = [(i * x.kernel + j, in_plane(row, column)) for (i, row), (j, column) in pairs]
        parts = max(1, ceil_div(len(taps), lib.MAX_STENCIL_TAPS))
        for part in range(parts):
            own = taps[len(taps) * part // parts : len(taps) * (part + 1) // parts]
            stencil = {
                "first_result": (vertical.first_output * x.out_size + horizontal.first_output) * lanes,
                "rows": vertical.outputs,
                "columns": horizontal.outputs,
                "tap_count": len(own),
                "taps": [tap for tap, _ in own],
                "offsets": [offset for _, offset in own],
                "is_first": part == 0,
                "is_last": part == parts - 1,
            }
            stencils.append(stencil)
    words = len(rows) * row_stride
    return {
        "taps": conv.taps,
        "plane": (y.in_size, x.in_size, in_plane(0, 0), row_stride, words),
        "steps": (x.in_step * width, y.in_step * row_stride, x.out_step * lanes, y.out_step * x.out_size * lanes),
        "stencils": DeferredArray("Stencil[]", stencils),
        "stencil_count": len(stencils),
        "scratch": builder.scratch(words),
    }


class _Call:
    """The call for one pass, while its operands are added."""

    def __init__(self, layout: Layout, conv: ConvProblem, x: Tensor, y: Tensor, cycles: float) -> None:
        """`x` and `y` are the layer's input and output, of which only the shapes are used."""
        self._layout, self._is_depthwise = layout, conv.groups > 1
        builder = self._builder = layout.builder
        inputs, outputs = x.shape[0], y.shape[0]
        self.fields: Fields = {
            "inputs": inputs,
            "outputs": outputs,
            "x_cells": x.size // inputs,
            "y_cells": y.size // outputs,
        }
        if self._is_depthwise:
            self.fields |= _stencil_fields(builder, conv)
            self.shards = builder.shards(cycles, pieces=inputs)
        else:
            cells, vectors = conv.output_cells, conv.output_cells * builder.lanes // builder.simd_width
            band = max(_MIN_BAND_VECTORS, _band_vectors(builder.target, conv))
            self.shards = min(cells, builder.shards(cycles, pieces=vectors / band))
            bands = min(cells, self.shards * max(1, round(vectors / band / self.shards)))
            # An odd number of cache lines spreads the channels over the sets of the cache.
            cache_lines = ceil_div(ceil_div(cells, bands) * builder.lanes, CACHE_LINE_WORDS)
            stride = (cache_lines | 1) * CACHE_LINE_WORDS
            scratch = builder.scratch((round_up(inputs, lib.POINTWISE_INPUT_MULTIPLE) + outputs) * stride)
            self.fields |= {"bands": bands, "band_stride": stride, "scratch": scratch}
        self.partials = 1 if self._is_depthwise else self.shards  # of each sum, for each thread group

    def read(self, **tensors: Tensor) -> None:
        """Add operands under the names of their fields. A batched one is a ChannelsRef, and any other a Ref."""
        for name, x in tensors.items():
            view = self._layout.view(x)
            ref = self._builder.read(view.start)
            self.fields[name] = (ref, view.stride) if x.batched else ref

    def write(self, name: str, y: Tensor) -> None:
        view = self._layout.view(y)
        self.fields[name] = self._builder.write(view.start), view.stride

    def read_normalized(self, name: str, norm: Normalization) -> None:
        """Add the input of a batch norm as the field `name`, with the norm's vectors."""
        self.read(**{name: norm.x})
        self.fields[f"{name}_norm"] = [self._builder.read(self._layout.start(vector)) for vector in norm.tensors[1:]]

    def read_input(self, x: Tensor, norm: Normalization | None) -> None:
        """Add the layer's input or, if the kernel computes that from a batch norm, the norm's operands."""
        if norm:
            self.read_normalized("x", norm)
        else:
            self.read(x=x)
        self.fields["low"], self.fields["high"] = norm.bounds if norm else (-math.inf, math.inf)

    def emit(self, remark: str) -> None:
        kernel = lib.KERNEL_DEPTHWISE if self._is_depthwise else lib.KERNEL_POINTWISE
        self._builder.call(kernel, self.fields, self.shards, remark=remark)


def _emit_forward(layout: Layout, fused: ForwardPass, cycles: float) -> None:
    y, (x, weights, *bias) = fused.linear, fused.linear.inputs
    call = _Call(layout, fused.conv, x, y, cycles)
    call.read_input(x, fused.norm)
    call.read(weights=weights, **dict(zip(["bias"], bias, strict=False)))
    call.write("y", y)
    moments = PartialMoments(layout, y, call.partials) if fused.moments else None
    if moments:
        call.fields["moments"] = moments.write()
    call.emit("forward, with batch norm")
    if moments:
        moments.merge(fused.moments)


def _emit_backward(layout: Layout, fused: BackwardPass, cycles: float, unchecked: set[Tensor]) -> None:
    builder, call = layout.builder, _Call(layout, fused.conv, fused.x, fused.dy, cycles)
    call.read_input(fused.x, fused.norm)
    call.read(weights=fused.dx.inputs[1], dy=fused.after.incoming if fused.after else fused.dy)
    if fused.after:
        call.read(gain=fused.after.gain)
        call.read_normalized("y", fused.after.correction)
    call.write("dx", fused.writes[0])
    for name, y in fused.sums.items():
        call.fields[name] = builder.write_partials(layout.start(y), y.size, call.partials)
    call.emit("backward, with batch norm")
    emit_batch_sums(layout, fused.sums.values(), call.partials, unchecked)


def emit_separable(layout: Layout, fused: SeparablePass, cycles: float, unchecked: set[Tensor]) -> None:
    """Compute a pass that takes about `cycles`. Its sums that are in `unchecked` are checked, and leave that set."""
    if isinstance(fused, ForwardPass):
        _emit_forward(layout, fused, cycles)
    else:
        _emit_backward(layout, fused, cycles, unchecked)
