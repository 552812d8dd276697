"""What the harness, the workloads and their builders agree on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

Array = NDArray[Any]
Run = Callable[[int], object]
"""Trains that many shuffled epochs, or predicts that many times, and returns only when the device has finished."""

LEARNING_RATE = 1e-3


class Workload(Protocol):
    """A network and its data. One that is no chain of layers implements this and brings its own builders."""

    @property
    def name(self) -> str: ...

    @property
    def batch(self) -> int: ...

    @property
    def builders(self) -> str:
        """The package whose modules `with_FRAMEWORK` each have a `build(workload, task, x, y) -> Run`."""

    @property
    def has_images(self) -> bool:
        """Whether there are 2-D layers, so that a channels-last layout differs."""

    def flops(self, training: bool) -> int:
        """Per sample: two for each multiply-add of the convolutions and dense layers."""

    def values(self) -> int:
        """Per sample: the size of the input and of all layers' outputs."""

    def depth(self) -> int:
        """The number of layers that a step runs, which is what a compiler's time goes by."""

    def data(self, samples: int) -> tuple[Array, Array]:
        """Seeded random inputs and targets."""


@dataclass(frozen=True)
class Task:
    """How one contender is to run a workload."""

    training: bool
    batch: int
    steps: int  # in one epoch; 1 when predicting
    threads: int
    backend: str  # tinynet's
    options: frozenset[str] = frozenset()  # such as "compiled"

    @property
    def gpu(self) -> bool:
        return on_gpu(self.backend)

    @property
    def mixed(self) -> bool:
        """Whether to compute in 16 bits, with float32 master weights."""
        return "mixed" in self.options


def on_gpu(backend: str) -> bool:
    return backend.startswith("vulkan")


def repeated(call: Callable[[], object]) -> Run:
    def run(count: int) -> object:
        for _ in range(count - 1):
            call()
        return call()

    return run
