"""Chains in PyTorch. Options: channels_last, compiled, graphs (CUDA graphs), mixed (autocast to bfloat16)."""

from collections.abc import Sequence

from torch import Tensor, nn

from benchmarks import torch_loops
from benchmarks.chains.spec import Chain, Conv, Layer, Reshape, Residual, Shape, Sized, shapes_through
from benchmarks.task import Array, Run, Task


class Branches(nn.Module):  # type: ignore[misc]  # mypy does not follow torch
    def __init__(self, block: Residual, shape: Shape) -> None:
        super().__init__()
        self.body, self.shortcut = _sequence(block.body, shape), _sequence(block.shortcut, shape)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


def network(chain: Chain) -> nn.Sequential:
    return _sequence(chain.layers, chain.input_shape)


def _sequence(layers: Sequence[Layer], shape: Shape) -> nn.Sequential:
    pairs = zip(layers, shapes_through(layers, shape)[:-1], strict=True)
    return nn.Sequential(*(module for pair in pairs for module in _modules(*pair)))


def _modules(layer: Layer, shape: Shape) -> list[nn.Module]:
    rank = len(shape) - 1
    match layer:
        case Conv():
            return _convolution(layer, shape)
        case Residual():
            return [Branches(layer, shape)]
        case Sized("dense", units):
            return [nn.Linear(shape[0], units)]
        case Sized("avgpool", size):
            return [(nn.AvgPool1d, nn.AvgPool2d)[rank - 1](size)]
        case Sized("maxpool", size):
            return [(nn.MaxPool1d, nn.MaxPool2d)[rank - 1](size)]
        case Sized(_, size):
            return [nn.Upsample(scale_factor=size)]
        case Reshape(target):
            return [nn.Unflatten(1, target)]
        case "bn":
            return [(nn.BatchNorm2d if rank == 2 else nn.BatchNorm1d)(shape[0])]
        case "relu" | "leaky_relu":
            return [(nn.ReLU if layer == "relu" else nn.LeakyReLU)(inplace=True)]
        case _:
            return [{"tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "flatten": nn.Flatten}[layer]()]


def _convolution(conv: Conv, shape: Shape) -> list[nn.Module]:
    """PyTorch pads both sides alike, which leaves one cell to crop where the margins are uneven at stride 1."""
    before, after = zip(*map(conv.margins, shape[1:]), strict=True)
    rank, crop = len(before), conv.stride == 1 and before != after
    common = {"stride": conv.stride, "dilation": conv.dilation, "groups": conv.groups}
    if conv.transposed:
        extra = 0 if crop else before[0] - after[0]
        kind = (nn.ConvTranspose1d, nn.ConvTranspose2d)[rank - 1]
        common |= {"padding": after[0] if crop else before[0], "output_padding": extra}
        module = kind(shape[0], conv.channels, conv.kernel, **common)
    else:
        module = (nn.Conv1d, nn.Conv2d)[rank - 1](shape[0], conv.channels, conv.kernel, padding=before, **common)
    if not crop:
        return [module]
    return [module, (nn.ZeroPad1d, nn.ZeroPad2d)[rank - 1](((-1, 0) if conv.transposed else (0, -1)) * rank)]


def build(chain: Chain, task: Task, x: Array, y: Array) -> Run:
    net = torch_loops.placed(network(chain), task)
    if not task.training:
        return torch_loops.predictor(net, x, task)
    inputs, targets = torch_loops.gatherer(x, task), torch_loops.gatherer(y, task)
    loss = {"mse": nn.functional.mse_loss, "cross_entropy": nn.functional.cross_entropy}[chain.loss]
    return torch_loops.trainer([(lambda batch: loss(net(inputs(batch)), targets(batch)), net)], task)
