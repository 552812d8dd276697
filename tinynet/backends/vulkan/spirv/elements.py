"""The formats of numbers in memory, and how they are packed into 32-bit words."""

from collections.abc import Sequence
from enum import Enum

from tinynet.backends.vulkan.spirv.opcodes import Glsl, Op
from tinynet.backends.vulkan.spirv.values import F32, U32, Type, Value, glsl, multiply_add, u32, vector, vector_type

_INFINITY_TIMES_TWO = 0xFF000000  # the bits of infinity, shifted left to drop the sign
_UPPER_HALF, _SIGN_AND_EXPONENT = 0xFFFF0000, 0xFF800000
_HALF_BFLOAT16_STEP = 2.0**-8


class Element(Enum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    BFLOAT16_PAIR = "bfloat16 pair"  # a rounded value in the upper half, and what the rounding left in the lower
    FLOAT16 = "float16"
    INT32 = "int32"
    INT8 = "int8"
    UINT8 = "uint8"  # of data that stays on the device; it is only ever loaded, as a float

    def __init__(self, name: str) -> None:
        self.per_word = 4 if name.endswith("8") else 2 if name.endswith("16") else 1
        self.register: Type = U32 if name.startswith("int") else F32  # what it is widened to

    __hash__ = object.__hash__  # quicker than Enum's own, and as good for singletons


def is_nan(x: Value) -> Value:
    """Tests the bits, as drivers may assume that floats are finite."""
    return (x.bitcast(U32) << 1) > _INFINITY_TIMES_TWO


def is_finite(x: Value) -> Value:
    return (x.bitcast(U32) << 1) < _INFINITY_TIMES_TWO


def unpack(word: Value, place: int | Value, element: Element) -> Value:
    """The element at a place in a word, counted from the low end."""
    if element is Element.BFLOAT16_PAIR:
        high, low = unpack(word, 1, Element.BFLOAT16), unpack(word, 0, Element.BFLOAT16)
        value = high + low
        value.parts = high, low
        return value
    if element.per_word == 1:
        return word.bitcast(element.register)
    if isinstance(place, Value):
        return unpack(word >> (place * (32 // element.per_word)), 0, element)
    if element is Element.FLOAT16:
        return glsl(Glsl.UNPACK_HALF, word, type=vector_type(F32, 2))[place]
    if element is Element.UINT8:
        return Value(F32, Op.CONVERT_U_TO_F, (word >> (8 * place)) & 0xFF)
    if element is Element.BFLOAT16:
        value = (word & _UPPER_HALF if place else word << 16).bitcast(F32)
    else:
        value = Value(U32, Op.SHIFT_RIGHT_ARITHMETIC, word << (24 - 8 * place), u32(24))
    value.unpacked_from = word, place
    return value


def to_bfloat16(x: Value) -> Value:
    """The nearest bfloat16, with ties away from zero. A driver's own conversion may truncate, which biases sums."""
    if x.unpacked_from:
        return x
    power_of_two = (x.bitcast(U32) & _SIGN_AND_EXPONENT).bitcast(F32)
    return unpack(multiply_add(power_of_two, _HALF_BFLOAT16_STEP, x).bitcast(U32), 1, Element.BFLOAT16)


def split(values: Sequence[Value], element: Element) -> tuple[list[Value], list[Value]]:
    """An even number of values, each as the sum of a 16-bit value and a small rest."""
    if all(value.parts for value in values):
        high, low = zip(*(value.parts for value in values), strict=True)
        return list(high), list(low)
    if element is Element.BFLOAT16:
        rounded = list(map(to_bfloat16, values))
    else:
        words = [pack(values[i : i + 2], element) for i in range(0, len(values), 2)]
        rounded = [unpack(word, place, element) for word in words for place in range(2)]
    return rounded, [value - part for value, part in zip(values, rounded, strict=True)]


def pack(values: Sequence[Value], element: Element) -> Value:
    """One word of `element.per_word` values. Values that came from one word go back without being converted."""
    if element is Element.BFLOAT16_PAIR:
        (high,), (low,) = split(values, Element.BFLOAT16)
        return pack([low, high], Element.BFLOAT16)
    if element.per_word == 1:
        return values[0].bitcast(U32)
    if element is Element.FLOAT16:
        return glsl(Glsl.PACK_HALF, vector(*values), type=U32)
    origin = values[0].unpacked_from
    if origin and all(value.unpacked_from == (origin[0], place) for place, value in enumerate(values)):
        return origin[0]
    if element is Element.INT8:
        a, b, c, d = values
        return a & 0xFF | (b & 0xFF) << 8 | (c & 0xFF) << 16 | d << 24
    return to_bfloat16(values[0]).bitcast(U32) >> 16 | to_bfloat16(values[1]).bitcast(U32)


def as_stored(value: Value, element: Element) -> Value:
    """The value that a load gives after this one was stored."""
    if element is Element.BFLOAT16_PAIR:
        return unpack(pack([value], element), 0, element)
    return to_bfloat16(value) if element is Element.BFLOAT16 else value
