"""A U-Net, a VAE and a DCGAN, of about the size of those in the examples."""

from benchmarks.chains.spec import Chain, Conv, Layer, Reshape, Shape, Sized
from benchmarks.graphs.spec import Graph, Ops, Parts, Phase, Value

IMAGE, CODE, NOISE = (1, 28, 28), 8, 32


def _part(name: str, shape: Shape, *layers: Layer) -> Chain:
    return Chain(name, shape, 1, "mse", layers)  # the graph has the batch and the loss


def _block(channels: int) -> tuple[Layer, ...]:
    return Conv(channels, 3), "bn", "relu"


def _deconv(channels: int, kernel: int) -> Conv:
    return Conv(channels, kernel, 2, transposed=True)


def _trained_together(name: str, batch: int, phase: Phase, *parts: Chain) -> Graph:
    flops = parts[0].flops(training=True) + 3 * sum(part.flops(training=False) for part in parts[1:])
    return Graph(name, batch, parts, (phase,), flops)


def unet_loss(ops: Ops, parts: Parts, x: Value, y: Value) -> Value:
    fine = parts["fine"](x)
    coarse = parts["coarse"](fine)
    rising = parts["rising"](ops.concat(parts["bottom"](coarse), coarse))
    logits = parts["top"](ops.concat(rising, fine))
    return ops.mean(ops.softplus(logits) - logits * y)


def vae_loss(ops: Ops, parts: Parts, x: Value, y: Value) -> Value:
    features = parts["encoder"](x)
    mean, log_variance = parts["mean"](features), parts["log_variance"](features)
    logits = parts["decoder"](mean + ops.exp(log_variance / 2) * ops.normal(CODE))
    divergence = ops.mean(mean * mean + ops.exp(log_variance) - log_variance - 1) * (CODE / 2)
    return ops.mean(ops.softplus(logits) - logits * x) * (28 * 28) + divergence


def critic_loss(ops: Ops, parts: Parts, x: Value, y: Value) -> Value:
    fake = parts["generator"](ops.normal(NOISE))
    return ops.mean(ops.softplus(-parts["critic"](x)) + ops.softplus(parts["critic"](fake)))


def generator_loss(ops: Ops, parts: Parts, x: Value, y: Value) -> Value:
    return ops.mean(ops.softplus(-parts["critic"](parts["generator"](ops.normal(NOISE)))))


# fmt: off
UNET = _trained_together(
    "unet", 16, Phase(unet_loss, ("fine", "coarse", "bottom", "rising", "top")),
    _part("fine", IMAGE, *_block(8)),
    _part("coarse", (8, 28, 28), Sized("maxpool", 2), *_block(16)),
    _part("bottom", (16, 14, 14), Sized("maxpool", 2), *_block(32), *_block(32), _deconv(16, 2)),
    _part("rising", (32, 14, 14), *_block(16), _deconv(8, 2)),
    _part("top", (16, 28, 28), *_block(16), Conv(1, 1)),
)

VAE = _trained_together(
    "vae", 64, Phase(vae_loss, ("encoder", "mean", "log_variance", "decoder")),
    _part("encoder", IMAGE, Conv(16, 4, 2), "relu", Conv(32, 4, 2), "relu", "flatten"),
    _part("mean", (1568,), Sized("dense", CODE)),
    _part("log_variance", (1568,), Sized("dense", CODE)),
    _part(
        "decoder", (CODE,), Sized("dense", 128), "relu", Sized("dense", 1568), "relu", Reshape((32, 7, 7)),
        _deconv(16, 4), "relu", _deconv(1, 4),
    ),
)

_CRITIC = _part(
    "critic", IMAGE, Conv(16, 4, 2), "leaky_relu", Conv(32, 4, 2), "leaky_relu", "flatten",
    Sized("dense", 64), "leaky_relu", Sized("dense", 1),
)
_GENERATOR = _part(
    "generator", (NOISE,), Sized("dense", 1568), Reshape((32, 7, 7)), "bn", "relu",
    _deconv(16, 4), "bn", "relu", _deconv(1, 4), "sigmoid",
)
# The critic learns from two batches and passes a third's gradient on; the generator runs twice and learns once.
DCGAN = Graph(
    "dcgan", 32, (_CRITIC, _GENERATOR), (Phase(critic_loss, ("critic",)), Phase(generator_loss, ("generator",))),
    sum(2 * _CRITIC.flops(training) + _GENERATOR.flops(training) for training in (True, False)),
)
# fmt: on

GRAPHS = [UNET, VAE, DCGAN]
