"""A program's kernels, and what is known of each before the batch size is."""

import functools

import numpy as np

from tinynet.backends.cpu.conv import forward, gemv, nchwc, weight_gradient
from tinynet.backends.cpu.conv.epilogue import epilogue_of
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.vectorization import Option, Vectorization, arrange
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.cpu.kernels.batch_norm import MOMENTS
from tinynet.backends.cpu.kernels.bytecode import compile_loop, fused_products
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.kernels.elementwise import loop_cycles
from tinynet.backends.cpu.kernels.pooling import FORMS
from tinynet.backends.cpu.planning.fuse_epilogues import prepare
from tinynet.backends.cpu.planning.int8_packing import Int8Packer
from tinynet.ir.geometry import table_array
from tinynet.ir.rewrite import consumers
from tinynet.ir.tensor import Tensor
from tinynet.ir.variable import Variable
from tinynet.ops import convolution
from tinynet.ops.movement import storage
from tinynet.ops.pooling import window_place
from tinynet.passes.fusion import FusedKernel, Kernel, reads, writes
from tinynet.passes.program import Program
from tinynet.passes.schedule import schedule

LINEAR = (convolution.gather, convolution.scatter)


def is_batched(kernel: Kernel) -> bool:
    return kernel.batched or any(x.batched for x in reads(kernel))


def _stores_zeros(kernel: Tensor) -> bool:
    table = kernel.attrs["geometry"].table
    if table is None or not isinstance(weight := kernel.inputs[1], Variable) or weight.mask is None:
        return False
    return not np.broadcast_to(weight.mask, weight.shape)[~table_array(table)].any()


class Planner:
    def __init__(self, program: Program, isa: Isa) -> None:
        self.isa = isa
        self.words = Int8Packer(isa)
        self.program = prepare(program, self.words)
        self.schedule = schedule(self.program)
        kernels = [*self.schedule.setup, *self.schedule.compute, *self.schedule.commit]
        loops = [kernel for kernel in kernels if isinstance(kernel, FusedKernel)]
        fused = fused_products(loops)
        self.codes = {loop: compile_loop(loop, self.schedule.homes, fused) for loop in loops}
        self.connections = {
            k: ConvProblem(k.attrs["geometry"], k.op in (convolution.scatter, window_place), _stores_zeros(k))
            for k in kernels
            if isinstance(k, Tensor) and "geometry" in k.attrs
        }
        self.dense_inputs = {
            storage(k.inputs[0]) for k, c in self.connections.items() if k.op in LINEAR and c.is_matrix
        }
        self.moments: dict[Tensor, list[Tensor]] = {}
        for kernel in kernels:
            if isinstance(kernel, Tensor) and kernel.op in MOMENTS:
                self.moments.setdefault(kernel.inputs[0], []).append(kernel)
        self.repeatable = {k.outputs[0]: k for k in self.codes if self._is_repeatable(k)}
        self._changing = {*self.program.updates, *(y for k in self.schedule.compute for y in writes(k))}

    def _is_repeatable(self, loop: FusedKernel) -> bool:
        """Whether a loop's result is better computed again in each stage that reads it than kept for the whole batch.

        That holds for a batch norm and its activation, whose input is kept for the gradient anyway.
        """
        batched = [x for x in loop.loads if x.batched]
        single = len(batched) == len(loop.outputs) == 1 and loop.outputs[0].spec == batched[0].spec
        return single and batched[0] in self.moments and len(self.codes[loop].instructions) <= 3

    def has_static_weights(self, node: Tensor) -> bool:
        return self._changing.isdisjoint(map(storage, node.inputs[1:]))

    @functools.cached_property
    def _single_sample_ways(self) -> dict[Tensor, Vectorization]:
        users, roots = consumers(self.program.nodes), set(self.program.roots)
        linears = {k: c for k, c in self.connections.items() if k.op in LINEAR}
        packable = {k for k, c in linears.items() if nchwc.can_stay_packed(c, epilogue_of(k).form)}
        settled, options = {}, []
        for node, c in linears.items():
            x, form, static = node.inputs[0], epilogue_of(node).form, self.has_static_weights(node)
            if c.table is not None:
                settled[node] = Vectorization(forward.cycles(c, self.isa, 1))
            elif gemv.applies(c, form, self.isa.lanes, static):
                settled[node] = Vectorization(gemv.cycles(c, self.isa), across_channels=True, weights_as_they_lie=True)
            else:
                follows = {x, node} <= packable and len(users[x]) == 1 and x not in roots
                channels = nchwc.costs(c, form, self.isa, static)
                options.append(Option(node, forward.cycles(c, self.isa, 1), channels, follows))
        return settled | arrange(options)

    def way(self, node: Tensor, lanes: int) -> Vectorization:
        """Of a gather or scatter."""
        if lanes == 1:
            return self._single_sample_ways[node]
        return Vectorization(forward.cycles(self.connections[node], self.isa, lanes))

    def packs_channels(self, kernel: Kernel) -> bool:
        """In blocks of one sample."""
        return isinstance(kernel, Tensor) and kernel.op in LINEAR and self.way(kernel, 1).across_channels

    def cycles(self, kernel: Kernel, lanes: int) -> float:
        """About how long one thread computes a kernel for one block, with everything in cache."""
        vector = self.isa.lanes
        if isinstance(kernel, FusedKernel):
            return loop_cycles(kernel, self.codes[kernel], lanes, vector)
        if kernel.op in LINEAR:
            return self.way(kernel, lanes).cycles
        if kernel.op is convolution.weight_gradient:
            return weight_gradient.choose(self.connections[kernel], self.isa, lanes).cycles
        words = max(x.size for x in (kernel, *kernel.inputs)) * (lanes if is_batched(kernel) else 1)
        return copy_cycles(words, vector) * (3 if kernel.op in FORMS and lanes == 1 else 1)
