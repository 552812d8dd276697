"""What the readers share."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tinynet._util.paths import PathLike

Images = NDArray[np.float32]
Labels = NDArray[np.int64]
Split = tuple[Images, Labels]

MAX_VALUES = 1 << 30  # in a training or test set: 4 GiB as float32
BLOCK = 1 << 20  # values handled at a time, so that working memory stays small beside the result


def existing_folder(folder: PathLike) -> Path:
    path = Path(folder).expanduser()
    if path.is_file():
        raise NotADirectoryError(f"{path} is a file; pass the folder that holds the data, unpacking any archive first")
    if not path.is_dir():
        raise FileNotFoundError(f"there is no folder {path}")
    return path


def check_size(source: Path, values: int) -> None:
    if values > MAX_VALUES:
        raise ValueError(f"{source} claims {values:,} values, over the limit of {MAX_VALUES:,}")


def scale_into(out: Images, pixels: NDArray[np.uint8]) -> None:
    np.divide(pixels, np.float32(255), out=out)


def ten_classes(source: Path, labels: NDArray[np.uint8]) -> Labels:
    if labels.max() > 9:
        sample = int(np.argmax(labels > 9))
        raise ValueError(f"{source} gives sample {sample} the label {labels[sample]}, but labels run from 0 to 9")
    return labels.astype(np.int64)
