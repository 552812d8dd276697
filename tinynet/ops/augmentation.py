"""The random changes of samples that their targets must follow: flips, warps and mixing.

Each op's second input holds its random choices, so applying it to another tensor repeats the same change.
"""

import math

from tinynet._util.checks import check_bool, check_float, check_int
from tinynet.ir.tensor import Spec, Tensor, composite, primitive
from tinynet.ops.modes import uniform
from tinynet.ops.movement import axis_index
from tinynet.ops.pointwise import cos, exp, log, maximum, sqrt, where
from tinynet.ops.warping import rescaled, warp

_TINY = 1e-30  # keeps 0 / 0 away


@composite
def flip(x: Tensor, chosen: Tensor, *, axis: int) -> Tensor:
    """`x` reversed along an axis in the samples where `chosen` is above zero."""
    return where(chosen, x[*[slice(None)] * axis_index(axis, x), ::-1], x)


@primitive
def roll_batch(x: Tensor, *, step: int) -> Spec:
    """Sample i of the result is sample i + `step` of `x`, where `step` is 1 or −1 and the batch wraps around."""
    if abs(check_int(step, "step", -1)) != 1 or not x.batched:
        raise ValueError(f"roll_batch needs samples and a step of 1 or -1, not {x!r} and {step}")
    return x.spec


roll_batch.differentiate(lambda y, dy: [roll_batch(dy, step=-y.attrs["step"])])


@composite
def mix(x: Tensor, share: Tensor) -> Tensor:
    """That `share` of each sample, and for the rest the next sample of the batch."""
    partner = roll_batch(x, step=1)
    return (x - partner) * share + partner


def larger_beta(alpha: float) -> Tensor:
    """max(λ, 1 − λ) for each sample, with λ drawn from Beta(alpha, alpha).

    This is Devroye's exact formula (1996), which unlike the usual methods rejects no draws.
    """
    power = exp(log(uniform(())) * (1 / alpha))
    spread = (1 - power) * cos(uniform(()) * (math.pi / 2)) ** 2
    return 0.5 + 0.5 * sqrt(spread / maximum(power + spread, _TINY))


@composite
def followed_by_targets(y: Tensor, change: Tensor, *, fill: float | None, nearest: bool | None) -> Tensor:
    """`y`, marked as a result of the `flip`, `warp` or `mix` node `change`, which `fit` repeats on the targets.

    `fill` and `nearest` are for a warp of the targets. Where they are None, `fit` chooses.
    """
    if fill is not None:
        check_float(fill, "fill")
    if nearest is not None:
        check_bool(nearest, "nearest")
    return y


@composite
def uncropped(x: Tensor) -> Tensor:
    """Stands for a patch of `x` in a trace that serves both modes, and so can have only the shape of inference."""
    raise ValueError("a RandomCrop with predict_whole changes shapes; outside fit, call the model with training=True")


uncropped.infer_type = lambda x: x.spec


def repeat_move(move: Tensor, x: Tensor, *, fill: float, nearest: bool) -> Tensor:
    """Move `x` as the `flip` or `warp` node `move` moves its input. `x` may show the same scene at another size."""
    source, choices = move.inputs
    if move.op is flip:
        return flip(x, choices, **move.attrs)
    extent, own_extent = source.shape[1:], x.shape[1:]
    sizes = list(zip(extent, move.shape[1:], own_extent, strict=True))
    if any(max(before, own) % min(before, own) or after * own % before for before, after, own in sizes):
        raise ValueError(
            f"a target of size {own_extent} cannot be moved with an input of {extent} that becomes {move.shape[1:]}; "
            "its size must be a whole multiple or fraction of the input's"
        )
    size = tuple(after * own // before for before, after, own in sizes)
    return warp(x, rescaled(choices, extent, own_extent), size=size, fill=fill, nearest=nearest)
