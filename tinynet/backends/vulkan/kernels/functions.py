"""Each pointwise op on one value. No function relies on a driver keeping infinities or NaN through its own math."""

import math
from collections.abc import Callable

from tinynet.backends.vulkan import ops
from tinynet.backends.vulkan.spirv.elements import is_finite, is_nan
from tinynet.backends.vulkan.spirv.opcodes import Glsl, Op
from tinynet.backends.vulkan.spirv.values import BOOL, F32, U32, Value, f32, glsl, multiply_add, select, u32
from tinynet.ir import tensor
from tinynet.ops import pointwise

_LARGEST_EXPONENT = 88.0  # exp() of it is finite
_LOG_SERIES = [2 / 11, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0]  # 2·atanh(s)/s in s², highest power first
_LOG_SERIES_RANGE = 0.375
_TANH_SERIES = [62 / 2835, -17 / 315, 2 / 15, -1 / 3]  # (tanh(x) − x)/x³ in x²
_TANH_SERIES_RANGE = 0.3
_SINE_SERIES = [1 / 362880, -1 / 5040, 1 / 120, -1 / 6]  # (sin(x) − x)/x³ in x²
_COSINE_SERIES = [-1 / 3628800, 1 / 40320, -1 / 720, 1 / 24, -1 / 2, 1.0]  # cos(x) in x²
# 1/2π in words of 32 bits. The first word lies before the point.
_INVERSE_TURN_WORDS = [0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410]
_INFINITY, _MINUS_INFINITY, _NAN = 0x7F800000, 0xFF800000, 0x7FC00000
_MAGNITUDE = 0x7FFFFFFF  # all the bits of a float but its sign
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_FLOAT16_EXPONENT = 14  # scaled magnitudes stay below twice this power of two; float16 ends at 65,504


def _is_number(x: Value) -> bool:
    """Whether it is a constant other than NaN."""
    return x.op == Op.CONSTANT and (x.args[0] & _MAGNITUDE) <= _INFINITY


def maximum(a: Value, b: Value) -> Value:
    """NaN wins, as in NumPy, so that it reaches the check for finite values."""
    if b.op == Op.CONSTANT and b.args == (0,):  # as signed integers, all negative numbers lie below all NaNs
        return select(Value(BOOL, Op.S_LESS_THAN, a.bitcast(U32), u32(_MINUS_INFINITY + 1)), b, a)
    chosen = select((a > b) | is_nan(a), a, b)
    return chosen if _is_number(b) else select(is_nan(b), b, chosen)


def minimum(a: Value, b: Value) -> Value:
    chosen = select((a < b) | is_nan(a), a, b)
    return chosen if _is_number(b) else select(is_nan(b), b, chosen)


def _horner(x: Value, coefficients: list[float]) -> Value:
    total = f32(coefficients[0])
    for coefficient in coefficients[1:]:
        total = multiply_add(total, x, coefficient)
    return total


def _logarithm(whole: Value, part: Value) -> Value:
    """log(whole), where part = whole − 1. Vulkan's own is undefined up to 0, and near 1 only absolutely accurate."""
    s = part / (part + 2)
    near = s * _horner(s * s, _LOG_SERIES)
    usual = select(glsl(Glsl.ABS, part) < _LOG_SERIES_RANGE, near, glsl(Glsl.LOG, whole))
    special = select(whole.equals(0), u32(_MINUS_INFINITY), select(whole < 0, u32(_NAN), whole.bitcast(U32)))
    return select((whole > 0) & is_finite(whole), usual.bitcast(U32), special).bitcast(F32)


def _finite_exp(x: Value) -> Value:
    return glsl(Glsl.EXP, minimum(x, f32(_LARGEST_EXPONENT)))


def _tanh(x: Value) -> Value:
    square = x * x
    near = multiply_add(x * square, _horner(square, _TANH_SERIES), x)
    return select(square < _TANH_SERIES_RANGE**2, near, 1 - 2 / (_finite_exp(x * 2) + 1))


