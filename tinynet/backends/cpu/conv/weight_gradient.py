"""The weight gradient as a product. Each team sums its blocks into a copy of its own.

Either both sides are vectors of samples or pixels, whose lanes are added up at the end, or one side is packed with its
channels across the lanes, which costs a transposition but loads far less. A dense layer whose weights outnumber the
batch's values has no copies: all threads make one product of all blocks, in the next stage.
"""

from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.conv.igemm import L1_WORDS, GemmTasks, best_tile, by_groups
from tinynet.backends.cpu.conv.indirection import IndirectionBlock, exact_links, outer, steps
from tinynet.backends.cpu.conv.packing import Packing
from tinynet.backends.cpu.conv.polyphase import PolyphaseBuffer
from tinynet.backends.cpu.conv.problem import Choice, ConvProblem
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.cpu.kernels.copy import clear, copy_cycles
from tinynet.backends.cpu.kernels.elementwise import combine
from tinynet.backends.cpu.layout import Layout, TensorView
from tinynet.backends.cpu.plan_builder import BufferRef, PlanBuilder, padded
from tinynet.ir.tensor import Array, Tensor

_MOST_TERMS = 2**17  # listed one by one when channels go across the lanes
_TERMS_A_PASS = 128


class _Work(NamedTuple):
    rows: Array
    terms: Array
    band: tuple[float, float] = (0, 1)


class _Result(NamedTuple):
    place: BufferRef
    words: int
    copies: int  # of each team, which are still to be added
    packing: Packing | None  # if it does not lie as the weights do


