"""Writing ncnn's .param and .bin. A blob is one sample, and a sample without axes is a vector of one value."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar
from urllib.parse import quote

import numpy as np

from tinynet._util.atomic_write import atomic_write
from tinynet._util.paths import PathLike
from tinynet.inference.interface import Model
from tinynet.interop.common.equivalents import enlargement, linear_geometry, with_batch
from tinynet.interop.common.writing import REDUCTIONS, Rule, Window, Writer
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.interop.ncnn.file_format import Line
from tinynet.ir.tensor import Array, Op, Shape, Tensor, scalar, topological
from tinynet.ops import activations as act
from tinynet.ops import normalization as norm
from tinynet.ops import pointwise as pw
from tinynet.ops.convolution import conv, deconv, dense
from tinynet.ops.integer import quantize
from tinynet.ops.modes import random
from tinynet.ops.movement import axis_index, concat, index, pad, reshape, transpose
from tinynet.ops.pooling import avg_pool, max_pool, max_pool_positions, pool_geometry, window_pick
from tinynet.ops.reductions import batch_size, max_, mean, resolve_axes, sum_
from tinynet.ops.upsampling import max_unpool, pixel_shuffle, upsample, upsample_linear
from tinynet.passes.fold_batch_norm import folds_accurately

_MAX_NAME = 200  # ncnn reads 255 bytes, and a number may follow
_FAR = 2**31 - 1  # a slice's open end
_EXACT_SCALE = 8  # Interp multiplies by 1/scale in float32, which for some larger scales picks the cell before
_LARGEST = float(np.finfo(np.float32).max)
_LINEAR = (dense, conv, deconv)
_UNBOUNDED = (pw.divide, pw.sqrt, pw.exp, pw.log, pw.log1p, pw.power)
_REFUSED: dict[Op[...], str] = {
    random: "random sampling",
    max_unpool: "max unpooling",
    max_pool_positions: "the positions that max unpooling needs",
    window_pick: "picking from windows",
    batch_size: "what depends on the batch",
}


def _fused(node: Tensor) -> dict[int, Any]:
    """The settings that make a linear layer apply this op, if any do."""
    kinds = {act.relu: 1, act.leaky_relu: 2, act.clip: 3, pw.sigmoid: 4, act.mish: 5, act.hard_swish: 6}
    values = [1 / 6, 0.5] if node.op is act.hard_swish else [node.attrs.get(key) for key in ("slope", "low", "high")]
    given = [float(value) for value in values if value is not None]
    return {9: kinds[node.op]} | ({10: given} if given else {}) if node.op in kinds else {}


def _as_float32(setting: Any) -> Any:
    """ncnn reads neither "inf" nor an exponent of three digits, so a limit beyond float32 becomes its largest."""
    if isinstance(setting, list):
        return list(map(_as_float32, setting))
    return float(np.float32(np.clip(setting, -_LARGEST, _LARGEST))) if isinstance(setting, float) else setting


def _by_axis(*settings: tuple[int, int, Sequence[int]]) -> dict[int, Any]:
    """From (the id for the width, the id for the height, a value for each axis)."""
    return {key: value for *keys, values in settings for key, value in zip(keys, values[::-1], strict=False)}


class _NcnnWriter(Writer):
    FORMAT = "ncnn"

    def __init__(self, model: Model, *, any_size: bool) -> None:
        super().__init__(model, any_size=any_size)
        self.lines: list[Line] = []
        self.buffers: list[bytes] = []
        for x, name in self.names.items():
            self.label = name
            self.lines.append(Line("Input", name, [], [name], self.sizes(x.shape)))

    def fresh(self, wanted: str) -> str:
        return super().fresh(quote(wanted, errors="replace")[:_MAX_NAME])

    def sizes(self, shape: Shape) -> dict[int, Any]:
        if len(shape) > 4:
            raise self.refusal(f"samples of more than four axes, such as {shape}")
        return dict(sorted(zip(ncnn.SIZE_IDS[len(shape) or 1], shape or (1,), strict=True)))

    def emit(self, kind: str, inputs: Sequence[str], settings: dict[int, Any] | None = None, *vectors: Array) -> str:
        """A layer, named as its output is. `vectors` go into the .bin file without a tag."""
        name = self.fresh(self.label or kind)
        written = {key: _as_float32(value) for key, value in (settings or {}).items()}
        self.lines.append(Line(kind, name, list(inputs), [name], written))
        self.buffers += [np.asarray(vector, "<f4").tobytes() for vector in vectors]
        return name

    def unary(self, node: Tensor, kind: str, settings: dict[int, Any] | None = None, *vectors: Array) -> str:
        return self.emit(kind, [self.name(node.inputs[0])], settings, *vectors)

    def store(self, sample: Array) -> str:
        return self.emit("MemoryData", [], self.sizes(sample.shape), sample)

    def _refuse(self, node: Tensor) -> None:
        raise self.refusal(_REFUSED[node.op])

    def _binary(self, node: Tensor) -> str | Tensor:
        a, b = node.inputs
        if node.op is pw.divide and b not in self.varying and np.isinf(self.value(b)).any():
            return a * (1 / b)  # ncnn refines an estimate of the reciprocal, which gives NaN for infinity
        for x, other, codes in ((a, b, ncnn.BINARY), (b, a, ncnn.SWAPPED)):
            if other not in self.varying and other.size == 1 and x.shape == node.shape:
                number = self.value(other).item()
                if math.isfinite(number):  # only the .bin file can hold others
                    return self.emit("BinaryOp", [self.name(x)], {0: codes[node.op], 1: 1, 2: number})
        names = []
        for x in node.inputs:  # ncnn lines up unequal ranks in a way of its own
            missing = list(range(len(node.shape) - (len(x.shape) or 1)))
            if x not in self.varying:
                names.append(self.store(self.value(x).reshape((1,) * (len(node.shape) - len(x.shape)) + x.shape)))
            else:
                names.append(self.emit("ExpandDims", [self.name(x)], {3: missing}) if missing else self.name(x))
        return self.emit("BinaryOp", names, {0: ncnn.BINARY[node.op]})

    def _greater(self, node: Tensor) -> str | Tensor:
        a, b = node.inputs
        limit = scalar(b) if a.shape == node.shape else None
        return a - b > 0 if limit is None else self.unary(node, "Threshold", {0: limit})

    def _where(self, node: Tensor) -> Tensor:
        condition, a, b = node.inputs
        sources = topological([a, b], (), lambda x: () if x.op in _LINEAR else x.inputs)
        if any(x.op in _UNBOUNDED if x in self.varying else not np.isfinite(self.value(x)).all() for x in sources):
            raise self.refusal("a `where` whose unused choice may be infinite or NaN")
        chosen = condition > 0
        return chosen * a + (1 - chosen) * b

    def _power(self, node: Tensor) -> Tensor:
        """ncnn's own power is NaN for bases that are not positive."""
        (x,), exponent = node.inputs, float(node.attrs["exponent"])
        if exponent <= 0:
            return 1 / x**-exponent if exponent else x * 0 + 1
        if exponent in (0.5, 1):
            return x if exponent == 1 else pw.sqrt(x)
        if not exponent.is_integer():
            return pw.exp(pw.log(pw.maximum(x, 1e-37)) * exponent) * (x > 0)
        half = x ** (exponent // 2)
        return half * half * x if exponent % 2 else half * half

    def _asinh(self, node: Tensor) -> Tensor:
        (x,) = node.inputs
        capped = pw.minimum(abs(x), 1e9)
        return pw.log1p(abs(x) * (capped / (pw.sqrt(capped * capped + 1) + 1) + 1)) * ((x > 0) * 2 - 1)

    def _broadcast(self, node: Tensor) -> Tensor:
        self.needs_size(node)
        (x,) = node.inputs
        ones = np.ones(node.shape)
        return x * ones if x in self.varying else sum_(self.inputs[0] > 0) * 0 + x * ones

    def _reshape(self, node: Tensor) -> str:
        self.needs_size(node)
        return (
            self.unary(node, "Flatten") if len(node.shape) < 2 else self.unary(node, "Reshape", self.sizes(node.shape))
        )

    def _index(self, node: Tensor) -> str | Tensor:
        (x,), items = node.inputs, node.attrs["items"]
        parts = [slice(item, item + 1 or None) if isinstance(item, int) else slice(*item) for item in items]
        for axis, part in enumerate(parts):
            if (part.step or 1) != 1 and parts[:axis] + parts[axis + 1 :] != [slice(None)] * (len(parts) - 1):
                first = x[*[slice(None)] * axis, part]
                rest = tuple((None,) if a == axis else item for a, item in enumerate(items))
                return index(first, items=rest)
            if (part.step or 1) != 1:
                return self._strided(x, axis, part)
        cuts = [
            (max(-_FAR, part.start or 0), _FAR if part.stop is None else min(part.stop, _FAR), axis)
            for axis, part in enumerate(parts)
            if part.start or part.stop is not None
        ]
        cuts = [(max(start, -x.shape[axis]), stop, axis) for start, stop, axis in cuts]
        y = self.name(x)
        if cuts:
            y = self.emit("Crop", [y], dict(zip((9, 10, 11), map(list, zip(*cuts, strict=True)), strict=True)))
        dropped = [axis for axis, item in enumerate(items) if isinstance(item, int)][not node.shape :]
        return self.emit("Squeeze", [y], {3: dropped}) if dropped else y

    def _strided(self, x: Tensor, axis: int, part: slice) -> str | Tensor:
        """ncnn's Crop has no step, so the cells to skip get an axis of their own."""
        if axis:
            self.needs_size(x)
        if part == slice(None, None, -1):
            return self.emit("Flip", [self.name(x)], {0: [axis]})
        cells, lead = range(x.shape[axis])[part], [slice(None)] * axis
        y, step = x[*lead, min(cells) : max(cells) + 1], abs(cells.step)
        if step > 1 and len(cells) > 1:
            outer = math.prod(x.shape[:axis])
            rows = pad(reshape(y, shape=(outer, y.shape[axis], -1)), widths=((0, 0), (0, step - 1), (0, 0)))
            rows = reshape(rows, shape=(outer, len(cells), -1))[:, :, : math.prod(x.shape[axis + 1 :])]
            y = reshape(rows, shape=(*x.shape[:axis], len(cells), *x.shape[axis + 1 :]))
        return y[*lead, ::-1] if cells.step < 0 else y

    def _pad(self, node: Tensor) -> str:
        pairs = [np.broadcast_to(pair, 2).tolist() for pair in node.attrs["widths"]][::-1]
        if len(pairs) > 3 and any(pairs[3]):
            raise self.refusal("padding on the first of four axes")
        widths = zip((2, 3, 0, 1, 7, 8), (width for pair in pairs for width in pair), strict=False)
        return self.unary(node, "Padding", dict(sorted(widths)))

    def _reduce(self, node: Tensor) -> str | Tensor:
        (x,), keep = node.inputs, node.attrs["keepdims"]
        axes = list(resolve_axes(x, node.attrs["axis"]))
        if node.attrs.get("batch"):
            raise self.refusal(_REFUSED[batch_size])
        if node.op is not sum_ and not keep and axes in ([1], [1, 2]) and len(node.shape) == 1:
            return self.unary(node, "Pooling" + "1D" * (axes == [1]), {0: int(node.op is mean), 4: 1})
        kind = {sum_: 0, mean: 3, max_: 4}[node.op]
        return self.unary(node, "Reduction", {0: kind, 1: 0, 3: axes, 4: int(keep), 5: 1}) if axes else x

    def _automatic(self, node: Tensor, window: Window) -> bool:
        """Whether to leave "same" padding to ncnn, whose own is wrong where a window is shorter than the stride."""
        if window.same and any(d * (k - 1) + 1 < s for k, s, d in zip(*window[:3], strict=True)):
            self.needs_size(node)
        return window.same is not None

    def _linear(self, node: Tensor) -> str | Tensor:
        if not node.inputs[0].batched:
            return with_batch(node)
        geometry, transposed, outputs = linear_geometry(node), node.op is deconv, node.shape[0]
        groups, rank, int8 = geometry.groups, len(geometry.axes), node.inputs[0].dtype == "int8"
        if int8 and (transposed or rank == 1):
            raise self.refusal("int8 deconvolution or 1-D convolution; name the layer in quantize's skip=")
        found = self.weights(node, geometry, scaled=groups in (1, outputs))  # ncnn has a scale for each group
        weight, biased = found.weight, int(found.bias is not None)
        kind, settings = "InnerProduct", dict[int, Any]({0: outputs, 1: biased, 2: weight.size})
        if rank:
            window = self.window(node, geometry, transposed=transposed)
            if self._automatic(node, window):
                margins = (ncnn.SAME[str(window.same)],) * rank
                window = window._replace(before=margins, after=margins)
            kind = ("Deconvolution" if transposed else "Convolution") + "DepthWise" * (groups > 1) + "1D" * (rank == 1)
            settings = {0: outputs, 5: biased, 6: weight.size} | ({7: groups} if groups > 1 else {})
            settings |= _by_axis((1, 11, window.kernel), (2, 12, window.dilation), (3, 13, window.stride))
            settings |= _by_axis((4, 14, window.before), (15, 16, window.after), (18, 19, window.extra * transposed))
        if transposed:
            weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        data = np.asarray(weight, "i1" if int8 else "<f4").tobytes()
        self.buffers += [(ncnn.INT8 if int8 else ncnn.FLOAT32).to_bytes(4, "little"), data, bytes(-len(data) % 4)]
        vectors, last = [] if found.bias is None else [found.bias], found.last
        if int8:
            scale, multiplier = node.inputs[0].attrs["scale"], found.multiplier[: groups if groups > 1 else outputs]
            vectors += [scale / multiplier, np.array(1 / scale)]
            settings[8] = 1
        if (after := self.follower(last)) is not None and (activation := _fused(after)):
            settings, last = settings | activation, after
        return self.finish(node, last, self.unary(node, kind, dict(sorted(settings.items())), *vectors))

    def _pool(self, node: Tensor) -> str:
        attrs = dict(node.attrs)
        counted = attrs.pop("count_padding", None)
        window = self.window(node, pool_geometry(node.inputs[0], **attrs))
        settings = {0: int(node.op is avg_pool), 5: 1, 6: int(bool(counted))}
        settings |= _by_axis((1, 11, window.kernel), (2, 12, window.stride))
        if not self._automatic(node, window):
            settings |= _by_axis((3, 13, window.before), (14, 15, window.after))
        elif counted is False:  # ncnn counts its own padding, whatever it is told
            self.needs_size(node)
        else:
            settings[5] = 2 if window.same == "same" else 3
        return self.unary(node, "Pooling" + "1D" * (len(window.kernel) == 1), dict(sorted(settings.items())))

    def _resize(self, node: Tensor) -> str | None:
        scales, nearest = enlargement(node), node.op is upsample
        if max(scales) > _EXACT_SCALE if nearest else 1 in node.inputs[0].shape[1:]:  # it reads beyond a lone cell
            return None
        height, width = [1, *scales][-2:]
        return self.unary(node, "Interp", {0: 1 if nearest else 2, 1: float(height), 2: float(width)})

    def _pixel_shuffle(self, node: Tensor) -> str | None:
        scales = enlargement(node)
        return self.unary(node, "PixelShuffle", {0: scales[0]}) if scales == scales[:1] * 2 else None

    def _batch_norm(self, node: Tensor) -> str | None:
        if not folds_accurately(node):  # ncnn turns it into x·a + b, which would cancel
            return None
        scale, shift, centre, variance = map(self.value, node.inputs[1:])
        settings = {0: node.shape[0], 1: float(node.attrs["eps"])}
        return self.unary(node, "BatchNorm", settings, scale, centre, variance, shift)

    def _group_norm(self, node: Tensor) -> str:
        settings = {0: node.attrs["groups"], 1: node.shape[0], 2: float(node.attrs["eps"]), 3: 1}
        return self.unary(node, "GroupNorm", settings, *map(self.value, node.inputs[1:]))

    def _layer_norm(self, node: Tensor) -> str | None:
        if len(node.shape) > 1:
            if resolve_axes(node, node.attrs["axis"]) != (0,):
                self.needs_size(node)
            return None
        settings = {0: node.size, 1: float(node.attrs["eps"]), 2: 1}
        return self.unary(node, "LayerNorm", settings, *map(self.value, node.inputs[1:]))

    def _local_response_norm(self, node: Tensor) -> str | None:
        size, alpha, beta, k = (node.attrs[key] for key in ("size", "alpha", "beta", "k"))
        if len(node.shape) != 3 or not size % 2:
            return None
        return self.unary(node, "LRN", {0: 0, 1: size, 2: float(alpha), 3: float(beta), 4: float(k)})

    RULES: ClassVar[dict[Op[...], Rule]] = {
        **dict.fromkeys(_REFUSED, _refuse),
        **dict.fromkeys(ncnn.BINARY, _binary),
        **dict.fromkeys(ncnn.UNARY, lambda self, y: self.unary(y, "UnaryOp", {0: ncnn.UNARY[y.op]})),
        **dict.fromkeys(ncnn.PLAIN, lambda self, y: self.unary(y, ncnn.PLAIN[y.op])),
        **dict.fromkeys(REDUCTIONS, _reduce),
        **dict.fromkeys(_LINEAR, _linear),
        **dict.fromkeys((max_pool, avg_pool), _pool),
        **dict.fromkeys((upsample, upsample_linear), _resize),
        act.relu: lambda self, y: self.unary(y, "ReLU"),
        act.leaky_relu: lambda self, y: self.unary(y, "ReLU", {0: float(y.attrs["slope"])}),
        act.clip: lambda self, y: self.unary(y, "Clip", {0: float(y.attrs["low"]), 1: float(y.attrs["high"])}),
        act.hard_swish: lambda self, y: self.unary(y, "HardSwish", {0: 1 / 6, 1: 0.5}),
        act.elu: lambda self, y: self.unary(y, "ELU", {0: float(y.attrs["alpha"])}),
        act.selu: lambda self, y: self.unary(y, "SELU"),
        act.gelu: lambda self, y: self.unary(y, "GELU"),
        act.prelu: lambda self, y: self.unary(y, "PReLU", {0: y.inputs[1].size}, self.value(y.inputs[1])),
        act.softmax: lambda self, y: self.unary(y, "Softmax", {0: axis_index(y.attrs["axis"], y), 1: 1}),
        act.asinh: _asinh,
        pw.greater: _greater,
        pw.equal: lambda self, y: 1 - (abs(y.inputs[0] - y.inputs[1]) > 0),
        pw.where: _where,
        pw.power: _power,
        pw.broadcast: _broadcast,
        quantize: lambda self, y: y.inputs[0],  # an int8 layer quantizes its own input
        reshape: _reshape,
        transpose: lambda self, y: self.unary(
            y, "Permute", {0: ncnn.orders(len(y.shape)).index(tuple(y.attrs["axes"]))}
        ),
        concat: lambda self, y: self.emit(
            "Concat", list(map(self.name, y.inputs)), {0: axis_index(y.attrs["axis"], y)}
        ),
        index: _index,
        pad: _pad,
        pixel_shuffle: _pixel_shuffle,
        norm.batch_norm_inference: _batch_norm,
        norm.scale_shift: lambda self, y: self.unary(y, "Scale", {0: y.shape[0], 1: 1}, *map(self.value, y.inputs[1:])),
        norm.group_norm: _group_norm,
        norm.layer_norm: _layer_norm,
        norm.local_response_norm: _local_response_norm,
    }

    def param_text(self) -> str:
        """A blob may be read once, so a Split follows each one that is needed more often."""
        ends = Line("", "", [self.name(y) for y in self.outputs], [])
        reads = Counter(name for line in [*self.lines, ends] for name in line.inputs)
        copies: dict[str, list[str]] = {}
        lines = []
        for line in [*self.lines, ends]:
            line.inputs = [copies[name].pop(0) if name in copies else name for name in line.inputs]
            lines.append(line)
            for name in line.outputs:
                if reads[name] > 1 or (line.kind == "Input" and name in ends.inputs):
                    copies[name] = [Writer.fresh(self, f"{name}_copy") for _ in range(reads[name])]
                    lines.append(Line("Split", Writer.fresh(self, f"{name}_split"), [name], list(copies[name])))
        renamed = dict(zip(lines.pop().inputs, self.output_names, strict=True))
        for line in lines:
            line.outputs = [renamed.get(name, name) for name in line.outputs]
        return "\n".join(map(str, [ncnn.MAGIC, f"{len(lines)} {sum(len(line.outputs) for line in lines)}", *lines, ""]))


def export_ncnn(model: Model, stem: PathLike) -> None:
    writer = _NcnnWriter.of(model, any_size=True)
    text = writer.param_text()
    param_name, bin_name = ncnn.file_names(stem)
    with atomic_write(param_name) as param, atomic_write(bin_name) as weights:
        param.write(text.encode())
        param.flush()  # so that a full disk stops the export before either file is replaced
        weights.writelines(writer.buffers)
