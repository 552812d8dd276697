"""The numbers of the SPIR-V specification, and of its GLSL.std.450 instruction set, that the kernels use."""

from enum import IntEnum
from typing import NamedTuple


class Op:
    """Opcodes. They are plain integers because a plan looks up many thousands of them."""

    EXTENSION = 10
    EXT_INST_IMPORT = 11
    EXT_INST = 12
    MEMORY_MODEL = 14
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_VOID = 19
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_ARRAY = 28
    TYPE_RUNTIME_ARRAY = 29
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    TYPE_FUNCTION = 33
    CONSTANT_TRUE = 41
    CONSTANT_FALSE = 42
    CONSTANT = 43
    CONSTANT_COMPOSITE = 44
    FUNCTION = 54
    FUNCTION_END = 56
    VARIABLE = 59
    LOAD = 61
    STORE = 62
    ACCESS_CHAIN = 65
    DECORATE = 71
    MEMBER_DECORATE = 72
    COMPOSITE_CONSTRUCT = 80
    COMPOSITE_EXTRACT = 81
    CONVERT_F_TO_U = 109
    CONVERT_F_TO_S = 110
    CONVERT_S_TO_F = 111
    CONVERT_U_TO_F = 112
    U_CONVERT = 113
    BITCAST = 124
    I_ADD = 128
    F_ADD = 129
    I_SUB = 130
    F_SUB = 131
    I_MUL = 132
    F_MUL = 133
    U_DIV = 134
    F_DIV = 136
    U_MOD = 137
    LOGICAL_OR = 166
    LOGICAL_AND = 167
    LOGICAL_NOT = 168
    SELECT = 169
    I_EQUAL = 170
    U_LESS_THAN = 176
    S_LESS_THAN = 177
    F_ORD_EQUAL = 180
    F_ORD_LESS_THAN = 184
    SHIFT_RIGHT_LOGICAL = 194
    SHIFT_RIGHT_ARITHMETIC = 195
    SHIFT_LEFT_LOGICAL = 196
    BITWISE_OR = 197
    BITWISE_XOR = 198
    BITWISE_AND = 199
    CONTROL_BARRIER = 224
    PHI = 245
    LOOP_MERGE = 246
    SELECTION_MERGE = 247
    LABEL = 248
    BRANCH = 249
    BRANCH_CONDITIONAL = 250
    RETURN = 253
    TYPE_COOPERATIVE_MATRIX = 4456
    COOPERATIVE_MATRIX_LOAD = 4457
    COOPERATIVE_MATRIX_STORE = 4458
    COOPERATIVE_MATRIX_MUL_ADD = 4459


class Glsl(IntEnum):
    TRUNC = 3
    ABS = 4
    FLOOR = 8
    EXP = 27
    LOG = 28
    SQRT = 31
    U_MIN = 38
    U_MAX = 41
    CLAMP = 43
    FMA = 50
    PACK_HALF = 58
    UNPACK_HALF = 62


class StorageClass(IntEnum):
    INPUT = 1
    WORKGROUP = 4
    FUNCTION = 7
    PUSH_CONSTANT = 9
    STORAGE_BUFFER = 12


class Decoration(IntEnum):
    BLOCK = 2
    ARRAY_STRIDE = 6
    BUILT_IN = 11
    ALIASED = 20
    COHERENT = 23
    NON_WRITABLE = 24
    BINDING = 33
    DESCRIPTOR_SET = 34
    OFFSET = 35
    NO_CONTRACTION = 42


class BuiltIn(IntEnum):
    NUM_WORKGROUPS = 24
    WORKGROUP_ID = 26
    LOCAL_INVOCATION_ID = 27
    SUBGROUP_ID = 40
    SUBGROUP_LOCAL_INVOCATION_ID = 41


class Capability(NamedTuple):
    number: int
    extension: str | None = None


SHADER = Capability(1)
FLOAT16 = Capability(9)
INT16 = Capability(22)
INT8 = Capability(39)
SUBGROUPS = Capability(61)
STORAGE_16_BIT = Capability(4433)
STORAGE_8_BIT = Capability(4448, "SPV_KHR_8bit_storage")
BFLOAT16 = Capability(5116, "SPV_KHR_bfloat16")
BFLOAT16_MATRIX = Capability(5118, "SPV_KHR_bfloat16")
VULKAN_MEMORY_MODEL = Capability(5345, "SPV_KHR_vulkan_memory_model")
COOPERATIVE_MATRIX = Capability(6022, "SPV_KHR_cooperative_matrix")

WORKGROUP_SCOPE, SUBGROUP_SCOPE = 2, 3
