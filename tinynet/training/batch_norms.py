"""What training must see to for batch norm: batches that have statistics, and updates in the order of the calls."""

import itertools
from collections.abc import Iterator, Sequence

from tinynet.ir.tensor import Tensor, topological
from tinynet.layers.tracing import layer_output
from tinynet.ops.normalization import batch_norm_training
from tinynet.passes.resolve_modes import numbered_tracks
from tinynet.training.data import Examples

_LOOKAHEAD = 100  # batches of one sample, after which a stream is taken to have no larger one


def in_call_order(traced: Sequence[Tensor]) -> list[Tensor]:
    """The same graph, in which a shared layer moves its running statistics in the order in which it was called."""
    calls = [node for node in topological(traced) if node.op is layer_output]
    return numbered_tracks(traced, sorted(calls, key=lambda node: node.attrs["call"].number))


def needs_two_samples(results: Sequence[Tensor]) -> bool:
    """Whether a batch norm in a training graph gets just one value a channel from each sample."""
    return any(node.op is batch_norm_training and node.size == node.shape[0] for node in topological(results))


def one_value_a_channel(ranks: int = 1) -> ValueError:
    each = "every batch has one sample" if ranks == 1 else f"some of the {ranks} ranks get one sample of every batch"
    return ValueError(
        f"{each}, so a BatchNorm sees one value a channel and gives its bias whatever the input; "
        f"use batches of at least {2 * ranks} samples, use LayerNorm or GroupNorm, or freeze the layer"
    )


def with_a_larger_batch(first: Examples, rest: Iterator[Examples]) -> list[Examples]:
    """The batches of a stream that begins with a single sample, read ahead up to the first larger one."""
    held = []
    for examples in itertools.chain([first], itertools.islice(rest, _LOOKAHEAD)):
        examples.arrays = [array.copy() for array in examples.arrays]  # a stream may refill one buffer
        held.append(examples)
        if examples.count > 1:
            return held
    raise one_value_a_channel()
