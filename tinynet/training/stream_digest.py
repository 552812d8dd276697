"""A fingerprint of a stream's samples, taken as they are trained on, since a stream cannot be read in advance."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tinynet._util.checks import check_int
from tinynet.training.data import Examples


def _sum_of_samples(examples: Examples) -> int:
    """Adding the checksums of single samples makes the total independent of shuffling and batching."""
    checksums = [0] * examples.count
    for array in examples.arrays:
        rows = np.ascontiguousarray(array, np.float32).reshape(examples.count, -1)
        checksums = [zlib.crc32(row.data, checksum) for row, checksum in zip(rows, checksums, strict=True)]
    return sum(checksums)


class StreamDigest:
    """Once two epochs differ, as under augmentation, the stream has no fingerprint and is no longer hashed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.epochs = 0
        self.digest: int | None = None
        self._must_match = False

    def state(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "digest": self.digest}

    def restore(self, state: Mapping[str, Any], finished: bool) -> None:
        """Have the next epoch compared with a checkpoint's.

        One epoch does not show whether a stream repeats itself. Only a finished run is refused on that evidence, since
        it would otherwise be reported without ever having seen the data.
        """
        self.epochs, self.digest = check_int(state["epochs"], "epochs", 0), state["digest"]
        self._must_match = self.digest is not None and (finished or self.epochs > 1)

    def observed(self, batches: Iterator[Examples]) -> Iterator[Examples]:
        if self.epochs and self.digest is None:
            yield from batches
            return
        total = 0
        for examples in batches:
            total += _sum_of_samples(examples)
            yield examples
        if self._must_match and total != self.digest:
            raise ValueError(
                f"the checkpoint holds another run, whose stream of {self.name} gave other samples; "
                "the file is unchanged, and a new run needs another path"
            )
        self.digest = total if not self.epochs or total == self.digest else None
        self.epochs, self._must_match = self.epochs + 1, False
