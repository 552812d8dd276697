"""`python -m benchmarks.int8_export [FILE.onnx ...]`: int8 exports against float32 ones, in one thread of ONNX Runtime.

It quantizes the named workloads and the given files on random samples, and times them by processor time.
The last column is for the file that ONNX Runtime's own quantizer makes of the float32 export.
"""

import argparse
import statistics
import tempfile
import time
import timeit
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_static

import tinynet as tn
from benchmarks.chains.with_tinynet import network
from benchmarks.workloads import CHAINS, MEDIUM_CHAINS
from tinynet.ir.tensor import Array

ROUNDS, CALLS = 15, 3
CALIBRATION_SAMPLES = 8


def write_files(net: tn.Graph, samples: Array, folder: Path) -> list[Path]:
    """The float32 export, the int8 export, and ONNX Runtime's int8 version of the first."""
    float32, int8, theirs = (folder / f"{name}.onnx" for name in ("float32", "int8", "theirs"))
    net.export_onnx(float32, any_size=False, input_names="x")
    net.quantize(samples, tolerance=None).export_onnx(int8, any_size=False, input_names="x")
    reader = SimpleNamespace(get_next=partial(next, iter([{"x": samples}]), None))
    quantize_static(onnx.load(float32), theirs, reader, per_channel=True, activation_type=QuantType.QUInt8)
    return [float32, int8, theirs]


def _session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def race(paths: Sequence[Path], x: Array) -> Array:
    """The microseconds of the best call of each file. They take turns, so that all meet the same noise."""
    calls = [partial(_session(path).run, None, {"x": x}) for path in paths]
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
    print(f"{'model':<14}{'float32, µs':>12}{'int8':>10}{'speed-up':>10}{'theirs':>10}")
    rng, ratios = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        for name, net in models.items():
            x, samples = (
                rng.random((n, *net.inputs[0].shape), np.float32) for n in (arguments.batch, CALIBRATION_SAMPLES)
            )
            times = race(write_files(net, samples, Path(folder)), x)
            ratios.append(times[0] / times[1:])
            print(f"{name:<14}{times[0]:>12.0f}{times[1]:>10.0f}{ratios[-1][0]:>10.2f}{ratios[-1][1]:>10.2f}")
    ours, theirs = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"{'geometric mean':<36}{ours:>10.2f}{theirs:>10.2f}")


if __name__ == "__main__":
    main()
