"""Fitting the Vulkan back end's cost models to the timings of many tiles of the workloads' own kernels."""

import itertools
import math
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from threading import Barrier
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from benchmarks.calibration.programs import training_program
from benchmarks.chains.spec import Chain
from benchmarks.workloads import WORKLOADS
from tinynet._util.intmath import round_up
from tinynet.backends.vulkan import VulkanBackend
from tinynet.backends.vulkan.compiler import direct_search, gemm_search
from tinynet.backends.vulkan.compiler.chains import chain_budget, chain_stage
from tinynet.backends.vulkan.compiler.dispatch_graph import DispatchGraph
from tinynet.backends.vulkan.compiler.scheduling import write_kernel
from tinynet.backends.vulkan.compiler.stages import Budget, Offer, main_stage
from tinynet.backends.vulkan.driver.commands import Commands, Dispatch, bind
from tinynet.backends.vulkan.driver.device import Device, Submitter
from tinynet.backends.vulkan.driver.memory import Region, regions
from tinynet.backends.vulkan.kernels.direct import DirectTile
from tinynet.backends.vulkan.kernels.gemm_tile import GemmTile
from tinynet.backends.vulkan.kernels.group import Group
from tinynet.backends.vulkan.kernels.tensors import Method
from tinynet.backends.vulkan.kernels.writer import Kernel
from tinynet.backends.vulkan.machine import Machine, PlanOptions
from tinynet.backends.vulkan.runtime.executable import VulkanExecutable
from tinynet.backends.vulkan.runtime.staging import Staging

SCRATCH_WORDS = 2**26
REPEATS, ROUNDS, LEAST_SECONDS = 16, 3, 0.4
TILES, MEDIUM_FLOPS = 50, 2e9
PLAUSIBLE = 2.5  # tiles up to this many times the best estimate are tried
CHOICE_SHARPNESS = 50  # a tile that is estimated 2% slower than the best counts about a third as much
TIMING_NOISE, ERROR_WEIGHT, PRIOR_WEIGHT, FIT_ITERATIONS = 0.03, 0.4, 1e-4, 25
SUBMIT_SECONDS = 12e-6  # an empty submit and its wait, which the repeats of a kernel share


class Sample(NamedTuple):
    model: str  # a field of `Machine`
    problem: Any
    tile: tuple[int, ...]
    chained: bool
    nanoseconds: float  # with the barrier before it
    where: str


class Job(NamedTuple):
    workload: Chain
    batch: int
    precision: str
    options: PlanOptions
    chained: bool
    tiles: int  # to try for each kernel
    seconds: float  # to compile for
    seed: int = 0


def gemm_model(machine: Machine) -> str:
    return "gemm" if machine.matrices else "float_gemm"


def repeated(device: Device, work: Sequence[Sequence[Dispatch]]) -> Commands:
    """`REPEATS` runs of these levels of dispatches, each with a barrier."""
    return Commands(device, [*work] * REPEATS)


def seconds(device: Device, commands: Sequence[Commands]) -> list[float]:
    """The best time of one run of each. The rounds follow without a pause, as an idle GPU lowers its clock."""
    submitter, best, end = Submitter(device), [math.inf] * len(commands), time.perf_counter() + LEAST_SECONDS
    for rounds in itertools.count():
        if rounds >= ROUNDS and time.perf_counter() > end:
            break
        for number, each in enumerate(commands):
            start = time.perf_counter()
            submitter.start([each])
            submitter.wait()
            best[number] = min(best[number], time.perf_counter() - start)
    return [(each - SUBMIT_SECONDS) / REPEATS for each in best]


