"""What the kernels for the body of a loop have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.spirv.indices import Coordinates, Index
from tinynet.ir.tensor import Tensor


class LoopRun(NamedTuple):
    """The steps of a loop that one dispatch takes, and the tensors outside the loop that it reads and writes."""

    steps: int
    time: Callable[[Index], Index]  # the place in the sequences of each of these steps
    operands: Sequence[Tensor]  # for each input of the body
    initial: Sequence[Tensor]  # for each state
    final: Sequence[Tensor | None]  # None for a state that nothing reads
    sequences: Mapping[int, Tensor]  # by the number of the body's output


class LoopBody(ABC):
    """A body as code in which each workgroup of `threads` carries `samples` samples through the steps."""

    samples: int
    threads: int
    label: str
    step_nanoseconds: float

    @abstractmethod
    def coherent(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The buffers whose loads must stay on their side of a barrier, given the operands of the loop."""

    @abstractmethod
    def write(self, outer: TensorAccess, workgroup: Index, run: LoopRun) -> None:
        """`outer` reaches this workgroup's samples of the tensors outside the loop."""


def at_step(at: Coordinates, time_axis: int | None, time: Index) -> Coordinates:
    """The coordinates outside a loop of an element of the body's input or output."""
    return at if time_axis is None else (*at[: time_axis + 1], time, *at[time_axis + 1 :])
