"""Training steps of the user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinynet import checks, ops
from tinynet.backends.base import Data
from tinynet.cache import Cache
from tinynet.graph.tensor import Array, Shape, Tensor
from tinynet.layers.base import Input, Layer, as_tensors, trace
from tinynet.runner import Runner
from tinynet.samples import as_array, check_finite, common_length
from tinynet.training.descent import Descent, Plan, current_plan, explained
from tinynet.training.optimizers import Optimizer
from tinynet.training.pacing import whole_steps


class _StepPlan(Plan):
    def __init__(self, step: "Step", shapes: Sequence[Shape]) -> None:
        inputs = [Input(shape) for shape in shapes]
        returned = trace(step.loss_function, inputs)
        descent = Descent(as_tensors(returned, "what the loss function returns"), step.update, step.optimizer)
        loss, *extras = descent.outputs
        loss = ops.mean(loss, batch=loss.batched)
        program = descent.program(inputs, loss, [loss, *extras], 1, step.model.training_noise)
        super().__init__(step.model.backend.compile(program), descent)
        self.single = isinstance(returned, Tensor)
        self.batched = [y.batched for y in program.outputs]


class Step:
    """One step of `optimizer` that lowers the mean of `loss_function(*tensors)` by moving the models in `update`.

    The function is traced once for each set of sample shapes and then replayed, with new random numbers each time. It
    may return a tuple: the loss, then other values to read. Gradients flow through any model that it calls, but only
    those in `update` change. The first of them gives the back end and the seed.
    """

    def __init__(
        self, loss_function: Callable[..., Any], optimizer: Optimizer, update: Layer | Sequence[Layer]
    ) -> None:
        if not callable(loss_function):
            raise TypeError(f"loss_function must be a function of tensors, not {loss_function!r}")
        self.loss_function, self.optimizer = loss_function, optimizer
        self.update = tuple(update) if isinstance(update, list | tuple) else (update,)
        models = [item for item in self.update if isinstance(item, Runner)]
        if not models or not all(isinstance(item, Layer) for item in self.update):
            raise TypeError(f"update must list at least one model, and otherwise only layers, not {update!r}")
        self.model = models[0]
        self._plans: Cache[_StepPlan] = Cache()

    def __call__(self, *arrays: Any, samples: int | None = None) -> Any:
        """Take one step on all the samples; a function without arguments is told their number by `samples`.

        Returns the loss as a float, or a tuple like the function's.
        """
        plan, given, count = self._prepare(arrays, samples)
        results = self._run(plan, Data(given, count), count, np.arange(count))
        values = [
            y if batched else y[0] if y.ndim > 1 else y.item() for y, batched in zip(results, plan.batched, strict=True)
        ]
        return values[0] if plan.single else tuple(values)

    def run(self, *arrays: Any, batch_size: int, order: Any = None, samples: int | None = None) -> Any:
        """Take a step for each batch of the rows in `order` (by default all), with no Python between the steps.

        Each result has a row for each step or, if it has a value for each sample, for each of those.
        """
        batch_size = checks.whole(batch_size, "batch_size")
        plan, given, count = self._prepare(arrays, samples)
        rows = np.arange(count) if order is None else as_array(order, "order")
        if rows.dtype.kind not in "iu" or rows.ndim != 1 or not len(rows) or rows.min() < 0 or rows.max() >= count:
            raise ValueError(f"order must list sample numbers from 0 to {count - 1}")
        data = self.model.backend.stage(given, count)
        results = self._run(plan, data, min(batch_size, len(rows)), np.ascontiguousarray(rows, np.int64))
        return results[0] if plan.single else tuple(results)

    def _prepare(self, values: Sequence[Any], samples: int | None) -> tuple[_StepPlan, list[Array], int]:
        if bool(values) == (samples is not None):
            raise TypeError("a step takes either an array for each argument of its function or, without any, samples=")
        arrays = [as_array(value, f"argument {place}") for place, value in enumerate(values, 1)]
        count = checks.whole(common_length(arrays) if arrays else samples, "the number of samples")
        for place, array in enumerate(arrays, 1):
            check_finite(array, f"argument {place}")
        shapes = tuple([array.shape[1:] for array in arrays])
        key = self.model.backend, self.loss_function, self.optimizer, shapes, *(m.trainable for m in self.update)
        return current_plan(self._plans, key, lambda: _StepPlan(self, shapes)), arrays, count

    def _run(self, plan: Plan, data: Data, batch_size: int, order: Array) -> list[Array]:
        with whole_steps():
            parts = [results for _, results in explained(plan.slices(data, batch_size, order), 0, "this call")]
        return parts[0] if len(parts) == 1 else [np.concatenate(rows) for rows in zip(*parts, strict=True)]
