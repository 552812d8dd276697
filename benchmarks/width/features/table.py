"""Timing the jobs, each size in a process of its own."""

import contextlib
import gc
import logging
import multiprocessing
import statistics
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

import tinynet as tn
from benchmarks import report
from benchmarks.width.features import shipping, training
from benchmarks.width.measuring import command_megabytes, formatted, in_fresh_process, peak_megabytes, seconds
from benchmarks.worker import settle

JOBS = [*training.JOBS, *shipping.JOBS]
LARGE = 10
ROUNDS, ROUND_SECONDS = 3, 0.03


class _Result(NamedTuple):
    megabytes: float
    first: float  # the milliseconds of our first call, with its planning and the imports that it needs
    later: list[float]  # those of a later call, ours and then the peer's


@contextlib.contextmanager
def _quiet_folder() -> Iterator[None]:
    """Work in an empty folder, without the peers' advice on their settings."""
    torch.set_num_threads(tn.get_threads())
    gc.freeze()  # A user's process would not hold the peers' objects, which every collection would walk.
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), warnings.catch_warnings(action="ignore"):
        yield


def _measure(number: int, scale: int) -> _Result:
    job, before = JOBS[number], peak_megabytes()
    with _quiet_folder():
        calls = [job.ours(scale)]
        first = seconds(calls[0]) * 1e3
        megabytes = command_megabytes(job.command) if job.command else peak_megabytes() - before
        if job.peer:
            calls.append(job.peer(scale))
            calls[1]()
        times: list[list[float]] = [[] for _ in calls]
        for _ in range(ROUNDS):
            for call, own in zip(calls, times, strict=True):
                settle()
                taken = [seconds(call)]
                while sum(taken) < ROUND_SECONDS:
                    taken.append(seconds(call))
                own.append(statistics.median(taken) * 1e3)
    return _Result(megabytes, first, list(map(statistics.median, times)))


def _peer_megabytes(number: int) -> float:
    setup, before = JOBS[number].peer, peak_megabytes()
    assert setup
    with _quiet_folder():
        setup(LARGE)()
    return peak_megabytes() - before


def _row(number: int) -> list[str]:
    job = JOBS[number]
    small, large = (in_fresh_process(_measure, number, scale) for scale in (1, LARGE))
    times = map(formatted, (small.first, small.later[0], large.later[0]))
    ours = [job.name, job.size, *times, f"{small.megabytes:.0f}", f"{large.megabytes:.0f}"]
    if not job.peer:
        return [*ours, "", "", "", ""]
    ratios = (formatted(theirs / own) for own, theirs in (small.later, large.later))
    return [*ours, job.peer_name, *ratios, f"{in_fresh_process(_peer_megabytes, number):.0f}"]


def table(numbers: Iterable[int]) -> str:
    """A row for each of these jobs."""
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])  # PyTorch's optimizers import the latter.
    heads = ["Job", "Usual size", "First call, ms", "ms", "ms, ×10", "MB", "MB, ×10"]
    heads += ["Peer", "Speed-up", "Speed-up, ×10", "Its MB, ×10"]
    rows = []
    for number in numbers:
        rows.append(_row(number))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)  # The whole table takes minutes.
    return report.table_of_rows(heads, rows)
