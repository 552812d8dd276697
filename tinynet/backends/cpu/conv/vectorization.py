"""Choosing pixels or channels for the lanes of each linear op, in blocks of one sample.

Neighbours that both take channels need no transposition between them, so a chain of ops is settled as a whole.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tinynet.backends.cpu.conv.nchwc import Costs
from tinynet.backends.cpu.conv.problem import Choice
from tinynet.ir.tensor import Tensor


class Option(NamedTuple):
    node: Tensor
    pixels: float  # cycles
    channels: Costs
    follows: bool  # it alone reads its input, which the op that makes it could leave packed


class Vectorization(NamedTuple):
    cycles: float
    across_channels: bool = False
    stays_packed: bool = False
    weights_as_they_lie: bool = False


def arrange(options: Iterable[Option]) -> dict[Tensor, Vectorization]:
    """The cheapest ways for ops that come in the order of their running."""
    totals: dict[Tensor, tuple[Option, float, float]] = {}  # of the chain so far, ending in pixels or packed channels
    for option in options:
        before, arriving = 0.0, option.channels.packing
        if option.follows:
            previous, pixels, packed = totals[option.node.inputs[0]]
            before, arriving = min(pixels, packed + previous.channels.unpacking), min(pixels + arriving, packed)
        totals[option.node] = option, before + option.pixels, arriving + option.channels.product
    ways: dict[Tensor, Vectorization] = {}
    wanted_packed: dict[Tensor, float] = {}  # and the cycles to pack it
    for node, (option, pixels, packed) in reversed(totals.items()):
        packing = wanted_packed.get(node, 0)
        unpacking = 0 if node in wanted_packed else option.channels.unpacking
        if not Choice.between(pixels + packing, packed + unpacking).across_channels:
            ways[node] = Vectorization(option.pixels + packing)
            continue
        own = option.channels.product + unpacking + (0 if option.follows else option.channels.packing)
        ways[node] = Vectorization(own, True, node in wanted_packed)
        if option.follows:
            wanted_packed[node.inputs[0]] = option.channels.packing
    return ways
