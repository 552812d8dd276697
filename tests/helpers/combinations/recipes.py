"""What a seed stands for: a model, its data, and all the arguments of `fit`."""

import random

import numpy as np

import tinynet as tn
from tests.helpers.combinations import models
from tests.helpers.combinations.models import OUTPUTS, SAMPLES
from tinynet.backends import get_backend
from tinynet.backends.cpu import CpuBackend, PlanOptions

EPOCHS = 3
# Adam and its kin would turn the rounding noise of a gradient that is truly zero into whole steps.
EPSILON = 1e-2
# These layers are too small to gain from 16 bits, so the planner is told to use them.
SIXTEEN_BITS = [PlanOptions(balanced_panels=True), PlanOptions(always_bfloat16=True)]
BYTE_MEAN, BYTE_STD = 128, 40
RANDOM_LAYERS = ("Random", "Gaussian", "Mixup", "Dropout")


def _classes(rng, numbers, shape):
    """A loss, its targets and its metrics."""
    losses = [
        "cross_entropy",
        tn.CrossEntropy(label_smoothing=0.1),
        tn.CrossEntropy(class_weight="balanced"),
        tn.CrossEntropy(ignore_label=1, class_weight=[1, 2, 3]),
        tn.Focal(),
        tn.CrossEntropy() + 0.5 * (tn.Dice() if len(shape) > 1 else tn.Focal()),
    ]
    loss, labels = rng.choice(losses), numbers.integers(OUTPUTS, size=(SAMPLES, *shape[1:]))
    if len(shape) == 1 and loss is not losses[3] and rng.random() < 0.3:
        labels = np.array(["ant", "bee", "cat"])[labels]
    return loss, labels, ["accuracy", "f1", "auc", "recall"]


def _several_labels(rng, numbers, shape):
    loss = rng.choice(["binary_cross_entropy", tn.Focal(multi_label=True)])
    return loss, numbers.integers(2, size=(SAMPLES, *shape)), ["accuracy", "precision"]


def _log_cosh(output, target):
    return tn.ops.softplus(2 * (output - target)) - (output - target)


def _amounts(rng, numbers, shape):
    losses = ["mse", "huber", tn.MSE() + 0.1 * tn.Huber(0.5), _log_cosh]
    if rng.random() < 0.2:
        return tn.Quantile([0.1, 0.5, 0.9]), numbers.random((SAMPLES, 1, *shape[1:])), []
    if len(shape) == 3:
        losses.append(tn.MSE() + tn.SSIM(1.0, window=3))
    return rng.choice(losses), numbers.random((SAMPLES, *shape)), ["mae", "r2"]


class Recipe:
    """`model` and `options` build new objects at each call, as a script that is started again would."""

    def __init__(self, seed, backend):
        self.seed, rng = seed, random.Random(seed)
        self.family = list(models.FAMILIES)[seed % len(models.FAMILIES)]
        self.precision = rng.choice(["float32", "float32", "mixed"])
        options = rng.choice(SIXTEEN_BITS)
        if self.precision == "mixed" and isinstance(backend, CpuBackend):
            backend = CpuBackend(backend.isa.family, backend.isa.name, options=options)
        self.backend = get_backend(backend, self.precision)
        self.frozen = rng.choice([None, None, None, "first", "body"])
        self.body = self._body()
        self.has_bytes = not self.body.has_tokens and rng.random() < 0.2
        self.x = self.inputs(seed)

    def inputs(self, seed, shape=None):
        x = models.inputs(self.body, seed, shape)
        return np.uint8(np.clip(BYTE_MEAN + BYTE_STD * x, 0, 255)) if self.has_bytes else x

    def random(self, purpose):
        """A generator for one purpose, so that a change to the choices of one leaves the others as they were."""
        return random.Random(f"{self.seed} {purpose}")

    def _body(self):
        return models.FAMILIES[self.family](self.random("body"))

    def model(self, backend=None, seed=None):
        rng, body, seed = self.random("model"), self._body(), self.seed if seed is None else seed
        backbone = tn.Sequential(body.layers, body.shape, backend=backend or self.backend, seed=seed, name="body")
        rank = len(backbone.outputs[0].shape) - 1
        is_dense = rank > 0 and rng.random() < 0.5
        layers = [*models.augmentation(rng, body, is_dense), backbone, *models.head(rng, rank, is_dense)]
        layers[:0] = [tn.Normalize(BYTE_MEAN, BYTE_STD)] * self.has_bytes
        if self.frozen:
            (backbone if self.frozen == "body" else body.layers[0]).trainable = False
        return tn.Sequential(layers, body.shape, backend=backend or self.backend, seed=seed)

    def optimizer(self, in_fit=True):
        rng, schedules = self.random("optimizer"), tn.schedules
        own_length = [schedules.Cosine(40, warmup=2), schedules.Exponential(3, 0.5)]
        from_fit = [schedules.Cosine(warmup=0.2, final=0.1), schedules.OneCycle(), schedules.Plateau(0.5, 0)]
        settings = {
            "schedule": rng.choice([None, None, *own_length, *(from_fit if in_fit else [])]),
            "ema_decay": rng.choice([None, 0.8]) if in_fit else None,
            "lr_factors": rng.choice([None, None, {"body": 0.3}, {"head": 2.0, "body": 0.5}]),
            "clip_norm": rng.choice([None, None, 0.3]),
            "weight_decay": rng.choice([0, 0.05]),
            "weight_decay_on": rng.choice(["all", "weights"]),
        }
        if rng.random() < 0.3:
            return tn.SGD(0.02, momentum=0.8, nesterov=rng.random() < 0.5, **settings)
        return rng.choice([tn.Adam, tn.AdamW, tn.Adamax, tn.RMSprop, tn.Adagrad])(0.005, eps=EPSILON, **settings)

    def options(self, net):
        """The arguments of `fit`."""
        rng, numbers, shape = self.random("options"), np.random.default_rng(self.seed + 1), net.outputs[0].shape
        loss, y, metrics = rng.choice([_classes, _classes, _several_labels, _amounts, _amounts])(rng, numbers, shape)
        weights = rng.choice([None, None, (SAMPLES,), (SAMPLES, *shape[1:])])
        validation = rng.choice([None, 0.2, (self.inputs(self.seed + 2)[:9], y[:9])])
        return {
            "x": self.x,
            "y": y,
            "loss": loss,
            "metrics": rng.sample(metrics, min(len(metrics), rng.randint(0, 2))),
            "sample_weight": weights and numbers.integers(5, size=weights) / 2,
            "optimizer": self.optimizer(),
            "epochs": EPOCHS,
            "batch_size": rng.choice([10, 12, 18]),
            "shuffle": rng.random() < 0.8,
            "validation": validation,
            "early_stopping": rng.choice([None, None, tn.EarlyStopping(1, min_delta=rng.choice([0, 10]))]),
            "progress": False,
        }

    def depends_on_shares(self, net):
        """Whether ranks differ from one process, since each has its own noise and batch statistics."""
        names = [type(layer).__name__ for layer in [*net.layers, *net["body"].layers]]
        has_dropout = any(getattr(layer, "dropout", 0) for layer in net["body"].layers)
        return has_dropout or any(name.startswith((*RANDOM_LAYERS, "BatchNorm")) for name in names)

    def __str__(self):
        return f"seed {self.seed} ({self.family}, {self.backend.description}, {self.precision})"
