"""Calls of the elementwise interpreter, and of the kernel that adds partial sums.

Input: a fused kernel and its bytecode.
Output: one call, with a loop nest, a tiling and an operand for each load and output. A sum over the batch gets a
partial result for each shard and thread group, and a call in the next stage that adds those.
Invariant: a tile fits the interpreter's scratch space, and partial sums are added in a fixed order.
Method: vectorized interpretation, as in NumExpr, after loop coalescing and with tiles sized for the L1 cache.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.buffers import BufferRef, Stage, whole_cache_lines
from tinynet.backends.cpu.isa import elementwise_instructions
from tinynet.backends.cpu.kernels.bytecode import Bytecode
from tinynet.backends.cpu.layout import Layout, TensorView, merge_loops
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import DeferredArray, Fields, PlanBuilder
from tinynet.ir.tensor import Shape, Tensor
from tinynet.ops.reductions import reduce_sum
from tinynet.passes.fusion import FusedKernel

# Sizes in vectors. A run is one trip through the innermost loop, and short runs share a tile.
_SHORT_RUN = 8
_SHORT_RAGGED_RUN = 32  # the limit for a run that ends in a partial vector, which would need a tile of its own
_MIN_TILE = 4
_MIN_TILE_BUDGET = 32  # a tile may always be this large, however many operands crowd the cache
_STREAMING_TILE = 2048  # for a single instruction, which reads nothing twice and so needs no cache
_TILE_GAP = 2  # the interpreter leaves so much after each tile in its scratch space
_NO_FACTOR = -1  # for a reduction of a single register, as Operand in plan.h says

_Views: TypeAlias = Mapping[Tensor, TensorView]


class _LoopNest(NamedTuple):
    """The loops of a call, outermost first."""

    sizes: list[int]
    strides: list[list[int]]  # for each operand, in each loop
    row_ranges: int  # if above 1, so many threads divide the innermost loop, which spans one channel of an image


def elementwise_cycles(target: Target, kernel: FusedKernel, code: Bytecode, lanes: int, nchwc: bool = False) -> float:
    """The estimated time for one thread to compute one block, with everything in cache."""
    machine, table = target.machine, elementwise_instructions()
    operations = sum(table[instruction.name].cost for instruction in code.instructions) + len(kernel.outputs)
    shape, lanes = _iteration_space(kernel, lanes, target.simd_width if nchwc else 0)
    vectors = math.prod(shape) * lanes / target.simd_width
    cycles = machine.elementwise_cycles + machine.elementwise_cycles_per_operation * operations * vectors
    if kernel.batched and len(shape) > 1:
        # An operand with one value for each channel keeps the channels from merging into one long run.
        channels = kernel.shape[0]
        if channels > 1 and any(x.size == channels for x in (*kernel.loads, *kernel.outputs)):
            cycles += machine.elementwise_tile_cycles * min(shape[0], vectors / _SHORT_RUN)
    return cycles


def _iteration_space(kernel: FusedKernel, lanes: int, block_channels: int) -> tuple[Shape, int]:
    """The axes that a call runs over, and the lanes within them. `block_channels` is 0 unless the layout is NCHWc."""
    if block_channels:
        return (ceil_div(kernel.shape[0], block_channels), math.prod(kernel.shape[1:])), block_channels
    return kernel.shape, lanes if kernel.batched else 1


def emit_reduce_partials(
    builder: PlanBuilder,
    total: BufferRef,
    words: int,
    partials_per_group: int,
    *,
    check_finite: bool,
    stage: Stage,
    remainder: BufferRef | None = None,
) -> None:
    """Add partial sums of `words` words, each padded to whole cache lines, into the first, and optionally check it.

    `remainder` is a further sum, which counts only in steps that have a remainder.
    """
    partials = max(1, builder.thread_groups * partials_per_group) + bool(remainder)
    if partials <= 1 and not check_finite:
        return
    fields = {
        "sum": builder.write(total) if partials > 1 else builder.read(total),
        "count": words,
        "stride": whole_cache_lines(words),
        "partials_per_thread_group": partials_per_group,
        "check_finite": check_finite,
    }
    if remainder:
        fields["remainder"] = builder.read(remainder)
    shards = builder.shards(words * (1 + partials) / builder.simd_width, stage, pieces=math.inf)
    builder.call(lib.KERNEL_REDUCE_PARTIALS, fields, shards, stage)


def emit_batch_sums(layout: Layout, sums: Iterable[Tensor], partials_per_group: int, unchecked: set[Tensor]) -> None:
    """Add up the partial results of `sums` in the next stage. Those in `unchecked` are checked, and leave that set."""
    builder, stage = layout.builder, layout.builder.stage.next()
    for y in sums:
        check = y in unchecked
        emit_reduce_partials(builder, layout.start(y), y.size, partials_per_group, check_finite=check, stage=stage)
        unchecked.discard(y)


def _broadcast_strides(layout: Layout, tensor: Tensor, kernel: FusedKernel) -> list[int]:
    """A tensor's stride along each axis of the kernel and then along the lanes. It is zero where it is broadcast."""
    own = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, layout.strides(tensor), strict=True)]
    return [0] * (len(kernel.shape) - len(own)) + own + [int(tensor.batched)]


