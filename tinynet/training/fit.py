"""The training loop."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from tinynet._util.cache import PlanCache
from tinynet.inference.interface import SHUFFLE_STREAM, Model
from tinynet.ir.locks import VariableLock
from tinynet.ir.tensor import Array
from tinynet.ir.variable import Variable
from tinynet.layers.network import variables_in
from tinynet.training.batch_norms import with_a_larger_batch
from tinynet.training.data import Examples, Source
from tinynet.training.distributed import ProcessGroup
from tinynet.training.early_stopping import EarlyStopping, EarlyStopState
from tinynet.training.evaluation import MAX_CLASSES, EvaluationPlan, Evaluator
from tinynet.training.fit_plan import FitPlan
from tinynet.training.formula import own_code
from tinynet.training.history import History
from tinynet.training.interrupts import whole_steps
from tinynet.training.metrics import Metric, MetricAccumulator
from tinynet.training.optimizers import Adam, Optimizer, scheduled_steps
from tinynet.training.own_layers import OwnLayers
from tinynet.training.plan_store import PlanStore
from tinynet.training.progress import Progress
from tinynet.training.reach import Reach
from tinynet.training.schedule_check import ScheduleCheck
from tinynet.training.schedules import is_own, schedule_key
from tinynet.training.train_step import current_plan, explained
from tinynet.training.weighting import MeanWeights, Seen, Weighing

Callback: TypeAlias = Callable[["Run"], object]


class Keeping(Protocol):
    """What a run tells its checkpoint."""

    def mark(self) -> None: ...

    def epoch_ended(self, last: bool) -> None: ...

    def run_ended(self) -> None: ...


@dataclass(eq=False, repr=False)
class TrainingState:
    """What a model keeps from one `fit` to the next."""

    history: History = field(default_factory=History)
    optimizer: Optimizer = field(default_factory=Adam)  # for fits that name none
    epochs: int = 0  # begun so far; the next one's order follows from this and the seed
    fits: PlanStore[FitPlan] = field(default_factory=PlanStore)
    evaluations: PlanCache[EvaluationPlan] = field(default_factory=PlanCache)
    weighings: PlanCache[Weighing] = field(default_factory=PlanCache)
    seen: Seen = field(default_factory=Seen)  # of the latest stream
    files: dict[str, object] = field(default_factory=dict)  # the checkpoints that are this model's own
    own_layers: OwnLayers = field(default_factory=OwnLayers)

    def drop_stale_plans(self, net: Model) -> None:
        if self.own_layers.changed(net):
            net.forget_inferences()
            self.fits = PlanStore()
            self.evaluations = PlanCache()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"files": {}}  # a copy's runs are other runs


class Run:
    """A `fit` that is under way, as callbacks see it.

    `epoch` and `batch` count from 1 and name the latest ones; `history` holds the finished epochs. `rank` is 0 without
    MPI.
    """

    def __init__(self, model: Model, optimizer: Optimizer, history: History, rank: int) -> None:
        self.model, self.optimizer, self.history, self.rank = model, optimizer, history, rank
        self.epoch = self.batch = 0
        self.stopping = False
        self._batch: tuple[Sequence[Metric], int, list[Array]] | None = None

    @property
    def loss(self) -> float:
        """That of the batch or the epoch that has just ended."""
        if self._batch is None:
            return self.history["loss"][-1]
        tally = MetricAccumulator()
        tally.add(*self._batch)
        return tally.means()["loss"]

    def stop(self) -> None:
        """End the run after this callback. An epoch that is cut short is still validated and recorded."""
        self.stopping = True


@dataclass(eq=False, repr=False)
class TrainingLoop:
    """One `fit`. Making it checks and compiles what it can, and changes nothing."""

    source: Source
    validation: Source | None
    memory: TrainingState
    optimizer: Optimizer
    team: ProcessGroup
    epochs: int
    batch_size: int
    shuffle: bool
    on_batch: Callback | None
    on_epoch: Callback | None
    early_stopping: EarlyStopping | None

    def __post_init__(self) -> None:
        self.net = self.source.net
        self.history = History({name: [] for name in self._columns()})
        self.run = Run(self.net, self.optimizer, self.history, self.team.rank)
        self.watch = None if self.early_stopping is None else EarlyStopState(self.early_stopping, self.history)
        self.best: dict[Variable, Array] = {}  # the values after the best epoch
        self.stepwise = self.on_batch is not None
        self.shapes: Any = None  # of each output and its target, in the first examples
        self._schedule_check: ScheduleCheck | None = None
        self._schedule = schedule_key(self.optimizer.schedule)
        self._own_code = self._users_formulas()
        self._reach: Reach | None = None  # what that code reads, once other code of the user's may have run
        self._version = object()  # replaced when that changes
        self._refilled_by_batch, self._refilled_by_epoch = map(self._reached_by, (self.on_batch, self.on_epoch))
        for source in filter(None, (self.source, self.validation)):
            if self.epochs > 1:
                source.check_repeatable()
            if self.team.size > 1 and not source.whole:
                raise ValueError("with comm, the data must be arrays (memory-mapped ones will do), not a stream")
        if self.validation and self.validation.whole:
            counted = Evaluator(self.validation, self.memory.evaluations, self.team).plan(self.validation.whole).cells
            if any("iou" in goal.metrics and goal.suffix not in counted for goal in self.source.objective):
                raise ValueError(f'the metric "iou" takes up to {MAX_CLASSES} classes')
        if self.source.whole:
            self._plan(self.source.whole).expect(min(self.batch_size, self.source.whole.count), self.team.size)
        self.seen = self.memory.seen.carried_on(self.source)
        self._mean_weights = MeanWeights(self.source, self.memory.weighings, self.seen)
        if self.validation:  # to refuse it now, if nothing in it counts
            MeanWeights(self.validation, self.memory.weighings, Seen())

    def _columns(self) -> list[str]:
        goals = self.source.objective
        names = list(dict.fromkeys(["loss", *(n + goal.suffix for goal in goals for n in ("loss", *goal.metrics))]))
        whole_set = ["iou" + goal.suffix for goal in goals if "iou" in goal.metrics]
        if whole_set and not self.validation:
            raise ValueError('the metric "iou" is measured on validation data alone; pass validation=')
        return [n for n in names if n not in whole_set] + [f"val_{n}" for n in names if self.validation]

    def _users_formulas(self) -> list[object]:
        losses = [loss for goal in self.source.objective for loss in (goal.loss, *goal.metrics.values())]
        code = [item for item in map(own_code, losses) if item is not None]
        return [*code, self.optimizer.schedule] if is_own(self.optimizer.schedule) else code

    def _reached_by(self, callback: Callback | None) -> list[Source]:
        """The sources whose arrays a callback could write to."""
        if callback is None:
            return []
        reach = Reach(callback)
        return [s for s in (self.source, self.validation) if s and s.whole and reach.includes(s.holders())]

    def _read_again(self, sources: Sequence[Source]) -> None:
        for source in sources:
            source.read()
            if self.validation and source is self.source:
                self.validation.follow(source)

    def _notice_changes(self) -> None:
        """Called whenever a callback or a stream has run, which may have changed what the user's formulas read."""
        self.memory.drop_stale_plans(self.net)
        if self._own_code and (self._reach is None or self._reach.changed()):
            self._reach, self._version = Reach(*self._own_code), object()
            self._schedule = schedule_key(self.optimizer.schedule)
            if self.validation:
                self.validation.follow(self.source)

    def _plan(self, examples: Examples) -> FitPlan:
        source, team, plans = self.source, self.team, self.memory.fits.plans_for(self.optimizer)
        shared = team.size > 1 and id(team.comm)
        key = source.key(examples), bool(self._own_code), self._schedule, self.net.trainable, shared
        size = examples.layout.inputs
        plan = current_plan(plans, key, lambda: FitPlan(source, examples, self.optimizer, team), size)
        if self._own_code and plan.followed is not self._version:
            if not plan.follow(source.objective):
                earlier = plan.binding
                plans.drop(key)
                plan = plans.get(key, lambda: FitPlan(source, examples, self.optimizer, team, earlier), size)
            plan.followed = self._version
        if self.shapes is None:
            self.shapes = [(y.shape, shape) for y, shape in zip(examples.outputs, examples.layout.targets, strict=True)]
        return plan

    def check_schedule(self, steps: int | None = None, done: int = 0) -> None:
        """Refuse a run that the schedule would not last. A resumed one has taken `steps` in `done` epochs."""
        if schedule := self.optimizer.schedule:
            steps = scheduled_steps(self.optimizer.state([])) if steps is None else steps
            self._schedule_check = ScheduleCheck(
                schedule, steps, done, self.epochs, self.source.batches(self.batch_size)
            )
            self._schedule_check.check_run(may_stop_early=self.watch is not None)

    def train(self, show: bool, keeper: Keeping | None) -> History:
        self.memory.history, self.memory.seen = self.history, self.seen
        self.run.epoch, progress = self.history.epochs, None
        if self.watch:
            self.watch.catch_up()
        if keeper and (self.best if self._over() else self.stepwise):
            keeper.mark()
        if show and not self.team.rank:
            batches = self.source.batches(self.batch_size)
            progress = Progress(self.net.backend.description, self.run.epoch, self.epochs, batches)
        try:
            with whole_steps():
                while not self._over():
                    self.run.epoch += 1
                    values, whole = self._epoch(progress)
                    self._record(values)
                    if progress:
                        progress.finish_epoch(self.run.epoch, values, self._over())
                    self._call(self.on_epoch)
                    self._read_again(self._refilled_by_epoch)
                    if keeper and whole:
                        keeper.epoch_ended(self._over())
        finally:
            with VariableLock(self.best.keys(), self.best.keys()):
                for variable, value in self.best.items():
                    variable.value = value
            if progress:
                progress.close()
        if keeper:
            keeper.run_ended()
        return self.history

    def _over(self) -> bool:
        return self.run.stopping or self.run.epoch >= self.epochs or bool(self.watch and self.watch.exhausted)

    def _order(self, examples: Examples) -> Array:
        if examples is self.source.whole:
            self.memory.epochs += 1
            if self.shuffle:
                return np.random.default_rng((self.net.seed, SHUFFLE_STREAM, self.memory.epochs - 1)).permutation(
                    examples.count
                )
        return np.arange(examples.count)

    def _slices(self, examples: Examples) -> Iterator[tuple[FitPlan, int, list[Array]]]:
        """Train on the examples. After each call of `on_batch`, the plan and the data are looked up again."""
        source, run, order = self.source, self.run, self._order(examples)
        batch_size = min(self.batch_size, examples.count) if source.whole else examples.count
        span = batch_size if self.stepwise else len(order)
        mean_weights = self._mean_weights.at(examples)
        self.seen.largest_batch = max(self.seen.largest_batch, batch_size)
        for start in range(0, len(order), span):
            plan, rows = self._plan(examples), order[start : start + span]
            plan.expect(self.seen.largest_batch, self.team.size)
            plan.mean_weights.set(mean_weights)
            if source in self._refilled_by_batch:
                data = source.current_rows(rows, f" in batch {run.batch + 1} of epoch {run.epoch}")
                rows = np.arange(len(rows))
            else:
                data = source.data(examples)
            for samples, results in explained(plan.slices(data, batch_size, rows), run.batch, f"epoch {run.epoch}"):
                yield plan, samples, results

    def _examples(self) -> Iterator[Examples]:
        """Those of one epoch."""
        if self.source.listed and self.run.epoch > 1 and (self.on_batch or self.on_epoch):
            self._mean_weights.measure()  # a callback may have changed the list
        batches = iter(self.source)
        first = next(batches)
        if first.count > 1 or self.seen.largest_batch > 1 or not self._plan(first).needs_two_samples:
            return itertools.chain([first], batches)
        held = with_a_larger_batch(first, batches)
        self.seen.largest_batch = held[-1].count
        return itertools.chain(held, batches)

    def _epoch(self, progress: Progress | None) -> tuple[dict[str, float], bool]:
        """The epoch's means, and whether it was not cut short."""
        run, tally = self.run, MetricAccumulator()
        run.batch = 0
        if self._schedule_check:
            self._schedule_check.check_epoch(run.epoch)
        for examples in self._examples():
            if not self.source.whole:
                self._notice_changes()
            for plan, samples, results in self._slices(examples):
                tally.add(plan.measures, samples, results)
                run.batch += len(results[0])
                if progress:
                    progress.advance(run.epoch, len(results[0]), samples, tally)
                if self.stepwise:
                    run._batch = plan.measures, samples, results
                    self._call(self.on_batch)
                    if run.stopping:
                        return tally.means(), run.batch == self.source.batches(self.batch_size)
        if self._schedule_check:
            self._schedule_check.count(run.batch)
        tally.check_counted(f"epoch {run.epoch}")
        return tally.means(), True

    def _record(self, values: dict[str, float]) -> None:
        self._read_again(self._refilled_by_batch)
        if self.team.size > 1:  # machines of different kinds may round differently
            variables = variables_in(self.net.outputs)
            for variable, array in zip(variables, self.team.first([v.host() for v in variables]), strict=True):
                variable.value = array
        if self.validation:
            result = Evaluator(self.validation, self.memory.evaluations, self.team)()
            values |= {f"val_{name}": value for name, value in ({"loss": result.loss} | result.metrics).items()}
        for name, value in values.items():
            self.history[name].append(value)
        self.run._batch = None
        if self.watch and self.watch.catch_up() and self.watch.rule.restore_best:
            self.best = {variable: variable.value for variable in variables_in(self.net.outputs)}

    def _call(self, callback: Callback | None) -> None:
        if callback:
            callback(self.run)
            self._notice_changes()
        if self.team.size > 1:
            everyone = self.team.gathered((self.run.stopping, self.optimizer.lr))
            self.run.stopping = any(stopping for stopping, _ in everyone)
            if self.optimizer.lr != everyone[0][1]:
                self.optimizer.lr = everyone[0][1]
