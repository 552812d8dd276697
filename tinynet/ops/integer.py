"""int8 ops. An int8 tensor goes from `quantize` straight into a linear op with int8 weights, which gives float32.

Such a tensor counts steps from the real value 0, whatever its zero point: real = steps·scale. A zero point therefore
only moves the range of the steps, and padding, biases and graph passes need not know of it.
"""

from tinynet._util.checks import check_bool, check_float, check_int
from tinynet.ir.tensor import Operand, Spec, Tensor, composite, primitive, private_op
from tinynet.ops.pointwise import equal, floor, maximum, minimum, stop_gradient

INT8_MIN, INT8_MAX, UINT8_MAX = -128, 127, 255
_INT32_MAX = 2**31 - 1
# The most products in one sum, which must fit 32 bits even if a kernel offsets its inputs to make them unsigned.
MAX_INT8_TERMS = _INT32_MAX // (UINT8_MAX * INT8_MAX)
SCALE_RANGE = 1e-30, 1e30  # within which a scale and its reciprocal are normal float32 numbers


def byte_range(*, unsigned: bool) -> tuple[int, int]:
    """The least and the greatest value of uint8 or of int8."""
    return (0, UINT8_MAX) if unsigned else (INT8_MIN, INT8_MAX)


def _check_grid(scale: float, zero_point: int, unsigned: bool) -> None:
    check_float(scale, "scale", *SCALE_RANGE)
    low, high = byte_range(unsigned=check_bool(unsigned, "unsigned"))
    if check_int(zero_point, "zero_point", low) > high:
        raise ValueError(f"zero_point must be from {low} to {high}, not {zero_point}")


def step_range(zero_point: int | None) -> tuple[int, int]:
    """The least and the greatest result of `quantize` with this zero point."""
    return (-INT8_MAX, INT8_MAX) if zero_point is None else (INT8_MIN - zero_point, INT8_MAX - zero_point)


@primitive
def quantize(x: Tensor, *, scale: float, zero_point: int | None = None) -> Spec:
    """x·(1/scale) in float32, rounded with ties away from zero and limited to ±127.

    With a `zero_point`, the limits are instead those within which the result plus the zero point is an int8.
    """
    _check_grid(scale, 0 if zero_point is None else zero_point, False)
    if not x.batched:
        raise ValueError("quantize needs a tensor that has a value for each sample")
    return Spec(x.shape, True, "int8")


@private_op
def int8_to_float(weight: Tensor) -> Spec:
    """int8 weights as float32, so that they can be added. A back end evaluates this on the host, when it packs them."""
    if weight.dtype != "int8":
        raise ValueError(f"int8_to_float takes int8 weights, not {weight!r}")
    return Spec(weight.shape, False)


@composite
def note_result_grid(multiplier: Tensor, *, scale: float, zero_point: int) -> Tensor:
    """An int8 layer's multiplier, unchanged, with the uint8 grid to which an export may round the layer's result.

    The note is on a constant, so that it stands between no two ops that a back end fuses.
    """
    _check_grid(scale, zero_point, True)
    return multiplier


def round_to_even(x: Tensor) -> Tensor:
    """Round to the nearest integer, with ties going to the even one."""
    below = floor(x)
    is_odd = below - 2 * floor(below * 0.5)
    return below + (x - below > 0.5) + equal(x - below, 0.5) * is_odd


def to_integers(x: Tensor, scale: Operand, zero_point: Operand, low: int, high: int) -> Tensor:
    """round(x / scale) + zero_point within [low, high]. Gradients pass the rounding (straight through)."""
    steps = x / scale
    rounded = stop_gradient(round_to_even(steps)) + (steps - stop_gradient(steps))
    return minimum(maximum(rounded + zero_point, low), high)


@composite
def quantize_linear(x: Tensor, *, scale: float, zero_point: int, unsigned: bool) -> Tensor:
    """ONNX's QuantizeLinear: round(x / scale) + zero_point within the range of a byte, held as float32."""
    _check_grid(scale, zero_point, unsigned)
    return to_integers(x, scale, zero_point, *byte_range(unsigned=unsigned))


@composite
def dequantize_linear(x: Tensor, *, scale: float, zero_point: int, unsigned: bool) -> Tensor:
    """ONNX's DequantizeLinear: (x − zero_point)·scale, for an `x` that holds the values of bytes."""
    _check_grid(scale, zero_point, unsigned)
    return (x - zero_point) * scale


def signed_zero_point(node: Tensor) -> int:
    """The zero point of a `quantize_linear` or `dequantize_linear` node, if its bytes are shifted to be int8."""
    return int(node.attrs["zero_point"]) + (INT8_MIN if node.attrs["unsigned"] else 0)


def saturates(x: Tensor, scale: float, zero_point: int | None) -> Tensor:
    """1 where `quantize` clips `x` rather than rounds it, and 0 elsewhere."""
    low, high = step_range(zero_point)
    return (x < (low - 0.5) * scale) + (x > (high + 0.5) * scale)
