"""The back end that runs the NumPy definitions, one op at a time."""

import numpy as np
from numpy.typing import DTypeLike

from tinynet._util.cache import Footprint
from tinynet._util.intmath import ceil_div
from tinynet.backends.base import DEFAULT_BATCH, Backend, Data, Executable, NonFiniteError
from tinynet.backends.reference import evaluate
from tinynet.ir.tensor import Array
from tinynet.passes.program import Program

_BATCH_VALUES = 2**22  # in the largest tensor, where the batch size is ours to choose


class NumpyBackend(Backend):
    """With `dtype=np.float64` it computes in double precision; variables are stored in float32 all the same."""

    name = "numpy"

    def __init__(self, dtype: DTypeLike = np.float32) -> None:
        self.dtype = np.dtype(dtype)

    def compile(self, program: Program) -> Executable:
        return _Interpreter(program.lower(), self.dtype)


class _Interpreter(Executable):
    def __init__(self, program: Program, dtype: DTypeLike) -> None:
        self._compiled_from = self.program = program
        self.dtype = dtype
        largest = max((node.size for node in program.nodes if node.batched), default=1)
        self.batch = min(DEFAULT_BATCH, ceil_div(_BATCH_VALUES, largest)) if program.separable else DEFAULT_BATCH

    def footprint(self) -> Footprint:
        return Footprint(self.program.nbytes)

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        program, batch = self.program, batch_size or self.batch
        rows = np.arange(data.count) if order is None else order
        starts = range(0, len(rows), batch)
        results = [np.empty((len(rows if y.batched else starts), *y.shape), self.dtype) for y in program.outputs]
        for step, start in enumerate(starts):
            chosen = rows[start : start + batch]
            with np.errstate(over="ignore"):
                feeds = {
                    x: array[chosen].astype(self.dtype) for x, array in zip(program.inputs, data.arrays, strict=True)
                }
            values = dict(zip(program.roots, evaluate(program.roots, feeds, len(chosen), self.dtype), strict=True))
            if not all(np.isfinite(values[tensor]).all() for tensor in program.checked):
                raise NonFiniteError(step)
            for y, result in zip(program.outputs, results, strict=True):
                result[slice(start, start + batch) if y.batched else step] = values[y]
            for variable, tensor in program.updates.items():
                variable.host()[...] = values[tensor]
                variable.written()
        return results
