"""The ways to multiply packed panels, with their sizes and costs. native/cpu/kernels/panels.h has the method.

In a balanced panel, each row of A and each column of B is divided by a scale of its own. The error of a product is then
proportional to the norms of its row and its column, which is too much if tiny weights meet huge inputs. The kernels
detect that. A tile of floats is multiplied again on the spot, but with int16 the whole step must be run again.

So the planner uses int16 only for weights that the program trains, which an optimizer's steps keep at one order of
magnitude. It also leaves out a first layer: raw features may differ a millionfold, and its weights may make up for it.
"""

import functools
from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.machine import Target


class Arithmetic(NamedTuple):
    """The type of a GEMM's panels, and whether it uses Winograd's fast inner product. See Arithmetic in plan.h."""

    panels: int = lib.PANELS_PLAIN
    fast_inner_product: bool = False

    @property
    def is_balanced(self) -> bool:
        return bool(self.panels != lib.PANELS_PLAIN)

    @property
    def header_vectors(self) -> int:
        """The vectors of scales and corrections at the start of each panel."""
        return int(lib.PANEL_HEADER_VECTORS) if self.is_balanced else 0

    def words(self, depth: int) -> int:
        """The words that hold `depth` entries of a row of A or a column of B."""
        return ceil_div(depth, 2) if self.panels == lib.PANELS_INT16 else depth

    def speedup(self, target: Target) -> float:
        """The most by which it outruns plain multiply-adds."""
        entries_per_word = 2 if self.panels == lib.PANELS_INT16 else 1
        return entries_per_word * (target.machine.fast_inner_product_speedup if self.fast_inner_product else 1)

    def __str__(self) -> str:
        element = "int16" if self.panels == lib.PANELS_INT16 else "float"
        return f"balanced {element}" + (", fast inner product" if self.fast_inner_product else "")


PLAIN = Arithmetic()


def balanced_arithmetic(target: Target, may_round: bool) -> Arithmetic | None:
    """How a product would use balanced panels, unless they are turned off. `may_round` allows int16."""
    forced = target.options.balanced_panels
    if forced is False:
        return None
    in_int16 = target.mixed and (forced or (may_round and target.isa.has_int16_dot))
    panels = lib.PANELS_INT16 if in_int16 else lib.PANELS_FLOAT
    return Arithmetic(panels, target.machine.fast_inner_product_speedup > 1)


@functools.lru_cache(4096)
def balanced_product_cycles(target: Target, arithmetic: Arithmetic, rows: int, vectors: int, depth: int) -> float:
    """The time to multiply balanced panels that come from L2. Columns beyond whole tiles go a vector at a time."""
    machine, (mr, full_nr), width = target.machine, target.isa.panel_tile, target.simd_width
    words, cycles = arithmetic.words(depth), 0.0
    fast_words = words // width * width if arithmetic.fast_inner_product else 0
    for nr, tiles in (full_nr, vectors // full_nr), (1, vectors % full_nr):
        saved = fast_words * (1 - 1 / machine.fast_inner_product_speedup) if nr > 1 else 0
        multiplying = (words - saved) * max(mr * nr / machine.fmas_per_cycle, machine.fma_latency_cycles)
        loading = words * machine.winograd_cycles_per_loaded_vector * (nr + mr / width)
        cycles += tiles * (multiplying + loading + machine.tile_cycles + mr * nr * machine.scaled_accumulator_cycles)
    return ceil_div(rows, mr) * cycles


def balancing_cycles(target: Target, arithmetic: Arithmetic, depth: int, *, rows: int = 0, vectors: int = 0) -> float:
    """The time to balance so many rows of A and vectors of B, with everything in L2."""
    if not arithmetic.is_balanced:
        return 0
    machine, mr = target.machine, target.isa.panel_tile.mr
    per_vector = machine.balancing_cycles_per_vector
    per_a = machine.row_balancing_cycles + mr * ceil_div(depth, target.simd_width) * per_vector
    return ceil_div(rows, mr) * per_a + vectors * (machine.column_balancing_cycles + depth * per_vector)
