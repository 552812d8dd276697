"""Passing a dense layer's operands from one stage of a chain to the next in registers.

Between two small GEMMs, a round trip through global memory takes as long as the products. So the threads keep what the
first epilogue computes, and stage that as the second GEMM's A. They ask for its weights before that epilogue begins.
"""

from collections.abc import Sequence

from tinynet.backends.vulkan.kernels.gemm import GemmStage, HeldOperands, HeldVector
from tinynet.backends.vulkan.kernels.group import Point, Stage
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.spirv.elements import pack, unpack
from tinynet.backends.vulkan.spirv.indices import ZERO, Mask, condition, within
from tinynet.backends.vulkan.spirv.values import select
from tinynet.ir.tensor import Tensor
from tinynet.ops.convolution import gather, scatter
from tinynet.ops.movement import storage

_MAX_HELD_OUTPUTS = 64  # of one thread


def as_dense(stage: Stage) -> GemmStage | None:
    """The stage, if it is a dense layer of which one tile covers all the workgroup's samples.

    Layers with split operands are left out, because relaying them was no faster on an H200.
    """
    if isinstance(stage, GemmStage) and stage.workgroups == 1 and not (stage.partials or stage.loop.engine.split):
        anchor = stage.epilogue.anchor
        if anchor.op in (gather, scatter) and not anchor.attrs["geometry"].axes:
            return stage
    return None


def relayed_tensor(first: GemmStage, second: GemmStage) -> Tensor | None:
    """The second stage's A, if the first one's threads can hold all that its steps will stage."""
    x, ours, theirs = storage(second.epilogue.anchor.inputs[0]), first.loop, second.loop
    covers = (
        ours.engine == theirs.engine and ours.tile.m == theirs.tile.m and ours.tile.n >= theirs.steps * theirs.tile.k
    )
    fits = ours.tile.m * ours.tile.n <= _MAX_HELD_OUTPUTS * ours.threads
    return (
        x if covers and fits and x in first.epilogue.group.members and x.shape == first.epilogue.anchor.shape else None
    )


def _held_vectors(
    access: TensorAccess, stage: GemmStage, x: Tensor, points: Sequence[tuple[Point, Mask]]
) -> list[HeldVector]:
    """The values of `x` in the form in which they are staged, so that they take few registers meanwhile."""
    engine, vectors = stage.loop.engine, []
    element = engine.stored_element
    for start in range(0, len(points), engine.chunk):
        run = [point for point, _ in points[start : start + engine.chunk]]
        values = [select(condition(within(point.at[1], x.size)), point.known[x], 0) for point in run]
        words = [pack(values[i : i + element.per_word], element) for i in range(0, len(values), element.per_word)]
        values = [unpack(word, i, element) for word in map(access.shader.pin, words) for i in range(element.per_word)]
        sample, channel = run[0].at
        vectors.append(HeldVector(sample, channel, values, points[start][1]))
    return vectors


def write_link(
    access: TensorAccess, stage: GemmStage, held: HeldOperands, following: GemmStage | None, shared_words: int
) -> HeldOperands:
    """Writes one stage, and gives what the threads then hold for the following one."""
    sums = stage.loop.write(access, ZERO, held)
    weights = following.loop.fetch_ahead(access) if following else []
    x = relayed_tensor(stage, following) if following else None
    if x is None:
        stage.epilogue.write(access, sums)
        return HeldOperands((), weights)
    points = stage.epilogue.unrolled(shared_words).write(access, sums)
    return HeldOperands(_held_vectors(access, stage, x, points), weights)
