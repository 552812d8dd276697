"""`python -m benchmarks.c_export [FILE.onnx ...]`: exported C against one thread of ONNX Runtime, on one sample.

It times the named workloads and the given files by processor time, and needs a C compiler.
"""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

import tinynet as tn
from benchmarks.chains.with_tinynet import network
from benchmarks.workloads import CHAINS
from tinynet.ir.variable import aligned_zeros

CALLS, REPEATS = 30, 15
TOLERANCE = 1e-4  # of the largest output


def microseconds(call: Callable[[], object]) -> float:
    """The time of one call, in the best of several runs."""
    return min(timeit.repeat(call, timer=time.thread_time, number=CALLS, repeat=REPEATS)) / CALLS * 1e6


def race(net: tn.Graph, onnx_path: Path, stem: Path, compiler: str) -> tuple[float, float]:
    """The microseconds of the C code and of ONNX Runtime, whose outputs must agree."""
    source, library = f"{stem}.c", f"{stem}.so"
    report = net.export_c(source, name="model")
    subprocess.run([compiler, "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
    x = np.random.default_rng(0).normal(size=(1, *net.inputs[0].shape)).astype(np.float32)
    y, workspace = aligned_zeros(net.outputs[0].shape), aligned_zeros((report.workspace_bytes,), np.uint8)
    predict = ctypes.CDLL(library).model_predict
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (x, y, workspace)]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx_path, options, ["CPUExecutionProvider"])
    binding = session.io_binding()  # which spares it the conversion of arrays at each call
    binding.bind_cpu_input(session.get_inputs()[0].name, x)
    binding.bind_output(session.get_outputs()[0].name)

    times = microseconds(lambda: predict(*pointers)), microseconds(lambda: session.run_with_iobinding(binding))
    expected = binding.copy_outputs_to_cpu()[0][0]
    np.testing.assert_allclose(y, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max())
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="float32 models with one input and one output")
    parser.add_argument("--compiler", default="cc")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models = {path: tn.load_onnx(path) for path in arguments.files}
        for chain in CHAINS:
            path = Path(folder, f"{chain.name}.onnx")
            models[path] = network(chain)
            models[path].export_onnx(path, any_size=False)
        print(f"{'model':<14}{'C, µs':>10}{'ONNX Runtime':>14}{'speed-up':>10}")
        ratios = []
        for number, (path, net) in enumerate(models.items()):
            ours, theirs = race(net, path, Path(folder, f"model{number}"), arguments.compiler)
            ratios.append(theirs / ours)
            print(f"{path.stem:<14}{ours:>10.1f}{theirs:>14.1f}{ratios[-1]:>10.2f}")
    print(f"{'geometric mean':<38}{statistics.geometric_mean(ratios):>10.2f}")


if __name__ == "__main__":
    main()
