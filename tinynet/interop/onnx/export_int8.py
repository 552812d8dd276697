"""Export rules for int8 layers, in the QDQ forms that ONNX Runtime fuses into its integer kernels.

| The layer                               | Is written as                           | And runs as          |
|-----------------------------------------|-----------------------------------------|----------------------|
| A convolution whose result is quantized | DequantizeLinear, Conv, QuantizeLinear  | QLinearConv          |
| Such a deconvolution                    | The same, with a channel for each phase | QLinearConv          |
| Such a dense layer                      | DequantizeLinear, Gemm, QuantizeLinear  | QGemm                |
| Another dense layer or 1×1 convolution  | DequantizeLinear, MatMul                | MatMulIntegerToFloat |
| Any other                               | Weights behind Cast and Mul             | float32              |

A result is quantized either for the next int8 layer, or to the grid that calibration has noted for it.

ONNX Runtime has no integer kernel for the last kind that beats its float32 one, and that needs constant weights. It
folds Cast and Mul into a constant, but never DequantizeLinear.
"""

import math
from typing import NamedTuple

import numpy as np

from tinynet._util.intmath import ceil_div, round_up
from tinynet.interop.common.graph_writer import ExportRule, LinearWeights
from tinynet.interop.common.windows import WindowSpec
from tinynet.interop.onnx.writer import OnnxWriter, float_scalar
from tinynet.ir.geometry import SAME
from tinynet.ir.tensor import Array, Op, Tensor, topological
from tinynet.ops.activations import relu
from tinynet.ops.convolution import deconv
from tinynet.ops.integer import (
    INT8_MAX,
    INT8_MIN,
    dequantize_linear,
    note_result_grid,
    quantize,
    quantize_linear,
    signed_zero_point,
    step_range,
)
from tinynet.ops.movement import reshape, transpose
from tinynet.ops.pointwise import multiply, sigmoid
from tinynet.ops.pooling import avg_pool, max_pool
from tinynet.ops.reductions import mean
from tinynet.quantization.linear import ONE_SIDED
from tinynet.quantization.result_grids import CLAMPS, ON_BYTES

_UINT8_OFFSET = -INT8_MIN
_FEW_CHANNELS = 4  # ONNX Runtime's fastest kernel takes its input channels in fours.


def _bounds(clamp: Tensor) -> tuple[float, float]:
    return (0.0, math.inf) if clamp.op is relu else (clamp.attrs["low"], clamp.attrs["high"])


def _gain(writer: OnnxWriter, node: Tensor) -> Array | None:
    """The factors of a node that multiplies each channel by a positive constant, as equalization does."""
    found = writer.per_channel_consumer(node.inputs[0], multiply) if node.op is multiply else None
    return found[1] if found and found[1].min() > 0 else None


def _is_never_negative(writer: OnnxWriter, quantized: Tensor) -> bool:
    """Whether the ops before a `quantize` prove that none of its results is negative."""
    x = quantized.inputs[0]
    while x.op in (*ON_BYTES, avg_pool, mean) or _gain(writer, x) is not None:
        x = x.inputs[0]
    return x.op is sigmoid or (x.op in CLAMPS and _bounds(x)[0] >= 0)


def _has_seven_bits(writer: OnnxWriter, quantized: Tensor) -> bool:
    """Whether the results of a `quantize` are sure to lie from 0 to 127."""
    return not quantized.attrs["zero_point"] and _is_never_negative(writer, quantized)


def _grid(writer: OnnxWriter, quantized: Tensor) -> tuple[Array, Array]:
    """The scale and the zero point with which a `quantize` is written, as uint8."""
    zero_point = 0 if _has_seven_bits(writer, quantized) else (quantized.attrs["zero_point"] or 0) + _UINT8_OFFSET
    return float_scalar(quantized.attrs["scale"]), np.array(zero_point, np.uint8)


def _emit_dequantized(writer: OnnxWriter, name: str, quantized: Tensor, clamps: list[Tensor]) -> str:
    """Finish a `quantize` whose bytes are `name`. The activations before it are applied to those bytes."""
    scale, zero_point = _grid(writer, quantized)
    widest = np.array([0, np.iinfo(np.uint8).max])
    bounds = widest
    for clamp in clamps:
        bounds = bounds.clip(*np.rint(np.array(_bounds(clamp)) / scale) + zero_point)
    bounds = bounds.clip(0, INT8_MAX if _has_seven_bits(writer, quantized) else widest[1])
    if not np.array_equal(bounds, widest):
        name = writer.emit("Clip", name, *(np.array(bound, np.uint8) for bound in bounds))
    writer.typed_names[quantized, "uint8"] = name
    return writer.emit("DequantizeLinear", name, scale, zero_point)


