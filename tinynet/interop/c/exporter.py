"""Exporting a model as a C source file and its header."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from tinynet._util.atomic_write import atomic_write
from tinynet._util.paths import PathLike, checked_path
from tinynet.inference.inference_graph import Inference
from tinynet.inference.interface import Model
from tinynet.interop.c.files import Module
from tinynet.interop.c.ports import CPort, Int8Option, make_ports, with_ports
from tinynet.interop.c.prepare import BYTE_OPS
from tinynet.interop.c.self_test import self_test_source
from tinynet.interop.c.translate import translate
from tinynet.ir.tensor import Array, Tensor, topological
from tinynet.layers.tracing import layer_output
from tinynet.passes.program import Program

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


class ExportReport(NamedTuple):
    """What `export_c` wrote, and the memory that it needs. The stack and the compiled code come on top."""

    paths: tuple[str, ...]
    workspace_bytes: int
    ram_bytes: int  # the workspace, the inputs, the outputs and a stream's state
    flash_bytes: int  # the weights and other constants

    def __str__(self) -> str:
        return (
            f"{', '.join(self.paths)}: {self.ram_bytes:,} bytes of RAM ({self.workspace_bytes:,} of workspace), "
            f"{self.flash_bytes:,} bytes of flash for constants"
        )


def _prefix(name: str | None, file_stem: str) -> str:
    """The prefix of all identifiers: the user's, or else one made from the file's name."""
    if name is None:
        name = re.sub(r"[^A-Za-z0-9]+", "_", file_stem).strip("_")
        return name if _IDENTIFIER.fullmatch(name) else f"model_{name}".rstrip("_")
    if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
        raise ValueError(f"name must be a C identifier that starts with a letter, such as 'keywords', not {name!r}")
    return name


def _layer_names(model: Model) -> dict[Tensor, str]:
    """For each variable, the name of the innermost layer that owns it."""
    layers = [node.attrs["call"].layer for node in topological(model.outputs) if node.op is layer_output]
    return {variable: layer.label for layer in reversed(layers) for variable in layer.variables.values()}


def _first_sample(model: Model, samples: Any, ports: Sequence[CPort]) -> list[Array]:
    arrays = model.samples(samples, "self_test")
    for array, port in zip(arrays, ports, strict=True):
        if not len(array) or array.shape[1:] != port.shape:
            raise ValueError(f"self_test needs at least one sample of {port.shape}, but its shape is {array.shape}")
    return [array[0] for array in arrays]


def make_module(
    program: Program,
    name: str,
    header_name: str,
    label: str = "A model",
    layer_names: Mapping[Tensor, str] | None = None,
    int8_input: Int8Option = False,
    int8_output: Int8Option = False,
    has_state: bool = False,
) -> Module:
    """Translate a lowered program. If it `has_state`, that is its last input, and its last output is the next state."""
    end = -1 if has_state else None
    inputs = make_ports("input", program.inputs[:end], program, int8_input)
    outputs = make_ports("output", program.outputs[:end], program, int8_output)
    state = [CPort("state", x.shape, x.size, None) for x in program.inputs[len(inputs) :]]
    buffers = ([port.buffer() for port in ports] for ports in (inputs, outputs, state))
    translation = translate(with_ports(program, inputs + state, outputs + state), layer_names or {}, *buffers)
    return Module(name, label, header_name, inputs, outputs, state, translation)


def _write_all(paths: Sequence[str], texts: Sequence[str]) -> None:
    with ExitStack() as stack:
        for path, text in zip(paths, texts, strict=True):
            file = stack.enter_context(atomic_write(path))
            file.write(text.encode())
            file.flush()  # A full disk must stop the export before any file is replaced.


def export_c(
    model: Model,
    graph: tuple[tuple[Tensor, ...], tuple[Tensor, ...]],
    path: PathLike,
    name: str | None,
    int8_input: Int8Option,
    int8_output: Int8Option,
    self_test: Any,
    *,
    has_state: bool,
) -> ExportReport:
    """Write a model's traced inputs and outputs as C. If that fails, earlier files of the same names stay whole."""
    stem, suffix = os.path.splitext(checked_path(path))
    file_stem = os.path.basename(stem)
    if suffix != ".c":
        raise ValueError(f"export_c needs a path that ends in .c, such as 'model.c', not {stem + suffix!r}")
    if not file_stem.isprintable() or re.search(r"""["'\\?]""", file_stem):
        raise ValueError(f"C cannot include a header called {file_stem + '.h'!r}; leave out quotes, \\ and ?")
    inference = Inference(*graph, model.inference_random_state).program()
    program = Program(inference.inputs, inference.outputs).lower(keep=BYTE_OPS)
    names = _prefix(name, file_stem), f"{file_stem}.h", model.label, _layer_names(model)
    module = make_module(program, *names, int8_input, int8_output, has_state)
    paths, texts = [f"{stem}.c", f"{stem}.h"], [module.source(), module.header()]
    if self_test is not False:
        paths.append(f"{stem}_test.c")
        sample = None if self_test is True else _first_sample(model, self_test, module.inputs)
        texts.append(self_test_source(module, program, sample))
    _write_all(paths, texts)
    workspace_bytes = module.translation.workspace_bytes
    port_bytes = sum(port.buffer().nbytes for port in module.ports)
    return ExportReport(tuple(paths), workspace_bytes, workspace_bytes + port_bytes, module.translation.constant_bytes)
