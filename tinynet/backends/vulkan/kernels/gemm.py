"""The implicit GEMM kernel: its loop over K. gemm_epilogue.py has the rest.

Contract: it computes a group's anchor as the products of gemm_problem.py, and then the group's other members for each
output. If the group reduces over all but the channels, each workgroup leaves `Partials` of its pixels. With split-K,
each leaves its partial sums instead, and a second dispatch runs the epilogue.

A workgroup owns a tile of C. In each step its threads load the next tiles of A and B into registers, multiply the
present ones out of shared memory while those loads are in flight, and then stage the new ones (software pipelining).
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tinynet.backends.vulkan.kernels.expressions import Evaluator
from tinynet.backends.vulkan.kernels.fragments import (
    CooperativeFragments,
    Engine,
    FloatFragments,
    Fragment,
    Fragments,
    FragmentView,
)
from tinynet.backends.vulkan.kernels.gemm_epilogue import Block, GemmEpilogue, TileSums
from tinynet.backends.vulkan.kernels.gemm_problem import GemmProblem, GemmShape, OperandFormat
from tinynet.backends.vulkan.kernels.gemm_tile import Box, GemmTile
from tinynet.backends.vulkan.kernels.group import Group, Stage
from tinynet.backends.vulkan.kernels.tensors import PlanTensors
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.spirv.elements import split
from tinynet.backends.vulkan.spirv.indices import ZERO, Coordinates, Index, Mask, constant, unflatten, within
from tinynet.backends.vulkan.spirv.memory import Store
from tinynet.backends.vulkan.spirv.shader import Variables
from tinynet.backends.vulkan.spirv.values import Value

_BANK_VECTORS = 8  # the vectors that shared memory serves at once
_MAX_WORDS_AHEAD = 64  # of B, in one thread's registers
_A, _B = range(2)

Reader = Callable[[Index, Index, Index, Mask], Value]  # of a box: by line, column and depth, under a mask


class HeldVector(NamedTuple):
    """Neighbouring elements of a row of A that a thread has in its registers, where the mask holds."""

    row: Index
    column: Index
    values: Sequence[Value]
    mask: Mask


class HeldOperands(NamedTuple):
    """What the threads of a chain already have of a GEMM with one tile."""

    a: Sequence[HeldVector] = ()  # all of it, or nothing
    b: Sequence[Sequence[Store]] = ()  # the stores of each step, or nothing


_NOTHING_HELD = HeldOperands()


class GemmLoop:
    """The product of one tile. It leaves each warp's fragments of C in its registers."""

    def __init__(self, problem: GemmProblem, shape: GemmShape, engine: Engine, tile: GemmTile) -> None:
        self.problem, self.shape, self.engine, self.tile = problem, shape, engine, tile
        self.threads, self.steps, self.boxes = tile.warps * engine.warp, tile.steps(shape), tile.boxes(shape)
        self.starts: list[list[int]] = []  # in shared memory: for A and for B, of each part of a split operand
        start = 0
        for box in self.boxes:
            size = box.lines * box.pitch(engine)
            self.starts.append([start + part * size for part in range(1 + engine.split)])
            start += size * (1 + engine.split)

    def write(self, access: TensorAccess, workgroup: Index, held: HeldOperands = _NOTHING_HELD) -> TileSums:
        """Writes the loop over K. Afterwards, shared memory is free for other uses."""
        shader, engine, tile = access.shader, self.engine, self.tile
        memory = access.writer.shared(engine.vector_words, tile.staging_words(self.shape, engine))
        fragments: Fragments
        if engine.on_matrix_units:
            fragments = CooperativeFragments(engine, shader, memory)
        else:
            fragments = FloatFragments(shader, memory, self.shape.a.k_contiguous)
        block, warp = self._block(workgroup), unflatten(fragments.warp, (tile.warps_k, tile.warps_m, tile.warps_n))
        count = math.prod(tile.fragments(self.shape, engine))
        sums = [Variables(shader, fragments.zero()) for _ in range(count)]

        memory.store(self._step_stores(access, block, ZERO, held), engine.shape.element)
        with shader.loop(self.steps) as step:
            # With no branch between them, the driver spreads these loads among the products.
            fetched = self._step_stores(access, block, step + 1, held) if self.steps > 1 else []
            shader.barrier()
            self._multiply(fragments, warp, sums)
            shader.barrier()
            memory.store(fetched, engine.shape.element)
        if self.steps > 1:
            shader.barrier()
        return TileSums(fragments, block, warp, sums)

    def fetch_ahead(self, access: TensorAccess) -> list[list[Store]]:
        """Issues the loads of `HeldOperands.b`, if it fits the registers."""
        words = self.steps * self.boxes[_B].elements // self.shape.b.element.per_word
        steps = self.steps if words <= _MAX_WORDS_AHEAD * self.threads else 0
        return [self._fetch(access, self._block(ZERO), constant(step), _B) for step in range(steps)]

    def _block(self, workgroup: Index) -> Block:
        (along_m, along_n, _), problem = self.tile.blocks(self.shape), self.problem
        return Block(*unflatten(workgroup, (self.tile.splits, along_m, problem.groups, problem.phase_count, along_n)))

    def _step_stores(self, access: TensorAccess, block: Block, step: Index, held: HeldOperands) -> list[Store]:
        """What stages a step's tiles. Whatever the thread does not hold is fetched."""
        stores = [] if held.a else self._fetch(access, block, step, _A)
        for row, column, values, mask in held.a:
            own_step, depth = divmod(column, self.tile.k)
            stores += self._staged(_A, row, depth, values, mask + within(own_step - step, 1))
        if not held.b:
            stores += self._fetch(access, block, step, _B)
        for number, ahead in enumerate(held.b):
            stores += [each._replace(mask=each.mask + within(step - number, 1)) for each in ahead]
        return stores

    def _readers(self, access: TensorAccess, block: Block, step: Index) -> tuple[Reader, Reader]:
        """Those of A and of B. Whatever lies past the end of K reads as zero."""
        problem, shape, tile = self.problem, self.shape, self.tile
        evaluator, (image, other) = Evaluator(access, (), {}), problem.operands
        along_k = block.split * self.steps + step
        down, across = unflatten(along_k if shape.gradient else block.m, tile.pixel_blocks(shape))
        first_line, first_column = down * tile.lines(shape), across * tile.columns
        first_term = block.n * tile.n if shape.gradient else along_k * tile.k

        def read_image(line: Index, cell: Index, depth: Index, mask: Mask) -> Value:
            term = first_term + depth
            at = problem.image_at(block.group, block.phase, first_line + line, first_column, cell, term)
            return evaluator.padded(image, at, mask + within(term, shape.terms))

        def read_narrow(line: Index, column: Index, depth: Index, mask: Mask) -> Value:
            channel = block.m * tile.m + depth
            at, exists = problem.output_at(block.group, ZERO, first_line + line, first_column + column, channel)
            return evaluator.padded(other, at, mask + exists)

        def read_weight(line: Index, tap: Index, depth: Index, mask: Mask) -> Value:
            n, k = (line, depth) if shape.b.k_contiguous else (depth, line)
            at, exists = problem.weight_at(block.group, block.phase, block.n * tile.n + n, tap, first_term + k)
            return evaluator.padded(other, at, mask + exists + within(first_term + k, shape.terms))

        return (read_narrow, read_image) if shape.gradient else (read_image, read_weight)

    def _fetch(self, access: TensorAccess, block: Block, step: Index, operand: int) -> list[Store]:
        """Issues this thread's loads of a step's tile of A or B, and gives the stores that will stage them."""
        box, chunk, read = self.boxes[operand], self.engine.chunk, self._readers(access, block, step)[operand]
        # The turn after the last step must load nothing; without split-K, the end of K already sees to that.
        in_split = within(step, self.steps) if self.tile.splits > 1 else ()
        stores: list[Store] = []
        for line, column, vector, mask in self._vectors(
            access.shader.thread, box, (self.shape.a, self.shape.b)[operand]
        ):
            values = [read(line, column, vector * chunk + i, mask + in_split) for i in range(chunk)]
            stores += self._staged(operand, line, column * box.depth + vector * chunk, values, mask)
        return stores

    def _staged(self, operand: int, line: Index, offset: Index, values: Sequence[Value], mask: Mask) -> Iterator[Store]:
        """The stores of one vector into a line of an operand's box."""
        engine = self.engine
        position = line * self.boxes[operand].pitch(engine) + offset
        parts = split(values, engine.shape.element) if engine.split else [values]
        for start, part in zip(self.starts[operand], parts, strict=True):
            yield from (Store(position + (start + i), value, mask) for i, value in enumerate(part))

    def _vectors(self, thread: Index, box: Box, operand: OperandFormat) -> Iterator[tuple[Index, Index, Index, Mask]]:
        """The line, column and vector of each load of a thread, in an order that lets a warp read contiguous memory."""
        vectors = box.depth // self.engine.chunk
        count = box.lines * box.columns * vectors
        for start in range(0, count, self.threads):
            job = thread + start
            if operand.run == 1:  # channels lie apart, and pixels side by side
                vector, line, column = unflatten(job, (vectors, box.lines, box.columns))
            else:
                column, line, vector = unflatten(job, (box.columns, box.lines, vectors))
                # Short lines are stored several at once, so they are interleaved to fall in different banks.
                if vectors in (2, 4) and box.lines % _BANK_VECTORS == 0:
                    sizes = box.lines // _BANK_VECTORS, vectors, _BANK_VECTORS // vectors
                    band, which, turn = unflatten(line, sizes)
                    line = band * _BANK_VECTORS + turn * vectors + which
            yield line, column, vector, within(job, count)

    def _positions(self, i: Index, j: Index, along_k: Index, tap: int) -> tuple[Coordinates, Coordinates]:
        """The line, column and depth in their boxes of the fragments of A and B. The arguments count fragments."""
        shape, (_, m, n, k) = self.shape, self.engine.shape
        down, across = divmod(along_k if shape.gradient else i, self.tile.columns)
        cell = across * shape.column_step + tap * shape.tap_step
        if shape.gradient:
            return (down * k, across, i * m), (down * k, cell, j * n)
        line, depth = (j * n, along_k * k) if shape.b.k_contiguous else (along_k * k, j * n)
        return (down * m, cell, along_k * k), (line, constant(tap), depth)

    def _multiply(self, fragments: Fragments, warp: Coordinates, variables: Sequence[Variables]) -> None:
        """Adds the products of the staged tiles to the warp's fragments of C."""
        shape, engine, tile = self.shape, self.engine, self.tile
        rows, columns = tile.fragments(shape, engine)[0], tile.n // tile.warps_n // engine.shape.n
        depth = tile.k // tile.warps_k // engine.shape.k

        @functools.cache  # neighbouring columns and taps meet the same fragment of the image, which is loaded once
        def load(operand: int, part: int, at: Coordinates) -> Fragment:
            box, (line, column, inner) = self.boxes[operand], at
            start = line * box.pitch(engine) + column * box.depth + inner + self.starts[operand][part]
            k_contiguous = (shape.a, shape.b)[operand].k_contiguous
            return fragments.load(FragmentView(start, box.pitch(engine), k_contiguous), first=operand == _A)

        # The smallest products come first; that of the two small parts is below float32's precision.
        parts = ((1, 0), (0, 1), (0, 0)) if engine.split else ((0, 0),)
        apart = tile.sums_apart(shape, engine)
        before: list[Fragment] = [fragment.get() for fragment in variables]
        sums = [fragments.zero()] * len(before) if apart else list(before)
        for turn in range(depth):
            for tap in range(shape.taps):
                for i in range(rows):
                    for part_a, part_b in parts:
                        for j in range(columns):
                            at_a, at_b = self._positions(
                                warp[1] * rows + i, warp[2] * columns + j, warp[0] * depth + turn, tap
                            )
                            place = (i * shape.taps + tap) * columns + j if shape.gradient else i * columns + j
                            sums[place] = fragments.multiply(
                                load(_A, part_a, at_a), load(_B, part_b, at_b), sums[place]
                            )
        for fragment, values in zip(variables, map(fragments.add, before, sums) if apart else sums, strict=True):
            fragment.set(values)


