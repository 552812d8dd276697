"""What the measurements share: clocks, fresh processes and tables."""

import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import tinynet as tn
from benchmarks import report
from benchmarks.task import Array, Run, repeated
from benchmarks.worker import Stopwatch

T = TypeVar("T")

ROUNDS, SECONDS = 5, 0.1
_MEGABYTES_PER_UNIT = (1 if sys.platform == "darwin" else 1024) / 1e6  # of ru_maxrss


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def medians(*runs: Run) -> list[float]:
    """For each run, the seconds that one repetition takes, from interleaved rounds after a warm-up."""
    watch = Stopwatch()
    for number, run in enumerate(runs):
        run(1)
        watch.runs[str(number)], watch.counts[str(number)] = run, 1
    rounds = [[watch.round(name, SECONDS) for name in watch.runs] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def median_calls(*calls: Callable[[], object]) -> list[float]:
    return medians(*map(repeated, calls))


def training(net: tn.Graph, x: Array, y: Array, loss: str, batch: int, **options: Any) -> Run:
    return lambda epochs: net.fit(x, y, loss=loss, epochs=epochs, batch_size=batch, progress=False, **options)


def processes(count: int) -> ProcessPoolExecutor:
    # A spawned process would start with this one's peak memory on its record.
    return ProcessPoolExecutor(count, multiprocessing.get_context("forkserver"))


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    with processes(1) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes() -> float:
    """The most resident memory that this process has had."""
    import resource  # Windows lacks it, and can run the other measurements.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MEGABYTES_PER_UNIT


def command_megabytes(command: Sequence[str]) -> float:
    """The peak memory of a command. A small process starts it, since it would inherit the record of this one."""
    children = "resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss"
    code = f"import resource, subprocess; subprocess.check_output({list(command)}); print({children})"
    return int(subprocess.check_output([sys.executable, "-c", code])) * _MEGABYTES_PER_UNIT


def formatted(number: float) -> str:
    return f"{number:,.{(abs(number) < 100) + (abs(number) < 10)}f}"


def tabulated(heads: Sequence[str], rows: Mapping[str, Sequence[float]]) -> str:
    """The first head is that of the rows' names."""
    cells = [[name, *map(formatted, row)] for name, row in rows.items()]
    return report.table_of_rows(heads, cells)
