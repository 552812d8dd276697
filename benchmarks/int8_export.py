"""`python -m benchmarks.int8_export [FILE.onnx ...]`: int8 exports against float32 ones, in one thread of ONNX Runtime.

It quantizes the named workloads and the given files on random samples, and times them by processor time.
"""

import argparse
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import onnxruntime

import tinynet as tn
from benchmarks.chains.with_tinynet import network
from benchmarks.workloads import CHAINS, MEDIUM_CHAINS
from tinynet.ir.tensor import Array

REPEATS = 10
CALIBRATION_SAMPLES = 8


def microseconds(net: tn.Graph, x: Array, path: Path) -> float:
    """The best time of one call of a model's export."""
    net.export_onnx(path, any_size=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feeds = {session.get_inputs()[0].name: x}
    return min(timeit.repeat(lambda: session.run(None, feeds), timer=time.thread_time, number=1, repeat=REPEATS)) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="float32 models with one input")
    parser.add_argument("--batch", type=int, default=16)
    arguments = parser.parse_args()
    models = {path.stem: tn.load_onnx(path) for path in arguments.files}
    models |= {chain.name: network(chain) for chain in CHAINS + MEDIUM_CHAINS}
    print(f"{'model':<14}{'float32, µs':>12}{'int8':>10}{'speed-up':>10}")
    rng, ratios = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        for name, net in models.items():
            x, samples = (
                rng.random((n, *net.inputs[0].shape), np.float32) for n in (arguments.batch, CALIBRATION_SAMPLES)
            )
            times = [
                microseconds(each, x, Path(folder, "model")) for each in (net, net.quantize(samples, tolerance=None))
            ]
            ratios.append(times[0] / times[1])
            print(f"{name:<14}{times[0]:>12.0f}{times[1]:>10.0f}{ratios[-1]:>10.2f}")
    print(f"{'geometric mean':<36}{statistics.geometric_mean(ratios):>10.2f}")


if __name__ == "__main__":
    main()