def _quantize(writer: OnnxWriter, node: Tensor) -> str | Tensor:
    (x,), attrs = node.inputs, node.attrs
    if x.op is dequantize_linear and (x.attrs["scale"], signed_zero_point(x)) == (attrs["scale"], attrs["zero_point"]):
        return x
    return _emit_dequantized(writer, writer.emit_unary(node, "QuantizeLinear", *_grid(writer, node)), node, [])


def _imported_grid(node: Tensor) -> tuple[str, Array, Array]:
    dtype = "uint8" if node.attrs["unsigned"] else "int8"
    return dtype, float_scalar(node.attrs["scale"]), np.array(node.attrs["zero_point"], dtype)


def _quantize_linear(writer: OnnxWriter, node: Tensor) -> str:
    dtype, scale, zero_point = _imported_grid(node)
    return writer.from_type(node, writer.emit_unary(node, "QuantizeLinear", scale, zero_point), dtype)


def _dequantize_linear(writer: OnnxWriter, node: Tensor) -> str:
    dtype, scale, zero_point = _imported_grid(node)
    return writer.emit("DequantizeLinear", writer.as_type(node.inputs[0], dtype), scale, zero_point)


def _gain_commutes(writer: OnnxWriter, path: list[Tensor], position: int) -> bool:
    """Whether the gain at a position of a path gives the same bytes if it is applied before all its other ops."""
    gain, last = _gain(writer, path[position]), path[-1]
    if gain is None or last.op is not quantize or not _is_never_negative(writer, last):
        return False
    _, top = step_range(last.attrs["zero_point"])
    lowest_cap = (top - 0.5) * last.attrs["scale"] / min(gain.min(), 1)  # that rounds to the top step
    bounds = [_bounds(x) for x in path[:position] if x.op in CLAMPS]
    keeps_channels = all(x.op not in (reshape, transpose) for x in path[:position])
    return keeps_channels and all(low == 0 and high > lowest_cap for low, high in bounds)


def _path_to_bytes(writer: OnnxWriter, y: Tensor) -> list[Tensor]:
    """The ops from `y` on that can run on bytes, up to the one that quantizes it. Empty if it is needed as floats."""
    path: list[Tensor] = []
    while (consumer := writer.uses.only_consumer(path[-1] if path else y)) is not None:
        path.append(consumer)
        if consumer.op is quantize or (consumer.op is quantize_linear and all(x.op in CLAMPS for x in path[:-1])):
            gains = [position for position, x in enumerate(path) if x.op is multiply]
            return path if all(_gain_commutes(writer, path, position) for position in gains) else []
        pads_with_floats = consumer.op is max_pool and consumer.attrs["padding"] in SAME
        if consumer.op not in (*CLAMPS, *ON_BYTES, multiply) or pads_with_floats:
            break
    return []


def _result_grid(node: Tensor, weights: LinearWeights) -> tuple[Array, Array] | None:
    """The scale and the uint8 zero point for an int8 op's result, if calibration has noted its range."""
    for x in topological([weights.last], {node}):
        if x.op is note_result_grid:
            return float_scalar(x.attrs["scale"]), np.array(x.attrs["zero_point"], np.uint8)
    return None


def _with_gains(writer: OnnxWriter, weights: LinearWeights, path: list[Tensor]) -> LinearWeights:
    """Fold the per-channel factors on a path into the linear op before it, since bytes cannot be scaled."""
    gain = math.prod(factors for x in path if (factors := _gain(writer, x)) is not None)
    return weights._replace(
        multiplier=weights.multiplier * gain, bias=None if weights.bias is None else weights.bias * gain
    )


class _Phases(NamedTuple):
    """A deconvolution as a convolution with an output channel for each stride phase, which are then interleaved."""

    weights: LinearWeights
    window: WindowSpec
    stride: int
    crops: list[tuple[int, int]]  # the cells to drop at both ends of each axis afterwards


def _as_phases(weights: LinearWeights, window: WindowSpec) -> _Phases | None:
    """Split an ungrouped deconvolution into its phases, if its window allows that."""
    rank, stride = len(window.kernel), window.stride[0]
    taps = [ceil_div(kernel, stride) for kernel in window.kernel]
    added = [count * stride - kernel for count, kernel in zip(taps, window.kernel, strict=True)]
    surplus = np.array([window.pad_begin, np.add(added, window.pad_end) - window.output_padding])
    pads = np.subtract(taps, 1) - surplus // stride
    if rank > 2 or set(window.stride) != {stride} or max(window.dilation) > 1 or min(surplus.min(), pads.min()) < 0:
        return None
    padded = np.pad(weights.weight, [(0, 0), (0, 0), *((0, count) for count in added)])
    split = padded.reshape(*padded.shape[:2], *(size for count in taps for size in (count, stride)))
    tap_axes, phase_axes = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)
    weight = np.flip(split, tuple(tap_axes)).transpose(1, *phase_axes, 0, *tap_axes).reshape(-1, len(padded), *taps)
    bias = None if weights.bias is None else np.repeat(weights.bias, stride**rank)
    ones, (begin, end) = (1,) * rank, map(tuple, pads.tolist())
    return _Phases(
        LinearWeights(weight, bias, np.repeat(weights.multiplier, stride**rank), weights.last),
        WindowSpec(tuple(taps), ones, ones, begin, end, (0,) * rank, None),
        stride,
        list(zip(*(surplus % stride).tolist(), strict=True)),
    )


