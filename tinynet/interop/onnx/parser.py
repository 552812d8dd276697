"""Parsing an untrusted ONNX file, and the arrays in it or beside it."""

import json
import math
import os
from typing import Any

import numpy as np

from tinynet._util.extras import require
from tinynet._util.paths import LFS_POINTER, LFS_START, file_size
from tinynet.interop.common.imported_graph import VALUES_PER_BYTE, ImportedGraph
from tinynet.interop.common.untrusted import errors_located, read_file
from tinynet.interop.onnx.operators import CLASSES_KEY
from tinynet.ir.tensor import Array

MAX_FIELDS = 500_000
MAX_DEPTH = 32
MAX_RANK = 32
OLDEST_OPSET = 7

# The wire types of protocol buffers.
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_FIELD_NUMBER = 2**29 - 1

# NumPy's type for each of ONNX's TensorProto.DataType codes.
DTYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8"}
STRING = 8
_ML_DOMAIN = "ai.onnx.ml"
_NOT_ONNX = "it is corrupt, or not an ONNX file"


def _check_structure(data: bytes, descriptor: Any) -> None:
    """Walk the protobuf wire format, to limit the number and the nesting of fields before they are parsed.

    Two bytes of a file can become hundreds of bytes in memory.
    """
    position, open_messages = 0, [(len(data), descriptor)]

    def read_varint() -> int:
        nonlocal position
        value = 0
        for shift, byte in enumerate(data[position : position + 10]):
            value |= (byte & 127) << 7 * shift
            if byte < 128:
                position += shift + 1
                return value
        raise ValueError(f"it is truncated; or {_NOT_ONNX}")

    for _ in range(MAX_FIELDS):
        while position == open_messages[-1][0]:
            open_messages.pop()
            if not open_messages:
                return
        (end, message), (field_number, wire_type) = open_messages[-1], divmod(read_varint(), 8)
        if not field_number or wire_type not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_BYTES):
            raise ValueError(_NOT_ONNX)
        if wire_type in _FIXED_BYTES:
            length = _FIXED_BYTES[wire_type]
        else:
            number = read_varint()
            length = number if wire_type == _LENGTH_DELIMITED else 0
        if position + length > end:
            raise ValueError(f"it is truncated; or {_NOT_ONNX}")
        field = (
            message.fields_by_number.get(field_number)
            if wire_type == _LENGTH_DELIMITED and field_number <= _MAX_FIELD_NUMBER
            else None
        )
        if field is None or field.message_type is None:
            position += length
        elif len(open_messages) < MAX_DEPTH:
            open_messages.append((position + length, field.message_type))
        else:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep, which is the limit")
    raise ValueError(f"it has more than the limit of {MAX_FIELDS:,} fields")


