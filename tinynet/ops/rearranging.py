"""Rearrangements that imported models use. Each is one op, so that it holds at any input size and exports as one."""

from collections.abc import Sequence

from tinynet._util.checks import check_int, check_int_tuple
from tinynet.ir.tensor import Tensor, composite
from tinynet.ops.movement import reshape, transpose


@composite
def shuffle_channels(x: Tensor, *, groups: int) -> Tensor:
    """ShuffleNet's shuffle: the first channel of each group, then the second of each, and so on."""
    if not x.shape or x.shape[0] % check_int(groups, "groups"):
        raise ValueError(f"{groups} groups do not divide the channels of {x.shape}")
    return reshape(transpose(reshape(x, shape=(groups, x.shape[0] // groups, -1)), axes=(1, 0, 2)), shape=x.shape)


@composite
def crop_like(x: Tensor, reference: Tensor, *, offsets: Sequence[int]) -> Tensor:
    """The part of `x` that has the shape of `reference`, and starts at an offset on each axis."""
    starts = check_int_tuple(offsets, len(x.shape), "offsets", 0)
    ends = [start + size for start, size in zip(starts, reference.shape, strict=False)]
    if len(reference.shape) != len(x.shape) or any(end > size for end, size in zip(ends, x.shape, strict=True)):
        raise ValueError(f"a crop of {reference.shape} from {starts} on does not lie within {x.shape}")
    return x[*map(slice, starts, ends)]
