"""Emitting the calls of a program for one partition.

Input: a `ProgramAnalysis`, a `Partition`, a block count and perhaps a `Remainder`.
Output: a `PlanBuilder` that holds all the calls.
Invariant: a kernel reads a sum over the batch only in a stage after the one that accumulates it, and variables are
written only in the commit stage, after every check.
Method: as-soon-as-possible list scheduling into stages, which makes each block pass through as many kernels as it can
while it is in cache (depth-first execution). Buffers are reused in place, and batch norm is rematerialized.
With a remainder, each batched kernel is emitted a second time, for blocks of one sample.
"""

import copy
from collections import Counter
from collections.abc import Iterable
from functools import partial

from tinynet._cpu import lib
from tinynet.backends.cpu.buffers import FIRST_STAGE, SETUP_STAGE, Stage
from tinynet.backends.cpu.conv.forward import emit_linear, linear_operands
from tinynet.backends.cpu.conv.gemv import emit_gemv
from tinynet.backends.cpu.conv.matrix_product import emit_matrix_product
from tinynet.backends.cpu.conv.nchwc_views import from_nchwc
from tinynet.backends.cpu.conv.neighbours import FusedLayer
from tinynet.backends.cpu.conv.packed_gemm import PackedProduct, emit_fused_update
from tinynet.backends.cpu.conv.pooling import POOLING_UKERNELS, emit_pooling
from tinynet.backends.cpu.conv.separable import BackwardPass, SeparablePass, emit_separable
from tinynet.backends.cpu.conv.weight_gradient import emit_weight_gradient
from tinynet.backends.cpu.fused_ops import fused_linear, fused_result, pack_words
from tinynet.backends.cpu.kernels.attention import emit_attention, fused_attention, fused_attention_gradient
from tinynet.backends.cpu.kernels.augmentation import emit_roll, emit_warp
from tinynet.backends.cpu.kernels.batch_norm import MOMENTS, emit_moments
from tinynet.backends.cpu.kernels.copy import (
    emit_move,
    emit_pack_input,
    emit_quantize,
    emit_quantize_input,
    emit_random,
    emit_unpack_output,
)
from tinynet.backends.cpu.kernels.elementwise import emit_elementwise, emit_reduce_partials
from tinynet.backends.cpu.kernels.layer_norm import emit_layer_norm, fused_layer_norm, fused_layer_norm_gradient
from tinynet.backends.cpu.kernels.recurrence import emit_recurrence, fused_recurrence, fused_recurrence_gradient
from tinynet.backends.cpu.kernels.rows import emit_rows
from tinynet.backends.cpu.layout import Layout
from tinynet.backends.cpu.machine import Partition, Remainder
from tinynet.backends.cpu.plan_builder import PlanBuilder
from tinynet.backends.cpu.planning.analysis import ProgramAnalysis, is_batched
from tinynet.backends.cpu.planning.fuse_neighbours import fused_layers
from tinynet.backends.cpu.planning.loops import emit_loop
from tinynet.backends.cpu.planning.nchwc_kernels import emit_in_nchwc
from tinynet.backends.cpu.workspace import FIRST_ARRAY_BASE
from tinynet.ir.tensor import Tensor
from tinynet.ops.augmentation import roll_batch
from tinynet.ops.convolution import weight_gradient
from tinynet.ops.indexing import add_rows, take_rows
from tinynet.ops.modes import hashed
from tinynet.ops.movement import MOVES, storage
from tinynet.ops.pooling import window_place
from tinynet.ops.products import matrix_product
from tinynet.ops.reductions import batch_size
from tinynet.ops.warping import warp
from tinynet.passes.fusion import FusedKernel, Kernel, reads, writes
from tinynet.passes.loops import loop, loop_result


