"""A GPU as data: its limits, its matrix units and the constants of the cost models. Plans depend on nothing else.

`python -m benchmarks.calibrate --backend vulkan` fits the cost constants. The defaults are those of an NVIDIA H200.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tinynet.backends.vulkan.spirv.elements import Element

MAX_VALUES = 2**31 - 2**16  # in one tensor, over the whole batch: shaders index with 32 bits, and tiles overhang
MIN_BUFFERS = 14  # a fused kernel's operands and results, and the flags of the checks
WARP = 32  # the threads that run in lockstep; only cost models and the float32 GEMM's lane pattern assume this
REGISTER_STEP = 8  # a thread gets a multiple of this many
SOFTWARE_TURNS = 60_000  # Mesa's software device silently ends a thread's loops after 65,535 turns in all


class MatrixShape(NamedTuple):
    """One cooperative-matrix product, (m, k) × (k, n), with float32 or int32 sums."""

    element: Element
    m: int
    n: int
    k: int


class DirectCosts(NamedTuple):
    """Nanoseconds of one multiprocessor in the direct kernel. A step is one turn of a warp's inner loop."""

    step: float = 0.314
    product: float = 0.0664  # for each multiply-add of a step
    bounds_check: float = 0.495
    spilled_register: float = 0.63
    shared_sum: float = 2.55  # for each sum that a warp passes through shared memory
    output: float = 0.28
    image_line: float = 0.212  # for each cache line that a load touches
    factor_line: float = 0.296
    loaded_word: float = 0.379
    step_latency: float = 126.0
    product_latency: float = 2.07
    output_latency: float = 1.88
    sum_latency: float = 0.22
    workgroup: float = 68.5
    product_code: float = 0.82  # for fetching the instructions once
    load_code: float = 0.645
    output_code: float = 6.36
    sum_code: float = 2.41
    word_read: float = 0.0156  # from beyond the L1 cache
    sector_written: float = 12.1
    fixed: float = 372.0


_CHAINED_DIRECT = DirectCosts(
    step=0.134,
    product=0.273,
    bounds_check=0.0414,
    spilled_register=0.63,
    shared_sum=2.37,
    output=0.384,
    image_line=0.364,
    factor_line=0.168,
    loaded_word=0.365,
    step_latency=139.0,
    product_latency=2.27,
    output_latency=6.45,
    sum_latency=12.9,
    workgroup=341.0,
    product_code=0.061,
    load_code=0.411,
    output_code=2.72,
    sum_code=6.88,
    word_read=0.00481,
    sector_written=4.84,
    fixed=185.0,
)


class GemmCosts(NamedTuple):
    """Nanoseconds of one multiprocessor in the GEMM kernel. A step is one turn of a workgroup's loop over K."""

    matrix_product: float = 0.000446  # for each 16-bit multiply-add on the matrix units
    float_product: float = 0.006
    fragment_byte: float = 0.00489  # read from shared memory
    staged_byte: float = 0.0155  # written to shared memory
    loaded_byte: float = 0.0019  # read from global memory
    loaded_line: float = 0.956  # for each cache line that those bytes touch
    converted_element: float = 0.00871
    warp_step: float = 0.718
    warp_load: float = 4.43
    output: float = 0.0799
    output_op: float = 0.006  # for each instruction of the epilogue's formulas
    warp_sum: float = 0.0664  # for each sum that passes through shared memory
    warp: float = 13.5
    step_latency: float = 148.0
    serial_product: float = 2.63  # a warp's products, as a multiple of their share of the multiprocessor's time
    serial_load: float = 10.8  # for each load of one thread
    serial_byte: float = 0.000689
    output_latency: float = 38.5  # for each vector that one thread finishes
    workgroup_latency: float = 544.0
    code: float = 1.02  # for fetching the instructions of one load once
    fixed: float = 24.6
    overlap: float = 2.1  # the norm that combines throughput and latency: 1 adds them, and infinity takes the larger


