"""Gather and scatter as products, in whichever of three ways fills the vector lanes best.

Lanes hold *samples* whenever a block has several. For blocks of one they hold *pixels*, or output *channels* where
images are small. The micro-kernel is the same, and only its lists differ.
"""

from typing import Any, NamedTuple

import numpy as np

from tinynet._cpu import lib
from tinynet.backends.cpu.builder import Builder, Place
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.cpu.jobs import Jobs, best_tile
from tinynet.backends.cpu.layout import Layout, Planes
from tinynet.backends.cpu.links import Link, exact_links, outer, steps, sweep
from tinynet.backends.cpu.moves import copy_cycles
from tinynet.backends.cpu.packing import Packing
from tinynet.backends.cpu.staging import Staging
from tinynet.graph.geometry import Axis, Geometry, table_array
from tinynet.graph.tensor import Array, Tensor

L1_WORDS = 5 * 1024  # of the first-level cache that one pass may fill with inputs

Bounds = tuple[float, float]


def _plane(geometry: Geometry) -> tuple[Axis, Axis]:
    y, x = geometry.plane
    if all(axis == Axis(axis.wide, axis.wide) for axis in (y, x)):  # 1×1: the image is one long row
        return Axis(1, 1), Axis(y.wide * x.wide, y.wide * x.wide)
    return y, x


