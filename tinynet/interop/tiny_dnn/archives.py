"""The encodings of the cereal library, in which tiny-dnn saves models. Both are read through the same methods.

JSON finds each field by its name. The binary encodings have no names, so fields must be read in the order of writing.
"""

import json
import struct
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from tinynet.ir.tensor import Array

_LONGEST_NAME = 64  # of a layer type
_MAX_SIZE = 2**32 - 1


class JsonArchive:
    """An object or a list within a JSON file."""

    def __init__(self, content: Any) -> None:
        self._content = content

    @classmethod
    def parse(cls, data: bytes) -> "JsonArchive":
        """Decode a whole file."""
        try:
            return cls(json.loads(data))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON ({error})") from None

    def has(self, name: str) -> bool:
        """Whether a field exists."""
        return isinstance(self._content, dict) and name in self._content

    def _field(self, name: str, *types: type) -> Any:
        if not self.has(name):
            raise ValueError(f"the field {name!r} is missing")
        if type(value := self._content[name]) not in types:
            raise ValueError(f"{name!r} should be {types[0].__name__}, not {str(value)[:40]!r}")
        return value

    def child(self, name: str) -> "JsonArchive":
        """A nested object."""
        return JsonArchive(self._field(name, dict))

    def items(self, name: str) -> Iterator["Archive"]:
        """Each object of a list."""
        return map(JsonArchive, self._field(name, list))

    def size(self, name: str, *, wide: bool = False) -> int:
        """A count, or the number of an enumeration's member."""
        if not 0 <= (value := self._field(name, int)) <= _MAX_SIZE:
            raise ValueError(f"{name!r} should be a count, not {value}")
        return int(value)

    def real(self, name: str) -> float:
        """A real number."""
        return float(self._field(name, float, int))

    def flag(self, name: str) -> bool:
        """True or false."""
        return bool(self._field(name, bool))

    def text(self, name: str) -> str:
        """A short text."""
        return str(self._field(name, str))[:_LONGEST_NAME]

    def array(self, name: str, kind: type) -> Array:
        """A list of `float`, `bool` or `int`."""
        values = self._field(name, list)
        if not set(map(type, values)) <= ({float, int} if kind is float else {kind}):
            raise ValueError(f"{name!r} should be a list of {kind.__name__}")
        return np.array(values, kind)


class BinaryArchive:
    """A position in a binary file. `byte_order` is "<" or ">", and `real_code` is "f" or "d", as in `struct`."""

    def __init__(self, data: bytes, start: int, byte_order: str, real_code: str) -> None:
        self._data, self._position = memoryview(data), start
        self._byte_order, self._real_code = byte_order, real_code

    @property
    def remaining(self) -> int:
        """The bytes that have not been read."""
        return len(self._data) - self._position

    def _take(self, count: int, name: str) -> memoryview:
        if count > self.remaining:
            raise ValueError(f"it ends early: {name!r} needs {count:,} bytes, and {self.remaining:,} are left")
        self._position += count
        return self._data[self._position - count : self._position]

    def _scalar(self, code: str, name: str) -> Any:
        code = self._byte_order + code
        return struct.unpack(code, self._take(struct.calcsize(code), name))[0]

    def starts_with_text(self, text: str) -> bool:
        """Whether `text` is what comes next."""
        encoded = struct.pack(self._byte_order + "Q", len(text)) + text.encode()
        return self._data[self._position : self._position + len(encoded)] == encoded

    def has(self, name: str) -> bool:
        """Every field is taken to exist, since nothing tells otherwise."""
        return True

    def child(self, name: str) -> "BinaryArchive":
        """A nested object, which nothing sets apart."""
        return self

    def items(self, name: str) -> Iterator["Archive"]:
        """Each object of a list, which must be read before the next is asked for."""
        return (self for _ in range(self.size(name, wide=True)))

    def size(self, name: str, *, wide: bool = False) -> int:
        """A count, or the number of an enumeration's member. It has 32 bits, or 64 if it is `wide`."""
        return int(self._scalar("Q" if wide else "I", name))

    def real(self, name: str) -> float:
        """A real number."""
        return float(self._scalar(self._real_code, name))

    def flag(self, name: str) -> bool:
        """True or false."""
        if (value := self._scalar("B", name)) > 1:
            raise ValueError(f"{name!r} should be 0 or 1, not {value}")
        return bool(value)

    def text(self, name: str) -> str:
        """A short text."""
        return bytes(self._take(self.size(name, wide=True), name)[:_LONGEST_NAME]).decode(errors="replace")

    def array(self, name: str, kind: type) -> Array:
        """A list of `float`, `bool` or `int`."""
        dtype = np.dtype(self._byte_order + {float: self._real_code, bool: "B", int: "Q"}[kind])
        return np.frombuffer(self._take(self.size(name, wide=True) * dtype.itemsize, name), dtype)


Archive: TypeAlias = JsonArchive | BinaryArchive


def binary_layout(data: bytes) -> tuple[int, str] | None:
    """Where the content of a binary model starts, and its byte order; or None if `data` is no such file.

    There is no magic number. A model starts with the count of its layers and the length of the first one's type, each
    in 64 bits. A portable file has a byte before those, which is 1 if it is little-endian and 0 if it is big-endian.
    """
    for mark, byte_order in ((b"", "<"), (b"\1", "<"), (b"\0", ">")):
        header = struct.Struct(byte_order + "QQ")
        if data.startswith(mark) and len(data) >= len(mark) + header.size:
            count, name_length = header.unpack_from(data, len(mark))
            if 0 < count <= _MAX_SIZE and 0 < name_length <= _LONGEST_NAME:
                return len(mark), byte_order
    return None
