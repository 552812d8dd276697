"""The matrix product of two tensors, which is `a @ b`."""

import math

import numpy as np

from tinynet.ir.tensor import Shape, Spec, Tensor, composite, primitive
from tinynet.ops.convolution import conv
from tinynet.ops.movement import reshape, transpose
from tinynet.ops.pointwise import broadcast_like


@primitive
def matrix_product(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Spec:
    """(G, M, K) × (G, K, N) to (G, M, N), within each sample. An operand with its flag set is stored transposed."""
    if len(a.shape) != 3 or len(b.shape) != 3 or a.batched != b.batched or {a.dtype, b.dtype} != {"float32"}:
        raise ValueError(f"matrix_product needs two stacks of float32 matrices, batched alike, not {a!r} and {b!r}")
    groups, m, k = _oriented(a.shape, transpose_a)
    *contracted, n = _oriented(b.shape, transpose_b)
    if contracted != [groups, k]:
        raise ValueError(f"cannot multiply {a.shape} by {b.shape}, with {transpose_a=} and {transpose_b=}")
    return Spec((groups, m, n), a.batched)


def _oriented(values: Shape, transposed: bool) -> Shape:
    """The sizes or strides of a stack of matrices, in the order in which the product sees its axes."""
    return (values[0], values[2], values[1]) if transposed else values


def product_depth(node: Tensor) -> int:
    """K, the number of terms in each sum of a `matrix_product`."""
    return _oriented(node.inputs[0].shape, node.attrs["transpose_a"])[2]


def product_strides(node: Tensor, a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """From the strides of a product's operands as they are stored, those along (G, M, K) and along (G, K, N)."""
    return _oriented(a, node.attrs["transpose_a"]), _oriented(b, node.attrs["transpose_b"])


@matrix_product.differentiate
def _product_gradient(y: Tensor, dy: Tensor) -> list[Tensor]:
    """dA = dY·Bᵀ and dB = Aᵀ·dY. The gradient of a transposed operand is the transpose of that product."""
    (a, b), flip_a, flip_b = y.inputs, y.attrs["transpose_a"], y.attrs["transpose_b"]
    if flip_a:
        da = matrix_product(b, dy, transpose_a=flip_b, transpose_b=True)
    else:
        da = matrix_product(dy, b, transpose_b=not flip_b)
    if flip_b:
        db = matrix_product(dy, a, transpose_a=True, transpose_b=flip_a)
    else:
        db = matrix_product(a, dy, transpose_a=not flip_a)
    return [da, db]


def _transposed(stack: Tensor) -> Tensor:
    return transpose(stack, axes=(0, 2, 1))


def _weights_times_samples(weights: Tensor, samples: Tensor) -> Tensor:
    """With a left operand that all samples share, the product is a grouped 1×1 convolution along N."""
    (groups, m, k), n = weights.shape, samples.shape[2]
    return conv(reshape(samples, shape=(groups * k, n)), reshape(weights, shape=(groups * m, k, 1)), groups=groups)


def _as_stack(x: Tensor, leading: Shape, matrix: Shape) -> Tensor:
    """`x` broadcast to the `leading` axes, which are then merged into one, in front of matrices of shape `matrix`."""
    x = reshape(x, shape=x.shape[:-2] + matrix)
    return reshape(broadcast_like(x, Spec(leading + matrix, x.batched)), shape=(math.prod(leading), *matrix))


@composite
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` within each sample, by NumPy's rules: the last two axes are matrices, and the others broadcast."""
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2 if len(b.shape) > 1 else 0]:
        raise ValueError(f"@ cannot multiply samples of {a.shape} by {b.shape}: the inner sizes must agree")
    try:
        leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"@ cannot multiply samples of {a.shape} by {b.shape}: the stacks do not broadcast") from None
    rows, depth, columns = a.shape[-2:-1], a.shape[-1], b.shape[1:][-1:]  # a vector has no rows, or no columns
    left, right = _as_stack(a, leading, (math.prod(rows), depth)), _as_stack(b, leading, (depth, math.prod(columns)))
    if a.batched == b.batched:
        y = matrix_product(left, right)
    elif b.batched:
        y = _weights_times_samples(left, right)
    else:
        y = _weights_times_samples(_transposed(right), _transposed(left))
        y = _transposed(reshape(y, shape=(-1, math.prod(columns), math.prod(rows))))
    return reshape(y, shape=leading + rows + columns)
