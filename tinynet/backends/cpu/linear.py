"""Gather and scatter as products, in whichever of three ways fills the vector lanes best.

Lanes hold *samples* whenever a block has several. For blocks of one they hold *pixels*, or output *channels* where
images are small. The micro-kernel is the same, and only its lists differ.
"""

from typing import Any

import numpy as np

from tinynet._cpu import lib
from tinynet.backends.cpu.builder import SETUP, Builder, Place, spread
from tinynet.backends.cpu.connection import Choice, Connection
from tinynet.backends.cpu.epilogue import Epilogue, epilogue_of
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.cpu.jobs import L1_WORDS, Jobs, best_tile, by_groups
from tinynet.backends.cpu.layout import Layout, Planes
from tinynet.backends.cpu.links import Link, exact_links, outer, steps
from tinynet.backends.cpu.moves import copy_cycles, quantize
from tinynet.backends.cpu.packing import Packing
from tinynet.backends.cpu.staging import Staging
from tinynet.graph.tensor import Tensor

_DEEP_SUM = 512  # terms


def _staging(c: Connection, vector: int) -> Staging:
    """Deep sums go in passes, which add to their result, so its vectors had better not overlap."""
    usual = Staging(c.y, c.x, vector)
    if not usual.overlaps or c.inputs * c.taps < _DEEP_SUM:
        return usual
    disjoint = Staging(c.y, c.x, vector, disjoint=True)
    return disjoint if disjoint.vectors <= 1.05 * usual.vectors else usual


