"""The import rules: what each of tiny-dnn's layers is in terms of tinynet's.

A rule takes a layer's settings and returns the shapes of its inputs, the count of its weights, and the layers to apply
in turn. tiny-dnn passes flat vectors, so an input is reshaped wherever a layer needs another shape.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from tinynet._util.checks import check_int, check_positive
from tinynet._util.intmath import ceil_div
from tinynet.interop.tiny_dnn.cells import CELLS
from tinynet.interop.tiny_dnn.quantized import QuantizedLayer
from tinynet.ir.tensor import Shape, Tensor
from tinynet.layers.activation import Activation
from tinynet.layers.convolution import Conv2D
from tinynet.layers.deconvolution import Deconv2D
from tinynet.layers.elementwise import Add, Dropout, Power, ScaleShift
from tinynet.layers.linear import Dense
from tinynet.layers.normalization import BatchNorm, L2Norm, LocalResponseNorm
from tinynet.layers.pooling import AvgPool2D, GlobalAvgPool2D, MaxPool2D, Subsample2D
from tinynet.layers.shaping import Concat, Reshape, Slice, ZeroPad1D, ZeroPad2D
from tinynet.layers.table import ConnectionTable
from tinynet.layers.upsampling import AvgUnpool2D
from tinynet.ops.activations import softplus
from tinynet.ops.convolution import conv, deconv, dense
from tinynet.ops.pointwise import where

Settings: TypeAlias = dict[str, Any]
_EXACT_SOFTPLUS_THRESHOLD = 17  # From here on, softplus(x) is x in float32.
_MAX_PORTS = 10_000  # the inputs or outputs of a layer


class Recipe(NamedTuple):
    """The shape of each input, and what to apply in turn, of which the first takes all inputs.

    `kept_axes` is how many leading axes of its shape an input needs; the others may be arranged in any way.
    `weights` bounds the count of values that the layers allocate.
    """

    shapes: Sequence[Shape]
    chain: Sequence[Callable[..., Any]]
    kept_axes: int | None = None
    weights: int = 0


def _natural(shape: Shape) -> Shape:
    """A shape of (1, 1, width) is tiny-dnn's way to write a vector."""
    return shape[2:] if shape[:2] == (1, 1) else shape


def _elementwise(settings: Settings, *chain: Callable[..., Any]) -> Recipe:
    size = settings["in_size"]
    return Recipe([(size,) if isinstance(size, int) else _natural(size)], chain, kept_axes=0)


def _scaled(factor: float) -> list[Power]:
    return [] if factor == 1 else [Power(1, scale=factor)]


def _dense(s: Settings) -> Recipe:
    weights = (s["in_size"] + 1) * s["out_size"]
    return Recipe([(s["in_size"],)], [Dense(s["out_size"], bias=s["has_bias"])], weights=weights)


