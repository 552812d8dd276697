"""Padding with copies of the input's own cells, and the public `pad` and pooling functions.

Those functions wrap the ops of the same names in `movement` and `pooling`. They add `mode` and `ceil_mode`, which both
come down to another kind or amount of padding.
"""

from collections.abc import Sequence

from tinynet._util.checks import check_bool, check_choice, check_int_tuple
from tinynet.ir.geometry import Padding, Sizes, ceil_mode_padding, check_padding, conv_padding
from tinynet.ir.tensor import Shape, Spec, Tensor, composite
from tinynet.ops import movement, pooling
from tinynet.ops.convolution import spatial_rank
from tinynet.ops.pointwise import broadcast_like

COPYING_MODES = ("reflect", "edge", "wrap")


def _margins(x: Tensor, axis: int, before: int, after: int, mode: str) -> tuple[list[Tensor], list[Tensor]]:
    """What goes before `x` along one axis and what goes after it: one tensor each, or none for a width of 0."""
    size = x.shape[axis]
    widest = {"reflect": size - 1, "wrap": size}.get(mode)
    if widest is not None and max(before, after) > widest:
        raise ValueError(
            f"{mode!r} padding can add at most {widest} cells to each end of axis {axis} of {x.shape}, "
            f'not {max(before, after)}; pad less, or use "edge"'
        )
    head, tail = {
        "reflect": (slice(before, 0, -1), slice(-2, -2 - after, -1)),
        "edge": (slice(1), slice(-1, None)),
        "wrap": (slice(-before, None), slice(after)),
    }[mode]

    def margin(cells: slice, width: int) -> list[Tensor]:
        shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
        return [broadcast_like(x[*[slice(None)] * axis, cells], Spec(shape, x.batched))] if width else []

    return margin(head, before), margin(tail, after)


@composite
def pad_with_copies(x: Tensor, *, widths: Sequence[Sequence[int]], mode: str) -> Tensor:
    """Padding in one of the `COPYING_MODES`. It stays one node so that tiling and the exports can see it whole."""
    check_choice(mode, dict.fromkeys(COPYING_MODES), "mode")
    for axis, (before, after) in enumerate(movement.check_pad_widths(x, widths)):
        if before or after:
            head, tail = _margins(x, axis, before, after, mode)
            x = movement.concat(*head, x, *tail, axis=axis)
    return x


@composite
def pad_for_conv(x: Tensor, *, kernel: Shape, stride: Sizes, dilation: Sizes, padding: Padding, mode: str) -> Tensor:
    """The padding of a convolution, made of copies. For a "same" mode with a stride, it depends on the size of `x`."""
    rank = spatial_rank(x)
    pads = check_padding(padding, rank)
    settings = {"kernel": kernel, "stride": stride, "dilation": dilation}
    windows = zip(x.shape[1:], *(check_int_tuple(value, rank, name) for name, value in settings.items()), strict=True)
    widths = [
        conv_padding(size, taps, step, spacing, pads if isinstance(pads, str) else pads[axis])
        for axis, (size, taps, step, spacing) in enumerate(windows)
    ]
    return pad_with_copies(x, widths=((0, 0), *widths), mode=mode)


def pad(x: Tensor, *, widths: Sequence[Sequence[int]], mode: str = "constant") -> Tensor:
    """A border around each sample, with one (before, after) pair of widths for each axis.

    The modes are NumPy's. With widths (2, 1), [1 2 3] becomes [0 0 1 2 3 0] for "constant", [3 2 1 2 3 2] for
    "reflect", [1 1 1 2 3 3] for "edge" and [2 3 1 2 3 1] for "wrap".
    """
    check_choice(mode, dict.fromkeys(("constant", *COPYING_MODES)), "mode")
    return movement.pad(x, widths=widths) if mode == "constant" else pad_with_copies(x, widths=widths, mode=mode)


def _pool_padding(x: Tensor, size: Sizes, stride: Sizes | None, padding: Padding, ceil_mode: bool) -> Padding:
    return ceil_mode_padding(spatial_rank(x), size, stride, padding) if check_bool(ceil_mode, "ceil_mode") else padding


def max_pool(
    x: Tensor, *, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid", ceil_mode: bool = False
) -> Tensor:
    """The maximum of each window. The stride defaults to the size. `ceil_mode` keeps a last, partial window."""
    return pooling.max_pool(x, size=size, stride=stride, padding=_pool_padding(x, size, stride, padding, ceil_mode))


def max_pool_positions(
    x: Tensor, *, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid", ceil_mode: bool = False
) -> Tensor:
    """Where in each window `max_pool` finds its first maximum: the window's cells count from 0, row by row."""
    padding = _pool_padding(x, size, stride, padding, ceil_mode)
    return pooling.max_pool_positions(x, size=size, stride=stride, padding=padding)


def avg_pool(
    x: Tensor,
    *,
    size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = "valid",
    count_padding: bool = True,
    ceil_mode: bool = False,
) -> Tensor:
    """The mean of each window. Padding counts as zeros or, without `count_padding`, not at all.

    `ceil_mode` keeps a last, partial window, of which the part beyond the padding never counts.
    """
    widened = _pool_padding(x, size, stride, padding, ceil_mode)
    if ceil_mode and check_bool(count_padding, "count_padding"):
        stated, total = (check_padding(pads, spatial_rank(x)) for pads in (padding, widened))
        if not isinstance(stated, str) and not isinstance(total, str) and stated != total:
            # The stated padding counts and the extra does not, so the first becomes real zeros of the input.
            x = movement.pad(x, widths=((0, 0), *stated)) if any(map(any, stated)) else x
            widened = tuple((0, new - old) for (_, old), (_, new) in zip(stated, total, strict=True))
            count_padding = False
    return pooling.avg_pool(x, size=size, stride=stride, padding=widened, count_padding=count_padding)
