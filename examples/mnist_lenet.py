"""Classify digits with LeNet-5 and its connection table, brought up to date with relu and max pooling."""

import numpy as np

import common
import tinynet as tn
from tinynet import ops


class RandomShift(tn.Layer):
    """While training, moves each image by up to one pixel each way."""

    def forward(self, x: tn.Tensor) -> tn.Tensor:
        moved = ops.pad(x, widths=((0, 0), (1, 1), (1, 1)))
        down, across = ops.uniform((1, 1, 1)), ops.uniform((1, 1, 1))
        moved = ops.where(down < 1 / 3, moved[:, :-2], ops.where(down < 2 / 3, moved[:, 1:-1], moved[:, 2:]))
        moved = ops.where(across < 1 / 3, moved[..., :-2], ops.where(across < 2 / 3, moved[..., 1:-1], moved[..., 2:]))
        return ops.by_mode(moved, x)


def build(backend: str = "auto", seed: int = 0) -> tn.Sequential:
    layers = [
        RandomShift(),
        tn.Conv2D(6, 5, padding=2, activation="relu", weight_init="he"),
        tn.MaxPool2D(2),
        tn.Conv2D(16, 5, table=tn.ConnectionTable.lenet5(), activation="relu", weight_init="he"),
        tn.MaxPool2D(2),
        tn.Conv2D(120, 5, activation="relu", weight_init="he"),
        tn.Flatten(),
        tn.Dense(84, activation="relu"),
        tn.Dense(10),
    ]
    return tn.Sequential(layers, input_shape=(1, 28, 28), backend=backend, seed=seed)


def main(argv: list[str] | None = None) -> None:
    args = common.command_line("lenet", __doc__, epochs=12).parse_args(argv)
    net = build(args.backend, args.seed)
    (x, labels), (x_test, labels_test) = common.digits(args)
    smoothed = np.eye(10, dtype=np.float32)[labels] * 0.9 + 0.01  # a little doubt generalises better than certainty
    adam = tn.AdamW(5e-3, weight_decay=0.05, schedule=common.cosine(args, len(x), 64))
    with common.training(net, args):
        net.fit(x, smoothed, loss="cross_entropy", optimizer=adam, epochs=args.epochs, batch_size=64)
    print(f"test accuracy: {net.evaluate(x_test, labels_test, loss='cross_entropy').accuracy:.2%}")

    net.layers[3].weight_image(zoom=8, signed=True).save(args.out / "table_weights.png")


if __name__ == "__main__":
    common.run(main)
