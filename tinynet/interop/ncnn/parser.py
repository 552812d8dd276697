"""Parsing untrusted .param and .bin files."""

from typing import Any

import numpy as np

from tinynet._util.intmath import round_up
from tinynet.interop.common.untrusted import MAX_NODES, errors_located, read_file
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.ir.tensor import Array

MAX_PARAM_BYTES = 2**22
_DTYPE_OF_TAG = {ncnn.TAG_FLOAT32: "<f4", ncnn.TAG_FLOAT32_RAW: "<f4", ncnn.TAG_FLOAT16: "<f2", ncnn.TAG_INT8: "i1"}


def _parse_number(text: str) -> float:
    if not text.lstrip("+-").isdecimal():
        return float(text)
    if not -(2**31) <= int(text) < 2**31:
        raise ValueError(f"{text[:40]} does not fit 32 bits")
    return int(text)


def _parse_param(word: str) -> tuple[int, Any]:
    """Parse `id=value` into the id and a number or a list of numbers."""
    key, _, text = word.partition("=")
    try:
        number, values = int(key), [_parse_number(item) for item in text.split(",")]
    except ValueError:
        raise ValueError(f"{word[:60]!r} is not a numbered setting with 32-bit numbers as its value") from None
    if number > ncnn.ARRAY_ID_BASE:
        return number, values if "," in text else values[0]
    if values[0] != len(values) - 1:
        raise ValueError(f"the array {word[:60]!r} does not have the length that it states")
    return ncnn.ARRAY_ID_BASE - number, values[1:]


def _parse_line(text: str) -> ncnn.LayerLine:
    """Parse a layer: its type, its name, its input and output counts, its blobs and its parameters."""
    words = text.split()
    if len(words) < 4 or not (words[2] + words[3]).isdecimal():
        raise ValueError("expected a type, a name and two counts")
    inputs_end = 4 + int(words[2])
    end = inputs_end + int(words[3])
    if end > len(words) or any("=" in word for word in words[4:end]):
        raise ValueError("it names fewer blobs than it counts")
    return ncnn.LayerLine(
        words[0], words[1], words[4:inputs_end], words[inputs_end:end], dict(map(_parse_param, words[end:]))
    )


def read_lines(path: str) -> list[ncnn.LayerLine]:
    """Read the layers of a .param file in text form."""
    text = read_file(path, MAX_PARAM_BYTES).decode("utf-8-sig", errors="replace")
    rows = [row for row in text.replace("\r", "\n").split("\n") if row.strip()]
    if not rows or rows[0].strip() != str(ncnn.MAGIC):
        raise ValueError(f"it does not begin with {ncnn.MAGIC}, so it is corrupt or not a .param file in text form")
    stated = rows[1].split()[0] if len(rows) > 1 else "no"
    if stated != str(len(rows) - 2):
        raise ValueError(f"it is truncated or inconsistent: it counts {stated[:20]} layers and has {len(rows[2:])}")
    if len(rows) - 2 > MAX_NODES:
        raise ValueError(f"it has {stated} layers, over the limit of {MAX_NODES:,}")
    lines = []
    for number, row in enumerate(rows[2:], 1):
        with errors_located(f"layer {number}"):
            lines.append(_parse_line(row))
    return lines


class BinReader:
    """Reads the arrays of a .bin file, which lie in the order of their layers."""

    def __init__(self, path: str) -> None:
        self.data, self.position = read_file(path), 0

    def read_untagged(self, count: int, dtype: str = "<f4") -> Array:
        size = count * np.dtype(dtype).itemsize
        if not 0 < size <= len(self.data) - self.position:
            raise ValueError(f"it asks for {count:,} values; the .bin file is truncated, or belongs to another model")
        start, self.position = self.position, self.position + round_up(size, ncnn.ALIGNMENT)
        return np.frombuffer(self.data, dtype, count, start)

    def read_tagged(self, count: int) -> Array:
        """Read an array that starts with a tag for its type."""
        tag = int(self.read_untagged(1, "<u4")[0])
        if tag not in _DTYPE_OF_TAG:
            raise ValueError(f"its weights have the tag {tag:#x}, which is not float32, float16 or int8")
        return self.read_untagged(count, _DTYPE_OF_TAG[tag])

    def check_finished(self) -> None:
        if self.position < len(self.data):
            raise ValueError(
                f"{len(self.data) - self.position:,} bytes of the .bin file are left over; it is for another model"
            )
