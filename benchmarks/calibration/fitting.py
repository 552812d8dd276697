"""Fitting some fields of a frozen dataclass so that a cost model's predictions match measurements."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

D = TypeVar("D")  # a description of a machine

_STEP_FACTORS = (2, 1.4, 1.15, 1.05)
_MAX_SWEEPS = 6  # for each step factor
_PRIOR_WEIGHT = 0.02  # against one measurement; keeps a field that the data say little about near its present value
_SIGNIFICANT_DIGITS = 3


class Sample(NamedTuple, Generic[D]):
    """A measurement, and the cost model's prediction of it for a given description, in the same unit."""

    measured: float
    predict: Callable[[D], float]


def best_seconds(work: Callable[[], object], seconds: float) -> float:
    """The shortest time of `work`, after one call to warm up. Interference only ever adds time."""
    work()
    best, deadline = math.inf, time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        work()
        end = time.perf_counter()
        best = min(best, end - start)
        if end > deadline:
            return best


def _log_errors(description: D, samples: Sequence[Sample[D]]) -> list[float]:
    return [math.log(sample.predict(description) / sample.measured) for sample in samples]


def typical_error(description: D, samples: Sequence[Sample[D]]) -> float:
    """The root mean square of the logarithmic errors, as a fraction: 0.1 means predictions are about 10% off."""
    return math.expm1(math.sqrt(statistics.fmean(error**2 for error in _log_errors(description, samples))))


def fit(start: D, fields: Sequence[str], samples: Sequence[Sample[D]]) -> D:
    """`start` with its positive `fields` changed to minimize the squared logarithmic error.

    The cost models have maxima and thresholds, so this is a derivative-free coordinate search with shrinking steps.
    """

    def changed(values: dict[str, float]) -> D:
        description: Any = start
        result: D = dataclasses.replace(description, **values)
        return result

    def loss(values: dict[str, float]) -> float:
        drift = sum(math.log(value / getattr(start, name)) ** 2 for name, value in values.items())
        return sum(error**2 for error in _log_errors(changed(values), samples)) + _PRIOR_WEIGHT * drift

    values = {name: getattr(start, name) for name in fields}
    lowest = loss(values)
    for factor in _STEP_FACTORS:
        for _ in range(_MAX_SWEEPS):
            before = lowest
            for name in fields:
                for trial in (values | {name: values[name] * factor}, values | {name: values[name] / factor}):
                    if (trial_loss := loss(trial)) < lowest:
                        values, lowest = trial, trial_loss
            if lowest == before:
                break
    return changed({name: float(f"{value:.{_SIGNIFICANT_DIGITS}g}") for name, value in values.items()})
