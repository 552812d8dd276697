"""Training steps of the user's own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tinynet import ops
from tinynet._util.cache import Footprint, PlanCache
from tinynet._util.checks import check_int
from tinynet.backends.base import Data
from tinynet.backends.non_finite import DiagnosingExecutable
from tinynet.inference.input_checks import as_array, check_finite, common_length
from tinynet.inference.interface import Model
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.ir.variable import Variable
from tinynet.layers.base import Layer
from tinynet.layers.tracing import Input, as_tensors, trace
from tinynet.training.formula import Binding, Formula
from tinynet.training.interrupts import whole_steps
from tinynet.training.optimizers import Optimizer, check_optimizer
from tinynet.training.own_layers import own_layers_in
from tinynet.training.reach import Reach
from tinynet.training.schedules import schedule_key
from tinynet.training.train_step import Plan, TrainStepBuilder, explained


class _StepPlan(Plan):
    def __init__(
        self, step: "Step", inputs: Sequence[Tensor], results: Sequence[Tensor], single: bool, binding: Binding
    ) -> None:
        descent = TrainStepBuilder(results, step.update, step.optimizer)
        loss, *extras = binding.applied(descent.outputs)
        loss = ops.mean(loss, batch=loss.batched)
        program = descent.program(inputs, loss, [loss, *extras], 1, step.model.training_random_state)
        super().__init__(DiagnosingExecutable(step.model.backend, program), descent)
        self.single, self.binding = single, binding
        self.batched = [y.batched for y in program.outputs]


class _Signature:
    """The plans of a step for one list of sample shapes, in which None stands for a plain number."""

    def __init__(self, shapes: Sequence[Shape | None]) -> None:
        self.arguments = [Variable("number", ()) if shape is None else Input(shape) for shape in shapes]
        self.numbers = [x for x in self.arguments if isinstance(x, Variable)]
        self._plans: PlanCache[_StepPlan] = PlanCache()
        self._latest: tuple[Reach, _StepPlan] | None = None

    def footprint(self) -> Footprint:
        return self._plans.footprint()

    def release(self) -> None:
        self._plans.release()

    def plan(self, step: "Step") -> _StepPlan:
        """The plan for what the function computes now."""
        if self._latest and not self._latest[0].changed() and self._latest[1].holds():
            return self._latest[1]
        self._latest = None
        returned = trace(step.loss_function, self.arguments)
        results, single = as_tensors(returned, "what the loss function returns"), isinstance(returned, Tensor)
        inputs = [x for x in self.arguments if not isinstance(x, Variable)]
        formula = Formula(self.arguments, results)
        key = formula.outline, single, schedule_key(step.optimizer.schedule)

        def make(earlier: Binding | None = None) -> _StepPlan:
            return _StepPlan(step, inputs, results, single, Binding(formula, earlier))

        plan = self._plans.get(key, make, size=())
        if not (plan.holds() and plan.binding.follow(formula)):
            self._plans.drop(key)
            plan = self._plans.get(key, partial(make, plan.binding), size=())
        self._latest = Reach(step.loss_function, step.optimizer.schedule, *own_layers_in(results)), plan
        return plan


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


class Step:
    """One step of `optimizer` that lowers the mean of `loss_function(*tensors)` by moving the models in `update`.

    The function is traced for each set of sample shapes and then replayed, with new random numbers each time, until a
    Python value that it reads changes. It may return a tuple: the loss, then other values to read. Gradients flow
    through any model that it calls, but only those in `update` change. The first gives the back end and the seed.
    """

    def __init__(
        self, loss_function: Callable[..., Any], optimizer: Optimizer, update: Layer | Sequence[Layer]
    ) -> None:
        if not callable(loss_function):
            raise TypeError(f"loss_function must be a function of tensors, not {loss_function!r}")
        self.loss_function, self.optimizer = loss_function, check_optimizer(optimizer)
        self.update = tuple(update) if isinstance(update, list | tuple) else (update,)
        models = [item for item in self.update if isinstance(item, Model)]
        if not models or not all(isinstance(item, Layer) for item in self.update):
            raise TypeError(f"update must list at least one model, and otherwise only layers, not {update!r}")
        self.model = models[0]
        self._signatures: PlanCache[_Signature] = PlanCache()
        self._last_batch_size = 0

    def __call__(self, *arrays: Any, samples: int | None = None) -> Any:
        """Take one step on all the samples; a function that takes no arrays is told their number by `samples`.

        A plain number is one value for all samples. Returns the loss as a float, or a tuple like the function's.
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
        batch_size = check_int(batch_size, "batch_size")
        plan, given, count = self._prepare(arrays, samples)
        rows = np.arange(count) if order is None else as_array(order, "order")
        if rows.dtype.kind not in "iu" or rows.ndim != 1 or not len(rows) or rows.min() < 0 or rows.max() >= count:
            raise ValueError(f"order must list sample numbers from 0 to {count - 1}")
        data = self.model.backend.stage(given, count)
        results = self._run(plan, data, min(batch_size, len(rows)), np.ascontiguousarray(rows, np.int64))
        return results[0] if plan.single else tuple(results)

    def _prepare(self, values: Sequence[Any], samples: int | None) -> tuple[_StepPlan, list[Array], int]:
        arrays: list[Array] = []
        numbers: list[Array] = []
        shapes: list[Shape | None] = []
        for place, value in enumerate(values, 1):
            number = _is_number(value)
            array = as_array(np.reshape(value, 1) if number else value, f"argument {place}")
            check_finite(array, f"argument {place}")
            (numbers if number else arrays).append(array)
            shapes.append(None if number else array.shape[1:])
        if bool(arrays) == (samples is not None):
            raise TypeError("a step takes either arrays, which count its samples, or, without any, samples=")
        count = check_int(common_length(arrays) if arrays else samples, "the number of samples")
        trainable = [layer.trainable for layer in self.update]
        key = self.model.backend, self.loss_function, self.optimizer.storage, tuple(shapes), *trainable
        signature = self._signatures.get(key, lambda: _Signature(shapes), tuple(shapes))
        for variable, array in zip(signature.numbers, numbers, strict=True):
            variable.value = array[0]
        return signature.plan(self), arrays, count

    def _run(self, plan: Plan, data: Data, batch_size: int, order: Array) -> list[Array]:
        # In a loop of single steps, only the step before shows that this one is the short end of an epoch.
        plan.expect(batch_size if len(order) > batch_size else max(batch_size, self._last_batch_size))
        self._last_batch_size = batch_size
        with whole_steps():
            parts = [results for _, results in explained(plan.slices(data, batch_size, order), 0, "this call")]
        return parts[0] if len(parts) == 1 else [np.concatenate(rows) for rows in zip(*parts, strict=True)]
