"""Choosing the GEMM kernel's tile, by exhaustive search on an analytical cost model.

Input: a `GemmShape`, an `Engine` and a `Machine`. Output: legal tiles and their estimated times, the best among them.
Invariant: the result depends on nothing else, and never on a timing, so runs repeat bit for bit.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.compiler.tile_search import SHARED_WORDS_OVERHEAD, best_tiles, cartesian
from tinynet.backends.vulkan.kernels.fragments import Engine
from tinynet.backends.vulkan.kernels.gemm_problem import GemmShape, OperandFormat
from tinynet.backends.vulkan.kernels.gemm_tile import GemmTile
from tinynet.backends.vulkan.kernels.group import MAX_STATE_WORDS
from tinynet.backends.vulkan.kernels.powers_of_two import power_of_two_dividing
from tinynet.backends.vulkan.kernels.reduction import MAX_TURNS
from tinynet.backends.vulkan.machine import REGISTER_STEP, Machine
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS
from tinynet.ir.tensor import Array

_MIN_WARPS = 2
_WARP_COUNTS = (2, 4, 8, 12, 16)  # of a workgroup; others load a multiprocessor's schedulers unevenly
_MAX_SUM_FRAGMENTS = 16  # of C, in the registers of one warp
_MAX_STEP_FRAGMENTS = 64  # along M, N and K together, of one warp in a step
_BASE_REGISTERS = 32  # for addresses and counters
_MAX_LOADS, _MAX_SOFTWARE_VECTORS = 64, 4  # of a thread in a step; each is unrolled code
_MAX_PRODUCTS, _MAX_SOFTWARE_PRODUCTS, _MAX_FLOAT_PRODUCTS = 216, 6, 16  # of fragments, in a warp's step; likewise
_SPLIT_WAVES = (0.5, 1, 2, 3, 4)  # split-K aims at this many workgroups on each multiprocessor
_SCHEDULERS = 4  # of a multiprocessor; fewer warps than this leave some of its matrix units idle
_LOAD_PRODUCTS = 2.3  # the products of fragments whose code is as long as that of a load
_LINE_BYTES = 128
_PIXEL_ROWS = (1, 2, 3, 4)  # that a tile's fragments of pixels may form, where taps share the image
_MAX_WASTE = 1.35  # a tile's padded work, relative to that of the tile that pads least


def _elements_per_load(operand: OperandFormat, engine: Engine) -> int:
    return power_of_two_dividing(operand.run, min(VECTOR_WORDS * operand.element.per_word, engine.chunk))


class _Analysis:
    """What follows from tiles, which are arrays so that many are weighed at once. Counts are for one step."""

    def __init__(self, shape: GemmShape, engine: Engine, t: GemmTile) -> None:
        element, m, n, k = engine.shape
        parts = 1 + engine.split
        self.threads = threads = t.warps * engine.warp
        rows, columns, depth = t.m // t.warps_m // m, t.n // t.warps_n // n, t.k // t.warps_k // k
        self.products = rows * columns * depth * shape.taps * (3 if engine.split else 1)  # of fragments, by one warp
        pixels = depth if shape.gradient else rows
        run = np.minimum(pixels, t.columns)  # neighbouring columns, whose taps share fragments of the image
        cells = (
            pixels
            / run
            * np.minimum((run - 1) * shape.column_step + (shape.taps - 1) * shape.tap_step + 1, run * shape.taps)
        )
        if shape.gradient:
            loaded, held = rows * m * depth + columns * n * cells, rows * m + columns * n * shape.taps
        else:
            loaded, held = depth * (cells * m + columns * n * shape.taps), cells * m + columns * n
        self.fragment_bytes = loaded * k * parts * 4 / element.per_word

        self.vectors = self.loads = self.loaded_bytes = self.lines = self.converted = self.staged_bytes = 0.0
        self.conflicting = in_flight = 0.0
        for box, operand in zip(t.boxes(shape), (shape.a, shape.b), strict=True):
            per_load, size = _elements_per_load(operand, engine), 4 / operand.element.per_word
            vectors = np.ceil(box.elements / engine.chunk / threads)
            self.vectors = self.vectors + vectors
            self.loads = self.loads + vectors * engine.chunk / per_load
            in_flight = in_flight + vectors * engine.chunk * max(size / 4, 1 / per_load)
            self.loaded_bytes = self.loaded_bytes + box.elements * size
            self.lines = self.lines + box.elements * size / np.minimum(box.depth * size, _LINE_BYTES)
            self.staged_bytes = self.staged_bytes + box.elements * parts * 4 / element.per_word
            line_vectors = box.depth // engine.chunk
            no_power_of_two = (line_vectors & (line_vectors - 1)) > 0
            self.conflicting = self.conflicting + box.elements * no_power_of_two
            if operand.element not in (element, Element.BFLOAT16_PAIR):
                self.converted = self.converted + box.elements * parts
        sums, apart = t.m * t.sums_n(shape) * t.warps_k / threads, t.sums_apart(shape, engine)
        self.added_fragments = apart * sums * engine.warp / (m * n)
        operands = (
            held * k * parts / element.per_word / engine.warp if engine.on_matrix_units else (rows + columns) * k**2
        )
        self.registers = _BASE_REGISTERS + sums * (1 + apart) + in_flight + self.vectors + operands


def nanoseconds(shape: GemmShape, engine: Engine, t: GemmTile, machine: Machine) -> Any:
    """The time of the busiest multiprocessor: its throughput limits and its latency, which overlap in part."""
    return _nanoseconds(shape, engine, t, _Analysis(shape, engine, t), machine)


def _nanoseconds(shape: GemmShape, engine: Engine, t: GemmTile, a: _Analysis, machine: Machine) -> Any:
    element, m, n, k = engine.shape
    costs = machine.gemm if engine.on_matrix_units else machine.float_gemm
    steps, each = t.steps(shape), ceil_div(t.workgroups(shape), machine.units)
    shared = np.maximum(t.staging_words(shape, engine), t.strip_words(shape, engine)) + SHARED_WORDS_OVERHEAD
    registers = np.minimum(np.ceil(a.registers / REGISTER_STEP) * REGISTER_STEP, machine.thread_registers)
    resident = np.minimum(machine.unit_registers // (registers * a.threads), machine.unit_shared_words // shared)
    resident = np.minimum(resident, np.minimum(machine.unit_threads // a.threads, machine.unit_workgroups))
    resident = np.maximum(resident // machine.tenants, 1)

    product = costs.product / (2 if element is Element.INT8 else 1)
    one_warp, together = a.products * m * n * k * product * _SCHEDULERS, np.minimum(each, resident) * machine.tenants
    arithmetic = one_warp * np.ceil(t.warps * together / _SCHEDULERS) / together
    staging = costs.staged_byte * a.staged_bytes + costs.converted_element * a.converted
    staging += costs.conflicting_element * a.conflicting
    loading = costs.loaded_byte * a.loaded_bytes + costs.loaded_line * a.lines
    warp_moves = costs.fragment_byte * a.fragment_bytes + costs.warp_load * a.loads + costs.warp_step
    step = np.hypot(arithmetic, staging + loading + t.warps * warp_moves)
    outputs, formulas = t.m * t.sums_n(shape), shape.epilogue * (t.splits == 1)
    output = costs.output + costs.output_op * formulas + costs.shared_sum * (t.warps_k - 1)
    output += costs.output_row * t.warps_n / t.n + costs.lone_output * (together == 1)
    throughput = machine.tenants * each * (steps * step + output * outputs)

    serial = costs.serial_product * one_warp * np.ceil(t.warps / _SCHEDULERS) + costs.serial_byte * a.staged_bytes
    serial += costs.step_latency + costs.added_fragment * a.added_fragments
    finishing = costs.output_latency * outputs / a.threads
    latency = np.ceil(each / resident) * (steps * serial + finishing + costs.workgroup_latency)
    return np.hypot(throughput, latency) + costs.fixed


@functools.cache
def _all_tiles(engine: Engine, gradient: bool, sharing: bool) -> Array:
    """The candidates before anything is known of the problem's size. With `sharing`, taps share a staged image."""
    _, m, n, k = engine.shape
    # The fields are those of a `GemmTile`, but the first three begin as one warp's numbers of fragments.
    counts = (1, 2, 3, 4, 6, 8)
    found = cartesian((1, 2, 3, 4, 6), (1, 2, 3, 4), counts, counts, counts, (1, 2, 4), (1,), (1,))
    t = GemmTile(*found.T)
    fit_registers = (t.m * t.n <= _MAX_SUM_FRAGMENTS) & (t.m * t.n * t.k <= _MAX_STEP_FRAGMENTS)
    t = GemmTile(*found[np.isin(t.warps, _WARP_COUNTS) & fit_registers].T)
    t = t._replace(m=t.m * t.warps_m * m, n=t.n * t.warps_n * n, k=t.k * t.warps_k * k)
    if not sharing:
        return np.column_stack(t)
    pixels = t.k // k if gradient else t.m // m  # in fragments, which lie side by side or in a few rows
    choices = [(t._replace(columns=pixels // rows), (pixels % rows == 0) & (pixels > rows)) for rows in _PIXEL_ROWS]
    return np.concatenate([np.column_stack(tiles)[fits] for tiles, fits in choices])


def _legal_tiles(shape: GemmShape, engine: Engine, machine: Machine, threads: int | None, totals: bool) -> Array:
    """Those that fit the threads, shared memory and registers, and waste little on padding. None splits K yet."""
    found = _all_tiles(engine, shape.gradient, shape.taps > 1)
    t = GemmTile(*found.T)
    used = t.warps * engine.warp
    if machine.tenants > 1:  # equal workgroups can share a dispatch, and two of this size fit whatever their registers
        threads = min(_SCHEDULERS * engine.warp, machine.max_threads)
    legal = (used == threads) if threads else (t.warps >= _MIN_WARPS) & (used <= machine.max_threads)
    legal &= np.maximum(t.staging_words(shape, engine), t.strip_words(shape, engine)) <= machine.shared_words
    legal &= t.sums_n(shape) <= used * VECTOR_WORDS
    if totals:  # the epilogue passes each thread's states through shared memory
        legal &= MAX_STATE_WORDS * used * VECTOR_WORDS * (1 + VECTOR_WORDS / t.n) <= machine.shared_words
    found = found[legal]
    t = GemmTile(*found.T)
    a = _Analysis(shape, engine, t)
    legal = a.registers <= np.minimum(machine.unit_registers // a.threads, machine.thread_registers)
    legal &= (a.loads <= _MAX_LOADS) & (
        a.products <= (_MAX_PRODUCTS if engine.on_matrix_units else _MAX_FLOAT_PRODUCTS)
    )
    quick = legal & (a.vectors <= _MAX_SOFTWARE_VECTORS) & (a.products <= _MAX_SOFTWARE_PRODUCTS * (1 + engine.split))
    if machine.software and quick.any():
        legal = quick
    padded = np.prod(t.blocks(shape), 0) * (t.m * t.n * t.k).astype(float)
    most = _MAX_WASTE * (2 if threads and machine.tenants == 1 else 1) * padded[legal].min(initial=np.inf)
    return np.compress(legal & (padded <= most), found, 0)


def _with_splits(tiles: Array, shape: GemmShape, machine: Machine) -> Array:
    """The tiles, and copies of them that split K so as to fill the device."""
    t = GemmTile(*tiles.T)
    steps, found, before = t.steps(shape), [tiles], t.splits
    for waves in _SPLIT_WAVES:
        wanted = np.clip(int(waves * machine.units) // t.workgroups(shape), ceil_div(steps, MAX_TURNS), steps)
        splits = ceil_div(steps, ceil_div(steps, wanted))  # so that no split is empty
        found.append(np.column_stack([tiles[:, :-1], splits])[splits > before])
        before = splits
    return np.concatenate(found)


@functools.lru_cache(256)
def gemm_tiles(
    shape: GemmShape,
    engine: Engine,
    machine: Machine,
    split_cost: float | None,
    threads: int | None,
    totals: bool,
    keep: int,
) -> tuple[Array, Array]:
    """The best `keep` tiles, and their times.

    Without a `split_cost`, K is not split. With `threads`, this is a stage of a chain. With `totals`, the epilogue
    also reduces its outputs.
    """
    tiles = _legal_tiles(shape, engine, machine, threads, totals)
    if split_cost is not None:
        tiles = _with_splits(tiles, shape, machine)
    t = GemmTile(*tiles.T)
    a = _Analysis(shape, engine, t)
    times = _nanoseconds(shape, engine, t, a, replace(machine, units=1, unit_workgroups=1) if threads else machine)
    partial_sums = t.splits * shape.products * shape.sizes[0] * shape.sizes[1]
    merging = (t.splits > 1) * ((split_cost or 0) + partial_sums * machine.stream.partial_sum)
    times = times + merging + machine.stream.cold_step * (a.products + _LOAD_PRODUCTS * a.loads)
    too_long = ceil_div(t.steps(shape), MAX_TURNS) ** 2  # a finite penalty, as every tile may exceed the limit
    return best_tiles(tiles, times * too_long, keep)
