"""Augmentation that moves pixels: flips, crops and affine maps. Masks and other targets move along."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from functools import partial

import numpy as np

from tinynet import ops
from tinynet._util.checks import (
    MAX_RANK,
    check_bool,
    check_choice,
    check_float,
    check_int_tuple,
    check_positive,
    check_shape,
)
from tinynet.ir.tensor import Array, Shape, Spec, Tensor
from tinynet.layers.augmentation import Augmentation, between, check_fraction, check_interval
from tinynet.layers.builtin import built_in, layer_fields
from tinynet.layers.tracing import fixed_mode
from tinynet.ops.augmentation import flip, followed_by_targets, repeat_move, uncropped
from tinynet.ops.convolution import spatial_rank
from tinynet.ops.pointwise import broadcast_like
from tinynet.ops.warping import warp

_IS_NEAREST = {"linear": False, "nearest": True}
_FLIPPED_AXES = {"horizontal": (-1,), "vertical": (-2,), "both": (-2, -1)}
_MAX_SHEAR = 90  # degrees, at which the tangent is infinite

Move = Callable[[Tensor], Tensor]  # applies one `flip` or `warp`


@layer_fields
class _Geometric(Augmentation):
    """An augmentation that moves the cells of its first input, and those of further inputs and of targets alike."""

    _: KW_ONLY
    move_targets: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bool(self.move_targets, "move_targets")

    def _moves(self, x: Tensor) -> Sequence[Move]:
        """Draw the moves that training applies to `x`, one after the other."""
        raise NotImplementedError

    def _target_options(self) -> tuple[float | None, bool | None]:
        """Return the `fill` and `nearest` of the targets, with None for what the user has left open."""
        return 0.0, None

    def _at_inference(self, x: Tensor, size: Shape) -> Tensor:
        """Return what stands for a result of this size outside training."""
        return x

    def forward(self, x: Tensor, *targets: Tensor) -> Tensor | tuple[Tensor, ...]:
        fill, nearest = self._target_options()
        if targets and fill is None:
            raise ValueError(
                "give it a target_fill for the targets' pixels that come from outside, such as the loss's ignore_label"
            )
        inputs = [x, *(_with_channels(target, spatial_rank(x)) for target in targets)]
        moved = inputs
        # Further inputs may be labels, which cannot be blended, so they are interpolated only on request.
        targets_take_nearest = True if nearest is None else nearest
        for move in self._moves(x):
            y = move(moved[0])
            moved = [y, *(repeat_move(y, each, fill=fill or 0.0, nearest=targets_take_nearest) for each in moved[1:])]
            if self.move_targets:
                moved = [followed_by_targets(each, y, fill=fill, nearest=nearest) for each in moved]
        results = [ops.by_mode(y, self._at_inference(each, y.shape[1:])) for y, each in zip(moved, inputs, strict=True)]
        if not targets:
            return results[0]
        pairs = zip(results, (x, *targets), strict=True)  # a mask that came without a channel axis loses it again
        return tuple(y if len(y.shape) == len(given.shape) else y[0] for y, given in pairs)


def _with_channels(target: Tensor, rank: int) -> Tensor:
    """Give a mask of labels the channel axis that it may lack."""
    if len(target.shape) not in (rank, rank + 1):
        raise ValueError(f"a target that is moved needs the input's {rank} spatial axes, but has {target.shape}")
    return target[None] if len(target.shape) == rank else target


def _flip_half(x: Tensor, axis: int) -> Tensor:
    """Mirror each sample with probability one half."""
    return flip(x, ops.uniform(()) - 0.5, axis=axis)


@built_in
class RandomFlip(_Geometric):
    """In training, each sample is mirrored with probability one half, along each of some axes. At inference, y = x.

    The input is (channels, *spatial), and so is the output. Further inputs, such as a mask, are mirrored alike.

    Args:
        axes: "horizontal" (the last axis), "vertical" (the one before), "both", or the numbers of axes of a sample.
        move_targets: Whether `fit` mirrors targets that have a value for each pixel too. For an image or a volume, it
            then refuses a vector of targets other than classes, because boxes and key points would not follow. Set it
            to False if such targets stay true in the mirror image.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    axes: str | int | tuple[int, ...] = "horizontal"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._axes():
            raise ValueError('a RandomFlip needs at least one axis, as in RandomFlip("horizontal")')

    def _axes(self) -> Shape:
        if isinstance(self.axes, str):
            return check_choice(self.axes, _FLIPPED_AXES, "axes")
        return check_shape(self.axes, "axes", -MAX_RANK)

    def _moves(self, x: Tensor) -> Sequence[Move]:
        rank = spatial_rank(x)
        if not all(1 <= abs(axis) <= rank for axis in self._axes()):
            raise ValueError(f"it flips only the spatial axes, 1 to {rank} or -{rank} to -1, not {self.axes!r}")
        axes = sorted({axis % (rank + 1) for axis in self._axes()})
        return [partial(_flip_half, axis=axis) for axis in axes]


