"""The training loop of `fit`: epochs, validation, callbacks and early stopping."""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tinynet.backends.base import NonFiniteError
from tinynet.ir.locks import VariableLock
from tinynet.ir.tensor import Array
from tinynet.ir.variable import Variable
from tinynet.layers.network import variables_in
from tinynet.training.batch_norms import read_until_larger_batch
from tinynet.training.data import DataSource
from tinynet.training.distributed import ProcessGroup
from tinynet.training.evaluation import MAX_CLASSES, Evaluator
from tinynet.training.examples import Examples
from tinynet.training.fit_plan import FitPlan
from tinynet.training.fit_planner import FitPlanner
from tinynet.training.history import History
from tinynet.training.interrupts import critical_section, deferred_ctrl_c
from tinynet.training.metrics import MetricAccumulator
from tinynet.training.monitor import Monitor
from tinynet.training.optimizers import Optimizer, restart_schedule, scheduled_steps
from tinynet.training.plateau import Plateau, count_epoch
from tinynet.training.progress import Progress
from tinynet.training.reachable_state import ReachableState
from tinynet.training.run import Callback, Run
from tinynet.training.schedule_check import ScheduleCheck
from tinynet.training.schedules import spans_fit
from tinynet.training.shuffling import BLOCK_ROWS, Shuffler
from tinynet.training.state import TrainingState
from tinynet.training.train_step import add_advice
from tinynet.training.weight_average import WeightAverage
from tinynet.training.weighting import MeanWeights, StreamStats

if TYPE_CHECKING:
    from tinynet.training.early_stopping import EarlyStopping, EarlyStopState


class CheckpointHooks(Protocol):
    """What the loop needs of `CheckpointWriter`, which documents each method."""

    def epochs_until_write(self) -> int: ...

    def remember_epoch_boundary(self) -> None: ...

    def epoch_ended(self, last: bool) -> None: ...

    def run_ended(self) -> None: ...


