"""The three linear primitives, each stated as the one sum that contract.comp computes."""

import math
from typing import NamedTuple

from tinynet.ir.geometry import Axis, Geometry
from tinynet.ir.tensor import Tensor
from tinynet.ops.convolution import gather, scatter, weight_gradient

CONTRACTIONS = (gather, scatter, weight_gradient)


class Side(NamedTuple):
    """The y or the x axis."""

    m: int = 1
    k: int = 1
    size: int = 1  # of the image
    per_m: int = 1
    per_k: int = 1
    offset: int = 0
    taps: int = 1
    out: int = 1
    stride: int = 1  # these three differ from 1 only in a deconvolution
    dilation: int = 1
    tap_step: int = 1

    @property
    def phases(self) -> int:
        return min(self.stride, self.out)


class Contraction(NamedTuple):
    groups: int
    n: int
    m0: int
    k0: int
    y: Side
    x: Side
    image: tuple[int, int, int]  # strides per group, m0 and k0
    factor: tuple[int, int, int]  # per group, n and k0
    out: tuple[int, int, int]  # per group, n and m0
    transposed: bool = False
    per_tap: int = 1  # the factors' stride
    swapped: bool = False  # whether the op's second input is the image

    def start(self, side: Side) -> int:
        """The image cell of m = k = 0; in a deconvolution with a stride, that depends on the phase."""
        return side.offset - (side.k - 1) * side.per_k if self.transposed else -side.offset


def _simplified(geometry: Geometry) -> Geometry:
    """The same sums with longer rows, or as a dense layer."""
    cells = math.prod(geometry.wide_shape[1:])
    if all(a.narrow == 1 and a.kernel == a.wide and a.dilation == 1 and not a.offset for a in geometry.axes):
        if geometry.groups == 1:
            return Geometry((), geometry.wide_channels * cells, geometry.narrow_channels)
        return geometry._replace(axes=(Axis(cells, 1, cells, cells),))
    if all(a == Axis(a.wide, a.wide) for a in geometry.axes):
        return geometry._replace(axes=(Axis(cells, cells),))
    return geometry


def _dense(node: Tensor, wide: int, narrow: int, batch: int, splits: int) -> Contraction:
    along_m = Side(m=wide, size=wide, out=wide)
    if node.op is gather:
        along_k = Side(k=wide, size=wide, taps=wide)
        return Contraction(
            1, batch, narrow, 1, Side(), along_k, (0, wide, 0), (0, wide, 0), (0, narrow * splits, 1), swapped=True
        )
    if node.op is scatter:
        return Contraction(
            1, batch, 1, narrow, Side(), along_m, (0, 0, wide), (0, narrow, 1), (0, wide * splits, 0), swapped=True
        )
    return Contraction(1, narrow, 1, batch, Side(), along_m, (0, 0, wide), (0, 1, narrow), (0, wide, 0))


def _side(node: Tensor, a: Axis) -> Side:
    if node.op is gather:
        return Side(a.narrow, a.kernel, a.wide, a.stride, a.dilation, a.offset, a.kernel, a.narrow)
    if node.op is weight_gradient:
        return Side(a.kernel, a.narrow, a.wide, a.dilation, a.stride, a.offset, a.narrow, a.kernel)
    common = math.gcd(a.stride, a.dilation)
    step = a.stride // common
    m, k = -(-a.wide // a.stride), -(-a.kernel // step)
    return Side(m, k, a.narrow, 1, a.dilation // common, a.offset, a.kernel, a.wide, a.stride, a.dilation, step)


def contraction(node: Tensor, batch: int) -> Contraction:
    """With a "splits" setting, each sample's output is that many partial sums, one after the other.

    With "packed", a deconvolution's weights are (inputs, taps, outputs of the group).
    """
    geometry, splits = _simplified(node.attrs["geometry"]), node.attrs.get("splits", 1)
    if not geometry.axes:
        return _dense(node, geometry.wide_channels, geometry.narrow_channels, batch, splits)
    groups, (y, x) = geometry.groups, (_side(node, axis) for axis in geometry.plane)
    wide, narrow = geometry.wide_channels // groups, geometry.narrow_channels // groups
    cells, taps, outs = y.size * x.size, y.taps * x.taps, y.out * x.out
    if node.op is weight_gradient:
        image, factor = (wide * cells, cells, groups * wide * cells), (narrow * taps, taps, groups * narrow * taps)
        return Contraction(groups, narrow, wide, batch, y, x, image, factor, (narrow * wide * outs, wide * outs, outs))
    transposed = node.op is scatter
    k0, n = (narrow, wide) if transposed else (wide, narrow)
    image, out = (k0 * cells, groups * k0 * cells, cells), (n * outs, outs, groups * n * outs * splits)
    factor = (n * k0 * taps, taps, n * taps) if transposed else (n * k0 * taps, k0 * taps, taps)
    if node.attrs.get("packed"):
        return Contraction(groups, n, batch, k0, y, x, image, (n * k0 * taps, 1, n * taps), out, transposed, n)
    return Contraction(groups, n, batch, k0, y, x, image, factor, out, transposed)
