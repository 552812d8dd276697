"""Finding the op where a failed step's NaN or infinity arose.

A failed step changes no variable, so it can be replayed through the NumPy definitions, whichever back end ran it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tinynet._util.cache import Footprint, total
from tinynet.backends.base import DEFAULT_BATCH, Backend, Data, Executable, NonFiniteError
from tinynet.backends.reference import evaluate
from tinynet.ir.tensor import Array, Tensor, input_, topological
from tinynet.ops.pointwise import POINTWISE, where
from tinynet.ops.scan import scan_loop
from tinynet.passes.autodiff import gradient_of
from tinynet.passes.loops import loop_result
from tinynet.passes.lower import lower
from tinynet.passes.program import Program

_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
_MAX_REPORTED_INPUTS = 3  # the inputs of an op whose ranges a message gives


class _Origin(NamedTuple):
    """The op at which a value first stopped being finite, in the words of a message."""

    kind: str  # "NaN" or "infinity"
    place: str
    details: str
    # False inside a gradient rule, whose ops the user never wrote. The next `gradient_of` label then names the place.
    recognisable: bool


def _operands(node: Tensor) -> Sequence[Tensor]:
    """A node's inputs. Each result of a loop counts as one op on that loop's inputs."""
    return node.inputs[0].inputs if node.op is loop_result else node.inputs


def _evaluate_node(node: Tensor, inputs: Sequence[Array], samples: int) -> Array:
    """Compute one node, composite or not, from the values of its inputs."""
    placeholders = [Tensor(input_, (), {}, *x.spec) for x in _operands(node)]
    if node.op is loop_result:
        lowered = [node.with_inputs([node.inputs[0].with_inputs(placeholders)])]
    else:
        lowered = lower([node.with_inputs(placeholders)])
    return evaluate(lowered, dict(zip(placeholders, inputs, strict=True)), samples)[0]


def _guilty_input(node: Tensor, value: Array, inputs: Sequence[Array], suspects: Sequence[int]) -> int | None:
    """The position of the input that made `value` non-finite, or None if the op itself did.

    `suspects` are the positions of the inputs that are not finite. A pointwise op is judged at its first bad
    element, since `where` may discard a NaN, and a quotient an infinity.
    """
    if node.op not in POINTWISE:
        return suspects[0] if suspects else None
    first_bad = np.unravel_index(np.argmin(np.isfinite(value)), value.shape)
    operands = []
    for x, array in zip(node.inputs, inputs, strict=True):
        if x.batched:
            array = array.reshape(len(array), *[1] * (len(node.shape) - len(x.shape)), *x.shape)
        operands.append(np.broadcast_to(array, value.shape)[first_bad])
    if node.op is where:
        return 1 if operands[0] > 0 else 2  # the branch that the condition took
    return next((position for position in suspects if not np.isfinite(operands[position])), None)


def _describe(node: Tensor, value: Array, inputs: Sequence[Array], in_forward_pass: bool) -> _Origin:
    kind = "NaN" if np.isnan(value).any() else "infinity"
    if not node.inputs:
        return _Origin(kind, "the data" if node.op is input_ else f"a {node.op.name}", f" of shape {node.shape}", True)
    ranges = " and ".join(f"{array.min():.3g} to {array.max():.3g}" for array in inputs[:_MAX_REPORTED_INPUTS])
    name = "a scan" if node.op is loop_result else node.op.name
    return _Origin(kind, name, f" (result shape {node.shape}, from values of {ranges})", in_forward_pass)


def _replay(program: Program, feeds: Mapping[Tensor, Array], samples: int, flush_denormals: bool) -> _Origin | None:
    """The origin of the first failed check. Values that are not finite but never reach a check do not count."""
    nodes = topological(program.checked, inputs_of=_operands)
    forward, checked = set(topological(program.outputs)), set(program.checked)
    remaining_uses = Counter(x for node in nodes for x in _operands(node))
    values: dict[Tensor, Array] = {}
    origins: dict[Tensor, _Origin] = {}
    for node in nodes:
        operands = _operands(node)
        inputs = [values[x] for x in operands]
        value = feeds[node] if node in feeds else _evaluate_node(node, inputs, samples)
        values[node] = np.where(np.abs(value) < _SMALLEST_NORMAL, 0, value) if flush_denormals else value
        if not np.isfinite(value).all():
            suspects = [position for position, x in enumerate(operands) if x in origins]
            cause = _guilty_input(node, value, inputs, suspects)
            origin = _describe(node, value, inputs, node in forward) if cause is None else origins[operands[cause]]
            if node.op is gradient_of and not origin.recognisable:
                origin = _Origin(origin.kind, f"the gradient of {node.attrs['op']}", f" (shape {node.shape})", True)
            if node in checked:
                return origin
            origins[node] = origin
        for x in operands:
            remaining_uses[x] -= 1
            if not remaining_uses[x]:
                del values[x]
    return None


def find_origin(program: Program, arrays: Sequence[Array], rows: Array) -> str | None:
    """A clause that names the op at fault in the step on `rows` of `arrays`; None if NumPy finds every check finite."""
    if any(node.op is scan_loop for node in program.nodes):  # a cell's ops have no values until they form a loop
        program = program.lower(keep={gradient_of})
    with np.errstate(all="ignore"):
        feeds = {x: array[rows].astype(np.float32) for x, array in zip(program.inputs, arrays, strict=True)}
        for flush_denormals in (False, True):  # native back ends flush denormals to zero
            if origin := _replay(program, feeds, len(rows), flush_denormals):
                return f"{origin.kind} arose in {origin.place}{origin.details}"
    return None


class DiagnosingExecutable(Executable):
    """A program compiled for a back end, with the `origin` filled in on each `NonFiniteError` that it raises."""

    def __init__(self, backend: Backend, program: Program) -> None:
        self.program, self.executable = program, backend.compile_program(program)

    def explain(self, batch_size: int) -> str:
        return self.executable.explain(batch_size)

    def footprint(self) -> Footprint:
        return total([Footprint(self.program.nbytes), self.executable.footprint()])

    def release(self) -> None:
        self.executable.release()

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        try:
            return self.executable.run(data, batch_size, order)
        except NonFiniteError as error:
            batch = batch_size or DEFAULT_BATCH
            rows = np.arange(data.count) if order is None else order
            start = error.step * batch
            error.origin = find_origin(self.program, data.arrays, rows[start : start + batch])
            raise
