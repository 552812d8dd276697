"""Choosing which kernels work in NCHWc layout, in blocks of one sample.

Input: the kernels in the order of execution, and for those that could, their estimated cycles in both layouts.
Output: the kernels that do, and which of their results are also copied to the plain layout.
Invariant: whatever a plain kernel, a reshape or the caller reads exists in the plain layout.
Method: dynamic programming on a spanning forest, in which a kernel's parent is the one that made its latest input.
Neighbours with the same layout need no transposition between them, so they must be settled together. A kernel's other
inputs, such as the shortcut of a residual block, are transposed if need be, but do not sway the choice.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from tinynet._util.intmath import round_up
from tinynet.backends.cpu.fused_ops import channels_per_word
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.machine import Target
from tinynet.ir.tensor import Tensor
from tinynet.ops.movement import storage
from tinynet.passes.fusion import Kernel, reads, writes


class Candidate(NamedTuple):
    """The cycles of a kernel that can work in either layout."""

    plain: float
    nchwc: float
    reads_plain: Set[Tensor]  # the inputs that it can also read in the plain layout while it works in NCHWc


class Layouts(NamedTuple):
    """The result of the choice."""

    nchwc: dict[Kernel, float]  # the kernels in NCHWc layout, and their cycles with transpositions
    unpacked: set[Tensor]  # their results that are needed in the plain layout


def images(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors whose layouts differ, which are those with several cells in each channel of a sample."""
    return [x for x in tensors if x.batched and math.prod(x.shape[1:]) > 1]


def transposition_cycles(target: Target, x: Tensor) -> float:
    """The time to copy an image from one layout to the other."""
    machine, width, per_word = target.machine, target.simd_width, channels_per_word(x)
    words = round_up(x.shape[0] * per_word, width) * round_up(x.size // x.shape[0], width)
    slowdown = machine.transposition_slowdown if per_word == 1 else 1  # a tile of words is narrower
    return machine.call_cycles + slowdown * copy_cycles(machine, words, width)


def select_layouts(
    target: Target, kernels: Sequence[Kernel], candidates: Mapping[Kernel, Candidate], outputs: Iterable[Tensor]
) -> Layouts:
    """The cheapest layouts for the `candidates`, which are among `kernels` and in the same order."""
    always_plain = {storage(y) for y in outputs}
    always_plain.update(storage(x) for k in kernels for x in reads(k) if k not in candidates or storage(x) is not x)
    made_at = {y: position for position, kernel in enumerate(candidates) for y in images(writes(kernel))}
    children = defaultdict(list)
    for kernel in candidates:
        if made := [x for x in reads(kernel) if x in made_at]:
            children[max(made, key=made_at.__getitem__)].append(kernel)

    def packing(kernel: Kernel, available: Mapping[Tensor, object]) -> float:
        missing = [x for x in images(reads(kernel)) if x not in available and x not in candidates[kernel].reads_plain]
        return sum(transposition_cycles(target, x) for x in missing)

    totals: dict[Kernel, dict[bool, float]] = {}  # of a kernel and its descendants, by whether it works in NCHWc

    def best_children(y: Tensor, is_nchwc: bool) -> tuple[float, list[bool]]:
        """The least cycles for the descendants of a result in the given layout, and the layouts of its children."""
        free = [totals[child][True] < totals[child][False] for child in children[y]]
        options = [(transposition_cycles(target, y), free)]
        if not is_nchwc:
            options.append(
                (0, [f and y in candidates[child].reads_plain for child, f in zip(children[y], free, strict=True)])
            )
        elif y not in always_plain:
            options.append((0, [True] * len(free)))
        return min(
            (cycles + sum(totals[child][layout] for child, layout in zip(children[y], layouts, strict=True)), layouts)
            for cycles, layouts in options
        )

    for kernel, candidate in reversed(list(candidates.items())):
        totals[kernel] = {
            is_nchwc: own + sum(best_children(y, is_nchwc)[0] for y in images(writes(kernel)))
            for is_nchwc, own in ((False, candidate.plain), (True, candidate.nchwc + packing(kernel, made_at)))
        }
    chosen: dict[Kernel, bool] = {}
    for kernel in candidates:
        is_nchwc = chosen.setdefault(kernel, totals[kernel][True] < totals[kernel][False])
        for y in images(writes(kernel)):
            chosen.update(zip(children[y], best_children(y, is_nchwc)[1], strict=True))

    nchwc = [kernel for kernel in candidates if chosen[kernel]]
    packed = {y: kernel for kernel in nchwc for y in images(writes(kernel))}
    unpacked = packed.keys() & always_plain.union(*(reads(kernel) for kernel in candidates if not chosen[kernel]))
    cycles = {kernel: candidates[kernel].nchwc + packing(kernel, packed) for kernel in nchwc}
    for y in filter(unpacked.__contains__, packed):
        cycles[packed[y]] += transposition_cycles(target, y)
    return Layouts(cycles, unpacked)
