"""The lists that drive the product kernel, and the choice of its register tiles."""

import functools
from typing import Any

import numpy as np

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.cpu.plan_builder import DeferredArray, PlanBuilder
from tinynet.ir.tensor import Array

L1_WORDS = 5 * 1024  # of the first-level cache that one pass may fill with inputs

_TILES_A_PART = 4  # with fewer, rounding would leave threads idle

Tile = tuple[int, int]


@functools.cache
def _tile_costs(isa: Isa, form: int, unit: int) -> list[tuple[int, int, float, float]]:
    """Each tile's rows and columns, and its cycles for each term and for starting and ending."""
    dot, integers = form == lib.FORM_DOT, form >= lib.FORM_PAIRS
    costs = []
    for m, n in isa.integer_tiles if integers else isa.float_tiles:
        # Bound by multiply-adds, by their latency, by loads, or by instructions; a dot's loads mostly miss L1.
        term = max(m * n / 2, 4.2, (m + n + 1) / 2, (m * n + m + n + 4) / 4.5, 1.1 * (m + n) if dot else 0)
        if m % unit == 0 and (n == 1 or form != lib.FORM_LANEWISE):
            costs.append((m, n, term + 0.06 * n + 0.05 * m + 0.3, 14 + m * n * (3 if dot or integers else 1.5)))
    return costs


@functools.lru_cache(4096)
def best_tile(isa: Isa, rows: int, columns: int, terms: int, form: int, unit: int = 1) -> tuple[float, Tile]:
    """About how few cycles a job takes, and with which tile. A tile's rows are a multiple of `unit`."""
    if form >= lib.FORM_MAX:
        return rows * columns * (4 + 3 * terms), (1, 1)
    costs = _tile_costs(isa, form, unit)
    return min(
        [(ceil_div(rows, m) * ceil_div(columns, n) * (terms * term + ends), (m, n)) for m, n, term, ends in costs]
    )


def pass_depth(channels: int, words_a_channel: int) -> int:
    """How many input channels to take in one pass."""
    return ceil_div(channels, ceil_div(channels * max(1, words_a_channel), L1_WORDS))


class GemmTasks:
    """The jobs of one call. Rows and columns are arrays of (from, to, bias), and terms of (a, b)."""

    def __init__(self, builder: PlanBuilder, form: int, split: int, unit: int = 1) -> None:
        """Rows come in runs of `unit` that a tile must not part."""
        self.builder, self.form, self.split, self.unit = builder, form, split, unit
        self.cycles = 0.0
        self._jobs: list[tuple[Any, ...]] = []
        self._lists: list[Array] = []
        self._length = 0

    def tile(self, rows: int, columns: int, terms: int, *, shared: bool = True) -> tuple[float, Tile]:
        """The job's cycles, and a tile that leaves some for each thread that will share it."""
        isa = self.builder.isa
        cycles, (m, n) = best_tile(isa, rows, columns, terms, self.form, self.unit)
        parts = self.builder.parts(cycles) if shared else 1
        if self.split == lib.SPLIT_ROWS and rows < _TILES_A_PART * parts * m:
            rows = ceil_div(rows, parts)
        elif self.split == lib.SPLIT_COLUMNS and columns < _TILES_A_PART * parts * n:
            columns = ceil_div(columns, parts)
        return cycles, best_tile(isa, rows, columns, terms, self.form, self.unit)[1]

    def _store(self, items: Array, multiple: int = 1, unit: int = 1) -> int:
        position = self._length
        for part in [items, *[items[-unit:]] * (-len(items) % multiple // unit)]:
            self._lists.append(part.ravel())
            self._length += part.size
        return position

    def add(
        self,
        rows: Array,
        columns: Array,
        terms: Array,
        start: int,
        *,
        depth: int = 1,
        run: int = 0,
        tile: Tile | None = None,
        band: tuple[float, float] = (0, 1),
    ) -> None:
        """`terms` are those of `depth` channels. With `run`, they go so many at a time, adding to the result."""
        cycles, best = self.tile(len(rows), len(columns), len(terms), shared=band == (0, 1))
        m, n = tile or best
        self.cycles += cycles
        lines = self._store(rows, m, self.unit), self._store(columns, n)
        first_term, count = self._store(terms), len(terms) // depth
        shape = ceil_div(len(rows), m), ceil_div(len(columns), n), m, n
        run = ceil_div(count, ceil_div(count, run)) if run and count else max(count, 1)
        for done in range(0, max(count, 1), run):
            begins = lib.START_RESULT if done else start
            length, where = min(run, count - done), list(band)
            if self.split == lib.SPLIT_TERMS:
                where = [band[0] + (band[1] - band[0]) * term / count for term in (done, done + length)]
            self._jobs.append((*lines, first_term + 2 * done, *shape, length, where, begins))

    def call(self, fields: dict[str, Any], groups: int = 1, passes: float = 1, parts: int | None = None) -> None:
        lists = {"index": np.concatenate(self._lists, dtype=np.int32), "jobs": DeferredArray("GemmTask[]", self._jobs)}
        counts = {"groups": groups, "job_count": len(self._jobs), "depth": 1, "pass_depth": 1}
        fields = lists | counts | {"form": self.form, "split": self.split} | fields
        self.builder.call(
            lib.KERNEL_PRODUCT, "Product", fields, parts or self.builder.parts(self.cycles * groups * passes)
        )


def by_groups(builder: PlanBuilder, groups: int, otherwise: int) -> int:
    """Share out groups if that comes out even enough."""
    return int(lib.SPLIT_GROUPS) if groups % builder.members == 0 or groups >= 4 * builder.members else otherwise
