"""Measure what the main tables leave out, through the public API, and print Markdown."""

import argparse
import shlex
import sys

import tinynet as tn
from benchmarks import report
from benchmarks.contenders import Contender
from benchmarks.race import Settings
from benchmarks.width import fixed_costs, large, operations, scaling
from benchmarks.width.measuring import ROUNDS, SECONDS
from benchmarks.worker import Stopwatch

MEASUREMENTS = {
    "large": large.large,
    "table": scaling.table,
    "threads": scaling.threads,
    "pool": scaling.pool,
    "data": scaling.data,
    "callback": fixed_costs.callback,
    "start": fixed_costs.start,
    "operations": operations.operations,
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.width", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(MEASUREMENTS)} (default: all)")
    names = parser.parse_args(argv).names or list(MEASUREMENTS)
    if unknown := [name for name in names if name not in MEASUREMENTS]:
        parser.error(f"no measurement {', '.join(unknown)}; choose from {', '.join(MEASUREMENTS)}")
    settings = Settings(True, "auto", tn.get_threads(), ROUNDS, SECONDS)
    peers = [Contender("onnxruntime")] if "large" in names else []
    print(f"`{shlex.join([*parser.prog.split(), *argv])}`\n")
    print(report.conditions(settings, peers, *Stopwatch().survey("auto", peak=False)))
    for name in names:
        print(f"\n### {name}")
        for paragraph in MEASUREMENTS[name]():
            print(f"\n{paragraph}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
