"""Calls of the kernels for layer norm over the channels, and for its gradients."""

from collections.abc import Mapping

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.kernels.elementwise import emit_reduce_partials
from tinynet.backends.cpu.layout import Layout
from tinynet.backends.cpu.machine import Target
from tinynet.ir.tensor import Spec, Tensor, private_op

_SUMS = {"d_scale": 1, "d_shift": 2}  # the gradients that sum over the batch, with their positions among the operands


@private_op
def fused_layer_norm(x: Tensor, scale: Tensor, shift: Tensor, *, eps: float) -> Spec:
    """`layer_norm` over axis 0 of a batched tensor, with unbatched weights."""
    return x.spec


@private_op
def fused_layer_norm_gradient(x: Tensor, scale: Tensor, dy: Tensor, *, eps: float) -> Spec:
    """The backward pass of `fused_layer_norm`. Each `fused_result` is the gradient of the operand at its index."""
    return Spec((), True)


def layer_norm_cycles(target: Target, node: Tensor, lanes: int) -> float:
    """The estimated time for one thread to compute one block."""
    x, passes = node.inputs[0], 1 if node.op is fused_layer_norm else 2
    vectors = x.shape[0] * ceil_div(x.size // x.shape[0] * lanes, target.simd_width)
    return passes * vectors * target.machine.layer_norm_cycles_per_vector


def emit_layer_norm(layout: Layout, node: Tensor, results: Mapping[int, Tensor]) -> None:
    """Compute a `fused_layer_norm`, or the `results` of a `fused_layer_norm_gradient`."""
    builder, (x, scale, last) = layout.builder, map(layout.view, node.inputs)
    result = layout.view(node) if node.op is fused_layer_norm else layout.view_or_spare(results.get(0), x)
    shards = builder.shards(layer_norm_cycles(builder.target, node, builder.lanes))
    fields = {
        "x": builder.read(x.start),
        "scale": builder.read(scale.start),
        "result": builder.write(result.start),
        "channels": x.channels,
        "count": x.cells * x.lanes,
        "x_stride": x.stride,
        "result_stride": result.stride,
        "epsilon": node.attrs["eps"],
    }
    if node.op is fused_layer_norm:
        builder.call(lib.KERNEL_LAYER_NORM, fields | {"shift": builder.read(last.start)}, shards)
        return

    sums = {name: layout.view_or_spare(results.get(position), scale).start for name, position in _SUMS.items()}
    fields |= {name: builder.write_partials(start, x.channels, shards) for name, start in sums.items()}
    scratch = builder.scratch(len(sums) * x.channels * builder.simd_width)
    fields |= {"dy": builder.read(last.start), "dy_stride": last.stride, "scratch": scratch}
    builder.call(lib.KERNEL_LAYER_NORM_GRADIENT, fields, shards)
    for start in sums.values():
        emit_reduce_partials(builder, start, x.channels, shards, check_finite=False, stage=builder.stage.next())
