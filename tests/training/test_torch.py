"""Losses, optimizers, schedules and whole steps against PyTorch."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import X, Y, fit, plain, values
from tests.helpers.support import require

torch = require("torch")
F, optim = torch.nn.functional, torch.optim


class Offset(tn.Layer):
    """Adds zeros that are learned, so one step of SGD(1) leaves minus the gradient in them."""

    def build(self, shape):
        self.offset = self.add_parameter("offset", shape, "zeros")

    def forward(self, x):
        return x + self.offset


rng = np.random.default_rng(1)
OUTPUT, REAL = rng.normal(size=(2, 7, 4, 3, 2)).astype(np.float32) * 2
UNIT = rng.uniform(size=OUTPUT.shape).astype(np.float32)
BITS, SHARES, PIXELS = UNIT.round(), UNIT / UNIT.sum(1, keepdims=True), rng.integers(4, size=(7, 3, 2))
HOLES, CLASSES = np.where(UNIT[:, 0] < 0.3, 255, PIXELS), [0.5, 2.0, 0.0, 1.0]
WEIGHT = torch.tensor(CLASSES)
BALANCED = torch.tensor(PIXELS.size / 4 / np.bincount(PIXELS.ravel()), dtype=torch.float32)

LOSSES = {
    "mse": ("mse", None, REAL, F.mse_loss),
    "mae": ("mae", None, REAL, F.l1_loss),
    "dead zone": (tn.MAE(dead_zone=1.5), None, REAL, lambda y, t: F.softshrink(y - t, 1.5).abs().mean()),
    "huber": ("huber", None, REAL, F.huber_loss),
    "huber delta": (tn.Huber(2.5), None, REAL, lambda y, t: F.huber_loss(y, t, delta=2.5)),
    "binary": ("binary_cross_entropy", None, UNIT, F.binary_cross_entropy_with_logits),
    "binary after sigmoid": ("binary_cross_entropy", "sigmoid", UNIT, F.binary_cross_entropy_with_logits),
    "binary weighted": (
        tn.BinaryCrossEntropy(class_weight={1: 3}),
        None,
        BITS,
        lambda y, t: F.binary_cross_entropy_with_logits(y, t, pos_weight=torch.tensor(3)) / (1 + 2 * t).mean(),
    ),
    "labels": ("cross_entropy", None, PIXELS, F.cross_entropy),
    "labels after softmax": ("cross_entropy", "softmax", PIXELS, F.cross_entropy),
    "probabilities": ("cross_entropy", None, SHARES, F.cross_entropy),
    "ignored": (tn.CrossEntropy(ignore_label=255), None, HOLES, lambda y, t: F.cross_entropy(y, t, ignore_index=255)),
    "weighted and ignored": (
        tn.CrossEntropy(ignore_label=1, class_weight=CLASSES),
        None,
        PIXELS,
        lambda y, t: F.cross_entropy(y, t, WEIGHT, ignore_index=1),
    ),
    "balanced": (tn.CrossEntropy(class_weight="balanced"), None, PIXELS, lambda y, t: F.cross_entropy(y, t, BALANCED)),
    "function": (lambda y, t: tn.ops.log1p((y - t) ** 2), None, REAL, lambda y, t: ((y - t) ** 2).log1p().mean()),
    "function of the batch": (
        lambda y, t: tn.ops.sqrt(tn.ops.mean((y - t) ** 2, batch=True)),
        None,
        REAL,
        lambda y, t: F.mse_loss(y, t).sqrt(),
    ),
}


def check_loss(backend, loss, activation, targets, oracle, **options):
    layers = [Offset(), *([tn.Activation(activation)] if activation else [])]
    net, offset = tn.Sequential(layers, OUTPUT.shape[1:], backend=backend), torch.zeros(4, 3, 2, requires_grad=True)
    expected = oracle(torch.tensor(OUTPUT) + offset, torch.tensor(targets))
    expected.backward()
    assert net.evaluate(OUTPUT, targets, loss=loss, **options).loss == pytest.approx(expected.item(), 1e-5)
    history = fit(net, OUTPUT, targets, loss=loss, optimizer=tn.SGD(1), **options)
    assert history["loss"] == pytest.approx([expected.item()], 1e-5)
    np.testing.assert_allclose(-layers[0].offset.value, offset.grad, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_gradient(name, backend):
    check_loss(backend, *LOSSES[name])


@pytest.mark.parametrize("weights", [UNIT[:, 0, 0, 0], UNIT[:, 0]], ids=["samples", "pixels"])
def test_sample_weights(weights):
    spread = torch.tensor(weights.reshape(7, 1, *weights.shape[1:] or (1, 1))).expand(OUTPUT.shape)
    check_loss("numpy", "mse", None, REAL, lambda y, t: F.mse_loss(y, t, weight=spread), sample_weight=weights)

    def both(y, t):
        return (F.cross_entropy(y, t, WEIGHT, reduction="none") * spread[:, 0]).sum() / (WEIGHT[t] * spread[:, 0]).sum()

    check_loss("numpy", tn.CrossEntropy(class_weight=CLASSES), None, PIXELS, both, sample_weight=weights)


def twin_of(net):
    twin = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    torch.nn.utils.vector_to_parameters(torch.tensor(values(net)), twin.parameters())
    return twin


def torch_steps(twin, optimizer, steps, x=X, y=Y, before=lambda: None, after=lambda: None):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.mse_loss(twin(torch.tensor(x)), torch.tensor(y))
        loss.backward()
        before()
        optimizer.step()
        after()
        losses.append(loss.item())
    return losses


def assert_follows(net, twin):
    expected = torch.nn.utils.parameters_to_vector(twin.parameters()).detach()
    np.testing.assert_allclose(values(net), expected, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("SGD", "Adam", "AdamW", "Adamax", "Adagrad", "RMSprop")),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
        *(
            (name, {"lr": 0.02, "betas": (0.5, 0.9), "eps": 1e-2, "weight_decay": 0.1})
            for name in ("Adam", "AdamW", "Adamax")
        ),
        ("Adagrad", {"lr": 0.1, "eps": 1e-2, "weight_decay": 0.1}),
        ("RMSprop", {"lr": 0.01, "alpha": 0.9, "eps": 1e-2, "momentum": 0.5, "weight_decay": 0.1}),
    ],
)
def test_optimizer(name, settings):
    net = plain("auto")
    twin = twin_of(net)
    fit(net, optimizer=getattr(tn, name)(**settings), epochs=8, batch_size=50)
    torch_steps(twin, getattr(optim, name)(twin.parameters(), **settings), 8)
    assert_follows(net, twin)


def test_clipping_and_a_schedule(backend):
    net = plain(backend)
    twin, ours = twin_of(net), tn.SGD(1, 0.5, clip_value=0.05, clip_norm=0.25, schedule=tn.schedules.Cosine(12))
    theirs, norms = optim.SGD(twin.parameters(), 1, 0.5), []

    def clip():
        torch.nn.utils.clip_grad_value_(twin.parameters(), 0.05)
        norms.append(torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.25))

    fit(net, optimizer=ours, epochs=12, batch_size=50)
    torch_steps(twin, theirs, 12, before=clip, after=optim.lr_scheduler.CosineAnnealingLR(theirs, 12).step)
    assert min(norms) < 0.25 < max(norms)
    assert_follows(net, twin)


def test_adam_counts_each_layers_own_steps_when_freezing_changes():
    net, ours = plain(), tn.Adam(0.01)
    twin = twin_of(net)
    theirs = optim.Adam(twin.parameters(), 0.01)
    for flags in [(True, True), (False, True), (True, True), (True, False), (False, True)]:
        for layer, module, flag in zip(net.layers, twin[::2], flags, strict=True):
            layer.trainable = flag
            module.requires_grad_(flag)
        fit(net, optimizer=ours, epochs=3, batch_size=50)
        torch_steps(twin, theirs, 3)
        assert_follows(net, twin)


def test_ten_adam_steps_of_an_autoencoder(backend):
    x, nn = tn.datasets.mnist_sample()[0][0][:17], torch.nn
    layers = [
        tn.Conv2D(6, 4, stride=2, padding="same", bias=False),
        tn.BatchNorm(activation="relu"),
        tn.Deconv2D(1, 4, stride=2, padding="same", activation="sigmoid"),
    ]
    net = tn.Sequential(layers, (1, 28, 28), backend=backend, seed=0)
    modules = nn.Conv2d(1, 6, 4, 2, 1, bias=False), nn.BatchNorm2d(6), nn.ConvTranspose2d(6, 1, 4, 2, 1)
    twin = nn.Sequential(*modules[:2], nn.ReLU(), modules[2], nn.Sigmoid())
    for layer, module in zip(layers, modules, strict=True):
        module.load_state_dict({name: torch.tensor(v.value) for name, v in layer.variables.items()}, strict=False)
    history = fit(net, x, x, optimizer=tn.Adam(0.01), epochs=10, batch_size=17)
    assert history["loss"] == pytest.approx(torch_steps(twin, optim.Adam(twin.parameters(), 0.01), 10, x, x), 1e-4)
    np.testing.assert_allclose(layers[1].running_var, modules[1].running_var, rtol=1e-4)
    expected = F.mse_loss(twin.eval()(torch.tensor(x)), torch.tensor(x)).item()
    assert net.evaluate(x, x, loss="mse").loss == pytest.approx(expected, 1e-4)


def test_a_data_loader_is_a_stream():
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), 16)
    expected = fit(plain(), epochs=2, shuffle=False, validation=(X, Y))
    history = fit(plain(), loader, None, epochs=2, validation=loader, progress=True)
    assert history["loss"] == expected["loss"]
    assert history["val_loss"] == pytest.approx(expected["val_loss"])
    assert fit(plain(), torch.tensor(X), torch.tensor(Y), epochs=2, shuffle=False)["loss"] == expected["loss"]
