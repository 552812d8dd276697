"""A digest of a stream's samples, computed during training because a stream cannot be read in advance."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tinynet._util.checks import check_int
from tinynet.training.examples import Examples


def _checksum(examples: Examples) -> int:
    """Return the sum of the samples' CRC-32s, which does not depend on how they were shuffled or batched."""
    checksums = [0] * examples.count
    for array in examples.arrays:
        rows = np.ascontiguousarray(array, np.float32).reshape(examples.count, -1)
        checksums = [zlib.crc32(row.data, checksum) for row, checksum in zip(rows, checksums, strict=True)]
    return sum(checksums)


class StreamDigest:
    """The digest of one stream. Once two epochs differ, as with augmentation, it is None and hashing stops."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.epochs = 0
        self.digest: int | None = None
        self._must_match = False

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint stores."""
        return {"epochs": self.epochs, "digest": self.digest}

    def restore(self, state: Mapping[str, Any], finished: bool) -> None:
        """Take a checkpoint's state, so that the next epoch is compared with it.

        A single epoch does not show whether a stream repeats itself, so a difference from it is normally allowed. A
        `finished` run is refused even then, since it would otherwise be reported without having seen this data.
        """
        self.epochs, self.digest = check_int(state["epochs"], "epochs", 0), state["digest"]
        self._must_match = self.digest is not None and (finished or self.epochs > 1)

    def observed(self, batches: Iterator[Examples]) -> Iterator[Examples]:
        """Pass one epoch's batches through, and update or compare the digest at its end."""
        if self.epochs and self.digest is None:
            yield from batches
            return
        total = 0
        for examples in batches:
            total += _checksum(examples)
            yield examples
        if self._must_match and total != self.digest:
            raise ValueError(
                f"the checkpoint holds another run, whose stream of {self.name} gave other samples; "
                "the file is unchanged, and a new run needs another path"
            )
        self.digest = total if not self.epochs or total == self.digest else None
        self.epochs, self._must_match = self.epochs + 1, False
