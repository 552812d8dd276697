"""The partial sums of a weight gradient: one for each thread group, or for each shard if shards divide the image."""

from tinynet._cpu import lib
from tinynet.backends.cpu.buffers import BufferRef, whole_cache_lines
from tinynet.backends.cpu.conv.igemm import GemmCall, split_groups_or
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.kernels.copy import emit_clear
from tinynet.backends.cpu.plan_builder import Fields, PlanBuilder

_INDIVISIBLE_PARTIALS_FACTOR = 8  # how much larger partial sums may be if the threads cannot divide the weights


class PartialSums:
    """The partial sums of one gradient, and the GEMM call that adds a block to them."""

    def __init__(
        self,
        builder: PlanBuilder,
        conv: ConvProblem,
        start: BufferRef,
        words: int,
        cycles: float,
        *,
        divisible: bool = True,
        image_pieces: float = 1,
    ) -> None:
        """Enlarges the buffer at `start` to hold them. `divisible` says that the threads could divide the weights.

        The image may be cut into up to `image_pieces` for work stealing, as far as their partial sums cost little.
        """
        self.builder, self.start, self.words = builder, start, words
        self._groups = conv.groups
        self.shards = builder.shards(cycles)
        # Row ranges keep the activations in each thread's cache, but cost a partial sum for each thread.
        image_words = conv.output_cells * builder.lanes
        activations = conv.groups * (conv.inputs + conv.outputs) * image_words
        affordable = words * self.shards < activations * (1 if divisible else _INDIVISIBLE_PARTIALS_FACTOR)
        chains = builder.splits_channels(conv.groups, conv.sample_words * builder.lanes)
        self.split_k = self.shards > 1 and builder.splits_rows(image_words) and affordable and not chains
        if self.split_k or builder.group_size == 1:
            # Further shards let waiting threads steal, but each needs a partial sum, which takes time to add.
            machine = builder.machine
            spare_sums = machine.max_stealing_overhead * cycles / (words * machine.partial_reduction_cycles_per_word)
            self.shards = builder.shards(cycles, pieces=min(image_pieces, builder.group_size + spare_sums))
            self.split_k = self.shards > 1
        self.per_group = self.shards if self.split_k else 1
        self._stride = whole_cache_lines(words)
        start.buffer.size = self._stride * self.per_group * builder.thread_groups

    def new_call(self, ukernel: int, weight_split: int, across_lanes: str) -> GemmCall:
        """`weight_split` applies without split-K, and must give each thread the same weights in every task."""
        split = lib.SPLIT_K if self.split_k else split_groups_or(self.builder, self._groups, weight_split)
        return GemmCall(self.builder, ukernel, split, across_lanes)

    def initialize(self, first_task_covers: bool) -> int:
        """Clear the sums unless the first task writes every weight, and return how that task's accumulators start."""
        if first_task_covers and not self.split_k:
            return int(lib.INIT_RESULT_AFTER_FIRST_BLOCK)
        emit_clear(self.builder, self.start, self._stride * self.per_group, partial_sum=True)
        return int(lib.INIT_RESULT)

    def write(self, offset: int = 0) -> Fields:
        """The Ref through which each shard of the next call adds to its partial sum, from `offset` on."""
        per_thread_group, per_shard = self._stride * self.per_group, self._stride if self.split_k else 0
        return self.builder.write(self.start.shifted(offset), per_thread_group=per_thread_group, per_shard=per_shard)

    def emit(
        self, call: GemmCall, a: BufferRef, a_group: int, b: BufferRef, b_group: int, passes: int = 1, **more: int
    ) -> None:
        """Add the call to the plan, with these sums as its C and any `more` fields."""
        builder = self.builder
        fields = {
            "c": self.write(),
            "a": builder.read(a),
            "b": builder.read(b),
            "a_group": a_group,
            "b_group": b_group,
            "c_group": self.words // self._groups,
        }
        call.emit(fields | more, self._groups, passes, shards=self.shards if self.split_k else None)
