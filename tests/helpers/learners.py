"""Small models and data for the tests of training."""

import signal

import numpy as np

import tinynet as tn
from tinynet.backends.numpy import NumpyBackend
from tinynet.layers.network import variables_in

_rng = np.random.default_rng(0)
X = _rng.normal(size=(50, 6)).astype(np.float32)
Y = np.tanh(X @ _rng.normal(size=(6, 3))).astype(np.float32)
LABELS = Y.argmax(1)


def plain(backend="numpy", seed=0, activation=None):
    layers = [tn.Dense(8, activation="tanh"), tn.Dense(3, activation=activation)]
    return tn.Sequential(layers, 6, backend=backend, seed=seed)


def noisy(backend="numpy", seed=0):
    """It has every kind of state: parameters, running statistics and random numbers."""
    layers = [tn.Dense(8, bias=False), tn.BatchNorm(activation="tanh"), tn.Dropout(0.25), tn.Dense(3)]
    return tn.Sequential(layers, 6, backend=backend, seed=seed)


def fit(net, x=X, y=Y, **options):
    return net.fit(x, y, **{"loss": "mse", "progress": False} | ({} if y is None else {"batch_size": 16}) | options)


def sequence_model(seed=0, dropout=0.2):
    layers = [tn.Embedding(3, 4), tn.PositionEmbedding(), tn.TransformerBlock(2, 4, causal=True, dropout=dropout)]
    return tn.Sequential([*layers, tn.LSTM(8, bidirectional=True), tn.Dense(3)], 6, seed=seed)


def fit_tokens(net, **options):
    return fit(net, np.digitize(X, [-0.5, 0.5]), LABELS, loss="cross_entropy", **options)


def values(net):
    return np.concatenate([variable.value.ravel() for variable in variables_in(net.outputs)])


def assert_same(first, second):
    np.testing.assert_array_equal(values(first), values(second))


def assert_close(first, second, tolerance=1e-5):
    np.testing.assert_allclose(values(first), values(second), rtol=tolerance, atol=tolerance)


class Interrupting(NumpyBackend):
    """A back end on which Ctrl-C is pressed `presses()` times once a run has begun."""

    def __init__(self, presses):
        super().__init__()
        self.presses = presses

    def compile(self, program):
        executable, presses = super().compile(program), self.presses

        class Interrupted(tn.Executable):
            def run(self, *arguments):
                for _ in range(presses()):
                    signal.raise_signal(signal.SIGINT)
                return executable.run(*arguments)

        return Interrupted()
