"""What the examples share: their command line, their data and their pictures."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tinynet as tn

Array = NDArray[Any]
Split = tuple[Array, Array]

DARK = tn.initializers.Constant(-2)  # a bias that starts a final sigmoid as dark as digits are, which speeds learning


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def command_line(name: str, about: str | None, epochs: int, samples: int | None = None) -> argparse.ArgumentParser:
    """The options of every example. One that makes its own data says how many `samples`; the others read digits."""
    parser = argparse.ArgumentParser(description=about)
    add = parser.add_argument
    add("--backend", default="auto", help="auto (the default), numpy, avx, neon or vulkan")
    add("--epochs", type=positive, default=epochs, help="default: %(default)s")
    add("--samples", type=positive, default=samples, help=f"how many to train on (default: {samples or 'all'})")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--out", type=Path, default=Path("out", name), help="folder for the model and pictures (default: %(default)s)")
    if samples is None:
        add = parser.add_mutually_exclusive_group().add_argument
        add("--data", metavar="FOLDER", help="four IDX files (default: the 10,000 digits that ship with tinynet)")
        add("--download", action="store_true", help="use all of MNIST, which is downloaded once")
    return parser


def digits(args: argparse.Namespace, dtype: str = "float32") -> tuple[Split, Split]:
    is_full = args.data or args.download
    (x, labels), test = tn.datasets.mnist(args.data, dtype=dtype) if is_full else tn.datasets.mnist_sample(dtype=dtype)
    return (x[: args.samples], labels[: args.samples]), test


def cosine(args: argparse.Namespace, samples: int, batch_size: int) -> tn.schedules.Cosine:
    """A learning rate that warms up and then falls to zero by the end of the run."""
    steps = args.epochs * math.ceil(samples / batch_size)
    return tn.schedules.Cosine(steps, warmup=steps // 20)


@contextmanager
def training(net: tn.Graph, args: argparse.Namespace) -> Iterator[None]:
    """Print the back end and the time that the block takes, and then save the model."""
    args.out.mkdir(parents=True, exist_ok=True)  # first, so that a bad path costs no training
    print(f"back end: {net.backend.description}")
    start = time.perf_counter()
    yield
    print(f"training time: {time.perf_counter() - start:.1f} s")
    net.save(args.out / "model.safetensors")
    print(f"writing the model and pictures to {args.out}")


def save_rows(path: Path, *rows: Array, zoom: int = 2) -> None:
    """Draw batches of images one above the other."""
    tn.pictures.image_grid(np.concatenate(rows), columns=len(rows[0]), zoom=zoom).save(path)


def run(main: Callable[[], None]) -> None:
    """A missing file or back end needs its message, not a traceback."""
    try:
        main()
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"error: {error}")
