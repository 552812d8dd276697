"""Models with every kind of structure, for the tests of files, copies, summaries and int8."""

import numpy as np

import tinynet as tn
from tinynet import ops


class Residual(tn.Layer):
    """A user's layer with sublayers, a parameter, and a layer that `forward` makes anew."""

    def __init__(self, channels, name=None):
        super().__init__(name=name)
        self.conv, self.norm = tn.Conv2D(channels, 3, padding="same"), tn.BatchNorm()

    def build(self, shape):
        self.gain = self.add_parameter("gain", shape[0], tn.initializers.Normal(0.1, 1.0))

    def forward(self, x):
        y = tn.Activation("relu")(self.norm(self.conv(x)))
        return x + y * ops.per_channel(self.gain, x)


class Noisy(tn.Layer):
    """A user's layer with both modes, random numbers, a running average, a mask and an array constant."""

    def build(self, shape):
        self.weight = self.add_parameter("weight", (shape[0], shape[0]), mask=np.tri(shape[0], dtype=bool))
        self.average = self.add_state("average", shape[0])

    def forward(self, x):
        y = ops.dense(x, self.weight) * np.linspace(1, 2, x.shape[0])
        noisy = ops.track(y + ops.normal(y) * 0.1, self.average, ops.mean(y, axis=(), batch=True), momentum=0.5)
        return ops.by_mode(noisy, y - self.average)


def chain(backend="numpy", seed=0):
    layers = [
        tn.Conv2D(6, 3, padding="same", weight_init=tn.initializers.He(), name="first"),
        tn.BatchNorm(activation="relu"),
        tn.MaxPool2D(2),
        tn.Conv2D(16, 3, table=tn.ConnectionTable.lenet5(), activation=tn.Activation("leaky_relu", slope=0.2)),
        tn.Deconv2D(4, 2, stride=2, groups=2, bias=False),
        tn.Flatten(),
        tn.Dense(3),
    ]
    return tn.Sequential(layers, (1, 8, 8), backend=backend, seed=seed)


def own_layers(backend="numpy", seed=0):
    layers = [tn.Conv2D(3, 3), Residual(3), tn.Flatten(), tn.Dense(5), Noisy()]
    return tn.Sequential(layers, (2, 6, 6), backend=backend, seed=seed)


def tangle(backend="numpy", seed=0):
    """Two inputs and outputs, a shared layer, a nested model used in a fixed mode too, and arithmetic."""
    inner = tn.Sequential([tn.Conv2D(2, 1), tn.BatchNorm()], (2, 4, 4), backend=backend, seed=seed + 1, name="inner")
    shared = tn.Conv2D(2, 3, padding="same", activation="tanh", name="shared")
    a, b = tn.Input((2, 6, 6)), tn.Input((2, 6, 6))
    mixed = inner(shared(a) * 0.5 - shared(b) ** 2) + inner(a, training=False)
    joined = ops.concat(mixed, Residual(2)(b)[:1])
    outputs = [joined, tn.Dense(2)(ops.mean(joined, axis=(1, 2)))]
    return tn.Graph([a, b], outputs, backend=backend, seed=seed, name="tangle")


MODELS = [chain, own_layers, tangle]


def inputs_for(net, count=5, seed=0):
    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal((count, *x.shape)).astype(np.float32) for x in net.inputs]
    return arrays[0] if len(arrays) == 1 else arrays


def flat(outputs):
    return np.concatenate([np.ravel(y) for y in (outputs if isinstance(outputs, tuple) else [outputs])])


def train(net, epochs=1):
    x = inputs_for(net, 8, seed=1)
    y = [np.zeros((8, *output.shape), np.float32) for output in net.outputs]
    y = y[0] if net.network.single_output else y
    net.fit(x, y, loss="mse", optimizer=tn.SGD(0.05), epochs=epochs, batch_size=4, shuffle=False, progress=False)
    return net
