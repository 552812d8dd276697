"""Fitting a CPU `Machine` to this processor.

Each kernel is timed alone, on one thread and with its data in cache, and the constants of its cost model are fitted to
those times. With them fixed, the benchmark workloads are timed under forced partitions, which gives the costs of memory
and of threads. Predictions come from the planner's own functions, so the fit cannot drift from the model.

A cycle here is the time of `fmas_per_cycle` vector multiply-adds at their peak rate, so no clock rate is needed.
Cache sizes are read from the system. Fields in none of the lists below keep their defaults.
"""

import dataclasses
import functools
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

import tinynet as tn
from benchmarks.calibration.fitting import Sample, best_seconds, fit, typical_error
from benchmarks.calibration.programs import inference_program, training_program
from benchmarks.chains.spec import Chain, Conv
from benchmarks.workloads import CHAINS
from tinynet import ops
from tinynet._cpu import ffi, lib
from tinynet.backends.cpu import CpuBackend, Machine, Partition, PlanOptions
from tinynet.backends.cpu.buffers import FIRST_STAGE
from tinynet.backends.cpu.conv.forward import emit_linear
from tinynet.backends.cpu.conv.igemm import GemmCall, best_tile, operand_fields, tile_cost
from tinynet.backends.cpu.conv.indirection import strided
from tinynet.backends.cpu.conv.vectorization import Strategy, Vectorization
from tinynet.backends.cpu.conv.weight_gradient import emit_weight_gradient
from tinynet.backends.cpu.conv.winograd_plan import WinogradPlan, plan_convolution, plan_gradient
from tinynet.backends.cpu.executable import CpuExecutable
from tinynet.backends.cpu.isa import Tile
from tinynet.backends.cpu.kernels.copy import CopyLoop, copy_cycles, emit_copy
from tinynet.backends.cpu.kernels.elementwise import elementwise_cycles, emit_elementwise
from tinynet.backends.cpu.layout import Layout
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import PlanBuilder
from tinynet.backends.cpu.planning.analysis import ProgramAnalysis
from tinynet.backends.cpu.planning.partition import PartitionSearch
from tinynet.ir.variable import aligned_zeros
from tinynet.ops.convolution import weight_gradient

Samples: TypeAlias = Iterator[Sample[Machine]]

GEMM_FIELDS = (
    "fma_latency_cycles",
    "loads_per_cycle",
    "instructions_per_cycle",
    "dot_load_cycles",
    "k_step_cycles",
    "k_step_cycles_per_m",
    "k_step_cycles_per_n",
    "tile_cycles",
    "accumulator_cycles",
    "reduced_accumulator_cycles",
)
POOLING_FIELDS = ("pooling_cycles_per_vector", "pooling_cycles_per_tap")
COPY_FIELDS = ("copy_cycles", "copy_cycles_per_vector")
ELEMENTWISE_FIELDS = ("elementwise_cycles", "elementwise_cycles_per_operation", "elementwise_tile_cycles")
WINOGRAD_FIELDS = (
    "winograd_cycles_per_loaded_vector",
    "winograd_cycles_per_point",
    "winograd_strip_cycles_per_point",
    "winograd_filter_cycles",
    "winograd_filter_cycles_per_point",
    "winograd_far_read_cycles",
    "winograd_far_write_cycles",
    "winograd_transposition_slowdown",
    "winograd_cycles_per_tile",
)
MEMORY_FIELDS = (
    "near_cycles_per_word",
    "far_cycles_per_word",
    "weight_traffic_fraction",
    "unaligned_load_width",
    "set_conflict_vectors",
)
THREAD_FIELDS = (
    "wake_cycles",
    "barrier_cycles",
    "barrier_cycles_per_thread",
    "halo_cycles_per_word",
    "all_to_all_cycles_per_word",
    "partial_reduction_cycles_per_word",
    "weight_broadcast_cycles_per_word",
)

_PEAK_ITERATIONS = 100_000
_KERNEL_REPEATS = 200  # in one C call, which hides the cost of calling from Python
_TILES_PER_SIDE = 4  # of a timed GEMM
_WINOGRAD_LAYERS = (16, 16), (24, 28), (48, 8), (64, 16), (128, 8), (192, 4)  # channels, and the image's side
_PARTITIONS_PER_PROGRAM = 6
_BUSY_LOAD = 1.0  # the load average from which another process is likely to hold a core


