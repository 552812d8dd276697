"""Parsing an untrusted ONNX file, and the arrays in it or beside it."""

import math
import os
from typing import Any

import numpy as np

from tinynet._util.extras import require
from tinynet._util.paths import LFS_POINTER, LFS_START, PathLike, file_size
from tinynet.interop.common.reading import Draft, read_file
from tinynet.ir.tensor import Array

MAX_FIELDS = 500_000
MAX_DEPTH = 32
DTYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8"}
_FOREIGN = "it is corrupt, or not an ONNX file"


def _check_structure(data: bytes, descriptor: Any) -> None:
    """Count the fields first: two bytes of a file become hundreds once they are parsed."""
    at, open_messages = 0, [(len(data), descriptor)]

    def number() -> int:
        nonlocal at
        value = 0
        for shift, byte in enumerate(data[at : at + 10]):
            value |= (byte & 127) << 7 * shift
            if byte < 128:
                at += shift + 1
                return value
        raise ValueError(f"it is truncated; or {_FOREIGN}")

    for _ in range(MAX_FIELDS):
        while at == open_messages[-1][0]:
            open_messages.pop()
            if not open_messages:
                return
        (end, message), (key, wire) = open_messages[-1], divmod(number(), 8)
        if not key or wire not in (0, 1, 2, 5):
            raise ValueError(_FOREIGN)
        length = {1: 8, 5: 4}[wire] if wire in (1, 5) else number() * (wire == 2)
        if at + length > end:
            raise ValueError(f"it is truncated; or {_FOREIGN}")
        field = message.fields_by_number.get(key) if wire == 2 and key < 2**29 else None
        if field is None or field.message_type is None:
            at += length
        elif len(open_messages) < MAX_DEPTH:
            open_messages.append((at + length, field.message_type))
        else:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep, which is the limit")
    raise ValueError(f"it has more than the limit of {MAX_FIELDS:,} fields")


def dtype_of(code: int) -> np.dtype[Any]:
    if code not in DTYPES:
        raise ValueError(f"ONNX's data type {code} is not supported; use float32")
    return np.dtype(DTYPES[code])


class OnnxFile:
    def __init__(self, path: PathLike) -> None:
        self.onnx, protobuf = require("onnx", "onnx"), require("google.protobuf.message", "onnx")
        self.folder = os.path.realpath(os.path.dirname(path))
        data = read_file(path)
        if data.startswith(LFS_START):
            raise ValueError(f"it is {LFS_POINTER}")
        _check_structure(data, self.onnx.ModelProto.DESCRIPTOR)
        try:
            self.model = self.onnx.ModelProto.FromString(data)
        except protobuf.DecodeError:
            raise ValueError(_FOREIGN) from None
        versions = [item.version for item in self.model.opset_import if item.domain in ("", "ai.onnx")]
        if not versions or not self.model.HasField("graph"):
            raise ValueError(f"it is empty or truncated; or {_FOREIGN}")
        self.opset: int = versions[0]
        newest = self.onnx.defs.onnx_opset_version()
        if self.opset > newest or self.model.ir_version > self.onnx.IR_VERSION:
            found = f"opset {self.opset}, IR version {self.model.ir_version}"
            raise ValueError(f"its format ({found}) is newer than the installed onnx package knows; upgrade that")
        if self.opset < 7:
            raise ValueError(f"its opset is {self.opset}; convert it to 7 or later with onnx.version_converter")
        self.draft = Draft.for_bytes(len(data))
        self._beside: set[str] = set()

    def array(self, tensor: Any) -> Array:
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims[:33])
        if len(shape) > 32 or min(shape, default=0) < 0:
            raise ValueError(f"the tensor {tensor.name!r} has the impossible shape {shape}")
        count = math.prod(shape)
        if tensor.data_location == self.onnx.TensorProto.EXTERNAL:
            return self._external(tensor, dtype, count).reshape(shape)
        try:
            return np.asarray(self.onnx.numpy_helper.to_array(tensor))
        except ValueError:
            raise ValueError(f"the data of the tensor {tensor.name!r} does not fill its shape {shape}") from None

    def _external(self, tensor: Any, dtype: np.dtype[Any], count: int) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        path = os.path.realpath(os.path.join(self.folder, location))
        if os.path.isabs(location) or os.path.commonpath([path, self.folder]) != self.folder:
            raise ValueError(f"its external data {location!r} lies outside the model's folder, which is not allowed")
        size, offset, needed = file_size(path), int(entries.get("offset", 0)), count * dtype.itemsize
        if not 0 <= offset <= size - needed or int(entries.get("length", needed)) != needed:
            raise ValueError(f"its external data {location!r} is truncated, or does not fit the tensor {tensor.name!r}")
        if path not in self._beside:
            self._beside.add(path)
            self.draft.allowance += 4 * size
        self.draft.charge(count)
        return np.fromfile(path, dtype.newbyteorder("<"), count, offset=offset)