class CellCosts(NamedTuple):
    """Nanoseconds of one step in the kernel for dense cells."""

    formulas: float = 200
    barrier: float = 4.0  # for each warp
    product: float = 0.14  # for each multiply-add of a warp
    serial_product: float = 0.55  # the same, where a warp has the multiprocessor to itself
    operand: float = 0.3  # for each value that a warp reads from shared memory
    stored_sum: float = 0.6  # for each partial sum that a warp writes there
    partial_sum: float = 2.5  # for each that one thread then adds
    streamed_word: float = 0.03  # for each weight that the registers do not hold
    load: float = 100  # for each round trip that those take


class StreamCosts(NamedTuple):
    """Nanoseconds in the kernels that only stream through memory, and between kernels."""

    barrier: float = 2200  # a dispatch that waits for the one before it
    side_barrier: float = 1000  # the same where other work hides most of the wait
    turn_latency: float = 350  # a dependent round trip to the L2 cache
    word: float = 0.1  # of one multiprocessor, for each word that it reads or writes
    partial_sum: float = 2e-3  # of the whole device, for each partial sum that is written and read again
    chain_link: float = 500  # the least that a stage of a chain takes
    chain_saving: float = 200  # of a dispatch's own start, which a stage of a chain does without


_DIRECT, _GEMM, _CELL, _STREAM = DirectCosts(), GemmCosts(), CellCosts(), StreamCosts()


@dataclass(frozen=True)
class Machine:
    """The defaults describe the least that Vulkan 1.1 and this back end require, on a mid-sized GPU."""

    max_threads: int = 128  # in a workgroup; a power of two
    max_workgroups: int = 65535  # along one axis of a dispatch
    max_buffers: int = MIN_BUFFERS  # descriptors in a dispatch
    shared_words: int = 4096  # of one workgroup
    page_words: int = 2**25  # what one descriptor covers; a multiple of the alignment
    alignment_words: int = 64
    allocation_words: int = 2**28
    heap_words: int = 2**28
    import_alignment_words: int = 0  # of ordinary host memory that the device can use; 0 if it cannot
    staging_words: int = 2**22  # of each buffer that arrays pass through on their way to and from the device

    software: bool = False  # it runs on the CPU: compiling is slow, and Mesa ends loops after 65,535 turns in all
    vulkan_memory_model: bool = False  # lets a workgroup pass tensors between stages through its own cache
    matrices: tuple[MatrixShape, ...] = ()
    subgroup_size: int = WARP  # of the matrix products

    units: int = 16  # multiprocessors
    unit_registers: int = 2**16
    unit_shared_words: int = 25_600
    unit_threads: int = 2048
    unit_workgroups: int = 32
    thread_registers: int = 255

    direct: DirectCosts = _DIRECT
    chained_direct: DirectCosts = _CHAINED_DIRECT  # as one stage of a chain
    gemm: GemmCosts = _GEMM
    cell: CellCosts = _CELL
    stream: StreamCosts = _STREAM

    def matrix(self, element: Element) -> MatrixShape | None:
        return next((shape for shape in self.matrices if shape.element is element), None)


@dataclass(frozen=True)
class PlanOptions:
    """Choices that the planner otherwise makes alone. Tests and benchmarks/calibrate.py set them."""

    linear: Literal["direct", "gemm"] | None = None  # the kernel of every linear op that can take it
    chains: bool | None = None  # never, or wherever they are legal
    choose_tile: Callable[[Any], int] | None = None  # picks from the offers of compiler/stages.py, the quickest first
    long_row: int = 2**14  # the most values that one workgroup reduces while others idle
    align_from: int = 2**20  # the multiply-adds for each multiprocessor from which a GEMM pads odd channels
    narrow_from: int = 2**18  # the size from which mixed precision stores a tensor in 16 bits
    submit_dispatches: int = 2**11  # enough to hide the cost of a submit, yet quick to record
    piece_words: int = 2**19  # of host data that is copied while the device works on the piece before
