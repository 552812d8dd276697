"""How tiny-dnn lays out each layer's weights, and reading them from its text format."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tinynet._util.checks import check_int_tuple
from tinynet._util.paths import PathLike, checked_path
from tinynet.inference.interface import Model, network_of
from tinynet.interop.common.untrusted import loading, read_file
from tinynet.interop.tiny_dnn.cells import UnrolledCell
from tinynet.interop.tiny_dnn.quantized import QuantizedLayer
from tinynet.ir.tensor import Array
from tinynet.ir.variable import Variable
from tinynet.layers.base import Call, Layer
from tinynet.layers.convolution import Conv1D, Conv2D
from tinynet.layers.deconvolution import Deconv1D, Deconv2D
from tinynet.layers.elementwise import ScaleShift
from tinynet.layers.linear import Dense
from tinynet.layers.network import Network
from tinynet.layers.normalization import BatchNorm
from tinynet.layers.pooling import AvgPool2D, Subsample2D
from tinynet.layers.shaping import ZeroPad2D
from tinynet.layers.tracing import layer_output
from tinynet.layers.upsampling import AvgUnpool2D
from tinynet.ops.convolution import conv

_TEXT_START = re.compile(rb"(\xef\xbb\xbf)?\s*[-+.\d][-+.\deEinfa\s]*")
_HEAD_BYTES = 64
_MOST_BYTES_PER_VALUE = 64  # tiny-dnn writes up to 25
_SPARE_BYTES = 2**24  # A file that is too long by less than this is read, so that the error can give its count.


class Slot(NamedTuple):
    """An array in a file: the variable that it fills, its length, and how it gets the variable's shape."""

    variable: Variable
    length: int
    arrange: Callable[[Array], Array]


def _as_stored(variable: Variable) -> Slot:
    return Slot(variable, variable.size, lambda values: values.reshape(variable.shape))


def _swapped(variable: Variable) -> Slot:
    """For weights whose first two axes are the other way round in the file."""
    rows, columns, *kernel = variable.shape
    return Slot(variable, variable.size, lambda values: values.reshape(columns, rows, *kernel).swapaxes(0, 1))


def _pooling_slots(layer: Layer, window: int) -> list[Slot]:
    """Pooling saves a weight for each tap of each channel, but uses only the first few, one for each channel."""
    weight, bias = layer.variables.values()
    return [Slot(weight, window * weight.size, lambda values: values[: weight.size]), _as_stored(bias)]


def _window_before(call: Call) -> int | None:
    """The taps of the average pooling or unpooling that a layer follows, perhaps after padding."""
    if call.inputs[0].op is not layer_output:
        return None
    earlier = call.inputs[0].attrs["call"]
    if isinstance(earlier.layer, ZeroPad2D):
        return _window_before(earlier)
    if not isinstance(earlier.layer, AvgPool2D | AvgUnpool2D):
        return None
    height, width = check_int_tuple(earlier.layer.size, 2, "size")
    return width if isinstance(earlier.layer, AvgUnpool2D) and earlier.inputs[0].shape[1] == 1 else height * width


def slots_of(call: Call) -> list[Slot]:
    """The arrays that tiny-dnn's counterpart of a layer saves, in order."""
    layer, variables = call.layer, list(call.layer.variables.values())
    if isinstance(layer, Conv1D | Conv2D | Deconv1D | Deconv2D) and layer.groups > 1:
        raise ValueError(
            f"tiny-dnn has no groups, which {layer.label} has; give it table=tn.ConnectionTable.grouped(...)"
        )
    if isinstance(layer, Conv1D | Conv2D) or (isinstance(layer, QuantizedLayer) and layer.op is conv):
        return list(map(_as_stored, variables))
    if isinstance(layer, Dense | Deconv1D | Deconv2D | UnrolledCell | QuantizedLayer):
        return [_swapped(v) if len(v.shape) > 1 else _as_stored(v) for v in variables]
    if isinstance(layer, Subsample2D):
        return _pooling_slots(layer, math.prod(check_int_tuple(layer.size, 2, "size")))
    if isinstance(layer, ScaleShift) and (window := _window_before(call)):
        return _pooling_slots(layer, window)
    if isinstance(layer, BatchNorm):  # tiny-dnn's has no scale or shift, so those are 1 and 0.
        weight, bias, mean, variance = variables
        fixed = [Slot(weight, 0, lambda _: np.ones(weight.shape)), Slot(bias, 0, lambda _: np.zeros(bias.shape))]
        return [*fixed, _as_stored(mean), _as_stored(variance)]
    if any(part.variables for part in (layer, *layer.sublayers())):
        raise ValueError(
            f"tiny-dnn has no layer like {layer.label}, a {type(layer).__name__}, so it has no weights for it"
        )
    return []


def arranged(slots: Sequence[Slot], arrays: Sequence[Array]) -> dict[Variable, Array]:
    """The value that each slot's array gives its variable."""
    values = {}
    for (variable, length, arrange), array in zip(slots, arrays, strict=True):
        if array.size != length:
            raise ValueError(f"{variable.name} should have {length:,} values, but has {array.size:,}")
        values[variable] = arrange(array).astype(np.float32)
        if not np.isfinite(values[variable]).all():
            raise ValueError(f"{variable.name} holds NaN, infinity or a value beyond float32")
    return values


def _calls_in(network: Network) -> Iterator[Call]:
    for node in network.in_call_order():
        if node.op is layer_output:
            inner = network_of(node.attrs["call"].layer)
            yield from _calls_in(inner) if inner else [node.attrs["call"]]


def is_text_weights(path: PathLike) -> bool:
    """Whether a file starts as a list of numbers does."""
    if not os.path.isfile(path := checked_path(path)):
        return False
    with open(path, "rb") as file:
        return _TEXT_START.fullmatch(file.read(_HEAD_BYTES)) is not None


def read_text_weights(model: Model, path: PathLike) -> dict[Variable, Array]:
    """Share out the numbers that `stream << net` wrote among a model's layers, in the order of their first calls."""
    with loading(path := checked_path(path)):
        first_calls: dict[Layer, Call] = {}
        for call in _calls_in(model.network):
            first_calls.setdefault(call.layer, call)
        by_layer = {layer: slots_of(call) for layer, call in first_calls.items()}
        slots = [slot for layer_slots in by_layer.values() for slot in layer_slots]
        counts = [slot.length for slot in slots]
        text = read_file(path, _MOST_BYTES_PER_VALUE * sum(counts) + _SPARE_BYTES).decode("utf-8-sig", "replace")
        values = np.array(text.split(), np.float64)
        if values.size != sum(counts):
            sizes = (f"{layer.label} {sum(s.length for s in own):,}" for layer, own in by_layer.items() if own)
            raise ValueError(
                f"it has {values.size:,} values, but as a tiny-dnn network this model takes "
                f"{sum(counts):,} ({', '.join(sizes)})"
            )
        return arranged(slots, np.split(values, np.cumsum(counts)[:-1]))
