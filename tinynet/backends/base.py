"""The interface of a back end: `Backend` compiles a `Program` to an `Executable`, which runs on `Data`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tinynet._util.cache import PARKED_PLAN_BYTES, Footprint
from tinynet.ir.tensor import Array
from tinynet.passes.program import Program

DEFAULT_BATCH = 256
_CHUNK_BYTES = 2**24  # the most of a user's array that is converted to float32 at once
_FLOAT32 = np.dtype(np.float32)
_DEFAULT_PLAN_BYTES = PARKED_PLAN_BYTES // 8  # so that a cache parks eight plans whose size it does not know


class NonFiniteError(ValueError):
    """The error for a training step whose loss or gradients hold NaN or infinity. That step changed nothing.

    Attributes:
        step: The failed step's position, from 0, in the back end's run of steps. Only earlier ones were applied.
        origin: A clause that names the op where the value arose, or None if that is not known.
    """

    origin: str | None = None

    def __init__(self, step: int, results: Sequence[Array] = ()) -> None:
        super().__init__(step)
        self.step = step
        self.results = results  # the run's output arrays, valid before `step`; see `Backend.keeps_partial_results`


def _to_float32(array: Array) -> Array:
    with np.errstate(over="ignore"):  # an overflow gives infinity, which the program's check then reports
        return np.require(array, np.float32, ["C", "A"])


class Data:
    """One array of `count` samples for each input of a program, of any real type and memory layout."""

    def __init__(self, arrays: Sequence[Array], count: int) -> None:
        self.count, self.arrays = count, list(arrays)
        self.originals = arrays  # indices are checked in these, since float32 may have rounded them
        self.ready = True  # whether all arrays are contiguous float32; small ones are converted at once
        for position, array in enumerate(arrays):
            flags = array.flags
            if array.dtype != _FLOAT32 or not flags.c_contiguous or not flags.aligned:
                if array.size * _FLOAT32.itemsize > _CHUNK_BYTES:
                    self.ready = False
                else:
                    self.arrays[position] = _to_float32(array)

    def chunks(self, batch_size: int, order: Array | None) -> Iterator[tuple[list[Array], Array | None, int]]:
        """The samples of `order` (or all) as (contiguous float32 arrays, rows of them or None for all, count).

        Large arrays of another type or layout are converted a few whole batches at a time, in bounded memory.
        """
        count = self.count if order is None else len(order)
        if self.ready:
            yield self.arrays, order, count
            return
        batch_bytes = batch_size * _FLOAT32.itemsize * sum(array[0].size for array in self.arrays)
        chunk_size = batch_size * max(1, _CHUNK_BYTES // batch_bytes)
        for start in range(0, count, chunk_size):
            rows = slice(start, start + chunk_size) if order is None else order[start : start + chunk_size]
            yield [_to_float32(a[rows]) for a in self.arrays], None, min(chunk_size, count - start)


class Executable(ABC):
    """A program that is ready to run. It reads and writes variables only as `Variable` describes."""

    _compiled_from: Program | None = None  # recorded by `Backend.compile_program`

    @abstractmethod
    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        """Run one step for each batch of the rows in `order` (int64; by default all), of which the last may be short.

        Returns a new array for each output: a row for each sample if it is batched, else a row for each step.
        Without a batch size, that is `DEFAULT_BATCH`, or whatever is fastest if the program is `separable`.
        Raises `NonFiniteError` when a check fails.
        """

    def specialize(self, count: int, batch_size: int | None) -> Callable[[Array], list[Array]]:
        """A function that does as `run` on one array of `count` samples, for a program with one input.

        A back end overrides this to look up once what `run` looks up at each call. Threads may share the function.
        """
        return lambda x: self.run(Data([x], count), batch_size)

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Callable[[], None]:
        """A function that runs the program on what `inputs` then hold, and writes the results into `outputs`.

        A back end overrides this to prepare once what `run` prepares at each call. One thread at a time may call it.
        """

        def run() -> None:
            for output, result in zip(outputs, self.run(Data(inputs, len(inputs[0]))), strict=True):
                output[...] = result

        return run

    def explain(self, batch_size: int) -> str:
        """Describe how a batch of `batch_size` samples would be computed, without computing it.

        By default this is the lowered program. A back end that plans ahead overrides it to show its plan.
        """
        if self._compiled_from is None:
            raise ValueError("this executable does not know its program; compile it with backend.compile_program")
        return str(self._compiled_from.lower())

    def footprint(self) -> Footprint:
        """The memory that this holds, which decides for how many input sizes a model keeps its executables."""
        return Footprint(_DEFAULT_PLAN_BYTES)

    def release(self) -> None:  # noqa: B027
        """Free any working memory that the next run can allocate again. A run may be under way in another thread."""


class Backend(ABC):
    """A compiler and runtime for programs. Pass an instance as `backend=` to plug in your own."""

    name: str
    chosen_by: str | None = None  # the string that `get_backend` made it from, such as "auto"; pickles store that
    precision = "float32"  # or "mixed", which allows 16-bit operands in large products
    mixes_precision = False  # whether it can make use of that; if not, `explain` says so
    uses_host_cores = True  # if False, as for a GPU, `fit` uses the idle cores to shuffle large data ahead
    # A promise that each `NonFiniteError` has its `results`. `fit` then passes several short epochs to one `run`,
    # because it can still record those that came before a failed step.
    keeps_partial_results = False

    @property
    def description(self) -> str:
        """The name, with details of the hardware, such as the instruction set or the device."""
        return self.name

    @abstractmethod
    def compile(self, program: Program) -> Executable:
        """Prepare a program for any batch size. `program.lower()` gives it in primitive ops."""

    def compile_program(self, program: Program) -> Executable:
        """`compile`, with the program recorded for the default `Executable.explain`. Back ends do not override it."""
        executable = self.compile(program)
        executable._compiled_from = program
        return executable

    def stage(self, arrays: Sequence[Array], count: int) -> Data:
        """Wrap data that many runs will read unchanged; a back end with memory of its own may move it there."""
        return Data(arrays, count)

    def __deepcopy__(self, memo: object) -> "Backend":
        return self  # a copy of a model runs on the same hardware

    def __repr__(self) -> str:
        return f"<Backend {self.description}>"