class Connection:
    """A geometry seen from input to output. Channel counts and weight strides are those of one group."""

    def __init__(self, geometry: Geometry, transposed: bool) -> None:
        self.y, self.x = (sweep(axis, transposed) for axis in _plane(geometry))
        self.groups, self.taps = geometry.groups, self.y.kernel * self.x.kernel
        wide, narrow = geometry.wide_channels // self.groups, geometry.narrow_channels // self.groups
        self.group_stride = narrow * wide * self.taps
        sides = [(wide, self.taps), (narrow, wide * self.taps)]
        (self.inputs, self.in_stride), (self.outputs, self.out_stride) = sides[:: -1 if transposed else 1]
        self.table = None if geometry.table is None else table_array(geometry.table)
        if self.table is not None and transposed:
            self.table = self.table.T
        self.cells = self.y.out_size * self.x.out_size
        self.phases = min(self.y.out_step, self.y.out_size) * min(self.x.out_step, self.x.out_size)

    def channel_sets(self) -> list[tuple[Array, Array]]:
        """Runs of (outputs, inputs) in which every pair is connected."""
        if self.table is None:
            return [(np.arange(self.outputs), np.arange(self.inputs))]
        sets: dict[bytes, list[int]] = {}
        for output, row in enumerate(self.table):
            sets.setdefault(row.tobytes(), []).append(output)
        return [(np.array(outputs), np.flatnonzero(self.table[outputs[0]])) for outputs in sets.values()]

    def sample_links(self, lanes: int, vector: int) -> list[Link]:
        return exact_links(self.y, self.x, lanes, lanes, steps(lanes // vector, vector, vector))

    def typical_set(self) -> tuple[int, int, int]:
        """How many sets there are in all groups, and their outputs and inputs, for estimates."""
        if self.table is None:
            return self.groups, self.outputs, self.inputs
        return self.outputs, 1, int(self.table.sum()) // self.outputs + 1

    def staging_cycles(self, staging: Staging, vector: int) -> float:
        return self.groups * (
            self.inputs * staging.inputs.cycles(vector) + self.outputs * staging.outputs.cycles(vector)
        )


class Choice(NamedTuple):
    cycles: float  # for one block
    across_channels: bool

    @staticmethod
    def between(plain: float, across_channels: float) -> "Choice":
        return min(Choice(plain, False), Choice(across_channels, True))


def choose(c: Connection, isa: Isa, lanes: int, static: bool) -> Choice:
    """`static` says that the weights seldom change, so that packing them is free."""
    vector, (sets, outputs, inputs) = isa.lanes, c.typical_set()
    terms, positions = -(-inputs * c.taps // c.phases), -(-c.cells // c.phases)
    if lanes > 1:
        return Choice(sets * best_tile(isa, outputs * c.phases, positions * lanes // vector, terms)[0], False)
    staging = Staging(c.y, c.x, vector)
    pixels = sets * best_tile(isa, outputs * c.phases, staging.vectors, terms)[0] + c.staging_cycles(staging, vector)
    if c.table is not None:
        return Choice(pixels, False)
    channels = sets * best_tile(isa, positions, -(-outputs // vector) * c.phases, terms)[0]
    channels += copy_cycles(sets * c.cells * (outputs + vector) + (0 if static else sets * c.group_stride), vector)
    return Choice.between(pixels, channels)


def _passes(c: Connection, words_a_channel: int) -> int:
    """How many input channels to take in one pass."""
    return c.inputs if c.table is not None else -(-c.inputs // -(-c.inputs * words_a_channel // L1_WORDS))


def _clamping(bounds: Bounds | None) -> dict[str, Any]:
    return {} if bounds is None else {"clamps": True, "low": bounds[0], "high": bounds[1]}


def _weights_times_vectors(
    builder: Builder,
    c: Connection,
    links: list[Link],
    weights: list[Place],
    x: Planes,
    y: Planes,
    bounds: Bounds | None,
    overlaps: bool = False,
) -> None:
    """Rows are output channels, and columns are vectors of samples or pixels. Columns that overlap cannot resume."""
    jobs, (weight, *bias) = Jobs(builder, lib.FORM_SCALED), weights
    main = max(links, key=lambda link: len(link.cells) * len(link.terms))
    row_count = c.outputs * len(main.rows)
    _, (m, n) = jobs.tile(row_count, len(main.cells), c.inputs * len(main.terms))
    # Passes pay where several tiles of rows read the same inputs.
    depth = (
        _passes(c, max(1, len(main.terms)) * n * builder.isa.lanes) if row_count > 2 * m and not overlaps else c.inputs
    )
    for outputs, inputs in c.channel_sets():
        channels = steps(outputs, c.out_stride, y.stride, 1)
        sources = steps(inputs[:depth], c.in_stride, x.stride)
        for link in links:
            jobs.add(
                outer(channels, link.row_lines()),
                link.cell_lines(),
                outer(sources, link.terms),
                lib.START_ROW_BIAS if bias else lib.START_ZERO,
                depth=depth if c.table is None else 1,
            )
    fields = _clamping(bounds) | {
        "a": builder.ref(weight),
        "b": builder.ref(x.place),
        "c": builder.ref(y.place, writes=True),
    }
    fields |= {"a_group": c.group_stride, "b_group": c.inputs * x.stride, "c_group": c.outputs * y.stride}
    if bias:
        fields |= {"bias": builder.ref(bias[0]), "bias_group": c.outputs}
    if c.table is None:
        fields |= {"depth": c.inputs, "pass_depth": depth, "a_pass": depth * c.in_stride, "b_pass": depth * x.stride}
    by_rows = (
        c.table is None and row_count * m > len(main.cells) * n * builder.isa.lanes and row_count >= m * builder.members
    )
    jobs.call(fields, lib.SPLIT_ROWS if by_rows else lib.SPLIT_COLUMNS, c.groups, c.inputs / depth)


def _inputs_times_channels(
    builder: Builder, c: Connection, weights: list[Place], x: Planes, y: Planes, bounds: Bounds | None, early: int
) -> None:
    """Rows are pixels, and columns are vectors of output channels. Weights are packed in stage `early`."""
    vector, jobs, (weight, *bias) = builder.isa.lanes, Jobs(builder, lib.FORM_SCALED), weights
    filters = Packing(c.groups, c.group_stride, c.outputs, c.out_stride, [(c.inputs, c.in_stride), (c.taps, 1)], vector)
    offsets = Packing(c.groups, c.outputs, c.outputs, 1, [], vector)
    results = Packing(c.groups, c.outputs * y.stride, c.outputs, y.stride, [(c.cells, 1)], vector)
    weight, bias = filters.packed(builder, weight, early), [offsets.packed(builder, b, early) for b in bias]
    in_place = y.stride == 1 and (c.groups == 1 or c.outputs % vector == 0)  # a buffer holds whole vectors
    target = y.place if in_place else builder.allocate(results.words, batched=True)
    links = exact_links(c.y, c.x, 1, vector, np.zeros((1, 2), np.int64))
    main = max(links, key=lambda link: len(link.cells) * len(link.terms))
    _, (m, n) = jobs.tile(len(main.cells), filters.vectors * len(main.rows), c.inputs * len(main.terms))
    depth = _passes(c, c.taps * min(n, filters.vectors) * vector) if len(main.cells) > 2 * m else c.inputs
    channels = steps(filters.vectors, filters.vector_words, results.vector_words, vector)
    for link in links:
        jobs.add(
            link.cell_lines(),
            outer(channels, link.row_lines(vector)),
            outer(steps(depth, x.stride, c.taps * vector), link.terms @ [[0, vector], [1, 0]]),
            lib.START_COLUMN_BIAS if bias else lib.START_ZERO,
            depth=depth,
        )
    fields = _clamping(bounds) | {
        "a": builder.ref(x.place),
        "b": builder.ref(weight),
        "c": builder.ref(target, writes=True),
    }
    fields |= {"a_group": c.inputs * x.stride, "b_group": filters.group_words, "c_group": results.group_words}
    fields |= {"depth": c.inputs, "pass_depth": depth, "a_pass": depth * x.stride, "b_pass": depth * c.taps * vector}
    if bias:
        fields |= {"bias": builder.ref(bias[0]), "bias_group": offsets.group_words}
    by_columns = filters.vectors * len(main.rows) >= n * builder.members
    jobs.call(fields, lib.SPLIT_COLUMNS if by_columns else lib.SPLIT_ROWS, c.groups, c.inputs / depth)
    if not in_place:
        results.move(builder, y.place, target, back=True, stage=builder.stage)


def add_linear(layout: Layout, node: Tensor, c: Connection, bounds: Bounds | None, early: int, static: bool) -> None:
    """A gather or scatter, clamped to `bounds`. Its weights are ready in stage `early`."""
    builder, vector = layout.builder, layout.builder.isa.lanes
    x, y, weights = layout.planes(node.inputs[0]), layout.planes(node), [layout.place(w) for w in node.inputs[1:]]
    if builder.lanes > 1:
        _weights_times_vectors(builder, c, c.sample_links(builder.lanes, vector), weights, x, y, bounds)
    elif choose(c, builder.isa, 1, static).across_channels:
        _inputs_times_channels(builder, c, weights, x, y, bounds, early)
    else:
        staging = Staging(c.y, c.x, vector)
        x, scratch = staging.inputs.staged(builder, x), staging.outputs.scratch(builder, y)
        _weights_times_vectors(builder, c, staging.links(), weights, x, scratch, bounds, staging.overlaps)
        staging.outputs.move(builder, y, scratch, back=True)
