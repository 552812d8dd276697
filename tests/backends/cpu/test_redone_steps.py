"""In mixed precision, a step whose int16 is too coarse runs again in floats. No feature may notice that."""

import numpy as np
import pytest

import tinynet as tn
from tests.backends.cpu.test_balanced_panels import balanced
from tests.helpers.cpu_plans import with_machine
from tests.helpers.learners import assert_same, values
from tests.helpers.support import calls_of
from tinynet import ops
from tinynet.backends import get_backend
from tinynet.backends.cpu.executable import CpuExecutable

WIDTH = 64
HUGE = 2.0**20
RATE = 1e-10  # of the weights that read the huge channel, which must stay tiny
X = np.random.default_rng(0).standard_normal((80, WIDTH), np.float32)


@pytest.fixture(scope="module")
def mixed():
    """It gains nothing from bfloat16, so a step that is run again is as precise as float32."""
    return balanced(with_machine(get_backend("auto"), min_bfloat16_speedup=1e6), "mixed")


def lopsided(backend, before=()):
    """A model with every kind of state, in which tiny weights read a huge channel."""
    first, second = tn.Dense(40, bias=False), tn.Dense(24, bias=False, name="tiny")
    layers = [*before, first, second, tn.BatchNorm(activation="tanh"), tn.Dropout(0.25), tn.Dense(WIDTH)]
    net, gains = tn.Sequential(layers, WIDTH, backend=backend, seed=0), np.where(np.arange(40), 1, HUGE)
    first.weight, second.weight = first.weight * gains[:, None], second.weight / gains
    return net


def optimizer(**settings):
    return tn.Adam(0.01, eps=1e-3, lr_factors={"tiny": RATE}, schedule=tn.schedules.Exponential(4, 0.5), **settings)


def redone(action, *arguments, **options):
    with calls_of(CpuExecutable._redo_step) as calls:
        result = action(*arguments, **options)
    assert calls
    return result


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["float32", "float64", "ids"])
def test_fit_follows_numpy_and_resumes(kind, mixed, tmp_path):
    """Data of another type is converted a chunk at a time, and ids reach the kernels as int32."""
    x = np.digitize(X, [-0.5, 0.5]) if kind == "ids" else X.astype(kind)

    def fit(backend, **options):
        net = lopsided(backend, [tn.Embedding(3, 1), tn.Flatten()] if kind == "ids" else [tn.Mixup()])
        options |= {"optimizer": optimizer(ema_decay=0.8), "metrics": ["r2"], "validation": 0.1, "progress": False}
        return net, net.fit(x, X, loss="mse", epochs=2, **options)

    (net, history), (twin, expected) = redone(fit, mixed), fit("numpy")
    assert_close(values(net), values(twin))
    assert_close(list(history.values()), list(expected.values()))
    checkpoint = tn.Checkpoint(tmp_path / "run", resume=True)
    fit(mixed, checkpoint=checkpoint, on_batch=lambda run: run.epoch == 2 and run.stop())
    resumed, resumed_history = fit(mixed, checkpoint=checkpoint)
    assert_same(resumed, net)
    assert resumed_history == history


@pytest.mark.parametrize("has_arrays", [True, False])
def test_steps_follow_numpy_and_resume(has_arrays, mixed, tmp_path):
    def make(backend):
        net = lopsided(backend)

        def loss(x=None):
            y = net(ops.normal((WIDTH,)) if x is None else x)
            return (y - 1) ** 2, y

        return net, tn.Step((lambda x: loss(x)) if has_arrays else (lambda: loss()), optimizer(), net)

    def run(step):
        return step.run(X, batch_size=32, order=np.arange(len(X))[::-1]) if has_arrays else step(samples=32)

    (net, step), (twin, twin_step), (resumed, resumed_step) = make(mixed), make("numpy"), make(mixed)
    for _ in range(2):
        tn.save_checkpoint(tmp_path / "steps", [step])
        for actual, expected in zip(redone(run, step), run(twin_step), strict=True):
            assert_close(actual, expected)
    assert_close(values(net), values(twin))
    tn.load_checkpoint(tmp_path / "steps", [resumed_step])
    run(resumed_step)
    assert_same(resumed, net)


def test_repeated_predictions_and_pushes_are_redone_too(mixed):
    """From the third call on, both take shorter ways to the kernels."""
    net = lopsided(mixed).until("tiny")
    x, steps = X[:32], tn.Input((WIDTH, 1))
    expected = lopsided("numpy").until("tiny").predict(x)
    first, second = (layer.weight[..., None] for layer in net.layers)
    stream = tn.Graph(steps, ops.conv(ops.conv(steps, first), second), backend=mixed).stream()
    for _ in range(4):
        assert_close(redone(net.predict, x), expected)
        assert_close(redone(stream.push, x[..., None].copy())[..., 0], expected)


def test_a_redone_step_that_is_not_finite_is_named(mixed):
    net, y = lopsided(mixed), np.where(np.arange(len(X))[:, None] == 70, 1e30, X)
    with pytest.raises(tn.NonFiniteError) as error:
        net.fit(X, y, loss="mse", optimizer=optimizer(), shuffle=False, progress=False)
    assert error.value.step == 2
