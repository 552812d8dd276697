"""Choosing how to compute a weight gradient.

Input: a `ConvProblem` and the lanes of a block.
Output: a `GradientChoice`, with its estimated cycles. weight_gradient.py emits its calls.
Invariant: the choice depends on shapes and the `Target` alone.
Method: the cheapest of dot products, outer products in floats or bfloat16, Winograd's algorithm and the packed GEMM.
"""

from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.conv import bfloat16, packed_gemm
from tinynet.backends.cpu.conv.arithmetic import Arithmetic
from tinynet.backends.cpu.conv.igemm import best_tile
from tinynet.backends.cpu.conv.polyphase import PolyphasePlan
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.winograd_plan import WinogradPlan, plan_gradient
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.machine import Target

_MAX_OUTER_PRODUCT_K = 2**17  # outer products list every sample of every cell, so their tables grow large


class GradientChoice(NamedTuple):
    """How a weight gradient is computed. weight_gradient.py describes the methods."""

    cycles: float  # for one block
    outer_products: bool  # whether channels go across the lanes, as they do in all methods but dot products
    winograd: WinogradPlan | None = None  # if that is used instead
    in_bfloat16: bool = False  # whether the outer products take pairs of samples
    packed: Arithmetic | None = None  # if the packed GEMM is used instead


def choose_vectorization(target: Target, conv: ConvProblem, lanes: int) -> GradientChoice:
    """The fastest way to compute a weight gradient on blocks of `lanes` samples."""
    direct = _choose_direct(target, conv, lanes)
    winograd = plan_gradient(target, conv, lanes, direct.cycles)
    best = GradientChoice(winograd.cycles, True, winograd) if winograd else direct
    if target.mixed and lanes > 1 and _has_outer_products(conv, lanes):
        cycles = _outer_product_cycles(target, conv, lanes // 2, target.bfloat16_ukernel)
        cycles += bfloat16.rounding_cycles(target, conv.sample_words * lanes)
        if target.prefers_bfloat16(cycles, best.cycles):
            best = GradientChoice(cycles, True, in_bfloat16=True)
    packed = not target.options.always_bfloat16 and packed_gemm.plan_weight_gradient(target, conv, lanes, best.cycles)
    return GradientChoice(packed.cycles, True, packed=packed.arithmetic) if packed else best


def _gemm_cycles(target: Target, conv: ConvProblem, m: int, n: int, k: int, blocks: int, ukernel: int) -> float:
    """The time for the GEMMs of all channel sets, whose K is cut into so many indirection blocks."""
    k_per_task = max(1, min(k // blocks, target.machine.typical_k_per_pass))
    return conv.typical_channel_set()[0] * best_tile(target, m, n, k_per_task, ukernel).cycles * k / k_per_task


def goes_by_tap(target: Target, conv: ConvProblem, lanes: int) -> bool:
    """Whether the image is so small that each task takes some taps over all cells, instead of some cells.

    The sum of each weight is then loaded and stored once. With a task for each edge and corner of the image, it would
    be loaded and stored again for every few steps of K.
    """
    return conv.output_cells * lanes <= target.machine.typical_k_per_pass


def _tasks_per_weight(target: Target, conv: ConvProblem, lanes: int) -> int:
    """The most tasks that add to one weight."""
    return 1 if goes_by_tap(target, conv, lanes) else conv.max_blocks


def _has_outer_products(conv: ConvProblem, lanes: int) -> bool:
    return conv.connections is None and conv.output_cells * lanes <= _MAX_OUTER_PRODUCT_K


def _outer_product_cycles(target: Target, conv: ConvProblem, words_per_cell: int, ukernel: int) -> float:
    """The time for outer products, with the copies that pack one operand and unpack the result."""
    width, filter_size, k = target.simd_width, conv.inputs * conv.taps, conv.output_cells * words_per_cell
    if conv.is_matrix:
        m, packed_channels, unpacked_words = conv.outputs, filter_size, 0
    else:
        m, packed_channels, unpacked_words = filter_size, conv.outputs, filter_size * conv.outputs
    cycles = _gemm_cycles(
        target, conv, m, ceil_div(packed_channels, width), k, _tasks_per_weight(target, conv, words_per_cell), ukernel
    )
    cycles += conv.groups * copy_cycles(target.machine, round_up(packed_channels, width) * k + unpacked_words, width)
    return cycles + conv.direct_penalty_cycles


def _choose_direct(target: Target, conv: ConvProblem, lanes: int) -> GradientChoice:
    """The faster of dot products and outer products, on floats."""
    _, outputs, inputs = conv.typical_channel_set()
    if lanes > 1:
        k, blocks = conv.output_cells * lanes // target.simd_width, conv.max_blocks
        overhead = conv.direct_penalty_cycles
    else:
        polyphase = PolyphasePlan(conv, target.simd_width, disjoint=True)
        k, blocks, overhead = polyphase.vectors, 1, polyphase.copy_cycles(target)
    dots = _gemm_cycles(target, conv, outputs, inputs * conv.taps, k, blocks, lib.UKERNEL_DOT) + overhead
    if not _has_outer_products(conv, lanes):
        return GradientChoice(dots, False)
    outer = _outer_product_cycles(target, conv, lanes, lib.UKERNEL_BROADCAST)
    return GradientChoice(outer, True) if target.options.prefers_channels(outer, dots) else GradientChoice(dots, False)


def nchwc_gradient_cycles(target: Target, conv: ConvProblem) -> float | None:
    """The cycles of `emit_nchwc_gradient` for one sample, or None if it does not apply."""
    width, k, filter_size = target.simd_width, conv.output_cells, conv.inputs * conv.taps
    if not _has_outer_products(conv, 1) or not (conv.groups == 1 or conv.inputs == conv.outputs == 1):
        return None
    if conv.groups == 1:
        cycles = _gemm_cycles(
            target,
            conv,
            filter_size,
            ceil_div(conv.outputs, width),
            k,
            _tasks_per_weight(target, conv, 1),
            lib.UKERNEL_BROADCAST,
        )
    else:
        cycles = _gemm_cycles(target, conv, 1, conv.taps, k, conv.max_blocks, lib.UKERNEL_LANEWISE)
        cycles *= ceil_div(conv.groups, width) / conv.groups
    return (
        cycles + copy_cycles(target.machine, conv.groups * conv.weights_per_group, width) + conv.direct_penalty_cycles
    )