def _emit_interleaved(writer: OnnxWriter, name: str, phases: _Phases | None, channels: int) -> str:
    """Move the channels of the phases to their cells in the deconvolution's output, and crop that."""
    if phases is None or phases.stride == 1:
        return name
    if len(phases.crops) == 2:
        name = writer.emit("DepthToSpace", name, blocksize=phases.stride, mode="CRD")
    else:
        name = writer.emit("Reshape", name, [0, channels, phases.stride, -1])
        name = writer.emit("Reshape", writer.emit("Transpose", name, perm=[0, 1, 3, 2]), [0, channels, -1])
    if not np.any(phases.crops):
        return name
    starts, ends = zip(*((begin, -end or np.iinfo(np.int32).max) for begin, end in phases.crops), strict=True)
    return writer.emit("Slice", name, starts, ends, range(2, 2 + len(starts)))


def _may_overflow(writer: OnnxWriter, x: Tensor) -> bool:
    """Whether ONNX Runtime could not be trusted to multiply an int8 tensor by signed weights, which is its fast way.

    On x86 processors without VNNI, it adds the products of each pair of inputs in 16 bits. A layer with a zero point
    that `quantize_model` never chooses was imported, and keeps the signed weights of its file.
    """
    return x.attrs["zero_point"] in (None, 0, ONE_SIDED) and not _has_seven_bits(writer, x)


def _emit_weights(writer: OnnxWriter, weight: Array, scale: Array, axis: int, *, unsigned: bool) -> str:
    """Write int8 weights, whose output channels lie along `axis`."""
    scale = scale if np.ptp(scale) else float_scalar(scale[0])
    zero_point: Array = np.zeros(scale.shape, np.int8)
    if unsigned:
        weight, zero_point = (np.asarray(array.astype(int) + _UINT8_OFFSET, np.uint8) for array in (weight, zero_point))
    return writer.emit("DequantizeLinear", writer.emit_initializer(weight, "weight"), scale, zero_point, axis=axis)


def _weight_scales(node: Tensor, weights: LinearWeights) -> Array:
    return weights.multiplier / np.float32(node.inputs[0].attrs["scale"])


def _with_idle_channels(writer: OnnxWriter, x: Tensor, weight: Array) -> tuple[Tensor, Array]:
    """Pair each of a few input channels with a copy whose weights are zero, up to a multiple of four channels.

    No pair of products can then overflow, and ONNX Runtime takes a kernel that is up to three times as fast.
    """
    spread = np.zeros((len(weight), round_up(2 * x.shape[0], _FEW_CHANNELS), *weight.shape[2:]), np.int8)
    spread[:, : 2 * x.shape[0] : 2] = weight
    label, writer.label = writer.label, f"{writer.label}.paired"
    sources = np.arange(spread.shape[1]) // 2 % x.shape[0]
    name = writer.emit("Gather", writer.typed_names[x, "uint8"], sources.tolist(), axis=1)
    name, writer.label = writer.emit("DequantizeLinear", name, *_grid(writer, x)), label
    return writer.alias(name, x), spread


def emit_bias(writer: OnnxWriter, weights: LinearWeights) -> list[str]:
    """Store a linear op's bias, if it has one."""
    return [] if weights.bias is None else [writer.emit_initializer(weights.bias, "bias")]


def _emit_matrix_product(writer: OnnxWriter, node: Tensor, weights: LinearWeights) -> str:
    """A dense layer, or a 1×1 convolution with its channels moved to the last axis."""
    x, rank, label = node.inputs[0], len(node.shape), writer.label
    columns = weights.weight.reshape(node.shape[0], -1).T
    matrix = _emit_weights(writer, columns, _weight_scales(node, weights), 1, unsigned=_may_overflow(writer, x))
    writer.label = f"{label}.channels_last"
    y = writer.emit_unary(node, "Transpose", perm=[0, *range(2, rank + 1), 1]) if rank > 1 else writer.name_of(x)
    writer.label = label
    y = writer.emit("MatMul", y, matrix)
    if weights.bias is not None:  # With an Add, ONNX Runtime would fuse the two into a float32 Gemm.
        y = writer.emit("Sum", y, *emit_bias(writer, weights))
    return writer.emit("Transpose", y, perm=[0, rank, *range(1, rank)]) if rank > 1 else y


