"""Calls of the kernels for attention and its gradients, which never store the scores."""

import math
from collections.abc import Mapping

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.buffers import conflict_free_stride
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.layout import Layout
from tinynet.backends.cpu.machine import Target
from tinynet.ir.tensor import Spec, Tensor, private_op

_ATTENDED = 3  # the query, the key and the value
_FORWARD_PRODUCTS, _BACKWARD_PRODUCTS = 2, 5  # the matrix products in each pass


@private_op
def fused_attention(query: Tensor, *others: Tensor, heads: int, causal: bool) -> Spec:
    """`attention` on batched operands."""
    return query.spec


@private_op
def fused_attention_gradient(dy: Tensor, *operands: Tensor, heads: int, causal: bool) -> Spec:
    """The backward pass of `fused_attention`. Each `fused_result` is the gradient of the operand at its index."""
    return Spec((), True)


def _operands(node: Tensor) -> tuple[Tensor, ...]:
    """The query, the key, the value and any mask, of either pass."""
    return node.inputs[1:] if node.op is fused_attention_gradient else node.inputs


def attention_cycles(target: Target, node: Tensor, samples: int, threads: int) -> float:
    """The estimated time for a thread group to compute the samples of a block."""
    (query, key, *_), heads, machine = _operands(node), node.attrs["heads"], target.machine
    (features, queries), keys = query.shape, key.shape[1]
    if node.attrs["causal"]:
        keys = min(keys, (queries + lib.ATTENTION_TILE_VECTORS * target.simd_width) // 2)
    products = _FORWARD_PRODUCTS if node.op is fused_attention else _BACKWARD_PRODUCTS
    per_vector = products * features / heads / machine.fmas_per_cycle + machine.softmax_cycles_per_vector
    return float(samples * ceil_div(heads, threads) * keys * ceil_div(queries, target.simd_width) * per_vector)


def transposition_cycles(target: Target, node: Tensor, lanes: int) -> float:
    """The estimated time for one thread to rearrange the heads of one block, which `attention_cycles` leaves out."""
    attended = sum(x.size for x in _operands(node)[:_ATTENDED])
    words = node.inputs[0].size + attended * (1 if node.op is fused_attention else 2)
    if lanes == 1:
        return copy_cycles(target.machine, words, target.simd_width)
    machine = target.machine
    stays_in_l2 = 2 * words * lanes <= machine.l2_words
    slowdown = 1 if stays_in_l2 else machine.head_transposition_far_factor
    return words * lanes / target.simd_width * machine.head_transposition_cycles_per_vector * slowdown


def emit_attention(layout: Layout, node: Tensor, results: Mapping[int, Tensor]) -> None:
    """Compute a `fused_attention`, or the `results` of a `fused_attention_gradient`."""
    builder, operands, heads = layout.builder, _operands(node), node.attrs["heads"]
    read = [layout.view(x) for x in operands[:_ATTENDED]]
    (features, queries), keys = operands[0].shape, operands[1].shape[1]

    if node.op is fused_attention:
        kernel, written = lib.KERNEL_ATTENTION, [layout.view(node)]
    else:
        kernel = lib.KERNEL_ATTENTION_GRADIENT
        written = [layout.view_or_spare(results.get(index), view) for index, view in enumerate(read)]
        read.append(layout.view(node.inputs[0]))

    width, head_size = builder.simd_width, features // heads
    stride = conflict_free_stride(round_up(max(queries, keys), width))
    sample_stride = conflict_free_stride((len(read) + len(written)) * head_size * stride)
    scratch_words = lib.ATTENTION_TILES * lib.ATTENTION_TILE_VECTORS * width * stride
    scratch_words += min(builder.lanes, width) * sample_stride
    shards = min(heads, builder.shards(attention_cycles(builder.target, node, builder.lanes, 1), pieces=heads))
    fields = {
        "tensors": [builder.read(view.start) for view in read] + [builder.write(view.start) for view in written],
        "channel_strides": [view.stride for view in (*read, *written)],
        "scratch": builder.scratch(scratch_words),
        "heads": heads,
        "head_size": head_size,
        "queries": queries,
        "keys": keys,
        "stride": stride,
        "sample_stride": sample_stride,
        "scale": 1 / math.sqrt(head_size),
        "causal": node.attrs["causal"],
    }
    if len(operands) > _ATTENDED:
        fields["mask"] = builder.read(layout.start(operands[_ATTENDED]))
    builder.call(kernel, fields, shards)
