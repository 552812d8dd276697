"""The mean weight of a data set, by which a training step divides its weighted loss.

Dividing by each batch's own total would cancel the weights in every batch whose samples all have the same one.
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
from tinynet.training.data import DataSource
from tinynet.training.examples import ExampleLayout, Examples
from tinynet.training.interrupts import SlicedExecutable
from tinynet.training.losses.base import as_batched
from tinynet.training.metrics import nothing_counts_error

_MAX_BATCH_ELEMENTS = 2**18  # In the largest tensor of a batch.


class WeightSummer:
    """A program that sums each sample's mean weight, for each loss. It reads only targets and sample weights.

    `sliced` is None if no loss has weights.
    """

    def __init__(self, source: DataSource, examples: Examples) -> None:
        inputs, targets, given = examples.layout.tensors([Input(shape) for shape in examples.layout.inputs])
        rows = zip(source.objective, targets, examples.outputs, given, strict=True)
        weights = [part for spec, target, output, own in rows for part in spec.weights(target, output.shape, own)]
        self.loss_count = len(weights)
        self.sliced: SlicedExecutable | None = None
        if any(weight is not None for weight in weights):
            means = [as_batched(ops.mean(ops.constant(1.0) if w is None else w)) for w in weights]
            nodes: list[Tensor] = topological(means)
            self.positions = [position for position, x in enumerate(inputs) if x in nodes]
            program = Program(tuple(inputs[position] for position in self.positions), tuple(means))
            self.sliced = SlicedExecutable(source.model.backend.compile(program))
            self.batch_size = ceil_div(_MAX_BATCH_ELEMENTS, max(node.size for node in nodes))

    def footprint(self) -> Footprint:
        """Return the memory that the program holds."""
        return self.sliced.footprint() if self.sliced else Footprint(0)

    def release(self) -> None:
        """Free the program's workspace."""
        if self.sliced:
            self.sliced.release()

    def totals(self, examples: Examples) -> list[float]:
        """Return the total weight of the examples, for each loss."""
        if self.sliced is None:
            return [examples.count] * self.loss_count
        data = Data([examples.arrays[position] for position in self.positions], examples.length)
        if examples.count <= self.batch_size:
            means = self.sliced.executable.run(data, examples.count, examples.rows)
        else:  # Slice boundaries depend on timing, so the slices are joined first to keep the sum reproducible.
            slices = self.sliced.slices(data, self.batch_size, examples.ordered(np.arange(examples.count)))
            means = [np.concatenate(parts) for parts in zip(*(results for _, results in slices), strict=True)]
        return [float(np.add.reduce(mean, dtype=np.float64)) for mean in means]


@dataclass
class StreamStats:
    """What is known of the data from the batches seen so far."""

    samples: int = 0
    total_weights: Sequence[float] = ()  # For each loss.
    largest_batch: int = 0
    stream: Callable[[], object] | None = None  # A weak reference to the stream that this describes.
    losses: str = ""  # The repr of the losses that the weights belong to.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return StreamStats, ()  # A weak reference cannot be copied, so a copy starts afresh.

    def continued_for(self, source: DataSource) -> "StreamStats":
        """Return this record if it has the same stream and losses, so that short fits add up to a long one."""
        stream = source.stream
        supports_weak_references = type(stream).__weakrefoffset__ != 0
        if source.dataset or not supports_weak_references:
            return StreamStats()
        losses = repr([spec.loss for spec in source.objective])
        if self.stream and self.losses == losses:
            earlier = self.stream()
            if earlier is stream or (inspect.ismethod(stream) and stream == earlier):
                return self
        reference = weakref.WeakMethod(stream) if inspect.ismethod(stream) else weakref.ref(stream)
        return StreamStats(stream=reference, losses=losses)


class MeanWeights:
    """The mean weight of a data source, for each loss.

    It is exact for arrays and for a list of batches. Any other stream can be read only as it is trained on, so there it
    is the mean over the batches up to the present one.
    """

    def __init__(self, source: DataSource, plans: PlanCache[WeightSummer], stats: StreamStats) -> None:
        self.source, self.plans, self.stats = source, plans, stats
        self.exact: list[float] | None = None
        self._latest: tuple[ExampleLayout, WeightSummer] | None = None
        self._measured: Examples | None = None
        self.measure()

    def _summer(self, examples: Examples) -> WeightSummer:
        if self._latest is None or self._latest[0] != examples.layout:
            key, shapes = self.source.key(examples), examples.layout.inputs
            self._latest = examples.layout, self.plans.get(key, lambda: WeightSummer(self.source, examples), shapes)
        return self._latest[1]

    def _has_weights(self) -> bool:
        """Return whether the arrays or the list of batches have sample weights, or a loss has weights of its own."""
        source = self.source
        if source.is_batch_list and any(isinstance(batch, list | tuple) and len(batch) > 2 for batch in source.stream):
            return True
        return self._summer(next(iter(source))).sliced is not None

    def measure(self) -> None:
        """Compute the exact means, if the data can be read in advance, and refuse data in which nothing counts."""
        source, self._measured, self._latest = self.source, self.source.dataset, None
        if not source.dataset and not source.is_batch_list:
            return
        specs = source.objective.spec_of_each_part()
        if not self._has_weights():
            self.exact = [1.0] * len(specs)
            return
        totals, samples = np.zeros(len(specs)), 0
        for examples in source:
            totals, samples = totals + self._summer(examples).totals(examples), samples + examples.count
        for spec, total in zip(specs, totals, strict=True):
            if spec.loss_weight and not total:
                raise nothing_counts_error("loss" + spec.suffix, source.name or "the data")
        self.exact = (totals / samples).tolist()

    def for_next(self, examples: Examples) -> list[float]:
        """Return the mean weights to use on these examples, which are the next to be trained on."""
        if self.source.dataset is not self._measured:  # A callback may have refilled the arrays.
            self.measure()
        if self.exact is not None:
            return self.exact
        stats, totals = self.stats, self._summer(examples).totals(examples)
        if stats.samples:
            totals = [old + new for old, new in zip(stats.total_weights, totals, strict=True)]
        stats.total_weights = totals
        stats.samples += examples.count
        return [total / stats.samples for total in totals]
