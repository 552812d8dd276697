"""Turning a table's columns into the network's inputs, with scikit-learn's scaler and encoder."""

import numpy as np
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tinynet.ir.tensor import Array
from tinynet.sklearn.columns import Columns


class FeatureEncoder:
    """The inputs for a table: its standardised numbers, a flag for each that may be missing, and one-hot categories.

    It is fitted to the `columns` and sample `weights` that it is made with.
    """

    def __init__(self, columns: Columns, weights: Array, max_categories: int) -> None:
        numbers, categories = columns
        missing = np.isnan(numbers)
        self.incomplete = np.flatnonzero(missing.any(0))
        self.scaler = self.one_hot = None
        if numbers.size:
            # A column without any value has no mean, so it counts as a constant one.
            filled = np.where(missing.all(0), 0.0, numbers) if len(self.incomplete) else numbers
            self.scaler = StandardScaler().fit(filled, sample_weight=None if (weights == 1).all() else weights)
            # Training leaves the weights of a constant input as they were drawn, so it must stay zero on new data.
            self.constant = np.flatnonzero(np.fmin.reduce(filled) == np.fmax.reduce(filled))
        if categories.size:
            self.one_hot = OneHotEncoder(
                handle_unknown="infrequent_if_exist", max_categories=max_categories, dtype=np.float32
            ).fit(categories)

    def encode(self, columns: Columns) -> Array:
        """Return a float32 row of inputs for each row of the columns."""
        numbers, categories = columns
        parts = []
        if self.scaler:
            z = (numbers - self.scaler.mean_) / self.scaler.scale_  # `transform` would check the array once more.
            missing = np.isnan(z)
            z[missing] = z[:, self.constant] = 0
            parts += [z, missing[:, self.incomplete]]
        if self.one_hot:
            parts.append(self.one_hot.transform(categories).toarray())
        return np.concatenate(parts, axis=1, dtype=np.float32)
