"""Builds contenders in their processes, then times them one at a time in interleaved rounds."""

import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from benchmarks.contenders import Contender
from benchmarks.task import Task, Workload, on_gpu
from benchmarks.worker import Worker, WorkerError

AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1",  # what an AVX-512 run left there can crash this one
}
MIN_STEPS, MAX_STEPS = 3, 64  # in an epoch
GPU_EPOCH_BYTES = 256e6  # of data, which every contender keeps on the device
MAX_PEER_PROCESSES = 48  # alive at once; under CUDA each takes a gigabyte or two, on the host and on the device


@dataclass(frozen=True)
class Settings:
    training: bool
    backend: str
    threads: int
    rounds: int
    seconds: float  # a round's length
    jobs: int = 1  # processes that build at once
    steps: int | None = None
    timeout: float = 600

    @property
    def avx2(self) -> bool:
        return self.backend == "avx:avx2"

    def environment(self) -> dict[str, str]:
        names = ("TINYNET_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC")
        return {
            **dict.fromkeys(names, str(self.threads)),
            **(AVX2 if self.avx2 else {}),
            "JAX_PLATFORMS": "cuda" if on_gpu(self.backend) else "cpu",  # or it would quietly take the other
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # no pool of compilers lingers beside the timing
        }

    def epoch_steps(self, workload: Workload, batch: int) -> int:
        """On a GPU, long enough to hide an epoch's fixed costs. On a CPU, short enough for a slow peer."""
        if not self.training:
            return 1
        if on_gpu(self.backend):
            fitting = GPU_EPOCH_BYTES / (batch * sum(array.nbytes for array in workload.data(1)))
        else:  # a slow peer's time goes by memory traffic as much as by FLOPs
            fitting = 8e9 / (batch * (workload.flops(training=True) + 50 * workload.values()))
        return self.steps or max(MIN_STEPS, min(MAX_STEPS, int(fitting)))


@dataclass
class Entry:
    """One contender's results on one workload."""

    contender: Contender
    task: Task
    first: float = 0.0  # building and the first call
    rounds: list[float] = field(default_factory=list)  # seconds per call
    failure: str | None = None

    @property
    def seconds(self) -> float:
        """Per step or prediction."""
        return statistics.median(self.rounds) / self.task.steps

    @property
    def start_up(self) -> float:
        return max(0.0, self.first - statistics.median(self.rounds))


@dataclass
class Row:
    workload: Workload
    flops: int
    entries: dict[str, Entry]


class Race:
    def __init__(self, settings: Settings, contenders: Sequence[Contender]) -> None:
        self.settings, self.contenders = settings, contenders
        self.workers: dict[tuple[int, str], Worker] = {}

    def worker(self, slot: int, process: str) -> Worker:
        key = slot, process
        if key not in self.workers or not self.workers[key].process.is_alive():
            self.workers[key] = Worker(self.settings.environment(), self.settings.timeout)
        return self.workers[key]

    def close(self) -> None:
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(Worker.close, self.workers.values()))

    def run(self, workloads: Sequence[Workload], batch: int | None) -> Iterator[Row]:
        """With one job, a few processes serve the workloads in turn. With more, each workload has its own."""
        rows = [self._row(workload, batch or workload.batch) for workload in workloads]
        processes = {contender.process for contender in self.contenders if contender.framework != "tinynet"}
        size = MAX_PEER_PROCESSES // len(processes) if self.settings.jobs > 1 and processes else 1
        for start in range(0, len(rows), size):
            crews = [(row, self._crew(slot, row)) for slot, row in enumerate(rows[start : start + size])]
            self._build_peers(crews)
            for row, crew in crews:
                for entry in row.entries.values():
                    if entry.contender.framework == "tinynet":  # alone, for a true first-call cost
                        _build(row, [entry], crew[entry.contender.process])
                self._time(row, crew)
                yield row

    def _crew(self, slot: int, row: Row) -> dict[str, Worker]:
        return {e.contender.process: self.worker(slot, e.contender.process) for e in row.entries.values()}

    def _row(self, workload: Workload, batch: int) -> Row:
        s, steps = self.settings, self.settings.epoch_steps(workload, batch)
        entries = {
            c.name: Entry(c, Task(s.training, batch, steps, s.threads, s.backend, c.options))
            for c in self.contenders
            if c.suits(workload, self.contenders)
        }
        return Row(workload, workload.flops(s.training) * batch, entries)

    def _build_peers(self, crews: list[tuple[Row, dict[str, Worker]]]) -> None:
        """The slowest builds start first, so that none of them runs on alone at the end."""
        jobs = [
            (row, [entry for entry in row.entries.values() if entry.contender.process == process], worker)
            for row, crew in crews
            for process, worker in crew.items()
            if Contender(process).framework != "tinynet"
        ]
        jobs.sort(key=lambda job: -sum(entry.contender.build_effort(job[0].workload) for entry in job[1]))
        pool = ThreadPoolExecutor(self.settings.jobs)
        try:
            list(pool.map(lambda job: _build(*job), jobs))
        finally:
            pool.shutdown(wait=False)  # after Ctrl-C, closing the workers ends the builds

    def _time(self, row: Row, crew: dict[str, Worker]) -> None:
        for _ in range(self.settings.rounds):
            for name, entry in row.entries.items():
                if not entry.failure:
                    try:
                        entry.rounds.append(crew[entry.contender.process].call("round", name, self.settings.seconds))
                    except WorkerError as error:
                        _fail(row, entry, error)
        for worker in crew.values():
            if worker.process.is_alive():
                worker.call("forget")


def _build(row: Row, entries: list[Entry], worker: Worker) -> None:
    for entry in entries:
        name = entry.contender.name
        try:
            entry.first = worker.call("build", name, entry.contender.framework, row.workload, entry.task)
        except WorkerError as error:
            _fail(row, entry, error)
        else:
            sys.stderr.write(f"built {name} for {row.workload.name} in {entry.first:.1f} s\n")


def _fail(row: Row, entry: Entry, error: WorkerError) -> None:
    entry.failure = str(error)
    print(f"{entry.contender.name} failed on {row.workload.name}: {error}", file=sys.stderr)
