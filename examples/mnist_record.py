"""99.6% on MNIST in seconds: a small network, affine augmentation, Muon, and most of the time spent on hard digits."""

import math

import numpy as np

import common
import tinynet as tn
from tinynet import ops

BATCH = 128
ROUNDS_PER_EPOCH = 5  # rounds on hard digits that follow, for each epoch on all of them
HARD_SHARE = 1 / 8  # a round takes the hardest digits, and as many others
PLAIN_SHARE = 1 / 10  # of the digits, for the last steps
HELD_OUT_SHARE = 1 / 5
VIEWS = [(1, 1), (0, 1), (2, 1), (1, 0), (1, 2)]  # the corners of an image and its shifts, within a border of one pixel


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
        for _ in range(3):  # Newton-Schulz iterations, which bring the singular values near 1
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
    """A model with the same weights whose logits are the mean over five views of the image."""
    image = tn.Input((1, 28, 28))
    padded = tn.ZeroPad2D(1)(image)
    logits = [net(padded[:, top : top + 28, left : left + 28]) for top, left in VIEWS]
    return tn.Graph(image, tn.Add()(*logits) / len(VIEWS), backend=net.backend, seed=net.seed)


def hardest_first(net: tn.Graph, x: common.Array, labels: common.Array) -> common.Array:
    """Order the samples by how far the logit of their label is ahead of the next."""
    logits, is_label = net.predict(x), labels[:, None] == np.arange(10)
    return np.argsort(logits[is_label] - np.where(is_label, -np.inf, logits).max(axis=1))


def train(net: tn.Graph, x: common.Array, labels: common.Array, epochs: int) -> None:
    """Train on all digits, then on the hard ones, and last without augmentation, which batch norm must adjust to."""
    rounds = ROUNDS_PER_EPOCH * epochs
    hard, plain = (math.ceil(share * len(x) / BATCH) * BATCH for share in (HARD_SHARE, PLAIN_SHARE))
    steps = epochs * math.ceil(len(x) / BATCH) + (rounds * 2 * hard + plain) // BATCH
    schedule = tn.schedules.Linear(steps, warmup=0.1)
    muon = Muon(8e-3, betas=(0.9, 0.99), weight_decay=0.05, weight_decay_on="weights", schedule=schedule)
    loss, affine = tn.CrossEntropy(label_smoothing=0.15), tn.RandomAffine(10, shift=0.07, scale=0.1, shear=6)
    augmented = tn.Sequential([affine, net], input_shape=(1, 28, 28), backend=net.backend, seed=net.seed)

    def fit(model: tn.Graph, rows: slice | common.Array, epochs: int = 1) -> None:
        model.fit(x[rows], labels[rows], loss=loss, optimizer=muon, epochs=epochs, batch_size=BATCH, progress=False)

    fit(augmented, slice(None), epochs)
    order, rng = hardest_first(net, x, labels), np.random.default_rng(net.seed)
    for _ in range(rounds):
        fit(augmented, np.r_[order[:hard], rng.permutation(order[hard:])[:hard]])
    fit(net, slice(plain))


def main(argv: list[str] | None = None) -> None:
    parser = common.command_line("record", __doc__, epochs=2)
    parser.add_argument("--tune", action="store_true", help="score a held-out fifth of the training set instead")
    args = parser.parse_args(argv)
    (x, labels), (x_test, labels_test) = common.digits(args)
    if args.tune:
        kept, held_out = np.split(np.random.default_rng(0).permutation(len(x)), [-round(HELD_OUT_SHARE * len(x))])
        x, labels, x_test, labels_test = x[kept], labels[kept], x[held_out], labels[held_out]
    net = build(args.backend, args.seed)
    model = averaged_over_shifts(net)
    with common.training(model, args):
        train(net, x, labels, args.epochs)
    accuracy = np.mean(model.predict(x_test).argmax(axis=1) == labels_test)
    print(f"{'held-out' if args.tune else 'test'} accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    common.run(main)
