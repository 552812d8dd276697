"""The exponential moving average (EMA) of a model's weights and running statistics.

Each step updates the average, which is one of the optimizer's slots. Whenever an epoch ends, the model is given the
average and another slot keeps the trained value, which the next step takes back. So validation, callbacks, early
stopping and checkpoints all see the average with no code of their own, and a later `fit` continues exactly.
"""

from collections.abc import Collection, Mapping

import numpy as np

from tinynet import ops
from tinynet.ir.locks import VariableLock
from tinynet.ir.tensor import Tensor
from tinynet.ir.variable import Variable
from tinynet.training.interrupts import critical_section
from tinynet.training.optimizers import Optimizer, Updates

_AVERAGE, _TRAINED = "ema", "ema_trained"  # The slots.
_WEIGHT = "ema_weight"  # The scalar 1 − decay^t. Dividing by it makes the average independent of its initial value.


def average_updates(optimizer: Optimizer, values: Mapping[Variable, Tensor]) -> Updates:
    """Return the new averages, given the new values of the model's variables."""
    assert optimizer.ema_decay is not None
    rate, updates = 1 - optimizer.ema_decay, Updates()
    for variable, value in values.items():
        average, weight = optimizer.slot(variable, _AVERAGE), optimizer.scalar(variable, _WEIGHT)
        next_weight = updates.setdefault(weight, weight + rate * (1 - weight))
        updates[average] = ops.where(weight, average + (rate / next_weight) * (value - average), value)
    return updates


class WeightAverage:
    """Exchanges the trained and the averaged values of a model's variables during one run."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._in_training: set[Variable] = set()  # The variables that hold their trained values now.

    def averages(self, variables: Collection[Variable]) -> list[Variable]:
        """Return the slots that hold the averages of these variables."""
        return [self._optimizer.slot(variable, _AVERAGE) for variable in self._with_average(variables)]

    def _with_average(self, variables: Collection[Variable]) -> list[Variable]:
        optimizer = self._optimizer
        started = (v for v in variables if (v, _AVERAGE) in optimizer.storage.slots)
        return [variable for variable in started if optimizer.scalar(variable, _WEIGHT).host()]

    def before_steps(self, updated: frozenset[Variable]) -> None:
        """Give these variables their trained values back. One that was assigned meanwhile starts a new average."""
        if resumed := updated - self._in_training:
            with critical_section, VariableLock(resumed, resumed):
                for variable in self._with_average(resumed):
                    average = self._optimizer.slot(variable, _AVERAGE)
                    if np.array_equal(variable.host(), average.host()):
                        variable.value = self._optimizer.slot(variable, _TRAINED).host()
                    else:
                        average.value = variable.host()
                self._in_training |= resumed

    def after_steps(self) -> None:
        """Give the variables that were trained their averages."""
        trained = frozenset(self._in_training)
        with critical_section, VariableLock(trained, trained):
            for variable in self._with_average(trained):
                self._optimizer.slot(variable, _TRAINED).value = variable.host()
                variable.value = self._optimizer.slot(variable, _AVERAGE).host()
            self._in_training.clear()
