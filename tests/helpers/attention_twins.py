"""The embedding and attention layers in PyTorch, by its own modules. Sequences there are (N, T, features)."""

import torch
from torch import nn


def _call(module, layer, variables, prefix, *inputs, **options):
    """Run a module with the layer's variables in place of its parameters."""
    ours = dict(zip(layer.variables, variables, strict=True))
    weights = {name: ours[name.removeprefix(prefix).replace(".", "_")] for name, _ in module.named_parameters()}
    return torch.func.functional_call(module, weights, inputs, options)


def _hidden(layer, x, context, mask):
    """The masks of padding and of the future, which are True where attention is not allowed."""
    future = torch.ones(x.shape[2], context.shape[2], dtype=torch.bool).triu(1) if layer.causal else None
    return mask[0] <= 0 if mask else None, future


def multi_head_attention(layer, *tensors):
    inputs, variables = tensors[: -len(layer.variables)], tensors[-len(layer.variables) :]
    x, context = inputs[0], [tensor for tensor in inputs if tensor.ndim == 3][-1]
    padding, future = _hidden(layer, x, context, [tensor for tensor in inputs if tensor.ndim == 2])
    module = nn.MultiheadAttention(x.shape[1], layer.heads, batch_first=True)
    options = {"key_padding_mask": padding, "attn_mask": future, "need_weights": False}
    return _call(module, layer, variables, "", x.mT, context.mT, context.mT, **options)[0].mT


def transformer_block(layer, x, *tensors):
    mask, variables = tensors[: -len(layer.variables)], tensors[-len(layer.variables) :]
    padding, future = _hidden(layer, x, x, mask)
    module = nn.TransformerEncoderLayer(
        x.shape[1], layer.heads, layer.hidden, 0, "gelu", batch_first=True, norm_first=True
    )
    return _call(module, layer, variables, "self_attn.", x.mT, src_mask=future, src_key_padding_mask=padding).mT


ATTENTION_TWINS = {
    "embedding": lambda layer, ids, weight: nn.functional.embedding(ids.long(), weight).movedim(-1, 1),
    "positionembedding": lambda layer, x, weight: x + weight[: x.shape[2]].T,
    "multiheadattention": multi_head_attention,
    "transformerblock": transformer_block,
}
