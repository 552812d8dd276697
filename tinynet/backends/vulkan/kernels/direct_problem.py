"""The linear primitives and the matrix product, each stated as the one sum that the direct kernel computes:

    out[group, n, m] = Σ over k of image[group, m0, k0, y, x] · factors[group, n, k]
    y = m1 · y.per_m + k1 · y.per_k − y.offset, and x likewise from m2 and k2.

Both m and k have three axes, tensors are row-major, and the image is zero outside its size. A deconvolution is one such
sum for each phase of its stride, over the taps that reach that phase.
"""

import math
from typing import NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.windows import phase_taps
from tinynet.backends.vulkan.spirv.indices import row_major_strides
from tinynet.ir.geometry import Axis, Geometry
from tinynet.ir.tensor import Tensor
from tinynet.ops.convolution import gather, scatter, weight_gradient
from tinynet.ops.products import matrix_product, product_depth, product_strides


class DirectAxis(NamedTuple):
    """The y or the x axis."""

    m: int = 1
    k: int = 1
    size: int = 1  # of the image
    per_m: int = 1
    per_k: int = 1
    offset: int = 0
    taps: int = 1  # of the factors
    out: int = 1  # the size of the output
    transposed: Axis | None = None  # the axis of a deconvolution

    @property
    def stride(self) -> int:
        """Between the outputs of one phase."""
        return self.transposed.stride if self.transposed else 1

    @property
    def phases(self) -> int:
        return min(self.stride, self.out)

    @property
    def start(self) -> int:
        """The image cell of m = k = 0. In a deconvolution with a stride, that depends on the phase."""
        return self.offset - (self.k - 1) * self.per_k if self.transposed else -self.offset


class DirectProblem(NamedTuple):
    groups: int
    n: int
    m0: int
    k0: int
    y: DirectAxis
    x: DirectAxis
    image: tuple[int, int, int]  # strides per group, m0 and k0
    factor: tuple[int, int, int]  # per group, n and k0
    out: tuple[int, int, int]  # per group, n and m0
    per_tap: int = 1  # the factors' stride
    swapped: bool = False  # whether the op's second input is the image

    @property
    def outputs(self) -> int:
        return self.groups * self.n * self.m0 * self.y.out * self.x.out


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


def _dense(node: Tensor, wide: int, narrow: int, batch: int) -> DirectProblem:
    """A dense layer or one of its gradients. The x axis runs along the wide channels, which are contiguous."""
    one, along_m = DirectAxis(), DirectAxis(m=wide, size=wide, out=wide)
    if node.op is gather:
        along_k = DirectAxis(k=wide, size=wide, taps=wide)
        return DirectProblem(
            1, batch, narrow, 1, one, along_k, (0, wide, 0), (0, wide, 0), (0, narrow, 1), swapped=True
        )
    if node.op is scatter:
        return DirectProblem(
            1, batch, 1, narrow, one, along_m, (0, 0, wide), (0, narrow, 1), (0, wide, 0), swapped=True
        )
    return DirectProblem(1, narrow, 1, batch, one, along_m, (0, 0, wide), (0, 1, narrow), (0, wide, 0))


def _product(node: Tensor, batch: int) -> DirectProblem:
    """Each matrix of each sample is a group. Its rows are n, its left operand the factors and its right the image."""
    (stack, rows, columns), depth, one = node.shape, product_depth(node), DirectAxis()
    groups, out = stack * (batch if node.batched else 1), (rows * columns, columns, 1)
    factor, (per_matrix, per_k, per_column) = product_strides(node, *(row_major_strides(x.shape) for x in node.inputs))
    factor_strides = factor[0], factor[1], factor[2]
    if not node.attrs["transpose_b"]:
        along_m = DirectAxis(m=columns, size=columns, out=columns)
        return DirectProblem(
            groups, rows, 1, depth, one, along_m, (per_matrix, 0, per_k), factor_strides, out, swapped=True
        )
    k0, x = (depth, one) if node.attrs["transpose_a"] else (1, DirectAxis(k=depth, size=depth, taps=depth))
    return DirectProblem(
        groups, rows, columns, k0, one, x, (per_matrix, per_column, per_k), factor_strides, out, swapped=True
    )


def _axis(node: Tensor, a: Axis) -> DirectAxis:
    if node.op is gather:
        return DirectAxis(a.narrow, a.kernel, a.wide, a.stride, a.dilation, a.offset, a.kernel, a.narrow)
    if node.op is weight_gradient:
        return DirectAxis(a.kernel, a.narrow, a.wide, a.dilation, a.stride, a.offset, a.narrow, a.kernel)
    spacing = a.dilation * a.tap_period // a.stride
    return DirectAxis(ceil_div(a.wide, a.stride), phase_taps(a), a.narrow, 1, spacing, a.offset, a.kernel, a.wide, a)


def is_dense(geometry: Geometry) -> bool:
    """Whether every output meets every input, as in a convolution whose kernel covers its whole input."""
    return not _simplified(geometry).axes


def direct_problem(node: Tensor, batch: int, *, packed: bool = False) -> DirectProblem:
    """With `packed`, a deconvolution's weights lie as (inputs, taps, outputs of the group)."""
    if node.op is matrix_product:
        return _product(node, batch)
    geometry = _simplified(node.attrs["geometry"])
    if not geometry.axes:
        return _dense(node, geometry.wide_channels, geometry.narrow_channels, batch)
    groups, (y, x) = geometry.groups, (_axis(node, axis) for axis in geometry.plane)
    wide, narrow = geometry.wide_channels // groups, geometry.narrow_channels // groups
    cells, taps, outs = y.size * x.size, y.taps * x.taps, y.out * x.out
    if node.op is weight_gradient:
        image, factor = (wide * cells, cells, groups * wide * cells), (narrow * taps, taps, groups * narrow * taps)
        return DirectProblem(
            groups, narrow, wide, batch, y, x, image, factor, (narrow * wide * outs, wide * outs, outs)
        )
    k0, n = (narrow, wide) if node.op is scatter else (wide, narrow)
    image, out = (k0 * cells, groups * k0 * cells, cells), (n * outs, outs, groups * n * outs)
    if packed:
        return DirectProblem(groups, n, batch, k0, y, x, image, (n * k0 * taps, 1, n * taps), out, per_tap=n)
    factor = (n * k0 * taps, taps, n * taps) if node.op is scatter else (n * k0 * taps, k0 * taps, taps)
    return DirectProblem(groups, n, batch, k0, y, x, image, factor, out)
