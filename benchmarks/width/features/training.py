"""Training and prediction with each kind of layer, beside PyTorch in eager mode."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn import metrics
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import tinynet as tn
from benchmarks.task import Array
from benchmarks.width.features.job import Call, Job, labels, random
from tinynet.sklearn import Classifier

BATCH = 16
TABLE_EPOCHS = 10


def _fit(layers: list[tn.Layer], x: Array, optimizer: tn.Optimizer | None = None, **options: Any) -> Call:
    net = tn.Sequential(layers, x.shape[1:], seed=0)
    y = random(len(x), *net.outputs[0].shape)
    return lambda: net.fit(x, y, loss="mse", optimizer=optimizer, batch_size=BATCH, progress=False, **options)


def _torch_step(module: Any, loss: Callable[[], Any], after: Call = lambda: None) -> Call:
    optimizer = torch.optim.Adam(module.parameters())

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        after()

    return step


def _torch_fit(module: Any, x: Array, forward: Callable[[Any], Any] | None = None, after: Call = lambda: None) -> Call:
    batch, forward = torch.from_numpy(x), forward or module
    return _torch_step(module, lambda: (forward(batch) - 1).square().mean(), after)


def _gru(scale: int) -> Call:
    return _fit([tn.GRU(64, sequences=True)], random(BATCH, 16, 100 * scale))


def _torch_gru(scale: int) -> Call:
    gru = nn.GRU(16, 64)
    return _torch_fit(gru, random(100 * scale, BATCH, 16), lambda x: gru(x)[0])


def _cell(scale: int) -> Call:
    x, inner = tn.Input((16, 100 * scale)), tn.Dense(32, activation="tanh")
    y = tn.ops.scan(lambda h, step: (inner(tn.ops.concat(h, step)), h), np.zeros(32), x)[0]
    return _fit([tn.Graph(x, y)], random(BATCH, *x.shape))


def _torch_cell(scale: int) -> Call:
    inner = nn.Linear(48, 32)

    def forward(x: Any) -> Any:
        h = torch.zeros(BATCH, 32)
        for step in x:
            h = inner(torch.cat([h, step], 1)).tanh()
        return h

    return _torch_fit(inner, random(100 * scale, BATCH, 16), forward)


def _attention(scale: int) -> Call:
    return _fit([tn.TransformerBlock(4, 128)], random(BATCH, 64, 32 * scale))


def _torch_attention(scale: int) -> Call:
    block = nn.TransformerEncoderLayer(64, 4, 128, 0, "gelu", batch_first=True, norm_first=True)
    return _torch_fit(block, random(BATCH, 32 * scale, 64))


def _embedding(scale: int) -> Call:
    return _fit([tn.Embedding(5000 * scale, 64)], labels(5000 * scale, BATCH, 32))


def _torch_embedding(scale: int) -> Call:
    return _torch_fit(nn.Embedding(5000 * scale, 64), labels(5000 * scale, BATCH, 32))


def _volume(scale: int) -> Call:
    layers = [tn.Conv3D(8, 3, padding="same", activation="relu"), tn.MaxPool3D(2), tn.Conv3D(16, 3, padding="same")]
    return _fit([*layers, tn.Deconv3D(1, 2, stride=2)], random(4, 1, 16 * scale, 16, 16))


def _torch_volume(scale: int) -> Call:
    layers = [nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool3d(2), nn.Conv3d(8, 16, 3, padding=1)]
    return _torch_fit(nn.Sequential(*layers, nn.ConvTranspose3d(16, 1, 2, 2)), random(4, 1, 16 * scale, 16, 16))


def _reflect(scale: int) -> Call:
    layers: list[tn.Layer] = [tn.Conv2D(16, 3, padding="same", padding_mode="reflect") for _ in range(2)]
    return _fit(layers, random(BATCH, 3, 32 * scale, 32))


def _torch_reflect(scale: int) -> Call:
    layers = [nn.Conv2d(inputs, 16, 3, padding=1, padding_mode="reflect") for inputs in (3, 16)]
    return _torch_fit(nn.Sequential(*layers), random(BATCH, 3, 32 * scale, 32))


def _augmentation(scale: int) -> Call:
    layers = [tn.RandomFlip(), tn.RandomAffine(15), tn.RandomErasing(), tn.GaussianNoise(0.1), tn.Mixup()]
    return _fit([*layers, tn.Conv2D(3, 1)], random(BATCH, 3, 32 * scale, 32))


def _average(scale: int) -> Call:
    return _fit([tn.Dense(256 * scale), tn.Dense(256)], random(BATCH, 256), tn.Adam(ema_decay=0.99))


def _torch_average(scale: int) -> Call:
    net, swa = nn.Sequential(nn.Linear(256, 256 * scale), nn.Linear(256 * scale, 256)), torch.optim.swa_utils
    average = swa.AveragedModel(net, multi_avg_fn=swa.get_ema_multi_avg_fn(0.99))
    return _torch_fit(net, random(BATCH, 256), after=lambda: average.update_parameters(net))


def _segmentation_loss(scale: int) -> Call:
    x, y = random(BATCH, 4, 32 * scale, 32), labels(8, BATCH, 32 * scale, 32)
    net, loss = tn.Sequential([tn.Conv2D(8, 1)], x.shape[1:]), tn.Focal() + tn.Dice()
    return lambda: net.fit(x, y, loss=loss, progress=False)


def _torch_segmentation_loss(scale: int) -> Call:
    x, y = map(torch.from_numpy, (random(BATCH, 4, 32 * scale, 32), labels(8, BATCH, 1, 32 * scale, 32)))
    net = nn.Conv2d(4, 8, 1)

    def loss() -> Any:
        logs = net(x).log_softmax(1)
        own, p, t = logs.gather(1, y), logs.exp(), torch.zeros_like(logs).scatter(1, y, 1)
        dice = 1 - (2 * (p * t).sum((2, 3)) + 1) / ((p + t).sum((2, 3)) + 1)
        return dice.mean() - ((1 - own.exp()) ** 2 * own).mean()

    return _torch_step(net, loss)


def _second_derivative(scale: int) -> Call:
    u, x = tn.Sequential([*(tn.Dense(32, activation="tanh") for _ in "ab"), tn.Dense(1)], 1), random(1000 * scale, 1)
    step = tn.Step(lambda x: (tn.ops.grad(tn.ops.grad(u(x), x), x) - 1) ** 2, tn.Adam(), u)
    return lambda: step(x)


def _torch_gradient(y: Any, x: Any, create_graph: bool = True) -> Any:
    return torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0]


def _torch_second_derivative(scale: int) -> Call:
    u = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    return _torch_fit(
        u, random(1000 * scale, 1), lambda x: _torch_gradient(_torch_gradient(u(x.requires_grad_()), x), x)
    )


def _gradient(scale: int) -> Call:
    layers = [tn.Conv2D(16, 3, activation="relu"), tn.MaxPool2D(2), tn.Flatten(), tn.Dense(10)]
    net, x = tn.Sequential(layers, (1, 28, 28)), random(32 * scale, 1, 28, 28)
    return lambda: net.gradient(x, 3)


def _torch_input_gradient(scale: int) -> Call:
    net = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * 13 * 13, 10))
    x = torch.from_numpy(random(32 * scale, 1, 28, 28)).requires_grad_()
    return lambda: _torch_gradient(net(x)[:, 3], x, create_graph=False)


def _stream(scale: int) -> Call:
    stream, x = tn.Sequential([tn.LSTM(32)], (9, 1)).stream(), random(100 * scale, 1, 9, 1)
    return lambda: [stream.push(step) for step in x]


def _torch_stream(scale: int) -> Call:
    cell, x = nn.LSTMCell(9, 32).requires_grad_(False), torch.from_numpy(random(100 * scale, 1, 9))

    def run() -> None:
        state = None
        for step in x:
            state = cell(step, state)

    return run


def _any_size(scale: int) -> Call:
    layers = [tn.Conv2D(16, 3, padding="same", activation="relu"), tn.MaxPool2D(2), tn.Deconv2D(3, 2, stride=2)]
    net, x = tn.Sequential(layers, (3, 32, 32)), random(1, 3, 300 * scale + 1, 301)
    return lambda: net.predict(x, any_size=True)


def _torch_any_size(scale: int) -> Call:
    net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.ConvTranspose2d(16, 3, 2, 2))
    x = torch.from_numpy(random(1, 3, 300 * scale + 1, 301))
    net.requires_grad_(False)
    return lambda: net(nn.functional.pad(x, (0, 1, 0, 1), "reflect"))[..., :-1, :-1]


def _scores(scale: int) -> Call:
    net, x, y = tn.Sequential([tn.Activation("softmax")], 10), random(10_000 * scale, 10), labels(10, 10_000 * scale)
    return lambda: net.evaluate(x, y, loss="cross_entropy", metrics=["auc", "f1"])


def _sklearn_scores(scale: int) -> Call:
    p, y = torch.from_numpy(random(10_000 * scale, 10)).softmax(1).numpy(), labels(10, 10_000 * scale)
    return lambda: (metrics.roc_auc_score(y, p, multi_class="ovr"), metrics.f1_score(y, p.argmax(1), average="macro"))


def _table(estimator: Any, scale: int) -> Call:
    x = random(1000 * scale, 20)
    return lambda: estimator.fit(x, x[:, :3].argmax(1)).predict(x)


def _classifier(scale: int) -> Call:
    return _table(Classifier((128,), epochs=TABLE_EPOCHS, batch_size=200), scale)


def _sklearn_classifier(scale: int) -> Call:
    return _table(make_pipeline(StandardScaler(), MLPClassifier((128,), max_iter=TABLE_EPOCHS, batch_size=200)), scale)


JOBS = [
    Job("GRU, a step", "100 time steps", _gru, "PyTorch", _torch_gru),
    Job("ops.scan, a step", "100 time steps", _cell, "PyTorch", _torch_cell),
    Job("TransformerBlock, a step", "32 tokens", _attention, "PyTorch", _torch_attention),
    Job("Embedding, a step", "5,000 rows", _embedding, "PyTorch", _torch_embedding),
    Job("3-D layers, a step", "16×16×16", _volume, "PyTorch", _torch_volume),
    Job("Reflected padding, a step", "32×32", _reflect, "PyTorch", _torch_reflect),
    Job("Five augmentations, a step", "32×32", _augmentation),
    Job("EMA, an epoch of one step", "131,000 weights", _average, "PyTorch", _torch_average),
    Job("Focal + Dice, a step", "32×32", _segmentation_loss, "PyTorch", _torch_segmentation_loss),
    Job("ops.grad twice, a Step", "1,000 points", _second_derivative, "PyTorch", _torch_second_derivative),
    Job("gradient", "32 images", _gradient, "PyTorch", _torch_input_gradient),
    Job("stream", "100 pushes", _stream, "PyTorch", _torch_stream),
    Job("predict, any_size", "301×301", _any_size, "PyTorch", _torch_any_size),
    Job("AUC and F1", "10,000 samples", _scores, "scikit-learn", _sklearn_scores),
    Job("sklearn.Classifier", "1,000 rows", _classifier, "scikit-learn", _sklearn_classifier),
]