def _turns(x: Value) -> Value:
    """The fraction of a turn in the angle |x| ≥ 1/2, in 32-bit fixed point (Payne and Hanek's reduction).

    With |x| = m·2^e for a whole m, the bits of 2^e/2π before the point only add whole turns. The next 64 suffice.
    """
    bits, leading_one = x.bitcast(U32), 1 << _MANTISSA_BITS
    mantissa = (bits & (leading_one - 1)) | leading_one
    first_bit = (bits >> _MANTISSA_BITS & 0xFF) + (32 - _EXPONENT_BIAS - _MANTISSA_BITS)
    word, shift = first_bit >> 5, first_bit & 31
    words = [u32(0)] * 3
    for start in range(len(_INVERSE_TURN_WORDS) - 2):
        words = [select(word.equals(start), u32(_INVERSE_TURN_WORDS[start + i]), words[i]) for i in range(3)]
    # A shift by 32 is undefined, so the shift to the right is made in two parts.
    high, low = ((words[i] << shift) | (words[i + 1] >> 1 >> (31 - shift)) for i in range(2))
    # The upper word of mantissa·low is summed from parts whose products fit 32 bits.
    upper, lower = mantissa >> 12, mantissa & 0xFFF
    return mantissa * high + (upper * (low >> 12) >> 8) + (upper * (low & 0xFFF) >> 20) + (lower * (low >> 12) >> 20)


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns·π/2). Vulkan's own sine need only be within 2⁻¹¹, and only up to ±π."""
    turns = select(x < 0, 0 - _turns(x), _turns(x))
    is_small = glsl(Glsl.ABS, x) < math.pi / 4
    nearest_quadrant = select(is_small, u32(0), (turns + 2**29) >> 30)
    r = select(is_small, x, Value(F32, Op.CONVERT_S_TO_F, turns - (nearest_quadrant << 30)) * (math.tau / 2**32))
    square, quadrant = r * r, nearest_quadrant + quarter_turns
    sine = multiply_add(r * square, _horner(square, _SINE_SERIES), r)
    y = select((quadrant & 1).equals(0), sine, _horner(square, _COSINE_SERIES))
    sign = (quadrant >> 1) << 31  # set in the second half of a turn
    return select(is_finite(x), y.bitcast(U32) ^ sign, _NAN).bitcast(F32)


def _float16_scale(largest: Value) -> Value:
    exponent = glsl(Glsl.U_MAX, largest.bitcast(U32) >> _MANTISSA_BITS & 0xFF, _FLOAT16_EXPONENT + 1)
    return ((2 * _EXPONENT_BIAS + _FLOAT16_EXPONENT - exponent) << _MANTISSA_BITS).bitcast(F32)


def quantized(steps: Value, low: int, high: int) -> Value:
    """The nearest integer from `low` to `high`, with ties away from zero. Adding a half would round twice."""
    steps = glsl(Glsl.CLAMP, steps, low, high)
    whole = glsl(Glsl.TRUNC, steps)
    return Value(U32, Op.CONVERT_F_TO_S, whole) + Value(U32, Op.CONVERT_F_TO_S, (steps - whole) * 2)


def _mixed(bits: Value) -> Value:
    bits = (bits ^ bits >> 16) * 0x7FEB352D
    bits = (bits ^ bits >> 15) * 0x846CA68B
    return bits ^ bits >> 16


def uniform_hash(stream: Value, step: Value, salt: int, position: Value) -> Value:
    """The `hashed` op, as backends/reference.py defines it."""
    key = _mixed(_mixed(_mixed(Value(U32, Op.CONVERT_F_TO_U, stream)) + Value(U32, Op.CONVERT_F_TO_U, step)) + salt)
    return (Value(F32, Op.CONVERT_U_TO_F, _mixed(_mixed(position) ^ key) >> 9) + 0.5) * 2.0**-_MANTISSA_BITS


FUNCTIONS: dict[tensor.Op[...], Callable[..., Value]] = {
    pointwise.add: lambda a, b: a + b,
    pointwise.subtract: lambda a, b: a - b,
    pointwise.multiply: lambda a, b: a * b,
    pointwise.divide: lambda a, b: a / b,
    pointwise.maximum: maximum,
    pointwise.minimum: minimum,
    pointwise.greater: lambda a, b: select(a > b, f32(1), 0),
    pointwise.equal: lambda a, b: select(a.equals(b), f32(1), 0),
    pointwise.where: lambda condition, a, b: select(condition > 0, a, b),
    pointwise.abs_: lambda x: glsl(Glsl.ABS, x),
    pointwise.floor: lambda x: glsl(Glsl.FLOOR, x),
    pointwise.sqrt: lambda x: glsl(Glsl.SQRT, x),
    pointwise.exp: lambda x: glsl(Glsl.EXP, x),
    pointwise.log: lambda x: _logarithm(x, x - 1),
    pointwise.log1p: lambda x: _logarithm(x + 1, x),
    pointwise.sin: lambda x: _sine(x, quarter_turns=0),
    pointwise.cos: lambda x: _sine(x, quarter_turns=1),
    pointwise.tanh: _tanh,
    pointwise.sigmoid: lambda x: 1 / (_finite_exp(x * -1) + 1),
    pointwise.broadcast: lambda x: x,
    ops.copy: lambda x: x,
    ops.pack_weight: lambda weight: weight,
    ops.check_finite: lambda x: x,
    ops.mask_weight: lambda weight, connected: select(connected > 0, weight, 0),
    ops.float16_scale: _float16_scale,
}
