"""Reading the ONNX operators that have weights or windows."""

from typing import Any

import numpy as np

from tinynet._util.checks import check_choice, check_int, check_int_tuple
from tinynet.interop.common import formulas
from tinynet.interop.common.equivalents import same_margins
from tinynet.interop.common.formulas import Margins
from tinynet.interop.common.reading import Int8
from tinynet.interop.onnx.node import Known, Node, Value, rule
from tinynet.ir.geometry import resolve_conv_axes
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.ops import normalization as norm
from tinynet.ops.convolution import conv, deconv
from tinynet.ops.integer import MAX_INT8_TERMS
from tinynet.ops.movement import pad, reshape, transpose
from tinynet.ops.reductions import sum_

_MODES = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower", "VALID": "valid"}


def _named(n: Node, position: int, weights: Tensor) -> Tensor:
    """Note which of the file's values some weights are, so that the nodes that share them go on doing so."""
    n.draft.origins[weights] = n.proto.input[position]
    return weights


def _weights(n: Node, *positions: int) -> list[Tensor]:
    return [_named(n, p, n.draft.constant(n.settled(n.known(p)))) for p in positions if n.has(p)]


def _per_axis(n: Node, name: str, rank: int, default: int | None = 1) -> Shape:
    return check_int_tuple(n.setting(name, default), rank, name, int(default != 0))


def _padding(n: Node, rank: int) -> str | Margins:
    mode, pads = n.setting("auto_pad", "NOTSET"), _per_axis(n, "pads", 2 * rank, 0)
    if mode not in ("NOTSET", ""):
        padding = check_choice(mode, _MODES, "auto_pad")
        return padding if padding != "valid" else ((0, 0),) * rank
    return tuple(zip(pads[:rank], pads[rank:], strict=True))


def _windowed(n: Node, kernel: Shape, stride: Shape, dilation: Shape, fill: float | None) -> tuple[Tensor, Any]:
    """The input and its padding. A Pad that our exporter wrote for a "same" mode becomes that mode again."""
    padding, given = _padding(n, len(kernel)), n.value()
    if isinstance(given, Tensor) and given in n.context.same and padding == ((0, 0),) * len(kernel):
        x, mode, *found = n.context.same[given]
        n.draft.charge(16 * sum(stride))
        axes = zip(x.shape[1:], kernel, stride, dilation, strict=True)
        if found == [[(0, 0), *(same_margins(k, s, d, mode)[size % s] for size, k, s, d in axes)], fill]:
            return x, mode
    return n.channels_first(), padding


def _rank(n: Node) -> int:
    if len(n.shape()) not in (3, 4):
        raise ValueError(f"only 1-D and 2-D windows are supported, but its input has shape {n.shape()}")
    return len(n.shape()) - 2


def _integer_input(n: Node, x: Tensor, weight: Tensor, steps: Array, scales: Array) -> Tensor:
    """The input for an op on `weight`. `scales` has a row for each output; if all fits, the op is noted as int8."""
    if x not in n.context.restored or np.ptp(scales, axis=1).any() or scales.shape[1] > MAX_INT8_TERMS:
        return x
    source, input_scale = n.context.restored[x]
    n.draft.int8[weight] = Int8(steps.reshape(weight.shape), scales[:, 0], input_scale)
    return source


def _output_padding(n: Node, x: Tensor, extents: list[int], stride: Shape) -> dict[str, Any]:
    rank = len(stride)
    padding, extra = _padding(n, rank), _per_axis(n, "output_padding", rank, 0)
    wanted = n.setting("output_shape")
    if wanted is None and not (isinstance(padding, str) and any(extra)):
        return {"padding": padding, "output_padding": extra}
    n.draft.one_size |= wanted is not None
    sizes = wanted[-rank:] if wanted else [size * s for size, s in zip(x.shape[1:], stride, strict=True)]
    margins, ends = [], []
    for size, s, extent, more, out in zip(x.shape[1:], stride, extents, extra, sizes, strict=True):
        surplus = (size - 1) * s + extent + more - out
        before = (max(surplus, 0) + (padding != "same")) // 2
        margins.append((before, max(surplus, 0) - before))
        ends.append(more + max(-surplus, 0))
    return {"padding": tuple(margins), "output_padding": tuple(ends)}


