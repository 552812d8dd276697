"""Untrusted IDX files of bytes, gzipped or not: a magic number, big-endian sizes, then the values."""

import gzip
import io
import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tinynet.datasets.common import BLOCK_VALUES, Split, check_size, checked_labels, empty_images, store_pixels

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTE = 0x08  # IDX's code for the element type
# Real images shrink about fivefold. Small files are exempt, since blank test images shrink far more.
MAX_EXPANSION = 100
EXPANSION_EXEMPT_VALUES = 1 << 24


def read_split(images_path: Path, labels_path: Path, dtype: DTypeLike) -> Split:
    """Read a file of images and the file of their labels, checking both headers before any data."""
    with _open_idx(images_path, rank=3) as (shape, pixels), _open_idx(labels_path, rank=1) as ((count,), label_blocks):
        if count != shape[0]:
            raise ValueError(f"{images_path} has {shape[0]:,} images, but {labels_path} has {count:,} labels")
        labels = checked_labels(labels_path, np.concatenate(list(label_blocks)))
        images = empty_images(math.prod(shape), dtype)
        for index, block in enumerate(pixels):
            store_pixels(images[index * BLOCK_VALUES : (index + 1) * BLOCK_VALUES], block)
    return images.reshape(count, 1, *shape[1:]), labels


@contextmanager
def _open_idx(path: Path, rank: int) -> Iterator[tuple[tuple[int, ...], Iterator[NDArray[np.uint8]]]]:
    """Check a file's header, and give its shape and an iterator over blocks of its values."""
    with path.open("rb") as file:
        zipped = file.peek(2)[:2] == _GZIP_MAGIC  # Browsers may unpack a download and keep its .gz name.
        stream = gzip.GzipFile(fileobj=file) if zipped else file
        magic, expected = _read(path, stream, 4), bytes([0, 0, _UNSIGNED_BYTE, rank])
        if magic != expected:
            hint = "; it was gzipped twice, so unpack it once" if magic.startswith(_GZIP_MAGIC) else ""
            raise ValueError(
                f"{path} is not an IDX file of {'labels' if rank == 1 else 'images'}: "
                f"it should start with {expected!r}, but starts with {magic!r}{hint}"
            )
        sizes = _read(path, stream, 4 * rank)
        if len(sizes) < 4 * rank:
            raise ValueError(f"{path} is truncated inside its header")
        shape = struct.unpack(f">{rank}I", sizes)
        values, stored = math.prod(shape), path.stat().st_size
        if values == 0:
            raise ValueError(f"{path} is empty: its header gives the shape {shape}")
        check_size(path, values)
        if values > max(EXPANSION_EXEMPT_VALUES, MAX_EXPANSION * stored):
            raise ValueError(
                f"{path} is truncated, or expands more than the limit of {MAX_EXPANSION} times: "
                f"it has {stored:,} bytes and claims {values:,} values"
            )
        yield shape, _blocks(path, stream, values)


def _blocks(path: Path, stream: io.BufferedIOBase, values: int) -> Iterator[NDArray[np.uint8]]:
    """Yield the values block by block, and check that the file holds exactly that many."""
    for start in range(0, values, BLOCK_VALUES):
        wanted = min(BLOCK_VALUES, values - start)
        data = _read(path, stream, wanted)
        if len(data) < wanted:
            raise ValueError(f"{path} is truncated: it claims {values:,} values, but has {start + len(data):,}")
        yield np.frombuffer(data, np.uint8)
    if _read(path, stream, 1):  # reaching the end also makes gzip test its checksum
        raise ValueError(f"{path} holds more than the {values:,} values that its header claims")


def _read(path: Path, stream: io.BufferedIOBase, size: int) -> bytes:
    try:
        return stream.read(size)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is a truncated or corrupt gzip file ({error}); fetch it again") from error
