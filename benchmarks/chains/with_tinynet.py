"""Chains in tinynet, through its public API alone."""

import numpy as np

import tinynet as tn
from benchmarks.chains.spec import Chain, Conv, Layer, Reshape, Sized
from benchmarks.task import LEARNING_RATE, Array, Run, Task, repeated

CALIBRATION_SAMPLES = 64


def network(chain: Chain, backend: str = "auto", same: str = "same") -> tn.Sequential:
    layers = [_layer(layer, len(shape) - 1, same) for layer, shape in chain.with_inputs()]
    return tn.Sequential(layers, input_shape=chain.input_shape, backend=backend, seed=0)


def _layer(layer: Layer, rank: int, same: str) -> tn.Layer:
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


def checked(run: Run, net: tn.Sequential, x: Array) -> Run:
    """Refuse to time a runtime that does not reproduce the network that it was given."""
    np.testing.assert_allclose(np.asarray(run(1)), net.predict(x), rtol=1e-3, atol=1e-4)
    return run


def build(chain: Chain, task: Task, x: Array, y: Array) -> Run:
    net = network(chain, task.backend)
    if task.training:
        adam = tn.Adam(LEARNING_RATE)
        return lambda epochs: net.fit(
            x, y, loss=chain.loss, optimizer=adam, epochs=epochs, batch_size=task.batch, shuffle=True, progress=False
        )
    # Without a tolerance no layer stays float32, so all that is timed as int8 is int8.
    model = net.quantize(chain.data(CALIBRATION_SAMPLES)[0], tolerance=None) if "int8" in task.options else net
    return repeated(lambda: model.predict(x))
