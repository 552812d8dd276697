"""Scaled dot-product attention on sequences of (features, time)."""

import math

from tinynet._util.checks import check_bool, check_int
from tinynet.ir.tensor import Tensor, as_tensor, composite, remembers_types
from tinynet.ops.activations import softmax
from tinynet.ops.indexing import positions
from tinynet.ops.movement import reshape
from tinynet.ops.pointwise import broadcast_like, where
from tinynet.ops.products import matrix_product
from tinynet.ops.reductions import max_

_HIDDEN_SCORE = -1e30  # its weight is exactly zero; minus infinity would give NaN where a query sees no key


@remembers_types
@composite
def attention(query: Tensor, key: Tensor, value: Tensor, *mask: Tensor, heads: int, causal: bool) -> Tensor:
    """For each head, value·softmax(keyᵀ·query / sqrt(head size)), with the softmax over the keys.

    `query` is (features, T), and `key` and `value` are (features, S). Each head takes consecutive features. A key is
    hidden where the `mask` of (S,) is not above zero and, if `causal`, from the queries before it. A query that sees no
    key gives zeros.
    """
    if len(query.shape) != 2 or key.shape != value.shape or key.shape[:-1] != query.shape[:1]:
        raise ValueError(f"attention needs sequences of equal features, not {query.shape}, {key.shape}, {value.shape}")
    (features, queries), keys = query.shape, key.shape[1]
    if features % check_int(heads, "heads"):
        raise ValueError(f"{heads} heads do not divide {features} features")
    if [x.shape for x in mask] not in ([], [(keys,)]):
        raise ValueError(f"the mask needs one value for each of {keys} steps, but has shape {mask[0].shape}")

    def split_heads(x: Tensor) -> Tensor:
        return reshape(broadcast_like(x, x.spec._replace(batched=True)), shape=(heads, -1, x.shape[1]))

    # Scores are (heads, keys, queries). The softmax then adds whole rows, and the values need no transposition.
    scaled_query = query * (1 / math.sqrt(features // heads))
    scores = matrix_product(split_heads(key), split_heads(scaled_query), transpose_a=True)
    visible = reshape(mask[0] > 0, shape=(keys, 1)) if mask else as_tensor(1.0)
    if check_bool(causal, "causal"):
        visible *= as_tensor(positions(keys, 1)) <= as_tensor(positions(queries))
    weights = softmax(scores + where(visible, 0.0, _HIDDEN_SCORE), axis=1)
    y = reshape(matrix_product(split_heads(value), weights), shape=query.shape)
    return y * max_(visible, axis=0) if mask else y
