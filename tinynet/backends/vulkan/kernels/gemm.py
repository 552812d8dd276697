"""The implicit GEMM kernel: its loop over K. gemm_epilogue.py has the rest.

Contract: it computes a group's anchor as the products of gemm_problem.py, and then the group's other members for each
output. If the group reduces over all but the channels, each workgroup leaves `Partials` of its pixels. With split-K,
each leaves its partial sums instead, and a second dispatch runs the epilogue.

A workgroup owns a tile of C. In each step its threads load the next tiles of A and B into registers, multiply the
present ones out of shared memory while those loads are in flight, and then stage the new ones (software pipelining).
"""

import functools
import math
from collections.abc import Callable, Iterator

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
from tinynet.backends.vulkan.spirv.shader import Variable
from tinynet.backends.vulkan.spirv.values import Value

_BANK_VECTORS = 8  # the vectors that shared memory serves at once

Reader = Callable[[Index, Index, Index, Mask], Value]  # of a box: by line, column and depth, under a mask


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

    def write(self, access: TensorAccess, workgroup: Index) -> TileSums:
        """Afterwards, shared memory is free for other uses."""
        shader, engine, tile, problem = access.shader, self.engine, self.tile, self.problem
        memory = access.writer.shared(engine.vector_words, tile.staging_words(self.shape, engine))
        fragments: Fragments
        if engine.on_matrix_units:
            fragments = CooperativeFragments(engine, shader, memory)
        else:
            fragments = FloatFragments(shader, memory, self.shape.a.k_contiguous)
        along_m, along_n, _ = tile.blocks(self.shape)
        block = Block(*unflatten(workgroup, (tile.splits, along_m, problem.groups, problem.phase_count, along_n)))
        warp = unflatten(fragments.warp, (tile.warps_k, tile.warps_m, tile.warps_n))
        count = math.prod(tile.fragments(self.shape, engine))
        sums = [[Variable(shader, value) for value in fragments.zero()] for _ in range(count)]

        memory.store(self._fetch(access, block, ZERO), engine.shape.element)
        with shader.loop(self.steps) as step:
            # Working out the next addresses overlaps the staging that the barrier waits for.
            fetched = self._fetch(access, block, step + 1) if self.steps > 1 else []
            shader.barrier()
            self._multiply(fragments, warp, sums)
            shader.barrier()
            memory.store(fetched, engine.shape.element)
        if self.steps > 1:
            shader.barrier()
        return TileSums(fragments, block, warp, sums)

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

    def _fetch(self, access: TensorAccess, block: Block, step: Index) -> list[Store]:
        """Issues this thread's loads of a step's tiles, and gives the stores that will stage them."""
        engine, chunk = self.engine, self.engine.chunk
        # The turn after the last step must load nothing; without split-K, the end of K already sees to that.
        in_split = within(step, self.steps) if self.tile.splits > 1 else ()
        stores: list[Store] = []
        operands = zip(
            self.boxes, (self.shape.a, self.shape.b), self._readers(access, block, step), self.starts, strict=True
        )
        for box, operand, read, starts in operands:
            for line, column, vector, mask in self._vectors(access.shader.thread, box, operand):
                values = [read(line, column, vector * chunk + i, mask + in_split) for i in range(chunk)]
                position = line * box.pitch(engine) + column * box.depth + vector * chunk
                for start, part in zip(
                    starts, split(values, engine.shape.element) if engine.split else [values], strict=True
                ):
                    stores += [Store(position + (start + i), value, mask) for i, value in enumerate(part)]
        return stores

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
                if (
                    vectors in (2, 4) and box.lines % _BANK_VECTORS == 0
                ):  # lines that are stored at once must not share banks
                    eighth, which, turn = unflatten(
                        line, (box.lines // _BANK_VECTORS, vectors, _BANK_VECTORS // vectors)
                    )
                    line = eighth * _BANK_VECTORS + turn * vectors + which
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

    def _multiply(self, fragments: Fragments, warp: Coordinates, variables: list[list[Variable]]) -> None:
        shape, engine, tile = self.shape, self.engine, self.tile
        rows, columns = tile.fragments(shape, engine)[0], tile.n // tile.warps_n // engine.shape.n
        depth = tile.k // tile.warps_k // engine.shape.k

        @functools.cache  # neighbouring columns and taps meet the same fragment of the image, which is loaded once
        def load(operand: int, part: int, at: Coordinates) -> Fragment:
            box, (line, column, inner) = self.boxes[operand], at
            start = line * box.pitch(engine) + column * box.depth + inner + self.starts[operand][part]
            k_contiguous = (shape.a, shape.b)[operand].k_contiguous
            return fragments.load(FragmentView(start, box.pitch(engine), k_contiguous), first=operand == 0)

        # The smallest products come first; that of the two small parts is below float32's precision.
        parts = ((1, 0), (0, 1), (0, 0)) if engine.split else ((0, 0),)
        apart = tile.sums_apart(shape, engine)
        before: list[Fragment] = [[each.get() for each in fragment] for fragment in variables]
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
                            sums[place] = fragments.multiply(load(0, part_a, at_a), load(1, part_b, at_b), sums[place])
        for fragment, values in zip(variables, map(fragments.add, before, sums) if apart else sums, strict=True):
            for each, value in zip(fragment, values, strict=True):
                each.set(value)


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
    gemm, epilogue = (
        GemmLoop(problem, shape, engine, tile),
        GemmEpilogue(group, plan, shape, problem, engine, tile, batch),
    )
    sizes = f"{shape.products} of " * (shape.products > 1) + "×".join(map(str, shape.sizes))
    sharing = f", {shape.taps} taps share {tile.columns} columns" * (shape.taps > 1)
    label, workgroups = f"GEMM {sizes} in {engine}, {tile}{sharing}", tile.workgroups(shape)
    return Stage(
        label,
        gemm.threads,
        workgroups,
        nanoseconds,
        lambda access, workgroup: epilogue.write(access, gemm.write(access, workgroup)),
        engine.on_matrix_units,
        max(tile.staging_words(shape, engine), epilogue.shared_words),
        epilogue.partials,
    )
