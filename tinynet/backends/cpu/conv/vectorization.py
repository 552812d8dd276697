"""Choosing what the SIMD lanes of each linear op hold, in blocks of one sample.

Input: for each op, in the order of execution, its estimated cycles with pixels and with channels across the lanes.
Output: a `Vectorization` for each op.
Invariant: a result stays in NCHWc layout only if its one consumer also puts channels across the lanes.
Method: layout selection by dynamic programming along each chain of ops (the Viterbi algorithm). Neighbours that both
choose channels need no transposition between them, so a chain must be settled as a whole.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from tinynet.backends.cpu.conv.nchwc import NchwcCycles
from tinynet.backends.cpu.conv.winograd_plan import WinogradPlan
from tinynet.backends.cpu.machine import PlanOptions
from tinynet.ir.tensor import Tensor


class Strategy(enum.Enum):
    """How a linear op fills the lanes."""

    SAMPLES = enum.auto()  # whenever a block has several
    BFLOAT16 = enum.auto()  # samples, with the operands rounded: bfloat16.py
    PIXELS = enum.auto()  # polyphase.py
    CHANNELS = enum.auto()  # nchwc.py
    GEMV = enum.auto()  # gemv.py
    WINOGRAD = enum.auto()  # samples, or in blocks of one sample its tiles: winograd.py


class Vectorization(NamedTuple):
    """The choice for one linear op."""

    strategy: Strategy
    cycles: float  # for one block, including the changes of layout that are charged to this op
    stays_packed: bool = False  # its result stays in NCHWc layout
    winograd: WinogradPlan | None = None


class Candidate(NamedTuple):
    """An op that could put either pixels or channels across the lanes."""

    node: Tensor
    plain: Vectorization  # the fastest that reads and writes the plain layout
    channel_cycles: NchwcCycles
    chained: bool  # it is the only consumer of another candidate, which could leave its result packed


class _ChainCycles(NamedTuple):
    """The least time for a chain up to some op, by the layout in which that op leaves its result."""

    plain: float  # with pixels across the lanes
    packed: float  # with channels
    unpack: float  # the further time from packed to plain


def _forward_pass(candidates: Sequence[Candidate]) -> dict[Tensor, _ChainCycles]:
    totals: dict[Tensor, _ChainCycles] = {}
    for node, plain, channel_cycles, chained in candidates:
        plain_input, packed_input = 0.0, channel_cycles.pack
        if chained:
            before = totals[node.inputs[0]]
            plain_input = min(before.plain, before.packed + before.unpack)
            packed_input = min(before.plain + channel_cycles.pack, before.packed)
        totals[node] = _ChainCycles(
            plain_input + plain.cycles, packed_input + channel_cycles.gemm, channel_cycles.unpack
        )
    return totals


def choose_vectorizations(candidates: Sequence[Candidate], options: PlanOptions) -> dict[Tensor, Vectorization]:
    """The cheapest choice for each candidate. They are given in the order of execution."""
    totals = _forward_pass(candidates)
    chosen: dict[Tensor, Vectorization] = {}
    wanted_packed: dict[Tensor, float] = {}  # results whose consumer chose channels, and the time to pack them
    for position, (node, plain, channel_cycles, chained) in reversed(list(enumerate(candidates))):
        stays_packed = node in wanted_packed
        pack_result = wanted_packed.get(node, 0)
        unpack_result = 0 if stays_packed else channel_cycles.unpack
        if not options.prefers_channels(
            totals[node].packed + unpack_result, totals[node].plain + pack_result, position
        ):
            chosen[node] = plain._replace(cycles=plain.cycles + pack_result)
            continue
        cycles = channel_cycles.gemm + unpack_result + (0 if chained else channel_cycles.pack)
        chosen[node] = Vectorization(Strategy.CHANNELS, cycles, stays_packed)
        if chained:
            wanted_packed[node.inputs[0]] = channel_cycles.pack
    return chosen
