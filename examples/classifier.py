"""Classify Fashion-MNIST (give its folder as --data) or digits with a small batch-norm network."""

import numpy as np

import common
import tinynet as tn


def build(backend: str = "auto", seed: int = 0) -> tn.Sequential:
    def block(channels: int) -> list[tn.Layer]:
        return [tn.Conv2D(channels, 3, padding="same", bias=False), tn.BatchNorm(activation="relu")]

    layers = [
        *block(16),
        tn.MaxPool2D(2),
        *block(32),
        tn.MaxPool2D(2),
        *block(64),
        tn.Flatten(),
        tn.Dropout(0.3),
        tn.Dense(10),
    ]
    return tn.Sequential(layers, input_shape=(1, 28, 28), backend=backend, seed=seed)


def main(argv: list[str] | None = None) -> None:
    args = common.command_line("classifier", __doc__, epochs=8).parse_args(argv)
    net = build(args.backend, args.seed)
    (x, labels), (x_test, labels_test) = common.digits(args)
    adam = tn.AdamW(5e-3, weight_decay=0.1, schedule=common.cosine(args, len(x), 64))
    with common.training(net, args):
        net.fit(
            x, labels, loss="cross_entropy", optimizer=adam, epochs=args.epochs, batch_size=64, metrics=["accuracy"]
        )
    result = net.evaluate(x_test, labels_test, loss="cross_entropy", per_sample=True)
    print(f"test accuracy: {result.accuracy:.2%}\nconfusion (a row for each true class):\n{result.confusion}")

    # For each class, the test images that it is surest of, above those that it gets most wrong.
    ranked = [
        np.flatnonzero(labels_test == c)[np.argsort(result.losses[labels_test == c])] for c in np.unique(labels_test)
    ]
    common.save_rows(args.out / "easiest_and_hardest.png", *(x_test[[own[i] for own in ranked]] for i in (0, -1)))


if __name__ == "__main__":
    common.run(main)
