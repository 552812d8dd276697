"""Translating a program, at a batch of one sample, into C definitions and the statements that call them.

Whatever depends on no input is computed now and becomes a constant. The rest is grouped into loop nests, each of which
becomes a function. Their buffers share one workspace, by when they are live.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tinynet.interop.c.function import SEED, TIME
from tinynet.interop.c.memory import Buffer, Operand
from tinynet.interop.c.prepare import prepare
from tinynet.interop.c.scalar_math import functions_used_by
from tinynet.interop.c.step import Repetition, Storage
from tinynet.interop.c.syntax import C_TYPES, INDENT, comment
from tinynet.interop.c.writer import write_graph
from tinynet.ir.tensor import Tensor
from tinynet.passes.memory_plan import LiveRange, assign_offsets
from tinynet.passes.program import Program

_ALIGNMENT = 64  # of each buffer within the workspace: a cache line, and the widest vector
_MAX_BYTES = 2**31 - 1  # of the workspace, since the generated code counts in `int`


class Translation(NamedTuple):
    """The parts of a source file. `calls` is the body of the entry point, where `memory` is the workspace as bytes."""

    definitions: list[str]
    calls: list[str]
    workspace_bytes: int
    constant_bytes: int
    is_random: bool


def _place(arguments: Sequence[Sequence[Buffer]], repetitions: Sequence[Repetition]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in the workspace, and the size of that, from the buffers that each call takes."""
    lives: dict[Buffer, LiveRange] = {}
    for time, buffers in enumerate(arguments):
        for buffer in buffers:
            if buffer.name is None:
                lives[buffer] = LiveRange(buffer.nbytes, lives[buffer].first if buffer in lives else time, time)
    for calls, _, _ in repetitions:  # A buffer that is also used outside a loop must last through all of it.
        for buffer, (nbytes, first, last) in lives.items():
            if (first in calls) != (last in calls):
                lives[buffer] = LiveRange(nbytes, min(first, calls[0]), max(last, calls[-1]))
    offsets, size = assign_offsets(lives, _ALIGNMENT)
    if size > _MAX_BYTES:
        raise ValueError(f"the model needs a workspace of {size:,} bytes, and C export allows {_MAX_BYTES:,}")
    return offsets, max(size, _ALIGNMENT)  # never zero, so that the caller can declare an array


def _with_loops(calls: Sequence[str], repetitions: Sequence[Repetition]) -> list[str]:
    lines = list(calls)
    for body, steps, reverse in reversed(repetitions):
        counting = f"{steps - 1}; {TIME} >= 0; {TIME}--" if reverse else f"0; {TIME} < {steps}; {TIME}++"
        lines[body.start : body.stop] = [f"for (int {TIME} = {counting}) {{", *(INDENT + calls[n] for n in body), "}"]
    return lines


def translate(
    program: Program,
    layer_names: Mapping[Tensor, str],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    state: Sequence[Buffer],
) -> Translation:
    """Translate a lowered program that reads and writes the caller's buffers. `layer_names` labels its variables.

    A buffer in `state` is a further input, which a further output replaces once all else is done.
    """
    program, next_state = prepare(program), [Buffer(buffer.dtype, buffer.size) for buffer in state]
    storage = Storage([*outputs, *next_state], layer_names)
    for x, buffer in zip(program.inputs, [*inputs, *state], strict=True):
        storage.operands[x] = Operand.packed(buffer, x.shape)
    write_graph(storage, program.outputs)
    for x, y in zip(program.inputs[len(inputs) :], program.outputs[len(outputs) :], strict=True):
        storage.copy(storage.operands[y], storage.operands[x], "The state for the next call")

    finished = [function.finish() for function in storage.functions]
    offsets, workspace_bytes = _place([buffers for buffers, _, _ in finished], storage.repetitions)
    names: dict[str, str] = {}  # by definition, so that the steps of an unrolled loop share their functions
    functions, calls = [], []
    for function, (buffers, scalars, definition) in zip(storage.functions, finished, strict=True):
        if definition not in names:
            names[definition] = f"${function.kind}_{len(names)}"
            functions.append(f"{comment(function.description)}\nTINYNET_STEP {names[definition]}{definition}")
        arguments = [b.name or f"({C_TYPES[b.dtype]} *)(void *)(memory + {offsets[b]})" for b in buffers]
        calls.append(f"{names[definition]}({', '.join(arguments + scalars)});")

    code = "\n".join(functions)
    constants = storage.constants.used_by(code)
    definitions = [*functions_used_by(code), *map(storage.constants.definition, constants), *functions]
    constant_bytes = sum(buffer.nbytes for buffer in constants)
    return Translation(
        definitions,
        _with_loops(calls, storage.repetitions),
        workspace_bytes,
        constant_bytes,
        any(SEED in scalars for _, scalars, _ in finished),
    )
