"""The linear ops. `dense`, `conv` and `deconv`, and their gradients, are three primitives on one `Geometry`.

    gather            narrow = weight ⋆ wide      forward convolution; the input gradient of a deconvolution
    scatter           wide = weightᵀ ⋆ narrow     forward deconvolution; the input gradient of a convolution
    weight_gradient   weight = narrow ⋆ wide      the weight gradient of both

Despite their names, `gather` and `scatter` take no tensor of indices.
"""

from tinynet._util.checks import check_int
from tinynet.ir.geometry import Geometry, Padding, Sizes, Table, resolve_conv_axes, table_array, table_rows
from tinynet.ir.tensor import Shape, Spec, Tensor, composite, primitive, remembers_types
from tinynet.ops.integer import MAX_INT8_TERMS
from tinynet.ops.movement import reshape
from tinynet.ops.pointwise import broadcast_like
from tinynet.ops.reductions import sum_


def check_operand(x: Tensor, shape: Shape, role: str) -> None:
    """Refuse an operand that does not have the shape which its op's geometry gives it."""
    if x.shape != shape:
        raise ValueError(f"the geometry needs a {role} operand of {shape}, not {x.shape}")


@primitive
def gather(wide: Tensor, weight: Tensor, *bias: Tensor, geometry: Geometry) -> Spec:
    """Each narrow cell sums the weighted wide cells that it meets: convolution, and deconvolution's input gradient."""
    check_operand(wide, geometry.wide_shape, "wide")
    check_operand(weight, geometry.weight_shape, "weight")
    return Spec(geometry.narrow_shape, True)


@primitive
def scatter(narrow: Tensor, weight: Tensor, *bias: Tensor, geometry: Geometry) -> Spec:
    """The adjoint of `gather`: deconvolution, and convolution's input gradient."""
    check_operand(narrow, geometry.narrow_shape, "narrow")
    check_operand(weight, geometry.weight_shape, "weight")
    return Spec(geometry.wide_shape, True)


@primitive
def weight_gradient(wide: Tensor, narrow: Tensor, *, geometry: Geometry) -> Spec:
    """For each weight, the sum of wide·narrow over the samples and the cells that it connects; 0 if it is masked."""
    check_operand(wide, geometry.wide_shape, "wide")
    check_operand(narrow, geometry.narrow_shape, "narrow")
    return Spec(geometry.weight_shape, False)


@gather.differentiate
@scatter.differentiate
def _linear_gradient(y: Tensor, dy: Tensor) -> list[Tensor]:
    x, weight, *bias = y.inputs
    adjoint, wide, narrow = (scatter, x, dy) if y.op is gather else (gather, dy, x)
    gradients = [adjoint(dy, weight, **y.attrs), weight_gradient(wide, narrow, **y.attrs)]
    return gradients + [sum_(dy, axis=range(1, len(y.shape)), batch=True) for _ in bias]


@weight_gradient.differentiate
def _weight_gradient_gradient(y: Tensor, dy: Tensor) -> list[Tensor]:
    wide, narrow = y.inputs
    return [scatter(narrow, dy, **y.attrs), gather(wide, dy, **y.attrs)]


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """A vector with a value for each channel, shaped to broadcast against `like`."""
    return reshape(values, shape=(-1,) + (1,) * (len(like.shape) - 1))


def check_per_channel(x: Tensor, *vectors: Tensor) -> None:
    """Refuse any of `vectors` that is not an unbatched vector with a value for each channel of `x`."""
    for vector in vectors:
        if not x.shape or vector.batched or vector.shape != x.shape[:1]:
            raise ValueError(f"expected one fixed value for each channel of {x.shape}, but there are {vector.shape}")


def spatial_rank(x: Tensor) -> int:
    """The number of spatial axes of `x`, which must be 1, 2 or 3."""
    if len(x.shape) not in (2, 3, 4):
        raise ValueError(
            f"expected samples of (channels, length), (channels, height, width) or a volume, not {x.shape}"
        )
    return len(x.shape) - 1


