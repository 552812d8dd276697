"""The cross-entropy of labels as one op. A model file names it if a layer calls that loss."""

from tinynet import ops
from tinynet.ir.tensor import Tensor, composite


@composite
def one_hot_cross_entropy(logits: Tensor, one_hot: Tensor) -> Tensor:
    """Return −log softmax(logits) in the channel that `one_hot` marks.

    It is one op so that its gradient, softmax(logits) − one_hot, can be computed without its value.
    """
    centred = logits - ops.max(logits, axis=0, keepdims=True)
    marked = ops.sum(ops.where(one_hot, centred, 0.0), axis=0, keepdims=True)
    return ops.log(ops.sum(ops.exp(centred), axis=0, keepdims=True)) - marked


one_hot_cross_entropy.differentiate(lambda y, dy: [dy * (ops.softmax(y.inputs[0]) - y.inputs[1]), None])
