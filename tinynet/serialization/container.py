"""The container of a model file: named arrays and one JSON document, with a format version and a checksum."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tinynet._util.atomic_write import atomic_write
from tinynet._util.paths import LFS_POINTER, LFS_START, PathLike, file_size
from tinynet.ir.tensor import Array

# Raise this whenever an earlier version would misread a new file instead of refusing it. Every lower number stays
# readable. Format 2 only adds to format 1, so one reader serves both; docs/files.md lists the additions.
FORMAT = 2
MAX_HEADER = 2**24  # bytes

_LENGTH_BYTES = 8  # a safetensors file begins with the length of its JSON header, as a little-endian integer
_CACHED_ARRAY_HEADERS = 4096  # enough for the checkpoint of a deep model
_SMALLEST_FILE = 16  # bytes: that length, and a header padded to 8 bytes

# safetensors writes several metadata keys in random order. With only one, a model always gives the same bytes.
_METADATA_KEY = "tinynet"
_DTYPES = {
    "F32": "float32",
    "F64": "float64",
    "I8": "int8",
    "U8": "uint8",
    "I32": "int32",
    "I64": "int64",
    "BOOL": "bool",
}
# The first bytes of files that are often mistaken for a model file.
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive, as PyTorch and Keras write; for a state_dict, pass torch.load(path) to load_weights",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b\x08": "compressed with gzip; unpack it first",
    LFS_START: LFS_POINTER,
}


class ForeignFileError(ValueError):
    """The error for a sound safetensors file that is not a model file."""


def _to_json(document: Any) -> str:
    import json

    return json.dumps(document, separators=(",", ":"), allow_nan=False)


@functools.lru_cache(_CACHED_ARRAY_HEADERS)
def _array_header(key: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """What the checksum covers of an array besides its bytes. For a small array, making this takes longest."""
    if dtype.name not in _DTYPES.values():
        raise TypeError(f"a model file cannot hold {key!r}, an array of {dtype}")
    return _to_json([key, dtype.name, shape]).encode()


def _checksum(document: Any, arrays: Mapping[str, Array]) -> int:
    """The CRC-32 of the document and then of each array's name, type, shape and bytes, in order of name."""
    total = zlib.crc32(_to_json(document).encode())
    for key, array in sorted(arrays.items()):
        total = zlib.crc32(_array_header(key, array.dtype, array.shape), total)
        total = zlib.crc32(array.reshape(-1).data, total)
    return total


def write(path: PathLike, document: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """Write a document and arrays to `path` atomically, adding the format version and the checksum."""
    from safetensors.numpy import save

    arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    content = {"format": FORMAT, **document}
    data = save(arrays, {_METADATA_KEY: _to_json(content | {"checksum": _checksum(content, arrays)})})
    if int.from_bytes(data[:_LENGTH_BYTES], "little") > MAX_HEADER:
        raise ValueError(f"the model's description is over the limit of {MAX_HEADER:,} bytes for a file")
    with atomic_write(path) as file:
        file.write(data)


def _check_header_length(path: PathLike) -> None:
    """Refuse a file that is truncated or of another kind, with a better message than safetensors would give."""
    size = file_size(path)
    with open(path, "rb") as file:
        start = file.read(_SMALLEST_FILE)
    if len(start) < _SMALLEST_FILE:
        raise ValueError(f"it is empty or truncated: it has only {len(start)} bytes")
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if not start[_LENGTH_BYTES:].startswith(b"{"):
        kind = next((kind for magic, kind in _OTHER_FILES.items() if start.startswith(magic)), None)
        raise ValueError(f"it is {kind or 'not a safetensors file (for ONNX, use tn.load_onnx), or it is corrupt'}")
    if length > MAX_HEADER:
        raise ValueError(f"its header claims {length:,} bytes, over the limit of {MAX_HEADER:,}; it may be corrupt")
    if length + _LENGTH_BYTES > size:
        raise ValueError(f"it is truncated: its header alone needs {length + _LENGTH_BYTES:,} bytes of {size:,}")


def _parse_document(metadata: Mapping[str, str] | None) -> dict[str, Any]:
    """The JSON document in a file's metadata, if this version can read its format."""
    import json

    if not metadata or _METADATA_KEY not in metadata:
        raise ForeignFileError(
            "it is a safetensors file without a tinynet graph, so another program wrote it; "
            "for its weights, build the model and call load_weights"
        )
    try:
        document = json.loads(metadata[_METADATA_KEY])
    except ValueError as error:
        raise ValueError(f"it is corrupt: its graph is not JSON ({error})") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("it is corrupt: it has no format version")
    if version > FORMAT:
        raise ValueError(f"it has format {version}, newer than the {FORMAT} that this tinynet reads; upgrade tinynet")
    return dict(document)


def read(path: PathLike) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the document and the arrays that `write` was given, or raise a ValueError that names the damage."""
    from safetensors import SafetensorError, safe_open

    _check_header_length(path)
    arrays = {}
    try:
        with safe_open(path, "np") as file:
            document = _parse_document(file.metadata())
            for key in file.keys():  # noqa: SIM118 (the file is not iterable)
                if (dtype := file.get_slice(key).get_dtype()) not in _DTYPES:
                    raise ValueError(f"array {key!r} has type {dtype}, which model files do not use")
                arrays[key] = file.get_tensor(key)
    except SafetensorError as error:
        raise ValueError(f"it is truncated or corrupt ({error})") from None
    if document.pop("checksum", None) != _checksum(document, arrays):
        raise ValueError("it is corrupt: its checksum does not match its graph and weights; use another copy")
    return document, arrays