def choose(c: Connection, isa: Isa, lanes: int, static: bool) -> Choice:
    """`static` says that the weights seldom change, so that packing them is free."""
    vector, (sets, outputs, inputs) = isa.lanes, c.typical_set()
    terms, positions = -(-inputs * c.taps // c.phases), -(-c.cells // c.phases)

    def cycles(rows: int, columns: int) -> float:
        return sets * best_tile(isa, rows, columns, terms, lib.FORM_SCALED)[0]

    if lanes > 1:
        return Choice(cycles(outputs * c.phases, positions * lanes // vector) + c.listing_penalty, False)
    staging = _staging(c, vector)
    pixels = cycles(outputs * c.phases, staging.vectors) + c.staging_cycles(staging, vector)
    if c.table is not None:
        return Choice(pixels, False)
    packing = copy_cycles(sets * c.cells * (outputs + vector) + (0 if static else sets * c.group_stride), vector)
    return Choice.between(pixels, cycles(positions, -(-outputs // vector) * c.phases) + packing + c.listing_penalty)


def _pass_depth(c: Connection, words_a_channel: int) -> int:
    """How many input channels to take in one pass."""
    return -(-c.inputs // -(-c.inputs * max(1, words_a_channel) // L1_WORDS))


def _main(links: list[Link]) -> Link:
    return max(links, key=lambda link: len(link.cells) * len(link.terms))


def _per_output(builder: Builder, vectors: list[Place], group_stride: int) -> dict[str, Any]:
    refs = {name: builder.ref(vector) for name, vector in zip(("bias", "scale"), vectors, strict=False)}
    return refs | {"bias_group": group_stride}


def _weights_times_vectors(
    builder: Builder,
    c: Connection,
    links: list[Link],
    weights: list[Place],
    x: Planes,
    y: Planes,
    epilogue: Epilogue,
    overlaps: bool = False,
) -> None:
    """Rows are output channels, and columns are vectors of samples or pixels, which may overlap."""
    (weight, *bias), main, unit = weights, _main(links), epilogue.packs or 1
    row_count, vector = c.outputs * len(main.rows), builder.isa.lanes
    split = lib.SPLIT_COLUMNS
    if not builder.by_region(c.cells * x.lanes) or c.group_stride > c.inputs * x.stride:  # or weights outweigh inputs
        many_rows = c.table is None and row_count >= min(4 * builder.members, len(main.cells))
        split = by_groups(builder, c.groups, lib.SPLIT_ROWS if many_rows else split)
    jobs = Jobs(builder, epilogue.form, split, unit)
    _, (m, n) = jobs.tile(row_count, len(main.cells), c.inputs * len(main.terms))
    depth = c.inputs
    # Passes pay where several tiles of rows read the same inputs. They add to the result, so it must hold plain sums.
    if row_count > 2 * m and c.table is None and epilogue.form == lib.FORM_SCALED and not overlaps:
        depth = _pass_depth(c, len(main.terms) * max(n * vector, x.lanes))
    for outputs, inputs in c.paired_sets():
        words = steps(outputs[::unit] // unit, unit * c.out_stride, y.stride, unit)
        within, sources = steps(unit, c.out_stride, 0, 1), steps(inputs[:depth], c.in_stride, x.stride)
        for link in links:
            rows, terms = outer(words, link.row_lines(), within), outer(sources, link.terms)
            start = lib.START_ROW_BIAS if bias else lib.START_ZERO
            jobs.add(
                rows,
                link.cell_lines(),
                terms,
                start,
                depth=depth if c.table is None else 1,
                band=link.band if split == lib.SPLIT_COLUMNS else (0, 1),
            )
    fields = {"a": builder.ref(weight), "b": builder.ref(x.place), "c": builder.ref(y.place, writes=True)}
    strides = {"a_group": c.group_stride, "b_group": c.inputs * x.stride, "c_group": c.outputs // unit * y.stride}
    if c.table is None:
        strides |= {"depth": c.inputs, "pass_depth": depth, "a_pass": depth * c.in_stride, "b_pass": depth * x.stride}
    vectors = _per_output(builder, bias, c.outputs)
    jobs.call(fields | strides | vectors | epilogue.fields(), c.groups, c.inputs / depth)


def _inputs_times_channels(
    builder: Builder, c: Connection, weights: list[Place], x: Planes, y: Planes, epilogue: Epilogue, early: int
) -> None:
    """Rows are pixels, and columns are vectors of output channels. Weights are packed in stage `early`."""
    form = lib.FORM_QUADS_TURNED if epilogue.form == lib.FORM_QUADS else epilogue.form
    vector, (weight, *bias) = builder.isa.lanes, weights
    filters = Packing(c.groups, c.group_stride, c.outputs, c.out_stride, [(c.inputs, c.in_stride), (c.taps, 1)], vector)
    offsets = Packing(c.groups, c.outputs, c.outputs, 1, [], vector)
    results = Packing(c.groups, c.outputs * y.stride, c.outputs, y.stride, [(c.cells, 1)], vector)
    weight, bias = filters.packed(builder, weight, early), [offsets.packed(builder, b, early) for b in bias]
    in_place = y.stride == 1 and (c.groups == 1 or c.outputs % vector == 0)  # a buffer holds whole vectors
    target = y.place if in_place else builder.allocate(results.words, batched=True)
    links = exact_links(c.y, c.x, 1, vector, np.zeros((1, 2), np.int64))
    main = _main(links)
    column_count, depth = filters.vectors * len(main.rows), c.inputs
    # Members share out pixels, as stripes, unless each would then read more weights than it saves on inputs.
    by_pixels = len(main.cells) >= 4 * builder.members and (
        c.group_stride < 4 * c.inputs * x.stride or column_count < builder.members
    )
    jobs = Jobs(builder, form, by_groups(builder, c.groups, lib.SPLIT_ROWS if by_pixels else lib.SPLIT_COLUMNS))
    _, (m, n) = jobs.tile(len(main.cells), column_count, c.inputs * len(main.terms))
    if len(main.cells) > 2 * m and form == lib.FORM_SCALED:
        depth = _pass_depth(c, len(main.terms) * n * vector)
    channels = steps(filters.vectors, filters.vector_words, results.vector_words, vector)
    for link in links:
        terms = outer(steps(depth, x.stride, c.taps * vector), link.term_lines(vector)[:, :2])
        start = lib.START_COLUMN_BIAS if bias else lib.START_ZERO
        jobs.add(
            link.cell_lines(),
            outer(channels, link.row_lines(vector)),
            terms,
            start,
            depth=depth,
            band=link.band if by_pixels else (0, 1),
        )
    fields = {"a": builder.ref(x.place), "b": builder.ref(weight), "c": builder.ref(target, writes=True)}
    strides = {"a_group": c.inputs * x.stride, "b_group": filters.group_words, "c_group": results.group_words}
    strides |= {"depth": c.inputs, "pass_depth": depth, "a_pass": depth * x.stride, "b_pass": depth * c.taps * vector}
    vectors = _per_output(builder, bias, offsets.group_words)
    jobs.call(fields | strides | vectors | epilogue.fields(), c.groups, c.inputs / depth)
    if not in_place:
        results.move(builder, y.place, target, back=True, stage=builder.stage)


def add_linear(layout: Layout, node: Tensor, c: Connection, static: bool) -> None:
    """A gather or scatter with its epilogue."""
    early = SETUP if static else layout.builder.stage - 1
    builder, vector, epilogue = layout.builder, layout.builder.isa.lanes, epilogue_of(node)
    x, y, weights = layout.planes(node.inputs[0]), layout.planes(node), [layout.place(w) for w in node.inputs[1:]]
    if builder.lanes > 1:
        _weights_times_vectors(builder, c, c.sample_links(builder.lanes, vector), weights, x, y, epilogue)
    elif not choose(c, builder.isa, 1, static).across_channels:
        staging = _staging(c, vector)
        x, scratch = staging.inputs.staged(builder, x), staging.outputs.scratch(builder, y)
        _weights_times_vectors(builder, c, staging.links(), weights, x, scratch, epilogue, staging.overlaps)
        staging.outputs.move(builder, y, scratch, back=True)
    elif epilogue.packs:  # channels that share a word lie in different lanes here, so they are packed afterwards
        channels, stride = c.groups * c.outputs, spread(c.cells)
        floats = Planes(builder.allocate(channels * stride, batched=True), channels, c.cells, 1, stride)
        _inputs_times_channels(builder, c, weights, x, floats, epilogue._replace(packs=0), early)
        quantize(builder, floats, y, epilogue.packs, epilogue.inverse)
    else:
        _inputs_times_channels(builder, c, weights, x, y, epilogue, early)
