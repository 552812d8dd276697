"""Derivatives as values, for losses and layers that use them."""

from tinynet.ir.tensor import Spec, Tensor, primitive


@primitive
def grad(y: Tensor, x: Tensor) -> Spec:
    """The gradient of the sum of `y` by `x`, in the shape of `x`. The result can be differentiated in turn.

    `x` is any tensor that `y` was computed from: an input, an intermediate result or a parameter. The sum also runs
    over the batch, so each sample gets its own gradient, and a parameter gets their sum.
    """
    if x.dtype != "float32" or y.dtype != "float32":
        raise ValueError(f"grad needs float32 tensors, not {y.dtype} and {x.dtype}")
    return x.spec
