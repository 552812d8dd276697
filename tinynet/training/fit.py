"""The training loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from tinynet.backends.base import Executable
from tinynet.cache import Cache
from tinynet.graph.tensor import Array
from tinynet.graph.variable import Variable
from tinynet.layers.network import variables_in
from tinynet.runner import ORDER, Runner
from tinynet.training.descent import Descent, Plan, current_plan, explained
from tinynet.training.evaluation import MAX_CLASSES, EvaluationPlan, Evaluator
from tinynet.training.history import History
from tinynet.training.objective import Measure, Tally, combined, sums
from tinynet.training.optimizers import Adam, Optimizer
from tinynet.training.pacing import MOST_STEPS, whole_steps
from tinynet.training.parallel import SharedStep
from tinynet.training.progress import Progress
from tinynet.training.sources import Examples, Source
from tinynet.training.stopping import EarlyStopping, Watch
from tinynet.training.team import Team

Callback: TypeAlias = Callable[["Run"], object]


class FitPlan(Plan):
    """Its results are the sums of `measures`."""

    def __init__(self, source: Source, examples: Examples, optimizer: Optimizer, team: Team) -> None:
        net = source.net
        given, traced = net.trace(examples.layout.inputs)
        descent = Descent(traced, [net], optimizer)
        inputs, targets, weights = examples.layout.tensors(given)
        self.measures = source.objective.measures(descent.outputs, targets, weights)
        executable: Executable
        if team.size > 1:
            executable = SharedStep(net, descent, inputs, self.measures, team)
        else:
            losses = self.measures[: len(targets)]
            loss = combined(losses, [m.weight() for m in losses])
            program = descent.program(inputs, loss, sums(self.measures), len(losses), net.training_noise)
            executable = net.backend.compile(program)
        super().__init__(executable, descent)


@dataclass(eq=False, repr=False)
class Memory:
    """What a model keeps from one `fit` to the next."""

    history: History = field(default_factory=History)
    optimizer: Optimizer = field(default_factory=Adam)  # for fits that name none
    epochs: int = 0  # begun so far; the next one's order follows from this and the seed
    fits: Cache[FitPlan] = field(default_factory=Cache)
    evaluations: Cache[EvaluationPlan] = field(default_factory=Cache)
    files: dict[str, object] = field(default_factory=dict)  # the checkpoints that are this model's own

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"files": {}}  # a copy's runs are other runs


class Run:
    """A `fit` that is under way, as callbacks see it.

    `epoch` and `batch` count from 1 and name the latest ones; `history` holds the finished epochs. `rank` is 0 without
    MPI.
    """

    def __init__(self, model: Runner, optimizer: Optimizer, history: History, rank: int) -> None:
        self.model, self.optimizer, self.history, self.rank = model, optimizer, history, rank
        self.epoch = self.batch = 0
        self.stopping = False
        self._batch: tuple[Sequence[Measure], int, list[Array]] | None = None

    @property
    def loss(self) -> float:
        """That of the batch or the epoch that has just ended."""
        if self._batch is None:
            return self.history["loss"][-1]
        tally = Tally()
        tally.add(*self._batch)
        return tally.means()["loss"]

    def stop(self) -> None:
        """End the run after this callback. An epoch that is cut short is still validated and recorded."""
        self.stopping = True


@dataclass(eq=False, repr=False)
class Loop:
    """One `fit`. Making it checks and compiles what it can, and changes nothing."""

    source: Source
    validation: Source | None
    memory: Memory
    optimizer: Optimizer
    team: Team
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
        self.watch = None if self.early_stopping is None else Watch(self.early_stopping, self.history)
        self.best: dict[Variable, Array] = {}  # the values after the best epoch
        self.stepwise = self.on_batch is not None
        for source in filter(None, (self.source, self.validation)):
            if self.epochs > 1:
                source.check_repeatable()
            if self.team.size > 1 and not source.whole:
                raise ValueError("with comm, the data must be arrays (memory-mapped ones will do), not a stream")
        self.validate = self.validation and Evaluator(self.validation, self.memory.evaluations, self.team)
        if self.validate and self.validate.source.whole:
            counted = self.validate.plan(self.validate.source.whole).cells
            if any("iou" in goal.metrics and goal.suffix not in counted for goal in self.source.objective):
                raise ValueError(f'the metric "iou" takes up to {MAX_CLASSES} classes')
        if self.source.whole:
            self._plan(self.source.whole)

    def _columns(self) -> list[str]:
        goals = self.source.objective
        names = list(dict.fromkeys(["loss", *(n + goal.suffix for goal in goals for n in ("loss", *goal.metrics))]))
        whole_set = ["iou" + goal.suffix for goal in goals if "iou" in goal.metrics]
        if whole_set and not self.validation:
            raise ValueError('the metric "iou" is measured on validation data alone; pass validation=')
        return [n for n in names if n not in whole_set] + [f"val_{n}" for n in names if self.validation]

    def _plan(self, examples: Examples) -> FitPlan:
        key = self.source.key(examples), self.optimizer, self.net.trainable, self.team.size > 1 and id(self.team.comm)
        return current_plan(self.memory.fits, key, lambda: FitPlan(self.source, examples, self.optimizer, self.team))

    def train(self, show: bool, keep: Callable[[bool], None] | None) -> History:
        """`keep(last)` is called after each whole epoch."""
        self.memory.history = self.history
        self.run.epoch, progress = self.history.epochs, None
        if self.watch:
            self.watch.catch_up()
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
                    if keep and whole:
                        keep(self._over())
        finally:
            if progress:
                progress.close()
        if self.watch and self.watch.rule.restore_best:
            for variable, value in self.best.items():
                variable.value = value
        return self.history

    def _over(self) -> bool:
        return self.run.stopping or self.run.epoch >= self.epochs or bool(self.watch and self.watch.exhausted)

    def _order(self, examples: Examples) -> Array:
        if examples is self.source.whole:
            self.memory.epochs += 1
            if self.shuffle:
                return np.random.default_rng((self.net.seed, ORDER, self.memory.epochs - 1)).permutation(examples.count)
        return np.arange(examples.count)

    def _epoch(self, progress: Progress | None) -> tuple[dict[str, float], bool]:
        """The epoch's means, and whether it was not cut short."""
        run, tally = self.run, Tally()
        run.batch = 0
        for examples in self.source:
            plan, data = self._plan(examples), self.source.data(examples)
            batch_size = min(self.batch_size, examples.count) if self.source.whole else examples.count
            slices = plan.slices(data, batch_size, self._order(examples), 1 if self.stepwise else MOST_STEPS)
            for samples, results in explained(slices, run.batch, f"epoch {run.epoch}"):
                tally.add(plan.measures, samples, results)
                run.batch += len(results[0])
                if progress:
                    progress.advance(run.epoch, len(results[0]), samples, tally)
                if self.stepwise:
                    run._batch = plan.measures, samples, results
                    self._call(self.on_batch)
                    if run.stopping:
                        return tally.means(), False
        return tally.means(), True

    def _record(self, values: dict[str, float]) -> None:
        if self.team.size > 1:  # machines of different kinds may round differently
            variables = variables_in(self.net.outputs)
            for variable, array in zip(variables, self.team.first([v.host() for v in variables]), strict=True):
                variable.value = array
        if self.validate:
            result = self.validate()
            values |= {f"val_{name}": value for name, value in ({"loss": result.loss} | result.metrics).items()}
        for name, value in values.items():
            self.history[name].append(value)
        self.run._batch = None
        if self.watch and self.watch.catch_up() and self.watch.rule.restore_best:
            self.best = {variable: variable.value for variable in variables_in(self.net.outputs)}

    def _call(self, callback: Callback | None) -> None:
        if callback:
            callback(self.run)
        if self.team.size > 1:
            everyone = self.team.gathered((self.run.stopping, self.optimizer.lr))
            self.run.stopping = any(stopping for stopping, _ in everyone)
            if self.optimizer.lr != everyone[0][1]:
                self.optimizer.lr = everyone[0][1]
