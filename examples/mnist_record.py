"""99.6% on MNIST in seconds: a small network, affine augmentation, Muon, and most of the time spent on hard digits."""

import math

import numpy as np

import common
import tinynet as tn
from tinynet import ops

BATCH = 128
ROUNDS_PER_EPOCH = 16  # rounds on hard digits that follow, for each epoch on all of them
ROUND_SHARE = 1 / 8  # of the digits, in one round
FOCUS = 3  # a round draws digits in proportion to this power of their difficulty
PLAIN_SHARE = 1 / 10  # of the digits, for the last steps
HELD_OUT_SHARE = 1 / 5
VIEWS = [0, 1, 2]  # where each view starts in the image padded by one pixel: the image, and two diagonal shifts


class Muon(tn.AdamW):
    """Orthogonalised momentum (Jordan et al., 2024) for the filters of convolutions, and AdamW for all else."""

    def step(
        self, parameter: tn.Variable, gradient: tn.Tensor, lr: tn.Tensor, updates: dict[tn.Variable, tn.Tensor]
    ) -> tn.Tensor:
        if len(parameter.shape) < 4:
            return super().step(parameter, gradient, lr, updates)
        momentum = self.slot(parameter, "momentum")
        updates[momentum] = 0.9 * momentum + gradient
        x = (gradient + 0.9 * updates[momentum]).reshape(parameter.shape[0], -1)
        x /= ops.sqrt(ops.sum(x * x)) + 1e-7
        for _ in range(3):  # Newton-Schulz iterations with Muon's coefficients, which bring the singular values near 1
            gram = x @ ops.transpose(x, axes=(1, 0))
            x = (gram @ gram * 2.0315 - gram * 4.775 + np.eye(x.shape[0]) * 3.4445) @ x
        return parameter - x.reshape(parameter.shape) * (lr * 0.4 * math.sqrt(x.shape[1]))


def build(backend: str = "auto", seed: int = 0) -> tn.Sequential:
    layers = [
        *(tn.Conv2D(16, 5, stride=2, bias=False), tn.BatchNorm(activation="relu")),
        *(tn.Conv2D(32, 3, padding="same", bias=False), tn.MaxPool2D(2), tn.BatchNorm(activation="relu")),
        *(tn.Conv2D(64, 3, padding="same", bias=False), tn.MaxPool2D(2), tn.BatchNorm(activation="relu")),
        *(tn.Flatten(), tn.Dense(256, bias=False), tn.BatchNorm(activation="relu")),
        tn.Dense(10),
    ]
    return tn.Sequential(layers, input_shape=(1, 28, 28), backend=backend, seed=seed)


def averaged_over_shifts(net: tn.Graph) -> tn.Graph:
    """A model with the same weights whose logits are the mean over three views of the image."""
    image = tn.Input((1, 28, 28))
    padded = tn.ZeroPad2D(1)(image)
    logits = [net(padded[:, corner : corner + 28, corner : corner + 28]) for corner in VIEWS]
    return tn.Graph(image, tn.Add()(*logits) / len(VIEWS), backend=net.backend, seed=net.seed)


def doubt(logits: common.Array, labels: common.Array) -> common.Array:
    """The probability of the best wrong class, in a choice between that and the label."""
    is_label = labels[:, None] == np.arange(10)
    lead = logits[is_label] - np.where(is_label, -np.inf, logits).max(axis=1)
    return np.asarray(1 / (1 + np.exp(lead)))


def train(net: tn.Graph, x: common.Array, labels: common.Array, epochs: int) -> None:
    """Train on all digits, then on the hard ones, and last without augmentation, which batch norm must adjust to."""
    rounds = ROUNDS_PER_EPOCH * epochs
    drawn, plain = (min(math.ceil(share * len(x) / BATCH) * BATCH, len(x)) for share in (ROUND_SHARE, PLAIN_SHARE))
    steps = sum(math.ceil(samples / BATCH) for samples in [len(x)] * epochs + [drawn] * rounds + [plain])
    schedule = tn.schedules.Linear(steps, warmup=0.1)
    muon = Muon(8e-3, betas=(0.9, 0.99), weight_decay=0.2, weight_decay_on="weights", schedule=schedule)
    loss, affine = tn.CrossEntropy(label_smoothing=0.15), tn.RandomAffine(10, shift=0.07, scale=0.1, shear=6)

    def loss_and_logits(image: tn.Tensor, label: tn.Tensor, augment: tn.Tensor) -> tuple[tn.Tensor, tn.Tensor]:
        logits = net(ops.where(augment, affine(image), image) * (1 / 255))
        return loss(logits, label), logits

    step, rng = tn.Step(loss_and_logits, muon, net), np.random.default_rng(net.seed)

    def train_on(rows: common.Array, augment: bool = True) -> common.Array:
        """The steps give their logits, so finding the hard digits takes no further pass."""
        _, logits = step.run(x, labels, int(augment), batch_size=BATCH, order=rows)
        return doubt(logits, labels[rows])

    difficulty = np.empty(len(x))
    for _ in range(epochs):
        rows = rng.permutation(len(x))
        difficulty[rows] = train_on(rows)
    for _ in range(rounds):
        # Taking the smallest of these keys is weighted sampling without replacement (Efraimidis and Spirakis, 2006).
        rows = rng.permutation(np.argsort(rng.exponential(size=len(x)) / difficulty**FOCUS)[:drawn])
        difficulty[rows] = (difficulty[rows] + train_on(rows)) / 2
    train_on(rng.permutation(len(x))[:plain], augment=False)


def main(argv: list[str] | None = None) -> None:
    parser = common.command_line("record", __doc__, epochs=1)
    parser.add_argument("--tune", action="store_true", help="score a held-out fifth of the training set instead")
    args = parser.parse_args(argv)
    (x, labels), (x_test, labels_test) = common.digits(args, "uint8")
    if args.tune:
        kept, held_out = np.split(np.random.default_rng(0).permutation(len(x)), [-round(HELD_OUT_SHARE * len(x))])
        x, labels, x_test, labels_test = x[kept], labels[kept], x[held_out], labels[held_out]
    net = build(args.backend, args.seed)
    model = averaged_over_shifts(net)
    with common.training(model, args):
        train(net, x, labels, args.epochs)
    accuracy = np.mean(model.predict(x_test / np.float32(255)).argmax(axis=1) == labels_test)
    print(f"{'held-out' if args.tune else 'test'} accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    common.run(main)