@rule("Conv", "ConvTranspose")
def _conv(n: Node) -> Value:
    rank, groups, (weight, *bias) = _rank(n), check_int(n.setting("group", 1), "group"), _weights(n, 1, 2)
    stride, dilation, kernel = _per_axis(n, "strides", rank), _per_axis(n, "dilations", rank), weight.shape[2:]
    if len(kernel) != rank or tuple(n.setting("kernel_shape", kernel)) != kernel or weight.shape[0] % groups:
        raise ValueError(f"its weights of {weight.shape} do not fit its attributes and an input of {n.shape()}")
    if n.kind == "Conv":
        x, padding = _windowed(n, kernel, stride, dilation, 0)
        settings = {"padding": padding}
    else:
        x = n.channels_first()
        settings = _output_padding(n, x, [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)], stride)
    if steps := n.known(1).steps:
        scales, outputs = np.broadcast_to(steps[1], weight.shape), weight.shape[0]
        if n.kind == "ConvTranspose":
            scales, outputs = scales.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2), groups * weight.shape[1]
        x = _integer_input(n, x, weight, steps[0], scales.reshape(outputs, -1))
    op = conv if n.kind == "Conv" else deconv
    return op(x, weight, *bias, stride=stride, dilation=dilation, groups=groups, **settings)