class Bench:
    """Runs kernels on random data. Processes take turns on the device."""

    def __init__(self, device: int, lock: AbstractContextManager[Any]) -> None:
        self.device, self.lock = VulkanBackend(device).device, lock
        self.read, self.written = (regions(self.device, [SCRATCH_WORDS])[0] for _ in range(2))
        noise = np.random.default_rng(0).standard_normal(self.device.machine.staging_words, np.float32)
        with lock:
            starts = range(0, SCRATCH_WORDS, len(noise))
            self.device.part(Staging).upload((noise, self.read.part(start, len(noise))) for start in starts)

    def _bound(self, kernel: Kernel) -> list[Dispatch]:
        places: dict[Any, Region] = {}
        used = {False: 0, True: 0}
        for key, words, written in kernel.bindings:
            places[key] = (self.written if written else self.read).part(used[written], words)
            used[written] += round_up(words, 64)
        return bind(self.device, [kernel], places) if max(used.values()) <= SCRATCH_WORDS else []

    def _tiles(self, graph: DispatchGraph, group: Group, job: Job) -> Iterator[tuple[Any, Any, Kernel]]:
        plan, rng = graph.plan, random.Random(job.seed)
        budget, chosen = (
            Budget(plan.batch, plan.machine, split_cost=plan.machine.stream.barrier),
            list[tuple[Offer, int]](),
        )
        if job.chained:
            budget = chain_budget(graph.groups, plan)

        def choose(offers: list[Offer]) -> int:
            if not chosen:  # the model's favourites, and then others that it does not rule out
                plausible = [
                    i for i, offer in enumerate(offers) if offer.nanoseconds <= PLAUSIBLE * offers[0].nanoseconds
                ]
                best, others = plausible[: max(job.tiles // 5, 1)], plausible[max(job.tiles // 5, 1) :]
                weights = [1 / (rank + job.tiles) for rank in range(len(others))]
                drawn = rng.choices(others, weights, k=job.tiles - len(best)) if others else []
                picks = list(dict.fromkeys(best[1:] + drawn))
                chosen.extend((offers[i], i) for i in [0, *rng.sample(picks, len(picks))])
            return chosen[turn][1]

        plan, turn = replace(plan, options=replace(job.options, choose_tile=choose)), 0
        while turn < max(len(chosen), 1) and (stage := main_stage(group, plan, budget)):
            offer = chosen[turn][0]
            yield (
                offer.key,
                tuple(offer.tile),
                write_kernel([chain_stage([stage], budget, {}, plan) if job.chained else stage], plan),
            )
            turn += 1

    def measure(self, job: Job, barrier: Barrier) -> list[Sample]:
        """Nobody times until all have compiled, since making a pipeline interrupts the device."""
        deadline, mixed = time.monotonic() + job.seconds, job.precision == "mixed"
        program, options = training_program(job.workload), replace(job.options, chains=False)
        graph = VulkanExecutable(self.device, program, options, mixed=mixed).graph(job.batch)
        kernels = {}
        for number, group in enumerate(graph.groups):
            if group.anchor is not None and not (job.chained and (group.split or not group.space.batched)):
                gemm = graph.plan.methods[group.anchor] is Method.GEMM
                model = gemm_model(self.device.machine) if gemm else "chained_direct" if job.chained else "direct"
                where = f"{job.workload.name} {job.batch} {job.precision} {number} {group.anchor.op.name}"
                kernels[group.anchor.op, group.anchor.attrs["geometry"]] = model, where, self._tiles(graph, group, job)
        bound = []
        for _, (model, where, tiles) in itertools.product(range(job.tiles), kernels.values()):
            if time.monotonic() < deadline and (found := next(tiles, None)):
                bound.append((Sample(model, found[0], found[1], job.chained, 0, where), self._bound(found[2])))
        commands = {sample: repeated(self.device, [dispatches]) for sample, dispatches in bound if dispatches}
        barrier.wait()
        with self.lock:
            times = seconds(self.device, list(commands.values()))
        barrier.wait()
        return [sample._replace(nanoseconds=1e9 * each) for sample, each in zip(commands, times, strict=True)]


_worker: list[Any] = []  # the device, the lock and the barrier of a worker process


def _measure(job: Job) -> list[Sample]:
    device, lock, barrier = _worker
    return Bench(device, lock).measure(job, barrier)


def _start(*shared: Any) -> None:
    _worker.extend(shared)


def measure(jobs: Sequence[Job], device: int = 0) -> Iterator[list[Sample]]:
    """Each core writes and compiles the kernels of one job."""
    context, cores = multiprocessing.get_context("spawn"), os.cpu_count() or 1
    for wave in (jobs[start : start + cores] for start in range(0, len(jobs), cores)):
        with context.Pool(len(wave), _start, (device, context.Lock(), context.Barrier(len(wave)))) as pool:
            yield from pool.map(_measure, wave, chunksize=1)


def estimator(samples: Sequence[Sample], machine: Machine) -> Callable[[Sequence[float]], Any]:
    """The model's times for samples of one kernel, as a function of its constants. Equal problems must be together."""
    first = samples[0]
    runs = [
        (problem, np.array([s.tile for s in run]).T) for problem, run in itertools.groupby(samples, lambda s: s.problem)
    ]

    def estimate(constants: Sequence[float]) -> Any:
        trial = replace(machine, **{first.model: getattr(machine, first.model)._make(constants)})
        trial = direct_search.chained_machine(trial) if first.chained else trial
        if first.model.endswith("gemm"):
            times = [gemm_search.nanoseconds(shape, engine, GemmTile(*tiles), trial) for (shape, engine), tiles in runs]
        else:
            times = [direct_search.nanoseconds(problem, DirectTile(*tiles), trial) for problem, tiles in runs]
        return np.concatenate(times) + machine.stream.barrier

    return estimate


def fit(samples: Sequence[Sample], machine: Machine, model: str) -> tuple[Any, float]:
    """One model's constants, and how much slower than the best measured tile its choice is, as a geometric mean."""
    kernels: dict[Any, list[Sample]] = {}
    for sample in sorted(samples, key=lambda sample: hash(sample.problem)):
        if sample.model == model:
            kernels.setdefault((sample.where, sample.chained), []).append(sample)
    cases = [(estimator(each, machine), np.array([sample.nanoseconds for sample in each])) for each in kernels.values()]
    start = np.log(getattr(machine, model))
    importance = [math.sqrt(measured.min()) for _, measured in cases]

    def loss(logarithms: Any) -> float:
        """The regret of choosing among the tiles that are estimated about best, and the error on quick tiles."""
        losses = []
        for estimate, measured in cases:
            estimated, slowness = estimate(np.exp(logarithms)), measured / measured.min()
            regret = np.average(np.log(slowness), weights=(estimated.min() / estimated) ** CHOICE_SHARPNESS)
            error = np.average(np.hypot(np.log(estimated / measured), TIMING_NOISE), weights=slowness**-3)
            losses.append(regret + ERROR_WEIGHT * error)
        return float(np.average(losses, weights=importance) + PRIOR_WEIGHT * np.square(logarithms - start).sum())

    constants = np.exp(minimize(loss, start, method="L-BFGS-B", options={"maxiter": FIT_ITERATIONS}).x)
    regrets = [measured[estimate(constants).argmin()] / measured.min() for estimate, measured in cases]
    return getattr(machine, model)._make(float(f"{x:.3g}") for x in constants), float(np.exp(np.log(regrets).mean()))


def calibrate(backend: VulkanBackend, seconds: float) -> str:
    """The fitted constants as Python, for machine.py. Each job compiles tiles for that many seconds."""
    gemm, direct = PlanOptions(linear="gemm"), PlanOptions(linear="direct")
    chains = [workload for workload in WORKLOADS.values() if isinstance(workload, Chain)]
    jobs = []
    for workload in chains:
        if workload.flops(training=True) * workload.batch < MEDIUM_FLOPS:
            jobs += [
                Job(workload, workload.batch, "float32", direct, chained, TILES, seconds) for chained in (False, True)
            ]
        else:
            jobs += [Job(workload, workload.batch, each, gemm, False, TILES, seconds) for each in ("float32", "mixed")]
    samples, lines = [sample for found in measure(jobs, backend.index) for sample in found], []
    for model in ("direct", "chained_direct", gemm_model(backend.device.machine)):
        if not any(sample.model == model for sample in samples):
            raise RuntimeError(f"no tile of the {model} kernel compiled in {seconds:g} s; allow more with --seconds")
        constants, regret = fit(samples, backend.device.machine, model)
        print(
            f"{model}: its choices take {regret:.2f} times as long as the best tiles that were tried", file=sys.stderr
        )
        lines.append(f"{model}={constants},")
    return "\n".join(lines)