class Stopwatch:
    """Times work in the cost models' cycles."""

    def __init__(self, target: Target, seconds: float) -> None:
        """It spends `seconds` on each measurement."""
        self.target, self._seconds = target, seconds
        fma_loop = functools.partial(lib.tn_fma_loop, target.isa.index, 1, _PEAK_ITERATIONS)
        fmas = fma_loop() / (2 * target.simd_width)  # each is two operations in each lane
        self.cycles_per_second = fmas / target.machine.fmas_per_cycle / best_seconds(fma_loop, 10 * seconds)

    def cycles(self, work: Callable[[], object]) -> float:
        return float(best_seconds(work, self._seconds) * self.cycles_per_second)

    def new_builder(self, target: Target | None = None, lanes: int | None = None) -> PlanBuilder:
        """An empty plan for one thread and, by default, one vector of samples."""
        builder = PlanBuilder(target or self.target, Partition(lanes or self.target.simd_width, 1, 1), blocks=1)
        builder.stage = FIRST_STAGE.next()
        return builder

    def plan_cycles(self, builder: PlanBuilder, repeats: int = _KERNEL_REPEATS) -> float:
        """The time of one step of a plan that has no inputs or outputs."""
        plan, lanes = builder.finish(commit_stage=builder.stage.next()), builder.lanes
        workspace = aligned_zeros((plan.workspace_words,))
        bases = ffi.new("void *[]", [ffi.NULL, ffi.from_buffer(workspace)])
        total = self.cycles(
            lambda: lib.tn_run(plan.handle, ffi.NULL, bases, ffi.NULL, 0, repeats * lanes, lanes, False)
        )
        return total / repeats


def _gemm_cycles(watch: Stopwatch, ukernel: int, tile: Tile, m: int, n: int, k: int) -> float:
    """Time one GEMM. Its operands overlap like the windows of a convolution, which keeps them in L1."""
    builder, width = watch.new_builder(), watch.target.simd_width
    a_step = width if ukernel == lib.UKERNEL_DOT else 1
    c_step = 1 if ukernel == lib.UKERNEL_DOT else width
    a, b, c = (builder.allocate(words, batched=True) for words in ((m + k) * a_step, (n + k) * width, m * n * c_step))
    call = GemmCall(builder, ukernel, lib.SPLIT_GROUPS, "samples")
    tables = strided(m, a_step, n * c_step, 0), strided(n, width, c_step, 0), strided(k, a_step, width)
    call.add(*tables, lib.INIT_ZERO, tile=tile)
    call.emit(operand_fields(builder, a, b, c))
    return watch.plan_cycles(builder)


def _predict_gemm(ukernel: int, tile: Tile, k: int, machine: Machine) -> float:
    per_k_step, fixed = tile_cost(machine, ukernel, tile)
    return _TILES_PER_SIDE**2 * (k * per_k_step + fixed)


def gemm_samples(watch: Stopwatch) -> Samples:
    """Every float tile, with a short K that shows its fixed cost and a long one that shows its throughput."""
    for ukernel in (lib.UKERNEL_BROADCAST, lib.UKERNEL_DOT):
        for tile in watch.target.isa.float_tiles:
            for k in (8, 128):
                measured = _gemm_cycles(watch, ukernel, tile, _TILES_PER_SIDE * tile.mr, _TILES_PER_SIDE * tile.nr, k)
                yield Sample(measured, functools.partial(_predict_gemm, ukernel, tile, k))


def pooling_samples(watch: Stopwatch) -> Samples:
    """Max pooling with windows of several sizes."""
    vectors = 128

    def predict(taps: int, machine: Machine) -> float:
        return best_tile(watch.target._replace(machine=machine), 1, vectors, taps, lib.UKERNEL_POOL_MAX).cycles

    for taps in (2, 4, 9, 25):
        measured = _gemm_cycles(watch, lib.UKERNEL_POOL_MAX, Tile(1, 1), 1, vectors, taps)
        yield Sample(measured, functools.partial(predict, taps))


def copy_samples(watch: Stopwatch) -> Samples:
    """Transpositions, which are what most of a plan's copies are."""
    width = watch.target.simd_width
    for columns in (width, 4 * width, 16 * width, 64 * width):
        builder, words = watch.new_builder(), width * columns
        source, target = builder.allocate(words, batched=True), builder.allocate(words, batched=True)
        emit_copy(builder, source, target, [CopyLoop(columns, 1, width), CopyLoop(width, columns, 1)])
        yield Sample(watch.plan_cycles(builder), functools.partial(copy_cycles, words=words, simd_width=width))


def _elementwise_sample(watch: Stopwatch, x: tn.Tensor, y: tn.Tensor) -> Sample[Machine]:
    analysis, builder = ProgramAnalysis(tn.Program((x,), (y,)), watch.target), watch.new_builder()
    ((kernel, code),) = analysis.bytecode.items()
    emit_elementwise(Layout(builder, analysis.program.nodes, {}), kernel, code, set())

    def predict(machine: Machine) -> float:
        return elementwise_cycles(watch.target._replace(machine=machine), kernel, code, builder.lanes)

    return Sample(watch.plan_cycles(builder), predict)


def elementwise_samples(watch: Stopwatch) -> Samples:
    """Cheap and costly formulas, with and without an operand for each channel."""
    for channels, cells in ((2, 4), (4, 16), (16, 16), (4, 64)):
        x = tn.Input((channels, cells))
        per_channel = np.arange(2.0, 2 + channels)[:, None]
        for y in (x + 1, ops.maximum(x * x - x, 0.5), ops.tanh(x), ops.exp(x) / (x + 2), x * per_channel):
            yield _elementwise_sample(watch, x, y)


