"""Choosing the direct kernel's tile, by coordinate descent on an analytical cost model.

Input: a `DirectProblem` and a `Machine`. Output: legal tiles and their estimated times, the best among them.
Invariant: the result depends on nothing else, and never on a timing, so runs repeat bit for bit.
"""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.compiler.tile_search import SHARED_WORDS_OVERHEAD, best_tiles, cartesian
from tinynet.backends.vulkan.kernels.direct import DirectTile
from tinynet.backends.vulkan.kernels.direct_problem import DirectAxis, DirectProblem
from tinynet.backends.vulkan.kernels.reduction import MAX_TURNS, SECTOR_WORDS
from tinynet.backends.vulkan.machine import WARP, Machine
from tinynet.ir.tensor import Array

_MAX_OUTPUTS = 28  # of a thread; more were rarely faster, and often much slower
_MAX_LOADS, _MAX_SOFTWARE_LOADS = 64, 6  # in one step; a software device spends its time compiling them
_PRODUCTS_PER_LOAD = 8  # times the most loads gives the most multiply-adds in one step
_MAX_PATCH = 256  # cells of the image that a thread spans in one step
_MIN_THREADS, _MAX_THREADS = 64, 256
_MIN_SPLIT_STEPS = 64  # of each workgroup that shares a sum
_LINE_WORDS = 32  # of a cache line
_BASE_REGISTERS = 24  # for addresses and counters
_OPERAND_REGISTERS = 128  # the most that the driver gives to operands if it has them
_LIVE_OPERAND_REGISTERS = 64  # the most that it must keep at once, and spills for if it has not
_SERIAL_SUMS = 16  # that a thread adds before the workgroup's tree takes another round
_OVER_TURNS_PENALTY = 1e3  # for each turn of a loop that exceeds `MAX_TURNS`
_SEARCH_ROUNDS = 2
_FIRST_BOXES = 12  # the thread tiles that the search starts from
_KEPT_BOXES, _KEPT_WORKGROUPS = 6, 3  # the thread tiles and the workgroup shapes that each round hands on
_MAX_CHAIN_TURNS = 16  # in which the one workgroup of a chain covers the problem


class _Analysis:
    """What follows from tiles, which are arrays so that many are weighed at once."""

    def __init__(self, p: DirectProblem, t: DirectTile) -> None:
        y, x = p.y, p.x
        self.boxes_m, self.boxes_k, self.terms = t.boxes_m(p), t.boxes_k(p), t.k0 * t.k1 * t.k2
        self.count_m, self.count_n, self.count_k = t.counts(p)
        self.rounds = ceil_div(self.count_k, t.lanes_k * t.splits)
        self.workgroups = ceil_div(self.count_m, t.lanes_m) * ceil_div(self.count_n, t.lanes_n) * t.splits
        self.patch_height = (t.m1 - 1) * y.per_m + (t.k1 - 1) * y.per_k + 1
        self.patch_width = (t.m2 - 1) * x.per_m + (t.k2 - 1) * x.per_k + 1

        columns, vectors = np.minimum(self.patch_width, t.m2 * t.k2), ceil_div(x.start % 4 + self.patch_width, 4)
        self.image_vectors = (
            (x.size % 4 == 0 and x.stride == 1)
            & ((self.boxes_m[2] == 1) | (t.m2 * x.per_m % 4 == 0))
            & ((self.boxes_k[2] == 1) | (t.k2 * x.per_k % 4 == 0))
            & (vectors * 2 <= columns)
        )
        rows = np.minimum(self.patch_height, t.m1 * t.k1)
        self.image_loads = t.m0 * t.k0 * rows * np.where(self.image_vectors, vectors, columns)

        per_group, per_n, per_k0 = p.factor
        forward = x.transposed is None
        whole_planes = (
            (forward and per_k0 == y.taps * x.taps and per_n % 4 == per_group % 4 == 0)
            & (t.k1 * t.k2 == y.taps * x.taps)
            & (self.terms % 4 == 0)
            & (p.k0 % t.k0 == 0)
        )
        factor_vectors = ((t.k2 % 4 == 0) & forward) | whole_planes | ((per_n == 1 and p.n % 4 == 0) & (t.n % 4 == 0))
        self.factor_loads = t.n * self.terms // np.where(factor_vectors, 4, 1)
        self.output_vectors = (x.out % 4 == 0 and x.stride == 1) & (t.m2 % 4 == 0)

        def leaves_image(axis: DirectAxis, cells: Any) -> Any:
            if axis.stride > 1:
                return (axis.k > 1 or axis.offset > 0 or axis.per_k > 1) | (cells > axis.size)
            return (axis.start < 0) | (axis.start + (cells - 1) * axis.per_m + (axis.k - 1) * axis.per_k >= axis.size)

        self.checked = leaves_image(y, self.boxes_m[1] * t.m1) | leaves_image(x, self.boxes_m[2] * t.m2)