def text(name: str | bytes) -> str:
    """Decode a name. Protobuf gives bytes for one that is not valid UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def dtype_of(code: int) -> np.dtype[Any]:
    if code not in DTYPES:
        raise ValueError(f"ONNX's data type {code} is not supported; use float32")
    return np.dtype(DTYPES[code])


class OnnxFile:
    """A parsed file whose versions have been checked, and the graph that is being imported from it."""

    def __init__(self, source: str | bytes) -> None:
        self.onnx, protobuf = require("onnx", "onnx"), require("google.protobuf.message", "onnx")
        self.path = source if isinstance(source, str) else None
        data = read_file(source) if isinstance(source, str) else source
        if data.startswith(LFS_START):
            raise ValueError(f"it is {LFS_POINTER}")
        _check_structure(data, self.onnx.ModelProto.DESCRIPTOR)
        try:
            self.model = self.onnx.ModelProto.FromString(data)
        except protobuf.DecodeError:
            raise ValueError(_NOT_ONNX) from None
        versions = [item.version for item in self.model.opset_import if item.domain in ("", "ai.onnx")]
        newest = self.onnx.defs.onnx_opset_version()
        versions += [newest for item in self.model.opset_import if item.domain == _ML_DOMAIN]  # which may stand alone
        if not versions or not self.model.HasField("graph"):
            raise ValueError(f"it is empty or truncated; or {_NOT_ONNX}")
        self.opset: int = versions[0]
        if self.opset > newest or self.model.ir_version > self.onnx.IR_VERSION:
            found = f"opset {self.opset}, IR version {self.model.ir_version}"
            raise ValueError(f"its format ({found}) is newer than the installed onnx package knows; upgrade that")
        if self.opset < OLDEST_OPSET:
            raise ValueError(
                f"its opset is {self.opset}; convert it to {OLDEST_OPSET} or later with onnx.version_converter"
            )
        self.metadata = {entry.key: entry.value for entry in self.model.metadata_props}
        strings = (tensor for tensor in self.model.graph.initializer if tensor.data_type == STRING)
        self.texts = {tensor.name: list(map(text, tensor.string_data)) for tensor in strings}  # constants, by name
        self.functions = {(item.domain, item.name, item.overload): item for item in self.model.functions}
        self.classes = self._class_names()
        self._size = len(data)
        self.restart()

    def restart(self) -> None:
        """Begin an import, with an empty graph."""
        self.graph = ImportedGraph.for_file_size(self._size)
        self._external_files: set[str] = set()

    def _class_names(self) -> Any:
        """The names of a classifier's classes, as tinynet or skl2onnx writes them, or None."""
        if CLASSES_KEY in self.metadata:
            return self.json_metadata(CLASSES_KEY)
        for node in self.model.graph.node:
            if node.op_type == "ArrayFeatureExtractor" and node.input and node.input[0] in self.texts:
                return self.texts[node.input[0]]
            for attribute in node.attribute:
                if attribute.name == "classlabels_strings":
                    return list(map(text, attribute.strings))
        return None

    def json_metadata(self, key: str) -> Any:
        with errors_located(f"its {key}"):
            try:
                return json.loads(self.metadata[key])
            except RecursionError:
                raise ValueError("it is nested too deeply") from None

    def array(self, tensor: Any) -> Array:
        """Read a TensorProto, whose data may lie in a file beside the model."""
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims[: MAX_RANK + 1])
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise ValueError(f"the tensor {tensor.name!r} has the impossible shape {shape}")
        count = math.prod(shape)
        if tensor.data_location == self.onnx.TensorProto.EXTERNAL:
            return self._read_external(tensor, dtype, count).reshape(shape)
        try:
            return np.asarray(self.onnx.numpy_helper.to_array(tensor))
        except ValueError:
            raise ValueError(f"the data of the tensor {tensor.name!r} does not fill its shape {shape}") from None

    def _external_path(self, location: str) -> str:
        """Find a file in the model's folder or below it.

        A model hub's cache keeps the content of all files in one folder of blobs, and links to them by their names. So
        if the model is a link, a link beside it may also lead into the folder where the model really lies.
        """
        if self.path is None:
            raise ValueError(f"its weights are in the file {location!r}, so load it by its path")
        folder = os.path.realpath(os.path.dirname(self.path))
        named = os.path.normpath(os.path.join(folder, location))
        path = os.path.realpath(os.path.join(folder, location))
        is_blob = os.path.islink(self.path) and os.path.dirname(path) == os.path.dirname(os.path.realpath(self.path))
        names_inside, lies_inside = (os.path.commonpath([each, folder]) == folder for each in (named, path))
        if os.path.isabs(location) or not (lies_inside or (names_inside and is_blob and os.path.islink(named))):
            raise ValueError(f"its external data {location!r} lies outside the model's folder, which is not allowed")
        return path

    def _read_external(self, tensor: Any, dtype: np.dtype[Any], count: int) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        path = self._external_path(location)
        size, offset, needed = file_size(path), int(entries.get("offset", 0)), count * dtype.itemsize
        if not 0 <= offset <= size - needed or int(entries.get("length", needed)) != needed:
            raise ValueError(f"its external data {location!r} is truncated, or does not fit the tensor {tensor.name!r}")
        if path not in self._external_files:
            self._external_files.add(path)
            self.graph.value_budget += VALUES_PER_BYTE * size
        self.graph.charge(count)
        return np.fromfile(path, dtype.newbyteorder("<"), count, offset=offset)
