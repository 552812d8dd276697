"""The shape of an op's result as symbolic sizes, from those of its inputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tinynet._util.checks import check_int_tuple
from tinynet.interop.common.imported_graph import call_layer
from tinynet.interop.onnx.symbolic import Dim, Dims, Size, apply, leaves_of, unknown, value_of
from tinynet.ir.geometry import SAME, check_padding, window_extent
from tinynet.ir.tensor import Tensor
from tinynet.layers.embedding import Embedding
from tinynet.ops.movement import axis_index
from tinynet.ops.pointwise import POINTWISE, tensor_power
from tinynet.ops.reductions import resolve_axes

# A rule takes the node, the settings of its op, which may be symbolic, and the sizes of its inputs.
ShapeRule: TypeAlias = Callable[..., Sequence[Dim]]
Settings: TypeAlias = Mapping[str, Any]


def broadcast_sizes(*shapes: Sequence[Dim]) -> Dims:
    """NumPy's broadcasting, for shapes that are known to fit together."""

    def broadcast(sizes: list[Dim]) -> Dim:
        largest = max(map(value_of, sizes))
        candidates = [size for size in sizes if value_of(size) == largest]
        if largest > 1:
            return min(candidates, key=lambda size: isinstance(size, Size))
        symbolic = list(dict.fromkeys(size for size in candidates if isinstance(size, Size)))
        return apply("maximum", *symbolic) if len(symbolic) > 1 else next(iter(symbolic), largest)

    rank = max(map(len, shapes))
    return tuple(broadcast([shape[axis] for shape in shapes if len(shape) >= -axis]) for axis in range(-rank, 0))


def slice_length(size: Dim, start: Any, stop: Any, step: Any) -> Any:
    if start is None and stop is None and step in (None, 1, -1):
        return size
    return apply("slice_length", size, start, stop, step)


