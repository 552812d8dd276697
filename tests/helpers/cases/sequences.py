"""Cases of recurrent layers, embeddings, attention and the ops that they are made of."""

import tinynet as tn
from tests.helpers.cases.builders import formula_case, sequential_case
from tests.helpers.parity import Case
from tinynet import ops

RECURRENT = [
    sequential_case("recurrent-stacked", (3, 4), 17, tn.RNN(17, sequences=True), tn.GRU(5, bidirectional=True)),
    Case(
        "recurrent-states-and-mask",
        [(2, 5), (9,), (9,)],
        15,
        [tn.LSTM(9, sequences=True, states=True, masked=True)],
        lambda f, x, h, c: f[0](x, x[..., 0, :], h, c),
    ),
]


def ids_of(x):
    """Turn normally distributed values into ids from 0 to 4, in tinynet or in PyTorch."""
    return sum((x > edge) * 1 for edge in (-0.8, -0.3, 0.3, 0.8))


SEQUENCES = [
    formula_case(
        "angles-and-scans",
        [(3, 6)],
        3,
        lambda x, p: (
            ops.stack(ops.sin(x * 9), ops.cos(x) ** 2, p, axis=1)[None, 1] + (abs(x) + 0.5) ** p,
            ops.cumsum(x, axis=1) + ops.argmax(x) + ops.min(x, axis=0) + ops.logsumexp(x * 9, axis=1)[:, None],
        ),
        lambda t, x, p: (
            t.stack([(x * 9).sin(), x.cos() ** 2, p.expand_as(x)], 2)[:, None, 1] + ((abs(x) + 0.5) ** p)[:, None],
            x.cumsum(2) + (x.argmax(1) + x.amin(1))[:, None] + (x * 9).logsumexp(2, True),
        ),
        [(3, 6)],
    ),
    formula_case(
        "matmul",
        [(2, 3, 5), (5, 17)],
        17,
        lambda a, b, p, q: (p @ q) @ (a @ b),
        lambda t, a, b, p, q: (p @ q) @ (a @ b[:, None]),
        [(4, 2), (2, 3)],
    ),
    formula_case(
        "take",
        [(3, 5), (4,)],
        17,
        lambda x, ids: (ops.take(x, ids_of(ids), axis=1), ops.resize(x, size=7, mode="linear")),
        lambda t, x, ids: (
            x.take_along_dim(ids_of(ids)[:, None], 2),
            t.nn.functional.interpolate(x, 7, mode="linear"),
        ),
    ),
    Case(
        "tokens",
        [(5,)],
        17,
        [tn.Embedding(5, 18), tn.PositionEmbedding()],
        lambda f, x: f[1](f[0](ids_of(x))),
    ),
    Case(
        "attention",
        [(4, 3), (4, 5), (5,)],
        3,
        [tn.TransformerBlock(2, 5, causal=True), tn.MultiHeadAttention(2)],
        lambda f, x, context, mask: f[1](f[0](x), context, mask + 0.5),
    ),
]
