"""The NumPy back end: an interpreter that runs the definitions in `reference`, one op at a time."""

import numpy as np
from numpy.typing import DTypeLike

from tinynet._util.cache import Footprint
from tinynet._util.intmath import ceil_div
from tinynet.backends.base import DEFAULT_BATCH, Backend, Data, Executable, NonFiniteError
from tinynet.backends.indexed import compile_with_indices
from tinynet.backends.reference import evaluate
from tinynet.ir.tensor import Array, Tensor
from tinynet.passes.program import Program
from tinynet.passes.volumes import WINDOW_OPS

_BATCH_ELEMENTS = 2**22  # the size of the largest tensor, when the back end may choose the batch size


class NumpyBackend(Backend):
    """The slow, simple back end. With `dtype=np.float64` it computes in double precision, but stores float32."""

    name = "numpy"

    def __init__(self, dtype: DTypeLike = np.float32) -> None:
        self.dtype = np.dtype(dtype)

    def compile(self, program: Program) -> Executable:
        # The definitions of the window ops hold in 3-D too, so those need no lowering.
        return compile_with_indices(self, program, lambda typed: _Interpreter(typed.lower(keep=WINDOW_OPS), self.dtype))


class _Interpreter(Executable):
    def __init__(self, program: Program, dtype: DTypeLike) -> None:
        self._compiled_from = self.program = program
        self.dtype = dtype
        self.default_batch = DEFAULT_BATCH
        if program.separable:
            largest = max((node.size for node in program.nodes if node.batched), default=1)
            self.default_batch = min(DEFAULT_BATCH, ceil_div(_BATCH_ELEMENTS, largest))

    def footprint(self) -> Footprint:
        return Footprint(self.program.nbytes)

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        program, batch = self.program, batch_size or self.default_batch
        rows = np.arange(data.count) if order is None else order
        starts = range(0, len(rows), batch)
        results = [np.empty((len(rows if y.batched else starts), *y.shape), self.dtype) for y in program.outputs]
        for step, start in enumerate(starts):
            values = self._evaluate_roots(data, rows[start : start + batch])
            if not all(np.isfinite(values[tensor]).all() for tensor in program.checked):
                raise NonFiniteError(step, results)
            for y, result in zip(program.outputs, results, strict=True):
                result[slice(start, start + batch) if y.batched else step] = values[y]
            for variable, tensor in program.updates.items():
                variable.host()[...] = values[tensor]
                variable.written()
        return results

    def _evaluate_roots(self, data: Data, rows: Array) -> dict[Tensor, Array]:
        inputs, roots = self.program.inputs, self.program.roots
        with np.errstate(over="ignore"):
            feeds = {
                x: array[rows].view(np.int32) if x.dtype == "int32" else array[rows]
                for x, array in zip(inputs, data.arrays, strict=True)
            }
            return dict(zip(roots, evaluate(roots, feeds, len(rows), self.dtype), strict=True))
