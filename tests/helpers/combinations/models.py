"""Small random models of each family, with data for them."""

from typing import NamedTuple

import numpy as np

import tinynet as tn
from tinynet import ops

TOKENS = 7
OUTPUTS = 3  # the channels that a model ends with
SAMPLES = 30
PADDING_MODES = ["zeros", "zeros", "reflect", "edge", "wrap"]
ACTIVATIONS = ["tanh", "gelu", "silu", "relu", "leaky_relu", "elu"]


class GatedCell(tn.Layer):
    """A cell of the user's own, for `ops.scan`."""

    def __init__(self, units):
        super().__init__()
        self.units = units

    def build(self, shape):
        self.gate, self.candidate = tn.Dense(self.units, activation="sigmoid"), tn.Dense(self.units, activation="tanh")

    def forward(self, x):
        def cell(h, step):
            both = ops.concat(h, step)
            h = h + self.gate(both) * (self.candidate(both) - h)
            return h, h

        return ops.scan(cell, np.zeros(self.units), x)[1]


class Residual(tn.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


class Slope(tn.Layer):
    """Adds the gradient of a learned potential, so that training differentiates twice."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + ops.grad(ops.tanh(self.inner(x)), x)


class Body(NamedTuple):
    """The layers between the augmentation and the head. They keep the spatial size."""

    shape: tuple  # of an input sample
    layers: list
    has_tokens: bool = False


def _width(rng):
    return rng.choice([4, 6, 8, 10, 18])


def _norm(rng):
    """Perhaps a normalisation, and perhaps dropout."""
    kinds = [tn.BatchNorm, tn.BatchNorm, tn.LayerNorm, lambda: tn.GroupNorm(2)]
    return [rng.choice(kinds)()] * (rng.random() < 0.5) + [tn.Dropout(0.2)] * (rng.random() < 0.3)


def _conv(rng, rank, channels=None, paddings=("same",), **settings):
    kind = {1: tn.Conv1D, 2: tn.Conv2D, 3: tn.Conv3D}[rank]
    settings |= {"padding": rng.choice(paddings), "padding_mode": rng.choice(PADDING_MODES)}
    return kind(channels or _width(rng), rng.choice([2, 3, 3]), activation=rng.choice(ACTIVATIONS), **settings)


def _spatial(rng, rank):
    """Halves the size and doubles it again."""
    pool, deconv = (getattr(tn, f"{name}{rank}D") for name in (rng.choice(["MaxPool", "AvgPool"]), "Deconv"))
    width = _width(rng)
    down = rng.choice([pool(2, ceil_mode=rng.random() < 0.5), _conv(rng, rank, stride=2)])
    ups = [deconv(width, 2, stride=2), deconv(width, 3, stride=2, padding="same", activation="tanh")]
    if rank < 3:
        ups.append(
            getattr(tn, f"Upsample{rank}D")(2, mode=rng.choice(["nearest", "linear" if rank == 1 else "bilinear"]))
        )
    layers = [_conv(rng, rank, width), *_norm(rng)]
    layers += [Residual(_conv(rng, rank, width, groups=rng.choice([1, 2, width])))] * (rng.random() < 0.4)
    layers += [down, rng.choice(ups)] * (rng.random() < 0.7)
    size = {1: (12,), 2: (6, 8), 3: (4, 4, 6)}[rank]
    return Body((rng.randint(1, 3), *size), [*layers, _conv(rng, rank)])


def _table(rng):
    hidden = [tn.Dense(_width(rng), activation=rng.choice(ACTIVATIONS)) for _ in range(2)]
    return Body((rng.randint(2, 9),), [hidden[0], *_norm(rng), hidden[1]])


def _causal(rng):
    first = tn.Conv1D(_width(rng), 3, padding="causal", activation=rng.choice(ACTIVATIONS))
    last = _conv(rng, 1, paddings=["causal"], dilation=2) if rng.random() < 0.4 else tn.Conv1D(8, 2, padding="causal")
    halving = rng.choice([tn.MaxPool1D(2), tn.Conv1D(8, 3, stride=2, padding="causal")])
    doubling = rng.choice([tn.Deconv1D(6, 2, stride=2), tn.Upsample1D(2)])
    return Body((2, 12), [first, *_norm(rng), *[halving, doubling] * (rng.random() < 0.4), last])


def _recurrent_layer(rng):
    return rng.choice([tn.RNN, tn.GRU, tn.LSTM])(_width(rng), sequences=True, bidirectional=rng.random() < 0.25)


def _recurrent(rng):
    before = [tn.Conv1D(_width(rng), 2, padding="causal", activation="relu")] * (rng.random() < 0.5)
    return Body((3, 8), [*before, _recurrent_layer(rng), *_norm(rng), *[_recurrent_layer(rng)] * (rng.random() < 0.3)])


def _scan(rng):
    return Body((3, 8), [tn.Conv1D(4, 1), GatedCell(_width(rng)), *_norm(rng)])


def _tokens(rng):
    block = tn.TransformerBlock(2, 6, causal=rng.random() < 0.5, dropout=rng.choice([0, 0.1]))
    rest = rng.choice([[tn.PositionEmbedding(), block], [tn.MultiHeadAttention(2)], [_recurrent_layer(rng)]])
    noise = [rng.choice([tn.Mixup(), tn.GaussianNoise(0.1)])] * (rng.random() < 0.4)
    return Body((6,), [tn.Embedding(TOKENS, _width(rng)), *noise, *rest, *_norm(rng)], has_tokens=True)


def _padded(rng):
    """Token 0 is padding, which a recurrent layer skips by a mask or by each sample's length."""
    ids = tn.Input(6)
    is_real, kind = 1 - ops.equal(ids, 0), rng.choice([tn.RNN, tn.GRU, tn.LSTM])
    layer = kind(_width(rng), sequences=True, masked=True, bidirectional=rng.random() < 0.3)
    y = layer(tn.Embedding(TOKENS, 5)(ids), rng.choice([is_real, ops.sum(is_real)]))
    return Body((6,), [tn.Graph(ids, y, seed=0), tn.Conv1D(6, 1), *_norm(rng)], has_tokens=True)


def _branches(rng):
    """A graph with a skip connection, a gate, and a layer that is called twice."""
    x, shared = tn.Input((2, 6, 8)), _conv(rng, 2, 8)
    skip = shared(tn.BatchNorm()(_conv(rng, 2, 8)(x)))
    low = shared(tn.MaxPool2D(2)(skip))
    gate = tn.Dense(8, activation="sigmoid")(tn.GlobalAvgPool2D()(low))
    y = tn.Concat()(tn.Upsample2D(2)(low) * ops.per_channel(gate, low), skip)
    return Body(x.shape, [tn.Graph(x, y, seed=0), tn.BatchNorm(), _conv(rng, 2)])


def _derivative(rng):
    """The potential is smooth, since at a kink of ReLU any rounding makes its gradient jump."""
    conv = tn.Conv1D(_width(rng), 3, padding="same", padding_mode=rng.choice(PADDING_MODES), activation="gelu")
    shape, inner = rng.choice([((4,), tn.Dense(5)), ((2, 8), conv), ((2, 8), _recurrent_layer(rng))])
    return Body(shape, [Slope(inner), tn.Dense(6) if len(shape) == 1 else tn.Conv1D(6, 1), *_norm(rng)])


FAMILIES = {
    "table": _table,
    "signal": lambda rng: _spatial(rng, 1),
    "image": lambda rng: _spatial(rng, 2),
    "volume": lambda rng: _spatial(rng, 3),
    "causal": _causal,
    "recurrent": _recurrent,
    "scan": _scan,
    "tokens": _tokens,
    "padded": _padded,
    "branches": _branches,
    "derivative": _derivative,
}


def augmentation(rng, body, is_dense):
    if body.has_tokens:
        return []
    kinds = [tn.GaussianNoise(0.1), tn.RandomBrightness(0.2), tn.RandomContrast(0.2), tn.Mixup(0.4)]
    if len(body.shape) > 1:
        moves = {"move_targets": is_dense}  # the other targets are no coordinates
        affine = tn.RandomAffine(10 * (len(body.shape) == 3), shift=0.1, scale=0.1, **moves)
        kinds += [tn.RandomFlip(**moves), tn.RandomCrop(padding=1, **moves), affine, tn.RandomErasing()]
    return rng.sample(kinds, min(len(kinds), rng.choice([0, 0, 1, 2, 3])))


def head(rng, rank, is_dense):
    """Layers that give `OUTPUTS` channels: at each position if `is_dense`, or else for the whole sample."""
    if is_dense:
        return [getattr(tn, f"Conv{rank}D")(OUTPUTS, 1, name="head")]
    ways = [[]]
    if rank:
        ways = [[tn.Flatten()], [getattr(tn, f"GlobalAvgPool{rank}D")()], [getattr(tn, f"GlobalMaxPool{rank}D")()]]
    if rank == 1:
        ways += [[tn.GRU(5)], [tn.LSTM(4)]]
    return [*rng.choice(ways), tn.Dense(OUTPUTS, name="head")]


def inputs(body, seed, shape=None):
    rng, shape = np.random.default_rng(seed), (SAMPLES, *(shape or body.shape))
    return rng.integers(TOKENS, size=shape) if body.has_tokens else rng.standard_normal(shape, np.float32)
