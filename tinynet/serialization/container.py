"""The outer layer of a model file: named arrays and one JSON document, with a version and a checksum."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tinynet._util.atomic_write import atomic_write
from tinynet._util.paths import LFS_POINTER, LFS_START, PathLike, file_size
from tinynet.ir.tensor import Array

FORMAT = 1
MAX_HEADER = 2**24  # bytes

_KEY = "tinynet"  # the only key of the metadata: safetensors orders several at random, and files should repeat
_DTYPES = {"F32": "float32", "F64": "float64", "I8": "int8", "U8": "uint8", "I32": "int32", "I64": "int64"}
_DTYPES["BOOL"] = "bool"
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive, as PyTorch and Keras write",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b\x08": "compressed with gzip; unpack it first",
    LFS_START: LFS_POINTER,
}


def _text(document: Any) -> str:
    import json

    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def _checksum(document: Any, arrays: Mapping[str, Array]) -> int:
    total = zlib.crc32(_text(document).encode())
    for key, array in sorted(arrays.items()):
        total = zlib.crc32(_text([key, array.dtype.name, array.shape]).encode(), total)
        total = zlib.crc32(array.reshape(-1).data, total)
    return total


def write(path: PathLike, document: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    from safetensors.numpy import save

    arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    for key, array in arrays.items():
        if array.dtype.name not in _DTYPES.values():
            raise TypeError(f"a model file cannot hold {key!r}, an array of {array.dtype}")
    content = {"format": FORMAT, **document}
    data = save(arrays, {_KEY: _text(content | {"checksum": _checksum(content, arrays)})})
    if int.from_bytes(data[:8], "little") > MAX_HEADER:
        raise ValueError(f"the model's description is over the limit of {MAX_HEADER:,} bytes for a file")
    with atomic_write(path) as file:
        file.write(data)


def _check_start(path: PathLike) -> None:
    size = file_size(path)
    with open(path, "rb") as file:
        start = file.read(16)
    if len(start) < 16:
        raise ValueError(f"it is empty or truncated: it has only {len(start)} bytes")
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{":
        kind = next((kind for magic, kind in _OTHER_FILES.items() if start.startswith(magic)), None)
        raise ValueError(f"it is {kind or 'not a safetensors file (for ONNX, use tn.load_onnx), or it is corrupt'}")
    if length > MAX_HEADER:
        raise ValueError(f"its header claims {length:,} bytes, over the limit of {MAX_HEADER:,}; it may be corrupt")
    if length + 8 > size:
        raise ValueError(f"it is truncated: its header alone needs {length + 8:,} bytes of {size:,}")


def _document(metadata: Mapping[str, str] | None) -> dict[str, Any]:
    import json

    if not metadata or _KEY not in metadata:
        raise ValueError("it is a safetensors file without a tinynet graph, so another program wrote it")
    try:
        document = json.loads(metadata[_KEY])
    except ValueError as error:
        raise ValueError(f"it is corrupt: its graph is not JSON ({error})") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("it is corrupt: it has no format version")
    if version > FORMAT:
        raise ValueError(f"it has format {version}, newer than the {FORMAT} that this tinynet reads; upgrade tinynet")
    return dict(document)


def read(path: PathLike) -> tuple[dict[str, Any], dict[str, Array]]:
    """The document and the arrays, as they were written."""
    from safetensors import SafetensorError, safe_open

    _check_start(path)
    arrays = {}
    try:
        with safe_open(path, "np") as file:
            document = _document(file.metadata())
            for key in file.keys():  # noqa: SIM118 (it is no mapping)
                if (dtype := file.get_slice(key).get_dtype()) not in _DTYPES:
                    raise ValueError(f"array {key!r} has type {dtype}, which model files do not use")
                arrays[key] = file.get_tensor(key)
    except SafetensorError as error:
        raise ValueError(f"it is truncated or corrupt ({error})") from None
    if document.pop("checksum", None) != _checksum(document, arrays):
        raise ValueError("it is corrupt: its checksum does not match its graph and weights; use another copy")
    return document, arrays
