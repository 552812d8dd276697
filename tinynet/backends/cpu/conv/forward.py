"""Gather and scatter as products, in whichever of three ways fills the vector lanes best.

Lanes hold *samples* whenever a block has several. For blocks of one they hold *pixels*, or output *channels*
(nchwc.py and gemv.py). The micro-kernel is the same, and only its lists differ.
"""

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.conv import gemv, nchwc
from tinynet.backends.cpu.conv.epilogue import Epilogue, epilogue_of, per_output
from tinynet.backends.cpu.conv.igemm import GemmTasks, best_tile, by_groups, pass_depth
from tinynet.backends.cpu.conv.indirection import IndirectionBlock, main_link, outer, steps
from tinynet.backends.cpu.conv.polyphase import PolyphaseBuffer
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.vectorization import Vectorization
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.cpu.kernels.copy import quantize
from tinynet.backends.cpu.layout import Layout, TensorView
from tinynet.backends.cpu.plan_builder import SETUP, BufferRef, PlanBuilder, spread
from tinynet.ir.tensor import Tensor

_DEEP_SUM = 512  # terms


def _staging(c: ConvProblem, vector: int) -> PolyphaseBuffer:
    """Deep sums go in passes, which add to their result, so its vectors had better not overlap."""
    usual = PolyphaseBuffer(c.y, c.x, vector)
    if not usual.overlaps or c.inputs * c.taps < _DEEP_SUM:
        return usual
    disjoint = PolyphaseBuffer(c.y, c.x, vector, disjoint=True)
    return disjoint if disjoint.vectors <= 1.05 * usual.vectors else usual


def cycles(c: ConvProblem, isa: Isa, lanes: int) -> float:
    """For one block, with samples or pixels across the lanes."""
    vector, (sets, outputs, inputs) = isa.lanes, c.typical_set()
    if lanes > 1:
        columns, rest = ceil_div(c.cells, c.phases) * lanes // vector, c.listing_penalty
    else:
        staging = _staging(c, vector)
        columns, rest = staging.vectors, c.staging_cycles(staging, vector)
    terms = ceil_div(inputs * c.taps, c.phases)
    return sets * best_tile(isa, outputs * c.phases, columns, terms, lib.FORM_SCALED)[0] + rest


def _weights_times_vectors(
    builder: PlanBuilder,
    c: ConvProblem,
    links: list[IndirectionBlock],
    weights: list[BufferRef],
    x: TensorView,
    y: TensorView,
    epilogue: Epilogue,
    overlaps: bool = False,
) -> None:
    """Rows are output channels, and columns are vectors of samples or pixels, which may overlap."""
    (weight, *bias), main, unit = weights, main_link(links), epilogue.packs or 1
    row_count, vector = c.outputs * len(main.rows), builder.isa.lanes
    split = lib.SPLIT_COLUMNS
    if not builder.by_region(c.cells * x.lanes) or c.group_stride > c.inputs * x.stride:  # or weights outweigh inputs
        many_rows = c.table is None and row_count >= min(4 * builder.members, len(main.cells))
        split = by_groups(builder, c.groups, lib.SPLIT_ROWS if many_rows else split)
    jobs = GemmTasks(builder, epilogue.form, split, unit)
    _, (m, n) = jobs.tile(row_count, len(main.cells), c.inputs * len(main.terms))
    depth = c.inputs
    # Passes pay where several tiles of rows read the same inputs. They add to the result, so it must hold plain sums.
    if row_count > 2 * m and c.table is None and epilogue.form == lib.FORM_SCALED and not overlaps:
        depth = pass_depth(c.inputs, len(main.terms) * max(n * vector, x.lanes))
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
    vectors = per_output(builder, bias, c.outputs)
    jobs.call(fields | strides | vectors | epilogue.fields(), c.groups, c.inputs / depth)


def add_linear(layout: Layout, node: Tensor, c: ConvProblem, way: Vectorization, static: bool) -> None:
    """A gather or scatter with its epilogue."""
    early = SETUP if static else layout.builder.stage - 1
    builder, vector, epilogue = layout.builder, layout.builder.isa.lanes, epilogue_of(node)
    x, y, weights = layout.planes(node.inputs[0]), layout.planes(node), [layout.place(w) for w in node.inputs[1:]]
    if builder.lanes > 1:
        _weights_times_vectors(builder, c, c.sample_links(builder.lanes, vector), weights, x, y, epilogue)
    elif way.weights_as_they_lie:
        gemv.add_product(builder, c, weights, x.place, y.place, epilogue)
    elif not way.across_channels:
        staging = _staging(c, vector)
        x, scratch = staging.inputs.staged(builder, x), staging.outputs.scratch(builder, y)
        _weights_times_vectors(builder, c, staging.links(), weights, x, scratch, epilogue, staging.overlaps)
        staging.outputs.move(builder, y, scratch, back=True)
    elif epilogue.packs:  # channels that share a word lie in different lanes here, so they are packed afterwards
        channels, stride = c.groups * c.outputs, spread(c.cells)
        floats = TensorView(builder.allocate(channels * stride, batched=True), channels, c.cells, 1, stride)
        nchwc.add_product(builder, c, weights, x, floats, epilogue._replace(packs=0), early)
        quantize(builder, floats, y, epilogue.packs, epilogue.inverse)
    else:
        x = layout.packed_by_channel.pop(node.inputs[0], x)
        y = nchwc.add_product(builder, c, weights, x, y, epilogue, early, way.stays_packed)
        if way.stays_packed:
            layout.packed_by_channel[node] = y
