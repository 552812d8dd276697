"""Segment noisy digits with a U-Net: each pixel is background, or ink of one of the ten digits."""

import numpy as np
from PIL import ImageColor

import common
import tinynet as tn

BACKGROUND = 10
COLOURS = np.array([*(ImageColor.getrgb(f"hsv({36 * digit},80%,100%)") for digit in range(10)), (0, 0, 0)]) / 255


def block(x: tn.Tensor, channels: int) -> tn.Tensor:
    y: tn.Tensor = tn.BatchNorm(activation="relu")(tn.Conv2D(channels, 3, padding="same", bias=False)(x))
    return y


def build(backend: str = "auto", seed: int = 0) -> tn.Graph:
    image = x = tn.Input((1, 28, 28))
    skips = []
    for channels in (8, 16):
        skips.append(block(x, channels))
        x = tn.MaxPool2D(2)(skips[-1])
    x = block(block(x, 32), 32)
    for skip in reversed(skips):
        x = block(tn.Concat()(tn.Deconv2D(skip.shape[0], 2, stride=2)(x), skip), 16)
    return tn.Graph(image, tn.Conv2D(BACKGROUND + 1, 1)(x), backend=backend, seed=seed)


def noisy_with_masks(x: common.Array, labels: common.Array, seed: int) -> common.Split:
    return tn.datasets.corrupt(x, noise=0.2, seed=seed), np.where(x[:, 0] > 0.5, labels[:, None, None], BACKGROUND)


def main(argv: list[str] | None = None) -> None:
    args = common.command_line("unet", __doc__, epochs=5).parse_args(argv)
    net = build(args.backend, args.seed)
    train, test = common.digits(args)
    (x, masks), (x_test, masks_test) = noisy_with_masks(*train, seed=1), noisy_with_masks(*test, seed=2)
    adam = tn.Adam(1e-2, schedule=common.cosine(args, len(x), 16))
    with common.training(net, args):
        net.fit(x, masks, loss="cross_entropy", optimizer=adam, epochs=args.epochs, batch_size=16)
    result = net.evaluate(x_test, masks_test, loss="cross_entropy")
    print(
        f"test IoU: {result.iou[:BACKGROUND].mean():.3f} over the digits, {result.iou[BACKGROUND]:.3f} for background"
    )

    painted = [COLOURS[mask].transpose(0, 3, 1, 2) for mask in (masks_test[:12], net.predict(x_test[:12]).argmax(1))]
    common.save_rows(args.out / "segments.png", x_test[:12].repeat(3, axis=1), *painted)


if __name__ == "__main__":
    common.run(main)
