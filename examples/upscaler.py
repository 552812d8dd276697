"""Learn to double the size of photos from small patches, then enlarge a whole photo that training never saw."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

import common
import tinynet as tn

PATCH = 32  # the side of a target; its input has half that


def build(backend: str = "auto", seed: int = 0) -> tn.Graph:
    """Bilinear enlargement plus learned detail. It has no dense layer, so it takes images of any size."""
    small = x = tn.Input((3, PATCH // 2, PATCH // 2))
    x = tn.Normalize(mean=0.5, std=0.25)(x)
    for channels in (24, 24):
        x = tn.Conv2D(channels, 3, padding="same", activation="relu")(x)
    detail = tn.PixelShuffle(2)(tn.Conv2D(3 * 4, 3, padding="same", weight_init="zeros", bias_init="zeros")(x))
    return tn.Graph(small, tn.Upsample2D(2, mode="bilinear")(small) + detail, backend=backend, seed=seed)


def halved(x: common.Array) -> common.Array:
    return np.asarray((x[..., ::2, ::2] + x[..., ::2, 1::2] + x[..., 1::2, ::2] + x[..., 1::2, 1::2]) / 4)


def read(path: Path) -> common.Array:
    photo = tn.pictures.read_image(path, channels=3)
    if min(photo.shape[1:]) < PATCH:
        raise ValueError(f"{path} is smaller than a patch of {PATCH} × {PATCH} pixels")
    return photo


def patches(path: Path, count: int, rng: np.random.Generator) -> common.Array:
    windows = np.lib.stride_tricks.sliding_window_view(read(path), (3, PATCH, PATCH))[0]
    return np.asarray(windows[rng.integers(windows.shape[0], size=count), rng.integers(windows.shape[1], size=count)])


def written_here(path: Path, out: Path) -> bool:
    """Whether a picture is a result of an earlier run, and so no photo to train on."""
    return path.parent.resolve() == out.resolve() and path.name in ("enlarged.png", "comparison.png")


def psnr(image: Image.Image, original: Image.Image) -> float:
    error = np.mean((np.asarray(image, np.float32) - np.asarray(original)) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def main(argv: list[str] | None = None) -> None:
    parser = common.command_line("upscaler", __doc__, epochs=10, samples=5000)
    parser.add_argument("photos", help="a folder of photos; the last by name is kept out of training, and enlarged")
    args = parser.parse_args(argv)
    paths = [path for path in tn.datasets.image_paths(args.photos) if not written_here(path, args.out)]
    if len(paths) < 2:
        parser.error(f"{args.photos} must hold at least two photos, but has {len(paths)}")
    net, rng, photo = build(args.backend, args.seed), np.random.default_rng(args.seed), read(paths.pop())
    counts = rng.multinomial(args.samples, [1 / len(paths)] * len(paths))
    y = np.concatenate([patches(path, count, rng) for path, count in zip(paths, counts, strict=True) if count])
    adam = tn.Adam(3e-3, schedule=common.cosine(args, len(y), 16))
    with common.training(net, args):
        net.fit(halved(y), y, loss="mae", optimizer=adam, epochs=args.epochs, batch_size=16)
    tn.pictures.to_image(net.predict(photo[None])[0]).save(args.out / "enlarged.png")

    # To measure it, halve the photo and see how well it comes back.
    even = photo[:, : photo.shape[1] // 2 * 2, : photo.shape[2] // 2 * 2]
    small, original = halved(even), tn.pictures.to_image(even)
    ours = tn.pictures.to_image(net.predict(small[None])[0])
    bicubic = tn.pictures.to_image(small).resize(original.size, Image.Resampling.BICUBIC)
    print(f"test PSNR: {psnr(ours, original):.2f} dB (bicubic: {psnr(bicubic, original):.2f} dB)")
    row, column = (max(0, side // 2 - 64) for side in even.shape[1:])
    centres = np.stack(
        [np.asarray(image)[row : row + 128, column : column + 128] for image in (bicubic, ours, original)]
    )
    common.save_rows(args.out / "comparison.png", centres.transpose(0, 3, 1, 2) / 255)


if __name__ == "__main__":
    common.run(main)