@dataclass(eq=False, repr=False)
class TrainingLoop:
    """One call of `fit`. Constructing it checks and compiles all that it can, and leaves the model unchanged."""

    source: DataSource
    validation: DataSource | None
    state: TrainingState
    optimizer: Optimizer
    group: ProcessGroup
    epochs: int
    batch_size: int
    shuffle: bool
    on_batch: Callback | None
    on_epoch: Callback | None
    early_stopping: EarlyStopping | None

    def __post_init__(self) -> None:
        self.model = self.source.model
        self.history_names = self.source.objective.history_names(validated=self.validation is not None)
        self.history = History({name: [] for name in self.history_names})
        schedule = self.optimizer.schedule
        if schedule is not None:
            self.history["lr"] = []
        self.run = Run(self.model, self.optimizer, self.history, self.group.rank)
        self._has_scores = self.source.objective.has_scores
        self.early_stop = self._early_stop_state()
        self._plateau = (schedule, self._monitor(schedule)) if isinstance(schedule, Plateau) else None
        self._acts_between_epochs = bool(self.on_batch or self.on_epoch or self._plateau or self.group.size > 1)
        self.schedule_length = self._schedule_length()
        self._average = None if self.optimizer.ema_decay is None else WeightAverage(self.optimizer)
        self.best_values: dict[Variable, Array] = {}  # After the best epoch, if early stopping restores it.
        # Whether Python runs between single steps. With MPI, it is set on all ranks if any has the callback.
        self.stepwise = self.on_batch is not None
        self.loss_shapes: Any = None  # The shapes of each output and its target, in the first examples.
        self._planner = FitPlanner(self.source, self.state, self.optimizer, self.group)
        self._shuffler = Shuffler()
        self._schedule_check: ScheduleCheck | None = None
        self._progress: Progress | None = None
        self._writable_by_on_batch = self._sources_reachable_from(self.on_batch)
        self._writable_by_on_epoch = self._sources_reachable_from(self.on_epoch)
        self._check_sources()
        if dataset := self.source.dataset:
            self._plan(dataset).set_full_batch_size(min(self.batch_size, dataset.count), self.group.size)
        self.stream_stats = self.state.stream_stats.continued_for(self.source)
        self._mean_weights = MeanWeights(self.source, self.state.weight_summers, self.stream_stats)
        if self.validation:  # This refuses validation data in which nothing counts now, rather than after an epoch.
            MeanWeights(self.validation, self.state.weight_summers, StreamStats())

    def _monitor(self, rule: EarlyStopping | Plateau) -> Monitor:
        may_record = bool(self.on_batch or self.on_epoch or self.group.rank)  # Rank 0's records hold for all.
        return Monitor.of(rule.monitor, rule.maximize, self.source.objective, list(self.history), may_record=may_record)

    def _early_stop_state(self) -> EarlyStopState | None:
        if (rule := self.early_stopping) is None:
            return None
        from tinynet.training.early_stopping import EarlyStopping, EarlyStopState

        if not isinstance(rule, EarlyStopping):
            raise TypeError(f"early_stopping must be like tn.EarlyStopping(patience=5), not {rule!r}")
        return EarlyStopState(rule, self._monitor(rule), self.history)

    def _schedule_length(self) -> int | None:
        """Return the number of steps in the run, if the schedule takes its length from that."""
        if not spans_fit(schedule := self.optimizer.schedule):
            return None
        if (batches := self.source.batches(self.batch_size)) is None:
            raise ValueError(f"the stream has no length for {schedule} to take; give the schedule steps=")
        try:
            return dataclasses.replace(schedule, steps=self.epochs * batches).steps
        except ValueError as error:
            raise ValueError(f"{schedule} does not fit into {self.epochs} epochs of {batches} steps: {error}") from None

    def recorded(self) -> dict[str, list[float]]:
        """Return the part of the history that is not losses and metrics: the rate, and what callbacks recorded."""
        return {name: values for name, values in self.history.items() if name not in self.history_names}

    def _check_sources(self) -> None:
        for source in filter(None, (self.source, self.validation)):
            if self.epochs > 1:
                source.check_repeatable()
            if self.group.size > 1 and not source.dataset:
                raise ValueError("with comm, the data must be arrays (memory-mapped ones will do), not a stream")
        if self.validation and self.validation.dataset:
            plan = Evaluator(self.validation, self.state.evaluation_plans, self.group).plan(self.validation.dataset)
            if any(spec.measures_iou and spec.suffix not in plan.confusions for spec in self.source.objective):
                raise ValueError(f'the metric "iou" takes up to {MAX_CLASSES} classes')

    def check_schedule(self, steps_taken: int | None = None, epochs_done: int = 0) -> None:
        """Refuse a run that outlasts the learning-rate schedule. A resumed run passes how far it has come."""
        if (schedule := self.optimizer.schedule) and not (self.schedule_length or self._plateau):
            if steps_taken is None:
                steps_taken = scheduled_steps(self.optimizer.state([]))
            batches = self.source.batches(self.batch_size)
            self._schedule_check = ScheduleCheck(schedule, steps_taken, epochs_done, self.epochs, batches)
            self._schedule_check.check_run(may_stop_early=self.early_stop is not None)

    def train(self, show_progress: bool, checkpoint: CheckpointHooks | None) -> History:
        """Run the remaining epochs. However that ends, the model gets its best values if early stopping kept them."""
        self.state.history, self.state.stream_stats = self.history, self.stream_stats
        self.run.epoch = self.history.epochs
        if self.run.epoch and self.history.get("lr") == []:  # Checkpoints of version 0.1.0 have no rates.
            self.history._record("lr", self.run.epoch, math.nan)
        if self.source.labels.names is not self.model.classes:
            self.model.classes = self.source.labels.names
        if self.schedule_length and not self.run.epoch:
            restart_schedule(self.optimizer, self.schedule_length)
        if self.early_stop:
            self.early_stop.update()
        # A resumed run may end without finishing another epoch, on weights other than those it must resume from.
        may_end_on_other_weights = bool(self.best_values) if self._is_over() else self.stepwise
        if checkpoint and may_end_on_other_weights:
            checkpoint.remember_epoch_boundary()
        # A program without a console, such as one that pythonw runs, has no stderr to show progress on.
        if show_progress and not self.group.rank and sys.stderr is not None:
            batches = self.source.batches(self.batch_size)
            self._progress = Progress(self.model.backend.description, self.run.epoch, self.epochs, batches)
        try:
            with deferred_ctrl_c():
                self._run_epochs(checkpoint)
        finally:
            self._shuffler.close()
            if self._average:
                self._average.after_steps()
            self._restore_best_values()
            if self._progress:
                self._progress.close()
        if checkpoint:
            checkpoint.run_ended()
        return self.history

    def _run_epochs(self, checkpoint: CheckpointHooks | None) -> None:
        may_merge = self._may_merge_epochs()
        while not self._is_over():
            merged = self._epochs_to_merge(checkpoint) if may_merge else 1
            if merged > 1:
                self._run_merged_epochs(merged)
                complete = True
            else:
                complete = self._run_epoch()
            if checkpoint and complete:
                checkpoint.epoch_ended(self._is_over())

    def _is_over(self) -> bool:
        run = self.run
        return run.stopping or run.epoch >= self.epochs or bool(self.early_stop and self.early_stop.out_of_patience)

    def _restore_best_values(self) -> None:
        if self.best_values:
            with VariableLock(self.best_values.keys(), self.best_values.keys()):
                for variable, value in self.best_values.items():
                    variable.value = value

    # One epoch at a time

    def _run_epoch(self) -> bool:
        """Train, validate and record one epoch, then call `on_epoch`. Return False if `on_batch` cut it short."""
        run, accumulator = self.run, MetricAccumulator()
        run.epoch += 1
        run.batch = 0
        if self._schedule_check:
            self._schedule_check.check_epoch(run.epoch)
        for examples in self._epoch_examples():
            if not self.source.dataset:
                self._notice_changes()  # The stream's own code has just run.
            if not self._train_on(examples, accumulator):
                complete = run.batch == self.source.batches(self.batch_size)
                break
        else:
            complete = True
            self._count_epoch(accumulator)
        values = accumulator.means()
        self._record(values | accumulator.scores(self.group) if self._has_scores else values)
        if self._acts_between_epochs:
            if self._progress and self.on_epoch:
                self._progress.make_room()
            self._call(self.on_epoch)
            self._follow_monitors()
            self._read_again(self._writable_by_on_epoch)
        return complete

    def _follow_monitors(self) -> None:
        """Apply the rules that must wait for `on_epoch`, since it may record what they monitor."""
        if self.group.size > 1:
            self.history.update(self.group.broadcast(self.recorded()))
        if self.early_stop and self.early_stop.monitor.recorded:
            self._update_early_stop(self.early_stop)
        if self._plateau:
            schedule, monitor = self._plateau
            count_epoch(schedule, self.optimizer, *monitor.values(self.history, self.run.epoch - 1))

    def _update_early_stop(self, early_stop: EarlyStopState) -> None:
        if early_stop.update() and early_stop.rule.restore_best:
            self.best_values = {variable: variable.value for variable in variables_in(self.model.outputs)}

    def _epoch_examples(self) -> Iterable[Examples]:
        """Return what one epoch trains on: the whole data set at once, or the batches of a stream."""
        if self.source.dataset:
            return [self.source.dataset]
        if self.source.is_batch_list and self.run.epoch > 1 and (self.on_batch or self.on_epoch):
            self._mean_weights.measure()  # A callback may have changed the list.
        batches = iter(self.source)
        first = next(batches)
        if first.count > 1 or self.stream_stats.largest_batch > 1 or not self._plan(first).needs_two_samples:
            return itertools.chain([first], batches)
        # Batch norm accepts a single sample only as a short batch, so find out now whether a larger one follows.
        read_ahead = read_until_larger_batch(first, batches)
        self.stream_stats.largest_batch = read_ahead[-1].count
        return itertools.chain(read_ahead, batches)

    def _train_on(self, examples: Examples, accumulator: MetricAccumulator) -> bool:
        """Take a step for each batch of the examples. Return False if `on_batch` has stopped the run."""
        if self.source.dataset:
            batch_size, order = min(self.batch_size, examples.count), examples.ordered(self._next_orders(examples, 1))
            self.state.epochs += 1
        else:
            batch_size, order = examples.count, np.arange(examples.count)
        mean_weights = self._begin_examples(examples, batch_size)
        if self.stepwise:
            return self._train_stepwise(examples, batch_size, order, mean_weights, accumulator)
        plan, batches_before = self._prepared_plan(examples, mean_weights), self.run.batch
        try:
            for samples, results in plan.slices(self.source.data(examples), batch_size, order):
                self._count_steps(plan, samples, results, accumulator)
        except NonFiniteError as error:
            add_advice(error, batches_before + error.step + 1, f"epoch {self.run.epoch}")
            raise
        return True

    def _train_stepwise(
        self,
        examples: Examples,
        batch_size: int,
        order: Array,
        mean_weights: list[float],
        accumulator: MetricAccumulator,
    ) -> bool:
        """Take one step at a time. The plan and the data are looked up for each, as `on_batch` may change either."""
        run, source = self.run, self.source
        reread_rows = source in self._writable_by_on_batch
        for start in range(0, len(order), batch_size):
            plan, rows = self._prepared_plan(examples, mean_weights), order[start : start + batch_size]
            if reread_rows:
                # A short batch is filled up, or it would get a plan of its own, whose sums are rounded differently.
                filled = np.resize(rows, batch_size)
                data = source.current_rows(filled, f" in batch {run.batch + 1} of epoch {run.epoch}")
                rows = np.arange(len(rows))
            else:
                data = source.data(examples)
            try:
                results = plan.run_untimed(data, batch_size, rows)
            except NonFiniteError as error:
                add_advice(error, run.batch + 1, f"epoch {run.epoch}")
                raise
            self._count_steps(plan, len(rows), results, accumulator)
            run._batch_results = plan.metrics, len(rows), results
            self._call(self.on_batch)
            if run.stopping:
                return False
        return True

    # Several short epochs in one call, so that a device need not wait for Python between them

    def _may_merge_epochs(self) -> bool:
        """Return whether the epochs consist of full batches, and need none of the user's code or data in between."""
        dataset = self.source.dataset
        if not dataset or not self.model.backend.keeps_partial_results:
            return False
        if self._acts_between_epochs or self.validation or self.early_stop:
            return False
        if self._has_scores:  # Their results have a row for each sample, not for each step.
            return False
        return dataset.count % min(self.batch_size, dataset.count) == 0

    def _epochs_to_merge(self, checkpoint: CheckpointHooks | None) -> int:
        """Return how many epochs fit into one time slice and end no later than the next output is due."""
        dataset = self.source.dataset
        assert dataset
        batch_size = min(self.batch_size, dataset.count)
        rows = min(BLOCK_ROWS, self._plan(dataset).steps_per_slice(batch_size) * batch_size)
        limits = [rows // dataset.count, self.epochs - self.run.epoch]
        if checkpoint:
            limits.append(checkpoint.epochs_until_write())
        if self._progress:
            limits.append(self._progress.epochs_until_line(self.run.epoch))
        return min(limits)

    def _run_merged_epochs(self, max_epochs: int) -> None:
        """Train up to `max_epochs` epochs in one call to the back end, and record each as if it had run alone."""
        dataset = self.source.dataset
        assert dataset
        batch_size = min(self.batch_size, dataset.count)
        steps_per_epoch = dataset.count // batch_size
        order = self._next_orders(dataset, max_epochs)
        plan = self._prepared_plan(dataset, self._begin_examples(dataset, batch_size))
        data = self.source.data(dataset)

        def record(epochs: int, results: Sequence[Array]) -> None:
            for first_step in range(0, epochs * steps_per_epoch, steps_per_epoch):
                self.state.epochs += 1
                self.run.epoch += 1
                self.run.batch = 0
                accumulator = MetricAccumulator()
                epoch_results = [result[first_step : first_step + steps_per_epoch] for result in results]
                self._count_steps(plan, dataset.count, epoch_results, accumulator)
                self._count_epoch(accumulator)
                self._record(accumulator.means())

        with critical_section:  # Ctrl-C must not come between training the epochs and counting them.
            try:
                results = plan.run_slice(data, batch_size, order)
            except NonFiniteError as error:
                finished, error.step = divmod(error.step, steps_per_epoch)
                record(finished, error.results)
                self.state.epochs += 1  # The failed epoch has used up its order too.
                add_advice(error, error.step + 1, f"epoch {self.run.epoch + 1}")
                raise
            record(len(order) // dataset.count, results)

    # Shared by both ways of running epochs

    def _next_orders(self, dataset: Examples, max_epochs: int) -> Array:
        """Return the rows of the next epoch, followed by those of up to `max_epochs - 1` more."""
        if not self.shuffle:
            rows = np.arange(dataset.count)
            return rows if max_epochs == 1 else np.tile(rows, max_epochs)

        def stage_data() -> None:
            """Upload the data set to the device, the first time, while other threads draw the orders."""
            if not self.stepwise:
                self.source.data(dataset)

        return self._shuffler.orders(
            self.model.seed,
            self.state.epochs,
            dataset.count,
            max_epochs=max_epochs,
            epochs_left=self.epochs - self.history.epochs,
            host_is_idle=not self.model.backend.uses_host_cores,
            meanwhile=stage_data,
        )

    def _begin_examples(self, examples: Examples, batch_size: int) -> list[float]:
        """Note that these examples are trained on next, and return the mean weight of each loss for them."""
        self.stream_stats.largest_batch = max(self.stream_stats.largest_batch, batch_size)
        return self._mean_weights.for_next(examples)

    def _plan(self, examples: Examples) -> FitPlan:
        plan = self._planner.plan(examples)
        if self.loss_shapes is None:
            pairs = zip(examples.outputs, examples.layout.targets, strict=True)
            self.loss_shapes = [(output.shape, target_shape) for output, target_shape in pairs]
        return plan

    def _prepared_plan(self, examples: Examples, mean_weights: list[float]) -> FitPlan:
        """Return the plan for these examples, with every variable that Python sets ready for its next steps."""
        plan = self._plan(examples)
        plan.set_full_batch_size(self.stream_stats.largest_batch, self.group.size)
        plan.mean_weights.set(mean_weights)
        if self._average:
            self._average.before_steps(plan.writes)
        return plan

    def _count_steps(self, plan: FitPlan, samples: int, results: list[Array], accumulator: MetricAccumulator) -> None:
        steps = len(results[0])
        accumulator.add(plan.metrics, samples, results, plan.scores)
        self.run.batch += steps
        if self._progress:
            self._progress.advance(self.run.epoch, steps, samples, accumulator)

    def _count_epoch(self, accumulator: MetricAccumulator) -> None:
        if self._schedule_check:
            self._schedule_check.count_epoch(self.run.batch)
        accumulator.check_counted(f"epoch {self.run.epoch}")

    def _record(self, values: dict[str, float]) -> None:
        """Validate the epoch that has just been trained, and add it to the history and the progress display."""
        if self._writable_by_on_batch:
            self._read_again(self._writable_by_on_batch)
        if self.group.size > 1:
            self._copy_values_from_first_rank()
        if self._average:
            self._average.after_steps()
        if self.validation:
            evaluator = Evaluator(self.validation, self.state.evaluation_plans, self.group)
            result = evaluator(training_batch_size=self.batch_size if self.validation.dataset else None)
            values |= {f"val_{name}": value for name, value in ({"loss": result.loss} | result.metrics).items()}
        for name, value in values.items():
            self.history[name].append(value)
        self.run._batch_results = None
        if self.early_stop and not self.early_stop.monitor.recorded:
            self._update_early_stop(self.early_stop)
        if self._progress:
            self._progress.finish_epoch(self.run.epoch, values, self._is_over())

    def _copy_values_from_first_rank(self) -> None:
        """Keep the ranks identical, although processors of different kinds may round the same update differently."""
        variables = variables_in(self.model.outputs)
        if self._average:
            variables += self._average.averages(variables)
        values = self.group.broadcast([variable.host() for variable in variables])
        for variable, value in zip(variables, values, strict=True):
            variable.value = value

    # Callbacks, and what they may change

    def _call(self, callback: Callback | None) -> None:
        """Run a callback. With MPI, any rank's `stop()` then holds for all, as does rank 0's learning rate."""
        if callback:
            callback(self.run)
            self._notice_changes()
        if self.group.size > 1:
            stop_requests, rates = zip(*self.group.all_gather((self.run.stopping, self.optimizer.lr)), strict=True)
            self.run.stopping = any(stop_requests)
            if self.optimizer.lr != rates[0]:
                self.optimizer.lr = rates[0]

    def _notice_changes(self) -> None:
        if self._planner.notice_changes() and self.validation:
            self.validation.use_objective_of(self.source)

    def _sources_reachable_from(self, callback: Callback | None) -> list[DataSource]:
        """Return the sources whose arrays a callback could write to."""
        if callback is None:
            return []
        reachable = ReachableState(callback)
        sources = [source for source in (self.source, self.validation) if source and source.dataset]
        return [source for source in sources if reachable.includes(source.mutable_objects())]

    def _read_again(self, sources: Sequence[DataSource]) -> None:
        """Check these sources' arrays anew, since a callback may have written to them."""
        for source in sources:
            source.read()
            if self.validation and source is self.source:
                self.validation.use_objective_of(source)
