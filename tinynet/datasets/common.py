"""The types, limits and checks that all data set readers share."""

from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tinynet._util.paths import PathLike

Images = NDArray[np.float32 | np.uint8]
Labels = NDArray[np.int64]
Split = tuple[Images, Labels]

MAX_LABEL = 9  # MNIST and CIFAR-10 both have ten classes.
MAX_VALUES = 1 << 30  # in a training or test set: 4 GiB as float32
BLOCK_VALUES = 1 << 20  # values handled at a time, so that working memory stays small beside the result


def existing_folder(folder: PathLike) -> Path:
    """Expand a user's path, and check that it is a folder."""
    path = Path(folder).expanduser()
    if path.is_file():
        raise NotADirectoryError(f"{path} is a file; pass the folder that holds the data, unpacking any archive first")
    if not path.is_dir():
        raise FileNotFoundError(f"there is no folder {path}")
    return path


def check_size(source: Path, values: int) -> None:
    """Refuse a file that claims too many values, before any memory is allocated for them."""
    if values > MAX_VALUES:
        raise ValueError(f"{source} claims {values:,} values, over the limit of {MAX_VALUES:,}")


def empty_images(shape: int | tuple[int, ...], dtype: DTypeLike) -> Images:
    """Allocate images of the type that the user asked for."""
    if dtype not in ("float32", "uint8", np.float32, np.uint8):
        raise ValueError(f'dtype must be "float32", for values in 0..1, or "uint8", for 0..255, not {dtype!r}')
    return np.empty(shape, dtype)


def store_pixels(out: Images, pixels: NDArray[np.uint8]) -> None:
    """Write 8-bit pixels into `out` without a temporary array. Floats get values in 0..1."""
    if out.dtype == np.uint8:
        out[...] = pixels
    else:
        np.divide(pixels, np.float32(255), out=out)


def checked_labels(source: Path, labels: NDArray[np.uint8]) -> Labels:
    """Check that labels lie in 0..9, and convert them to int64."""
    if labels.max() > MAX_LABEL:
        sample = int(np.argmax(labels > MAX_LABEL))
        raise ValueError(
            f"{source} gives sample {sample} the label {labels[sample]}, but labels run from 0 to {MAX_LABEL}"
        )
    return labels.astype(np.int64)
