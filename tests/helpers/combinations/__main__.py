"""Long runs: python -m tests.helpers.combinations FIRST_SEED COUNT BACKEND [--mpi, under mpiexec -n 2]"""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from tests.helpers.combinations.checking import Findings, check_seed
from tinynet.backends import get_backend


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.helpers.combinations", description="Combine features.")
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("backend", type=get_backend, help="such as auto, avx:avx2 or vulkan")
    parser.add_argument("--mpi", action="store_true", help="train on the ranks that mpiexec has started")
    arguments, findings, comm = parser.parse_args(), Findings(), None
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    if arguments.mpi:
        from mpi4py.MPI import COMM_WORLD as comm
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        known = len(findings.faults)
        with tempfile.TemporaryDirectory() as folder:
            check_seed(seed, arguments.backend, Path(comm.bcast(folder) if comm else folder), findings, comm)
        for fault in findings.faults[known:]:
            print(fault, flush=True)
    if not comm or not comm.rank:
        for kind, counts in ("passed", findings.passed), ("refused", findings.refused):
            print(*(f"{count:6} {kind} {name}" for name, count in sorted(counts.items())), sep="\n")
        print(f"{arguments.count} seeds: {len(findings.faults)} faults")
    return int(bool(findings.faults))


if __name__ == "__main__":
    sys.exit(main())
