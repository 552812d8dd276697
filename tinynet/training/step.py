"""`Step`: a training step with a loss function that the user writes, for loops that `fit` cannot express."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tinynet import ops
from tinynet._util.cache import Footprint, PlanCache
from tinynet._util.checks import check_int
from tinynet.backends.base import Data, NonFiniteError
from tinynet.backends.non_finite import DiagnosingExecutable
from tinynet.inference.input_checks import as_array, check_finite
from tinynet.inference.interface import is_model
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.ir.variable import Variable
from tinynet.layers.base import Layer
from tinynet.layers.network import user_layers_in
from tinynet.layers.tracing import Input, as_tensors, trace
from tinynet.training.formula import ConstantBinding, Formula
from tinynet.training.interrupts import deferred_ctrl_c
from tinynet.training.losses.base import LossCall, collected_loss_calls
from tinynet.training.optimizers import Optimizer, check_optimizer
from tinynet.training.reachable_state import ReachableState
from tinynet.training.row_groups import RowGroups, filled_up, row_counts
from tinynet.training.schedules import Plateau, schedule_key, spans_fit
from tinynet.training.train_step import TrainStepBuilder, TrainStepPlan, add_advice


class _StepPlan(TrainStepPlan):
    """The compiled step. It returns the mean loss and the function's other values; `single` means it has none.

    `inputs` maps each argument that is an array to its row group.
    """

    def __init__(
        self, step: "Step", inputs: dict[Tensor, int], results: Sequence[Tensor], single: bool, binding: ConstantBinding
    ) -> None:
        builder = TrainStepBuilder(results, step.update, step.optimizer)
        loss, *extras = binding.applied(builder.outputs)
        groups = RowGroups(inputs)
        outputs, self.row_groups = groups.rewrite([ops.mean(loss, batch=loss.batched), *extras])
        program = builder.program(
            [*inputs, *groups.weights], outputs[0], outputs, checked=1, random_state=step.model.training_random_state
        )
        super().__init__(DiagnosingExecutable(step.model.backend, program), builder)
        self.single, self.binding = single, binding
        self.batched = [y.batched for y in program.outputs]


class _ArgumentPlans:
    """The plans of a step for one list of sample shapes, in which None stands for a plain number.

    `row_groups` has the group of each array. All are 0 if the arrays have equally many rows.
    """

    def __init__(self, shapes: Sequence[Shape | None], row_groups: Sequence[int]) -> None:
        self.row_groups = row_groups
        self.arguments = [Variable("number", ()) if shape is None else Input(shape) for shape in shapes]
        self.numbers = [x for x in self.arguments if isinstance(x, Variable)]
        self._plans: PlanCache[_StepPlan] = PlanCache()
        self._latest: tuple[ReachableState, _StepPlan] | None = None
        # The positions of the arguments that the function passes to a `Loss` as targets, so that it can check them.
        self.scored_arguments: list[tuple[int, LossCall]] = []

    def footprint(self) -> Footprint:
        return self._plans.footprint()

    def release(self) -> None:
        self._plans.release()

    def plan(self, step: "Step") -> _StepPlan:
        """Return the plan for what the function computes now, tracing it only if something it reads has changed."""
        if self._latest and not self._latest[0].changed() and self._latest[1].is_valid():
            return self._latest[1]
        self._latest = None
        with collected_loss_calls() as calls:
            returned = trace(step.loss_function, self.arguments)
        self.scored_arguments = [(p, call) for p, x in enumerate(self.arguments) for call in calls if call.target is x]
        results, single = as_tensors(returned, "what the loss function returns"), isinstance(returned, Tensor)
        inputs = dict(zip((x for x in self.arguments if not isinstance(x, Variable)), self.row_groups, strict=True))
        formula = Formula(self.arguments, results)
        key = formula.structure, single, schedule_key(step.optimizer.schedule)

        def make(earlier: ConstantBinding | None = None) -> _StepPlan:
            return _StepPlan(step, inputs, results, single, ConstantBinding(formula, earlier))

        plan = self._plans.get(key, make, size=())
        if not (plan.is_valid() and plan.binding.update(formula)):
            self._plans.drop(key)
            plan = self._plans.get(key, partial(make, plan.binding), size=())
        self._latest = ReachableState(step.loss_function, step.optimizer.schedule, *user_layers_in(results)), plan
        return plan


def _only_step(result: Array) -> Array | float:
    """Return the one row of a result that has a row for each step, as a float if it is a single number."""
    return result[0] if result.ndim > 1 else float(result.item())


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


class Step:
    """One optimizer step that minimises the mean of `loss_function(*tensors)`.

    The function is traced for each set of sample shapes and then replayed, with new random numbers each time, until a
    Python value that it reads changes. Gradients flow through every model that it calls, but only the layers in
    `update` change. `tn.save_checkpoint` saves a loop of steps so that it can be resumed.

    Args:
        loss_function: A function of tensors, written with `tn.ops`, that gets one sample of each array passed to the
            step. It returns the loss, of any shape, or a tuple of the loss and other values to read.
        optimizer: The optimizer of the updated parameters.
        update: A model, or a list of models and layers. The first model provides the back end and the random state.
    """

    def __init__(
        self, loss_function: Callable[..., Any], optimizer: Optimizer, update: Layer | Sequence[Layer]
    ) -> None:
        if not callable(loss_function):
            raise TypeError(f"loss_function must be a function of tensors, not {loss_function!r}")
        self.loss_function, self.optimizer = loss_function, check_optimizer(optimizer)
        if spans_fit(optimizer.schedule) or isinstance(optimizer.schedule, Plateau):
            raise ValueError(f"{optimizer.schedule} follows the epochs of fit; give a Step a schedule with steps=")
        if optimizer.ema_decay is not None:
            raise ValueError(
                "ema_decay is for fit; in a loop of steps, keep average = copy.deepcopy(net), and call "
                "average.copy_from(net, rate=1 - decay) after each step"
            )
        self.update = tuple(update) if isinstance(update, list | tuple) else (update,)
        models = [item for item in self.update if is_model(item)]
        if not models or not all(isinstance(item, Layer) for item in self.update):
            raise TypeError(f"update must list at least one model, and otherwise only layers, not {update!r}")
        self.model = models[0]
        self._by_arguments: PlanCache[_ArgumentPlans] = PlanCache()
        self.last_batch_size = 0  # It affects running statistics, so a checkpoint holds it.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_by_arguments"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _by_arguments=PlanCache())

    def __call__(self, *arrays: Any, samples: int | None = None) -> Any:
        """Take one step on all the samples, and return the loss as a float, or a tuple like the function's.

        Args:
            *arrays: For each argument of the function, an array of shape (N, ...) or one number for all samples. If
                the arrays differ in N, the loss must be a sum of terms, each of which is averaged over its own rows.
            samples: The batch size N, if and only if no array gives it.
        """
        plan, inputs, counts = self._prepare(arrays, samples)
        count = counts[0]
        data = Data(filled_up(inputs, counts) if len(counts) > 1 else inputs, count)
        results = zip(self._run(plan, data, count, np.arange(count)), plan.batched, plan.row_groups, strict=True)
        values = [y[: counts[group]] if batched else _only_step(y) for y, batched, group in results]
        return values[0] if plan.single else tuple(values)

    def run(self, *arrays: Any, batch_size: int, order: Any = None, samples: int | None = None) -> Any:
        """Take a step for each batch, with no Python between the steps.

        Each result has a row for each step or, if it has a value for each sample, a row for each sample in `order`.

        Args:
            *arrays: For each argument of the function, an array of shape (N, ...) or one number for all samples.
            batch_size: The number of samples in a step. The last batch may be smaller.
            order: The row numbers to train on, in order. By default they are 0 to N − 1.
            samples: The number of samples N, if and only if no array gives it.
        """
        batch_size = check_int(batch_size, "batch_size")
        plan, given, (count, *other_counts) = self._prepare(arrays, samples)
        if other_counts:
            raise ValueError(
                f"run cuts all arrays into the same batches, so they need the same number of samples, not "
                f"{[len(array) for array in given]}; call the step itself for arrays of different lengths"
            )
        rows = np.arange(count) if order is None else as_array(order, "order")
        if rows.dtype.kind not in "iu" or rows.ndim != 1 or not len(rows) or rows.min() < 0 or rows.max() >= count:
            raise ValueError(f"order must list sample numbers from 0 to {count - 1}")
        data = self.model.backend.stage(given, count)
        results = self._run(plan, data, min(batch_size, len(rows)), np.ascontiguousarray(rows, np.int64))
        return results[0] if plan.single else tuple(results)

    def _prepare(self, values: Sequence[Any], samples: int | None) -> tuple[_StepPlan, list[Array], list[int]]:
        """Check the arguments and load the plain numbers. Return the plan, the arrays and their `row_counts`."""
        arrays: list[Array] = []
        numbers: list[Array] = []
        shapes: list[Shape | None] = []
        for position, value in enumerate(values, 1):
            number = _is_number(value)
            array = as_array(np.reshape(value, 1) if number else value, f"argument {position}")
            check_finite(array, f"argument {position}")
            (numbers if number else arrays).append(array)
            shapes.append(None if number else array.shape[1:])
        if bool(arrays) == (samples is not None):
            raise TypeError("a step takes either arrays, which count its samples, or, without any, samples=")
        counts = [check_int(n, "the number of samples") for n in (row_counts(arrays) if arrays else (samples,))]
        groups = tuple([counts.index(len(array)) for array in arrays])
        trainable = [layer.trainable for layer in self.update]
        key = self.model.backend, self.loss_function, self.optimizer.storage, tuple(shapes), groups, *trainable
        plans = self._by_arguments.get(key, lambda: _ArgumentPlans(shapes, groups), tuple(shapes))
        for variable, array in zip(plans.numbers, numbers, strict=True):
            variable.value = array[0]
        plan = plans.plan(self)
        for position, (loss, output, _) in plans.scored_arguments:
            if shapes[position] is not None:
                loss.targets(values[position], output, f"argument {position + 1}")
        return plan, arrays, counts

    def _run(self, plan: _StepPlan, data: Data, batch_size: int, order: Array) -> list[Array]:
        # In a loop of single steps, only the previous step's size shows that this one is the short end of an epoch.
        is_single_step = len(order) <= batch_size
        plan.set_full_batch_size(max(batch_size, self.last_batch_size) if is_single_step else batch_size)
        self.last_batch_size = batch_size
        try:
            with deferred_ctrl_c():
                slices = [results for _, results in plan.slices(data, batch_size, order)]
        except NonFiniteError as error:
            add_advice(error, error.step + 1, "this call")
            raise
        return slices[0] if len(slices) == 1 else [np.concatenate(parts) for parts in zip(*slices, strict=True)]
