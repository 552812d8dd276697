"""The defaults that follow from a table's size.

They were chosen by cross-validation on scikit-learn's bundled data sets and on synthetic ones of up to 24,000 rows.
"""

import math

_SMALL_TABLE_ROWS = 1000  # Below this, a second hidden layer is slower and no more accurate.
_ENOUGH_ROWS = 4000  # Repeats of the same rows lengthen training only up to this many.
_BATCH_SIZES = (32, 256)  # the least and the most
_EPOCHS = 30
_MIN_SAMPLES = 3200  # A tiny table gets more epochs, so that Adam has enough steps to converge.
_DECAY_AT_ONE_ROW = 20.0  # for each hidden layer
_MAX_SHRINKAGE = 0.1  # the largest share of a weight that the default decay removes in one step
_LEARNING_RATE = 0.02
_REFERENCE_WIDTH = 128
_SMOOTHING_ROWS = 10
_MAX_SMOOTHING = 0.03


def effective_rows(distinct_rows: int, total_weight: float) -> int:
    """Return the rows in an epoch, which is also the size that the other defaults go by."""
    return max(distinct_rows, round(min(total_weight, _ENOUGH_ROWS)))


def largest_batch(rows: int) -> int:
    """Return the limit on the batch size, beyond which a batch would only repeat rows."""
    return max(rows, _BATCH_SIZES[0])


def default_hidden(rows: int) -> tuple[int, ...]:
    """Return the sizes of the hidden layers."""
    return (128,) if rows < _SMALL_TABLE_ROWS else (128, 64)


def default_batch_size(rows: int) -> int:
    """Return the power of two that is nearest to √(2·rows), within limits."""
    least, most = _BATCH_SIZES
    return min(max(1 << round(math.log2(2 * rows) / 2), least), most)


def default_epochs(rows: int) -> int:
    """Return the number of passes over the rows."""
    return max(_EPOCHS, _MIN_SAMPLES // max(rows, _BATCH_SIZES[0]))


def default_learning_rate(hidden: tuple[int, ...]) -> float:
    """Return Adam's peak rate. All of a unit's weights move by about that much, so wide layers need less."""
    return _LEARNING_RATE * _REFERENCE_WIDTH / max([_REFERENCE_WIDTH, *hidden])


def default_weight_decay(rows: float, hidden: tuple[int, ...], learning_rate: float) -> float:
    """Return the decoupled decay, which is the main regulariser, and so falls as the data grows."""
    return min(_DECAY_AT_ONE_ROW * len(hidden) / math.sqrt(rows), _MAX_SHRINKAGE / learning_rate)


def label_smoothing(rows: float) -> float:
    """Return the share of each label that is spread over all classes.

    As in Laplace's rule of succession it stands for a few imagined rows, so a large table's rare classes keep their
    small probabilities.
    """
    return min(_SMOOTHING_ROWS / rows, _MAX_SMOOTHING)
