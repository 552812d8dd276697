"""Reading ncnn's layer types. The numbers are the ids of their settings, and the defaults are ncnn's."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinynet._util.checks import check_int, check_shape
from tinynet.interop.common import formulas
from tinynet.interop.common.reading import Draft, Int8
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.interop.ncnn.parser import Buffers
from tinynet.ir.tensor import Array, Shape, Tensor, as_tensor, constant
from tinynet.ops import activations as act
from tinynet.ops import normalization as norm
from tinynet.ops import pointwise as pw
from tinynet.ops.convolution import conv, deconv, dense
from tinynet.ops.integer import INT8_MAX
from tinynet.ops.movement import axis_index, concat, reshape, transpose
from tinynet.ops.reductions import max_, mean, sum_
from tinynet.ops.upsampling import pixel_shuffle, upsample, upsample_linear

_UNSET = -233
_DEAD_VARIANCE = 1e-8  # what BatchNorm takes where variance + eps is 0
_LONGEST_AXIS = 4096  # up to which Interp's rounding is compared with that of plain upsampling
_SAME = {number: mode for mode, number in ncnn.SAME.items()}


@dataclass
class Step:
    """One layer as its rule sees it. Settings that no rule asks for are refused, unless they are zero."""

    line: ncnn.Line
    inputs: list[Tensor]
    draft: Draft
    buffers: Buffers

    @property
    def x(self) -> Tensor:
        if len(self.inputs) != 1:
            raise ValueError(f"it is supported with one input, not {len(self.inputs)}")
        return self.inputs[0]

    def whole(self, key: int, default: int = 0) -> int:
        return check_int(self.line.settings.pop(key, default), f"setting {key}", -(2**31))

    def real(self, key: int, default: float = 0.0) -> float:
        return float(self.line.settings.pop(key, default))

    def many(self, key: int) -> list[Any]:
        value = self.line.settings.pop(key, [])
        values = value if isinstance(value, list) else [value]
        self.draft.charge(0, len(values))
        return values

    def pair(self, width: int, height: int, default: int) -> Shape:
        """A value for each spatial axis; the height's defaults to the width's."""
        across = self.whole(width, default)
        return (across,) if self.line.kind.endswith("1D") else (self.whole(height, across), across)

    def margins(self, left: int, top: int, right: int, bottom: int) -> formulas.Margins:
        before = self.pair(left, top, 0)
        after = [self.whole(key, n) for key, n in zip((bottom, right)[-len(before) :], before, strict=True)]
        return tuple(zip(before, after, strict=True))

    def vectors(self, count: int, *defaults: float | None) -> list[Tensor]:
        """Untagged vectors from the file, where the default is None."""
        arrays = (self.buffers.vector(count) if v is None else np.broadcast_to(v, count) for v in defaults)
        return list(map(self.draft.constant, arrays))

    def reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        return self.draft.constant(x.attrs["value"].reshape(shape)) if x.op is constant else reshape(x, shape=shape)

    def sizes(self, unset: int) -> list[int]:
        found = {key: self.whole(key, unset) for key in ncnn.SIZE_IDS[4]}
        return [size for size in found.values() if size != unset]


def _hard_swish(x: Tensor, alpha: float, beta: float) -> Tensor:
    usual = math.isclose(alpha, 1 / 6, rel_tol=1e-5) and beta == 0.5
    return act.hard_swish(x) if usual else x * formulas.hard_sigmoid(x, alpha, beta)


def _relu(x: Tensor, slope: float = 0.0) -> Tensor:
    return act.leaky_relu(x, slope=slope) if slope else act.relu(x)


def _chosen(number: int, choices: dict[int, Any], what: str) -> Any:
    if number not in choices:
        raise ValueError(f"{what} {number} is not supported")
    return choices[number]


def _activated(s: Step, y: Tensor) -> Tensor:
    kinds = {0: lambda x: x, 1: _relu, 2: _relu, 3: formulas.limited, 4: pw.sigmoid, 5: act.mish, 6: _hard_swish}
    result: Tensor = _chosen(s.whole(9), kinds, "activation")(y, *map(float, s.many(10)))
    return result


def _weights(s: Step, arrange: Callable[[Array], Array], count: int, biased: int, groups: int) -> list[Tensor]:
    outputs, term = s.whole(0), s.whole(8)
    array = s.buffers.tagged(count)
    bias = s.vectors(outputs, None) if biased else []
    if bool(term) != (array.dtype == np.int8) or term not in (0, 1, 2, 101, 102):
        raise ValueError("int8 weights and int8 scales must come together")
    if not term:
        return [s.draft.constant(arrange(array)), *bias]
    scales = s.buffers.vector(outputs if "DepthWise" not in s.line.kind else groups if term % 100 == 1 else 1)
    steps, (gain, *_) = arrange(array).clip(-INT8_MAX, INT8_MAX), s.buffers.vector(1 + (term > 100))
    scales = np.repeat(np.where(scales, 1 / scales.astype(np.float64), 0), outputs // len(scales))
    s.draft.int8[weight := s.draft.constant(steps)] = Int8(steps, scales, 1 / float(gain))
    return [weight, *bias]


def _inner_product(s: Step) -> Tensor:
    outputs, biased, count, x = s.line.settings.get(0, 0), s.whole(1), s.whole(2), s.x
    rows = len(x.shape) == 2 and x.shape[1] * outputs == count  # ncnn then takes each row as a sample
    weights = _weights(s, lambda w: w.reshape(outputs, -1, *[1] * rows), count, biased, 1)
    return _activated(s, formulas.mixed(x, *weights, axis=1) if rows else dense(reshape(x, shape=(-1,)), *weights))


def _gemm(s: Step) -> Tensor:
    s.whole(7)
    outputs, inputs, flipped, offset = s.whole(8), s.whole(9), s.whole(3), s.whole(10) if s.whole(6) else -1
    if (s.real(0, 1), s.real(1, 1), s.whole(5), len(s.x.shape)) != (1, 1, 1, 2) or offset not in (-1, 4):
        raise ValueError("it is supported only as a dense layer on each row")
    array = s.buffers.tagged(outputs * inputs)
    weight = formulas.mixing_weights(
        s.draft, array.reshape(outputs, -1) if flipped else array.reshape(inputs, -1).T, s.x
    )
    return formulas.mixed(
        s.x, weight, *(s.draft.constant(s.buffers.tagged(outputs)) for _ in range(offset > 0)), axis=1
    )


def _convolution(s: Step) -> Tensor:
    transposed, x, outputs = s.line.kind.startswith("Deconv"), s.x, s.line.settings.get(0, 0)
    kernel, margins = s.pair(1, 11, 0), s.margins(4, 14, 15, 16)
    groups = check_int(s.whole(7, 1), "the number of groups")
    settings: dict[str, Any] = {"dilation": s.pair(2, 12, 1), "stride": s.pair(3, 13, 1), "groups": groups}
    mode = _SAME.get(margins[-1][0])

    def arrange(array: Array) -> Array:
        array = array.reshape(groups, outputs // groups, -1, *kernel)
        array = array.swapaxes(1, 2) if transposed else array
        return array.reshape(-1, *array.shape[2:])

    if transposed and s.line.settings.get(8):
        raise ValueError("ncnn has no int8 deconvolution")
    weights = _weights(s, arrange, s.whole(6), s.whole(5), groups)
    if transposed:
        extra, size = s.pair(18, 19, 0), s.pair(20, 21, 0)
        settings |= {"padding": "valid" if mode else margins, "output_padding": extra}
        if mode and all(size):
            s.draft.one_size = True
            full = deconv(x, *weights, **settings).shape[1:]
            cuts = [n - wanted for n, wanted in zip(full, size, strict=True)]
            settings["padding"] = tuple(((cut + (mode != "same")) // 2, (cut + (mode == "same")) // 2) for cut in cuts)
        return _activated(s, deconv(x, *weights, **settings))
    if fill := s.real(18):
        if mode:
            raise ValueError('"same" padding with a value other than zero is not supported')
        x, mode = formulas.padded(s.draft, x, [(0, 0), *margins], "constant", fill), "valid"
    if len(x.shape) == 1 and kernel == (1, 1):  # ncnn then acts as a dense layer
        return _activated(s, reshape(conv(reshape(x, shape=(-1, 1, 1)), *weights, **settings), shape=(-1,)))
    return _activated(s, conv(x, *weights, padding=mode or margins, **settings))


def _pooling(s: Step) -> Tensor:
    x, average, everything, mode = s.x, _chosen(s.whole(0), {0: False, 1: True}, "type"), s.whole(4), s.whole(5)
    size, stride, margins, counted = s.pair(1, 11, 0), s.pair(2, 12, 1), s.margins(3, 13, 14, 15), bool(s.whole(6))
    if len(x.shape) != len(size) + 1:
        raise ValueError(f"it cannot pool samples of {x.shape}")
    if everything:
        return (mean if average else max_)(x, axis=tuple(range(1, len(x.shape))))
    if mode > 1 and any(map(any, margins)):
        raise ValueError('it has both "same" padding and padding of its own')
    padding = _chosen(mode, {0: margins, 1: margins, 2: "same", 3: "same_lower"}, "padding mode")
    padding = padding if mode else formulas.rounding_up(s.draft, x, size, stride, margins)
    y = formulas.pooled(x, size, stride, padding, (counted or mode > 1) if average else None)
    ends = zip(x.shape[1:], y.shape[1:], size, stride, margins, strict=True)
    if not mode and any((cells - 1) * step + k < n + sum(pair) for n, cells, k, step, pair in ends):
        raise ValueError("its last window would hold no input")
    return y


def _binary(s: Step) -> Tensor:
    kinds: dict[int, Any] = {code: lambda a, b, op=op: op(b, a) for op, code in ncnn.SWAPPED.items()}
    kinds |= {code: op for op, code in ncnn.BINARY.items()} | {6: formulas.raised}
    function, number = _chosen(s.whole(0), kinds, "operation"), s.real(2)
    operands: list[Any] = [s.x, as_tensor(number)] if s.whole(1) else []
    if not operands and len(s.inputs) != 2:
        raise ValueError(f"it takes two inputs, not {len(s.inputs)}")
    for x in () if operands else s.inputs:  # ncnn lines up the first axes, unless a vector does not fit there
        large = max(s.inputs, key=lambda y: len(y.shape)).shape
        leading = len(x.shape) > 1 or x.shape[0] == large[0]
        shape = x.shape + (1,) * (len(large) - len(x.shape))
        operands.append(s.reshaped(x, shape) if leading and shape != x.shape else x)
    result: Tensor = function(*operands)
    return result


def _unary(s: Step) -> Tensor:
    kinds: dict[int, Callable[[Tensor], Tensor]] = {code: op for op, code in ncnn.UNARY.items()}
    kinds |= {1: lambda x: -x, 3: lambda x: -pw.floor(-x), 4: lambda x: x * x, 6: lambda x: x**-0.5}
    result: Tensor = _chosen(s.whole(0), kinds | {15: lambda x: 1 / x, 16: pw.tanh}, "operation")(s.x)
    return result


def _eltwise(s: Step) -> Tensor:
    op, factors = _chosen(s.whole(0), {0: pw.multiply, 1: pw.add, 2: pw.maximum}, "operation"), s.many(1)
    scaled = [x * float(f) for x, f in zip(s.inputs, factors, strict=True)] if factors and op is pw.add else s.inputs
    return functools.reduce(op, scaled)


def _reduction(s: Step) -> Tensor:
    x, axes, everything, factor = s.x, tuple(s.many(3)), s.whole(1, 1), s.real(2, 1)
    if not s.whole(5) and axes:
        raise ValueError("its axes are in an old form, which ncnn itself refuses")
    kinds = {0: (sum_, x), 1: (sum_, abs(x)), 2: (sum_, x * x), 3: (mean, x), 4: (max_, x)}
    op, x = _chosen(s.whole(0), kinds, "operation")
    over = tuple(sorted(axis_index(axis, x) for axis in (range(len(x.shape)) if everything else axes)))
    y: Tensor = op(x, axis=over, keepdims=bool(s.whole(4)))
    y = y if y.shape else reshape(y, shape=(1,))
    return y if factor == 1 else y * factor


def _softmax(s: Step) -> Tensor:
    axis = s.whole(0)
    if not s.whole(1) and axis:
        raise ValueError("its axis is in an old form, which ncnn itself refuses")
    return act.softmax(s.x, axis=axis)


def _batch_norm(s: Step) -> Tensor:
    scale, centre, variance, shift = s.vectors(s.whole(0), None, None, None, None)
    eps, stored = s.real(1), variance.attrs["value"]
    variance = s.draft.constant(np.where(stored + eps == 0, _DEAD_VARIANCE - eps, stored))
    return norm.batch_norm_inference(s.x, scale, shift, centre, variance, eps=formulas.above_zero(eps))


def _affine(s: Step, count: int, stored: int) -> list[Tensor]:
    return s.vectors(count, None, None) if stored else s.vectors(count, 1.0, 0.0)


def _group_norm(s: Step) -> Tensor:
    first = int(s.line.kind == "GroupNorm")  # InstanceNorm has the same settings without the number of groups
    groups, count = s.whole(0, 1) if first else s.x.shape[0], s.whole(first) or s.x.shape[0]
    return norm.group_norm(
        s.x, *_affine(s, count, s.whole(first + 2, 1)), groups=groups, eps=formulas.above_zero(s.real(first + 1, 1e-3))
    )


def _layer_norm(s: Step) -> Tensor:
    x, count = s.x, s.whole(0)
    first = next((a for a in range(len(x.shape))[::-1] if math.prod(x.shape[a:]) == count), None)
    if first is None or (first == 0 and len(x.shape) > 1):
        raise ValueError(f"its {count} weights do not fit the last axes of {x.shape}")
    weights = (s.reshaped(v, x.shape[first:]) for v in _affine(s, count, s.whole(2, 1)))
    return norm.layer_norm(
        x, *weights, axis=tuple(range(first, len(x.shape))), eps=formulas.above_zero(s.real(1, 1e-3))
    )


def _local_response_norm(s: Step) -> Tensor:
    if not (size := s.whole(1, 5)) % 2:
        raise ValueError("an even size is not supported")
    return norm.local_response_norm(
        s.x, size=size, alpha=s.real(2, 1), beta=s.real(3, 0.75), k=formulas.above_zero(s.real(4, 1))
    )


def _reshape(s: Step) -> Tensor:
    sizes = s.sizes(_UNSET)
    old = dict(zip(ncnn.SIZE_IDS[len(s.x.shape)], s.x.shape, strict=True))
    keys = ncnn.SIZE_IDS[len(sizes)]
    return reshape(s.x, shape=tuple(size or old.get(key, 1) for key, size in zip(keys, sizes, strict=True)))


def _expand_dims(s: Step) -> Tensor:
    axes = s.many(3)
    return reshape(s.x, shape=np.expand_dims(np.broadcast_to(0, s.x.shape), tuple(axes)).shape)


def _squeeze(s: Step) -> Tensor:
    axes = {axis_index(axis, s.x) for axis in s.many(3)}
    return reshape(s.x, shape=tuple(n for a, n in enumerate(s.x.shape) if n > 1 or a not in axes) or (1,))


def _crop(s: Step) -> Tensor:
    y, starts, ends = s.x, s.many(9), s.many(10)
    for axis, start, end in zip(s.many(11) or range(len(starts)), starts, ends, strict=True):
        part = slice(None if start == _UNSET else start, None if end in (_UNSET, 0) else end)
        y = formulas.cut(y, axis_index(axis, y), part)
    return y


def _slice(s: Step) -> list[Tensor]:
    axis, sizes, edges = axis_index(s.whole(1), s.x), s.many(0), [0]
    s.draft.one_size |= axis > 0
    for position, size in enumerate(sizes):
        edges.append(edges[-1] + ((s.x.shape[axis] - edges[-1]) // (len(sizes) - position) if size == _UNSET else size))
    edges = edges if sizes else [0, *s.many(2), s.x.shape[axis]]
    return [formulas.cut(s.x, axis, slice(*ends)) for ends in itertools.pairwise(edges)]


def _flip(s: Step) -> Tensor:
    axes = {axis_index(axis, s.x) for axis in s.many(0)}
    return s.x[*(slice(None, None, -1 if axis in axes else 1) for axis in range(len(s.x.shape)))]


def _padding(s: Step) -> Tensor:
    widths = [(0, 0), *((s.whole(before), s.whole(before + 1)) for before in (7, 0, 2))][-len(s.x.shape) :]
    mode = _chosen(s.whole(4), {0: "constant", 1: "edge", 2: "reflect"}, "type")
    return formulas.padded(s.draft, s.x, widths, mode, s.real(5))


def _nearest_cells(cells: Array, step: np.float32) -> Array:
    """The product is rounded to float32, as in ncnn, and that decides the cell where it is close to a whole number."""
    return np.asarray(np.floor(cells.astype(np.float32) * step))


def _repeats_cells(scale: int, step: np.float32) -> bool:
    """Whether nearest Interp is plain repetition. For some scales, such as 41, it reads the cell before."""
    cells = np.arange(_LONGEST_AXIS)
    return np.array_equal(_nearest_cells(cells * scale, step), cells)


def _interp(s: Step) -> Tensor:
    y, nearest, aligned = s.x, _chosen(s.whole(0), {1: True, 2: False}, "type"), s.whole(6)
    if len(y.shape) not in (2, 3):
        raise ValueError(f"it cannot resize samples of {y.shape}")
    rank, old = len(y.shape) - 1, np.array(y.shape[1:], np.float32)
    scales, stated = np.array([s.real(1, 1), s.real(2, 1)], np.float32)[-rank:], [s.whole(3), s.whole(4)]
    # Stated sizes count only as a pair, also in 1-D, but each one alone changes how its axis is sampled.
    sizes = stated[-rank:] if all(stated) else [int(size) for size in scales * old]
    new, given = np.array(sizes, np.float32), np.array(stated[-rank:], bool)
    scales, steps = np.where(given, new / old, scales), np.where(given, old / new, 1 / scales)
    s.draft.one_size |= bool(given.any())
    if all(scale.is_integer() and scale > 0 for scale in scales):
        factors = tuple(map(int, scales))
        if all(map(_repeats_cells, factors, steps)) if nearest else not aligned:
            return (upsample if nearest else upsample_linear)(y, scale=factors)
    if tuple(sizes) == y.shape[1:]:  # a copy, even if a scale is not quite 1
        s.draft.one_size = True
        return y
    for axis, (size, step) in enumerate(zip(sizes, steps, strict=True), 1):
        if size == y.shape[axis] and not nearest:
            continue
        cells = formulas.coordinates(s.draft, size)
        if nearest:
            centres = _nearest_cells(cells, step)
        else:
            centres = cells * (y.shape[axis] - 1) / max(size - 1, 1) if aligned else (cells + 0.5) * step - 0.5
        y = formulas.interpolated(s.draft, y, axis, centres)
    return y


def _pixel_shuffle(s: Step) -> Tensor:
    scale = s.whole(0, 1)
    s.draft.charge(s.x.shape[0] * scale * scale)
    return pixel_shuffle(s.x, scale=scale)


def _memory_data(s: Step) -> Tensor:
    shape = check_shape(s.sizes(0) or [1], "its shape")
    read = s.buffers.vector if s.whole(21, 1) else s.buffers.tagged
    return s.draft.constant(read(math.prod(shape)).reshape(shape))


def _selu(s: Step) -> Tensor:
    if not s.line.settings:
        return act.selu(s.x)
    return act.elu(s.x, alpha=s.real(0, 1.67326324)) * s.real(1, 1.050700987)


Rule = Callable[[Step], Tensor | Sequence[Tensor]]
_PLAIN = {kind: op for op, kind in ncnn.PLAIN.items()} | {"AbsVal": pw.abs_, "Softplus": act.softplus}
CONVOLUTIONS = list(map("".join, itertools.product(("Convolution", "Deconvolution"), ("", "DepthWise"), ("", "1D"))))

# The layers that keep the shape of their input.
ALIKE: dict[str, Rule] = {
    **dict.fromkeys(_PLAIN, lambda s: _PLAIN[s.line.kind](s.x)),
    "BatchNorm": _batch_norm,
    "BinaryOp": _binary,
    "Clip": lambda s: formulas.limited(s.x, s.real(0, -math.inf), s.real(1, math.inf)),
    "Dropout": lambda s: s.x * s.real(0, 1),
    "ELU": lambda s: act.elu(s.x, alpha=s.real(0, 0.1)),
    "Eltwise": _eltwise,
    "GELU": lambda s: formulas.tanh_gelu(s.x) if s.whole(0) else act.gelu(s.x),
    "GroupNorm": _group_norm,
    "HardSigmoid": lambda s: formulas.hard_sigmoid(s.x, s.real(0, 0.2), s.real(1, 0.5)),
    "HardSwish": lambda s: _hard_swish(s.x, s.real(0, 0.2), s.real(1, 0.5)),
    "InstanceNorm": _group_norm,
    "LRN": _local_response_norm,
    "LayerNorm": _layer_norm,
    "Noop": lambda s: s.inputs,
    "PReLU": lambda s: act.prelu(s.x, *s.vectors(s.whole(0), None)),
    "ReLU": lambda s: _relu(s.x, s.real(0)),
    "SELU": _selu,
    "Scale": lambda s: norm.scale_shift(s.x, *s.vectors(s.whole(0), None, None if s.whole(1) else 0.0)),
    "Softmax": _softmax,
    "Split": lambda s: [s.x] * len(s.line.outputs),
    "Threshold": lambda s: s.x > s.real(0),
    "UnaryOp": _unary,
}
RULES: dict[str, Rule] = ALIKE | {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    "Concat": lambda s: concat(
        *(pw.broadcast_like(x, x.spec._replace(batched=True)) for x in s.inputs), axis=s.whole(0)
    ),
    "Crop": _crop,
    "ExpandDims": _expand_dims,
    "Flatten": lambda s: reshape(s.x, shape=(-1,)),
    "Flip": _flip,
    "Gemm": _gemm,
    "InnerProduct": _inner_product,
    "Interp": _interp,
    "MemoryData": _memory_data,
    "Padding": _padding,
    "Permute": lambda s: transpose(
        s.x, axes=_chosen(s.whole(0), dict(enumerate(ncnn.orders(len(s.x.shape)))), "order")
    ),
    "PixelShuffle": _pixel_shuffle,
    "Pooling": _pooling,
    "Pooling1D": _pooling,
    "Reduction": _reduction,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
}
