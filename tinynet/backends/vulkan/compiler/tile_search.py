"""What the searches for the direct kernel's tile and the GEMM kernel's share. Candidates are the rows of an array."""

from collections.abc import Iterable

import numpy as np

from tinynet.ir.tensor import Array

SHARED_WORDS_OVERHEAD = 256  # the shared memory that the driver adds to each workgroup


def cartesian(*options: Iterable[int]) -> Array:
    """Every combination, one a row."""
    return np.stack(np.meshgrid(*map(list, options), indexing="ij"), -1).reshape(-1, len(options))


def best_tiles(tiles: Array, times: Array, keep: int) -> tuple[Array, Array]:
    """The `keep` quickest tiles and their times, the quickest first. An infinite time marks an illegal tile."""
    order = np.array([times.argmin()]) if keep == 1 and len(times) else times.argsort(kind="stable")[:keep]
    order = order[np.isfinite(times[order])]
    return tiles[order], times[order]
