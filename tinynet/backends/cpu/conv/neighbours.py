"""The batch norm before a layer and the ReLU's gradient after one, as parts of that layer's kernel.

Winograd's kernels normalize an image as they load its tiles. They, and the packed GEMM, can also take an input gradient
through the ReLU before it is stored, and sum it for each channel. Both save a pass over memory in which a core would
otherwise only wait. See ClampGradientRefs in native/cpu/plan.h.
"""

from typing import NamedTuple

from tinynet.backends.cpu.buffers import BufferRef, whole_cache_lines
from tinynet.backends.cpu.fused_ops import ClampGradient, Normalization
from tinynet.backends.cpu.kernels.copy import emit_clear
from tinynet.backends.cpu.kernels.elementwise import emit_batch_sums
from tinynet.backends.cpu.layout import Layout
from tinynet.backends.cpu.plan_builder import Fields, PlanBuilder
from tinynet.ir.tensor import Tensor
from tinynet.passes.fusion import Kernel


class Activation(NamedTuple):
    """A clamp, and the mean, scale and shift of the batch norm before it if there is one."""

    vectors: list[BufferRef]
    low: float
    high: float

    @classmethod
    def of(cls, layout: Layout, norm: Normalization) -> "Activation":
        return cls([layout.start(vector) for vector in norm.tensors[1:]], *norm.bounds)

    def fields(self, builder: PlanBuilder, first_channel: int) -> Fields:
        """The ActivationRefs of the next call."""
        norm = [builder.read(vector.shifted(first_channel)) for vector in self.vectors]
        return {"norm": norm, "low": self.low, "high": self.high}


class Neighbours(NamedTuple):
    """What a linear op or a weight gradient absorbs."""

    norms: dict[Tensor, Normalization]  # for each input that the kernel computes itself as it loads it
    clamp: ClampGradient | None = None  # the ReLU's gradient that the result goes through

    def source(self, x: Tensor) -> Tensor:
        """The tensor that a kernel reads for its input `x`."""
        return self.norms[x].x if x in self.norms else x

    def activation(self, layout: Layout, x: Tensor) -> Activation | None:
        """The batch norm and clamp that turn `source(x)` into `x`, if the kernel must apply them."""
        return Activation.of(layout, self.norms[x]) if x in self.norms else None


NO_NEIGHBOURS = Neighbours({})


class FusedLayer(NamedTuple):
    """A linear op or a weight gradient, together with the neighbours that it absorbs."""

    node: Tensor
    neighbours: Neighbours

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels of the schedule that it replaces."""
        clamp = self.neighbours.clamp
        return [self.node, clamp.kernel] if clamp else [self.node]

    @property
    def reads(self) -> list[Tensor]:
        norms, clamp = self.neighbours
        inputs = [source for x in self.node.inputs for source in (norms[x].tensors if x in norms else [x])]
        return inputs + [x for x in (clamp.kernel.loads if clamp else ()) if x is not self.node]

    @property
    def writes(self) -> list[Tensor]:
        clamp = self.neighbours.clamp
        return clamp.kernel.outputs if clamp else [self.node]


class ClampSums:
    """The operands of a ReLU's gradient, with a partial sum of each channel for each shard."""

    def __init__(self, layout: Layout, clamp: ClampGradient, shards: int) -> None:
        """Clears the sums. No call may have more than `shards` shards."""
        self._layout, self.shards, self._x = layout, shards, layout.view(clamp.x)
        self._activation = Activation.of(layout, clamp.norm) if clamp.norm else Activation([], 0, float("inf"))
        sums = {"sums": clamp.plain_sum, "centred_sums": clamp.centred_sum}
        self._sums = {name: y for name, y in sums.items() if y is not None}
        for y in self._sums.values():
            start, group_words = layout.start(y), whole_cache_lines(y.size) * shards
            start.buffer.size = group_words * layout.builder.thread_groups
            emit_clear(layout.builder, start, group_words, partial_sum=True)

    def fields(self, first_channel: int = 0) -> Fields:
        """The ClampGradientRefs of the next call."""
        layout, builder = self._layout, self._layout.builder
        sums = {
            name: builder.write_partials(layout.start(y).shifted(first_channel), y.size, self.shards)
            for name, y in self._sums.items()
        }
        x = {"ref": builder.read(self._x.start.shifted(first_channel * self._x.stride)), "stride": self._x.stride}
        return sums | {"x": x, "activation": self._activation.fields(builder, first_channel)}

    def finish(self, unchecked: set[Tensor]) -> None:
        """Add the partial sums in the next stage. Those in `unchecked` are checked, and leave that set."""
        emit_batch_sums(self._layout, self._sums.values(), self.shards, unchecked)
