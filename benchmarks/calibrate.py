"""Fit a back end's cost models to this machine: python -m benchmarks.calibrate [--backend avx]

The report goes to standard error, and the description to standard output, as Python. Run it on an idle machine.
"""

import argparse

from tinynet.backends import get_backend
from tinynet.backends.cpu import CpuBackend

DEFAULT_SECONDS = 0.05


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibrate", description=__doc__)
    parser.add_argument("--backend", default="auto", help="such as avx, avx:avx2 or neon (default: auto)")
    parser.add_argument(
        "--seconds", type=float, default=DEFAULT_SECONDS, help="to spend on each measurement (default: %(default)s)"
    )
    options = parser.parse_args(arguments)
    try:
        backend = get_backend(options.backend)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    if isinstance(backend, CpuBackend):
        from benchmarks.calibration import cpu

        print(cpu.describe(cpu.calibrate(backend, options.seconds)))
    else:
        parser.error(f'the "{backend.name}" back end has no cost model to fit')


if __name__ == "__main__":
    main()