def _check_table(table: Table, inputs: int, outputs: int, groups: int) -> None:
    if not all(isinstance(row, str) and not row.strip("01") for row in table):
        raise ValueError("the table must be rows of 0 and 1 as text, such as a ConnectionTable's rows")
    if groups != 1 or len(table) != inputs or {len(row) for row in table} != {outputs}:
        raise ValueError(f"the table must have {inputs} rows (inputs) of {outputs} columns (outputs), and no groups")


def _linear(x: Tensor, weight: Tensor, bias: tuple[Tensor, ...], geometry: Geometry, *, transposed: bool) -> Tensor:
    """Check a user's operands and build the primitive. `geometry.table` arrives with a row for each input channel."""
    inputs, outputs = geometry.wide_channels, geometry.narrow_channels
    if transposed:
        inputs, outputs = outputs, inputs
    if x.shape[0] != inputs:
        raise ValueError(f"weights of {weight.shape} take {inputs} input channels or features, but got {x.shape}")
    if geometry.narrow_channels % geometry.groups:
        raise ValueError(f"{geometry.groups} groups do not divide {geometry.narrow_channels} channels")
    if weight.batched or any(b.batched for b in bias):
        raise ValueError("weights and bias must be the same for every sample")
    if [b.shape for b in bias] not in ([], [(outputs,)]):
        raise ValueError(f"the bias must be one tensor of ({outputs},), not {[b.shape for b in bias]}")
    if x.dtype != weight.dtype or (x.dtype == "int8" and (bias or weight.size // outputs > MAX_INT8_TERMS)):
        raise ValueError(f"int8 needs int8 inputs and weights, no bias, and at most {MAX_INT8_TERMS:,} terms in a sum")
    if geometry.table is not None:
        _check_table(geometry.table, inputs, outputs, geometry.groups)
        rows = table_array(geometry.table)
        geometry = geometry._replace(table=table_rows(rows if transposed else rows.T))
    x = broadcast_like(x, Spec(x.shape, True))  # the primitives take batched inputs only
    return (scatter if transposed else gather)(x, weight, *bias, geometry=geometry)


def _check_ranks(x: Tensor, weight: Tensor, spatial: int) -> None:
    if (len(x.shape), len(weight.shape)) != (spatial + 1, spatial + 2):
        raise ValueError(f"weights of {weight.shape} do not fit samples of {x.shape}")


@remembers_types
@composite
def dense(x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    """`weight @ x + bias`, for a `weight` of shape (outputs, inputs). The bias may be left out."""
    _check_ranks(x, weight, 0)
    return _linear(x, weight, bias, Geometry((), weight.shape[1], weight.shape[0]), transposed=False)


@remembers_types
@composite
def conv(
    x: Tensor,
    weight: Tensor,
    *bias: Tensor,
    stride: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
    table: Table | None = None,
) -> Tensor:
    """The convolution of `x` with a `weight` of shape (outputs, inputs / groups, *kernel), plus an optional bias.

    The settings are those of `tn.Conv2D`, except that `table` takes the `rows` of a `tn.ConnectionTable`.
    """
    _check_ranks(x, weight, spatial_rank(x))
    axes = resolve_conv_axes(x.shape[1:], weight.shape[2:], stride, padding, dilation)
    geometry = Geometry(axes, weight.shape[1] * check_int(groups, "groups"), weight.shape[0], groups, table)
    return _linear(x, weight, bias, geometry, transposed=False)


@remembers_types
@composite
def deconv(
    x: Tensor,
    weight: Tensor,
    *bias: Tensor,
    stride: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
    table: Table | None = None,
    output_padding: Sizes = 0,
    output_size: Sizes | None = None,
) -> Tensor:
    """The deconvolution of `x` with a `weight` of shape (inputs, outputs / groups, *kernel), plus an optional bias.

    The settings are those of `tn.Deconv2D`, except that `table` takes the `rows` of a `tn.ConnectionTable`.
    """
    _check_ranks(x, weight, spatial_rank(x))
    axes = resolve_conv_axes(
        x.shape[1:],
        weight.shape[2:],
        stride,
        padding,
        dilation,
        transposed=True,
        output_padding=output_padding,
        output_size=output_size,
    )
    geometry = Geometry(axes, weight.shape[1] * check_int(groups, "groups"), weight.shape[0], groups, table)
    return _linear(x, weight, bias, geometry, transposed=True)
