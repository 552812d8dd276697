"""Fit a back end's cost models to this machine: python -m benchmarks.calibrate [--backend avx]

The report goes to standard error, and the description to standard output, as Python. Run it on an idle machine.
"""

import argparse

from tinynet.backends import get_backend
from tinynet.backends.cpu import CpuBackend
from tinynet.backends.vulkan import VulkanBackend

CPU_SECONDS, GPU_SECONDS = 0.05, 20.0


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibrate", description=__doc__)
    parser.add_argument("--backend", default="auto", help="such as avx, avx:avx2, neon or vulkan (default: auto)")
    usual = f"{CPU_SECONDS} on a CPU; on a GPU {GPU_SECONDS:g} for compiling each workload's tiles"
    parser.add_argument("--seconds", type=float, help=f"to spend on each measurement (default: {usual})")
    options = parser.parse_args(arguments)
    try:
        backend = get_backend(options.backend)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    if isinstance(backend, CpuBackend):
        from benchmarks.calibration import cpu

        print(cpu.describe(cpu.calibrate(backend, options.seconds or CPU_SECONDS)))
    elif isinstance(backend, VulkanBackend):
        from benchmarks.calibration import gpu

        print(gpu.calibrate(backend, options.seconds or GPU_SECONDS))
    else:
        parser.error(f'the "{backend.name}" back end has no cost model to fit')


if __name__ == "__main__":
    main()
