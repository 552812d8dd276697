"""A lowered program, rewritten for one batch size on one device."""

import numpy as np

from tinynet.backends.vulkan.contraction import CONTRACTIONS, contraction
from tinynet.backends.vulkan.device import Limits
from tinynet.backends.vulkan.patterns import count, rows_and_columns
from tinynet.backends.vulkan.tiling import MAX_ROUNDS, best_tiling, parts
from tinynet.graph.convolution import per_channel, weight_gradient
from tinynet.graph.fusion import REDUCTIONS
from tinynet.graph.geometry import table_array
from tinynet.graph.movement import reshape
from tinynet.graph.pointwise import where
from tinynet.graph.program import Program
from tinynet.graph.reductions import batch_size, reduce_sum
from tinynet.graph.tensor import Tensor, as_tensor, topological

# What a second dispatch adds, in nanoseconds. A weight gradient's runs beside the next layer's work.
_SPLIT_COST, _SIDE_SPLIT_COST = 3500.0, 1000.0
# The longest row that one workgroup takes while others idle: where the batch waits for the result, and where not.
_LONG_ROW, _LONG_SIDE_ROW = 2**16, 2**13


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
    expansions = {batch_size: lambda _: as_tensor(batch)} | dict.fromkeys(CONTRACTIONS, _without_table)
    program = program.lower(expansions=expansions)
    awaited = set(topological(node for node in program.nodes if node.batched))
    done: dict[Tensor, Tensor] = {}
    for node in program.nodes:
        new = node.with_inputs([done[x] for x in node.inputs])
        if node.op in CONTRACTIONS:
            new = _tiled(new, batch, limits)
        elif node.op in REDUCTIONS:
            new = _split(new, batch, limits, node in awaited)
        done[node] = new
    return program.with_roots([done[root] for root in program.roots])
