"""int8 ops. An int8 tensor goes from `quantize` straight into a linear op with int8 weights, which gives float32."""

from tinynet._util.checks import check_float
from tinynet.ir.tensor import Spec, Tensor, primitive, private_op

INT8_MAX = 127
_UINT8_MAX, _INT32_MAX = 255, 2**31 - 1
# The most products in one sum, which must fit 32 bits even if a kernel offsets its inputs to make them unsigned.
MAX_INT8_TERMS = _INT32_MAX // (_UINT8_MAX * INT8_MAX)
_SCALE_RANGE = 1e-30, 1e30  # within which a scale and its reciprocal are normal float32 numbers


@primitive
def quantize(x: Tensor, *, scale: float) -> Spec:
    """x·(1/scale) in float32, rounded with ties away from zero and limited to ±127."""
    check_float(scale, "scale", *_SCALE_RANGE)
    if not x.batched:
        raise ValueError("quantize needs a tensor that has a value for each sample")
    return Spec(x.shape, True, "int8")


@private_op
def int8_to_float(weight: Tensor) -> Spec:
    """int8 weights as float32, so that they can be added. A back end evaluates this on the host, when it packs them."""
    if weight.dtype != "int8":
        raise ValueError(f"int8_to_float takes int8 weights, not {weight!r}")
    return Spec(weight.shape, False)
