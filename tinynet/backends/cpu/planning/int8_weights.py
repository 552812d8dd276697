"""int8 weights as words, in the order in which the words of their activations hold the inputs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tinynet.backends.cpu.machine import WORD_BYTES
from tinynet.backends.reference import evaluate
from tinynet.ir.geometry import Geometry, table_array, table_rows
from tinynet.ir.tensor import Array, Tensor

Rearrangement = Callable[[Array], Array]


def in_word_order(values: Array, axis: int, channels: int, per_word: int) -> Array:
    """Weights with the flattened image on one `axis` put in the order [word of channels][cell][channel]."""
    order = np.arange(values.shape[axis]).reshape(channels // per_word, per_word, -1).swapaxes(1, 2)
    return values.take(order.ravel(), axis)


def taps_as_channels(values: Array, per_word: int) -> Array:
    """Filters on one channel as filters on `per_word` channels, which are adjacent columns."""
    padded = np.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, -values.shape[-1] % per_word)])
    return padded.reshape(len(values), -1, per_word).swapaxes(1, 2)


class PackedWeights(NamedTuple):
    """How the int8 weights `source`, of geometry `old`, become words of geometry `new`."""

    source: Tensor
    old: Geometry
    new: Geometry
    transposed: bool
    channels_per_word: int
    zero: int  # the shift of the activations
    rearrangements: tuple[Rearrangement, ...] = ()  # which bring `source` to the geometry `old`

    def fill(self, words: Array, *initial_sums: Array) -> None:
        """Write the present value of the weights into `words`, and what makes up for a shift into `initial_sums`."""
        source, old, new, transposed, per_word, zero, rearrangements = self
        merged = old.groups // new.groups  # old groups in each new one
        values = evaluate([source])[0]
        for rearrange in rearrangements:
            values = rearrange(values)
        values = values.reshape(*old.weight_shape[:2], -1)
        for sums in initial_sums:
            sums[: len(values)] = -zero * values.sum((1, 2), np.int64)
        if old.table:
            values = values * table_array(old.table)[:, :, None]
        # `values` becomes [group][merged group][output][input][tap], and `target` [group][output][word][tap].
        values = values.reshape(new.groups, merged, -1, *values.shape[1:])
        target = words.reshape(new.groups, -1, new.weight_shape[1], values.shape[-1])
        if transposed:
            values, target = values.swapaxes(2, 3), target.swapaxes(1, 2)
        outputs, inputs, taps = values.shape[2:]
        padded = np.zeros((*target.shape[:2], target.shape[2] * per_word, taps), f"<i{WORD_BYTES // per_word}")
        for group in range(merged):  # merged groups form a block-diagonal matrix
            padded[:, group * outputs : (group + 1) * outputs, group * inputs : (group + 1) * inputs] = values[:, group]
        channels_last = padded.reshape(*target.shape[:3], per_word, taps).swapaxes(3, 4).copy()
        target[...] = channels_last.view("<i4")[..., 0]


def word_geometry(old: Geometry, transposed: bool, input_words: int, channels_per_word: int) -> Geometry:
    """The geometry of an integer op with its input counted in words. Groups merge until they fill whole words."""
    inputs, outputs = (
        (old.narrow_channels, old.wide_channels) if transposed else (old.wide_channels, old.narrow_channels)
    )
    merged = channels_per_word // math.gcd(channels_per_word, inputs // old.groups)
    groups, table = old.groups // merged if old.groups % merged == 0 else 1, None
    if groups == 1 and old.groups > merged:
        # The groups cannot merge evenly, so a connection table lists the words that each output reads.
        input_groups, output_groups = (np.arange(count) * old.groups // count for count in (inputs, outputs))
        connected = input_groups == output_groups[:, None]
        reads_word = np.logical_or.reduceat(connected, range(0, inputs, channels_per_word), axis=1)
        table = table_rows(reads_word.T if transposed else reads_word)
    wide, narrow = (outputs, input_words) if transposed else (input_words, outputs)
    return Geometry(old.axes, wide, narrow, groups, table)
