"""`python -m benchmarks.int8_export [FILE.onnx ...]`: int8 exports against float32 ones, in one thread of ONNX Runtime.

It quantizes the named workloads and the given files on random samples, and times them by processor time.
"""

import argparse
import statistics
import tempfile
import time
import timeit
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import tinynet as tn
from benchmarks.chains.with_tinynet import network
from benchmarks.workloads import CHAINS, MEDIUM_CHAINS
from tinynet.ir.tensor import Array

ROUNDS, CALLS = 5, 3
CALIBRATION_SAMPLES = 8


def _session(net: tn.Graph, path: Path) -> onnxruntime.InferenceSession:
    net.export_onnx(path, any_size=False, input_names="x")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def race(nets: Sequence[tn.Graph], x: Array, path: Path) -> Array:
    """The microseconds of the best call of each model's export. They take turns, so that all meet the same noise."""
    calls = [partial(_session(net, path).run, None, {"x": x}) for net in nets]
    rounds = [
        [timeit.repeat(call, timer=time.thread_time, number=1, repeat=CALLS) for call in calls] for _ in range(ROUNDS)
    ]
    return np.asarray(np.min(rounds, axis=(0, 2)) * 1e6)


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
            times = race([net, net.quantize(samples, tolerance=None)], x, Path(folder, "model"))
            ratios.append(times[0] / times[1])
            print(f"{name:<14}{times[0]:>12.0f}{times[1]:>10.0f}{ratios[-1]:>10.2f}")
    print(f"{'geometric mean':<36}{statistics.geometric_mean(ratios):>10.2f}")


if __name__ == "__main__":
    main()
