"""Calls of the map kernel, for fused loops."""

import math

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.conv.igemm import L1_WORDS
from tinynet.backends.cpu.kernels.bytecode import Code
from tinynet.backends.cpu.layout import Layout, merge_loops
from tinynet.backends.cpu.plan_builder import BufferRef, DeferredArray, PlanBuilder, padded
from tinynet.ir.tensor import Tensor
from tinynet.ops.reductions import reduce_sum
from tinynet.passes.fusion import FusedKernel

_SLOW = {"exp": 7, "log": 10, "log1p": 14, "tanh": 7, "sigmoid": 10, "sqrt": 5, "divide": 4, "over_root": 9, "adam": 9}
_LONGEST_TILE = 2048  # vectors, for a lone instruction, which reads nothing twice
_SHORT_RUN = 8  # vectors; such runs share a tile


def loop_cycles(loop: FusedKernel, code: Code, lanes: int, vector: int) -> float:
    """For one block."""
    each = sum(_SLOW.get(name, 1) for name, _, _ in code.instructions) + len(loop.outputs)
    vectors = math.prod(loop.shape) * (lanes if loop.batched else 1) / vector
    per_channel = len(loop.shape) > 1 and any(x.size == loop.shape[0] > 1 for x in (*loop.loads, *loop.outputs))
    tiles = min(loop.shape[0], vectors / _SHORT_RUN) if per_channel and loop.batched else 0
    return 100 + each * vectors + 200 * tiles


def combine(
    builder: PlanBuilder, total: BufferRef, count: int, copies_per_team: int, *, check: bool, stage: int
) -> None:
    """Add up the copies of a sum that lie `padded(count)` apart, and check that it is finite."""
    copies = builder.teams * copies_per_team
    if copies > 1 or check:
        fields = {"count": count, "stride": padded(count), "copies_per_team": copies_per_team, "check": check}
        fields_and_sum = fields | {"sum": builder.ref(total, writes=copies > 1)}
        parts = builder.parts(count * (1 + copies) / builder.isa.lanes, stage)
        builder.call(lib.KERNEL_COMBINE, "Combine", fields_and_sum, parts, stage)


def _strides(layout: Layout, tensor: Tensor, loop: FusedKernel) -> list[int]:
    """Along each axis of the loop, and then along the lanes."""
    own = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, layout.strides(tensor), strict=True)]
    return [0] * (len(loop.shape) - len(own)) + own + [int(tensor.batched)]


def _tiling(
    sizes: list[int], strides: list[list[int]], code: Code, vector: int, parts: int, by_region: bool
) -> dict[str, int]:
    """Tiles as large as the first-level cache allows, since each costs a hundred cycles or so to set up."""
    run = ceil_div(sizes[-1], vector * parts if by_region else vector)
    short = not by_region and (run <= _SHORT_RUN or (run <= 32 and sizes[-1] % vector > 0))
    streams = code.temporaries + sum(bool(s[-1] or (short and s[-2])) for s in strides)
    room = lib.MAP_SPACE // (len(strides) + code.temporaries + 1) - 2
    single = not short and len(code.instructions) == 1 and not code.temporaries and not code.reductions
    most = _LONGEST_TILE if single else min(room, L1_WORDS // vector // max(1, streams))
    vectors = max(32, min(most, math.prod(sizes) // vector // parts))
    if short:
        return {"tile_rows": vectors // run, "tile_vectors": vectors}
    tiles = ceil_div(run, vectors)
    if not by_region and math.prod(sizes[:-1]) == 1:
        tiles = round_up(tiles, parts)
    return {"by_region": by_region, "tile_vectors": max(4, ceil_div(run, tiles))}


def add_loop(layout: Layout, loop: FusedKernel, code: Code, checked: set[Tensor]) -> None:
    """Sums over the batch that are `checked` are checked here and leave that set."""
    builder = layout.builder
    tensors = [*loop.loads, *loop.outputs]
    lanes = builder.lanes if loop.batched else 1
    batch_sums = [y for y in code.reductions if loop.batched and not y.batched]
    # Parts of a sum over the batch have copies of their own to add to; those of other reductions would collide.
    parts = builder.parts(loop_cycles(loop, code, lanes, builder.isa.lanes)) if batch_sums or not code.reductions else 1
    sizes, strides = merge_loops([*loop.shape, lanes], [_strides(layout, tensor, loop) for tensor in tensors])
    if any(stride[-1] > 1 for stride in strides):  # the kernel's innermost loop takes neighbours
        sizes, strides = [*sizes, 1], [[*stride, 1] for stride in strides]
    plane = math.prod(loop.shape[1:]) * lanes
    by_region = parts > 1 and len(loop.shape) > 1 and sizes[-1] % plane == 0 and builder.by_region(plane)
    if by_region and sizes[-1] > plane:  # channels were merged into the run
        sizes, strides = [*sizes[:-1], sizes[-1] // plane, plane], [[*s[:-1], s[-1] * plane, s[-1]] for s in strides]
    operands = []
    for position, (tensor, stride) in enumerate(zip(tensors, strides, strict=True)):
        planes, writes = layout.planes(tensor), position >= len(loop.loads)
        operand = {"stride": stride, "role": lib.ROLE_STORE if writes else lib.ROLE_LOAD}
        copy = 0
        if tensor in code.reductions:
            source, factor, *_ = *code.reductions[tensor], -1
            role = lib.ROLE_SUM if tensor.op is reduce_sum else lib.ROLE_MAX
            operand |= {"role": role, "source": source, "factor": factor, "extent": planes.words}
            if batch_sums:
                copy = padded(tensor.size)
                planes.place.buffer.size = copy * parts * builder.teams
        operands.append(operand | {"ref": builder.ref(planes.place, writes=writes, team=copy * parts, part=copy)})
    instructions = [(builder.isa.codes[name], to, sources) for name, to, sources in code.instructions]
    fields = {
        "nest": (len(sizes), sizes),
        "operands": DeferredArray("Operand[]", operands),
        "constants": DeferredArray("float[]", code.constants),
        "code": DeferredArray("Instruction[]", instructions),
        "operand_count": len(operands),
        "constant_count": len(code.constants),
        "temporary_count": code.temporaries,
        "length": len(instructions),
        **_tiling(sizes, strides, code, builder.isa.lanes, parts, by_region),
        "batched": loop.batched,
        "over_blocks": bool(batch_sums),
    }
    builder.call(lib.KERNEL_MAP, "Map", fields, parts)
    for y in batch_sums:
        combine(builder, layout.place(y), y.size, parts, check=y in checked, stage=builder.stage + 1)
        checked.discard(y)
