"""Layers that rearrange, cut, pad or join the values of a sample."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY

from tinynet._util.checks import MAX_ELEMENTS, MAX_RANK, check_int, check_shape
from tinynet.ir.geometry import Padding, check_margins
from tinynet.ir.tensor import Tensor
from tinynet.layers.base import Layer
from tinynet.layers.builtin import Spatial, built_in, layer_fields
from tinynet.ops.movement import axis_index, concat, pad, reshape


class _Reshaping(Layer):
    """A layer that keeps the values in their order and changes only the shape."""

    def check_inputs(self, x: Tensor) -> None:
        # The next layer refuses another number of values. It cannot notice another shape with the same number, such
        # as a transposed image, so that is refused here.
        if self.built_for and x.shape != self.built_for[0] and x.size == math.prod(self.built_for[0]):
            raise ValueError(f"it was built for {self.built_for[0]}, and the same values would land in other places")


@built_in
class Flatten(_Reshaping):
    """Each sample as one vector, in row-major order: y = x.reshape(-1).

    Shapes, without the batch axis:
        input (channels, height, width) or any other, output (channels·height·width,)

    Args:
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    def forward(self, x: Tensor) -> Tensor:
        return reshape(x, shape=(-1,))


@built_in
class Reshape(_Reshaping):
    """Each sample in a new shape, in row-major order: y = x.reshape(shape).

    The input may have any shape with the same number of values.

    Args:
        shape: The output's shape, without the batch axis. One size may be -1, and is then inferred.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    shape: int | Sequence[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.shape = check_shape(self.shape, "shape", -1)

    def forward(self, x: Tensor) -> Tensor:
        return reshape(x, shape=check_shape(self.shape, "shape", -1))


@built_in
class Concat(Layer):
    """The inputs joined along one axis: y = concatenate([x1, x2, ...], axis).

    The inputs' shapes must agree on every other axis. Along `axis`, the output's size is the sum of theirs.

    Args:
        axis: The axis of a sample, not counting the batch axis. Axis 0 is the channels.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    axis: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(self.axis, "axis", -MAX_RANK)

    def forward(self, *inputs: Tensor) -> Tensor:
        return concat(*inputs, axis=self.axis)


@built_in
class Slice(Layer):
    """A Python slice of one axis: y = x[start:stop:step] along `axis`.

    The output has the shape of the input on every other axis.

    Args:
        start: The first index, or None to begin at the edge. A negative index counts from the end.
        stop: The index at which to stop, which is left out, or None to go on to the edge.
        step: The step between indices. A negative step reverses the axis.
        axis: The axis of a sample, not counting the batch axis. Axis 0 is the channels.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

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
        earlier_axes = [slice(None)] * axis_index(self.axis, x)
        return x[*earlier_axes, self.start : self.stop : self.step]


@layer_fields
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
    """A border of zeros: y[c, i + before] = x[c, i], and y is zero elsewhere.

    Shapes, without the batch axis:
        input (channels, length), output (channels, length + before + after)

    Args:
        widths: The border's width: a number for both ends, or (before, after).
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 1


@built_in
class ZeroPad2D(_ZeroPad):
    """A border of zeros: y[c, h + top, w + left] = x[c, h, w], and y is zero elsewhere.

    Shapes, without the batch axis:
        input (channels, height, width), output (channels, height + top + bottom, width + left + right)

    Args:
        widths: The border's width: one number, a number for each axis, or a (before, after) pair for each axis.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 2


@built_in
class Crop1D(_Crop):
    """The input without its border: y[c, i] = x[c, i + before].

    Shapes, without the batch axis:
        input (channels, length), output (channels, length − before − after)

    Args:
        widths: The border's width: a number for both ends, or (before, after).
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 1


@built_in
class Crop2D(_Crop):
    """The input without its border: y[c, h, w] = x[c, h + top, w + left].

    Shapes, without the batch axis:
        input (channels, height, width), output (channels, height − top − bottom, width − left − right)

    Args:
        widths: The border's width: one number, a number for each axis, or a (before, after) pair for each axis.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 2