def _nchwc_strides(tensor: Tensor, view: TensorView | None, width: int) -> list[int]:
    """The strides along channel blocks, cells and lanes of an image, a vector of channels or a scalar."""
    return [view.stride, width, 1] if view else [width, 0, 1] if tensor.size > 1 else [0, 0, 0]


def _splits_channels(builder: PlanBuilder, kernel: FusedKernel, views: _Views) -> bool:
    """Whether shards divide the channels. No result or batched operand may then be common to several channels."""
    tensors = {*(x for x in kernel.loads if x.batched), *kernel.outputs}
    if len(kernel.shape) < 2 or any(
        len(x.shape) != len(kernel.shape) or x.shape[0] != kernel.shape[0] for x in tensors
    ):
        return False
    return builder.splits_channels(kernel.shape[0], sum(views[x].words for x in tensors))


def _merged_loops(sizes: list[int], strides: list[list[int]]) -> tuple[list[int], list[list[int]]]:
    """As `merge_loops`, with a loop of one trip added if the innermost one has a stride above 1."""
    sizes, strides = merge_loops(sizes, strides)
    if any(stride[-1] > 1 for stride in strides):  # the interpreter needs innermost strides of 0 or 1
        return [*sizes, 1], [[*stride, 1] for stride in strides]
    return sizes, strides


def _channel_loop_nest(layout: Layout, kernel: FusedKernel) -> _LoopNest:
    """The loops of a call whose outermost loop must remain that over the channels."""
    operand_strides = [_broadcast_strides(layout, x, kernel) for x in (*kernel.loads, *kernel.outputs)]
    channels, *image = kernel.shape
    sizes, strides = _merged_loops([*image, layout.builder.lanes], [stride[1:] for stride in operand_strides])
    first = int(sizes[0] == 1)  # the channels can take the place of a loop of one trip
    strides = [[outer[0], *inner[first:]] for outer, inner in zip(operand_strides, strides, strict=True)]
    return _LoopNest([channels, *sizes[first:]], strides, 1)