@layer_fields
class _Warping(_Geometric):
    """A geometric augmentation that can bring pixels from outside the sample into view."""

    _: KW_ONLY
    fill: float = 0.0
    target_fill: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float(self.fill, "fill")
        if self.target_fill is not None:
            check_float(self.target_fill, "target_fill")

    def _warp(self, x: Tensor, transform: Tensor, size: Shape, *, nearest: bool) -> Tensor:
        for_each_sample = broadcast_like(transform, Spec(transform.shape, True))
        return warp(x, for_each_sample, size=size, fill=self.fill, nearest=nearest)


def _translation(offsets: Tensor) -> Tensor:
    """The part of a transform that adds these offsets, of shape (axes, 1)."""
    rank = offsets.shape[0]
    return offsets * ops.constant(np.eye(rank + 1)[rank])


@built_in
class RandomCrop(_Warping):
    """In training, a window at a random place of the padded sample. At inference, the window in the middle.

    The input is (channels, *spatial), and the output (channels, *size). Further inputs, such as a mask, are cropped
    alike. Without `size`, it shifts samples by up to `padding` whole cells, and at inference y = x.

    Args:
        size: The window's size, as one number or one for each axis. By default it is that of the input.
        padding: The cells added to both ends of each axis, as one number or one for each axis.
        predict_whole: Crop only in training, so that y = x at inference. The layers after it must take any size.
        fill: The value of the padding.
        target_fill: The value of the padding in a target. By default `fit` leaves those cells out of the loss.
        move_targets: Whether `fit` crops targets that have a value for each pixel too. For an image or a volume, it
            then refuses a vector of targets other than classes, because boxes and key points would not follow. Set it
            to False if such targets stay true for every window.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    size: int | tuple[int, ...] | None = None
    padding: int | tuple[int, ...] = 0
    _: KW_ONLY
    predict_whole: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is not None:
            check_shape(self.size, "size")
        if not any(check_shape(self.padding, "padding", 0)) and self.size is None:
            raise ValueError("a RandomCrop needs a size or padding, as in RandomCrop(padding=4)")
        check_bool(self.predict_whole, "predict_whole")

    @property
    def crops_at_inference(self) -> bool:
        """Whether predictions see only the middle window."""
        return self.size is not None and not self.predict_whole

    def forward(self, x: Tensor, *targets: Tensor) -> Tensor | tuple[Tensor, ...]:
        if self.size is None or not self.predict_whole or fixed_mode.get():
            return super().forward(x, *targets)
        # The two modes differ in shape, and this trace is not known to be for training, so it has that of inference.
        whole = tuple(ops.by_mode(uncropped(each), each) for each in (x, *targets))
        return whole if targets else whole[0]

    def _target_options(self) -> tuple[float | None, bool | None]:
        fill = self.target_fill if np.any(self.padding) else 0.0  # without padding, no cell comes from outside
        return fill, True

    def _moves(self, x: Tensor) -> Sequence[Move]:
        rank, extent = spatial_rank(x), x.shape[1:]
        size = extent if self.size is None else check_int_tuple(self.size, rank, "size")
        if np.greater(size, extent).any():
            raise ValueError(f"a window of {size} is larger than the sample; put a ZeroPad layer first")
        padding = np.array(check_int_tuple(self.padding, rank, "padding", 0))
        # The window can start at `slack` + 1 places. A warp counts from the centres, so the middle place is offset 0.
        slack = (np.subtract(extent, size) + 2 * padding)[:, None]
        offsets = ops.floor(ops.uniform((rank, 1)) * (slack + 1)) - slack / 2
        transform = _translation(offsets) + np.eye(rank, rank + 1)
        return [partial(self._warp, transform=transform, size=size, nearest=True)]

    def _at_inference(self, x: Tensor, size: Shape) -> Tensor:
        if size == x.shape[1:]:
            return x
        starts = [(cells - kept) // 2 for cells, kept in zip(x.shape[1:], size, strict=True)]
        return x[:, *(slice(start, start + kept) for start, kept in zip(starts, size, strict=True))]


def _in_plane(matrix: Sequence[Sequence[int]], rank: int) -> Array:
    """A transform that has this 2×2 matrix for the last two axes, and is otherwise zero."""
    return np.pad(matrix, ((rank - 2, 0), (rank - 2, 1)))


@built_in
class RandomAffine(_Warping):
    """In training, each sample is shifted, and then turned, sheared and zoomed about the centre. At inference, y = x.

    The input is (channels, *spatial), and so is the output. Further inputs, such as a mask, are moved alike. Each
    amount is uniform in its range. Rotation and shear act on the last two axes, so a signal can have neither.

    Args:
        rotation: The largest angle each way, in degrees.
        shift: The largest shift each way, as a share of the axis: one number, or one for each axis.
        scale: The range of the zoom factor: (low, high), or s for 1 − s to 1 + s.
        shear: The largest slant of the columns each way, in degrees.
        interpolation: "linear" or "nearest".
        target_interpolation: The same for targets. By default it is "linear" only for those that `fit` knows to be
            images or other amounts.
        fill: The value of everything outside the sample.
        target_fill: That value in a target. By default `fit` leaves such pixels out of the loss.
        move_targets: Whether `fit` moves targets that have a value for each pixel too. For an image or a volume, it
            then refuses a vector of targets other than classes, because boxes and key points would not follow. Set it
            to False if such targets stay true after the move.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rotation: float = 0.0
    _: KW_ONLY
    shift: float | tuple[float, ...] = 0.0
    scale: float | tuple[float, float] = 0.0
    shear: float = 0.0
    interpolation: str = "linear"
    target_interpolation: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float(self.rotation, "rotation", 0)
        check_float(self.shear, "shear", 0, _MAX_SHEAR)
        for share in self.shift if isinstance(self.shift, tuple) else (self.shift,):
            check_fraction(share, "shift, a share of the axis,")
        check_choice(self.interpolation, _IS_NEAREST, "interpolation")
        self._target_options()
        if self._zoom_range() == (1, 1) and not (self.rotation or self.shear or np.any(self.shift)):
            raise ValueError("a RandomAffine needs a rotation, shift, scale or shear, as in RandomAffine(rotation=10)")

    def _zoom_range(self) -> tuple[float, float]:
        if not isinstance(self.scale, tuple):
            return 1 - check_float(self.scale, "scale", 0, 1), 1 + self.scale
        low, high = check_interval(self.scale, "scale")
        return check_positive(low, "scale"), high

    def _target_options(self) -> tuple[float | None, bool | None]:
        given = self.target_interpolation
        return self.target_fill, None if given is None else check_choice(given, _IS_NEAREST, "target_interpolation")

    def _linear_part(self, rank: int) -> Tensor:
        """Return the matrix that takes a position in the output to one in the input, with a last column of zeros."""
        shrink = 1 / between(*self._zoom_range())
        if not (self.rotation or self.shear):
            return shrink * np.eye(rank, rank + 1)
        if rank < 2:
            raise ValueError("a signal cannot be rotated or sheared; give only shift and scale")
        angle, slant = (between(-math.radians(most), math.radians(most)) for most in (self.rotation, self.shear))
        cosine, sine, tangent = ops.cos(angle) * shrink, ops.sin(angle) * shrink, ops.sin(slant) / ops.cos(slant)
        matrix = cosine * _in_plane([[1, 0], [0, 1]], rank) + sine * _in_plane([[0, -1], [1, 0]], rank)
        if self.shear:  # the rotation times [[1, 0], [tangent, 1]]
            matrix += cosine * tangent * _in_plane([[0, 0], [1, 0]], rank)
            matrix += sine * tangent * _in_plane([[-1, 0], [0, 0]], rank)
        if rank > 2:  # the depth is only zoomed
            matrix += shrink * (np.eye(rank, rank + 1) - _in_plane([[1, 0], [0, 1]], rank))
        return matrix

    def _moves(self, x: Tensor) -> Sequence[Move]:
        rank, size = spatial_rank(x), x.shape[1:]
        if np.shape(self.shift) not in ((), (rank,)):
            raise ValueError(f"shift takes one number, or one for each of {rank} axes, not {self.shift}")
        transform = self._linear_part(rank)
        if np.any(self.shift):
            transform += _translation((ops.uniform((rank, 1)) * 2 - 1) * np.multiply(self.shift, size)[:, None])
        return [partial(self._warp, transform=transform, size=size, nearest=_IS_NEAREST[self.interpolation])]
