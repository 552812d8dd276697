"""Keeping a plan's kernels on disk, so that the next process need not search for tiles and write shaders again.

An entry is named by a hash of all that its kernels follow from: tinynet's source, the machine, the options and the
lowered graph. It holds no weights or data. An entry that is missing or damaged only costs the time to make it again.
"""

import functools
import hashlib
import io
import json
import os
import pickle
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tinynet._util.atomic_write import atomic_write
from tinynet._util.user_cache import user_cache_folder
from tinynet.backends.vulkan.kernels.tensors import PlanTensors
from tinynet.backends.vulkan.kernels.writer import Binding, Kernel
from tinynet.ir.tensor import Op, Tensor, constant
from tinynet.ir.variable import Variable

CACHE_VARIABLE = "TINYNET_SHADER_CACHE"
_MAX_BYTES = 2**26  # of all entries; the least recently used go first
_INDEX = "kernels.json"

Phases: TypeAlias = Sequence[list[list[Kernel]]]  # each a list of levels


def cache_folder() -> Path | None:
    """None if the user has turned the cache off."""
    chosen = os.environ.get(CACHE_VARIABLE)
    if chosen is None:
        return user_cache_folder() / "shaders"
    return Path(chosen) if chosen else None


@functools.cache
def _source_hash() -> bytes:
    files = sorted(Path(__file__).parents[3].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


class _Describer(pickle.Pickler):
    """Writes what can be hashed, but not read back. Tensors are numbered as they come, and described in that order."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # equal values must give equal bytes, whether or not they are one object
        self.tensors: list[Tensor] = []
        self.numbers: dict[Hashable, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if self.numbers.setdefault(value, len(self.tensors)) == len(self.tensors):
                self.tensors.append(value)
            return self.numbers[value]
        return value.name if isinstance(value, Op) else None

    def describe(self, value: object) -> None:
        self.dump(value)
        for x in self.tensors:  # which grows meanwhile
            attrs: object = None if isinstance(x, Variable) else x.attrs
            if x.op is constant:  # only one that is a single number goes into a shader
                low, high = np.min(x.attrs["value"]), np.max(x.attrs["value"])
                attrs = float(x.attrs["value"].flat[0]) if low == high else None
            self.dump((x.op, x.inputs, attrs, x.shape, x.batched, x.dtype))


class Scratch:
    """The key of a buffer that only passes between kernels which came from the cache."""


class CacheEntry:
    def __init__(self, folder: Path, plan: PlanTensors, ends: Sequence[Sequence[Tensor]]) -> None:
        """`ends` are the tensors that the runtime reads or writes, by their role. Formats must have been assigned."""
        file = io.BytesIO()
        self._graph = _Describer(file)
        self._graph.describe((_source_hash(), plan.machine, plan.options, plan.batch, plan.mixed, plan.homes, ends))
        self._graph.dump(
            [(plan.methods.get(x), plan.innermost.get(x), plan.elements.get(x)) for x in self._graph.tensors]
        )
        self._path = folder / f"{hashlib.sha256(file.getbuffer()).hexdigest()}.zip"

    def load(self) -> Phases | None:
        """The stored kernels; None if the entry is missing or damaged."""
        scratch = defaultdict[int, Scratch](Scratch)
        decoders: dict[str, Any] = {"tensor": self._graph.tensors.__getitem__, "scratch": scratch.__getitem__}

        def kernel(fields: dict[str, Any]) -> Kernel:
            bindings = tuple(
                Binding(decoders[kind](key) if kind in decoders else key, *rest)
                for kind, key, *rest in fields["bindings"]
            )
            fields.update(spirv=archive.read(fields["spirv"]), bindings=bindings)
            return Kernel(**fields)

        try:
            with zipfile.ZipFile(self._path) as archive:  # it checks each member's CRC
                phases: Phases = json.loads(archive.read(_INDEX), object_hook=kernel)
            self._path.touch()
        except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
            return None
        return phases

    def store(self, phases: Phases) -> None:
        numbers, scratch, shaders = self._graph.numbers, dict[Hashable, int](), dict[bytes, str]()

        def encoded(key: Hashable) -> tuple[str, Hashable]:
            if isinstance(key, int | str):
                return "flag", key
            return ("tensor", numbers[key]) if key in numbers else ("scratch", scratch.setdefault(key, len(scratch)))

        def fields(kernel: Kernel) -> dict[str, Any]:
            bindings = [(*encoded(key), int(words), written) for key, words, written in kernel.bindings]
            return vars(kernel) | {
                "spirv": shaders.setdefault(kernel.spirv, f"{len(shaders)}.spv"),
                "bindings": bindings,
            }

        index = json.dumps(phases, default=fields)
        if any(isinstance(key, Tensor) and key.op is constant for key in scratch):
            return  # lowering a loop's body has made a table, whose values the entry would lack
        with suppress(OSError):  # the folder may be read-only or full
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._path) as file, zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_INDEX, index)
                for spirv, name in shaders.items():
                    archive.writestr(name, spirv)
            _trim(self._path.parent)


def _trim(folder: Path) -> None:
    """Deletes the least recently used entries beyond `_MAX_BYTES`."""
    entries = {path: path.stat() for path in folder.glob("[0-9a-f]" * 64 + ".zip")}
    total = 0
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
        total += entries[path].st_size
        if total > _MAX_BYTES:
            path.unlink()