def _loop_nest(layout: Layout, kernel: FusedKernel, nchwc: _Views | None, shards: int) -> _LoopNest:
    """The fewest loops of a call. If the threads keep to row ranges, the innermost one spans a single channel."""
    operands, width = (*kernel.loads, *kernel.outputs), layout.builder.simd_width
    shape, lanes = _iteration_space(kernel, layout.builder.lanes, 0 if nchwc is None else width)
    operand_strides = [
        _broadcast_strides(layout, x, kernel) if nchwc is None else _nchwc_strides(x, nchwc.get(x), width)
        for x in operands
    ]
    sizes, strides = _merged_loops([*shape, lanes], operand_strides)
    image_words = math.prod(shape[1:]) * lanes
    run_spans_images = len(shape) > 1 and sizes[-1] % image_words == 0
    split_rows = shards > 1 and run_spans_images and layout.builder.splits_rows(image_words)
    if split_rows and sizes[-1] > image_words:  # the channels were merged into the run, so separate them again
        sizes = [*sizes[:-1], sizes[-1] // image_words, image_words]
        strides = [[*stride[:-1], stride[-1] * image_words, stride[-1]] for stride in strides]
    return _LoopNest(sizes, strides, min(shards, layout.builder.group_size) if split_rows else 1)


def _tiling(builder: PlanBuilder, nest: _LoopNest, code: Bytecode, shards: int) -> Fields:
    """Tiles as large as the L1 cache allows, because each costs about a hundred cycles to set up."""
    sizes, strides, row_ranges = nest
    width, split_rows = builder.simd_width, row_ranges > 1
    run_vectors = ceil_div(sizes[-1], width * row_ranges)
    short_runs = not split_rows and run_vectors <= (_SHORT_RAGGED_RUN if sizes[-1] % width else _SHORT_RUN)
    if not short_runs and len(code.instructions) == 1 and not code.temporaries and not code.reductions:
        limit = _STREAMING_TILE
    else:
        # If each run is one vector, an operand that is the same in all of them stays in a register.
        loops = [-2] if sizes[-1] == width and short_runs else [-2, -1] if short_runs else [-1]
        varying_operands = sum(any(stride[loop] for loop in loops) for stride in strides)
        fits_l1 = builder.machine.l1_panel_words // width // max(1, varying_operands + code.temporaries)
        registers = len(strides) + code.temporaries + 1  # one is spare
        limit = min(fits_l1, lib.ELEMENTWISE_SCRATCH_VECTORS // registers - _TILE_GAP)
    budget = max(_MIN_TILE_BUDGET, min(limit, math.prod(sizes) // width // shards))
    if short_runs:
        return {"tile_rows": budget // run_vectors, "tile_vectors": budget}
    tiles_per_run = ceil_div(run_vectors, budget)
    if math.prod(sizes[:-1]) == 1:  # the shards divide a single run, so give them equal parts
        tiles_per_run = round_up(tiles_per_run, shards // row_ranges)
    return {"tile_vectors": max(_MIN_TILE, ceil_div(run_vectors, tiles_per_run))}


def _output_operand(
    builder: PlanBuilder, y: Tensor, view: TensorView, code: Bytecode, partials_per_group: int
) -> Fields:
    """The Operand for an output, apart from its strides. Reductions get partial results if that count is not 0."""
    if y not in code.reductions:
        return {"role": lib.ROLE_STORE, "ref": builder.write(view.start)}
    source, *factor = code.reductions[y]
    return {
        "role": lib.ROLE_SUM if y.op is reduce_sum else lib.ROLE_MAX,
        "ref": builder.write_partials(view.start, y.size, partials_per_group)
        if partials_per_group
        else builder.write(view.start),
        "source": source,
        "factor": factor[0] if factor else _NO_FACTOR,
        "extent": view.words,
    }


def _pieces(builder: PlanBuilder, kernel: FusedKernel, lanes: int, batch_sums: list[Tensor]) -> float:
    """Into how many pieces a call may be cut. Each needs far more values than it has partial sums."""
    spare_words = builder.machine.max_stealing_overhead * math.prod(kernel.shape) * lanes
    return spare_words / sum(y.size for y in batch_sums) if batch_sums else math.inf


def _program_fields(
    builder: PlanBuilder, nest: _LoopNest, operands: list[Fields], code: Bytecode, shards: int
) -> Fields:
    """The fields of ElementwiseArgs for the loops, the operands and the code."""
    for operand, stride in zip(operands, nest.strides, strict=True):
        operand["stride"] = stride
    table = elementwise_instructions()
    instructions = [(table[name].opcode, result, sources) for name, result, sources in code.instructions]
    return _tiling(builder, nest, code, shards) | {
        "nest": (len(nest.sizes), nest.sizes),
        "row_ranges": nest.row_ranges,
        "operands": DeferredArray("Operand[]", operands),
        "constants": DeferredArray("float[]", code.constants),
        "code": DeferredArray("Instruction[]", instructions),
        "operand_count": len(operands),
        "constant_count": len(code.constants),
        "temporary_count": code.temporaries,
        "instruction_count": len(instructions),
    }


def works_on_strips(kernel: FusedKernel, code: Bytecode, matrix: Tensor) -> bool:
    """Whether `strip_call` can run an unbatched kernel: it has only scalars and tensors like `matrix`, and no sums."""
    loads_fit = all(x.size == 1 or x.shape == matrix.shape for x in kernel.loads)
    outputs_fit = all(y.shape == matrix.shape for y in kernel.outputs)
    return matrix in kernel.loads and matrix.size > 1 and loads_fit and outputs_fit and not code.reductions


def strip_call(
    layout: Layout, kernel: FusedKernel, code: Bytecode, matrix: Tensor, strip: Shape, row_words: int
) -> DeferredArray:
    """The `update` of PackedGemmArgs. The thread's scratch space has a `strip` of `matrix`, of rows of `row_words`."""
    builder, operands, strides = layout.builder, [], []
    for position, x in enumerate((*kernel.loads, *kernel.outputs)):
        is_load = position < len(kernel.loads)
        if x is matrix:
            ref, stride = builder.scratch(math.prod(strip)), [strip[1], 1]
        elif x.size == 1:
            ref, stride = builder.read(layout.start(x)), [0, 0]
        else:
            moving = layout.start(x)._replace(per_iteration=1)
            ref, stride = builder.read(moving) if is_load else builder.write(moving), [row_words, 1]
        operands.append({"role": lib.ROLE_LOAD if is_load else lib.ROLE_STORE, "ref": ref})
        strides.append(stride)
    nest = _LoopNest(list(strip), strides, 1)
    return DeferredArray("ElementwiseArgs *", _program_fields(builder, nest, operands, code, 1))


def emit_elementwise(
    layout: Layout, kernel: FusedKernel, code: Bytecode, unchecked: set[Tensor], nchwc: _Views | None = None
) -> None:
    """Compute a fused kernel. Its sums over the batch that are in `unchecked` are checked, and leave that set.

    If it works in NCHWc layout, `nchwc` has the views of its images.
    """
    builder = layout.builder
    views = {x: (nchwc or {}).get(x) or layout.view(x) for x in (*kernel.loads, *kernel.outputs)}
    batch_sums = [y for y in code.reductions if kernel.batched and not y.batched]
    cycles = elementwise_cycles(builder.target, kernel, code, builder.lanes, nchwc is not None)
    by_channels = _splits_channels(builder, kernel, views)
    if by_channels:
        shards = builder.shards(cycles, pieces=kernel.shape[0])
    elif code.reductions and not batch_sums:
        shards = 1  # only sums over the batch have partial results, so shards would race on any other reduction
    else:
        shards = builder.shards(cycles, pieces=_pieces(builder, kernel, builder.lanes, batch_sums))
    nest = _channel_loop_nest(layout, kernel) if by_channels else _loop_nest(layout, kernel, nchwc, shards)
    partials = (1 if by_channels else shards) if batch_sums else 0  # for each thread group

    operands = [{"role": lib.ROLE_LOAD, "ref": builder.read(views[x].start)} for x in kernel.loads]
    operands += [_output_operand(builder, y, views[y], code, partials) for y in kernel.outputs]
    fields = _program_fields(builder, nest, operands, code, shards)
    fields |= {"by_channels": by_channels, "batched": kernel.batched, "over_blocks": bool(batch_sums)}
    builder.call(lib.KERNEL_ELEMENTWISE, fields, shards, channels=kernel.shape[0] if by_channels else 0)
    emit_batch_sums(layout, batch_sums, partials, unchecked)
