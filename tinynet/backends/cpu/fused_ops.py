"""The ops that only this back end makes: a linear op with its epilogue, and the packing of int8 channels into words."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.ir.geometry import Geometry
from tinynet.ir.tensor import Spec, Tensor, private_op
from tinynet.ops.integer import step_range
from tinynet.ops.movement import storage
from tinynet.passes.fusion import FusedKernel

Margins: TypeAlias = tuple[tuple[int, int], ...]  # the cells before and after each spatial axis

_UKERNELS = {0: lib.UKERNEL_BROADCAST, 2: lib.UKERNEL_INT16X2, 4: lib.UKERNEL_INT8X4}


class Epilogue(NamedTuple):
    """What a linear op does to its sums while they are still in registers, after the scale and the bias."""

    low: float = -math.inf  # the bounds of a clamp
    high: float = math.inf
    channels_per_word: int = 0  # 2 or 4 to quantize the result for the next int8 op, or 0 to leave floats
    inverse_scale: float = 1.0  # the reciprocal of that quantization's step
    steps: tuple[int, int] = step_range(None)  # its least and greatest integer
    zero: int = 0  # is added to the integers, to make them unsigned

    def fields(self) -> dict[str, Any]:
        """The Epilogue of plan.h. The kernels clamp a quantized result in integer units."""
        low, high = self.low, self.high
        if self.channels_per_word:
            with np.errstate(over="ignore"):
                bounds = np.array([low, high], np.float32) * np.float32(self.inverse_scale)
            low, high = bounds.clip(*self.steps).tolist()
        quantization = {"channels_per_word": self.channels_per_word, "inverse_scale": self.inverse_scale}
        return {"low": low, "high": high, "zero": self.zero} | quantization

    def igemm_fields(self) -> dict[str, Any]:
        """The fields of IgemmArgs that describe this."""
        return {"epilogue": self.fields(), "clamps": (self.low, self.high) != (-math.inf, math.inf)}


NO_EPILOGUE = Epilogue()


class Normalization(NamedTuple):
    """(x − mean)·scale + shift, clamped to `low` and `high`. The last three tensors have a value for each channel."""

    x: Tensor
    mean: Tensor
    scale: Tensor
    shift: Tensor
    low: float = -math.inf
    high: float = math.inf

    @property
    def tensors(self) -> list[Tensor]:
        return [self.x, self.mean, self.scale, self.shift]

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high


class ClampGradient(NamedTuple):
    """The kernel of a ReLU's gradient, which may also sum that, and its product with x − mean, for each channel."""

    kernel: FusedKernel
    result: Tensor
    x: Tensor  # the input of the batch norm before the ReLU or, if there is none, the ReLU's result
    norm: Normalization | None
    plain_sum: Tensor | None
    centred_sum: Tensor | None

    @property
    def sums(self) -> list[Tensor]:
        return [y for y in (self.plain_sum, self.centred_sum) if y is not None]


@private_op
def fused_linear(
    x: Tensor,
    weight: Tensor,
    *vectors: Tensor,
    geometry: Geometry,
    transposed: bool = False,
    input_channels_per_word: int = 0,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Spec:
    """A `gather` or, if `transposed`, a `scatter`, followed by its epilogue.

    `vectors` have a value for each output channel. On floats, they are an optional bias, and then perhaps the slopes of
    a leaky ReLU that precedes the epilogue. On integers, they are a bias, a scale and perhaps the sums to start from;
    `x` and `weight` then hold words of `input_channels_per_word` channels, and the geometry counts the input's words.
    """
    input_shape, output_shape = geometry.wide_shape, geometry.narrow_shape
    if transposed:
        input_shape, output_shape = output_shape, input_shape
    outputs, per_word = output_shape[0], epilogue.channels_per_word or 1
    if x.shape != input_shape or weight.shape != geometry.weight_shape:
        raise ValueError(f"expected {input_shape} and {geometry.weight_shape}, but got {x.shape} and {weight.shape}")
    vector_counts = (2, 3) if input_channels_per_word else (0, 1, 2)
    if len(vectors) not in vector_counts or any(vector.shape != (outputs,) for vector in vectors):
        raise ValueError(f"a bias or scale is missing, or does not have one value for each of {outputs} channels")
    if per_word > 1 and (not input_channels_per_word or outputs % per_word):
        raise ValueError(f"only an integer op can quantize its result, and {outputs} channels must fill whole words")
    return Spec((outputs // per_word, *output_shape[1:]), True)


@private_op
def pack_words(x: Tensor, *, epilogue: Epilogue, padding: Margins = (), neighbours: bool = False) -> Spec:
    """`x` quantized, with several consecutive channels in each 32-bit word. Words are typed as floats.

    `padding` first adds zeros before and after each spatial axis. With `neighbours`, `x` has a single channel, and a
    word holds its own cell and those to the right of it.
    """
    sizes = np.add(x.shape[1:], np.sum(padding, 1)).tolist() if padding else x.shape[1:]
    return Spec((ceil_div(x.shape[0], epilogue.channels_per_word), *sizes), True)


@private_op
def fused_result(source: Tensor, *, index: int, spec: Spec) -> Spec:
    """One of the results of an op that has several. That op's calls write it."""
    return spec


def epilogue_of(linear: Tensor) -> Epilogue:
    """The epilogue of a `fused_linear` or a `pack_words` node."""
    epilogue: Epilogue = linear.attrs["epilogue"]
    return epilogue


def channels_per_word(x: Tensor) -> int:
    """The channels in each word of a tensor, which is 1 for floats."""
    x = storage(x)
    return (epilogue_of(x).channels_per_word if x.op in (fused_linear, pack_words) else 0) or 1


def with_epilogue(linear: Tensor, **changes: Any) -> Tensor:
    """A `fused_linear` node with some fields of its epilogue changed."""
    attrs: dict[str, Any] = linear.attrs | {"epilogue": epilogue_of(linear)._replace(**changes)}
    return fused_linear(*linear.inputs, **attrs)


def ukernel_of(linear: Tensor) -> int:
    """The micro-kernel for the element type of a `fused_linear` node."""
    return int(_UKERNELS[linear.attrs["input_channels_per_word"]])


def is_integer_linear(x: Tensor) -> bool:
    """Whether `x` is a `fused_linear` node on integers."""
    return x.op is fused_linear and x.attrs["input_channels_per_word"] > 0