def _convolution(s: Settings, *, transposed: bool) -> Recipe:
    kernel, stride = (s["window_height"], s["window_width"]), (s["h_stride"], s["w_stride"])
    dilation = s.get("h_dilation", 1), s.get("w_dilation", 1)
    table = None if s["connection_table"] is None else ConnectionTable(s["connection_table"])
    options = {"stride": stride, "bias": s["has_bias"], "table": table}
    if s["pad_type"]:  # "same" puts the larger half before, at any stride
        if any(d > 1 and k > 1 for d, k in zip(dilation, kernel, strict=True)):
            raise ValueError("with dilation and padding::same, tiny-dnn reads outside its input, so it has no result")
        options["padding"] = [(k // 2, (k - 1) // 2) for k in kernel]
    if transposed:
        layer: Any = Deconv2D(s["out_channels"], kernel, output_padding=[n - 1 for n in stride], **options)
    else:
        layer = Conv2D(s["out_channels"], kernel, dilation=dilation, **options)
    return Recipe([s["in_size"]], [layer], weights=(s["in_size"][0] * math.prod(kernel) + 1) * s["out_channels"])


def _quantized_dense(s: Settings) -> Recipe:
    layer = QuantizedLayer(dense, (s["out_size"], s["in_size"]), has_bias=s["has_bias"])
    return _dense(s)._replace(chain=[layer])


def _quantized_convolution(s: Settings, *, transposed: bool) -> Recipe:
    """The padding is a layer of its own, because the ranges include the cells that it adds or crops."""
    recipe, channels = _convolution(s, transposed=transposed), (s["out_channels"], s["in_size"][0])
    plain: Any = recipe.chain[0]
    options = {"has_bias": s["has_bias"], "stride": plain.stride, "table": plain.table and plain.table.rows}
    pads = [(k // 2, (k - 1) // 2) for k in plain.kernel] if s["pad_type"] else []
    if not transposed:
        layer = QuantizedLayer(conv, (*channels, *plain.kernel), **options)
        return recipe._replace(chain=[ZeroPad2D(pads), layer] if pads else [layer])
    layer = QuantizedLayer(deconv, (*channels[::-1], *plain.kernel), output_padding=plain.output_padding, **options)
    crops = [Slice(before, -after or None, axis=axis) for axis, (before, after) in enumerate(pads, 1)]
    return recipe._replace(chain=[layer, *crops])


def _pooling_axes(s: Settings) -> tuple[Shape, Shape, Shape]:
    """For the rows and the columns: the window, the stride, and the count of outputs."""
    size, stride = (s["pool_size_y"], s["pool_size_x"]), (s["stride_y"], s["stride_x"])
    counts = []
    for length, window, step in zip(s["in_size"][1:], size, stride, strict=True):
        starts = length if s["pad_type"] else length - window + 1
        rounded_up = check_int(starts, "the count of windows") + check_int(step, "the stride") - 1
        counts.append(ceil_div(rounded_up, step) if s["ceil_mode"] else rounded_up // step)
    return size, stride, tuple(counts)


def _max_pooling(s: Settings) -> Recipe:
    size, stride, counts = _pooling_axes(s)
    axes = zip(s["in_size"][1:], size, stride, counts, strict=True)
    padding = [(0, max((count - 1) * step + window - length, 0)) for length, window, step, count in axes]
    return Recipe(
        [s["in_size"]], [MaxPool2D(size, stride=stride, padding=padding if any(map(sum, padding)) else "valid")]
    )


def _average_pooling(s: Settings) -> Recipe:
    """tiny-dnn leaves out each window that crosses the edge, so that its cell of the output is only the bias."""
    size, stride, counts = _pooling_axes(s)
    axes = zip(s["in_size"][1:], size, stride, counts, strict=True)
    empty = [(0, count - ((length - window) // step + 1)) for length, window, step, count in axes]
    chain = [AvgPool2D(size, stride=stride), ZeroPad2D(empty), ScaleShift()]
    weights = 2 * s["in_size"][0]
    return Recipe(
        [s["in_size"]], chain if any(map(sum, empty)) else [Subsample2D(size, stride=stride)], weights=weights
    )


def _average_unpooling(s: Settings) -> Recipe:
    chain = [AvgUnpool2D(s["pool_size"], stride=s["stride"]), ScaleShift()]
    return Recipe([s["in_size"]], chain, weights=2 * s["in_size"][0])


def _max_unpooling(s: Settings) -> Recipe:
    """tiny-dnn never records where the maxima were. Its layer passes on the first value, among zeros."""
    channels, *sizes = s["in_size"]
    shape = (channels, *(length * s["stride"] + s["unpool_size"] - 1 for length in sizes))
    chain = [Reshape((1, -1)), Slice(0, 1, axis=1), ZeroPad1D((0, math.prod(shape) - 1)), Reshape(shape)]
    return Recipe([s["in_size"]], chain, kept_axes=0)


def _per_channel(s: Settings, *chain: Callable[..., Any], weights: int = 0) -> Recipe:
    channels, cells = s["in_channels"], s["in_spatial_size"]
    return Recipe([(channels, cells) if cells != 1 else (channels,)], chain, kept_axes=1, weights=weights)


def _local_response_norm(s: Settings) -> Recipe:
    if s["region"]:
        raise ValueError("tiny-dnn does not implement norm_region::within_channels, so it has no result")
    layer = LocalResponseNorm(s["size"], alpha=s["alpha"], beta=s["beta"])
    # An even window reaches further forward in tiny-dnn, and further back in tinynet.
    return Recipe([s["in_shape"]], [layer] if s["size"] % 2 else [Slice(step=-1), layer, Slice(step=-1)])


def _concat(s: Settings) -> Recipe:
    shapes = s["in_size"]
    if len({height * width for _, height, width in shapes}) != 1:
        raise ValueError(f"its inputs must have channels of one size, but they are {shapes[:10]}")
    return Recipe([(depth, *shapes[0][1:]) for depth, _, _ in shapes], [Concat()])


def _slice(s: Settings) -> Recipe:
    if not s["slice_type"]:
        raise ValueError("slice_samples divides a batch among branches, but a tinynet model treats all samples alike")
    count = check_int(s["num_outputs"], "num_outputs")
    if count > min(s["in_size"][0], _MAX_PORTS):
        raise ValueError(f"it cannot cut {s['in_size'][0]} channels into {count} parts")
    share = s["in_size"][0] // count
    parts = [Slice(n * share, (n + 1) * share if n + 1 < count else None) for n in range(count)]
    return Recipe([s["in_size"]], [lambda x: tuple(part(x) for part in parts)])


def _add(s: Settings) -> Recipe:
    if check_int(s["num_args"], "num_args") > _MAX_PORTS:
        raise ValueError(f"it has {s['num_args']:,} inputs, over the limit of {_MAX_PORTS:,}")
    return Recipe([(s["dim"],)] * s["num_args"], [Add()] if s["num_args"] > 1 else [], kept_axes=0)


def _softplus(s: Settings) -> Recipe:
    beta, threshold = s["beta"], s["threshold"]
    if not beta:
        raise ValueError("its beta is 0, by which it would divide")
    if beta == 1 and threshold >= _EXACT_SOFTPLUS_THRESHOLD:
        return _elementwise(s, Activation("softplus"))

    def formula(x: Tensor) -> Tensor:
        return where(x * beta > threshold, x, softplus(x * beta) * (1 / beta))

    return _elementwise(s, formula)


def _recurrent(s: Settings) -> Recipe:
    kind, cell = s["cell"]
    layer = CELLS[kind](check_int(cell["out_size"], "out_size"), has_bias=cell["has_bias"])
    weights = len(layer.parameter_names(has_bias=True)) * cell["out_size"] * max(cell["in_size"], cell["out_size"])
    return Recipe([(cell["in_size"],)], [layer], weights=weights)


def _named_activation(name: str, s: Settings) -> Recipe:
    return _elementwise(s, Activation(name))


RULES: dict[str, Callable[[Settings], Recipe]] = {
    "input": lambda s: Recipe([_natural(s["shape"])], []),
    "fully_connected": _dense,
    "conv": partial(_convolution, transposed=False),
    "deconv": partial(_convolution, transposed=True),
    "q_fully_connected": _quantized_dense,
    "q_conv": partial(_quantized_convolution, transposed=False),
    "q_deconv": partial(_quantized_convolution, transposed=True),
    "avepool": _average_pooling,
    "maxpool": _max_pooling,
    "aveunpool": _average_unpooling,
    "maxunpool": _max_unpooling,
    "global_average_pooling": lambda s: Recipe([s["in_shape"]], [GlobalAvgPool2D()]),
    "batchnorm": lambda s: _per_channel(
        s, BatchNorm(eps=s["epsilon"], momentum=1 - s["momentum"]), weights=4 * s["in_channels"]
    ),
    "l2norm": lambda s: _per_channel(
        s, L2Norm(eps=math.sqrt(check_positive(s["epsilon"], "epsilon"))), *_scaled(s["scale"])
    ),
    "lrn": _local_response_norm,
    "dropout": lambda s: _elementwise(s, Dropout(s["dropout_rate"])),
    "linear": lambda s: _elementwise(s, lambda x: x * s["scale"] + s["bias"]),
    "power": lambda s: _elementwise(s, Power(s["factor"], scale=s["scale"])),
    "zero_pad": lambda s: Recipe([s["in_size"]], [ZeroPad2D((s["h_pad_size"], s["w_pad_size"]))]),
    "elementwise_add": _add,
    "concat": _concat,
    "slice": _slice,
    "recurrent_layer": _recurrent,
    **{name: partial(_named_activation, name) for name in ("sigmoid", "asinh", "tanh", "relu", "softsign")},
    "softmax": lambda s: Recipe([(math.prod(s["in_size"]),)], [Activation("softmax")]),
    "tanh_scaled": lambda s: _elementwise(s, *_scaled(2), Activation("sigmoid")),
    "leaky_relu": lambda s: _elementwise(s, Activation("leaky_relu", slope=s["epsilon"])),
    "elu": lambda s: _elementwise(s, Activation("elu", alpha=s["alpha"])),
    "selu": lambda s: _elementwise(s, Activation("elu", alpha=s["alpha"]), *_scaled(s["lambda"])),
    "softplus": _softplus,
}
