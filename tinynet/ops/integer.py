"""int8 tensors: they go from `quantize` straight into a linear op with int8 weights, which gives sums as float32."""

from tinynet._util.checks import check_float
from tinynet.ir.tensor import Spec, Tensor, primitive

INT8_MAX = 127
MAX_INT8_TERMS = (2**31 - 1) // (
    255 * INT8_MAX
)  # in one sum, which must fit 32 bits even with inputs offset to unsigned


@primitive
def quantize(x: Tensor, *, scale: float) -> Spec:
    """x·(1/scale) in float32, rounded with ties away from zero and limited to ±127."""
    check_float(scale, "scale", 1e-30, 1e30)
    if not x.batched:
        raise ValueError("quantize needs a tensor that has a value for each sample")
    return Spec(x.shape, True, "int8")
