"""Writing the pointwise code that expression.glsl runs."""

from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from tinynet.backends.vulkan.device import Limits
from tinynet.backends.vulkan.patterns import Pattern, broadcast_pattern, count, identity, words
from tinynet.backends.vulkan.pipelines import Operands
from tinynet.ir.tensor import Tensor, scalar
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import per_channel
from tinynet.ops.integer import quantize
from tinynet.ops.modes import hashed
from tinynet.ops.movement import storage
from tinynet.ops.pointwise import broadcast
from tinynet.ops.reductions import REDUCTIONS, reduce_max

MAX_LENGTH = 57  # the shaders hold 128, but from 64 on NVIDIA's compiler interprets the code, ten times slower
MAX_PASSES, MAX_TOTALS = 3, 4

Instruction = IntEnum(
    "Instruction",
    "GIVEN NUMBER QUOTIENT REMAINDER SCALED_SUM LOAD LOAD_QUAD RELOAD RELOAD_QUAD STORE STORE_QUAD CHECK ACCUMULATE "
    "HASH QUANTIZE ADD SUBTRACT MULTIPLY DIVIDE MAXIMUM MINIMUM GREATER EQUAL WHERE ABS FLOOR SQRT EXP LOG LOG1P TANH "
    "SIGMOID",
    start=0,
)
_INDEX, _VALUE = 0, 1  # places in `given`: of an epilogue,
_ROW, _COLUMN, _SPLIT, _TOTAL = 0, 1, 2, 4  # and of reduce.comp


@dataclass(frozen=True)
class Context:
    """What all kernels of a plan share."""

    batch: int
    limits: Limits
    named: set[Tensor]  # expressions end at these; whatever lies between them is computed where it is used
    checks: Container[Tensor]  # copies that are only tested for finite values
    homes: Mapping[Tensor, Variable]


@dataclass(eq=False)
class Group:
    """Tensors that one dispatch computes: after a `producer`, or around reductions over `columns`, or on their own."""

    level: int
    size: int
    producer: Tensor | None = None
    rows: Pattern = ()
    columns: Pattern | None = None
    splits: int = 1
    members: dict[Tensor, int] = field(default_factory=dict)  # each with the number of passes that it waits for
    per_row: set[Tensor] = field(default_factory=set)


class Misaligned(Exception):
    """The code cannot take four values at a time."""


