"""The GEMM kernel's tile, and the sizes that follow from it. The kernel and the search for a tile share these."""

from typing import Any, NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.fragments import Engine
from tinynet.backends.vulkan.kernels.gemm_problem import GemmShape
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS

_LONGEST_TRUNCATED_SUM = 120  # matrix units truncate each sum, and the bias of more products would cost accuracy


class Box(NamedTuple):
    """An operand's tile in shared memory. A fragment spans neighbouring lines, and a part of one column's depth."""

    lines: Any
    columns: Any
    depth: Any

    @property
    def elements(self) -> Any:
        return self.lines * self.columns * self.depth

    def pitch(self, engine: Engine) -> Any:
        """The elements between two lines: an odd number of vectors, so that a fragment spans all banks."""
        return (self.columns * self.depth // engine.chunk | 1) * engine.chunk


class GemmTile(NamedTuple):
    """Fields are numbers, or arrays of them when the search weighs many tiles at once.

    The size that counts terms (`k`, or `n` in a weight gradient) is that of one shared tap.
    """

    m: Any
    n: Any
    k: Any
    warps_m: Any
    warps_n: Any
    warps_k: Any  # these share the tile's k, and add their sums in shared memory
    columns: Any  # of the tile's pixels
    splits: Any  # the workgroups that share a tile of C

    @property
    def warps(self) -> Any:
        return self.warps_m * self.warps_n * self.warps_k

    def lines(self, shape: GemmShape) -> Any:
        return (self.k if shape.gradient else self.m) // self.columns

    def pixel_blocks(self, shape: GemmShape) -> tuple[Any, Any]:
        return ceil_div(shape.lines, self.lines(shape)), ceil_div(shape.columns, self.columns)

    def blocks(self, shape: GemmShape) -> tuple[Any, Any, Any]:
        """The tiles along M, N and K."""
        down, across = self.pixel_blocks(shape)
        if shape.gradient:
            return ceil_div(shape.channels, self.m), ceil_div(shape.terms, self.n), down * across
        return down * across, ceil_div(shape.channels, self.n), ceil_div(shape.terms, self.k)

    def steps(self, shape: GemmShape) -> Any:
        return ceil_div(self.blocks(shape)[2], self.splits)

    def workgroups(self, shape: GemmShape) -> Any:
        along_m, along_n, _ = self.blocks(shape)
        return along_m * along_n * shape.products * self.splits

    def sums_n(self, shape: GemmShape) -> Any:
        """The columns of the tile of C."""
        return self.n * shape.taps if shape.gradient else self.n

    def fragments(self, shape: GemmShape, engine: Engine) -> tuple[Any, Any]:
        """One warp's fragments of C, along M and along N."""
        return self.m // self.warps_m // engine.shape.m, self.sums_n(shape) // self.warps_n // engine.shape.n

    def sums_apart(self, shape: GemmShape, engine: Engine) -> Any:
        """Whether each step's products are summed on their own, and that result is added in ordinary arithmetic."""
        in_step = 3 * self.k // self.warps_k // engine.shape.k * (1 if shape.gradient else shape.taps)
        return engine.split & (self.steps(shape) > 1) & (in_step * self.steps(shape) > _LONGEST_TRUNCATED_SUM)

    def boxes(self, shape: GemmShape) -> tuple[Box, Box]:
        """Those of A and of B."""
        lines = self.lines(shape)
        cells = (self.columns - 1) * shape.column_step + (shape.taps - 1) * shape.tap_step + 1
        if shape.gradient:
            return Box(lines, self.columns, self.m), Box(lines, cells, self.n)
        weights = Box(self.n, shape.taps, self.k) if shape.b.k_contiguous else Box(self.k, shape.taps, self.n)
        return Box(lines, cells, self.k), weights

    def staging_words(self, shape: GemmShape, engine: Engine) -> Any:
        elements = sum(box.lines * box.pitch(engine) for box in self.boxes(shape))
        return elements * (1 + engine.split) // engine.shape.element.per_word

    def sums_pitch(self, shape: GemmShape) -> Any:
        """The words between two rows of C in shared memory. Rows that a warp stores at once lie in different banks."""
        return self.sums_n(shape) + 2 * VECTOR_WORDS

    def strip_words(self, shape: GemmShape, engine: Engine) -> Any:
        """The shared memory for one row of fragments of C from every warp."""
        return self.warps_k * self.warps_m * engine.shape.m * self.sums_pitch(shape)

    def __str__(self) -> str:
        split = f", split-K {self.splits}" if self.splits > 1 else ""
        return f"tile {self.m}×{self.n}×{self.k}, warps {self.warps_m}×{self.warps_n}×{self.warps_k}{split}"