def _extents(count: Any, sizes: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """How far `count` neighbours reach along each of three axes."""
    rows = np.ceil(count / sizes[2])
    return np.minimum(np.ceil(rows / sizes[1]), sizes[0]), np.minimum(rows, sizes[1]), np.minimum(count, sizes[2])


def _cache_lines(p: DirectProblem, t: DirectTile, a: _Analysis) -> tuple[Array, Array]:
    """The cache lines that a warp touches in one load of the image, and in one of the factors."""
    first = np.minimum(WARP, np.where(t.k_first, t.lanes_k, t.lanes_m))
    second = np.minimum(WARP / first, np.where(t.k_first, t.lanes_m, t.lanes_n))
    third = np.maximum(np.minimum(WARP, t.threads) / (first * second), 1)
    m, n, k = (np.where(t.k_first, *pair) for pair in ((second, first), (third, second), (first, third)))
    (m0, m1, m2), (k0, k1, k2) = _extents(m, a.boxes_m), _extents(k, a.boxes_k)

    def lines(count: Any, apart: Any) -> Any:
        return 1 + (count - 1) * np.minimum(1, apart / _LINE_WORDS)

    across = (m2 - 1) * t.m2 * p.x.per_m + (k2 - 1) * t.k2 * p.x.per_k
    down = (m1 - 1) * t.m1 * p.y.per_m + (k1 - 1) * t.k1 * p.y.per_k
    row_lines = np.minimum(m2 * k2, 1 + across / _LINE_WORDS)
    plane = np.minimum(m1 * k1 * row_lines, 1 + (down * p.x.size + across) / _LINE_WORDS)
    groups, phases = np.ceil(n * p.groups / a.count_n), p.y.phases * p.x.phases
    image = plane * lines(m0, t.m0 * p.image[1]) * lines(k0, t.k0 * p.image[2]) * groups

    span = ((k1 - 1) * t.k1 * p.x.taps + (k2 - 1) * t.k2) * p.per_tap
    taps = np.minimum(1 + span / _LINE_WORDS, k1 * k2) * (np.minimum(n, phases) if p.per_tap > 1 else 1)
    factors = taps * lines(np.ceil(n / phases), t.n * p.factor[1]) * lines(k0, t.k0 * p.factor[2])
    return np.minimum(image, WARP), np.minimum(factors, WARP)


def _words_read(p: DirectProblem, t: DirectTile, a: _Analysis) -> Any:
    """The distinct words that a workgroup reads, in whole sectors."""
    (m0, m1, m2), (k0, k1, k2) = _extents(t.lanes_m, a.boxes_m), _extents(t.lanes_k * a.rounds, a.boxes_k)
    width = np.minimum((m2 * t.m2 - 1) * p.x.per_m + (k2 * t.k2 - 1) * p.x.per_k + SECTOR_WORDS, p.x.size)
    height = np.minimum((m1 * t.m1 - 1) * p.y.per_m + (k1 * t.k1 - 1) * p.y.per_k + 1, p.y.size)
    n, phases = np.minimum(t.lanes_n, a.count_n), p.y.phases * p.x.phases
    planes = m0 * t.m0 * k0 * t.k0 * np.ceil(n * p.groups / a.count_n)
    factors = np.ceil(n / phases) * phases * t.n * k0 * k1 * k2 * a.terms
    return planes * np.maximum(height * width, SECTOR_WORDS) + factors


def nanoseconds(p: DirectProblem, t: DirectTile, machine: Machine) -> Any:
    """The time of the busiest multiprocessor."""
    a, costs = _Analysis(p, t), machine.direct
    each = ceil_div(a.workgroups, machine.units)
    warps = each * ceil_div(t.threads, WARP)
    steps, products, alone = warps * a.rounds, t.outputs * a.terms, t.lanes_k == 1
    words = a.image_loads * np.where(a.image_vectors, 4, 1) + t.n * a.terms
    loads, sums = a.image_loads + a.factor_loads, t.outputs * ~alone
    outputs = t.outputs / t.lanes_k / np.where(a.output_vectors, 4, 1)  # turns of the epilogue

    allowed = np.minimum(machine.unit_registers // t.threads, machine.thread_registers)
    registers = np.minimum(_BASE_REGISTERS + t.outputs + np.minimum(words + loads, _OPERAND_REGISTERS), allowed)
    spills = np.maximum(_BASE_REGISTERS + t.outputs + np.minimum(words, _LIVE_OPERAND_REGISTERS) - allowed, 0)
    resident = np.minimum(
        machine.unit_registers // (registers * t.threads),
        machine.unit_shared_words // (t.shared_words() + SHARED_WORDS_OVERHEAD),
    )
    waves = np.ceil(each / np.clip(resident, 1, np.minimum(machine.unit_threads // t.threads, machine.unit_workgroups)))

    # Four limits, which overlap in part.
    checks = a.image_loads * a.checked
    issue = steps * (
        costs.step + costs.product * products + costs.bounds_check * checks + costs.spilled_register * spills
    )
    issue = issue + warps * (costs.shared_sum * sums + costs.output * outputs)
    image_lines, factor_lines = _cache_lines(p, t, a)
    lines = costs.image_line * a.image_loads * image_lines + costs.factor_line * a.factor_loads * factor_lines
    cache = steps * (lines + costs.loaded_word * words)
    adding = np.minimum(t.lanes_k, _SERIAL_SUMS + t.lanes_k / _SERIAL_SUMS) * np.ceil(t.outputs / t.lanes_k)
    step_latency = costs.step_latency + costs.product_latency * products
    latency = waves * (a.rounds * step_latency + costs.output_latency * np.ceil(outputs) + costs.sum_latency * adding)
    launch = costs.workgroup * each

    # Fetching the code, the first reads and the last writes come on top.
    code = costs.product_code * products + costs.load_code * loads + costs.output_code * outputs * alone
    run = np.minimum(t.lanes_m, a.boxes_m[2] if p.out[2] > 1 else WARP) * t.m2  # of neighbouring outputs
    sectors = np.clip(p.x.stride * np.where(alone & ~a.output_vectors, t.m2, 1) / SECTOR_WORDS, 1 / run, 1)
    memory = (
        costs.word_read * each * _words_read(p, t, a) + costs.sector_written * warps * t.outputs / t.lanes_k * sectors
    )
    time = np.sqrt(issue**2 + cache**2 + latency**2 + launch**2) + code + costs.sum_code * sums + memory + costs.fixed
    return time * (1 + _OVER_TURNS_PENALTY * (a.rounds > MAX_TURNS) * a.rounds)  # finite, to lead the search away


def _sizes(whole: int, usual: Iterable[int], divisors: Iterable[int]) -> list[int]:
    """The sizes to try along an axis: the `usual` ones below twice its length, and the `divisors` that divide it."""
    return sorted({size for size in usual if size < 2 * whole} | {size for size in divisors if whole % size == 0})


def _thread_tiles(p: DirectProblem, machine: Machine) -> Array:
    """What one thread may take: the first seven fields of a tile."""
    found = cartesian(
        _sizes(p.n, (1, 2, 4, 8), (3, 6)),
        _sizes(p.m0, (1, 2, 4, 8), (3,)),
        _sizes(p.y.m, (1, 2, 4), [p.y.m] * (p.y.m < 8)),
        _sizes(p.x.m, (1, 2, 4, 8), [p.x.m] * (p.x.m < 10)),
        _sizes(p.k0, (1, 2, 4, 8), (3,)),
        _sizes(p.y.k, (), (1, 2, p.y.k if p.y.k < 8 else 1)),
        _sizes(p.x.k, (), (1, 2, 3, 4, 5, 7, 8, 16, p.x.k if p.x.k < 12 else 1)),
    )
    loads = _MAX_SOFTWARE_LOADS if machine.software else _MAX_LOADS
    outputs = found[:, :4].prod(1)
    found = found[(outputs <= _MAX_OUTPUTS) & (found.prod(1) <= _PRODUCTS_PER_LOAD * loads)]
    a = _Analysis(p, DirectTile._make([*found.T, 1, 1, 1, 0, 1]))
    return np.compress(
        (a.image_loads + a.factor_loads <= loads) & (a.patch_height * a.patch_width <= _MAX_PATCH), found, 0
    )


def _workgroup_shapes(p: DirectProblem, machine: Machine) -> Array:
    """How threads may work together: the other five fields."""
    counts = DirectTile(*[1] * len(DirectTile._fields)).counts(p)
    lanes = [_sizes(count, [2**i for i in range(_MAX_THREADS.bit_length())], ()) for count in counts]
    splits = [2**i for i in range(max(counts[2] // _MIN_SPLIT_STEPS, 1).bit_length())]
    found = cartesian(*lanes, (0, 1), splits)
    threads = found[:, :3].prod(1)
    most = min(machine.max_threads, _MAX_THREADS)
    fit = (threads <= most) & (threads >= min(_MIN_THREADS, most, threads.max()))
    _, _, lanes_k, k_first, split = found.T
    return np.compress(fit & ((k_first == 0) | (lanes_k > 1)) & ((split == 1) | (lanes_k >= WARP)), found, 0)


def _pairs(left: Array, right: Array) -> Array:
    """Each row of `left` joined with each row of `right`."""
    return np.hstack([np.repeat(left, len(right), 0), np.tile(right, (len(left), 1))])


def _times(p: DirectProblem, tiles: Array, machine: Machine, split_cost: float) -> Array:
    """The estimate for each tile, with the merging of split sums; infinite if it needs too much shared memory."""
    t = DirectTile(*tiles.T)
    splitting = (t.splits > 1) * (split_cost + t.splits * p.outputs * machine.stream.partial_sum)
    return np.where(t.shared_words() <= machine.shared_words, nanoseconds(p, t, machine) + splitting, np.inf)


@functools.lru_cache(256)
def direct_tiles(p: DirectProblem, machine: Machine, split_cost: float, keep: int) -> tuple[Array, Array]:
    """The best `keep` tiles. Thread tiles and workgroup shapes improve in turn, as their pairs are too many."""
    boxes, shapes = _thread_tiles(p, machine), _workgroup_shapes(p, machine)
    chosen = boxes[np.linspace(0, len(boxes) - 1, _FIRST_BOXES).astype(int)]
    seen: list[tuple[Array, Array]] = []
    for _ in range(_SEARCH_ROUNDS):
        tiles = _pairs(chosen, shapes)
        seen.append((tiles, times := _times(p, tiles, machine, split_cost)))
        times = times.reshape(len(chosen), -1)
        best = list(dict.fromkeys(times.argmin(1)[times.min(1).argsort(kind="stable")]))[:_KEPT_WORKGROUPS]
        tiles = _pairs(boxes, shapes[best])
        seen.append((tiles, times := _times(p, tiles, machine, split_cost)))
        chosen = boxes[times.reshape(len(boxes), -1).min(1).argsort(kind="stable")[:_KEPT_BOXES]]
    tiles, times = map(np.concatenate, zip(*seen, strict=True))
    return best_tiles(tiles, times, keep)


def chained_machine(machine: Machine) -> Machine:
    """One multiprocessor that runs one workgroup at a time, as a stage of a chain has."""
    return replace(machine, units=1, unit_workgroups=1, direct=machine.chained_direct)


@functools.lru_cache(256)
def chained_direct_tiles(p: DirectProblem, machine: Machine, threads: int, keep: int) -> tuple[Array, Array]:
    """Tiles for one workgroup of `threads` threads, whose lanes fit the problem instead of being powers of two."""
    # The choices of `lanes_k` and `k_first`. With one lane along k, the latter makes no difference.
    sharing = [(1, False), *((2**i, k_first) for i in range(1, threads.bit_length()) for k_first in (False, True))]
    pairs = _pairs(_thread_tiles(p, machine), np.array(sharing))
    *box, wanted_lanes_k, k_first = pairs.T
    count_m, count_n, count_k = DirectTile._make([*box, 1, 1, 1, 0, 1]).counts(p)
    lanes_k = ceil_div(count_k, ceil_div(count_k, wanted_lanes_k))
    turns_m = ceil_div(count_m, threads // lanes_k)
    lanes_m = ceil_div(count_m, turns_m)
    turns_n = ceil_div(count_n, threads // (lanes_k * lanes_m))
    tiles = np.stack([*box, lanes_m, ceil_div(count_n, turns_n), lanes_k, k_first, np.ones_like(lanes_k)], 1)
    turns, busy = turns_m * turns_n, DirectTile(*tiles.T).threads
    few_turns = turns <= max(_MAX_CHAIN_TURNS, np.min(turns))
    tiles = tiles[few_turns & (busy * 8 >= busy.max()) & (wanted_lanes_k < 2 * count_k)]
    return best_tiles(tiles, _times(p, tiles, chained_machine(machine), 0), keep)
