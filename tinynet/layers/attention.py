"""Attention layers, on sequences of (features, time). Their weights have PyTorch's shapes and initial values."""

from dataclasses import KW_ONLY

from tinynet._util.checks import check_bool, check_float, check_int
from tinynet.initializers import Fans
from tinynet.ir.tensor import Shape, Tensor
from tinynet.layers.builtin import Spatial, Weights, built_in, layer_fields
from tinynet.ops.activations import gelu
from tinynet.ops.attention import attention
from tinynet.ops.convolution import conv
from tinynet.ops.modes import dropout
from tinynet.ops.movement import reshape
from tinynet.ops.normalization import layer_norm

_PROJECTIONS = 3  # for queries, keys and values


def _project(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A dense layer at every step."""
    return conv(x, reshape(weight, shape=(*weight.shape, 1)), bias)


@layer_fields
class _Attention(Spatial):
    """The weights and the computation of one multi-head attention."""

    heads: int
    _: KW_ONLY
    causal: bool = False

    rank = 1
    in_proj_weight, in_proj_bias, out_proj_weight, out_proj_bias = Weights(), Weights(), Weights(), Weights()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.heads, self.causal = check_int(self.heads, "heads"), check_bool(self.causal, "causal")

    def build(self, shape: Shape, *others: Shape) -> None:
        features = shape[0]
        if features % self.heads:
            raise ValueError(f"{self.heads} heads do not divide {features} features")
        self.add_parameter("in_proj_weight", (_PROJECTIONS * features, features), "xavier")
        self.add_parameter("in_proj_bias", _PROJECTIONS * features, "zeros")
        self.add_parameter("out_proj_weight", (features, features))
        self.add_parameter("out_proj_bias", features, "zeros")

    def _weight_and_bias(self, part: str) -> tuple[Tensor, Tensor]:
        return self.variables[f"{part}_weight"], self.variables[f"{part}_bias"]

    def _attend(self, x: Tensor, context: Tensor, *mask: Tensor) -> Tensor:
        weight, bias = self._weight_and_bias("in_proj")
        features = weight.shape[1]
        projected = [
            _project(source, weight[start : start + features], bias[start : start + features])
            for source, start in zip((x, context, context), range(0, bias.size, features), strict=True)
        ]
        y = attention(*projected, *mask, heads=self.heads, causal=self.causal)
        return _project(y, *self._weight_and_bias("out_proj"))


@built_in
class MultiHeadAttention(_Attention):
    """Multi-head attention (Vaswani et al., 2017), as in PyTorch's `MultiheadAttention`.

        q = Wq·x + bq,    k = Wk·context + bk,    v = Wv·context + bv
        y = Wo·concat(v_h·softmax(k_hᵀ·q_h / sqrt(features / heads)) for each head h) + bo

    Call it as `layer(x)` for self-attention, or as `layer(x, context)` for cross-attention. A padding mask may follow
    as the last input, with 1 for each step of the context that exists and 0 for padding. A step that may attend to
    nothing gives `out_proj_bias`.

    Shapes, without the batch axis:
        x and output (features, T), context (features, S), mask (S,), `in_proj_weight` (3·features, features) with Wq,
        Wk and Wv stacked, `in_proj_bias` (3·features,), `out_proj_weight` (features, features), `out_proj_bias`
        (features,)

    `in_proj_weight` starts as "xavier", `out_proj_weight` uniform in ±1/sqrt(features), and the biases at 0.

    Args:
        heads: The number of heads, which must divide the features.
        causal: Whether step t attends only to the steps up to t.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    def forward(self, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        if mask is None and context is not None and len(context.shape) == 1:
            context, mask = None, context
        if context is not None and context.shape[:-1] != x.shape[:1]:
            raise ValueError(f"the context must be ({x.shape[0]}, steps); Conv1D({x.shape[0]}, 1) gives those features")
        return self._attend(x, x if context is None else context, *([] if mask is None else [mask]))


@built_in
class TransformerBlock(_Attention):
    """A pre-norm transformer block, like PyTorch's `TransformerEncoderLayer` with `norm_first` and GELU.

        h = x + dropout(attention(norm1(x)))
        y = h + dropout(linear2(dropout(gelu(linear1(norm2(h))))))

    The attention is that of `MultiHeadAttention`, with the same variables. Unlike in PyTorch, its weights get no
    dropout. A padding mask may be the second input, with 1 for each step that exists and 0 for padding.

    Shapes, without the batch axis:
        input and output (features, T), mask (T,), `linear1_weight` (hidden, features), `linear2_weight` (features,
        hidden). Each has a bias, as have the layer norms' `norm1_weight` and `norm2_weight` of (features,).

    The linear layers start uniform in ±1/sqrt(inputs), and the norms with a weight of 1 and a bias of 0.

    Args:
        heads: The number of heads, which must divide the features.
        hidden: The number of units in the feed-forward part.
        causal: Whether step t attends only to the steps up to t.
        dropout: The probability that a value becomes zero in training.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    hidden: int
    _: KW_ONLY
    dropout: float = 0

    linear1_weight, linear1_bias, linear2_weight, linear2_bias = Weights(), Weights(), Weights(), Weights()
    norm1_weight, norm1_bias, norm2_weight, norm2_bias = Weights(), Weights(), Weights(), Weights()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hidden = check_int(self.hidden, "hidden")
        check_float(self.dropout, "dropout", 0, 1)

    def build(self, shape: Shape, *others: Shape) -> None:
        super().build(shape)
        features = shape[0]
        for part, inputs, outputs in (("linear1", features, self.hidden), ("linear2", self.hidden, features)):
            self.add_parameter(f"{part}_weight", (outputs, inputs))
            self.add_parameter(f"{part}_bias", outputs, fans=Fans(inputs, outputs, stored=inputs))
        for part in ("norm1", "norm2"):
            self.add_parameter(f"{part}_weight", features, "ones")
            self.add_parameter(f"{part}_bias", features, "zeros")

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        normed = layer_norm(x, *self._weight_and_bias("norm1"))
        x += dropout(self._attend(normed, normed, *([] if mask is None else [mask])), rate=self.dropout)
        hidden = gelu(_project(layer_norm(x, *self._weight_and_bias("norm2")), *self._weight_and_bias("linear1")))
        y = _project(dropout(hidden, rate=self.dropout), *self._weight_and_bias("linear2"))
        return x + dropout(y, rate=self.dropout)
