"""Writing ONNX. Every value has a leading batch axis, of size 1 where it is the same for all samples."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from tinynet._util.atomic_write import atomic_write
from tinynet._util.extras import require
from tinynet._util.paths import PathLike
from tinynet.inference.interface import Model
from tinynet.interop.common.equivalents import deconv_then_pad, enlargement, linear_geometry, same_margins, with_batch
from tinynet.interop.common.reading import MAX_BYTES
from tinynet.interop.common.writing import REDUCTIONS, Rule, Window, Writer
from tinynet.interop.onnx.names import BINARY, COMPARISONS, IR_VERSION, OPSET, PLAIN, SHAPES_KEY
from tinynet.ir.tensor import Array, Op, Shape, Tensor
from tinynet.ops import activations as act
from tinynet.ops import normalization as norm
from tinynet.ops.convolution import conv, deconv, dense, per_channel
from tinynet.ops.integer import quantize
from tinynet.ops.modes import random
from tinynet.ops.movement import axis_index, concat, index, pad, reshape, transpose
from tinynet.ops.pointwise import broadcast, power, where
from tinynet.ops.pooling import avg_pool, max_pool, pool_geometry
from tinynet.ops.reductions import max_, mean, resolve_axes, sum_
from tinynet.ops.upsampling import pixel_shuffle, upsample, upsample_linear
from tinynet.passes.fold_batch_norm import folds_accurately

_FLOAT = 1  # ONNX's number for the type
_FAR = 2**62  # a slice's open end
_KINDS: dict[Op[...], str] = {op: kind for kind, op in (BINARY | COMPARISONS).items()}
_KINDS |= {op: kind for kind, (op, _) in PLAIN.items()}
_KINDS |= {sum_: "ReduceSum", mean: "ReduceMean", max_: "ReduceMax", act.softmax: "Softmax"}
_KINDS |= {act.log_softmax: "LogSoftmax", max_pool: "MaxPool", avg_pool: "AveragePool"}


class _OnnxWriter(Writer):
    FORMAT = "ONNX"

    def __init__(self, model: Model, *, any_size: bool) -> None:
        super().__init__(model, any_size=any_size)
        self.onnx = require("onnx", "onnx")
        self.nodes: list[Any] = []
        self.arrays: dict[str, Array] = {}

    def fresh(self, wanted: str) -> str:
        return super().fresh(wanted.encode(errors="replace").decode())

    def emit(self, kind: str, *inputs: str | Array | Sequence[int], **attributes: Any) -> str:
        """A node, named as its output is. Inputs are names, arrays or lists of whole numbers."""
        names = [x if isinstance(x, str) else self.array(x) for x in inputs]
        name = self.fresh(self.label or kind)
        self.nodes.append(self.onnx.helper.make_node(kind, names, [name], name, **attributes))
        return name

    def array(self, value: Array | Sequence[int], what: str = "constant") -> str:
        name = self.fresh(f"{self.label}.{what}")
        self.arrays[name] = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        return name

    def store(self, sample: Array) -> str:
        return self.array(sample[None])

    def operands(self, node: Tensor) -> list[str]:
        """A pointwise op's inputs, with axes added behind the batch axis where ranks differ."""
        names = []
        for x in node.inputs:
            missing = list(range(1, 1 + len(node.shape) - len(x.shape)))
            if x not in self.varying:
                names.append(self.array(self.value(x)))
            else:
                names.append(self.emit("Unsqueeze", self.name(x), missing) if missing else self.name(x))
        return names

    def _pointwise(self, node: Tensor) -> str:
        kind = _KINDS[node.op]
        settings = PLAIN[kind][1] if kind in PLAIN else {}
        y = self.emit(
            kind, *self.operands(node), **{key: float(node.attrs[ours]) for ours, (key, _) in settings.items()}
        )
        return self.emit("Cast", y, to=_FLOAT) if kind in COMPARISONS else y

    def _where(self, node: Tensor) -> str:
        condition, *choices = self.operands(node)
        return self.emit("Where", self.emit("Greater", condition, _real(0)), *choices)

    def unary(self, node: Tensor, kind: str, *more: Array | Sequence[int], **attributes: Any) -> str:
        return self.emit(kind, self.name(node.inputs[0]), *more, **attributes)

    def _prelu(self, node: Tensor) -> str:
        return self.unary(node, "PRelu", self.value(per_channel(node.inputs[1], node)))

    def _softmax(self, node: Tensor) -> str:
        return self.unary(node, _KINDS[node.op], axis=axis_index(node.attrs["axis"], node) + 1)

    def repeated(self, name: str, like: Tensor) -> str:
        self.needs_size(like)
        rows = self.emit("Shape", self.name(self.inputs[0]), end=1) if like.batched else self.array([1])
        return self.emit("Expand", name, self.emit("Concat", rows, like.shape, axis=0) if like.shape else rows)

    def _random(self, node: Tensor) -> str:
        like = self.name(node.inputs[0]) if node.inputs else self.repeated(self.array(_real(0)), node)
        return self.emit("RandomUniformLike", like, low=2.0**-24, high=1 - 2.0**-24)

    def _reshape(self, node: Tensor) -> str:
        self.needs_size(node)
        return self.unary(node, "Flatten") if len(node.shape) == 1 else self.unary(node, "Reshape", (-1, *node.shape))

    def _concat(self, node: Tensor) -> str:
        return self.emit("Concat", *map(self.name, node.inputs), axis=axis_index(node.attrs["axis"], node) + 1)

    def _index(self, node: Tensor) -> str:
        cuts, dropped, y = [], [], self.name(node.inputs[0])
        for axis, item in enumerate(node.attrs["items"], 1):
            if isinstance(item, int):
                dropped.append(axis)
            part = slice(item, item + 1 or None) if isinstance(item, int) else slice(*item)
            step = part.step or 1
            far = _FAR if step > 0 else -_FAR
            if (part.start, part.stop, step) != (None, None, 1):
                start = (0 if step > 0 else -1) if part.start is None else part.start
                cuts.append(
                    [max(-_FAR, min(n, _FAR)) for n in (start, far if part.stop is None else part.stop, axis, step)]
                )
        y = self.emit("Slice", y, *zip(*cuts, strict=True)) if cuts else y
        return self.emit("Squeeze", y, dropped) if dropped else y

    def _pad(self, node: Tensor) -> str:
        before, after = np.array([np.broadcast_to(pair, 2) for pair in (0, *node.attrs["widths"])]).T.tolist()
        return self.unary(node, "Pad", before + after)

    def _reduce(self, node: Tensor) -> str | Tensor:
        (x,), keep, batch = node.inputs, node.attrs["keepdims"], node.attrs.get("batch", False)
        axes = [axis + 1 for axis in resolve_axes(x, node.attrs["axis"])]
        if batch:
            y = self.unary(node, _KINDS[node.op], [0, *axes])
            return y if keep or not axes else self.emit("Squeeze", y, axes)
        if node.op is not sum_ and axes and axes == list(range(2, len(x.shape) + 1)) and (keep or len(node.shape) == 1):
            y = self.unary(node, "GlobalMaxPool" if node.op is max_ else "GlobalAveragePool")
            return y if keep else self.emit("Flatten", y)
        return self.unary(node, _KINDS[node.op], axes, keepdims=int(keep)) if axes else x

    def _quantize(self, node: Tensor) -> str:
        scale = _real(node.attrs["scale"]), np.zeros((), np.int8)
        return self.emit("DequantizeLinear", self.unary(node, "QuantizeLinear", *scale), *scale)

    def padded(self, node: Tensor, window: Window, fill: float = 0) -> tuple[str, dict[str, Any]]:
        """A windowed op's input and attributes. Padding that depends on the size is looked up when the model runs."""
        x, rank = self.name(node.inputs[0]), len(window.kernel)
        settings = {"kernel_shape": window.kernel, "strides": window.stride, "pads": window.before + window.after}
        if not window.same:
            return x, settings
        rows = [[(0, 0)]] * 2 + [same_margins(*axis, window.same) for axis in zip(*window[:3], strict=True)]
        counts = [len(row) for row in rows]
        rests = self.emit("Add", self.emit("Mod", self.emit("Shape", x), counts), np.cumsum([0, *counts[:-1]]))
        pairs = self.emit("Gather", np.concatenate(rows).T.astype(np.int64), rests, axis=1)
        x = self.emit("Pad", x, self.emit("Reshape", pairs, [-1]), _real(fill), doc_string=window.same)
        return x, settings | {"pads": (0, 0) * rank}

    def _linear(self, node: Tensor) -> str | Tensor:
        if not node.inputs[0].batched:
            return with_batch(node)
        geometry, transposed = linear_geometry(node), node.op is deconv
        x, settings = self.name(node.inputs[0]), dict[str, Any](transB=1)
        if node.op is not dense:
            window = self.window(node, geometry, transposed=transposed)
            if any(extra >= stride for extra, stride in zip(window.extra, window.stride, strict=True)):
                return deconv_then_pad(node)  # ONNX Runtime refuses so much output padding
            x, spatial = self.padded(node, window)
            settings = spatial | {"dilations": window.dilation, "group": geometry.groups}
            settings |= {"output_padding": window.extra} if transposed else {}
        # Scales lie along one axis of the weights, which a grouped deconvolution's output channels need not do.
        shared = transposed and geometry.groups > 1
        found = self.weights(node, geometry, scaled=not shared or geometry.weight_shape[1] == 1)
        weight = self.array(found.weight, "weight")
        if found.weight.dtype == np.int8:
            axis = int(transposed and not shared)
            scale = found.multiplier / np.float32(node.inputs[0].attrs["scale"])
            scale = _along(scale, found.weight, axis).ravel() if np.ptp(scale) else _real(scale[0])
            # Unsigned, since ONNX Runtime's sums with signed weights overflow on x86 processors without VNNI.
            self.arrays[weight] = (found.weight.astype(np.int16) + 128).astype(np.uint8)
            weight = self.emit("DequantizeLinear", weight, scale, np.full(scale.shape, 128, np.uint8), axis=axis)
        bias = [] if found.bias is None else [self.array(found.bias, "bias")]
        kind = "Gemm" if node.op is dense else "ConvTranspose" if transposed else "Conv"
        return self.finish(node, found.last, self.emit(kind, x, weight, *bias, **settings))

    def _pool(self, node: Tensor) -> str:
        settings = dict(node.attrs)
        counted = settings.pop("count_padding", None)
        window = self.window(node, pool_geometry(node.inputs[0], **settings))
        if window.same and counted is False:
            self.needs_size(node)
        x, settings = self.padded(node, window, 0 if counted else -np.inf)
        return self.emit(
            _KINDS[node.op], x, **settings, **{} if counted is None else {"count_include_pad": int(counted)}
        )

    def _resize(self, node: Tensor) -> str:
        scales = np.array([1, 1, *enlargement(node)], np.float32)
        mode = "nearest" if node.op is upsample else "linear"
        return self.emit("Resize", self.name(node.inputs[0]), "", scales, mode=mode)

    def _pixel_shuffle(self, node: Tensor) -> str | None:
        scales = enlargement(node)
        return self.unary(node, "DepthToSpace", blocksize=scales[0], mode="CRD") if scales == scales[:1] * 2 else None

    def _batch_norm(self, node: Tensor) -> str | None:
        if not folds_accurately(node):  # runtimes turn it into x·a + b, which would cancel
            return None
        return self.unary(
            node, "BatchNormalization", *map(self.value, node.inputs[1:]), epsilon=float(node.attrs["eps"])
        )

    def _standardize(self, node: Tensor) -> str | None:
        groups, x = node.attrs["groups"], self.name(node.inputs[0])
        if groups is None:
            return None
        y = self.emit("Reshape", x, [0, groups, -1])
        ones = np.ones(groups, np.float32)
        y = self.emit("InstanceNormalization", y, ones, ones * 0, epsilon=float(node.attrs["eps"]))
        return self.emit("Reshape", y, self.emit("Shape", x))

    def _layer_norm(self, node: Tensor) -> str:
        axes = resolve_axes(node, node.attrs["axis"])
        order = [0, *(a + 1 for a in range(len(node.shape)) if a not in axes), *(a + 1 for a in axes)]
        moved = order != sorted(order)
        if axes != (0,):
            self.needs_size(node)
        y = self.unary(node, "Transpose", perm=order) if moved else self.name(node.inputs[0])
        weights = map(self.value, node.inputs[1:])
        y = self.emit("LayerNormalization", y, *weights, axis=-len(axes), epsilon=float(node.attrs["eps"]))
        return self.emit("Transpose", y, perm=np.argsort(order).tolist()) if moved else y

    def _local_response_norm(self, node: Tensor) -> str | None:
        size, alpha, beta, k = (node.attrs[key] for key in ("size", "alpha", "beta", "k"))
        if len(node.shape) != 3 or not size % 2 or min(alpha, beta) <= 0:  # all that ONNX Runtime takes
            return None
        return self.unary(node, "LRN", size=size, alpha=float(alpha), beta=float(beta), bias=float(k))

    RULES: ClassVar[dict[Op[...], Rule]] = {
        **dict.fromkeys(_KINDS, _pointwise),
        **dict.fromkeys(REDUCTIONS, _reduce),
        **dict.fromkeys((dense, conv, deconv), _linear),
        **dict.fromkeys((max_pool, avg_pool), _pool),
        **dict.fromkeys((upsample, upsample_linear), _resize),
        **dict.fromkeys((act.softmax, act.log_softmax), _softmax),
        act.clip: lambda self, y: self.unary(y, "Clip", _real(y.attrs["low"]), _real(y.attrs["high"])),
        act.prelu: _prelu,
        power: lambda self, y: self.unary(y, "Pow", _real(y.attrs["exponent"])),
        where: _where,
        broadcast: lambda self, y: self.repeated(self.operands(y)[0], y),
        random: _random,
        reshape: _reshape,
        transpose: lambda self, y: self.unary(y, "Transpose", perm=[0, *(axis + 1 for axis in y.attrs["axes"])]),
        concat: _concat,
        index: _index,
        pad: _pad,
        quantize: _quantize,
        pixel_shuffle: _pixel_shuffle,
        norm.batch_norm_inference: _batch_norm,
        norm.standardize: _standardize,
        norm.layer_norm: _layer_norm,
        norm.local_response_norm: _local_response_norm,
    }

    def described(self, name: str, x: Tensor) -> Any:
        spatial = [f"{name}_{axis}" for axis in range(2, len(x.shape) + 1)]
        shape: Shape | tuple[Any, ...] = (x.shape[0], *spatial) if x in self.free else x.shape
        return self.onnx.helper.make_tensor_value_info(name, _FLOAT, ["batch", *shape])

    def serialized(self, title: str) -> bytes:
        if sum(array.nbytes for array in self.arrays.values()) > MAX_BYTES - 2**24:
            raise ValueError("the model's weights are over the 2 GB that one ONNX file can hold")
        helper, renamed = self.onnx.helper, dict[str, str]()
        for y, name in zip(self.outputs, self.output_names, strict=True):
            if self.name(y) in renamed or self.name(y) in map(self.name, self.inputs):
                self.nodes.append(helper.make_node("Identity", [self.name(y)], [name], name))
            else:
                renamed[self.name(y)] = name
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        graph = helper.make_graph(
            self.nodes,
            self.fresh(title),
            [self.described(self.name(x), x) for x in self.inputs],
            list(map(self.described, self.output_names, self.outputs)),
            [self.onnx.numpy_helper.from_array(array, name) for name, array in self.arrays.items()],
        )
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, producer_name="tinynet", opset_imports=opsets, ir_version=IR_VERSION)
        helper.set_model_props(model, {SHAPES_KEY: json.dumps([x.shape for x in self.inputs])})
        return bytes(model.SerializeToString())


def _real(value: float) -> Array:
    return np.array(value, np.float32)


def _along(values: Array, weight: Array, axis: int) -> Array:
    """A value for each output channel, repeated to lie along an axis of the weights."""
    values = np.repeat(values, weight.shape[axis] // len(values))
    return values.reshape(-1, *[1] * (weight.ndim - axis - 1))


def export_onnx(model: Model, path: PathLike, *, any_size: bool) -> None:
    data = _OnnxWriter.of(model, any_size=any_size).serialized(model.label)
    with atomic_write(path) as file:
        file.write(data)
