"""The body of a compute shader: its built-in indices, local variables, branches, loops and barriers."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tinynet.backends.vulkan.spirv import opcodes
from tinynet.backends.vulkan.spirv.indices import ZERO, Index, Mask, condition, variable
from tinynet.backends.vulkan.spirv.module import Module, instruction
from tinynet.backends.vulkan.spirv.opcodes import BuiltIn, Decoration, Op, StorageClass
from tinynet.backends.vulkan.spirv.values import TRUE, U32, Type, Value, pointer_type, u32, vector_type, zero

_WRITTEN = -1  # in place of an opcode: the value is the result of an instruction that is already in the shader
_CONSTANTS = {Op.CONSTANT, Op.CONSTANT_TRUE, Op.CONSTANT_FALSE, Op.CONSTANT_COMPOSITE}
# Drivers may not fuse or reorder these, so that a formula rounds alike in every kernel that repeats it.
_EXACT = {Op.F_ADD, Op.F_SUB, Op.F_MUL}
_DO_NOT_UNROLL = 2
_ACQUIRE_RELEASE, _BUFFER_MEMORY, _WORKGROUP_MEMORY = 0x8, 0x40, 0x100


class Shader:
    """Writes instructions in program order. Equal expressions in a scope are written once (value numbering)."""

    def __init__(self, threads: int, *, vulkan_memory_model: bool = False) -> None:
        self.module, self.threads, self.vulkan_memory_model = Module(), threads, vulkan_memory_model
        if vulkan_memory_model:
            self.module.capabilities.add(opcodes.VULKAN_MEMORY_MODEL)
        self.barriers = 0  # written so far; what other threads store is new after each
        self.turns = 0  # the most that one thread takes in all the loops so far
        self.loaded: dict[Hashable, list[Value]] = {}  # the words of the loads that are in scope
        self._ids: dict[Hashable, int] = {}
        self._built_ins: dict[BuiltIn, int] = {}
        self._first_label = self._label = self.module.new_id()
        self.thread = variable(self._built_in(BuiltIn.LOCAL_INVOCATION_ID, 3)[0], threads)

    def id(self, value: Value) -> int:
        """The id of a value, whose instructions are written here unless they are already in scope."""
        ids = self._ids
        result = ids.get(value)
        if result is None:
            op = value.op
            if op == _WRITTEN:
                return int(value.args[0])
            if op in _CONSTANTS:
                result = self.module.constant_id(value)
            else:
                key = (op, value.type, *[a if type(a) is int else self.id(a) for a in value.args])
                result = ids.get(key)
                if result is None:
                    result = ids[key] = self._write_result(op, value.type, key[2:])  # type: ignore[arg-type]
                    if op in _EXACT and value.type.op == Op.TYPE_FLOAT:
                        self.module.decorate(result, Decoration.NO_CONTRACTION)
            ids[value] = result
        return result

    def _write_result(self, op: int, type: Type, operands: Sequence[int]) -> int:
        module = self.module
        result = module.new_id()
        module.body += ((len(operands) + 3) << 16 | op, module.type_id(type), result, *operands)
        return result

    def _operands(self, args: Sequence[Value | int]) -> list[int]:
        return [self.id(arg) if isinstance(arg, Value) else arg for arg in args]

    def compute(self, type: Type, op: int, *args: Value | int) -> Value:
        """Writes an instruction at once, as one that reads memory must be."""
        return Value(type, _WRITTEN, self._write_result(op, type, self._operands(args)))

    def write(self, op: int, *args: Value | int) -> None:
        """Writes an instruction that has no result."""
        operands = self._operands(args)
        self.module.body += instruction(op, *operands)

    def pin(self, value: Value) -> Value:
        """The same value, computed here and not in each later branch or loop that uses it."""
        return Value(value.type, _WRITTEN, self.id(value))

    def _built_in(self, which: BuiltIn, width: int) -> Value:
        type = vector_type(U32, width)
        if which not in self._built_ins:
            self._built_ins[which] = self.module.variable(StorageClass.INPUT, type)
            self.module.decorate(self._built_ins[which], Decoration.BUILT_IN, which)
        return self.compute(type, Op.LOAD, self._built_ins[which])

    def workgroup(self, *, one_axis: bool) -> Value:
        """The workgroup's number. More workgroups than one axis of a dispatch takes are laid over all three."""
        position = self._built_in(BuiltIn.WORKGROUP_ID, 3)
        if one_axis:
            return position[0]
        counts = self._built_in(BuiltIn.NUM_WORKGROUPS, 3)
        return (position[2] * counts[1] + position[1]) * counts[0] + position[0]

    def subgroup(self, size: int) -> Index:
        """The subgroup's number, in a pipeline that requires full subgroups of this size."""
        self.module.capabilities.add(opcodes.SUBGROUPS)
        return variable(self._built_in(BuiltIn.SUBGROUP_ID, 1), self.threads // size)

    def subgroup_lane(self, size: int) -> Index:
        """The thread's number in its subgroup."""
        return variable(self._built_in(BuiltIn.SUBGROUP_LOCAL_INVOCATION_ID, 1), size)

    def push_constants(self, count: int) -> list[Value]:
        block = self.module.variable(StorageClass.PUSH_CONSTANT, Type(Op.TYPE_STRUCT, *[U32] * count))
        pointer = pointer_type(StorageClass.PUSH_CONSTANT, U32)
        return [self.compute(U32, Op.LOAD, Value(pointer, Op.ACCESS_CHAIN, block, u32(i))) for i in range(count)]

    def _begin_block(self, label: int) -> None:
        self.write(Op.LABEL, label)
        self._label = label

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Nothing that is computed inside is reused after it."""
        outer = self._ids, self.loaded
        self._ids, self.loaded = dict(self._ids), dict(self.loaded)
        yield
        self._ids, self.loaded = outer

    @contextmanager
    def _branch(self, holds: Value) -> Iterator[None]:
        test, body, end = self.id(holds), self.module.new_id(), self.module.new_id()
        self.write(Op.SELECTION_MERGE, end, 0)
        self.write(Op.BRANCH_CONDITIONAL, test, body, end)
        self._begin_block(body)
        yield
        self.write(Op.BRANCH, end)
        self._begin_block(end)

    @contextmanager
    def when(self, mask: Mask | Value) -> Iterator[None]:
        """Code that only runs where the mask or the condition holds."""
        holds = mask if isinstance(mask, Value) else condition(mask)
        if holds is TRUE:
            yield
            return
        with self._branch(holds), self.scope():
            yield

    def load_when(self, holds: Value, type: Type, pointer: Callable[[], Value], *options: Value | int) -> Value:
        """What `pointer()` points to where the condition holds, and zero elsewhere. Drivers predicate such a load.

        The arguments of the pointer must already be in scope.
        """
        if holds is TRUE:
            return self.compute(type, Op.LOAD, pointer(), *options)
        before = self._label
        with self._branch(holds):
            value, inside = self.compute(type, Op.LOAD, pointer(), *options), self._label
        return self.compute(type, Op.PHI, value, inside, zero(type), before)

    def store_when(
        self, holds: Value, stores: Sequence[tuple[Callable[[], Value], Value]], *options: Value | int
    ) -> None:
        """Stores each value through its pointer where the condition holds. All arguments must already be in scope."""
        if holds is not TRUE:
            with self._branch(holds):
                return self.store_when(TRUE, stores, *options)
        for pointer, value in stores:
            self.write(Op.STORE, pointer(), value, *options)
        return None

    @contextmanager
    def loop(self, count: int) -> Iterator[Index]:
        """Runs the code for each index in range(count), which is at least 1. Kernels unroll in Python instead."""
        if count == 1:
            yield ZERO
            return
        counter, turns_before = Variable(self, u32(0)), self.turns
        header, body, latch, end = (self.module.new_id() for _ in range(4))
        self.write(Op.BRANCH, header)
        self._begin_block(header)
        self.write(Op.LOOP_MERGE, end, latch, _DO_NOT_UNROLL)
        self.write(Op.BRANCH, body)
        self._begin_block(body)
        with self.scope():
            turn = counter.get()
            yield variable(turn, count)
            self.write(Op.BRANCH, latch)
            self._begin_block(latch)
            counter.set(turn + 1)
            self.write(Op.BRANCH_CONDITIONAL, turn + 1 < count, header, end)
        self._begin_block(end)
        self.turns = turns_before + count * (1 + self.turns - turns_before)

    def barrier(self, *, buffers: bool = False, subgroup: bool = False) -> None:
        """Waits for the workgroup or subgroup, and its stores to shared memory and, if asked, to coherent buffers."""
        scope = u32(opcodes.SUBGROUP_SCOPE if subgroup else opcodes.WORKGROUP_SCOPE)
        semantics = _ACQUIRE_RELEASE | _WORKGROUP_MEMORY | (_BUFFER_MEMORY if buffers else 0)
        self.write(Op.CONTROL_BARRIER, scope, scope, u32(semantics))
        self.barriers += 1

    def assemble(self) -> bytes:
        return self.module.assemble(self.threads, self._first_label)


class Variable:
    """A thread's own variable, for values that outlive a loop or a branch."""

    def __init__(self, shader: Shader, initial: Value) -> None:
        self._shader, self._type = shader, initial.type
        self._id = shader.module.variable(StorageClass.FUNCTION, initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._shader.compute(self._type, Op.LOAD, self._id)

    def set(self, value: Value) -> None:
        self._shader.write(Op.STORE, self._id, value)


class Variables:
    """Several variables that are read and written together, such as the sums that a loop carries."""

    def __init__(self, shader: Shader, initial: Iterable[Value]) -> None:
        self._variables = [Variable(shader, value) for value in initial]

    def get(self) -> list[Value]:
        return [each.get() for each in self._variables]

    def set(self, values: Iterable[Value]) -> None:
        for each, value in zip(self._variables, values, strict=True):
            each.set(value)
