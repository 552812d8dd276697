"""Running programs that take indices: checking their range on the host, and feeding the largest as int32."""

import weakref
from collections.abc import Callable, Sequence

import numpy as np

from tinynet._util.cache import Footprint
from tinynet.backends.base import Backend, Data, Executable
from tinynet.backends.reference import evaluate
from tinynet.ir.tensor import Array, Tensor, constant, input_, topological
from tinynet.ir.variable import Variable
from tinynet.ops.indexing import valid_indices
from tinynet.ops.movement import MOVES, reshape
from tinynet.ops.pointwise import POINTWISE
from tinynet.ops.scan import SCAN_OPS, scan_step
from tinynet.passes.index_inputs import index_uses, with_integer_inputs
from tinynet.passes.lower import lower
from tinynet.passes.program import Program

_CHUNK_ELEMENTS = 2**17  # checked at a time, so that memory stays bounded
_CHEAP_OPS = {input_, constant, reshape, *MOVES, *POINTWISE}


class IndexChecks:
    """The range checks for all indices that follow from the inputs by movement and arithmetic alone.

    Indices that depend on weights, states or random numbers are not known on the host. The kernels clamp those.
    """

    def __init__(self, inputs: Sequence[Tensor], nodes: Sequence[Tensor]) -> None:
        self._inputs = inputs
        self._checks: list[tuple[Tensor, int, list[int]]] = []  # indices, rows and the positions of their inputs
        for use in index_uses(nodes):
            traced = use.indices.inputs[0] if use.indices.op is scan_step else use.indices  # the ids of all steps
            if any(node.op in SCAN_OPS or isinstance(node, Variable) for node in topological([traced])):
                continue
            (indices,) = lower([traced])
            needed = set(topological([indices]))
            if indices.batched and all(node.op in _CHEAP_OPS for node in needed):
                self._checks.append((indices, use.rows, [n for n, x in enumerate(inputs) if x in needed]))

    def check(self, arrays: Sequence[Array], what: str) -> None:
        """Raise an error that names a sample with an index out of range. `what` names the arrays together."""
        for indices, rows, positions in self._checks:
            step = max(1, _CHUNK_ELEMENTS // max([indices.size, *(self._inputs[n].size for n in positions)]))
            for start in range(0, len(arrays[0]) if positions else 0, step):
                chunks = {self._inputs[n]: arrays[n][start : start + step] for n in positions}
                values = chunks.get(indices)
                if values is None:
                    (values,) = evaluate([indices], chunks, min(step, len(arrays[0]) - start), np.float64)
                if not (valid := valid_indices(values, rows)).all():
                    at = np.unravel_index(np.argmin(valid), valid.shape)
                    source = f"array {positions[0] + 1} of {what}" if len(arrays) > 1 else what
                    raise ValueError(
                        f"sample {start + at[0]} of {source} gives the index {values[at].item():.15g}, but ids into "
                        f"{rows} rows are whole numbers from 0 to {rows - 1}; renumber them, or enlarge the table"
                    )


class _IndexedExecutable(Executable):
    """Checks and converts each `Data` once, and leaves the rest to the back end's own executable."""

    def __init__(self, backend: Backend, program: Program, compile_typed: Callable[[Program], Executable]) -> None:
        typed = with_integer_inputs(program)
        self._backend, self._executable = backend, compile_typed(typed)
        self._checks = IndexChecks(program.inputs, program.nodes)
        self._is_integer = [x.dtype == "int32" for x in typed.inputs]
        # None stands for the data itself, which would keep its own entry alive.
        self._prepared: weakref.WeakKeyDictionary[Data, Data | None] = weakref.WeakKeyDictionary()

    def _converted(self, data: Data) -> Data | None:
        """Back ends move float32 data bit for bit, so an int32 input travels as a float32 view of its words."""
        if not any(self._is_integer):
            return None
        with np.errstate(invalid="ignore"):  # a column that is not used may hold anything
            pairs = zip(data.originals, self._is_integer, strict=True)
            arrays = [
                np.require(a, np.int32, ["C", "A"]).view(np.float32) if is_integer else a for a, is_integer in pairs
            ]
        was_staged = type(data) is not Data  # a back end with memory of its own has moved it there
        return self._backend.stage(arrays, data.count) if was_staged else Data(arrays, data.count)

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        if data not in self._prepared:
            self._checks.check(data.originals, "the data")
            self._prepared[data] = self._converted(data)
        return self._executable.run(self._prepared[data] or data, batch_size, order)

    def explain(self, batch_size: int) -> str:
        return self._executable.explain(batch_size)

    def footprint(self) -> Footprint:
        return self._executable.footprint()

    def release(self) -> None:
        self._executable.release()


def compile_with_indices(
    backend: Backend, program: Program, compile_typed: Callable[[Program], Executable]
) -> Executable:
    """Compile a program by `compile_typed`, which must accept int32 inputs. Its indices are checked before each run."""
    return _IndexedExecutable(backend, program, compile_typed) if index_uses(program.nodes) else compile_typed(program)
