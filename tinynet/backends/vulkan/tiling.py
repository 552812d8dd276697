"""How a contraction is shared among threads: the choices, what follows from them, and a model of their cost.

The choice depends on shapes and limits alone, never on timing, so runs repeat bit for bit.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tinynet.backends.vulkan.contraction import Contraction, Side
from tinynet.backends.vulkan.device import Limits
from tinynet.ir.tensor import Array

WARP = 32  # only the costs assume this
MAX_ROUNDS = 2**13  # Mesa's software device ends a thread's loops after 65,535 turns in all
MAX_TILE = 28  # outputs of a thread; more were rarely faster, and often much slower


class Tiling(NamedTuple):
    """The settings of contract.comp that these name. Fields are numbers, or arrays of them to weigh many at once."""

    tile_n: Any
    tile_0: Any
    tile_1: Any
    tile_2: Any
    step_0: Any
    step_1: Any
    step_2: Any
    lanes_m: Any
    lanes_n: Any
    lanes_k: Any
    k_first: Any
    splits: Any


def parts(whole: Any, part: Any) -> Any:
    return -(-whole // part)


class Layout:
    """What follows from a tiling."""

    def __init__(self, c: Contraction, t: Tiling) -> None:
        y, x = c.y, c.x
        self.threads = t.lanes_m * t.lanes_n * t.lanes_k
        self.tile, self.step = t.tile_n * t.tile_0 * t.tile_1 * t.tile_2, t.step_0 * t.step_1 * t.step_2
        self.tiles = parts(c.m0, t.tile_0), parts(y.m, t.tile_1), parts(x.m, t.tile_2)
        self.steps = parts(c.k0, t.step_0), y.k // t.step_1, x.k // t.step_2
        self.tiles_m = self.tiles[0] * self.tiles[1] * self.tiles[2]
        self.tiles_n = c.groups * parts(c.n, t.tile_n) * y.phases * x.phases
        self.all_steps = self.steps[0] * self.steps[1] * self.steps[2]
        self.rounds = parts(self.all_steps, t.lanes_k * t.splits)
        self.workgroups = parts(self.tiles_m, t.lanes_m) * parts(self.tiles_n, t.lanes_n) * t.splits
        self.shared = (self.threads + t.lanes_m * t.lanes_n * t.k_first + 31) * self.tile * (t.lanes_k > 1)
        self.patch_height = (t.tile_1 - 1) * y.per_m + (t.step_1 - 1) * y.per_k + 1
        self.patch_width = (t.tile_2 - 1) * x.per_m + (t.step_2 - 1) * x.per_k + 1

        columns, quads = np.minimum(self.patch_width, t.tile_2 * t.step_2), parts(c.start(x) % 4 + self.patch_width, 4)
        self.image_quads = (
            (x.size % 4 == 0 and x.stride == 1)
            & ((self.tiles[2] == 1) | (t.tile_2 * x.per_m % 4 == 0))
            & ((self.steps[2] == 1) | (t.step_2 * x.per_k % 4 == 0))
            & (quads * 2 <= columns)
        )
        rows = np.minimum(self.patch_height, t.tile_1 * t.step_1)
        self.image_loads = t.tile_0 * t.step_0 * rows * np.where(self.image_quads, quads, columns)

        per_group, per_n, per_k0 = c.factor
        in_rows = (t.step_2 % 4 == 0) & (not c.transposed)
        whole_planes = (
            (not c.transposed and per_k0 == y.taps * x.taps and per_n % 4 == per_group % 4 == 0)
            & (t.step_1 * t.step_2 == y.taps * x.taps)
            & (self.step % 4 == 0)
            & (c.k0 % t.step_0 == 0)
        )
        self.quads_along_k = in_rows | whole_planes
        self.quads_along_n = (per_n == 1 and c.n % 4 == 0) & (t.tile_n % 4 == 0)
        self.factor_loads = t.tile_n * self.step // np.where(self.quads_along_k | self.quads_along_n, 4, 1)
        self.out_quads = (x.out % 4 == 0 and x.stride == 1) & (t.tile_2 % 4 == 0)

        def leaves_image(side: Side, tiles: Any, tile: Any) -> Any:
            if side.stride > 1:
                return (side.k > 1 or side.offset > 0 or side.dilation > 1) | (tiles * tile > side.size)
            start = c.start(side)
            return (start < 0) | (start + (tiles * tile - 1) * side.per_m + (side.k - 1) * side.per_k >= side.size)

        self.y_checked = leaves_image(y, self.tiles[1], t.tile_1)
        self.x_checked = leaves_image(x, self.tiles[2], t.tile_2)


def _spread(count: Any, sizes: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """How far `count` neighbours reach along each of three axes."""
    rows = np.ceil(count / sizes[2])
    return np.minimum(np.ceil(rows / sizes[1]), sizes[0]), np.minimum(rows, sizes[1]), np.minimum(count, sizes[2])


def _lines(c: Contraction, t: Tiling, lay: Layout) -> tuple[Array, Array]:
    """The cache lines that a warp touches in one load of the image, and in one of the factors."""
    first = np.minimum(WARP, np.where(t.k_first, t.lanes_k, t.lanes_m))
    second = np.minimum(WARP / first, np.where(t.k_first, t.lanes_m, t.lanes_n))
    third = np.maximum(np.minimum(WARP, lay.threads) / (first * second), 1)
    m, n, k = (np.where(t.k_first, a, b) for a, b in ((second, first), (third, second), (first, third)))
    (m0, m1, m2), (k0, k1, k2) = _spread(m, lay.tiles), _spread(k, lay.steps)
    across = (m2 - 1) * t.tile_2 * c.x.per_m + (k2 - 1) * t.step_2 * c.x.per_k
    down = (m1 - 1) * t.tile_1 * c.y.per_m + (k1 - 1) * t.step_1 * c.y.per_k
    plane = np.minimum(m1 * k1 * np.minimum(m2 * k2, 1 + across / 32), 1 + (down * c.x.size + across) / 32)

    def runs(count: Any, apart: Any) -> Any:
        return 1 + (count - 1) * np.minimum(1, apart / 32)

    groups = np.ceil(n * c.groups / lay.tiles_n)
    image = plane * runs(m0, t.tile_0 * c.image[1]) * runs(k0, t.step_0 * c.image[2]) * groups
    within = np.minimum(1 + ((k1 - 1) * t.step_1 * c.x.taps + (k2 - 1) * t.step_2) * c.per_tap / 32, k1 * k2)
    within = within * (np.minimum(n, c.y.phases * c.x.phases) if c.per_tap > 1 else 1)
    factors = (
        within * runs(np.ceil(n / (c.y.phases * c.x.phases)), t.tile_n * c.factor[1]) * runs(k0, t.step_0 * c.factor[2])
    )
    return np.minimum(image, WARP), np.minimum(factors, WARP)


def _footprint(c: Contraction, t: Tiling, lay: Layout) -> Any:
    """The words that a workgroup reads, in sectors of eight."""
    (m0, m1, m2), (k0, k1, k2) = _spread(t.lanes_m, lay.tiles), _spread(t.lanes_k * lay.rounds, lay.steps)
    width = np.minimum((m2 * t.tile_2 - 1) * c.x.per_m + (k2 * t.step_2 - 1) * c.x.per_k + 8, c.x.size)
    height = np.minimum((m1 * t.tile_1 - 1) * c.y.per_m + (k1 * t.step_1 - 1) * c.y.per_k + 1, c.y.size)
    n, phases = np.minimum(t.lanes_n, lay.tiles_n), c.y.phases * c.x.phases
    image = m0 * t.tile_0 * k0 * t.step_0 * np.maximum(height * width, 8) * np.ceil(n * c.groups / lay.tiles_n)
    return image + np.ceil(n / phases) * t.tile_n * k0 * k1 * k2 * lay.step * phases


def _nanoseconds(c: Contraction, t: Tiling, lay: Layout, units: int) -> Any:
    """A multiprocessor's time. The factors are fitted to timings of several thousand tilings on an NVIDIA H200."""
    each = parts(lay.workgroups, units)
    warps = each * parts(lay.threads, WARP)
    turns, products, alone = warps * lay.rounds, lay.tile * lay.step, t.lanes_k == 1
    words = lay.image_loads * np.where(lay.image_quads, 4, 1) + t.tile_n * lay.step
    loads, sums = lay.image_loads + lay.factor_loads, lay.tile * ~alone
    outputs = lay.tile / t.lanes_k / np.where(lay.out_quads, 4, 1)  # turns of the epilogue

    allowed = np.minimum(2**16 // lay.threads, 255)
    registers = np.minimum(24 + lay.tile + np.minimum(words + loads, 128), allowed)
    spills = np.maximum(24 + lay.tile + np.minimum(words, 64) - allowed, 0)
    resident = np.minimum(2**16 // (registers * lay.threads), 56_000 // (lay.shared + 256))
    waves = np.ceil(each / np.clip(resident, 1, np.minimum(2048 // lay.threads, 32)))

    # Four limits, which overlap in part.
    checks = lay.image_loads * (lay.y_checked | lay.x_checked)
    issue = turns * (4.3 + 0.21 * products + 0.27 * checks + 0.63 * spills)
    issue = issue + warps * (1.8 * sums + 1.2 * outputs)
    image_lines, factor_lines = _lines(c, t, lay)
    lines = 0.19 * lay.image_loads * image_lines + 0.13 * lay.factor_loads * factor_lines
    cache = turns * (lines + 0.37 * words)
    adding = np.minimum(t.lanes_k, 16 + t.lanes_k / 16) * np.ceil(lay.tile / t.lanes_k)
    latency = waves * (lay.rounds * (200 + products) + 52 * np.ceil(outputs) + 4.7 * adding)
    launch = 76 * each

    # Fetching the code, the first reads and the last writes come on top.
    code = 1.4 * products + 12 * loads + 46 * outputs * alone + 20 * sums
    run = np.minimum(t.lanes_m, lay.tiles[2] if c.out[2] > 1 else WARP) * t.tile_2  # of neighbouring outputs
    sectors = np.clip(c.x.stride * np.where(alone & ~lay.out_quads, t.tile_2, 1) / 8, 1 / run, 1)
    memory = 0.01 * each * _footprint(c, t, lay) + 8.6 * warps * lay.tile / t.lanes_k * sectors
    return np.sqrt(issue**2 + cache**2 + latency**2 + launch**2) + code + memory


def _cost(c: Contraction, candidates: Array, limits: Limits, split_cost: float) -> Array:
    t = Tiling(*candidates.T)
    lay = Layout(c, t)
    outputs = c.groups * c.n * c.m0 * c.y.out * c.x.out
    cost = _nanoseconds(c, t, lay, limits.units) + (t.splits > 1) * (split_cost + t.splits * outputs / 500)
    cost = cost * (1 + 1e3 * (lay.rounds > MAX_ROUNDS) * lay.rounds)  # finite, to lead the search away from these
    return np.where(lay.shared <= limits.shared, cost, np.inf)


def _sizes(whole: int, usual: Iterable[int], divisors: Iterable[int]) -> list[int]:
    return sorted({size for size in usual if size < 2 * whole} | {size for size in divisors if whole % size == 0})


def _product(*options: Iterable[int]) -> Array:
    return np.stack(np.meshgrid(*map(list, options), indexing="ij"), -1).reshape(-1, len(options))


def boxes(c: Contraction, limits: Limits) -> Array:
    """What one thread may take: the first seven fields of a tiling."""
    found = _product(
        _sizes(c.n, (1, 2, 4, 8), (3, 6)),
        _sizes(c.m0, (1, 2, 4, 8), (3,)),
        _sizes(c.y.m, (1, 2, 4), [c.y.m] * (c.y.m < 8)),
        _sizes(c.x.m, (1, 2, 4, 8), [c.x.m] * (c.x.m < 10)),
        _sizes(c.k0, (1, 2, 4, 8), (3,)),
        _sizes(c.y.k, (), (1, 2, c.y.k if c.y.k < 8 else 1)),
        _sizes(c.x.k, (), (1, 2, 3, 4, 5, 7, 8, 16, c.x.k if c.x.k < 12 else 1)),
    )
    lay = Layout(c, Tiling._make([*found.T, 1, 1, 1, 0, 1]))
    loads = 6 if limits.units == 1 else 64  # a software device spends its time compiling them
    small = (lay.tile <= MAX_TILE) & (lay.tile * lay.step <= 8 * loads) & (lay.image_loads + lay.factor_loads <= loads)
    return np.compress(small & (lay.patch_height * lay.patch_width <= 256), found, 0)


def crews(c: Contraction, limits: Limits, may_split: bool) -> Array:
    """How threads may work together: the other five fields."""
    most = Layout(c, Tiling(*[1] * 12))
    lanes = [_sizes(size, [2**i for i in range(9)], ()) for size in (most.tiles_m, most.tiles_n, most.all_steps)]
    shares = [2**i for i in range(24 if may_split else 1) if i == 0 or 2**i * 64 <= most.all_steps]
    found = _product(*lanes, (0, 1), shares)
    threads = found[:, :3].prod(1)
    fit = (threads <= min(limits.threads, 256)) & (threads >= min(64, limits.threads, threads.max()))
    _, _, lanes_k, k_first, splits = found.T
    return np.compress(fit & (k_first < lanes_k) & ((splits == 1) | (lanes_k >= WARP)), found, 0)


def _pairs(boxes_: Array, crews_: Array) -> Array:
    return np.hstack([np.repeat(boxes_, len(crews_), 0), np.tile(crews_, (len(boxes_), 1))])


@functools.lru_cache(1024)
def best_tiling(c: Contraction, limits: Limits, split_cost: float | None) -> Tiling:
    """Boxes and crews improve in turn, as there are too many pairs to weigh. Without a `split_cost`, nothing splits."""
    all_boxes, all_crews = boxes(c, limits), crews(c, limits, split_cost is not None)
    chosen = all_boxes[np.linspace(0, len(all_boxes) - 1, 12).astype(int)]
    for _ in range(2):
        costs = _cost(c, _pairs(chosen, all_crews), limits, split_cost or 0).reshape(len(chosen), -1)
        good = all_crews[list(dict.fromkeys(costs.argmin(1)[costs.min(1).argsort(kind="stable")]))[:3]]
        pairs = _pairs(all_boxes, good)
        costs = _cost(c, pairs, limits, split_cost or 0)
        chosen = all_boxes[costs.reshape(len(all_boxes), -1).min(1).argsort(kind="stable")[:6]]
    return Tiling(*pairs[costs.argmin()].tolist())