class Code:
    """Instructions for the members of a group, of which those in `kept` are stored."""

    def __init__(self, context: Context, group: Group, kept: Container[Tensor], flag: Hashable) -> None:
        self.context, self.group, self.kept, self.flag = context, group, kept, flag
        self.inputs, self.outputs = Operands(context.limits), Operands(context.limits)
        self.words: list[int] = []
        self._per_row: dict[Tensor, int] = {}
        self._rewritten = {context.homes[member] for member in group.members if member in context.homes}

    def __len__(self) -> int:
        return len(self.words) // 2

    def _emit(self, op: int, a: int = 0, b: int = 0, c: int = 0, literal: int = 0) -> int:
        instruction = op | a << 8 | b << 16 | c << 24, literal
        if instruction not in self._known:
            self._known[instruction] = len(self)
            self.words += instruction
        return self._known[instruction]

    def _begin(self, size: int, width: int) -> None:
        """Start a stretch of code that runs over `size` values; only what is kept per row lasts into it."""
        self._known: dict[tuple[int, int], int] = {}
        self._values = dict(self._per_row)
        self._size, self._width = size, width
        self._index = self._emit(Instruction.GIVEN, literal=_INDEX)
        self._indices = {identity(size): self._index}

    def _digit(self, index: int, bound: int, stride: int, size: int) -> int:
        if stride > 1:
            index = self._emit(Instruction.QUOTIENT, index, literal=stride)
        return self._emit(Instruction.REMAINDER, index, literal=size) if stride * size < bound else index

    def _weighted(self, terms: Sequence[tuple[int, int]]) -> int:
        """The sum of (register, factor) terms."""
        total = next((register for register, factor in terms if factor == 1), None)
        total = self._emit(Instruction.NUMBER) if total is None else total
        for register, factor in terms:
            if factor > 1:
                total = self._emit(Instruction.SCALED_SUM, register, total, literal=factor)
        return total

    def _index_of(self, pattern: Pattern) -> int:
        if pattern not in self._indices:
            terms = [(self._digit(self._index, self._size, *run), count(pattern[:i])) for i, run in enumerate(pattern)]
            self._indices[pattern] = self._weighted(terms)
        return self._indices[pattern]

    def _in_quads(self, pattern: Pattern) -> bool:
        """Whether four neighbouring values have four neighbouring indices, rather than one."""
        if self._width == 1 or not pattern:
            return False
        stride, size = pattern[0]
        if (size if stride == 1 else stride) % 4:
            raise Misaligned
        return stride == 1

    def _number(self, value: float) -> int:
        with np.errstate(over="ignore"):
            return self._emit(Instruction.NUMBER, literal=int(np.float32(value).view(np.uint32)))

    def _operand(self, x: Tensor, user: Tensor) -> int:
        if (number := scalar(x)) is not None:
            return self._number(number)
        if x not in self.context.named or storage(x) in self.group.members:
            return self._value(storage(x))
        return self._read(x, user)

    def _read(self, x: Tensor, user: Tensor) -> int:
        source, pattern = storage(x), broadcast_pattern(x, user, self.context.batch)
        op, side = (Instruction.RELOAD, self.outputs) if source in self._rewritten else (Instruction.LOAD, self.inputs)
        slot = side.slot(source, words(source, self.context.batch))
        return self._emit(op + self._in_quads(pattern), self._index_of(pattern), literal=slot)

    def _value(self, node: Tensor) -> int:
        if node not in self._values:
            if node is self.group.producer:
                value = self._emit(Instruction.GIVEN, literal=_VALUE)
                for bias in node.inputs[2:]:
                    value = self._emit(Instruction.ADD, value, self._read(per_channel(bias, node), node))
            else:
                value = self._apply(node, [self._operand(x, node) for x in node.inputs])
            self._values[node] = value
        return self._values[node]

    def _apply(self, node: Tensor, operands: list[int]) -> int:
        if node.op is broadcast:
            return operands[0]
        if node.op is hashed:
            return self._emit(Instruction.HASH, self._index, operands[0], operands[1], literal=node.attrs["salt"])
        if node.op is quantize:
            steps = self._emit(Instruction.MULTIPLY, operands[0], self._number(1 / node.attrs["scale"]))
            return self._emit(Instruction.QUANTIZE, steps)
        return self._emit(Instruction[node.op.name.upper()], *operands)

    def _finish(self, members: Sequence[Tensor], index: int) -> None:
        """All loads come before all stores, as a store may overwrite what another member reads."""
        context = self.context
        for member, value in [(member, self._value(member)) for member in members]:
            if member in context.checks:
                self._emit(Instruction.CHECK, value, literal=self.outputs.slot(self.flag, 1))
            elif member in self.kept:
                slot = self.outputs.slot(context.homes.get(member, member), words(member, context.batch))
                self._emit(Instruction.STORE + (self._width == 4), index, value, literal=slot)

    def pointwise(self, width: int) -> None:
        self._begin(self.group.size, width)
        self._in_quads(identity(self.group.size) or ((1, 1),))
        self._finish(list(self.group.members), self._index)

    def _begin_columns(self, width: int) -> None:
        group = self.group
        self._begin(group.size, width)
        row, terms = self._index, []
        for index, runs in ((row, group.rows), (self._emit(Instruction.GIVEN, literal=_COLUMN), group.columns or ())):
            for i, (stride, size) in enumerate(runs):
                terms.append((self._digit(index, count(runs), count(runs[:i]), size), stride))
        self._index = self._weighted(terms)
        self._indices = {group.rows: row, identity(group.size): self._index}

    def passes(self, row_width: int, column_width: int) -> dict[str, int]:
        """The code of reduce.comp, and the settings that divide it."""
        group, settings = self.group, {}
        for number in range(MAX_PASSES):
            cells = [m for m, waits in group.members.items() if waits == number and m not in group.per_row]
            per_row = [m for m, waits in group.members.items() if waits == number + 1 and m in group.per_row]
            totals = [member for member in per_row if member.op in REDUCTIONS]
            if cells or totals:
                self._begin_columns(row_width * column_width)
                for place, total in enumerate(totals):
                    self._emit(Instruction.ACCUMULATE, self._operand(total.inputs[0], total.inputs[0]), literal=place)
                self._finish(cells, self._index)
            settings[f"COLUMN_END_{number}"] = len(self)
            if per_row:
                self._begin(count(group.rows), row_width)
                self._values |= {t: self._emit(Instruction.GIVEN, literal=_TOTAL + i) for i, t in enumerate(totals)}
                index = self._index
                if group.splits > 1:
                    split = self._emit(Instruction.GIVEN, literal=_SPLIT)
                    index = self._weighted([(index, group.splits), (split, 1)])
                self._finish(per_row, index)
                self._per_row |= {member: self._values[member] for member in per_row}
            settings[f"ROW_END_{number}"] = len(self)
            settings[f"TOTALS_{number}"] = len(totals)
            settings[f"MAXIMA_{number}"] = sum(1 << i for i, total in enumerate(totals) if total.op is reduce_max)
        return settings
