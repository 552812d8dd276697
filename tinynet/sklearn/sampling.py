"""The order in which training visits the rows of a weighted table.

A row's weight is how often it is drawn, rather than a factor on its loss, so one plan serves with and without weights.
"""

from collections.abc import Iterator

import numpy as np

from tinynet._util.intmath import ceil_div
from tinynet.ir.tensor import Array

_MIN_ROUND_SAMPLES = 2**16  # A round is one call to the back end, so on a small table it spans many epochs.


def merge_equal_rows(x: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """Return the position of one of each distinct (input, target) pair, and the total weight of its copies.

    They come in an order that follows from the values. So a model does not depend on the order of the table's rows, and
    a weight of 2 gives the very same model as a repeated row.
    """
    rows = np.column_stack([x, y.astype(np.float32)])
    as_bytes = np.ascontiguousarray(rows).view(np.dtype((np.void, rows.shape[1] * rows.itemsize))).ravel()
    _, positions, groups = np.unique(as_bytes, return_index=True, return_inverse=True)
    return positions, np.bincount(groups, weights)


def orders(rows: Array, weights: Array, steps: int, batch_size: int, rng: np.random.Generator) -> Iterator[Array]:
    """Yield shuffled rounds of `rows` that fill `steps` batches in all.

    Within a round, each row's count is in proportion to its weight, to within one (systematic sampling).
    """
    shares = np.cumsum(weights)
    shares /= shares[-1]
    steps_per_round = ceil_div(max(len(rows), _MIN_ROUND_SAMPLES), batch_size)
    for start in range(0, steps, steps_per_round):
        samples = min(steps_per_round, steps - start) * batch_size
        ends = np.minimum(shares * samples + rng.random(), samples).astype(np.intp)
        order = np.repeat(rows, np.diff(ends, prepend=0))
        rng.shuffle(order)
        yield order