class Emitter:
    """Fills `builder` with the calls of one plan."""

    def __init__(
        self, analysis: ProgramAnalysis, partition: Partition, blocks: int, remainder: Remainder | None = None
    ) -> None:
        """The plan serves up to `blocks` blocks and then the `remainder` or, with 0, any number of independent ones."""
        program, schedule = analysis.program, analysis.schedule
        self.builder = PlanBuilder(analysis.target, partition, blocks)
        self._analysis = analysis
        self._layout = Layout(self.builder, program.nodes, schedule.homes)
        self._unchecked = {storage(x) for x in program.checked}
        self._pending_inputs = {x: base for base, x in enumerate(program.inputs, FIRST_ARRAY_BASE)}
        self._whole_batch = set(analysis.whole_batch_ops(partition, blocks))
        self._ready_in: dict[Tensor, Stage] = {}  # the first stage that can read a tensor
        self._computed_in: dict[Tensor, Stage] = {}  # the stage that last computed it
        self._deferred: dict[FusedKernel, tuple[Tensor, PackedProduct]] = {}  # gradients, by their updates
        self._reads_left = Counter(storage(x) for kernel in schedule.compute for x in reads(kernel))
        # Outputs are read at the end, and a batch norm's input whenever its result is rematerialized.
        self._reads_left.update(map(storage, [*program.outputs, *analysis.moments]))
        self._fused_layers = fused_layers(analysis, partition.lanes)
        # With a remainder, a sum is checked once both its parts have been added.
        self._checked_totals = self._unchecked & analysis.batch_sums if remainder else set()
        self._unchecked -= self._checked_totals
        self._remainder = self._for_remainder(remainder) if remainder else None

    def _for_remainder(self, remainder: Remainder) -> "Emitter":
        """An emitter that adds to the same plan, and shares `_ready_in`, so that it keeps to the same stages."""
        other = copy.copy(self)
        other.builder = self.builder.for_remainder(remainder)
        other._layout = self._layout.for_remainder(other.builder, self._analysis.batch_sums)
        other._unchecked = {x for x in self._unchecked if x.batched}
        other._pending_inputs, other._reads_left = self._pending_inputs.copy(), self._reads_left.copy()
        other._computed_in, other._whole_batch, other._fused_layers = {}, set(), {}
        return other

    def emit_program(self) -> Stage:
        """Emit every call, and return the commit stage."""
        schedule, builder = self._analysis.schedule, self.builder
        builder.stage = SETUP_STAGE
        for kernel in schedule.setup:
            self._emit(kernel)
        for kernel in schedule.compute:
            if self._remainder and is_batched(kernel):
                self._emit_with_remainder(kernel, self._remainder)
            else:
                self._emit_as_soon_as_possible(kernel)
        self._emit_outputs_and_checks()
        if self._remainder:
            self._remainder._emit_outputs_and_checks()
        # An output or a check may lie one stage after the last tensor is ready, so this leaves room for that.
        last_ready = max(self._ready_in.values(), default=FIRST_STAGE)
        builder.stage = commit_stage = Stage(last_ready.number + 2, batched=False)
        for kernel in schedule.commit:
            self._emit(kernel)
        builder.fuse_chains()
        return commit_stage

    def _emit_with_remainder(self, kernel: Kernel, remainder: "Emitter") -> None:
        """Emit a batched kernel for both parts of the batch, and add up their sums."""
        self._emit_as_soon_as_possible(kernel)
        remainder._emit_as_soon_as_possible(kernel)
        for y in filter(self._analysis.batch_sums.__contains__, writes(kernel)):
            total, part, stage = self._layout.start(y), remainder._layout.start(y), self._ready_in[y]
            check = y in self._checked_totals
            emit_reduce_partials(self.builder, total, y.size, 0, check_finite=check, stage=stage, remainder=part)
            remainder._layout.place(y, total)

    def _emit_outputs_and_checks(self) -> None:
        program, builder = self._analysis.program, self.builder
        for base, y in enumerate(program.outputs, FIRST_ARRAY_BASE + len(program.inputs)):
            if y.batched or not builder.is_remainder:
                self._enter_stage([storage(y)], y.batched)
                builder.origin = y
                emit_unpack_output(self._layout, y, base)
        for x in map(storage, program.checked):
            if x in self._unchecked:
                self._emit_check(x)

    def _emit(self, kernel: Kernel) -> None:
        """Emit a kernel's calls into the current stage."""
        self.builder.origin = kernel
        self._emit_calls(self._analysis, kernel, self._layout)

    def _emit_calls(self, analysis: ProgramAnalysis, kernel: Kernel, layout: Layout) -> None:
        """Emit a kernel of the program, or of the body of one of its loops."""
        builder = self.builder
        if analysis.works_in_nchwc(kernel, builder.lanes):
            self._emit_in_nchwc(analysis, kernel, layout)
        elif isinstance(kernel, FusedKernel) and kernel in self._deferred:
            emit_fused_update(layout, kernel, analysis.bytecode[kernel], *self._deferred[kernel])
        elif isinstance(kernel, FusedKernel):
            emit_elementwise(layout, kernel, analysis.bytecode[kernel], self._unchecked)
        elif kernel.op is fused_linear and kernel in self._whole_batch:
            emit_gemv(builder, analysis.problems[kernel], linear_operands(layout, kernel), whole_batch=True)
        elif kernel.op is fused_linear:
            vectorization = analysis.linear.vectorization(kernel, builder.lanes, builder.blocks)
            emit_linear(
                layout, kernel, analysis.problems[kernel], vectorization, analysis.linear.has_static_weights(kernel)
            )
        elif kernel.op is weight_gradient:
            self._emit_weight_gradient(analysis, kernel, layout)
        elif kernel.op in POOLING_UKERNELS:
            emit_pooling(layout, kernel, analysis.problems[kernel])
        elif kernel.op is matrix_product:
            emit_matrix_product(layout, kernel)
        elif kernel.op in (fused_recurrence, fused_recurrence_gradient):
            trains = any(reader.op is fused_recurrence_gradient for reader in analysis.uses.consumers(kernel))
            emit_recurrence(layout, kernel, analysis.results(kernel), trains, analysis.has_static_cell(kernel))
        elif kernel.op in (fused_attention, fused_attention_gradient):
            emit_attention(layout, kernel, analysis.results(kernel))
        elif kernel.op in (fused_layer_norm, fused_layer_norm_gradient):
            emit_layer_norm(layout, kernel, analysis.results(kernel))
        elif kernel.op in (take_rows, add_rows):
            emit_rows(layout, kernel)
        elif kernel.op is warp:
            emit_warp(layout, kernel)
        elif kernel.op is roll_batch:
            emit_roll(layout, kernel)
        elif kernel.op in MOVES:
            emit_move(layout, kernel)
        elif kernel.op is pack_words:
            emit_quantize(builder, kernel, layout.view(kernel.inputs[0]), layout.view(kernel))
        elif kernel.op in MOMENTS:
            wanted = analysis.moments[kernel.inputs[0]]
            if kernel is wanted[0]:  # one call computes both the mean and the variance
                emit_moments(layout, kernel.inputs[0], wanted)
        elif kernel.op is hashed:
            emit_random(layout, kernel)
        elif kernel.op is batch_size:
            builder.call(lib.KERNEL_BATCH_SIZE, builder.write(layout.start(kernel)), 1)
        elif kernel.op is loop:
            body, results = analysis.bodies[kernel], analysis.uses.consumers(kernel)
            emit_loop(layout, kernel, results, body, partial(self._emit_calls, body))
        elif kernel.op not in (loop_result, fused_result):  # which their sources have written
            raise RuntimeError(f"the CPU back end has no kernel for {kernel.op.name}")

    def _emit_weight_gradient(self, analysis: ProgramAnalysis, node: Tensor, layout: Layout) -> None:
        """A gradient may be left to its update, unless a loop's other steps or a remainder must be added to it."""
        update = analysis.sole_update(node) if analysis is self._analysis and len(self.builder.parts) == 1 else None
        may_defer = update is not None and update not in self._deferred
        product = emit_weight_gradient(layout, node, analysis.problems[node], self._unchecked, may_defer)
        if update and product:
            self._deferred[update] = node, product

    def _emit_in_nchwc(self, analysis: ProgramAnalysis, kernel: Kernel, layout: Layout) -> None:
        form = analysis.nchwc_forms[kernel]
        if isinstance(kernel, FusedKernel):
            emit_in_nchwc(layout, kernel, form, analysis.bytecode[kernel], True, self._unchecked)
        else:
            detail = analysis.moments[kernel.inputs[0]] if kernel.op in MOMENTS else analysis.problems.get(kernel)
            emit_in_nchwc(layout, kernel, form, detail, analysis.linear.has_static_weights(kernel), self._unchecked)
        for y in filter(analysis.layouts.unpacked.__contains__, writes(kernel)):
            from_nchwc(self.builder, layout.nchwc_results[y], layout.view(y))

    def _emit_as_soon_as_possible(self, kernel: Kernel) -> None:
        sources = [storage(x) for x in reads(kernel)]
        if fused := self._analysis.separable_passes(self.builder.lanes).get(kernel):
            self._emit_separable(fused)
            return
        if layer := self._fused_layers.get(kernel):
            if kernel is layer.kernels[-1]:  # only then are all its operands ready
                self._emit_fused_layer(layer)
            return
        if writes(kernel)[0] in self._analysis.rematerialized:  # the first kernel that reads it will compute it
            self._ready_in[writes(kernel)[0]] = self._earliest_stage(sources, batched=True)
            return
        if isinstance(kernel, Tensor) and self._quantizes_input(kernel):
            self._emit_quantized_input(kernel)
        elif isinstance(kernel, Tensor) and kernel.op is warp and sources[0] in self._pending_inputs:
            self._emit_warped_input(kernel, sources)
        else:
            self._enter_stage(sources, is_batched(kernel))
            self._reads_left.subtract(sources)
            if isinstance(kernel, FusedKernel) and kernel.batched:
                self._reuse_input_buffers(kernel)
            self._emit(kernel)
        self._mark_ready(writes(kernel))

    def _emit_separable(self, fused: SeparablePass) -> None:
        """Emit a pass in place of the first of its kernels."""
        if fused.writes[0] not in self._computed_in:
            self._enter_stage([storage(x) for x in fused.reads], batched=True)
            self._reads_left.subtract(storage(x) for kernel in fused.kernels for x in reads(kernel))
            if isinstance(fused, BackwardPass) and fused.after and not self._reads_left[storage(fused.after.incoming)]:
                # The lines that the pass has just read are in cache, whereas others would be fetched to be written.
                self._layout.try_overwrite_channels(fused.after.incoming, fused.writes[0])
            self.builder.origin = fused.kernels[0]
            cycles = sum(self._analysis.cycles(kernel, self.builder.lanes) for kernel in fused.kernels)
            emit_separable(self._layout, fused, cycles, self._unchecked)
            self._mark_ready(fused.writes)

    def _emit_fused_layer(self, layer: FusedLayer) -> None:
        (node, neighbours), analysis, builder = layer, self._analysis, self.builder
        self._enter_stage([storage(x) for x in layer.reads], batched=True)
        self._reads_left.subtract(storage(x) for kernel in layer.kernels for x in reads(kernel))
        builder.origin = layer.kernels[-1]
        if node.op is weight_gradient:
            emit_weight_gradient(self._layout, node, analysis.problems[node], self._unchecked, neighbours=neighbours)
        else:
            vectorization, static = (
                analysis.linear.vectorization(node, builder.lanes, builder.blocks),
                analysis.linear.has_static_weights(node),
            )
            emit_linear(self._layout, node, analysis.problems[node], vectorization, static, neighbours, self._unchecked)
        self._mark_ready(layer.writes)

    def _mark_ready(self, results: Iterable[Tensor]) -> None:
        stage = self.builder.stage
        for y in results:
            self._computed_in[y] = stage
            self._ready_in[y] = stage.this_or_next(batched=y.batched)

    def _earliest_stage(self, sources: list[Tensor], batched: bool) -> Stage:
        earliest = max((self._ready_in.get(x, FIRST_STAGE) for x in sources), default=FIRST_STAGE)
        return earliest.this_or_next(batched=batched)

    def _enter_stage(self, sources: list[Tensor], batched: bool) -> None:
        """Go to the first stage of the given kind in which `sources` are ready, and make them available there."""
        self.builder.stage = self._earliest_stage(sources, batched)
        self._provide(sources)

    def _provide(self, sources: Iterable[Tensor]) -> None:
        """Compute or pack those of `sources` that the current stage cannot read yet."""
        for x in sources:
            kernel = self._analysis.rematerialized.get(x)
            if kernel is not None and self._computed_in.get(x) != self.builder.stage:
                self._provide(map(storage, reads(kernel)))
                self._layout.forget(x)
                self._emit(kernel)
                self._computed_in[x] = self.builder.stage
            if x in self._pending_inputs:
                self._emit_input(x)

    def _emit_input(self, x: Tensor) -> None:
        """An input is packed just before its first use, so that it is in cache then."""
        if x in self._analysis.dense_inputs:  # every thread of the group will read all of it
            self.builder.make_private(self._layout.start(x))
        self.builder.origin = x
        emit_pack_input(self._layout, x, self._pending_inputs.pop(x), check_finite=x in self._unchecked)
        self._ready_in[x] = self.builder.stage
        self._unchecked.discard(x)

    def _quantizes_input(self, node: Tensor) -> bool:
        """Whether a node quantizes an input as a vector, which then need not be transposed as floats."""
        if node.op is not pack_words or len(node.shape) > 1 or self.builder.lanes == 1:
            return False
        x = storage(node.inputs[0])
        return x in self._pending_inputs and self._reads_left[x] == 1

    def _emit_quantized_input(self, words: Tensor) -> None:
        x = storage(words.inputs[0])
        self._enter_stage([], batched=True)
        self.builder.origin = words
        emit_quantize_input(self._layout, words, self._pending_inputs.pop(x), check_finite=x in self._unchecked)
        self._unchecked.discard(x)

    def _emit_warped_input(self, node: Tensor, sources: list[Tensor]) -> None:
        """Warp an input straight from the caller's array. It is packed only if something else reads it."""
        self._enter_stage(sources[1:], batched=True)
        self._reads_left.subtract(sources)
        self.builder.origin = node
        emit_warp(self._layout, node, self._pending_inputs[sources[0]])

    def _emit_check(self, x: Tensor) -> None:
        """Check a tensor that no call has checked in passing. A batched one is an input, which packing checks."""
        self._enter_stage([x], x.batched)
        if not x.batched:
            builder = self.builder
            builder.origin = x
            emit_reduce_partials(builder, self._layout.start(x), x.size, 0, check_finite=True, stage=builder.stage)

    def _reuse_input_buffers(self, kernel: FusedKernel) -> None:
        """Let outputs overwrite inputs that nothing else will read, which halves what the cache must hold."""
        layout, aliases = self._layout, Counter(map(storage, kernel.loads))
        dead = {x for x in kernel.loads if not self._reads_left[storage(x)] and aliases[storage(x)] == 1}
        dead -= {x for x in dead if x.op is window_place}  # which a chain then need not hold whole
        in_nchwc = self._analysis.works_in_nchwc(kernel, self.builder.lanes)
        try_overwrite = layout.try_overwrite_nchwc if in_nchwc else layout.try_overwrite
        for y, loads in self._analysis.bytecode[kernel].may_overwrite.items():
            # The buffer that was first used most recently is the likeliest to be in this core's cache alone.
            for x in sorted(loads, key=lambda x: layout.start(x).buffer.uses[:1], reverse=True):
                if x in dead and try_overwrite(x, y):
                    dead.remove(x)
                    break
