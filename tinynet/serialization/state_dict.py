"""Reading a safetensors file of named arrays that another program wrote, such as a PyTorch `state_dict`."""

from pathlib import Path

import numpy as np

from tinynet._util.paths import PathLike
from tinynet.ir.tensor import Array

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I8": "i1", "U8": "u1", "BOOL": "?"}
_BFLOAT16_SHIFT = 16  # A bfloat16 is the upper half of a float32.


def read_state_dict(path: PathLike) -> dict[str, Array]:
    """Return the arrays of a safetensors file, by name. NumPy has no bfloat16, so that becomes float32."""
    from safetensors import deserialize

    arrays = {}
    entries = dict(deserialize(Path(path).read_bytes()))  # type: ignore[no-untyped-call]
    for name, entry in sorted(entries.items()):
        if entry["dtype"] == "BF16":
            flat = (np.frombuffer(entry["data"], "<u2").astype(np.uint32) << _BFLOAT16_SHIFT).view(np.float32)
        elif entry["dtype"] in _DTYPES:
            flat = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]])
        else:
            raise ValueError(f"array {name!r} has type {entry['dtype']}; save it as float32")
        arrays[name] = flat.reshape(entry["shape"])
    return arrays
