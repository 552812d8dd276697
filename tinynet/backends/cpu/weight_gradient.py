"""The weight gradient as a product. Each team sums its blocks into a copy of its own.

Either both sides are vectors of samples or pixels, whose lanes are added up at the end, or one side is packed with its
channels across the lanes, which costs a transposition but loads far less.
"""

from typing import NamedTuple

from tinynet._cpu import lib
from tinynet.backends.cpu.builder import Builder, Place, padded
from tinynet.backends.cpu.connection import Choice, Connection
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.cpu.jobs import L1_WORDS, Jobs, best_tile, by_groups
from tinynet.backends.cpu.layout import Layout, Planes
from tinynet.backends.cpu.links import Link, exact_links, outer, steps, sweep
from tinynet.backends.cpu.loops import combine
from tinynet.backends.cpu.moves import clear, copy_cycles
from tinynet.backends.cpu.packing import Packing
from tinynet.backends.cpu.staging import Staging
from tinynet.graph.geometry import Axis
from tinynet.graph.tensor import Array, Tensor

_MOST_TERMS = 2**17  # listed one by one when channels go across the lanes


class _Work(NamedTuple):
    rows: Array
    terms: Array
    band: tuple[float, float] = (0, 1)


def _is_matrix(c: Connection) -> bool:
    return c.y == c.x == sweep(Axis(1, 1), False)


