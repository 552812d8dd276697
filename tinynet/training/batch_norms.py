"""What batch norm needs of training: batches large enough to have statistics, and updates in the order of its calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tinynet.ir.tensor import Tensor, topological
from tinynet.layers.tracing import layer_output
from tinynet.ops.normalization import batch_norm_training
from tinynet.passes.resolve_modes import numbered_tracks

if TYPE_CHECKING:  # A `Step` needs none of the data handling of `fit`.
    from tinynet.training.examples import Examples

_MAX_READ_AHEAD = 100  # After this many batches of one sample, a stream is assumed to have no larger one.


def with_tracks_in_call_order(traced: Sequence[Tensor]) -> list[Tensor]:
    """Return the graph with its `track` ops numbered, so that a shared layer updates its statistics in call order."""
    calls = [node for node in topological(traced) if node.op is layer_output]
    return numbered_tracks(traced, sorted(calls, key=lambda node: node.attrs["call"].number))


def needs_two_samples(results: Sequence[Tensor]) -> bool:
    """Return whether a batch norm in a training graph gets only one value per channel from each sample."""
    return any(node.op is batch_norm_training and node.size == node.shape[0] for node in topological(results))


def single_value_error(ranks: int = 1) -> ValueError:
    """Return the error for training in which a batch norm never has more than one value per channel."""
    each = "every batch has one sample" if ranks == 1 else f"some of the {ranks} ranks get one sample of every batch"
    return ValueError(
        f"{each}, so a BatchNorm sees one value a channel and gives its bias whatever the input; "
        f"use batches of at least {2 * ranks} samples, use LayerNorm or GroupNorm, or freeze the layer"
    )


def read_until_larger_batch(first: Examples, rest: Iterator[Examples]) -> list[Examples]:
    """Return a stream's batches from `first` up to the first one with several samples, or raise if none comes soon."""
    batches = []
    for examples in itertools.chain([first], itertools.islice(rest, _MAX_READ_AHEAD)):
        examples.arrays = [array.copy() for array in examples.arrays]  # A stream may reuse one buffer.
        batches.append(examples)
        if examples.count > 1:
            return batches
    raise single_value_error()
