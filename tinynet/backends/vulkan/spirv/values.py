"""Types, and the values that a shader computes.

A `Value` is a node of an expression. Nothing is written into a shader until a store or a branch needs the value, so
unused results cost nothing, and arithmetic lands beside its use however early the loads that feed it were issued.
"""

from __future__ import annotations

import functools
import struct
from typing import Any, TypeAlias

from tinynet.backends.vulkan.spirv import opcodes
from tinynet.backends.vulkan.spirv.opcodes import Capability, Glsl, Op, StorageClass

WORD_MASK = 2**32 - 1
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the smallest number that rounds to infinity


class Type:
    """A type's opcode and operands: literals, types and constants. Equal types are one object."""

    __slots__ = ("capabilities", "op", "operands")

    def __init__(self, op: int, *operands: Any, capabilities: tuple[Capability, ...] = ()) -> None:
        self.op, self.operands, self.capabilities = op, operands, capabilities


BOOL = Type(Op.TYPE_BOOL)
U32 = Type(Op.TYPE_INT, 32, 0)  # also holds signed integers: each instruction says how it reads the bits
I32 = Type(Op.TYPE_INT, 32, 1)
U16 = Type(Op.TYPE_INT, 16, 0, capabilities=(opcodes.INT16,))
U8 = Type(Op.TYPE_INT, 8, 0, capabilities=(opcodes.INT8,))
I8 = Type(Op.TYPE_INT, 8, 1, capabilities=(opcodes.INT8,))
F32 = Type(Op.TYPE_FLOAT, 32)
F16 = Type(Op.TYPE_FLOAT, 16, capabilities=(opcodes.FLOAT16,))
BF16 = Type(Op.TYPE_FLOAT, 16, 0, capabilities=(opcodes.BFLOAT16,))


@functools.cache
def vector_type(element: Type, width: int) -> Type:
    return element if width == 1 else Type(Op.TYPE_VECTOR, element, width)


@functools.cache
def pointer_type(storage: StorageClass, target: Type) -> Type:
    return Type(Op.TYPE_POINTER, int(storage), target)


Operand: TypeAlias = "Value | float"


class Value:
    """The result of an instruction on `args`, which are literals, values or indices.

    Operators mean float arithmetic on F32 values, wrapping integer arithmetic on U32 values and logic on BOOL values.
    """

    __slots__ = ("args", "op", "parts", "type", "unpacked_from")

    def __init__(self, type: Type, op: int, *args: Any) -> None:
        self.type, self.op, self.args = type, op, args
        self.unpacked_from: tuple[Value, int] | None = None  # the word, and the place in it, of a narrow element
        self.parts: tuple[Value, Value] | None = None  # the two bfloat16 values whose sum it was loaded as

    def like(self, other: Operand) -> Value:
        if isinstance(other, Value):
            return other
        return f32(other) if self.type is F32 else u32(int(other))

    def _binary(self, of_floats: int, of_integers: int, other: Operand) -> Value:
        return Value(self.type, of_floats if self.type is F32 else of_integers, self, self.like(other))

    def __add__(self, other: Operand) -> Value:
        return self._binary(Op.F_ADD, Op.I_ADD, other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary(Op.F_SUB, Op.I_SUB, other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self._binary(Op.F_MUL, Op.I_MUL, other)

    def __truediv__(self, other: Operand) -> Value:
        return Value(F32, Op.F_DIV, self, self.like(other))

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __lt__(self, other: Operand) -> Value:
        return Value(BOOL, Op.F_ORD_LESS_THAN if self.type is F32 else Op.U_LESS_THAN, self, self.like(other))

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def equals(self, other: Operand) -> Value:
        return Value(BOOL, Op.F_ORD_EQUAL if self.type is F32 else Op.I_EQUAL, self, self.like(other))

    def __and__(self, other: Operand) -> Value:
        if self.type is not BOOL:
            return Value(U32, Op.BITWISE_AND, self, self.like(other))
        if self is TRUE or other is FALSE:
            return self.like(other)
        return self if self is FALSE or other is TRUE else Value(BOOL, Op.LOGICAL_AND, self, other)

    def __or__(self, other: Operand) -> Value:
        if self.type is not BOOL:
            return Value(U32, Op.BITWISE_OR, self, self.like(other))
        if self is FALSE or other is TRUE:
            return self.like(other)
        return self if self is TRUE or other is FALSE else Value(BOOL, Op.LOGICAL_OR, self, other)

    def __invert__(self) -> Value:
        return FALSE if self is TRUE else TRUE if self is FALSE else Value(BOOL, Op.LOGICAL_NOT, self)

    def __xor__(self, other: Operand) -> Value:
        return Value(U32, Op.BITWISE_XOR, self, self.like(other))

    def __lshift__(self, other: Operand) -> Value:
        return Value(U32, Op.SHIFT_LEFT_LOGICAL, self, self.like(other))

    def __rshift__(self, other: Operand) -> Value:
        return Value(U32, Op.SHIFT_RIGHT_LOGICAL, self, self.like(other))

    def __getitem__(self, component: int) -> Value:
        if self.type.op != Op.TYPE_VECTOR:
            return self
        return Value(self.type.operands[0], Op.COMPOSITE_EXTRACT, self, component)

    def bitcast(self, type: Type) -> Value:
        if self.type is type:
            return self
        if self.op == Op.BITCAST:
            source: Value = self.args[0]
            return source.bitcast(type)
        return Value(type, Op.CONSTANT, *self.args) if self.op == Op.CONSTANT else Value(type, Op.BITCAST, self)

    def __bool__(self) -> bool:
        raise TypeError("a shader's value is not known in Python; use select() or Shader.when()")


TRUE, FALSE = Value(BOOL, Op.CONSTANT_TRUE), Value(BOOL, Op.CONSTANT_FALSE)


@functools.lru_cache(4096)
def u32(number: int) -> Value:
    return Value(U32, Op.CONSTANT, number & WORD_MASK)


def f32(number: float) -> Value:
    if abs(number) >= _FLOAT32_OVERFLOW:
        number *= float("inf")
    return Value(F32, Op.CONSTANT, *struct.unpack("<I", struct.pack("<f", number)))


def zero(type: Type) -> Value:
    if type.op == Op.TYPE_VECTOR:
        element, width = type.operands
        return Value(type, Op.CONSTANT_COMPOSITE, *[zero(element)] * width)
    if type.op == Op.TYPE_COOPERATIVE_MATRIX:
        return Value(type, Op.CONSTANT_COMPOSITE, zero(type.operands[0]))
    return Value(type, Op.CONSTANT, 0)


def vector(*components: Value) -> Value:
    if len(components) == 1:
        return components[0]
    return Value(vector_type(components[0].type, len(components)), Op.COMPOSITE_CONSTRUCT, *components)


def select(condition: Value, then: Value, otherwise: Operand) -> Value:
    if condition is TRUE:
        return then
    otherwise = then.like(otherwise)
    return otherwise if condition is FALSE else Value(then.type, Op.SELECT, condition, then, otherwise)


GLSL_SET_ID = 1  # every module imports GLSL.std.450 first


def glsl(function: Glsl, x: Value, *others: Operand, type: Type | None = None) -> Value:
    return Value(type or x.type, Op.EXT_INST, GLSL_SET_ID, int(function), x, *map(x.like, others))


def multiply_add(a: Value, b: Operand, c: Operand) -> Value:
    """a·b + c. For floats this is the only way to get a fused multiply-add: separate operations are never fused."""
    return glsl(Glsl.FMA, a, b, c) if a.type is F32 else a * b + c
