"""Holding out a share of the samples for validation."""

import numpy as np

from tinynet._util.checks import check_float, check_positive
from tinynet.ir.tensor import Array

# The model's seed is not used, so that models that are compared, fine-tuned or resumed all hold out the same samples.
_SEED = 0


def strata_of(targets: Array) -> Array | None:
    """Return each sample's class, if these targets of a classifier give it just one."""
    if targets.ndim > 2:
        return None
    rows = targets.reshape(len(targets), -1)
    if rows.shape[1] > 1:
        return np.asarray(rows.argmax(1))
    return rows[:, 0] if (rows == np.floor(rows)).all() else None


def split_rows(count: int, share: float, strata: Array | None) -> tuple[Array, Array]:
    """Return the rows to train on and those to validate on, each in ascending order.

    Each stratum is held out in proportion to its size, but keeps at least one row for training.
    """
    held_out = max(1, round(count * check_float(check_positive(share, "validation"), "validation", below=1)))
    rows = np.random.default_rng(_SEED).permutation(count)
    classes = np.zeros(count) if strata is None else strata[rows]
    _, stratum, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    if held_out > count - len(sizes):
        each = "" if strata is None else f" of each of the {len(sizes)} classes"
        raise ValueError(f"validation={share} holds out {held_out} of {count} samples, but training needs one{each}")
    rank = np.empty(count)  # Within its stratum.
    rank[np.argsort(stratum, kind="stable")] = np.arange(count) - np.repeat(sizes.cumsum() - sizes, sizes)
    # Taking the rows in order of this priority gives each stratum its share, rounded (the method of Sainte-Laguë).
    # A stratum's last row is never taken.
    priority = np.where(rank + 1 < sizes[stratum], (rank + 0.5) / sizes[stratum], np.inf)
    rows = rows[np.argsort(priority, kind="stable")]
    return np.sort(rows[held_out:]), np.sort(rows[:held_out])
