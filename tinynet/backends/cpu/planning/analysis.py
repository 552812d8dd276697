"""Everything about a program that does not depend on the batch size or the thread count.

Input: a program and a `Target`.
Output: its kernels in order, with bytecode for each fused kernel, a `ConvProblem` for each linear or pooling op, and an
estimate of each kernel's time.
Invariant: nothing here depends on timings or on the values of variables, so all plans of a program share it.
Method: lowering and epilogue fusion by term rewriting, then the shared fusion and scheduling passes.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable

from tinynet.backends.cpu.conv import gemv
from tinynet.backends.cpu.conv.gradient_choice import choose_vectorization
from tinynet.backends.cpu.conv.matrix_product import product_cycles
from tinynet.backends.cpu.conv.pooling import POOLING_UKERNELS, pixel_pooling_cycles
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.separable import SeparablePass
from tinynet.backends.cpu.conv.vectorization import Strategy
from tinynet.backends.cpu.fused_ops import fused_linear, fused_result
from tinynet.backends.cpu.kernels.attention import (
    attention_cycles,
    fused_attention,
    fused_attention_gradient,
    transposition_cycles,
)
from tinynet.backends.cpu.kernels.augmentation import keep_planar_warp, warp_cycles
from tinynet.backends.cpu.kernels.batch_norm import MOMENTS
from tinynet.backends.cpu.kernels.bytecode import compile_kernel, fused_products
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.kernels.elementwise import elementwise_cycles, works_on_strips
from tinynet.backends.cpu.kernels.layer_norm import fused_layer_norm, fused_layer_norm_gradient, layer_norm_cycles
from tinynet.backends.cpu.kernels.recurrence import (
    WEIGHTS,
    forward_pass_of,
    fused_recurrence,
    fused_recurrence_gradient,
    recurrence_cycles,
)
from tinynet.backends.cpu.machine import Partition, Target
from tinynet.backends.cpu.planning.fuse_activations import fuse_gelu, fuse_rounding
from tinynet.backends.cpu.planning.fuse_batch_norm import mask_by_batch_norm_input, unpooled
from tinynet.backends.cpu.planning.fuse_epilogues import fuse_epilogues
from tinynet.backends.cpu.planning.fuse_separable import SeparableFinder
from tinynet.backends.cpu.planning.fuse_sequences import sequence_rules
from tinynet.backends.cpu.planning.int8_packing import Int8Packer
from tinynet.backends.cpu.planning.layout_selection import Candidate, Layouts, select_layouts
from tinynet.backends.cpu.planning.linear_ops import LinearOps
from tinynet.backends.cpu.planning.nchwc_kernels import NchwcForm, elementwise_form, linear_form, other_form
from tinynet.backends.cpu.planning.simplify_conv import CONV_RULES
from tinynet.backends.cpu.planning.simplify_pooling import simplify_pooling
from tinynet.backends.cpu.planning.simplify_scan import SCAN_RULES
from tinynet.backends.cpu.planning.simplify_tables import table_rules, unconnected_are_zero
from tinynet.ir.geometry import Axis
from tinynet.ir.rewrite import Uses
from tinynet.ir.tensor import Tensor, input_
from tinynet.ops.convolution import weight_gradient
from tinynet.ops.indexing import add_rows, take_rows
from tinynet.ops.movement import storage
from tinynet.ops.pooling import window_place
from tinynet.ops.products import matrix_product
from tinynet.ops.reductions import sum_
from tinynet.ops.warping import warp
from tinynet.passes.fusion import FusedKernel, Kernel, reads, writes
from tinynet.passes.loops import loop
from tinynet.passes.program import Program
from tinynet.passes.schedule import schedule

_CACHED_PROBLEMS = 128
_MAX_REMATERIALIZED_INSTRUCTIONS = 3

# The cost models of the kernels that skip lanes without a sample, and whose threads never wait for each other.
_SAMPLEWISE_CYCLES = {
    fused_recurrence: recurrence_cycles,
    fused_recurrence_gradient: recurrence_cycles,
    fused_attention: attention_cycles,
    fused_attention_gradient: attention_cycles,
}


def is_batched(kernel: Kernel) -> bool:
    """Whether a kernel runs once for each block. A sum over the batch does, although its result is unbatched."""
    return kernel.batched or any(x.batched for x in reads(kernel))


def _checkable(x: Tensor) -> Tensor:
    """The kernels can check only inputs and unbatched tensors. Any other gives way to a sum that is NaN or zero."""
    return sum_(x * 0.0, batch=True) if x.batched and storage(x).op is not input_ else x


# Equal ops share one object, also across programs, so that what is cached for it serves them all.
_shared_problem = functools.lru_cache(_CACHED_PROBLEMS)(ConvProblem)


def _conv_problems(nodes: list[Tensor]) -> dict[Tensor, ConvProblem]:
    def problem(node: Tensor) -> ConvProblem:
        transposed = node.attrs["transposed"] if node.op is fused_linear else node.op is window_place
        return _shared_problem(node.attrs["geometry"], transposed, unconnected_are_zero(node))

    return {node: problem(node) for node in nodes if "geometry" in node.attrs}


class ProgramAnalysis:
    """A program, rewritten for the CPU kernels and scheduled."""

    def __init__(self, program: Program, target: Target, changing_inputs: Iterable[Tensor] = ()) -> None:
        """In the body of a loop, `changing_inputs` are those that differ from one run of the loop to the next."""
        self.target = target
        self.int8_packer = Int8Packer(target.isa)
        program = dataclasses.replace(program, checked=tuple(map(_checkable, program.checked)))
        rules = (*CONV_RULES, *SCAN_RULES, *sequence_rules(target.simd_width), fuse_gelu, keep_planar_warp)
        rules += (fuse_rounding, mask_by_batch_norm_input, *table_rules(target))
        self.program = fuse_epilogues(simplify_pooling(program.lower(keep=MOMENTS, rules=rules)), self.int8_packer)
        self.schedule = schedule(self.program)

        kernels = [*self.schedule.setup, *self.schedule.compute, *self.schedule.commit]
        fused_kernels = [kernel for kernel in kernels if isinstance(kernel, FusedKernel)]
        nodes = [kernel for kernel in kernels if isinstance(kernel, Tensor)]
        products = fused_products(fused_kernels)
        self.bytecode = {kernel: compile_kernel(kernel, self.schedule.homes, products) for kernel in fused_kernels}
        self.writers = {y: kernel for kernel in fused_kernels for y in kernel.outputs}
        self.problems = _conv_problems(nodes)
        self.moments: dict[Tensor, list[Tensor]] = {}  # for a tensor, the nodes for its mean and its variance
        for node in nodes:
            if node.op in MOMENTS:
                self.moments.setdefault(node.inputs[0], []).append(node)
        # These are computed in each stage that reads them. The gradient of pooling is larger than its operands.
        self.rematerialized: dict[Tensor, Kernel] = {node: node for node in nodes if node.op is window_place}
        self.rematerialized |= {k.outputs[0]: k for k in fused_kernels if self._is_rematerialized(k)}
        self._changing = {*self.program.updates, *(y for kernel in self.schedule.compute for y in writes(kernel))}
        self._changing.update(changing_inputs)
        self.linear = LinearOps(self.program, target, self.problems, self._changing)
        self.dense_inputs = {storage(node.inputs[0]) for node, conv in self.linear.ops.items() if conv.is_matrix}
        self._block_cycles: dict[int, float] = {}
        self._samplewise = [node for node in nodes if node.op in _SAMPLEWISE_CYCLES]
        self.bodies = {node: self._analyse_body(node) for node in nodes if node.op is loop}

    def _analyse_body(self, node: Tensor) -> "ProgramAnalysis":
        body = Program(*node.attrs["body"].graph)
        changing = (
            x for x, operand in zip(body.inputs, node.inputs, strict=True) if storage(operand) in self._changing
        )
        return ProgramAnalysis(body, self.target, changing)

    def _is_rematerialized(self, kernel: FusedKernel) -> bool:
        """Whether a kernel is run again in each stage that reads its result, instead of keeping that for every block.

        That pays for a batch norm and its activation, whose input is kept for the gradient anyway.
        """
        batched = [x for x in kernel.loads if x.batched]
        if len(batched) != 1 or len(kernel.outputs) != 1 or kernel.outputs[0].spec != batched[0].spec:
            return False
        return (
            unpooled(batched[0]) in self.moments
            and len(self.bytecode[kernel].instructions) <= _MAX_REMATERIALIZED_INSTRUCTIONS
        )

    @functools.cached_property
    def _readers(self) -> dict[Tensor, list[Kernel]]:
        """The kernels of a step that read each stored tensor, once for each operand."""
        readers: dict[Tensor, list[Kernel]] = {}
        for kernel in (*self.schedule.compute, *self.schedule.commit):
            for x in reads(kernel):
                readers.setdefault(storage(x), []).append(kernel)
        return readers

    def sole_update(self, gradient: Tensor) -> FusedKernel | None:
        """The kernel of the commit phase that could take a gradient strip by strip, if nothing else reads it."""
        readers = self._readers.get(gradient, [])
        if len(readers) != 1 or gradient in map(storage, self.program.outputs):
            return None
        (kernel,) = readers
        if not isinstance(kernel, FusedKernel) or kernel not in self.schedule.commit:
            return None
        return kernel if works_on_strips(kernel, self.bytecode[kernel], gradient) else None

    def has_static_cell(self, node: Tensor) -> bool:
        """Whether the weights and biases of a fused recurrence or its gradient stay the same from step to step."""
        return self._changing.isdisjoint(storage(forward_pass_of(node).inputs[position]) for position in WEIGHTS)

    def results(self, node: Tensor) -> dict[int, Tensor]:
        """The results of a fused op that the program uses, by their indices."""
        return {y.attrs["index"]: y for y in self.uses.consumers(node) if y.op is fused_result}

    @functools.cached_property
    def uses(self) -> Uses:
        """Where each tensor of the rewritten program is used."""
        return self.program.uses()

    @functools.cached_property
    def nchwc_forms(self) -> dict[Kernel, NchwcForm]:
        """The kernels that could work in NCHWc layout, in blocks of one sample."""
        target, budget, forms = self.target, self.linear.filter_budget, {}
        for kernel in self.batched_kernels:
            if isinstance(kernel, FusedKernel):
                form = elementwise_form(target, kernel, self.bytecode[kernel])
            elif conv := self.linear.ops.get(kernel):
                form = linear_form(target, kernel, conv, self.linear.has_static_weights(kernel), budget)
                budget -= form.filter_words if form else 0
            else:
                form = other_form(target, kernel, self.problems.get(kernel))
            if form:
                forms[kernel] = form
        return forms

    @functools.cached_property
    def layouts(self) -> Layouts:
        """The kernels that do."""
        options, slowdown, candidates = self.target.options, self.target.machine.plain_layout_slowdown, {}
        forced: dict[Kernel, bool | None] = {node: options.forced_channels(i) for i, node in enumerate(self.linear.ops)}
        forced |= {node: options.forced_channels(0) for node in self.problems if node.op is weight_gradient}
        for kernel, form in self.nchwc_forms.items():
            if forced.get(kernel) is not False:
                plain = math.inf if forced.get(kernel) else self._plain_cycles(kernel, 1) * slowdown
                candidates[kernel] = Candidate(plain, form.cycles, form.reads_plain)
        return select_layouts(self.target, self.schedule.compute, candidates, self.program.outputs)

    def works_in_nchwc(self, kernel: Kernel, lanes: int) -> bool:
        """Whether a kernel leaves its results in NCHWc layout, in blocks of `lanes` samples."""
        return lanes == 1 and is_batched(kernel) and kernel in self.layouts.nchwc

    def has_channels_across_lanes(self, kernel: Kernel) -> bool:
        """Whether a kernel puts channels across the lanes, in blocks of one sample."""
        if self.works_in_nchwc(kernel, 1):
            return True
        if not isinstance(kernel, Tensor) or kernel.op is not fused_linear:
            return False
        return self.linear.vectorization(kernel, 1).strategy in (Strategy.CHANNELS, Strategy.GEMV)

    def cycles(self, kernel: Kernel, lanes: int) -> float:
        """The estimated time for one thread to compute a kernel on one block, with everything in cache."""
        return self.layouts.nchwc[kernel] if self.works_in_nchwc(kernel, lanes) else self._plain_cycles(kernel, lanes)

    def _plain_cycles(self, kernel: Kernel, lanes: int) -> float:
        target = self.target
        if isinstance(kernel, FusedKernel):
            return elementwise_cycles(target, kernel, self.bytecode[kernel], lanes)
        if kernel.op is fused_linear:
            return self.linear.vectorization(kernel, lanes).cycles
        if kernel.op is loop:  # a result's own estimate, below, stands for the copies of its steps
            steps: int = kernel.attrs["body"].steps
            return steps * self.bodies[kernel].block_cycles(lanes)
        if kernel.op is weight_gradient:
            return choose_vectorization(target, self.problems[kernel], lanes).cycles
        if kernel.op is matrix_product:
            return product_cycles(target, kernel, lanes)
        if kernel.op is warp:
            return warp_cycles(target, kernel, lanes)
        if kernel.op in (fused_attention, fused_attention_gradient):
            return transposition_cycles(target, kernel, lanes)
        if kernel.op in (fused_layer_norm, fused_layer_norm_gradient):
            return layer_norm_cycles(target, kernel, lanes)
        if kernel.op in (take_rows, add_rows):  # a block touches only the rows that it names
            values = kernel if kernel.op is take_rows else kernel.inputs[0]
            return copy_cycles(target.machine, values.size * lanes, target.simd_width)
        if kernel.op in POOLING_UKERNELS and lanes == 1:
            return pixel_pooling_cycles(target, kernel, self.problems[kernel])
        words = max(x.size for x in (kernel, *kernel.inputs)) * (lanes if is_batched(kernel) else 1)
        return copy_cycles(target.machine, words, target.simd_width)

    @functools.cached_property
    def has_aligned_rows(self) -> bool:
        """Whether all linear ops are 1×1 on rows of whole vectors, as in a transformer, so that no load is shifted."""
        geometries = [node.attrs["geometry"] for node in self.problems]
        is_pointwise = all(axis == Axis(axis.wide, axis.wide) for geometry in geometries for axis in geometry.axes)
        cells = [math.prod(geometry.wide_shape[1:]) for geometry in geometries if geometry.axes]
        return is_pointwise and bool(cells) and all(count % self.target.simd_width == 0 for count in cells)

    @functools.cached_property
    def batched_kernels(self) -> list[Kernel]:
        """The kernels that run for each block."""
        return [kernel for kernel in self.schedule.compute if is_batched(kernel)]

    @functools.cached_property
    def batch_sums(self) -> set[Tensor]:
        """The sums over the batch that those kernels write."""
        results = (y for kernel in self.batched_kernels for y in writes(kernel))
        return {y for y in results if not y.batched and y.op not in MOMENTS}

    @functools.cached_property
    def _unpacked_dense_ops(self) -> list[Tensor]:
        """In training, the dense layers and their gradients that use the weights' own layout on one sample."""

        def has_form(node: Tensor) -> bool:
            if node.op is weight_gradient:
                return choose_vectorization(self.target, self.problems[node], 1).outer_products
            return node.op is fused_linear and self.linear.vectorization(node, 1).strategy is Strategy.GEMV

        dense = [node for node, conv in self.problems.items() if conv.is_matrix]
        return list(filter(has_form, dense)) if any(node.op is weight_gradient for node in dense) else []

    def whole_batch_ops(self, partition: Partition, blocks: int) -> list[Tensor]:
        """Those of them that take all blocks of one sample in one GEMM.

        Such a GEMM ends a stage, so the forward pass's results must be kept for every sample.
        """
        if partition.lanes > 1 or partition.group_size > 1 or blocks <= 1 or not self._unpacked_dense_ops:
            return []
        kept_words = blocks * sum(y.size for kernel in self.batched_kernels for y in writes(kernel) if y.batched)
        machine = self.target.machine
        return [node for node in self._unpacked_dense_ops if gemv.spans_batch(machine, self.problems[node], kept_words)]

    @functools.cached_property
    def _separable_passes(self) -> dict[Kernel, SeparablePass]:
        if not self.moments or not self.target.options.fuses_separable:
            return {}
        finder = SeparableFinder(self.target, self.uses, self.problems, self.bytecode, self.rematerialized)
        return finder.passes(self.schedule.compute)

    def separable_passes(self, lanes: int) -> dict[Kernel, SeparablePass]:
        """The kernels that are part of a depthwise or pointwise layer's fused pass, in blocks of `lanes` samples."""
        return self._separable_passes if lanes > 1 else {}

    def packing_cycles(self, lanes: int) -> float:
        """The part of `block_cycles` that rearranges weights and their gradients, which happens only once in a step."""
        target, linear = self.target, [node for node in self.linear.ops if not self.linear.has_static_weights(node)]
        if lanes > 1:
            plans = (self.linear.vectorization(node, lanes).winograd_1d for node in linear)
            return sum(plan.filter_cycles(target) for plan in plans if plan)
        gradients = [node for node in self.problems if node.op is weight_gradient]
        packed = [self.problems[node] for node in (*gradients, *linear) if self.works_in_nchwc(node, lanes)]
        return sum(copy_cycles(target.machine, c.groups * c.weights_per_group, target.simd_width) for c in packed)

    def samplewise_cycles(self, samples: int, threads: int) -> float:
        """What `block_cycles` leaves out: a group's time in the kernels whose work goes by the samples in a block."""
        return sum(_SAMPLEWISE_CYCLES[node.op](self.target, node, samples, threads) for node in self._samplewise)

    def block_cycles(self, lanes: int) -> float:
        """The estimated time for one thread to compute all `batched_kernels` on one block, with everything in cache."""
        if lanes not in self._block_cycles:
            machine = self.target.machine
            kernel_cycles = sum(self.cycles(kernel, lanes) + machine.call_cycles for kernel in self.batched_kernels)
            self._block_cycles[lanes] = machine.block_cycles + kernel_cycles
        return self._block_cycles[lanes]
