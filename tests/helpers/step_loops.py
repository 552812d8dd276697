"""Training loops whose models and optimizers get pickled. They use only what version 0.1.0 had too.

The pickles in tests/data/pickles name the classes here, so these must keep their module and their names. See the
README there.
"""

import numpy as np

import tinynet as tn
from tests.helpers.models_to_keep import Noisy, Residual

X = np.random.default_rng(0).standard_normal((4, 2, 4, 4)).astype(np.float32)


class Classifier(tn.Sequential):
    """A user's model class, with a constructor and an attribute of its own."""

    def __init__(self, trunk, backend):
        layers = [trunk, tn.Flatten(), tn.Dropout(0.25), tn.Dense(3, weight_init=ramp), Noisy()]
        super().__init__(layers, X.shape[1:], backend=backend, seed=2)
        self.class_names = ["a", "b", "c"]


class Scaled(tn.Conv2D):
    """A user's subclass of a built-in layer, which also keeps an op and a tensor."""

    def build(self, shape):
        super().build(shape)
        self.squash, self.factor = tn.ops.tanh, tn.ops.constant(0.5)

    def forward(self, x):
        return self.squash(super().forward(x)) * self.factor


class Momentum(tn.Optimizer):
    """A user's optimizer."""

    def step(self, parameter, gradient, lr, updates):
        slot = self.slot(parameter, "velocity")
        updates[slot] = 0.5 * slot + gradient
        return parameter - lr * updates[slot]


class Loop:
    """A user's trainer, whose step refers back to it."""

    def __init__(self):
        self.net = tn.Sequential([tn.Flatten(), tn.Dropout(0.25), tn.Dense(2)], X.shape[1:], backend="numpy", seed=5)
        self.step = tn.Step(self.loss, tn.Adam(0.01), update=self.net)

    def loss(self, x):
        return self.net(x) ** 2


def ramp(rng, shape, fans):
    return np.linspace(-0.1, 0.1, np.prod(shape)).reshape(shape)


def make_run(backend):
    """Two models that share a third, each with an optimizer, and a second reference to one of their layers."""
    table = tn.ConnectionTable([[1, 0], [1, 1]])
    first = tn.Conv2D(2, 3, padding="same", table=table, activation=tn.Activation("leaky_relu", slope=0.2))
    frozen = Scaled(2, 1, bias=False, weight_init=tn.initializers.He(normal=True))
    frozen.trainable = False
    residual = Residual(2)
    trunk = tn.Sequential([first, residual, frozen], X.shape[1:], backend=backend, seed=1)
    classifier = Classifier(trunk, backend)
    x = tn.Input(X.shape[1:])
    pooled, positions = tn.MaxPool2D(2, positions=True)(trunk(x, training=False))
    restored = tn.Deconv2D(2, 1)(tn.MaxUnpool2D(2)(pooled, positions)) + x * np.arange(4)
    autoencoder = tn.Graph(x, [restored, pooled], backend=backend, seed=3)
    optimizers = tn.Adam(0.01, eps=1e-3, schedule=tn.schedules.Cosine(10, warmup=2)), Momentum(0.01)
    return {"optimizers": optimizers, "classifier": classifier, "autoencoder": autoencoder, "first": first}


def take_steps(run, count):
    """Make the steps anew, as after loading a pickle, and return the losses."""
    classifier, autoencoder = run["classifier"], run["autoencoder"]
    steps = [
        tn.Step(lambda x: (classifier(x) - 1) ** 2, run["optimizers"][0], update=[classifier]),
        tn.Step(lambda x: (autoencoder(x)[0] - x) ** 2, run["optimizers"][1], update=[autoencoder]),
    ]
    return [step(X) for _ in range(count) for step in steps]


def make_fitted(backend):
    """A model with history, its own default optimizer and a shuffling position."""
    return fit(tn.Sequential([tn.Flatten(), tn.Dense(2)], X.shape[1:], backend=backend, seed=4))


def fit(net):
    net.fit(X, X[:, :, 0, 0], loss="mse", epochs=2, batch_size=2, progress=False)
    return net
