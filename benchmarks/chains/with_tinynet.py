"""Chains in tinynet, through its public API alone. Options: int8, mixed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import tinynet as tn
from benchmarks.chains.spec import Chain, Conv, Layer, Leaf, Reshape, Residual, Sized
from benchmarks.task import LEARNING_RATE, Array, Run, Task, repeated

CALIBRATION_SAMPLES = 64


def network(chain: Chain, backend: str = "auto", same: str = "same", mixed: bool = False) -> tn.Graph:
    options: dict[str, Any] = {"backend": backend, "seed": 0}
    if mixed:
        options["precision"] = "mixed"
    if any(isinstance(layer, Residual) for layer in chain.layers):
        x = tn.Input(chain.input_shape)
        return tn.Graph(x, _applied(chain.layers, x, same), **options)
    layers = [_layer(layer, len(shape) - 1, same) for layer, shape in chain.with_inputs()]
    return tn.Sequential(layers, input_shape=chain.input_shape, **options)


def _applied(layers: Sequence[Layer], x: tn.Tensor, same: str) -> tn.Tensor:
    for layer in layers:
        if isinstance(layer, Residual):
            x = tn.Add()(_applied(layer.body, x, same), _applied(layer.shortcut, x, same))
        else:
            x = _layer(layer, len(x.shape) - 1, same)(x)
    return x


def _layer(layer: Leaf, rank: int, same: str) -> tn.Layer:
    match layer:
        case Conv(channels, kernel, stride, dilation, groups):
            kind = ((tn.Deconv1D, tn.Deconv2D) if layer.transposed else (tn.Conv1D, tn.Conv2D))[rank - 1]
            padding = same if layer.same else "valid"
            return kind(channels, kernel, stride=stride, padding=padding, dilation=dilation, groups=groups)
        case Sized("dense", units):
            return tn.Dense(units)
        case Sized("avgpool", size):
            return (tn.AvgPool1D, tn.AvgPool2D)[rank - 1](size)
        case Sized("maxpool", size):
            return (tn.MaxPool1D, tn.MaxPool2D)[rank - 1](size)
        case Sized(_, size):
            return tn.Upsample2D(size)
        case Reshape(shape):
            return tn.Reshape(shape)
        case "flatten":
            return tn.Flatten()
        case "bn":
            return tn.BatchNorm()
        case _:
            return tn.Activation(layer)


def checked(run: Run, net: tn.Graph, x: Array) -> Run:
    """Refuse to time a runtime whose list of outputs is not that of the network that it was given."""
    np.testing.assert_allclose(np.asarray(run(1))[0], net.predict(x), rtol=1e-3, atol=1e-4)
    return run


def build(chain: Chain, task: Task, x: Array, y: Array) -> Run:
    net = network(chain, task.backend, mixed=task.mixed)
    if task.training:
        adam = tn.Adam(LEARNING_RATE)
        return lambda epochs: net.fit(
            x, y, loss=chain.loss, optimizer=adam, epochs=epochs, batch_size=task.batch, shuffle=True, progress=False
        )
    # Without a tolerance no layer stays float32, so all that is timed as int8 is int8.
    model = net.quantize(chain.data(CALIBRATION_SAMPLES)[0], tolerance=None) if "int8" in task.options else net
    return repeated(lambda: model.predict(x))
