"""Gather and scatter with output channels across the lanes, for blocks of one sample.

Rows are pixels, and columns are vectors of channels. The result is *packed*, as [vector of channels][cell][lane], and
is transposed back unless the next op reads it so. A depthwise op multiplies packed inputs by weights lane by lane.
"""

from typing import NamedTuple

import numpy as np

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.conv.epilogue import Epilogue, per_output
from tinynet.backends.cpu.conv.igemm import GemmTasks, best_tile, by_groups, pass_depth
from tinynet.backends.cpu.conv.indirection import exact_links, main_link, outer, steps
from tinynet.backends.cpu.conv.packing import Packing
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.layout import TensorView
from tinynet.backends.cpu.plan_builder import BufferRef, PlanBuilder


class Costs(NamedTuple):
    """In cycles. Between two ops that keep a tensor packed, one's `unpacking` and the other's `packing` fall away."""

    packing: float
    product: float
    unpacking: float


def _lane_by_lane(c: ConvProblem, form: int) -> bool:
    return form == lib.FORM_SCALED and c.groups > 1 and c.inputs == c.outputs == 1


def can_stay_packed(c: ConvProblem, form: int) -> bool:
    """Whether an op's input and result may be packed by channel alone, with no regard to groups or words."""
    plain = form == lib.FORM_SCALED and c.table is None and c.cells > 1
    return plain and (c.groups == 1 or _lane_by_lane(c, form))


def costs(c: ConvProblem, form: int, isa: Isa, static: bool) -> Costs:
    """`static` says that the weights seldom change, so that packing them is free."""
    vector, terms, positions = isa.lanes, ceil_div(c.inputs * c.taps, c.phases), ceil_div(c.cells, c.phases)
    rest = c.listing_penalty + (0 if static else copy_cycles(c.groups * c.group_stride, vector))
    if _lane_by_lane(c, form):
        lanes, cells = round_up(c.groups, vector), c.y.in_size * c.x.in_size
        product = lanes // vector * c.phases * best_tile(isa, positions, 1, terms, lib.FORM_LANEWISE)[0]
        return Costs(copy_cycles(lanes * cells, vector), product + rest, copy_cycles(lanes * c.cells, vector))
    product = c.groups * best_tile(isa, positions, ceil_div(c.outputs, vector) * c.phases, terms, lib.FORM_SCALED)[0]
    return Costs(0, product + rest, copy_cycles(c.groups * c.cells * (c.outputs + vector), vector))


def _packed_planes(packing: Packing, place: BufferRef, cells: int) -> TensorView:
    return TensorView(place, packing.vectors, cells, packing.vector, packing.vector_words)


def add_product(
    builder: PlanBuilder,
    c: ConvProblem,
    weights: list[BufferRef],
    x: TensorView,
    y: TensorView,
    epilogue: Epilogue,
    early: int,
    stays_packed: bool = False,
) -> TensorView:
    """Weights are packed in stage `early`, and `x` may be packed. Returns `y`, or with `stays_packed` its stand-in."""
    vector, (weight, *bias), lanewise = builder.isa.lanes, weights, _lane_by_lane(c, epilogue.form)
    form = (
        lib.FORM_LANEWISE if lanewise else lib.FORM_QUADS_TURNED if epilogue.form == lib.FORM_QUADS else epilogue.form
    )
    groups, outputs = (1, c.groups) if lanewise else (c.groups, c.outputs)
    filters = Packing(groups, c.group_stride, outputs, c.out_stride, [(c.inputs, c.in_stride), (c.taps, 1)], vector)
    offsets = Packing(groups, outputs, outputs, 1, [], vector)
    results = Packing(groups, outputs * y.stride, outputs, y.stride, [(c.cells, 1)], vector)
    weight, bias = filters.packed(builder, weight, early), [offsets.packed(builder, b, early) for b in bias]
    in_place = y.stride == 1 and (groups == 1 or outputs % vector == 0)  # a buffer holds whole vectors
    target = y.place if in_place else builder.allocate(results.words, batched=True)
    if lanewise and x.lanes == 1:
        inputs = Packing(1, 0, x.channels, x.stride, [(x.cells, 1)], vector)
        x = _packed_planes(inputs, inputs.packed(builder, x.place, builder.stage), x.cells)
    # Lane by lane, each vector of channels is a group of the call.
    groups, vectors = (filters.vectors, 1) if lanewise else (groups, filters.vectors)
    links = exact_links(c.y, c.x, x.lanes, vector, np.zeros((1, 2), np.int64))
    main = main_link(links)
    column_count, depth = vectors * len(main.rows), c.inputs
    # Members share out pixels, as stripes, unless each would then read more weights than it saves on inputs.
    by_pixels = len(main.cells) >= 4 * builder.members and (
        c.group_stride < 4 * c.inputs * x.cells or column_count < builder.members
    )
    split = lib.SPLIT_ROWS if by_pixels else lib.SPLIT_COLUMNS
    jobs = GemmTasks(builder, form, split if lanewise and by_pixels else by_groups(builder, groups, split))
    _, (m, n) = jobs.tile(len(main.cells), column_count, c.inputs * len(main.terms))
    if len(main.cells) > 2 * m and form == lib.FORM_SCALED:
        depth = min(c.inputs, round_up(pass_depth(c.inputs, len(main.terms) * n * vector), x.lanes))
    channels = steps(vectors, filters.vector_words, results.vector_words, vector)
    sources = outer(
        steps(ceil_div(depth, x.lanes), x.stride, x.lanes * c.taps * vector), steps(x.lanes, 1, c.taps * vector)
    )
    for link in links:
        jobs.add(
            link.cell_lines(),
            outer(channels, link.row_lines(vector)),
            outer(sources[:depth], link.term_lines(vector)[:, :2]),
            lib.START_COLUMN_BIAS if bias else lib.START_ZERO,
            depth=depth,
            band=link.band if by_pixels else (0, 1),
        )
    fields = {"a": builder.ref(x.place), "b": builder.ref(weight), "c": builder.ref(target, writes=True)}
    strides = {"a_group": c.inputs * x.stride, "b_group": vectors * filters.vector_words}
    strides |= {"c_group": vectors * results.vector_words, "depth": c.inputs, "pass_depth": depth}
    strides |= {"a_pass": depth // x.lanes * x.stride, "b_pass": depth * c.taps * vector}
    jobs.call(
        fields | strides | per_output(builder, bias, vectors * vector) | epilogue.fields(), groups, c.inputs / depth
    )
    if stays_packed:
        return _packed_planes(results, target, c.cells)
    if not in_place:
        results.move(builder, y.place, target, back=True, stage=builder.stage)
    return y