def choose(c: ConvProblem, isa: Isa, lanes: int) -> Choice:
    vector, (sets, outputs, inputs) = isa.lanes, c.typical_set()

    def cycles(rows: int, columns: int, terms: int, classes: int, form: int) -> float:
        run = max(1, min(terms // classes, 256))
        return sets * best_tile(isa, rows, columns, run, form)[0] * terms / run

    features, terms = inputs * c.taps, c.cells * lanes
    if lanes > 1:
        dots = cycles(outputs, features, terms // vector, c.classes, lib.FORM_DOT) + c.listing_penalty
    else:
        staging = PolyphaseBuffer(c.y, c.x, vector, disjoint=True)
        dots = cycles(outputs, features, staging.vectors, 1, lib.FORM_DOT) + c.staging_cycles(staging, vector)
    if c.table is not None or terms > _MOST_TERMS:
        return Choice(dots, False)
    scalars, packed, unpacking = (outputs, features, 0) if c.is_matrix else (features, outputs, features * outputs)
    packing = sets * copy_cycles(round_up(packed, vector) * terms + unpacking, vector)
    return Choice.between(
        dots, cycles(scalars, ceil_div(packed, vector), terms, c.classes, lib.FORM_SCALED) + packing + c.listing_penalty
    )


class _Sum:
    """Where a weight gradient is gathered: a copy for each team, or for each member if they share out the image."""

    def __init__(
        self,
        builder: PlanBuilder,
        c: ConvProblem,
        place: BufferRef,
        words: int,
        cycles: float,
        *,
        divisible: bool = True,
    ) -> None:
        """`divisible` says that there are weights for every member to own."""
        self.builder, self.place, self.words, self.groups = builder, place, words, c.groups
        values = c.groups * (c.inputs + c.outputs) * c.cells * builder.lanes
        self.parts = builder.parts(cycles)
        cheap = words * self.parts < values * (1 if divisible else 8)
        self.by_region = self.parts > 1 and builder.by_region(c.cells * builder.lanes) and cheap
        self.copies = self.parts if self.by_region else 1
        place.buffer.size = padded(words) * self.copies * builder.teams

    def jobs(self, form: int, split: int) -> GemmTasks:
        """Unless members have a copy each, they must own the same weights in every job, and share out those."""
        return GemmTasks(
            self.builder, form, lib.SPLIT_TERMS if self.by_region else by_groups(self.builder, self.groups, split)
        )

    def start(self, covered: bool) -> int:
        """How the first job begins; `covered` says that it writes every weight."""
        if covered and not self.by_region:
            return int(lib.START_RESULT_AFTER_FIRST_BLOCK)
        words = padded(self.words) * self.copies
        clear(self.builder, self.place, words, team=words, first_block_only=True)
        return int(lib.START_RESULT)

    def call(self, jobs: GemmTasks, a: BufferRef, a_group: int, b: BufferRef, b_group: int) -> None:
        builder, copy = self.builder, padded(self.words)
        c = builder.ref(self.place, writes=True, team=copy * self.copies, part=copy if self.by_region else 0)
        strides = {"a_group": a_group, "b_group": b_group, "c_group": self.words // self.groups}
        jobs.call({"a": builder.ref(a), "b": builder.ref(b), "c": c} | strides, self.groups, parts=self.parts)


def _covers(c: ConvProblem, links: list[IndirectionBlock]) -> bool:
    return c.table is None and len(links[0].terms) == c.taps


def _largest_first(links: list[IndirectionBlock]) -> list[IndirectionBlock]:
    return sorted(links, key=lambda link: (-len(link.terms), -len(link.cells)))


def _dots(c: ConvProblem, links: list[IndirectionBlock], wide: TensorView, narrow: TensorView, total: _Sum) -> None:
    links, sets = _largest_first(links), c.channel_sets()
    by_columns = len(links) == 1 and c.inputs * c.taps > c.outputs  # columns change from link to link
    jobs = total.jobs(lib.FORM_DOT, lib.SPLIT_COLUMNS if by_columns else lib.SPLIT_ROWS)
    start = total.start(_covers(c, links))
    for number, (outputs, inputs) in enumerate(sets):
        rows = steps(outputs, narrow.stride, c.out_stride, 0)
        _, tile = jobs.tile(len(outputs), max(1, len(inputs) * len(links[0].terms)), len(links[0].cells))
        run = L1_WORDS // (tile[1] * total.builder.isa.lanes) if len(outputs) > tile[0] else 512
        for link in links:
            columns = outer(steps(inputs, wide.stride, c.in_stride, 0), link.term_lines())
            band = link.band if total.by_region else (number / len(sets), (number + 1) / len(sets))
            jobs.add(rows, columns, link.cells[:, ::-1], start, run=run, tile=tile, band=band)
            start = lib.START_RESULT
    total.call(jobs, narrow.place, c.outputs * narrow.stride, wide.place, c.inputs * wide.stride)


def _outer_products(
    total: _Sum,
    scalars: TensorView,
    packed: BufferRef,
    operand: Packing,
    columns: Array,
    work: list[_Work],
    covered: bool,
) -> None:
    jobs = total.jobs(lib.FORM_SCALED, lib.SPLIT_ROWS if len(work) == 1 else lib.SPLIT_COLUMNS)
    start = total.start(covered)
    _, tile = jobs.tile(max(1, len(work[0].rows)), len(columns), len(work[0].terms))
    run = L1_WORDS // (tile[1] * total.builder.isa.lanes)
    for rows, terms, band in work:
        jobs.add(rows, columns, terms, start, run=run, tile=tile, band=band if total.by_region else (0, 1))
        start = lib.START_RESULT
    total.call(jobs, scalars.place, scalars.words // operand.groups, packed, operand.group_words)


def _all_blocks(
    builder: PlanBuilder, scalars: BufferRef, packed: BufferRef, target: BufferRef, work: _Work, columns: Array
) -> None:
    """One product over the whole batch, whose blocks are its depth."""
    builder.stage += 1
    jobs, strides = GemmTasks(builder, lib.FORM_SCALED, lib.SPLIT_ROWS), (scalars.buffer.size, packed.buffer.size)
    depth = max(1, min(builder.blocks, _TERMS_A_PASS // builder.lanes))
    jobs.add(work.rows, columns, outer(steps(depth, *strides), work.terms), lib.START_ZERO, depth=depth)
    fields = {"a": builder.ref(scalars), "b": builder.ref(packed), "c": builder.ref(target, writes=True)}
    passes = {"depth": 0, "pass_depth": depth, "a_pass": depth * strides[0], "b_pass": depth * strides[1]}
    jobs.call(fields | passes, passes=builder.blocks / depth)
    builder.stage -= 1


def _of_matrix(
    builder: PlanBuilder, c: ConvProblem, wide: TensorView, narrow: TensorView, place: BufferRef, cycles: float
) -> _Result:
    """Inputs go across the lanes, as they do in the weights."""
    vector, lanes = builder.isa.lanes, builder.lanes
    operand = Packing(c.groups, c.inputs * lanes, c.inputs, lanes, [(lanes, 1)], vector)
    packing, words, row_stride, column_stride = None, c.groups * c.group_stride, c.inputs, vector
    if c.inputs % vector:
        packing = Packing(c.groups, c.group_stride, c.inputs, 1, [(c.outputs, c.inputs)], vector)
        words, row_stride, column_stride = packing.words, vector, packing.vector_words
        place = builder.allocate(words, batched=False)
    work = _Work(steps(c.outputs, narrow.stride, row_stride, 0), steps(lanes, 1, vector))
    columns = steps(operand.vectors, operand.vector_words, column_stride, 0)
    few_values = c.group_stride > (c.inputs + c.outputs) * lanes * builder.blocks
    if few_values and builder.blocks > 1 and c.groups == 1 and not narrow.place.buffer.private:
        _all_blocks(builder, narrow.place, operand.packed(builder, wide.place, builder.stage), place, work, columns)
        return _Result(place, words, 0, packing)
    total = _Sum(builder, c, place, words, cycles)
    packed = operand.packed(builder, wide.place, builder.stage, private=c.groups == 1)
    _outer_products(total, narrow, packed, operand, columns, [work], True)
    return _Result(place, words, total.copies, packing)


def _across_channels(
    builder: PlanBuilder, c: ConvProblem, wide: TensorView, narrow: TensorView, cycles: float
) -> _Result:
    vector, lanes = builder.isa.lanes, builder.lanes
    operand = Packing(c.groups, c.outputs * narrow.stride, c.outputs, narrow.stride, [(c.cells * lanes, 1)], vector)
    packing = Packing(c.groups, c.group_stride, c.outputs, c.out_stride, [(c.inputs * c.taps, 1)], vector)
    links = _largest_first(exact_links(c.y, c.x, lanes, lanes * vector, steps(lanes, 1, vector)))
    channels = steps(c.inputs, wide.stride, c.taps * vector, 0)
    work = [_Work(outer(channels, link.term_lines(vector)), link.cells, link.band) for link in links]
    place = builder.allocate(packing.words, batched=False)
    divisible = len(work) == 1 or c.groups > 1 or operand.vectors > 4
    total = _Sum(builder, c, place, packing.words, cycles, divisible=divisible)
    columns = steps(operand.vectors, operand.vector_words, packing.vector_words, 0)
    packed = operand.packed(builder, narrow.place, builder.stage)
    _outer_products(total, wide, packed, operand, columns, work, _covers(c, links))
    return _Result(total.place, total.words, total.copies, packing)


def _along_lanes(
    builder: PlanBuilder, c: ConvProblem, wide: TensorView, narrow: TensorView, place: BufferRef, cycles: float
) -> _Result:
    total, vector = _Sum(builder, c, place, c.groups * c.group_stride, cycles), builder.isa.lanes
    if builder.lanes > 1:
        _dots(c, c.sample_links(builder.lanes, vector), wide, narrow, total)
    else:
        staging = PolyphaseBuffer(c.y, c.x, vector, disjoint=True)
        wide, narrow = staging.inputs.staged(builder, wide), staging.outputs.staged(builder, narrow)
        _dots(c, staging.links(), wide, narrow, total)
    return _Result(place, total.words, total.copies, None)


def add_weight_gradient(layout: Layout, node: Tensor, c: ConvProblem, checked: set[Tensor]) -> None:
    builder, place = layout.builder, layout.place(node)
    wide, narrow = map(layout.planes, node.inputs)
    cycles, across_channels = choose(c, builder.isa, builder.lanes)
    if not across_channels:
        result = _along_lanes(builder, c, wide, narrow, place, cycles)
    elif c.is_matrix:
        result = _of_matrix(builder, c, wide, narrow, place, cycles)
    else:
        result = _across_channels(builder, c, wide, narrow, cycles)
    total, words, copies, packing = result
    combine(builder, total, words, copies, check=node in checked and not packing, stage=builder.stage + 1)
    if packing:
        packing.move(builder, place, total, back=True, stage=builder.stage + 1)
    else:
        checked.discard(node)
