"""The binary form of a SPIR-V module: its ids, its declarations and the order of its sections."""

import array
from collections.abc import Hashable

from tinynet.backends.vulkan.spirv import opcodes
from tinynet.backends.vulkan.spirv.opcodes import Capability, Decoration, Op, StorageClass
from tinynet.backends.vulkan.spirv.values import GLSL_SET_ID, Type, Value, pointer_type

_MAGIC = 0x07230203
_VERSION_1_3 = 0x00010300  # the newest that every Vulkan 1.1 driver reads
_LOGICAL_ADDRESSING, _GLSL450_MEMORY_MODEL, _VULKAN_MEMORY_MODEL = 0, 1, 3
_COMPUTE_MODEL, _LOCAL_SIZE = 5, 17
_VOID = Type(Op.TYPE_VOID)
_MAIN = Type(Op.TYPE_FUNCTION, _VOID)


def instruction(op: int, *operands: int) -> tuple[int, ...]:
    return ((len(operands) + 1) << 16 | op, *operands)


def _string(text: str) -> list[int]:
    return array.array("I", text.encode().ljust(len(text) // 4 * 4 + 4, b"\0")).tolist()


class Module:
    """A module with one compute entry point, whose instructions are `local_variables` followed by `body`."""

    def __init__(self) -> None:
        self.capabilities: set[Capability] = {opcodes.SHADER}
        self.local_variables: list[int] = []
        self.body: list[int] = []
        self._last_id = GLSL_SET_ID
        self._decorations: list[int] = []
        self._declarations: list[int] = []
        self._inputs: list[int] = []
        self._declared: dict[Hashable, int] = {}

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def decorate(self, target: int, decoration: Decoration, *operands: int) -> None:
        self._decorations += instruction(Op.DECORATE, target, decoration, *operands)

    def _operand_id(self, operand: int | Type | Value) -> int:
        if isinstance(operand, int):
            return operand
        return self.type_id(operand) if isinstance(operand, Type) else self.constant_id(operand)

    def type_id(self, type: Type) -> int:
        if type not in self._declared:
            operands = [self._operand_id(operand) for operand in type.operands]
            self.capabilities.update(type.capabilities)
            self._declared[type] = result = self.new_id()
            self._declarations += instruction(type.op, result, *operands)
            if type.op == Op.TYPE_RUNTIME_ARRAY:
                self.decorate(result, Decoration.ARRAY_STRIDE, _bytes(type.operands[0]))
            elif type.op == Op.TYPE_STRUCT:  # structures are only used as the blocks of buffers and push constants
                self.decorate(result, Decoration.BLOCK)
                for member in range(len(operands)):
                    offset = sum(map(_bytes, type.operands[:member]))
                    self._decorations += instruction(Op.MEMBER_DECORATE, result, member, Decoration.OFFSET, offset)
        return self._declared[type]

    def constant_id(self, value: Value) -> int:
        operands = [self._operand_id(operand) for operand in value.args]
        key = (value.op, value.type, *operands)
        if key not in self._declared:
            type_id = self.type_id(value.type)
            self._declared[key] = result = self.new_id()
            self._declarations += instruction(value.op, type_id, result, *operands)
        return self._declared[key]

    def variable(self, storage: StorageClass, type: Type, result: int | None = None) -> int:
        """Declares a variable, under a new id or one that was set aside for it."""
        pointer, result = self.type_id(pointer_type(storage, type)), result or self.new_id()
        section = self.local_variables if storage is StorageClass.FUNCTION else self._declarations
        section += instruction(Op.VARIABLE, pointer, result, storage)
        if storage is StorageClass.INPUT:
            self._inputs.append(result)
        return result

    def assemble(self, threads: int, first_label: int) -> bytes:
        void, main_type, main = self.type_id(_VOID), self.type_id(_MAIN), self.new_id()
        model = _VULKAN_MEMORY_MODEL if opcodes.VULKAN_MEMORY_MODEL in self.capabilities else _GLSL450_MEMORY_MODEL
        words = [_MAGIC, _VERSION_1_3, 0, self._last_id + 1, 0]
        for number in sorted(capability.number for capability in self.capabilities):
            words += instruction(Op.CAPABILITY, number)
        for name in sorted({capability.extension for capability in self.capabilities if capability.extension}):
            words += instruction(Op.EXTENSION, *_string(name))
        words += instruction(Op.EXT_INST_IMPORT, GLSL_SET_ID, *_string("GLSL.std.450"))
        words += instruction(Op.MEMORY_MODEL, _LOGICAL_ADDRESSING, model)
        words += instruction(Op.ENTRY_POINT, _COMPUTE_MODEL, main, *_string("main"), *self._inputs)
        words += instruction(Op.EXECUTION_MODE, main, _LOCAL_SIZE, threads, 1, 1)
        words += self._decorations + self._declarations
        words += instruction(Op.FUNCTION, void, main, 0, main_type) + instruction(Op.LABEL, first_label)
        words += self.local_variables + self.body
        words += instruction(Op.RETURN) + instruction(Op.FUNCTION_END)
        return array.array("I", words).tobytes()


def _bytes(type: Type) -> int:
    if type.op == Op.TYPE_VECTOR:
        element, width = type.operands
        return int(_bytes(element) * width)
    return int(type.operands[0] // 8)