def _emit_gemm(writer: OnnxWriter, node: Tensor, weights: LinearWeights, path: list[Tensor]) -> str:
    """A dense layer whose result is quantized."""
    x, scales = node.inputs[0], _weight_scales(node, weights)
    matrix = _emit_weights(writer, weights.weight, scales, 0, unsigned=_may_overflow(writer, x))
    y = writer.emit("Gemm", writer.name_of(x), matrix, *emit_bias(writer, weights), transB=1)
    _emit_path(writer, node, y, path, None)
    return y


def emit_integer_linear(
    writer: OnnxWriter, node: Tensor, weights: LinearWeights, window: WindowSpec | None
) -> str | None:
    """Write an int8 op so that it runs in integers, and return the name of `weights.last`. None if it cannot."""
    path = _path_to_bytes(writer, weights.last)
    weights = _with_gains(writer, weights, path)
    if window is None:
        return _emit_gemm(writer, node, weights, path) if path else _emit_matrix_product(writer, node, weights)
    groups, phases = node.attrs["groups"], None
    grid = None if path else _result_grid(node, weights)
    if node.op is deconv:
        is_rounded = grid or (path and path[-1].op is quantize)
        if groups > 1 or not is_rounded or not (phases := _as_phases(weights, window)):
            return None
        weights, window = phases.weights, phases.window
    elif not path and not grid:
        is_pointwise = {*window.kernel, *window.stride, groups} == {1} and not any(window.pad_begin + window.pad_end)
        return _emit_matrix_product(writer, node, weights) if is_pointwise else None
    source, steps, unsigned = node.inputs[0], weights.weight, _may_overflow(writer, node.inputs[0])
    if unsigned and groups == 1 and source.shape[0] < _FEW_CHANNELS and (source, "uint8") in writer.typed_names:
        (source, steps), unsigned = _with_idle_channels(writer, source, steps), False
    x, attributes = writer.emit_padded(source, window)
    weight = _emit_weights(writer, steps, _weight_scales(node, weights), 0, unsigned=unsigned)
    y = writer.emit(
        "Conv", x, weight, *emit_bias(writer, weights), dilations=window.dilation, group=groups, **attributes
    )
    if grid:
        y = writer.emit("QuantizeLinear", y, *grid)
        y = writer.emit("DequantizeLinear", _emit_interleaved(writer, y, phases, node.shape[0]), *grid)
        consumer = writer.uses.only_consumer(weights.last)
        if consumer is not None and consumer.op is relu and not grid[1]:  # The grid has no negative values.
            writer.names[consumer] = y
    else:
        _emit_path(writer, node, y, path, phases)
    return y


def _emit_path(writer: OnnxWriter, node: Tensor, y: str, path: list[Tensor], phases: _Phases | None) -> None:
    """Quantize the result `y` of a convolution at once, and run the ops of its `path` on the bytes."""
    *steps, quantized = path
    if quantized.op is quantize_linear:  # Its own rule writes it.
        return
    name = writer.emit("QuantizeLinear", y, *_grid(writer, quantized))
    moved = writer.alias(_emit_interleaved(writer, name, phases, node.shape[0]), node)
    for step in steps:
        if step.op in ON_BYTES:
            moved = step.with_inputs([moved])
            writer.labels[moved] = writer.labels.get(step, writer.label)
    name = _emit_dequantized(writer, writer.written(moved), quantized, [x for x in steps if x.op in CLAMPS])
    writer.names |= dict.fromkeys(path, name)


def emit_folded_weights(writer: OnnxWriter, node: Tensor, weights: LinearWeights) -> str:
    """Write int8 weights for a float32 operator."""
    scales, shape = _weight_scales(node, weights), weights.weight.shape
    if node.op is deconv:  # The weights are (groups · inputs of a group, outputs of a group, *kernel).
        scales = np.repeat(scales.reshape(node.attrs["groups"], -1), shape[0] // node.attrs["groups"], axis=0)
    scales = scales[:1] if node.op is deconv and node.attrs["groups"] == 1 else scales
    scales = scales.reshape(scales.shape + (1,) * (len(shape) - scales.ndim))
    label, writer.label = writer.label, f"{writer.label}.weight"
    name = writer.emit("Mul", writer.emit_cast(writer.emit_initializer(weights.weight, "steps"), "float32"), scales)
    writer.label = label
    return name


RULES: dict[Op[...], ExportRule] = {
    quantize: _quantize,
    quantize_linear: _quantize_linear,
    dequantize_linear: _dequantize_linear,
}
