"""The weight gradient as a product. Each team sums its blocks into a copy of its own.

Either both sides are vectors of samples or pixels, whose lanes are added up at the end, or one side is packed with its
channels across the lanes, which costs a transposition but loads far less.
"""

from tinynet._cpu import lib
from tinynet.backends.cpu.builder import Builder, Place, padded
from tinynet.backends.cpu.connection import Choice, Connection
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.cpu.jobs import L1_WORDS, Jobs, best_tile
from tinynet.backends.cpu.layout import Layout, Planes
from tinynet.backends.cpu.links import Link, exact_links, outer, steps, sweep
from tinynet.backends.cpu.loops import combine
from tinynet.backends.cpu.moves import clear, copy_cycles
from tinynet.backends.cpu.packing import Packing
from tinynet.backends.cpu.staging import Staging
from tinynet.graph.geometry import Axis
from tinynet.graph.tensor import Tensor

_MOST_TERMS = 2**17  # listed one by one when channels go across the lanes


def _is_matrix(c: Connection) -> bool:
    return c.y == c.x == sweep(Axis(1, 1), False)


def choose(c: Connection, isa: Isa, lanes: int) -> Choice:
    vector, (sets, outputs, inputs) = isa.lanes, c.typical_set()
    if lanes > 1:
        vectors, staging_cycles = c.cells * lanes // vector, 0.0
        classes = len(c.y.segments()) * len(c.x.segments())
    else:
        staging = Staging(c.y, c.x, vector, disjoint=True)
        vectors, staging_cycles, classes = staging.vectors, c.staging_cycles(staging, vector), 1
    run = max(1, min(vectors // classes, 256))
    dots = Choice(
        sets * best_tile(isa, outputs, inputs * c.taps, run, lib.FORM_DOT)[0] * vectors / run + staging_cycles, False
    )
    terms = c.cells * lanes
    if c.table is not None or terms > _MOST_TERMS:
        return dots
    scalars, packed = (outputs, inputs * c.taps) if _is_matrix(c) else (inputs * c.taps, outputs)
    run = max(1, min(terms // classes, 256))
    cycles = best_tile(isa, scalars, -(-packed // vector), run, lib.FORM_SCALED)[0] * terms / run
    unpacking = 0 if _is_matrix(c) else scalars * packed
    return Choice.between(
        dots.cycles, sets * (cycles + copy_cycles(padded(packed, vector) * terms + unpacking, vector))
    )


def _start(builder: Builder, total: Place, words: int, covered_once: bool) -> int:
    """Give each team a copy of the sum; unless the first jobs write all of it, that starts from zeros."""
    total.buffer.size = padded(words) * builder.teams
    if covered_once:
        return int(lib.START_RESULT_AFTER_FIRST_BLOCK)
    clear(builder, total, words, team=padded(words), first_block_only=True)
    return int(lib.START_RESULT)


def _covers(c: Connection, links: list[Link]) -> bool:
    return c.table is None and len(links[0].terms) == c.taps


def _largest_first(links: list[Link]) -> list[Link]:
    return sorted(links, key=lambda link: (-len(link.terms), -len(link.cells)))


def _dots(builder: Builder, c: Connection, links: list[Link], wide: Planes, narrow: Planes, total: Place) -> None:
    jobs, words = Jobs(builder, lib.FORM_DOT), c.groups * c.group_stride
    links = _largest_first(links)
    start = _start(builder, total, words, _covers(c, links))
    # Parts must own the same weights in every job: the same tiles of rows, or of columns if those never change.
    by_columns = len(links) == 1 and c.inputs * c.taps > c.outputs
    for number, (outputs, inputs) in enumerate(c.channel_sets()):
        rows = steps(outputs, narrow.stride, c.out_stride, 0)
        _, tile = jobs.tile(len(outputs), max(1, len(inputs) * len(links[0].terms)), len(links[0].cells))
        for link in links:
            columns = outer(steps(inputs, wide.stride, c.in_stride, 0), link.term_lines())
            run = L1_WORDS // (tile[1] * builder.isa.lanes) if len(outputs) > tile[0] else 512
            jobs.add(rows, columns, link.cells[:, ::-1], start, run=run, tile=tile, rotation=number)
            start = lib.START_RESULT
    fields = {
        "a": builder.ref(narrow.place),
        "b": builder.ref(wide.place),
        "c": builder.ref(total, writes=True, team=padded(words)),
    }
    fields_of_groups = {
        "a_group": c.outputs * narrow.stride,
        "b_group": c.inputs * wide.stride,
        "c_group": c.group_stride,
    }
    jobs.call(fields | fields_of_groups, lib.SPLIT_COLUMNS if by_columns else lib.SPLIT_ROWS, c.groups)


def _outer_products(
    builder: Builder, c: Connection, wide: Planes, narrow: Planes, total: Place
) -> tuple[Place, int, Packing | None]:
    """Returns where the teams' sums go, their size, and how they are packed if not as weights are."""
    vector, lanes, jobs = builder.isa.lanes, builder.lanes, Jobs(builder, lib.FORM_SCALED)
    features = c.inputs * c.taps
    samples = steps(lanes, 1, vector)
    if _is_matrix(c):  # inputs go across the lanes, as they do in the weights
        scalars, packed = narrow, wide
        operand = Packing(c.groups, features * lanes, features, lanes, [(lanes, 1)], vector)
        result = Packing(c.groups, c.group_stride, features, 1, [(c.outputs, features)], vector)
        as_weights = features % vector == 0
        row_stride, column_stride = (features, vector) if as_weights else (vector, result.vector_words)
        work, covered = [(steps(c.outputs, narrow.stride, row_stride, 0), samples)], True
    else:
        scalars, packed, as_weights = wide, narrow, False
        operand = Packing(c.groups, c.outputs * narrow.stride, c.outputs, narrow.stride, [(c.cells * lanes, 1)], vector)
        result = Packing(c.groups, c.group_stride, c.outputs, c.out_stride, [(features, 1)], vector)
        links = _largest_first(exact_links(c.y, c.x, lanes, lanes * vector, samples))
        channels, column_stride = steps(c.inputs, wide.stride, c.taps * vector, 0), result.vector_words
        work = [(outer(channels, link.term_lines(vector)), link.cells) for link in links]
        covered = _covers(c, links)
    vectors = operand.packed(builder, packed.place, builder.stage)
    words = c.groups * c.group_stride if as_weights else result.words
    sums = total if as_weights else builder.allocate(words, batched=False)
    start = _start(builder, sums, words, covered)
    columns = steps(operand.vectors, operand.vector_words, column_stride, 0)
    _, tile = jobs.tile(max(1, len(work[0][0])), len(columns), len(work[0][1]))
    for rows, terms in work:
        jobs.add(rows, columns, terms, start, run=L1_WORDS // (tile[1] * vector), tile=tile, rotation=0)
        start = lib.START_RESULT
    fields = {
        "a": builder.ref(scalars.place),
        "b": builder.ref(vectors),
        "c": builder.ref(sums, writes=True, team=padded(words)),
    }
    fields_of_groups = {
        "a_group": scalars.words // c.groups,
        "b_group": operand.group_words,
        "c_group": words // c.groups,
    }
    jobs.call(fields | fields_of_groups, lib.SPLIT_ROWS if len(work) == 1 else lib.SPLIT_COLUMNS, c.groups)
    return sums, words, None if as_weights else result


def add_weight_gradient(layout: Layout, node: Tensor, c: Connection, checked: set[Tensor]) -> None:
    builder, vector = layout.builder, layout.builder.isa.lanes
    wide, narrow = map(layout.planes, node.inputs)
    total = sums = layout.place(node)
    words, packing = node.size, None
    if choose(c, builder.isa, builder.lanes).across_channels:
        sums, words, packing = _outer_products(builder, c, wide, narrow, total)
    elif builder.lanes > 1:
        _dots(builder, c, c.sample_links(builder.lanes, vector), wide, narrow, total)
    else:
        staging = Staging(c.y, c.x, vector, disjoint=True)
        _dots(
            builder,
            c,
            staging.links(),
            staging.inputs.staged(builder, wide),
            staging.outputs.staged(builder, narrow),
            total,
        )
    combine(builder, sums, words, 1, check=node in checked and not packing, stage=builder.stage + 1)
    if packing:
        packing.move(builder, total, sums, back=True, stage=builder.stage + 1)
    else:
        checked.discard(node)
