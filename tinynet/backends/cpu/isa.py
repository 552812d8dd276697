"""The instruction sets that the kernels were compiled for."""

import functools
import itertools
from dataclasses import dataclass

from tinynet._cpu import ffi, lib


@dataclass(frozen=True, eq=False)
class Isa:
    index: int
    name: str
    lanes: int  # floats in a vector
    tiles: tuple[tuple[int, int], ...]  # the (rows, columns) that fit its registers
    codes: dict[str, int]  # of the map's instructions
    supported: bool  # by this processor

    @property
    def family(self) -> str:
        return "avx" if self.name.startswith("avx") else "neon"


@functools.cache
def instruction_sets() -> tuple[Isa, ...]:
    """Fastest first."""
    return tuple(
        Isa(
            index,
            ffi.string(info.name).decode(),
            info.lanes,
            tuple((rows, columns + 1) for rows, widest in enumerate(info.widest) for columns in range(widest)),
            {name: code for code, name in enumerate(ffi.string(info.instructions).decode().split())},
            bool(lib.tn_isa_supported(index)),
        )
        for index, info in enumerate(itertools.takewhile(bool, map(lib.tn_isa, itertools.count())))
    )
