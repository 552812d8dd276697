"""The view of a running `fit` that callbacks receive."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import TypeAlias

from tinynet._util.arrays import real_array
from tinynet.inference.interface import Model
from tinynet.ir.tensor import Array
from tinynet.training.history import History
from tinynet.training.metrics import Metric, MetricAccumulator
from tinynet.training.optimizers import Optimizer

Callback: TypeAlias = Callable[["Run"], object]


class Run:
    """A `fit` that is under way, as `on_batch` and `on_epoch` see it.

    Attributes:
        model: The model being trained.
        optimizer: Its optimizer, whose `lr` a callback may set.
        history: The finished epochs.
        epoch: The number of the latest epoch, from 1.
        batch: The number of the latest batch within that epoch, from 1.
        rank: This process's MPI rank, or 0 without MPI.
    """

    def __init__(self, model: Model, optimizer: Optimizer, history: History, rank: int) -> None:
        self.model, self.optimizer, self.history, self.rank = model, optimizer, history, rank
        self._own_keys = frozenset(history)
        self.epoch = self.batch = 0
        self.stopping = False
        # The raw results of the latest batch, which become a loss only if a callback asks. None between epochs.
        self._batch_results: tuple[Sequence[Metric], int, list[Array]] | None = None

    @property
    def loss(self) -> float:
        """The loss of the batch or the epoch that has just ended."""
        if self._batch_results is None:
            return self.history["loss"][-1]
        accumulator = MetricAccumulator()
        accumulator.add(*self._batch_results)
        return accumulator.means()["loss"]

    def record(self, **values: float) -> None:
        """Add numbers to the history of this epoch, as in `run.record(bleu=0.3)`. Early stopping can monitor them."""
        for name, value in values.items():
            if name in self._own_keys:
                raise ValueError(f"the run records {name} itself; choose another name")
            is_scalar_array = getattr(value, "ndim", None) == 0  # such as PyTorch's losses and metrics give
            number = real_array(value, name).item() if is_scalar_array else value
            if not isinstance(number, Real):
                raise TypeError(f"{name} must be one number to be recorded, not {value!r}")
            self.history._record(name, self.epoch, float(number))

    def stop(self) -> None:
        """End the run after this callback. An epoch that is cut short is still validated and recorded."""
        self.stopping = True
