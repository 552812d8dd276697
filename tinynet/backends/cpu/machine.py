"""What a plan is made for: a description of the machine, and options that override the planner's choices.

Every constant of the cost models is a field of `Machine`. Plans depend on these numbers and on shapes, never on
timings, so runs on one machine repeat bit for bit. `python -m benchmarks.calibrate` fits the costs to a machine.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from tinynet._cpu import lib
from tinynet.backends.cpu.caches import cache_sizes
from tinynet.backends.cpu.isa import Isa, Tile

WORD_BYTES = 4  # all sizes, strides and offsets count 32-bit words
KIB, MIB = 2**10, 2**20


@dataclass(frozen=True, eq=False, init=False)  # compared by identity, which keeps it cheap as a cache key
class Machine:
    """A processor, as the cost models see it. Cycles are those of one core, and a word is 32 bits.

    The defaults describe a server core with AVX-512. `host_machine` adapts them to the processor in use.
    """

    # Caches. The sizes are read from the system; a default stands only where the system reports nothing.
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 1 * MIB
    l3_bytes: int = 32 * MIB
    l1_panel_fraction: float = 0.625  # the share of L1 that one pass over K, or one elementwise tile, may fill
    max_l1_panel_bytes: int = 20 * KIB  # and the most that it may fill of a larger L1
    l2_panel_fraction: float = 0.25  # the share of L2 that a GEMM's block of B, or of C, may fill
    prefetched_streams: int = 8  # the channels of an image that hardware prefetchers follow at once
    max_l2_bytes: int = 64 * MIB  # the model counts on no more L2 than this
    max_l3_to_l2_ratio: float = 32  # L3 is shared, so one core counts on at most this multiple of its L2

    # The GEMM micro-kernel. A K step takes as long as its tightest bound, plus the overheads.
    fmas_per_cycle: float = 2
    fma_latency_cycles: float = 4.2
    loads_per_cycle: float = 2
    instructions_per_cycle: float = 4.5
    k_loop_instructions: float = 4  # in each K step, besides its loads and multiply-adds
    dot_load_cycles: float = 1.1  # for each load of the dot micro-kernel, which mostly misses L1
    k_step_cycles: float = 0.3
    k_step_cycles_per_m: float = 0.05
    k_step_cycles_per_n: float = 0.06
    tile_cycles: float = 14  # to start and finish a tile
    accumulator_cycles: float = 1.5  # to initialize and store one accumulator
    reduced_accumulator_cycles: float = 3  # the same with a sum over its lanes, or with integer rescaling
    bfloat16_slowdown: float = 3  # of an instruction that multiplies two bfloat16 in each lane, against one on floats
    streamed_weight_cycles: float = 1.5  # for a vector of weights from L2, which bounds a dense layer on one sample
    whole_batch_slowdown: float = 1.3  # of a dense layer on all blocks of one sample, whose operands are not packed
    gemv_speedup: float = 2  # of the dot micro-kernel when its loads are sequential
    typical_k_per_pass: int = 256  # K steps after which a weight gradient's tile is stored
    pooling_cycles_per_vector: float = 4
    pooling_cycles_per_tap: float = 3

    # Balanced panels, and the packed GEMM.
    fast_inner_product_speedup: float = 1  # above 1 if vectors are added in other pipes than they are multiplied in
    scaled_accumulator_cycles: float = 2.5  # to initialize, rescale and store one accumulator
    balancing_cycles_per_vector: float = 2.5
    row_balancing_cycles: float = 60  # for each panel of A, to find the scales
    column_balancing_cycles: float = 30  # the same for B
    packed_l2_fraction: float = 0.5  # the share of L2 that a block of B may fill

    # Winograd's algorithm. A point is one of the products of a tile, and the transforms' costs are for one vector.
    winograd_cycles_per_loaded_vector: float = 0.25  # in a K step, whose operands all come from L2
    winograd_cycles_per_point: float = 3.3  # to transform a tile of samples
    winograd_strip_cycles_per_point: float = 4.2  # to transform tiles of one sample
    winograd_filter_cycles: float = 50  # to put filters across the lanes
    winograd_filter_cycles_per_point: float = 2  # to transform them, or their gradient
    winograd_far_read_cycles: float = 1  # for a transformed vector that does not stay in L2
    winograd_far_write_cycles: float = 7
    winograd_transposition_slowdown: float = 1.4  # of the transform that puts a gradient's channels across the lanes
    winograd_cycles_per_tile: float = 400  # to locate a tile vector and list its cache lines
    winograd_nchwc_cycles_per_tile: float = 100  # to locate a tile of one sample in NCHWc layout
    winograd_nchwc_far_read_cycles: float = 2  # for a vector of its filters, which no prefetch requests
    winograd_1d_cycles_per_point: float = 3.5  # to transform along a row alone, in either direction
    winograd_1d_cycles_per_product: float = 10  # to start a register tile at one point
    winograd_1d_cycles_per_weight: float = 4  # to transform the filters
    winograd_repeated_transform_efficiency: float = 0.85  # of threads that each transform the whole input

    # Recurrent layers, layer norm and attention.
    recurrent_step_cycles: float = 150  # to start a step's product and its pass over the gates
    recurrent_load_cycles: float = 1.5  # for a vector of recurrent weights, if few samples share it
    recurrent_far_factor: float = 2  # scales that if they fill more than half of L2
    gate_cycles_per_vector: float = 12
    layer_norm_cycles_per_vector: float = 4
    head_transposition_cycles_per_vector: float = 12  # to take a head's samples out of the lanes, or to put them back
    head_transposition_far_factor: float = 3  # scales that if the tensors fill more than half of L2
    softmax_cycles_per_vector: float = 20  # of scores, with their share of the transpositions

    # The other kernels, with their data in cache.
    call_cycles: float = 100  # to dispatch any call
    block_cycles: float = 100  # to start a block
    copy_cycles: float = 50
    copy_cycles_per_vector: float = 3
    transposition_slowdown: float = 2  # of a copy from or to NCHWc layout
    plain_layout_slowdown: float = 1.25  # against NCHWc: loads straddle cache lines, and threads share more of them
    bfloat16_copy_slowdown: float = 2.5  # of a copy that rounds two floats into each word
    scalar_copy_width: int = 2  # words that a scalar copy moves in the time of one vector
    polyphase_row_phase_overhead: float = 0.125  # relative, for each row phase of a polyphase copy
    elementwise_cycles: float = 100
    elementwise_cycles_per_operation: float = 1  # for one vector and one unit of an instruction's cost
    elementwise_tile_cycles: float = 200  # for each tile that a per-channel operand forces
    moments_cycles_per_vector: float = 3
    absorbed_cycles_fraction: float = 0.3  # of their own time, for the kernels that a separable layer fuses
    random_cycles_per_vector: float = 10
    unaligned_load_width: float = 36  # the SIMD width at which loads that straddle cache lines would double the time
    set_conflict_vectors: float = 64  # the vectors in a cell at which conflicts in L1 would double the time

    # Memory traffic. Beyond half of L2, a word's cost grows with the square root of the working set's doublings.
    near_cycles_per_word: float = 0.03
    far_cycles_per_word: float = 0.7
    l3_cost_factor: float = 0.5  # scales the far cost while the working set fits L3
    dram_cost_factor: float = 1.5  # and beyond that
    working_set_factor: float = 2  # a kernel's working set, as a multiple of the words that it touches
    partial_sum_accesses: float = 3  # times that a block moves each word of a sum over the batch
    weight_traffic_fraction: float = 0.5  # the share of the weights' traffic that computation does not hide

    # Threads.
    wake_cycles: float = 16000  # to start the pool's threads and collect them again
    barrier_cycles: float = 2200  # including the cache misses that follow it
    barrier_cycles_per_thread: float = 150
    barriers_per_training_step: int = 4  # of all threads, plus one for every `kernels_per_barrier` batched kernels
    kernels_per_barrier: int = 8
    scaling_exponent: float = 0.93  # a group of T threads computes T to this power times as fast as one
    stealing_efficiency: float = 0.8  # the share of a waiting thread's time that it turns into work by stealing
    halo_rows: float = 1.5  # image rows that a thread reads beyond its row range
    prefetch_words: float = 512  # words that hardware prefetchers read beyond it
    halo_cycles_per_word: float = 2
    all_to_all_cycles_per_word: float = 0.55  # for each input word, if threads do not keep to row ranges
    partial_reduction_cycles_per_word: float = 0.7  # to add another group's partial sum; scaled by 1 + the far cost
    weight_broadcast_cycles_per_word: float = 0.5  # to read new weights from another core; scaled in the same way

    # Thresholds of the planner. They are policy rather than costs, so they are not fitted.
    min_cycles_per_shard: float = 1500  # less work is not worth another thread's cache misses
    min_cycles_per_stolen_shard: float = 12000  # a thread's part of a call is cut into shards of at least this
    max_shards_per_thread: int = 8
    max_stealing_overhead: float = 0.02  # the share of a call's time that the partial sums of further shards may take
    chained_l2_fraction: float = 0.75  # a call whose tensors fill more of L2 than this begins a chain, if it can
    chain_shard_l2_fraction: float = 0.25  # the share of L2 that one shard of a chain may fill
    max_band_l2_multiple: float = 2  # a pointwise layer absorbs batch norm if its shortest band fills no more of L2
    resident_l2_fraction: float = 0.125  # a layer's static weights up to this share of L2 stay in every core's cache
    min_whole_batch_weights: int = 4096  # in a dense layer that takes all blocks of one sample in one GEMM
    whole_batch_bytes: int = 4 * MIB  # of activations, which a step may keep for that however few the weights are
    min_words_per_moved_call: int = 1024  # an undivided call that touches fewer stays on the first thread
    min_vectors_per_row_range: int = 6
    min_bfloat16_speedup: float = 1.15  # a smaller gain is not worth the precision
    min_shared_block_speedup: float = 1.17  # in training, where a busy or distant core stalls its group at each call
    min_remainder_speedup: float = 1.02  # a smaller gain is not worth planning every kernel twice
    min_packed_vectors: int = 8  # of samples in a block, for a float32 layer whose weights fit L2
    min_packed_speedup: float = 1.03  # a smaller gain is not worth the memory
    min_speedup_on_one_sample: float = 1.05  # to use threads, which lose much when their cores are far apart
    max_private_copies: int = 4  # in larger thread groups, one shared copy is cheaper than one for each thread
    unshared_bytes_per_thread: int = 4 * MIB  # up to this size, buffers do not reuse each other's memory
    min_winograd_speedup: float = 1.08  # a smaller estimated gain is within the error of the models
    min_blocks_sharing_filters: int = 4  # in a step, for Winograd's filters to be transformed once for them all
    winograd_l2_fraction: float = 0.6  # the share of L2 that transformed tiles may fill
    winograd_filter_bytes: int = 5 * MIB  # the most transformed filters in one call
    winograd_kept_fraction: float = 0.25  # a plan keeps that much between runs, plus this share of the weights' size

    def __init__(self, **changes: float) -> None:
        """A generated method with so many arguments would take longer to compile than a small model takes to plan."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        if unknown := changes.keys() - defaults.keys():
            raise TypeError(f"a Machine has no field {min(unknown)!r}")
        vars(self).update(defaults | changes)
        for name, value in changes.items():
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise ValueError(f"a Machine's {name} must be a finite number above 0, not {value!r}")

    @functools.cached_property
    def l1_panel_words(self) -> int:
        """The words of L1 that one pass over K, or one elementwise tile, may fill."""
        return min(int(self.l1_bytes * self.l1_panel_fraction), self.max_l1_panel_bytes) // WORD_BYTES

    @functools.cached_property
    def l2_words(self) -> int:
        """The words of L2 that a core counts on."""
        return min(self.l2_bytes, self.max_l2_bytes) // WORD_BYTES

    @functools.cached_property
    def l2_panel_words(self) -> int:
        """The words of L2 that a GEMM's block of B, or of C, may fill. A larger matrix counts as not cached."""
        return int(self.l2_words * self.l2_panel_fraction)

    @functools.cached_property
    def l3_words(self) -> float:
        """The words of L3 that a core counts on."""
        return min(self.l3_bytes // WORD_BYTES, self.max_l3_to_l2_ratio * self.l2_words)


# The typical core for each SIMD width. Intel's cores with AVX-512 are mostly in servers, whose L3 is slow. The costs
# for AVX2 were set for an L2 of 512 KiB, and have not been checked against a larger one.
NEON_MACHINE = Machine(l2_bytes=256 * KIB, far_cycles_per_word=0.3)
AVX2_MACHINE = Machine(l2_bytes=512 * KIB, max_l2_bytes=512 * KIB, far_cycles_per_word=0.2)
AVX512_MACHINE = Machine()
AMD_AVX512_MACHINE = Machine(
    far_cycles_per_word=0.25,
    wake_cycles=4000,
    min_speedup_on_one_sample=1,
    barrier_cycles=300,
    halo_cycles_per_word=0.9,
    bfloat16_slowdown=1,
    unaligned_load_width=64,
    fast_inner_product_speedup=1.25,
)


@functools.cache
def host_machine(isa: Isa) -> Machine:
    """The default costs for an instruction set, with the cache sizes of this processor."""
    by_width = {4: NEON_MACHINE, 8: AVX2_MACHINE, 16: AMD_AVX512_MACHINE if lib.tn_is_amd() else AVX512_MACHINE}
    typical, sizes = by_width[isa.simd_width], cache_sizes()
    return dataclasses.replace(
        typical,
        l1_bytes=sizes.get(1, typical.l1_bytes),
        l2_bytes=sizes.get(2, typical.l2_bytes),
        l3_bytes=sizes.get(3, typical.l3_bytes),
    )


class Partition(NamedTuple):
    """How a plan divides a batch among SIMD lanes and threads."""

    lanes: int  # samples in a block: 1, or a whole number of vectors
    thread_groups: int  # each takes whole blocks
    group_size: int  # the threads of a group, which divide each call into shards

    @property
    def threads(self) -> int:
        return self.thread_groups * self.group_size


class Remainder(NamedTuple):
    """The last samples of a batch, which are blocks of one sample because they would leave a wider one mostly empty."""

    samples: int
    threads: int  # each takes whole samples

    @property
    def partition(self) -> Partition:
        return Partition(1, self.threads, 1)


@dataclass(frozen=True, eq=False)
class PlanOptions:
    """Choices that tests and calibration force. The defaults leave every choice to the cost models."""

    partition: Partition | None = None
    # With that, so many threads take the samples past the last full block as a remainder, if the program can have one.
    remainder_threads: int = 0
    # Whether a plan's threads share its steps, or the calling thread runs all their shards, which gives the same bits.
    # By default, the runner times both ways and takes the faster.
    shares_steps: bool | None = None
    # Whether channels go across the lanes, wherever there is a choice. A program's linear ops take the entries in turn,
    # starting again when they run out, and weight gradients take the first.
    across_channels: tuple[bool, ...] = ()
    max_tile: Tile | None = None  # no register tile is larger, except that MR always covers a word of int8 channels
    # The width of the output tiles of Winograd's algorithm, 2 or 4, wherever it has such a form. 0 turns it off.
    winograd_tile: int | None = None
    # The width of the tiles of its one-dimensional forms, wherever one has it. 0 turns them off, as any `winograd_tile`
    # does unless this is given.
    winograd_1d_outputs: int | None = None
    # Multiplies only the pairs of channels that a connection table names, even where all pairs would be faster.
    keeps_tables: bool = False
    # Lets depthwise and pointwise layers absorb the batch norms next to them, in blocks of several samples.
    fuses_separable: bool = True
    # With mixed precision, uses bfloat16 wherever a kernel has that form, and emulates it if the processor lacks it.
    always_bfloat16: bool = False
    # Whether dense layers and Winograd's algorithm multiply balanced panels wherever they can, or nowhere. In mixed
    # precision, those hold int16.
    balanced_panels: bool | None = None
    # Gives each buffer an allocation of its own, filled with NaN, so that reading unwritten memory spoils the result
    # and AddressSanitizer sees overruns. The memory then belongs to the plan, which one thread may run at a time.
    isolate_buffers: bool = False

    def forced_channels(self, position: int) -> bool | None:
        """Whether the op at `position` must put channels across the lanes, or None if that is left open."""
        return self.across_channels[position % len(self.across_channels)] if self.across_channels else None

    def prefers_channels(self, channel_cycles: float, other_cycles: float, position: int = 0) -> bool:
        """Whether the op at `position` puts channels across the lanes: as forced, or else if that is cheaper."""
        forced = self.forced_channels(position)
        return channel_cycles < other_cycles if forced is None else forced


DEFAULT_OPTIONS = PlanOptions()


class Target(NamedTuple):
    """Everything that a plan depends on, apart from the program, the batch size and the thread count."""

    isa: Isa
    machine: Machine
    options: PlanOptions = DEFAULT_OPTIONS
    mixed: bool = False  # whether products may round their operands to 16 bits

    @property
    def bfloat16_ukernel(self) -> int:
        return int(lib.UKERNEL_BFLOAT16X2 if self.isa.has_bfloat16 else lib.UKERNEL_BFLOAT16X2_EMULATED)

    def prefers_bfloat16(self, bfloat16_cycles: float, float_cycles: float) -> bool:
        """Whether an op that has both forms uses bfloat16: as forced, or else if that is clearly cheaper."""
        is_cheaper = self.isa.has_bfloat16 and bfloat16_cycles * self.machine.min_bfloat16_speedup < float_cycles
        return self.options.always_bfloat16 or (is_cheaper and not self.options.balanced_panels)

    @property
    def simd_width(self) -> int:
        return self.isa.simd_width
