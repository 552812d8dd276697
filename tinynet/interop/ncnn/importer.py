"""Reading an ncnn model, layer by layer, into ops."""

import math
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from tinynet._util.paths import PathLike
from tinynet.backends.base import Backend
from tinynet.inference.interface import Constructors, Model
from tinynet.interop.common.layering import imported
from tinynet.interop.common.reading import Draft, blamed, check_supported, each_input, loading
from tinynet.interop.ncnn.file_format import Line, file_names
from tinynet.interop.ncnn.import_layers import ALIKE, CONVOLUTIONS, RULES, Step
from tinynet.interop.ncnn.parser import Buffers, read_lines
from tinynet.ir.tensor import Tensor
from tinynet.layers.tracing import Input

_HINTS = (30, 31)  # of shapes and of precision, which change no result


def _implied_shape(blob: str, lines: Sequence[Line], draft: Draft) -> list[int | None] | None:
    """What the first layer with weights says of an input without a shape, as pnnx writes them."""
    draft.charge(len(lines) * 16)
    blobs, vector = {blob}, True
    for line in lines:
        if blobs.isdisjoint(line.inputs):
            continue
        settings = line.settings
        if line.kind in CONVOLUTIONS:
            kernel = [settings[1], settings.get(11, settings[1])][: 1 if line.kind.endswith("1D") else 2]
            taps = math.prod(map(int, kernel)) * int(settings[0])
            return [int(settings[6]) * int(settings.get(7, 1)) // taps, *[None] * len(kernel)]
        if line.kind == "InnerProduct" and vector:
            return [int(settings[2]) // int(settings[0])]
        if line.kind in ALIKE or line.kind in ("Padding", "Interp", "Pooling", "Pooling1D"):
            blobs.update(line.outputs)
            vector = vector and line.kind in ALIKE
    return None


def _read(lines: list[Line], buffers: Buffers, draft: Draft, input_shape: Any) -> None:
    check_supported([line.kind for line in lines], lambda kind: kind in RULES or kind == "Input", "layer types")
    draft.charge(0, sum(len(line.inputs) + len(line.outputs) for line in lines))
    given = iter(each_input(input_shape, sum(line.kind == "Input" for line in lines)))
    blobs: dict[str, Tensor] = {}
    for line in lines:
        with blamed(f"{line.kind} layer {line.name[:80]!r}"):
            if missing := [name for name in line.inputs if name not in blobs]:
                raise ValueError(f"no earlier layer gives its input {missing[0]!r}")
            step = Step(line, [blobs[name] for name in line.inputs], draft, buffers)
            result: Tensor | Sequence[Tensor]
            if line.kind == "Input":
                stated, shape = step.sizes(0), next(given)  # to ncnn the file's shape is only a hint
                declared = None if shape is not None else stated or _implied_shape(line.outputs[0], lines, draft)
                draft.inputs.append(result := Input(draft.sample_shape(declared, shape, line.name)))
            else:
                result = RULES[line.kind](step)
            if unread := sorted(key for key, value in line.settings.items() if value and key not in _HINTS):
                raise ValueError(f"its settings {unread} are not supported")
            results = [result] if isinstance(result, Tensor) else result
            if len(results) != len(line.outputs) or any(name in blobs for name in line.outputs):
                raise ValueError(f"it gives {len(results)} blobs, each of which needs a new name")
            for name, y in zip(line.outputs, results, strict=True):
                draft.name(y, unquote(line.name))
                blobs[name] = y
    buffers.check_finished()
    read = {name for line in lines for name in (line.outputs if line.kind == "Input" else line.inputs)}
    ends = [name for name in blobs if name not in read]
    if all(re.fullmatch(r"out(put_)?\d+", name) for name in ends):  # as we and pnnx number them
        ends.sort(key=lambda name: (len(name), name))
    draft.outputs = [blobs[name] for name in ends]


def load(stem: PathLike, backend: Backend, input_shape: Any, constructors: Constructors) -> Model:
    param_name, bin_name = file_names(stem)
    with loading(param_name):
        lines, buffers = read_lines(param_name), Buffers(bin_name)
        draft = Draft.for_bytes(len(buffers.data))
        return imported(draft, lambda: _read(lines, buffers, draft, input_shape), backend, constructors)