def choose(c: Connection, isa: Isa, lanes: int) -> Choice:
    vector, (sets, outputs, inputs) = isa.lanes, c.typical_set()

    def cycles(rows: int, columns: int, terms: int, classes: int, form: int) -> float:
        run = max(1, min(terms // classes, 256))
        return sets * best_tile(isa, rows, columns, run, form)[0] * terms / run

    features, terms = inputs * c.taps, c.cells * lanes
    if lanes > 1:
        dots = cycles(outputs, features, terms // vector, c.classes, lib.FORM_DOT) + c.listing_penalty
    else:
        staging = Staging(c.y, c.x, vector, disjoint=True)
        dots = cycles(outputs, features, staging.vectors, 1, lib.FORM_DOT) + c.staging_cycles(staging, vector)
    if c.table is not None or terms > _MOST_TERMS:
        return Choice(dots, False)
    scalars, packed, unpacking = (outputs, features, 0) if _is_matrix(c) else (features, outputs, features * outputs)
    packing = sets * copy_cycles(padded(packed, vector) * terms + unpacking, vector)
    return Choice.between(
        dots, cycles(scalars, -(-packed // vector), terms, c.classes, lib.FORM_SCALED) + packing + c.listing_penalty
    )


class _Sum:
    """Where a weight gradient is gathered: a copy for each team, or for each member if they share out the image."""

    def __init__(self, builder: Builder, c: Connection, place: Place, words: int, cycles: float) -> None:
        self.builder, self.place, self.words, self.groups = builder, place, words, c.groups
        values = c.groups * (c.inputs + c.outputs) * c.cells * builder.lanes
        self.parts = builder.parts(cycles)
        self.by_region = self.parts > 1 and builder.by_region(c.cells * builder.lanes) and words * self.parts < values
        self.copies = self.parts if self.by_region else 1
        place.buffer.size = padded(words) * self.copies * builder.teams

    def jobs(self, form: int, split: int) -> Jobs:
        """Unless members have a copy each, they must own the same weights in every job, and share out those."""
        return Jobs(
            self.builder, form, lib.SPLIT_TERMS if self.by_region else by_groups(self.builder, self.groups, split)
        )

    def start(self, covered: bool) -> int:
        """How the first job begins; `covered` says that it writes every weight."""
        if covered and not self.by_region:
            return int(lib.START_RESULT_AFTER_FIRST_BLOCK)
        words = padded(self.words) * self.copies
        clear(self.builder, self.place, words, team=words, first_block_only=True)
        return int(lib.START_RESULT)

    def call(self, jobs: Jobs, a: Place, a_group: int, b: Place, b_group: int) -> None:
        builder, copy = self.builder, padded(self.words)
        c = builder.ref(self.place, writes=True, team=copy * self.copies, part=copy if self.by_region else 0)
        strides = {"a_group": a_group, "b_group": b_group, "c_group": self.words // self.groups}
        jobs.call({"a": builder.ref(a), "b": builder.ref(b), "c": c} | strides, self.groups, parts=self.parts)

    def combine(self, *, check: bool) -> None:
        combine(self.builder, self.place, self.words, self.copies, check=check, stage=self.builder.stage + 1)


def _covers(c: Connection, links: list[Link]) -> bool:
    return c.table is None and len(links[0].terms) == c.taps


def _largest_first(links: list[Link]) -> list[Link]:
    return sorted(links, key=lambda link: (-len(link.terms), -len(link.cells)))


def _dots(c: Connection, links: list[Link], wide: Planes, narrow: Planes, total: _Sum) -> None:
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
    total: _Sum, scalars: Planes, vectors: Place, operand: Packing, column_stride: int, work: list[_Work], covered: bool
) -> None:
    builder = total.builder
    packed = operand.packed(builder, vectors, builder.stage)
    jobs = total.jobs(lib.FORM_SCALED, lib.SPLIT_ROWS if len(work) == 1 else lib.SPLIT_COLUMNS)
    start, columns = total.start(covered), steps(operand.vectors, operand.vector_words, column_stride, 0)
    _, tile = jobs.tile(max(1, len(work[0].rows)), len(columns), len(work[0].terms))
    run = L1_WORDS // (tile[1] * builder.isa.lanes)
    for rows, terms, band in work:
        jobs.add(rows, columns, terms, start, run=run, tile=tile, band=band if total.by_region else (0, 1))
        start = lib.START_RESULT
    total.call(jobs, scalars.place, scalars.words // operand.groups, packed, operand.group_words)


def _across_channels(
    builder: Builder, c: Connection, wide: Planes, narrow: Planes, place: Place, cycles: float
) -> tuple[_Sum, Packing | None]:
    """Also returns how the sum is packed, if not as the weights are."""
    vector, lanes, features = builder.isa.lanes, builder.lanes, c.inputs * c.taps
    samples = steps(lanes, 1, vector)
    if _is_matrix(c):  # inputs go across the lanes, as they do in the weights
        operand = Packing(c.groups, features * lanes, features, lanes, [(lanes, 1)], vector)
        result = Packing(c.groups, c.group_stride, features, 1, [(c.outputs, features)], vector)
        if features % vector == 0:
            total = _Sum(builder, c, place, c.groups * c.group_stride, cycles)
            work = [_Work(steps(c.outputs, narrow.stride, features, 0), samples)]
            _outer_products(total, narrow, wide.place, operand, vector, work, True)
            return total, None
        scalars, vectors, covered = narrow, wide, True
        work = [_Work(steps(c.outputs, narrow.stride, vector, 0), samples)]
    else:
        operand = Packing(c.groups, c.outputs * narrow.stride, c.outputs, narrow.stride, [(c.cells * lanes, 1)], vector)
        result = Packing(c.groups, c.group_stride, c.outputs, c.out_stride, [(features, 1)], vector)
        links = _largest_first(exact_links(c.y, c.x, lanes, lanes * vector, samples))
        channels = steps(c.inputs, wide.stride, c.taps * vector, 0)
        scalars, vectors, covered = wide, narrow, _covers(c, links)
        work = [_Work(outer(channels, link.term_lines(vector)), link.cells, link.band) for link in links]
    total = _Sum(builder, c, builder.allocate(result.words, batched=False), result.words, cycles)
    _outer_products(total, scalars, vectors.place, operand, result.vector_words, work, covered)
    return total, result


def add_weight_gradient(layout: Layout, node: Tensor, c: Connection, checked: set[Tensor]) -> None:
    builder, vector, place = layout.builder, layout.builder.isa.lanes, layout.place(node)
    wide, narrow = map(layout.planes, node.inputs)
    cycles, across_channels = choose(c, builder.isa, builder.lanes)
    if across_channels:
        total, packing = _across_channels(builder, c, wide, narrow, place, cycles)
    else:
        total, packing = _Sum(builder, c, place, node.size, cycles), None
        if builder.lanes > 1:
            _dots(c, c.sample_links(builder.lanes, vector), wide, narrow, total)
        else:
            staging = Staging(c.y, c.x, vector, disjoint=True)
            wide, narrow = staging.inputs.staged(builder, wide), staging.outputs.staged(builder, narrow)
            _dots(c, staging.links(), wide, narrow, total)
    total.combine(check=node in checked and not packing)
    if packing:
        packing.move(builder, place, total.place, back=True, stage=builder.stage + 1)
    else:
        checked.discard(node)