@dataclass(eq=False, kw_only=True)
class GemmStage(Stage):
    loop: GemmLoop
    epilogue: GemmEpilogue


def gemm_stage(
    group: Group,
    plan: PlanTensors,
    batch: int,
    problem: GemmProblem,
    engine: Engine,
    tile: GemmTile,
    nanoseconds: float,
) -> Stage:
    shape = problem.shape(plan)
    gemm = GemmLoop(problem, shape, engine, tile)
    epilogue = GemmEpilogue(group, plan, shape, problem, engine, tile, batch)
    sizes = f"{shape.products} of " * (shape.products > 1) + "×".join(map(str, shape.sizes))
    sharing = f", {shape.taps} taps share {tile.columns} columns" * (shape.taps > 1)
    label, workgroups = f"GEMM {sizes} in {engine}, {tile}{sharing}", tile.workgroups(shape)

    def write(access: TensorAccess, workgroup: Index) -> None:
        epilogue.write(access, gemm.write(access, workgroup))

    return GemmStage(
        label,
        gemm.threads,
        workgroups,
        nanoseconds,
        write,
        subgroups=engine.on_matrix_units,
        shared_words=max(tile.staging_words(shape, engine), epilogue.shared_words),
        partials=epilogue.partials,
        loop=gemm,
        epilogue=epilogue,
    )
