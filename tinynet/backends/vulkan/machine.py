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
MESA_TURNS = 65_535  # Mesa's software device silently ends a thread's loops after this many turns in all
SOFTWARE_TURNS = 60_000  # what one loop of a kernel may take there, which leaves some for its other loops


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
    """Nanoseconds of one multiprocessor in the GEMM kernel. A step is one turn of a workgroup's loop over K.

    The defaults are for matrix units. They are fitted to rank tiles, so one constant may stand in for another.
    """

    product: float = 0.000198  # for each multiply-add of 16-bit values, or else of float32
    fragment_byte: float = 0.00346  # read from shared memory
    staged_byte: float = 0.00854  # written to shared memory
    converted_element: float = 0.00966
    conflicting_element: float = 0.0139  # staged in lines whose length is no power of two, and so share banks
    loaded_byte: float = 0.00226  # read from global memory
    loaded_line: float = 0.481  # for each cache line that those bytes touch
    warp_load: float = 1.53
    warp_step: float = 5.77
    output: float = 0.0056
    output_op: float = 0.0122  # for each instruction of the epilogue's formulas
    output_row: float = 0.761  # for each row of a warp's tile
    lone_output: float = 0.0316  # if no other workgroup multiplies meanwhile
    shared_sum: float = 0.0822  # for each further warp that has a part of an output
    step_latency: float = 208.0
    serial_product: float = 1.65  # a workgroup's products, as a multiple of their time at the full rate
    serial_byte: float = 0.00124  # for each byte that it stages
    added_fragment: float = 13.2  # for each fragment whose step is summed apart
    output_latency: float = 22.6  # for each output that one thread finishes
    workgroup_latency: float = 217.0
    fixed: float = 533.0


_FLOAT_GEMM = GemmCosts(
    product=0.00445,
    fragment_byte=0.0136,
    staged_byte=0.00634,
    converted_element=0.00966,
    conflicting_element=0.0116,
    loaded_byte=0.00198,
    loaded_line=0.425,
    warp_load=1.97,
    warp_step=11.8,
    output=0.00637,
    output_op=0.0184,
    output_row=0.383,
    lone_output=0.0286,
    shared_sum=0.06,
    step_latency=101.0,
    serial_product=0.335,
    serial_byte=0.00111,
    added_fragment=13.2,
    output_latency=42.1,
    workgroup_latency=231.0,
    fixed=813.0,
)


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
    cold_step: float = 13  # for each product in a GEMM's step; what a training step adds to the kernel timed alone
    matrix_product: float = 0.00044  # the least for a multiply-add of one multiprocessor, on its matrix units
    float_product: float = 0.006  # and without them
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
    copy_engine: bool = False  # whether it has a queue of its own for copies, which run beside kernels

    software: bool = False  # it runs on the CPU: compiling is slow, and `MESA_TURNS` limits loops
    vulkan_memory_model: bool = False  # lets a workgroup pass tensors between stages through its own cache
    matrices: tuple[MatrixShape, ...] = ()
    subgroup_size: int = WARP  # of the matrix products

    units: int = 16  # multiprocessors
    unit_registers: int = 2**16
    unit_shared_words: int = 25_600
    unit_threads: int = 2048
    unit_workgroups: int = 32
    thread_registers: int = 255
    tenants: int = 1  # the kernels that have equal parts of each multiprocessor

    direct: DirectCosts = _DIRECT
    chained_direct: DirectCosts = _CHAINED_DIRECT  # as one stage of a chain
    gemm: GemmCosts = _GEMM
    float_gemm: GemmCosts = _FLOAT_GEMM  # without matrix units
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
