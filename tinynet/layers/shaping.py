"""Layers that rearrange, cut, pad or join the values of a sample."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY

from tinynet._util.checks import MAX_ELEMENTS, MAX_RANK, check_int, check_shape
from tinynet.ir.geometry import Padding, check_margins
from tinynet.ir.tensor import Tensor
from tinynet.layers.base import Layer
from tinynet.layers.builtin import Spatial, built_in
from tinynet.ops.movement import axis_index, concat, pad, reshape


class _Reshaping(Layer):
    def check_inputs(self, x: Tensor) -> None:
        # With another count of values, whatever follows notices; with the same count, nothing would.
        if self.built_for and x.shape != self.built_for[0] and x.size == math.prod(self.built_for[0]):
            raise ValueError(f"it was built for {self.built_for[0]}, and the same values would land in other places")


@built_in
class Flatten(_Reshaping):
    """Each sample as one vector, channel by channel."""

    def forward(self, x: Tensor) -> Tensor:
        return reshape(x, shape=(-1,))


@built_in
class Reshape(_Reshaping):
    """Each sample in a new shape, in which one size may be -1."""

    shape: int | Sequence[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.shape = check_shape(self.shape, "shape", -1)

    def forward(self, x: Tensor) -> Tensor:
        return reshape(x, shape=check_shape(self.shape, "shape", -1))


@built_in
class Concat(Layer):
    """Its inputs joined along an axis of the sample; by default, their channels."""

    axis: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(self.axis, "axis", -MAX_RANK)

    def forward(self, *inputs: Tensor) -> Tensor:
        return concat(*inputs, axis=self.axis)


@built_in
class Slice(Layer):
    """`[start:stop:step]`, as in Python, along an axis of the sample; by default, the channels."""

    start: int | None = None
    stop: int | None = None
    step: int = 1
    _: KW_ONLY
    axis: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for what, value in self.settings().items():
            if value is not None or what in ("step", "axis"):
                check_int(value, what, -MAX_ELEMENTS)
        if not self.step:
            raise ValueError("step must not be 0")

    def forward(self, x: Tensor) -> Tensor:
        return x[*[slice(None)] * axis_index(self.axis, x), self.start : self.stop : self.step]


@built_in
class _Margins(Spatial):
    """A layer that adds or removes a border."""

    widths: Padding

    def __post_init__(self) -> None:
        super().__post_init__()
        check_margins(self.widths, self.rank, "widths")


class _ZeroPad(_Margins):
    def forward(self, x: Tensor) -> Tensor:
        return pad(x, widths=((0, 0), *check_margins(self.widths, self.rank, "widths")))


class _Crop(_Margins):
    def forward(self, x: Tensor) -> Tensor:
        pairs = check_margins(self.widths, self.rank, "widths")
        return x[:, *(slice(before, -after or None) for before, after in pairs)]


@built_in
class ZeroPad1D(_ZeroPad):
    """Zeros at the ends of (channels, length): one width, or (before, after)."""

    rank = 1


@built_in
class ZeroPad2D(_ZeroPad):
    """Zeros around (channels, height, width): one width, or a width or a (before, after) pair for each axis."""

    rank = 2


@built_in
class Crop1D(_Crop):
    """(channels, length) without its ends: one width, or (before, after)."""

    rank = 1


@built_in
class Crop2D(_Crop):
    """(channels, height, width) without its border: one width, or a width or a (before, after) pair for each axis."""

    rank = 2