def _winograd_sample(watch: Stopwatch, analysis: ProgramAnalysis, node: tn.Tensor, lanes: int) -> Sample[Machine]:
    conv, builder = analysis.problems[node], watch.new_builder(analysis.target, lanes)

    def plan(machine: Machine) -> WinogradPlan:
        target = analysis.target._replace(machine=machine)
        if node.op is weight_gradient:
            found = plan_gradient(target, conv, lanes, math.inf)
        else:
            found = plan_convolution(target, conv, lanes, math.inf, False)
        assert found
        return found

    layout, chosen = Layout(builder, analysis.program.nodes, {}), plan(analysis.target.machine)
    if node.op is weight_gradient:
        emit_weight_gradient(layout, node, conv, set())
    else:
        emit_linear(layout, node, conv, Vectorization(Strategy.WINOGRAD, chosen.cycles, winograd=chosen), False)
    return Sample(watch.plan_cycles(builder, repeats=1), lambda machine: plan(machine).cycles)


def winograd_samples(watch: Stopwatch) -> Samples:
    """3×3 convolutions and their weight gradients, on a vector of samples and on one sample."""
    target = watch.target._replace(options=PlanOptions(winograd_tile=4))
    for channels, side in _WINOGRAD_LAYERS:
        chain = Chain("layer", (channels, side, side), 1, "mse", (Conv(channels, 3),))
        analysis = ProgramAnalysis(training_program(chain), target)
        for node, lanes in itertools.product(analysis.problems, (target.simd_width, 1)):
            yield _winograd_sample(watch, analysis, node, lanes)


def _step_sample(
    watch: Stopwatch, analysis: ProgramAnalysis, program: tn.Program, batch: int, partition: Partition
) -> Sample[Machine]:
    executable = CpuExecutable(program, watch.target._replace(options=PlanOptions(partition)))
    rng = np.random.default_rng(0)
    # Zeros and ones are valid as images, targets and class labels alike.
    data = tn.Data([rng.integers(0, 2, (batch, *x.shape)).astype(np.float32) for x in program.inputs], batch)
    search = PartitionSearch(analysis)
    measured = watch.cycles(lambda: executable.run(data, batch))
    return Sample(measured, lambda machine: search.with_machine(machine).estimate(batch, partition))


def step_samples(watch: Stopwatch, *, threaded: bool) -> Samples:
    """Training steps and predictions of the workloads, under an even selection of their candidate partitions."""
    for chain in CHAINS:
        for program in (training_program(chain), inference_program(chain)):
            analysis = ProgramAnalysis(program, watch.target)
            candidates = PartitionSearch(analysis).candidates(chain.batch, tn.get_threads())
            candidates = [partition for partition in candidates if (partition.threads > 1) == threaded]
            for partition in candidates[:: max(1, len(candidates) // _PARTITIONS_PER_PROGRAM)]:
                yield _step_sample(watch, analysis, program, chain.batch, partition)


def calibrate(backend: CpuBackend, seconds: float) -> Machine:
    """Fit the back end's machine, spending `seconds` on each measurement, and report the errors to standard error."""
    if (load := os.getloadavg()[0]) >= _BUSY_LOAD:
        print(f"warning: the load average is {load:.1f}, so the costs of threads will be too high", file=sys.stderr)
    watch = Stopwatch(backend.target, seconds)
    print(f"{backend.description}: {watch.cycles_per_second / 1e9:.2f} billion cycles a second", file=sys.stderr)
    parts: list[tuple[str, Sequence[str], Callable[[Stopwatch], Samples]]] = [
        ("GEMM", GEMM_FIELDS, gemm_samples),
        ("pooling", POOLING_FIELDS, pooling_samples),
        ("copies", COPY_FIELDS, copy_samples),
        ("elementwise", ELEMENTWISE_FIELDS, elementwise_samples),
        ("Winograd", WINOGRAD_FIELDS, winograd_samples),
        ("memory", MEMORY_FIELDS, functools.partial(step_samples, threaded=False)),
        ("threads", THREAD_FIELDS, functools.partial(step_samples, threaded=True)),
    ]
    for name, fields, measure in parts:
        before, samples = watch.target.machine, list(measure(watch))
        if not samples:
            print(f"{name}: not fitted, because only one thread is in use", file=sys.stderr)
            continue
        after = fit(before, fields, samples)
        errors = f"{typical_error(before, samples):.0%} before and {typical_error(after, samples):.0%} after"
        print(f"{name}: {len(samples)} measurements, with a typical error of {errors}", file=sys.stderr)
        watch.target = watch.target._replace(machine=after)
    return watch.target.machine


def describe(machine: Machine) -> str:
    """A Python expression for the machine, to pass as `CpuBackend(machine=...)` or to paste into machine.py."""
    changed = [field.name for field in dataclasses.fields(machine) if getattr(machine, field.name) != field.default]
    return "\n".join(["Machine(", *(f"    {name}={getattr(machine, name)!r}," for name in changed), ")"])
