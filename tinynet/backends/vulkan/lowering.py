"""A program, lowered for one batch size on one device."""

import math
from collections.abc import Callable

import numpy as np

from tinynet.backends.vulkan.contraction import CONTRACTIONS, contraction
from tinynet.backends.vulkan.device import Limits
from tinynet.backends.vulkan.patterns import count, rows_and_columns, words
from tinynet.backends.vulkan.tiling import MAX_ROUNDS, best_tiling, parts
from tinynet.ir.geometry import table_array
from tinynet.ir.rewrite import expand
from tinynet.ir.tensor import Op, Tensor, as_tensor, topological
from tinynet.ops.convolution import per_channel, weight_gradient
from tinynet.ops.movement import reshape, transpose
from tinynet.ops.normalization import channel_mean, channel_variance
from tinynet.ops.pointwise import maximum, where
from tinynet.ops.reductions import REDUCTIONS, batch_size, mean, reduce_sum
from tinynet.passes.program import Program

# What a second dispatch adds, in nanoseconds. A weight gradient's runs beside the next layer's work.
_SPLIT_COST, _SIDE_SPLIT_COST = 3500.0, 1000.0
# The longest row that one workgroup takes while others idle: where the batch waits for the result, and where not.
_LONG_ROW, _LONG_SIDE_ROW = 2**14, 2**13
_WORTH_PACKING = 2**22  # multiply-adds


def _without_table(node: Tensor) -> Tensor:
    geometry = node.attrs["geometry"]
    if geometry.table is None:
        return node
    mask = table_array(geometry.table).reshape(*geometry.weight_shape[:2], *[1] * len(geometry.axes))
    connected, dense = as_tensor(np.broadcast_to(mask, geometry.weight_shape)), geometry._replace(table=None)
    if node.op is weight_gradient:
        return where(connected, node.op(*node.inputs, geometry=dense), 0.0)
    x, weight, *bias = node.inputs
    masked = Tensor(where, (connected, weight, as_tensor(0.0)), {}, weight.shape, False, weight.dtype)  # int8 too
    return node.op(x, masked, *bias, geometry=dense)


def _packed(node: Tensor, batch: int) -> Tensor:
    """A stride phase takes scattered taps, so large deconvolutions first put each tap's outputs side by side."""
    c = contraction(node, batch)
    taps = c.y.taps * c.x.taps
    if not c.transposed or c.n % 4 or taps == 1 or words(node, batch) * c.k0 * c.y.k * c.x.k < _WORTH_PACKING:
        return node
    x, weight, *bias = node.inputs
    weight = transpose(reshape(weight, shape=(-1, c.n, taps)), axes=(0, 2, 1))
    return Tensor(node.op, (x, weight, *bias), node.attrs | {"packed": True}, node.shape, True, node.dtype)


def _statistic(node: Tensor, batch: int) -> Tensor:
    """A channel with too many values for one workgroup takes its statistics from those of each sample."""
    (x,) = node.inputs
    axes, cells = tuple(range(1, len(x.shape))), math.prod(x.shape[1:])
    if not 32 <= cells <= _LONG_ROW < cells * batch:
        return expand(node)
    rough = mean(x, axis=axes, keepdims=True)
    rest = x - rough
    correction = mean(rest, axis=axes, keepdims=True)
    means = rough + correction
    if node.op is channel_mean:
        return channel_mean(means)
    within = maximum(mean(rest * rest, axis=axes, keepdims=True) - correction * correction, 0.0)
    return mean(within, axis=(), keepdims=True, batch=True) + channel_variance(means)


def _tiled(node: Tensor, batch: int, limits: Limits) -> Tensor:
    # Partial sums pass as float32, which would round those of integers.
    split_cost = None if node.inputs[0].dtype == "int8" else _SPLIT_COST if node.batched else _SIDE_SPLIT_COST
    tiling = best_tiling(contraction(node, batch), limits, split_cost)
    attrs = node.attrs | {"tiling": tiling, "splits": tiling.splits}
    if tiling.splits == 1:
        return Tensor(node.op, node.inputs, attrs, node.shape, node.batched, node.dtype)
    partial = Tensor(node.op, node.inputs[:2], attrs, (tiling.splits, node.size), node.batched, node.dtype)
    total = reshape(reduce_sum(partial, axes=(0,), batch=False), shape=node.shape)
    return total + per_channel(node.inputs[2], total) if node.inputs[2:] else total


def _split(node: Tensor, batch: int, limits: Limits, awaited: bool) -> Tensor:
    rows, columns = map(count, rows_and_columns(node, batch))
    splits = parts(columns, MAX_ROUNDS * 8)
    if columns > (_LONG_ROW if awaited else _LONG_SIDE_ROW):
        splits = max(splits, min(parts(2 * limits.units, rows), parts(columns, 2048)))
    if splits == 1:
        return node
    partial = Tensor(
        node.op, node.inputs, node.attrs | {"splits": splits}, (node.size, splits), node.batched, node.dtype
    )
    rest = {"axes": (1,), "batch": False} if node.op is reduce_sum else {"axes": (1,)}
    return reshape(node.op(partial, **rest), shape=node.shape)


def for_batch(program: Program, batch: int, limits: Limits) -> Program:
    """Each contraction gets a "tiling". A long sum becomes one with "splits" partial results, and the sum of those."""
    expansions: dict[Op[...], Callable[[Tensor], Tensor]]
    expansions = {batch_size: lambda _: as_tensor(batch)} | dict.fromkeys(CONTRACTIONS, _without_table)
    expansions[channel_mean] = expansions[channel_variance] = lambda node: _statistic(node, batch)
    program = program.lower(expansions=expansions)
    awaited = set(topological(node for node in program.nodes if node.batched))
    done: dict[Tensor, Tensor] = {}
    for node in program.nodes:
        new = node.with_inputs([done[x] for x in node.inputs])
        if node.op in CONTRACTIONS:
            new = _tiled(_packed(new, batch), batch, limits)
        elif node.op in REDUCTIONS:
            new = _split(new, batch, limits, node in awaited)
        done[node] = new
    return program.with_roots([done[root] for root in program.roots])
