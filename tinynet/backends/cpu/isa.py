"""The instruction sets that the kernels were compiled for."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tinynet._cpu import ffi, lib


class Tile(NamedTuple):
    """The shape of a register tile: the micro-kernel keeps MR × NR accumulators in registers."""

    mr: int
    nr: int


@dataclass(frozen=True, eq=False)
class Isa:
    """One instruction set, as its compiled kernels describe it."""

    index: int  # its number in the C extension
    name: str
    simd_width: int  # floats in a vector
    registers: int  # for vectors
    int8x4: int  # the activations for which it multiplies words of four int8: an Int8x4Support of plan.h
    float_tiles: tuple[Tile, ...]  # the tiles that fit its registers
    integer_tiles: tuple[Tile, ...]
    supported: bool  # whether this processor can run it
    has_bfloat16: bool = False  # whether it can also run its products of bfloat16

    @property
    def has_int16_dot(self) -> bool:
        """Whether one instruction multiplies two int16 in each lane and adds them to a sum, as in x86's VNNI."""
        return bool(self.int8x4 == lib.INT8X4_NOT_NEGATIVE)

    @property
    def panel_tile(self) -> Tile:
        """PANEL_MR and PANEL_NR of native/cpu/kernels/panels.h. The accumulators take half of the registers."""
        mr = max(4, self.simd_width // 2)
        return Tile(mr, self.registers // 2 // mr)

    @property
    def family(self) -> str:
        return "avx" if self.name.startswith("avx") else "neon"


def tiles_up_to(max_nr: Iterable[int]) -> tuple[Tile, ...]:
    """Every tile, given the largest NR for MR = 1, 2, and so on."""
    return tuple(Tile(mr, nr) for mr, largest in enumerate(max_nr, 1) for nr in range(1, largest + 1))


@functools.cache
def instruction_sets() -> tuple[Isa, ...]:
    """The instruction sets of this build, fastest first."""
    return tuple(
        Isa(
            index=index,
            name=ffi.string(info.name).decode(),
            simd_width=info.lanes,
            registers=info.registers,
            int8x4=info.int8x4,
            float_tiles=tiles_up_to(info.max_nr[0]),
            integer_tiles=tiles_up_to(info.max_nr[1]),
            supported=bool(lib.tn_isa_supported(index)),
            has_bfloat16=bool(lib.tn_has_bfloat16(index)),
        )
        for index, info in enumerate(itertools.takewhile(bool, map(lib.tn_isa, itertools.count())))
    )


class InstructionInfo(NamedTuple):
    """An instruction of the elementwise interpreter."""

    opcode: int
    cost: int  # relative to an addition


@functools.cache
def elementwise_instructions() -> dict[str, InstructionInfo]:
    """The table in native/cpu/kernels/instructions.h, by name. It is the same for every instruction set."""
    entries = itertools.takewhile(bool, map(lib.tn_instruction, itertools.count()))
    return {ffi.string(info.name).decode(): InstructionInfo(opcode, info.cost) for opcode, info in enumerate(entries)}
