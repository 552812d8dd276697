"""The mean weight of a data set, by which a training step divides its weighted loss.

A batch's own total would not do: the weights would cancel in every batch that holds no rare sample.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tinynet import ops
from tinynet._util.cache import Footprint, PlanCache
from tinynet._util.intmath import ceil_div
from tinynet.backends.base import Data
from tinynet.ir.tensor import Tensor, topological
from tinynet.layers.tracing import Input
from tinynet.passes.program import Program
from tinynet.training.data import Examples, Layout, Source
from tinynet.training.interrupts import Paced
from tinynet.training.metrics import nothing_counts
from tinynet.training.objective import each_sample

_VALUES = 2**18  # in the largest tensor of a batch


class Weighing:
    """Adds up the mean weights of samples, for each loss. It reads targets and sample weights alone."""

    def __init__(self, source: Source, examples: Examples) -> None:
        inputs, targets, given = examples.layout.tensors([Input(shape) for shape in examples.layout.inputs])
        rows = zip(source.objective, targets, examples.outputs, strict=True)
        weights = [goal.weights(target, output.shape, given) for goal, target, output in rows]
        self.losses = len(weights)
        self.paced: Paced | None = None
        if any(weight is not None for weight in weights):
            means = [each_sample(ops.mean(ops.constant(1.0) if w is None else w)) for w in weights]
            nodes: list[Tensor] = topological(means)
            self.places = [place for place, x in enumerate(inputs) if x in nodes]
            program = Program(tuple(inputs[place] for place in self.places), tuple(means))
            self.paced = Paced(source.net.backend.compile(program))
            self.batch_size = ceil_div(_VALUES, max(node.size for node in nodes))

    def footprint(self) -> Footprint:
        return self.paced.footprint() if self.paced else Footprint(0)

    def release(self) -> None:
        if self.paced:
            self.paced.release()

    def totals(self, examples: Examples) -> list[float]:
        if self.paced is None:
            return [examples.count] * self.losses
        data = Data([examples.arrays[place] for place in self.places], examples.count)
        if examples.count <= self.batch_size:
            means = self.paced.executable.run(data, examples.count)
        else:  # the slices follow the clock, so they are joined before they are summed
            slices = self.paced.slices(data, self.batch_size, np.arange(examples.count))
            means = [np.concatenate(parts) for parts in zip(*(results for _, results in slices), strict=True)]
        return [float(np.add.reduce(mean, dtype=np.float64)) for mean in means]


@dataclass
class Seen:
    """What is known of the data so far."""

    samples: int = 0
    weights: Sequence[float] = ()
    largest_batch: int = 0
    stream: Callable[[], object] | None = None  # a weak reference
    losses: str = ""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Seen, ()

    def carried_on(self, source: Source) -> "Seen":
        """This record if it is of the same stream and losses, so that several short fits equal a long one."""
        stream, losses = source.stream, repr([goal.loss for goal in source.objective])
        if source.whole or not type(stream).__weakrefoffset__:
            return Seen()
        if self.stream and self.losses == losses:
            earlier = self.stream()
            if earlier is stream or (inspect.ismethod(stream) and stream == earlier):
                return self
        return Seen(
            stream=weakref.WeakMethod(stream) if inspect.ismethod(stream) else weakref.ref(stream), losses=losses
        )


class MeanWeights:
    """Exact for arrays and for a list of batches. Any other stream can be read only as it is trained on, so there it
    is the mean over all batches up to the present one.
    """

    def __init__(self, source: Source, plans: PlanCache[Weighing], seen: Seen) -> None:
        self.source, self.plans, self.seen = source, plans, seen
        self.exact: list[float] | None = None
        self._latest: tuple[Layout, Weighing] | None = None
        self._measured: Examples | None = None
        self.measure()

    def _weighing(self, examples: Examples) -> Weighing:
        if self._latest is None or self._latest[0] != examples.layout:
            key, shapes = self.source.key(examples), examples.layout.inputs
            self._latest = examples.layout, self.plans.get(key, lambda: Weighing(self.source, examples), shapes)
        return self._latest[1]

    def measure(self) -> None:
        """Weigh data that is all at hand, and refuse it if nothing in it counts."""
        source, self._measured, self._latest = self.source, self.source.whole, None
        if not source.whole:
            if not source.listed:
                return
            given = any(isinstance(batch, list | tuple) and len(batch) > 2 for batch in source.stream)
            if not given and self._weighing(next(iter(source))).paced is None:
                self.exact = [1.0] * len(source.objective)
                return
        totals, samples = np.zeros(len(source.objective)), 0
        for examples in source:
            totals, samples = totals + self._weighing(examples).totals(examples), samples + examples.count
        for goal, total in zip(source.objective, totals, strict=True):
            if goal.share and not total:
                raise nothing_counts("loss" + goal.suffix, source.name or "the data")
        self.exact = (totals / samples).tolist()

    def at(self, examples: Examples) -> list[float]:
        """For each loss, the mean weight to use on these examples, which are the next to be trained on."""
        if self.source.whole is not self._measured:  # a callback has refilled the arrays
            self.measure()
        if self.exact is not None:
            return self.exact
        seen, totals = self.seen, self._weighing(examples).totals(examples)
        seen.weights = [old + new for old, new in zip(seen.weights, totals, strict=True)] if seen.samples else totals
        seen.samples += examples.count
        return [total / seen.samples for total in seen.weights]
