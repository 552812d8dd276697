"""The ops that exist only inside this back end's plans."""

from tinynet.ir.geometry import Geometry
from tinynet.ir.tensor import Spec, Tensor, private_op


@private_op
def copy(x: Tensor) -> Spec:
    """`x`, in memory of its own, whose format may differ from that of `x`."""
    return x.spec


@private_op
def pack_weight(weight: Tensor, *, innermost: int, element: str) -> Spec:
    """A copy of a weight that is stored with one axis moved last, and in the format `element`."""
    return weight.spec


@private_op
def mask_weight(weight: Tensor, connected: Tensor) -> Spec:
    """The weight, of any type, where `connected` is above zero; zero elsewhere."""
    return weight.spec


@private_op
def check_finite(x: Tensor) -> Spec:
    """Has no value. It raises a flag, which stops all later updates, if `x` holds NaN or infinity."""
    return x.spec


@private_op
def unfold(wide: Tensor, *, geometry: Geometry) -> Spec:
    """Every window's cells as (wide channels, taps, narrow cells), with zeros outside the image (im2col)."""
    rows, columns = geometry.plane
    return Spec((geometry.wide_channels, rows.kernel * columns.kernel, rows.narrow * columns.narrow), True)


@private_op
def batch_max(x: Tensor) -> Spec:
    """The maximum over the samples."""
    return Spec(x.shape, False)


@private_op
def float16_scale(largest: Tensor) -> Spec:
    """The power of two that brings a magnitude close to the top of float16's range."""
    return largest.spec
