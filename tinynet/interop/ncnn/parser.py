"""Parsing untrusted .param and .bin files."""

from typing import Any

import numpy as np

from tinynet._util.intmath import round_up
from tinynet.interop.common.reading import MAX_NODES, blamed, read_file
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.ir.tensor import Array

MAX_PARAM_BYTES = 2**22
_TAGS = {ncnn.FLOAT32: "<f4", 0x0002C056: "<f4", ncnn.FLOAT16: "<f2", ncnn.INT8: "i1"}


def _number(text: str) -> float:
    if not text.lstrip("+-").isdecimal():
        return float(text)
    if not -(2**31) <= int(text) < 2**31:
        raise ValueError(f"{text[:40]} does not fit 32 bits")
    return int(text)


def _setting(word: str) -> tuple[int, Any]:
    key, _, text = word.partition("=")
    try:
        number, values = int(key), [_number(item) for item in text.split(",")]
    except ValueError:
        raise ValueError(f"{word[:60]!r} is not a numbered setting with 32-bit numbers as its value") from None
    if number > ncnn.ARRAY:
        return number, values if "," in text else values[0]
    if values[0] != len(values) - 1:
        raise ValueError(f"the array {word[:60]!r} does not have the length that it states")
    return ncnn.ARRAY - number, values[1:]


def _line(text: str) -> ncnn.Line:
    words = text.split()
    if len(words) < 4 or not (words[2] + words[3]).isdecimal():
        raise ValueError("expected a type, a name and two counts")
    middle = 4 + int(words[2])
    end = middle + int(words[3])
    if end > len(words) or any("=" in word for word in words[4:end]):
        raise ValueError("it names fewer blobs than it counts")
    return ncnn.Line(words[0], words[1], words[4:middle], words[middle:end], dict(map(_setting, words[end:])))


def read_lines(path: str) -> list[ncnn.Line]:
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
        with blamed(f"layer {number}"):
            lines.append(_line(row))
    return lines


class Buffers:
    """The arrays of a .bin file, in order."""

    def __init__(self, path: str) -> None:
        self.data, self.at = read_file(path), 0

    def vector(self, count: int, dtype: str = "<f4") -> Array:
        size = count * np.dtype(dtype).itemsize
        if not 0 < size <= len(self.data) - self.at:
            raise ValueError(f"it asks for {count:,} values; the .bin file is truncated, or belongs to another model")
        start, self.at = self.at, self.at + round_up(size, 4)
        return np.frombuffer(self.data, dtype, count, start)

    def tagged(self, count: int) -> Array:
        tag = int(self.vector(1, "<u4")[0])
        if tag not in _TAGS:
            raise ValueError(f"its weights have the tag {tag:#x}, which is not float32, float16 or int8")
        return self.vector(count, _TAGS[tag])

    def check_finished(self) -> None:
        if self.at < len(self.data):
            raise ValueError(
                f"{len(self.data) - self.at:,} bytes of the .bin file are left over; it is for another model"
            )
