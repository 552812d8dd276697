"""The instruction sets that the kernels were compiled for."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from tinynet._cpu import ffi, lib

Tiles = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Isa:
    index: int
    name: str
    lanes: int  # floats in a vector
    quads: int  # for which inputs it multiplies words of four int8
    float_tiles: Tiles  # the (rows, columns) that fit its registers
    integer_tiles: Tiles
    codes: dict[str, int]  # of the map's instructions
    supported: bool  # by this processor

    @property
    def family(self) -> str:
        return "avx" if self.name.startswith("avx") else "neon"


def _tiles(widest: Iterable[int]) -> Tiles:
    return tuple((rows, columns + 1) for rows, most in enumerate(widest, 1) for columns in range(most))


@functools.cache
def instruction_sets() -> tuple[Isa, ...]:
    """Fastest first."""
    return tuple(
        Isa(
            index,
            ffi.string(info.name).decode(),
            info.lanes,
            info.quads,
            _tiles(info.widest[0]),
            _tiles(info.widest[1]),
            {name: code for code, name in enumerate(ffi.string(info.instructions).decode().split())},
            bool(lib.tn_isa_supported(index)),
        )
        for index, info in enumerate(itertools.takewhile(bool, map(lib.tn_isa, itertools.count())))
    )
