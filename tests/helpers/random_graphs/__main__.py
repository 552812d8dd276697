"""Long runs: python -m tests.helpers.random_graphs FIRST_SEED COUNT BACKEND [BACKEND ...]"""

import argparse
import sys
import time
import traceback

from tests.helpers.random_graphs.checking import OutOfRange, faults
from tinynet.backends import get_backend

REPORT_EVERY = 1000  # graphs


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.helpers.random_graphs", description="Train random graphs of ops."
    )
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("backends", nargs="+", type=get_backend, help="such as numpy avx:avx2 vulkan")
    arguments = parser.parse_args()
    wrong = skipped = 0
    for done, seed in enumerate(range(arguments.first_seed, arguments.first_seed + arguments.count), 1):
        try:
            found = faults(seed, arguments.backends)
        except OutOfRange:
            found, skipped = [], skipped + 1
        except Exception:
            found = [f"seed {seed} raised an error\n{traceback.format_exc()}"]
        wrong += bool(found)
        for line in found:
            print(line, flush=True)
        if done % REPORT_EVERY == 0 or done == arguments.count:
            cost = f"{time.process_time() / done:.3f} s of processor time each"
            print(f"{done} graphs: {wrong} wrong, {skipped} out of float32's range; {cost}", flush=True)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
