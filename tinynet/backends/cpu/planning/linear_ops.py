"""Choosing how each linear op of a program fills the lanes.

Input: the `fused_linear` nodes of a rewritten program, and the tensors that change from step to step.
Output: a `Vectorization` for each, in blocks of any width.
Invariant: the transformed filters that the choices keep between runs fit one budget.
Method: the cheapest of the strategies in conv/, by their own cost models.
"""

import functools
import math

from tinynet.backends.cpu.conv import bfloat16, column_pairs, forward, gemv, nchwc
from tinynet.backends.cpu.conv.packed_gemm import plan_linear
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.vectorization import Strategy, Vectorization
from tinynet.backends.cpu.conv.winograd_1d import plan_winograd_1d
from tinynet.backends.cpu.conv.winograd_plan import FilterTransform, plan_convolution
from tinynet.backends.cpu.fused_ops import fused_linear, is_integer_linear, ukernel_of
from tinynet.backends.cpu.machine import WORD_BYTES, Target
from tinynet.ir.tensor import Tensor, constant, input_
from tinynet.ops.movement import storage
from tinynet.passes.program import Program


class LinearOps:
    """A program's gathers and scatters, with their strategies in the plain layout."""

    def __init__(
        self, program: Program, target: Target, problems: dict[Tensor, ConvProblem], changing: set[Tensor]
    ) -> None:
        self.ops = {node: conv for node, conv in problems.items() if node.op is fused_linear}
        self._program, self._target, self._changing = program, target, changing
        self._float_choices: dict[int, dict[Tensor, Vectorization]] = {}  # by lanes

    def has_static_weights(self, linear: Tensor) -> bool:
        """Whether a linear op's weights, bias and scale stay the same from step to step."""
        return self._changing.isdisjoint(map(storage, linear.inputs[1:]))

    @functools.cached_property
    def _unweighted(self) -> set[Tensor]:
        """The inputs, and what is computed from them before any layer's weights have put them on a common scale."""
        found: set[Tensor] = set()
        for node in self._program.nodes:
            weighs = node in self.ops and storage(node.inputs[1]).op is not constant
            if node.op is input_ or not (weighs or found.isdisjoint(node.inputs)):
                found.add(node)
        return found

    def _may_round(self, linear: Tensor) -> bool:
        """Whether a linear op's weights are trained, and its input's channels are of like size (conv/arithmetic.py)."""
        trained = bool(self._program.updates) and storage(linear.inputs[1]) in self._changing
        return trained and linear.inputs[0] not in self._unweighted

    @property
    def filter_budget(self) -> float:
        """The words of transformed Winograd filters that a plan may keep between runs."""
        machine, weight_words = self._target.machine, sum(variable.size for variable in self._program.variables)
        return machine.winograd_filter_bytes / WORD_BYTES + machine.winograd_kept_fraction * weight_words

    def _float_vectorizations(self, lanes: int) -> dict[Tensor, Vectorization]:
        """For each linear op, the faster of direct convolution and Winograd's, neither of which rounds its operands.

        Static filters are transformed in the setup stage while a memory budget lasts, the smallest first.
        """
        target, budget, chosen = self._target, self.filter_budget, {}
        for node, conv in sorted(self.ops.items(), key=lambda item: item[1].weights_per_group):
            cycles = forward.estimate(target, conv, lanes)
            chosen[node] = Vectorization(Strategy.SAMPLES if lanes > 1 else Strategy.PIXELS, cycles)
            if is_integer_linear(node):
                continue
            plan = plan_convolution(target, conv, lanes, cycles, self.has_static_weights(node), self._may_round(node))
            if plan and plan.filters is FilterTransform.AHEAD:
                budget -= plan.filter_words(conv)
                plan = plan if budget >= 0 else plan_convolution(target, conv, lanes, cycles, False)
            if plan:
                chosen[node] = Vectorization(Strategy.WINOGRAD, plan.cycles, winograd=plan)
            rival = plan.cycles if plan else cycles * conv.y.inside_fraction() * conv.x.inside_fraction()
            along_rows = (
                plan_winograd_1d(target, conv, lanes, rival, self.has_static_weights(node)) if lanes > 1 else None
            )
            if along_rows and along_rows.filter_words <= budget:
                budget -= along_rows.filter_words
                chosen[node] = Vectorization(Strategy.WINOGRAD_1D, along_rows.cycles, winograd_1d=along_rows)
        return chosen

    def _plain_vectorization(self, linear: Tensor, lanes: int) -> Vectorization:
        """The fastest of the strategies that read and write the plain layout."""
        if lanes not in self._float_choices:
            self._float_choices[lanes] = self._float_vectorizations(lanes)
        target, conv, best = self._target, self.ops[linear], self._float_choices[lanes][linear]
        static = self.has_static_weights(linear)
        if target.mixed and lanes > 1 and not is_integer_linear(linear) and bfloat16.has_paired_inputs(conv):
            cycles = forward.estimate(target, bfloat16.paired(conv), lanes, target.bfloat16_ukernel)
            cycles += bfloat16.pairing_cycles(target, conv, lanes, static)
            if target.prefers_bfloat16(cycles, best.cycles):
                best = Vectorization(Strategy.BFLOAT16, cycles)
        may_pack = not is_integer_linear(linear) and not target.options.always_bfloat16
        if may_pack and (packed := plan_linear(target, conv, lanes, static, self._may_round(linear), best.cycles)):
            return Vectorization(Strategy.PACKED, packed.cycles, arithmetic=packed.arithmetic)
        return best

    @functools.cached_property
    def _single_sample_vectorizations(self) -> dict[Tensor, Vectorization]:
        """For each linear op, the fastest way from and to the plain layout, unless that is its form in NCHWc layout."""
        target, chosen = self._target, {}
        for position, (node, conv) in enumerate(self.ops.items()):
            ukernel, static = ukernel_of(node), self.has_static_weights(node)
            if conv.connections is not None:
                chosen[node] = Vectorization(Strategy.PIXELS, forward.estimate(target, conv, 1))
            elif not is_integer_linear(node) and column_pairs.applies(conv):
                chosen[node] = Vectorization(Strategy.COLUMN_PAIRS, column_pairs.estimate(target, conv))
            elif gemv.applies(conv, ukernel, target.simd_width, static):
                chosen[node] = Vectorization(Strategy.GEMV, gemv.estimate(target, conv))
            else:
                chosen[node] = self._plain_vectorization(node, 1)
                if not nchwc.keeps_layout(conv, ukernel):
                    cycles = nchwc.estimate_plain(target, conv, ukernel, static)
                    if target.options.prefers_channels(cycles, chosen[node].cycles, position):
                        chosen[node] = Vectorization(Strategy.CHANNELS, cycles)
        return chosen

    def vectorization(self, linear: Tensor, lanes: int, blocks: int = 0) -> Vectorization:
        """How a linear op on the plain layout fills the lanes, in blocks of `lanes` samples.

        If a step is known to have enough `blocks`, they share one transform of Winograd's filters.
        """
        chosen = self._single_sample_vectorizations[linear] if lanes == 1 else self._plain_vectorization(linear, lanes)
        machine, conv = self._target.machine, self.ops[linear]
        if not chosen.winograd or self.has_static_weights(linear) or blocks < machine.min_blocks_sharing_filters:
            return chosen
        shared = plan_convolution(self._target, conv, lanes, math.inf, True, self._may_round(linear))
        affordable_words = machine.winograd_kept_fraction * conv.sample_words * lanes * blocks
        if not shared or shared.filter_words(conv) > affordable_words:
            return chosen
        return chosen._replace(cycles=shared.cycles, winograd=shared)
