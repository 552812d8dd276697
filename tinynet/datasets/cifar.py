"""CIFAR-10's untrusted binary files: records of a label byte and 3×32×32 pixel bytes, with no header."""

from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from tinynet._util.paths import PathLike
from tinynet.datasets.common import Split, check_size, checked_labels, empty_images, existing_folder, store_pixels

SHAPE = (3, 32, 32)
RECORD = np.dtype([("label", np.uint8), ("pixels", np.uint8, SHAPE)])
RECORDS_PER_FILE = 10_000  # as published; smaller sets in this format may have a test file of any length
FILE_NAMES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]


def cifar10(folder: PathLike, *, dtype: DTypeLike = "float32") -> tuple[Split, Split]:
    """CIFAR-10 from the folder where its binary version was unpacked, as `(x, labels), (x_test, labels_test)`.

    Images are in 0..1 or, with `dtype="uint8"`, in 0..255.
    """
    root = existing_folder(folder)
    if (unpacked := root / "cifar-10-batches-bin").is_dir():
        root = unpacked
    if missing := [name for name in FILE_NAMES if not (root / name).is_file()]:
        raise FileNotFoundError(
            f"{root} lacks {', '.join(missing)}; unpack cifar-10-binary.tar.gz there "
            "(the Python version is made of pickles, which are unsafe to read)"
        )
    files = [(root / name, _record_count(root / name)) for name in FILE_NAMES]
    splits = _read(files[:-1], dtype), _read(files[-1:], dtype)
    (shortest, fewest), *_, (longest, most) = sorted(files[:-1], key=lambda file: file[1])
    if fewest < most:  # The files have no header, so only this reveals a truncation between two records.
        raise ValueError(f"{shortest} is truncated: it has {fewest:,} records, but {longest.name} has {most:,}")
    test_path, test_count = files[-1]
    if most == RECORDS_PER_FILE and test_count < RECORDS_PER_FILE:
        raise ValueError(f"{test_path} is truncated: it has {test_count:,} records of {RECORDS_PER_FILE:,}")
    return splits


def _record_count(path: Path) -> int:
    size = path.stat().st_size
    count, rest = divmod(size, RECORD.itemsize)
    if rest or not count:
        raise ValueError(
            f"{path} is truncated or not a CIFAR-10 batch: "
            f"its {size:,} bytes are not one or more whole records of {RECORD.itemsize:,}"
        )
    return count


def _read(files: list[tuple[Path, int]], dtype: DTypeLike) -> Split:
    """Read (path, record count) pairs into one array of images and one of labels."""
    total = sum(count for _, count in files)
    check_size(files[0][0].parent, total * RECORD["pixels"].itemsize)
    images, labels = empty_images((total, *SHAPE), dtype), np.empty(total, np.int64)
    start = 0
    for path, count in files:
        records = np.fromfile(path, RECORD, count)
        labels[start : start + count] = checked_labels(path, records["label"])
        store_pixels(images[start : start + count], records["pixels"])
        start += count
    return images, labels
