"""Time each feature at a usual size and at ten times that, beside a peer, and print Markdown."""

import argparse

from benchmarks import report
from benchmarks.contenders import Contender
from benchmarks.race import Settings
from benchmarks.width.features import table
from benchmarks.worker import Stopwatch
from tinynet import get_threads


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.width.features", description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="run only the jobs whose names hold one of these")
    words = parser.parse_args().words
    jobs = [number for number, job in enumerate(table.JOBS) if any(word in job.name for word in words)]
    if not jobs:
        parser.error(f"no such job; choose from {'; '.join(job.name for job in table.JOBS)}")
    settings = Settings(True, "auto", get_threads(), table.ROUNDS, table.ROUND_SECONDS)
    peers = [Contender(name) for name in ("torch", "onnxruntime", "ncnn")]
    print(report.conditions(settings, peers, *Stopwatch().survey("auto", peak=False)), end="\n\n")
    print(table.table(jobs))


if __name__ == "__main__":
    main()