def _flipped(x: Tensor) -> Tensor:
    rank = len(x.shape)
    return transpose(x, axes=(*range(rank - 2), rank - 1, rank - 2))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matmul of two samples."""
    if len(b.shape) == 1:
        return sum_(a * b, axis=-1)
    columns = reshape(a, shape=(*a.shape, 1))
    return sum_(columns * (b if len(a.shape) == 1 else reshape(b, shape=(*b.shape[:-2], 1, *b.shape[-2:]))), axis=-2)


@rule("Gemm", "MatMul")
def _matmul(n: Node) -> Value:
    alpha, beta = float(n.setting("alpha", 1.0)), float(n.setting("beta", 1.0))
    flip_a, flip_b = n.setting("transA", 0), n.setting("transB", 0)
    if n.lead and (flip_a or (len(n.shape()) < 2 and isinstance(n.value(), Tensor))):
        raise n.off_batch()
    ranks = len(n.shape(0)), len(n.shape(1))
    a, given = n.tensor(0, max(ranks)), n.value(1)
    a = _flipped(a) if flip_a else a
    if isinstance(given, Known) and ranks[1] == 2 and a.batched:
        matrix = n.settled(given) if flip_b else n.settled(given).T
        weight = _named(n, 1, formulas.mixing_weights(n.draft, matrix * np.float32(alpha), a))
        if given.steps and len(a.shape) == 1:
            steps, scales = (v if flip_b else v.T for v in np.broadcast_arrays(*given.steps))
            a = _integer_input(n, a, weight, steps, scales * np.float32(alpha))
        y = formulas.mixed(a, weight, axis=len(a.shape) - 1)
    else:
        if n.lead and (
            (a.batched and ranks[0] < ranks[1]) or (isinstance(given, Tensor) and ranks[1] < max(*ranks, 3))
        ):
            raise n.off_batch()
        b = n.tensor(1, max(*ranks, 3))
        b = _flipped(b) if flip_b else b
        if a.shape[-1] != b.shape[-2:][0]:
            raise ValueError(f"it cannot multiply {n.shape(0)} by {n.shape(1)}")
        y = _product(a, b) * alpha
    if not n.has(2):
        return y
    if isinstance(offset := n.value(2), Known):
        n.inputs[2] = offset._replace(value=offset.value * np.float32(beta))
        return y + n.tensor(2, max(ranks))
    if n.lead and len(n.shape(2)) != max(ranks):
        raise n.off_batch()
    return y + offset * beta


@rule("MaxPool", "AveragePool")
def _pool(n: Node) -> Value:
    n.ignore("storage_order")
    rank = _rank(n)
    size, stride = _per_axis(n, "kernel_shape", rank, None), _per_axis(n, "strides", rank)
    dilation = _per_axis(n, "dilations", rank)
    counted = None if n.kind == "MaxPool" else bool(n.setting("count_include_pad", 0))
    x, padding = _windowed(n, size, stride, dilation, {None: -np.inf, True: 0, False: None}[counted])
    if n.setting("ceil_mode", 0) and not isinstance(padding, str):
        extents = tuple(d * (k - 1) + 1 for k, d in zip(size, dilation, strict=True))
        wider = formulas.rounding_up(n.draft, x, extents, stride, padding)
        if counted and tuple(wider) != padding:  # the stated padding counts, and that for rounding does not
            x, counted = pad(x, widths=((0, 0), *padding)), False
            wider = [(0, new - old) for (_, new), (_, old) in zip(wider, padding, strict=True)]
        padding = wider
    if max(dilation) > 1:
        return formulas.pooled_sparsely(
            n.draft, x, resolve_conv_axes(x.shape[1:], size, stride, padding, dilation), counted
        )
    return formulas.pooled(x, size, stride, padding, counted)


def _epsilon(n: Node) -> float:
    return formulas.above_zero(n.setting("epsilon", 1e-5))


@rule("BatchNormalization")
def _batch_norm(n: Node) -> Value:
    if n.setting("training_mode", 0) or not n.setting("spatial", 1):
        raise ValueError("it is in training mode, or not spatial; export the model in inference mode")
    vectors = _weights(n, 1, 2, 3, 4)
    n.draft.momenta[vectors[0]] = round(1 - n.setting("momentum", 0.9), 6)  # ONNX's weights the old value
    return norm.batch_norm_inference(n.channels_first(), *vectors, eps=_epsilon(n))


@rule("InstanceNormalization", "GroupNormalization")
def _group_norm(n: Node) -> Value:
    n.ignore("stash_type")
    x, eps = n.channels_first(), _epsilon(n)
    groups = check_int(n.setting("num_groups", x.shape[0]), "num_groups")
    scale, shift = n.array(1), n.array(2)
    if x.op is reshape and len(x.shape) == 2 and groups == x.shape[0] and (scale == 1).all() and not shift.any():
        return norm.standardize(x, axis=(1,), groups=groups, eps=eps)
    repeats = x.shape[0] // groups if n.opset < 21 else 1
    n.draft.charge(2 * scale.size * repeats)
    weight, bias = (n.draft.constant(np.repeat(v, repeats)) for v in (scale, shift))
    return norm.group_norm(x, _named(n, 1, weight), bias, groups=groups, eps=eps)


@rule("LayerNormalization")
def _layer_norm(n: Node) -> Value:
    n.ignore("stash_type")
    x, first = n.tensor(), n.axis(n.setting("axis", -1))
    weight, bias = (n.draft.constant(np.broadcast_to(v, x.shape[first:])) for v in (n.array(1), n.array(2, 0.0)))
    return norm.layer_norm(x, _named(n, 1, weight), bias, axis=tuple(range(first, len(x.shape))), eps=_epsilon(n))


@rule("LRN")
def _local_response_norm(n: Node) -> Value:
    x, size = n.channels_first(), n.setting("size")
    settings = {
        "alpha": n.setting("alpha", 1e-4),
        "beta": n.setting("beta", 0.75),
    }
    settings["k"] = formulas.above_zero(n.setting("bias", 1.0))
    if size % 2:
        return norm.local_response_norm(x, size=size, **settings)
    return norm.local_response_norm(x[::-1], size=size, **settings)[::-1]  # ONNX's even window reaches forward
