"""A process that builds contenders and times them on request, apart from other frameworks' threads and settings."""

import importlib
import math
import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.task import Run, Task, Workload


class WorkerError(RuntimeError):
    pass


class Worker:
    """Calls the methods of a `Stopwatch` in another process."""

    def __init__(self, environment: dict[str, str], timeout: float) -> None:
        self.timeout = timeout
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, environment))
        self.process.start()
        far_end.close()

    def call(self, method: str, *arguments: object) -> Any:
        try:
            self.pipe.send((method, arguments))
            if not self.pipe.poll(self.timeout):
                self.close()
                raise WorkerError(f"no answer in {self.timeout:g} s")
            result = self.pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise WorkerError(f"its process ended with the code {self.process.exitcode}") from None
        if isinstance(result, WorkerError):
            raise result
        return result

    def close(self) -> None:
        self.pipe.close()  # an idle process then ends by itself
        self.process.join(3)
        self.process.kill()
        self.process.join()


class Stopwatch:
    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}
        self.counts: dict[str, int] = {}

    def build(self, name: str, framework: str, workload: Workload, task: Task) -> float:
        """The seconds that building and the first call take, without imports and making the data."""
        builder = importlib.import_module(f"{workload.builders}.with_{framework}")
        data = workload.data(task.steps * task.batch)
        start = time.perf_counter()
        self.runs[name], self.counts[name] = builder.build(workload, task, *data), 1
        self.runs[name](1)
        return time.perf_counter() - start

    def round(self, name: str, seconds: float) -> float:
        """The seconds per epoch or prediction, from a run of about that length; shorter runs only size the next."""
        while True:
            count, start = self.counts[name], time.perf_counter()
            self.runs[name](count)
            elapsed = time.perf_counter() - start
            self.counts[name] = math.ceil(count * seconds / elapsed)
            if elapsed >= seconds / 2:
                return elapsed / count

    def forget(self) -> None:
        self.runs.clear()

    def survey(self, backend: str, peak: bool) -> tuple[str, float | None]:
        """The name of tinynet's back end, and the FMA peak in GFLOP/s."""
        import tinynet as tn

        name = tn.Sequential([tn.Dense(1)], input_shape=(1,), backend=backend).backend.description
        if not peak:
            return name, None
        from tinynet.backends.cpu import fma_peak  # a GPU run needs no C extension

        return name, fma_peak()


def settle(patience: float = 10) -> None:
    """Wait until this process's threads have stopped spinning, so that they take no core from the next contender."""
    window, deadline = 0.02, time.monotonic() + patience
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(window)
        if time.process_time() - before < window / 4:
            return
    raise RuntimeError(f"its threads were still busy {patience:g} s after its work")


def _serve(pipe: Connection, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    os.dup2(2, 1)  # the standard output is for the table
    stopwatch = Stopwatch()
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        try:
            result = getattr(stopwatch, method)(*arguments)
            settle()
        except Exception as error:
            traceback.print_exc()
            result = WorkerError(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
        pipe.send(result)
