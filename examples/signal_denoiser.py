"""Recover waves from noise with 1-D convolutions and deconvolutions."""

import numpy as np
from PIL import Image, ImageDraw

import common
import tinynet as tn

LENGTH = 1024


def build(backend: str = "auto", seed: int = 0) -> tn.Sequential:
    layers = [
        tn.Conv1D(16, 8, stride=4, padding="same", activation="relu"),
        tn.Conv1D(32, 8, stride=4, padding="same", activation="relu"),
        tn.Deconv1D(16, 8, stride=4, padding="same", activation="relu"),
        tn.Deconv1D(1, 8, stride=4, padding="same"),
    ]
    return tn.Sequential(layers, input_shape=(1, LENGTH), backend=backend, seed=seed)


def waves(count: int, seed: int) -> common.Split:
    """Noisy and clean sums of a sine wave and a square wave, whose edges a plain low-pass filter would blur."""
    rng, time = np.random.default_rng(seed), np.linspace(0, 2 * np.pi, LENGTH, dtype=np.float32)
    smooth, square = np.sin(time * rng.uniform(2, 12, (2, count, 1, 1)) + rng.uniform(0, 2 * np.pi, (2, count, 1, 1)))
    clean = (smooth + np.sign(square)).astype(np.float32) / 2
    return tn.datasets.corrupt(clean, noise=0.3, seed=seed), clean


def plot(noisy: common.Array, clean: common.Array, denoised: common.Array) -> Image.Image:
    image = Image.new("RGB", (LENGTH, 200 * len(clean)), "white")
    for signals, colour in ((noisy, "lightgrey"), (clean, "black"), (denoised, "red")):
        for row, (signal,) in enumerate(signals):
            ImageDraw.Draw(image).line(list(enumerate((200 * row + 100 - 55 * signal).tolist())), colour)
    return image


def main(argv: list[str] | None = None) -> None:
    args = common.command_line("signal_denoiser", __doc__, epochs=10, samples=4000).parse_args(argv)
    net = build(args.backend, args.seed)
    (noisy, clean), (noisy_test, clean_test) = waves(args.samples, seed=1), waves(500, seed=2)
    adam = tn.Adam(1e-2, schedule=common.cosine(args, len(clean), 32))
    with common.training(net, args):
        net.fit(noisy, clean, loss="mse", optimizer=adam, epochs=args.epochs, batch_size=32)
    before, after = np.mean((noisy_test - clean_test) ** 2), net.evaluate(noisy_test, clean_test, loss="mse").loss
    print(f"test MSE: {after:.5f} (the noisy signals: {before:.5f})")

    plot(noisy_test[:3], clean_test[:3], net.predict(noisy_test[:3])).save(args.out / "signals.png")


if __name__ == "__main__":
    common.run(main)
