"""The product of two activations as an indirect GEMM.

Input: a `matrix_product` node.
Output: a GEMM call with a group for each matrix of the stack, and any copies that its layout needs.
Invariant: the micro-kernel reads and writes only whole vectors that lie within a buffer.
Method: with samples across the lanes, every element is a vector, so the lanewise micro-kernel takes both operands with
any strides. With one sample, the lanes hold neighbouring columns of B and of the result.
"""

from typing import NamedTuple

import numpy as np

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.buffers import BufferRef
from tinynet.backends.cpu.conv.igemm import GemmCall, best_tile, operand_fields, split_groups_or
from tinynet.backends.cpu.conv.indirection import covering_vectors, outer_sum, strided
from tinynet.backends.cpu.kernels.copy import CopyLoop, copy_cycles, emit_clear, emit_copy
from tinynet.backends.cpu.layout import Layout
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import PlanBuilder
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.ops.products import product_depth, product_strides


class _Stack(NamedTuple):
    """A stack of matrices in memory, with its strides between matrices, rows and columns."""

    start: BufferRef
    strides: Shape


def product_cycles(target: Target, node: Tensor, lanes: int) -> float:
    """The estimated time for one thread to compute one block."""
    (groups, m, n), k, width = node.shape, product_depth(node), target.simd_width
    if lanes > 1 and node.batched:
        return groups * best_tile(target, m, n * lanes // width, k, lib.UKERNEL_LANEWISE).cycles
    copied = k * n * (node.attrs["transpose_b"] or n < width)
    multiplying = best_tile(target, m, ceil_div(n, width), k, lib.UKERNEL_BROADCAST).cycles
    return groups * multiplying + copy_cycles(target.machine, groups * copied, width)


def _emit_gemm(
    builder: PlanBuilder, node: Tensor, ukernel: int, a: _Stack, b: _Stack, c: _Stack, n_table: Array
) -> None:
    """Multiply the stacks `a` and `b` into `c`. The lanewise micro-kernel has a task for each vector of samples."""
    (groups, m, _), lanewise = node.shape, ukernel == lib.UKERNEL_LANEWISE
    call = GemmCall(
        builder, ukernel, split_groups_or(builder, groups, lib.SPLIT_M), "samples" if lanewise else "pixels"
    )
    m_table = strided(m, a.strides[1], c.strides[1], 0)
    k_table = strided(product_depth(node), a.strides[2], b.strides[1])
    for lane in range(0, builder.lanes if lanewise else 1, builder.simd_width):
        shifted_m, shifted_n = np.array([[lane, lane, 0]]), np.array([[lane, 0, 0]])
        call.add(outer_sum(shifted_m, m_table), outer_sum(shifted_n, n_table), k_table, lib.INIT_ZERO)
    group_strides = {"a_group": a.strides[0], "b_group": b.strides[0], "c_group": c.strides[0]}
    call.emit(operand_fields(builder, a.start, b.start, c.start) | group_strides, groups)


def _row_major(builder: PlanBuilder, shape: Shape, *, batched: bool) -> _Stack:
    groups, rows, columns = shape
    return _Stack(builder.allocate(groups * rows * columns, batched=batched), (rows * columns, columns, 1))


def _copy(builder: PlanBuilder, source: _Stack, target: _Stack, shape: Shape) -> None:
    emit_copy(builder, source.start, target.start, list(map(CopyLoop, shape, source.strides, target.strides)))


def _emit_across_columns(builder: PlanBuilder, node: Tensor, a: _Stack, b: _Stack, c: _Stack) -> None:
    """The last vector of a row overlaps the one before it. A row shorter than a vector is padded in a copy."""
    (groups, m, n), k, width = node.shape, product_depth(node), builder.simd_width
    columns = max(n, width)
    if b.strides[2] != 1 or n < width:
        original, b = b, _row_major(builder, (groups, k, columns), batched=node.batched)
        if n < width:
            emit_clear(builder, b.start, groups * k * columns)
        _copy(builder, original, b, (groups, k, n))
    result = _row_major(builder, (groups, m, columns), batched=node.batched) if n < width else c
    _emit_gemm(builder, node, lib.UKERNEL_BROADCAST, a, b, result, strided(covering_vectors(columns, width), 1, 1, 0))
    if result is not c:
        _copy(builder, result, c, node.shape)


def emit_matrix_product(layout: Layout, node: Tensor) -> None:
    """Compute a `matrix_product` node."""
    builder = layout.builder
    strides = (*product_strides(node, *map(layout.strides, node.inputs)), layout.strides(node))
    a, b, c = map(_Stack, map(layout.start, (*node.inputs, node)), strides)
    if node.batched and builder.lanes > 1:
        _emit_gemm(builder, node, lib.UKERNEL_LANEWISE, a, b, c, strided(node.shape[2], b.strides[2], c.strides[2], 0))
    else:
        _emit_across_columns(builder, node, a, b, c)