def _window(node: Tensor, settings: Settings, x: Dims, *weights: Dims) -> Sequence[Dim]:
    """A convolution or pooling gives (size + padding − extent) // stride + 1 cells, and "same" ⌈size / stride⌉."""
    rank = len(x) - 1
    kernel = node.inputs[1].shape[2:] if weights else check_int_tuple(settings["size"], rank, "size")
    strides = check_int_tuple(settings["stride"] or kernel, rank, "stride")
    dilations = check_int_tuple(settings.get("dilation", 1), rank, "dilation")
    padding, sizes = check_padding(settings["padding"], rank), []
    for axis, (size, stride) in enumerate(zip(x[1:], strides, strict=True)):
        margin = 0 if isinstance(padding, str) else sum(padding[axis])
        lost = 1 if padding in SAME else window_extent(kernel[axis], dilations[axis]) - margin
        sizes.append((size + (stride - lost)) // stride)
    return node.shape[0] if weights else x[0], *sizes


def _enlarged(name: str) -> ShapeRule:
    """The rule of an op that multiplies each spatial size by the setting `name`, and then adds a fixed margin."""

    def rule(node: Tensor, settings: Settings, x: Dims, *weights: Dims) -> Sequence[Dim]:
        axes = zip(x[1:], check_int_tuple(settings[name], len(x) - 1, name), node.shape[1:], strict=True)
        channels = x[0] if node.op.name.startswith("upsample") else node.shape[0]
        return channels, *(size * factor + (new - value_of(size) * factor) for size, factor, new in axes)

    return rule


def _reduction(node: Tensor, settings: Settings, x: Dims) -> Sequence[Dim]:
    axes = resolve_axes(node.inputs[0], settings["axis"])
    return [1 if axis in axes else size for axis, size in enumerate(x) if settings["keepdims"] or axis not in axes]


def _index(node: Tensor, settings: Settings, x: Dims) -> Sequence[Dim]:
    items = settings["items"]
    sliced = [slice_length(size, *item) for size, item in zip(x, items, strict=False) if isinstance(item, tuple)]
    return *sliced, *x[len(items) :]


def _expand_dims(node: Tensor, settings: Settings, x: Dims) -> Sequence[Dim]:
    sizes = iter(x)
    return [1 if axis in settings["axes"] else next(sizes) for axis in range(len(node.shape))]


def _concat(node: Tensor, settings: Settings, *parts: Dims) -> Sequence[Dim]:
    joined = axis_index(settings["axis"], node)
    return [sum(sizes) if axis == joined else sizes[0] for axis, sizes in enumerate(zip(*parts, strict=True))]


def _reshape(node: Tensor, settings: Settings, x: Dims) -> Sequence[Dim]:
    known = math.prod(size for size in settings["shape"] if size != -1)
    return [math.prod(x) // known if size == -1 else size for size in settings["shape"]]


def _take(node: Tensor, settings: Settings, x: Dims, indices: Dims) -> Sequence[Dim]:
    axis = axis_index(settings["axis"], node.inputs[0])
    return *x[:axis], *indices, *x[axis + 1 :]


def _interpolate(node: Tensor, settings: Settings, x: Dims) -> Sequence[Dim]:
    def scaled(size: Dim, scale: Any) -> Any:
        return size if scale is None else apply("truncate", apply("float32", apply("multiply", size, scale)))

    axes = zip(x, settings["sizes"], settings["scales"], strict=True)
    return [scaled(old, scale) if new is None else new for old, new, scale in axes]


def _layer(node: Tensor, settings: Settings, x: Dims, *others: Dims) -> Sequence[Dim]:
    """An embedding puts its features before the ids. A recurrent layer gives features, at each step or at the last."""
    return node.shape[0], *(x if isinstance(settings["layer"], Embedding) else x[1 : len(node.shape)])


def _padded(node: Tensor, settings: Settings, x: Dims) -> Sequence[Dim]:
    return [size + before + after for size, (before, after) in zip(x, settings["widths"], strict=True)]


# By the name of the op, or of what `with_sizes` applies.
_RULES: dict[str, ShapeRule] = {
    **dict.fromkeys((op.name for op in (*POINTWISE, tensor_power)), lambda node, settings, *xs: broadcast_sizes(*xs)),
    **dict.fromkeys(("conv", "max_pool", "avg_pool"), _window),
    **dict.fromkeys(("upsample", "upsample_linear", "pixel_shuffle"), _enlarged("scale")),
    **dict.fromkeys(("sum", "mean", "max", "min", "logsumexp", "argmax"), _reduction),
    **dict.fromkeys(("pad", "pad_with_copies"), _padded),
    **dict.fromkeys(("constant", "dense", "add_numbers"), lambda node, *_: node.shape),
    "deconv": _enlarged("stride"),
    "transpose": lambda node, settings, x: [x[axis] for axis in settings["axes"]],
    "broadcast": lambda node, settings, x: broadcast_sizes(x, settings["shape"]),
    "matmul": lambda node, settings, a, b: (*broadcast_sizes(a[:-2], b[:-2]), a[-2], b[-1]),
    "add_positions": lambda node, settings, x: broadcast_sizes(x, [settings["count"]]),
    "step_mask": lambda node, settings, x, valid: x[-1:],
    "index": _index,
    "expand_dims": _expand_dims,
    "concat": _concat,
    "reshape": _reshape,
    "take": _take,
    "interpolate": _interpolate,
    call_layer.name: _layer,
}


def infer_sizes(node: Tensor, op: str, settings: Settings, inputs: Sequence[Dims]) -> Dims:
    """The sizes of `node`, which applies `op` with `settings` to tensors of the sizes `inputs`."""
    if op in _RULES:
        return tuple(_RULES[op](node, settings, *inputs))
    if inputs and node.shape == node.inputs[0].shape:  # activations, norms and the like
        return inputs[0]
    sources = leaves_of(size for sizes in inputs for size in sizes)
    return tuple(unknown(size, sources) for size in node.shape)
