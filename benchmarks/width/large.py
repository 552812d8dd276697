"""One large image through the upscaler of the examples."""

import runpy
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tinynet as tn
from benchmarks.task import Array
from benchmarks.width.measuring import ROUNDS, in_fresh_process, peak_megabytes, seconds, tabulated

EXAMPLES = Path(__file__).parents[2] / "examples"


def _upscaler() -> tn.Graph:
    sys.path.append(str(EXAMPLES))  # they are scripts that import each other
    net: tn.Graph = runpy.run_path(str(EXAMPLES / "upscaler.py"))["build"]()
    for layer in net.layers:
        if isinstance(layer, tn.Conv2D):  # the last one starts at zero, which would hide the others from the check
            layer.weight = np.random.default_rng(0).normal(0, 0.05, layer.weight.shape)
    return net


def _loaded(path: Path) -> Callable[[Array], Array]:
    if path.suffix != ".onnx":
        return tn.load(path).predict
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = tn.get_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


def _enlarge(path: Path, height: int, width: int, calls: int) -> tuple[list[float], Array]:
    """A row of the table, and some pixels from all over the result."""
    predict, x = _loaded(path), np.random.default_rng(0).random((1, 3, height, width), np.float32)
    before, kept = peak_megabytes(), []
    first = seconds(lambda: kept.append(predict(x)))
    peak, output, pixels = peak_megabytes(), kept[0].nbytes / 1e6, kept.pop()[..., ::37, ::37].copy()
    later = statistics.median(seconds(lambda: predict(x)) for _ in range(calls))
    return [first * 1e3, later * 1e3, peak, peak - before - output], pixels


def large() -> Iterator[str]:
    net, rows = _upscaler(), {}
    with TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "net.safetensors"), Path(folder, "net.onnx")
        net.save(ours)
        net.export_onnx(theirs)
        rows["1920×1080, tinynet"], pixels = in_fresh_process(_enlarge, ours, 1080, 1920, ROUNDS)
        rows["1920×1080, ONNX Runtime"], expected = in_fresh_process(_enlarge, theirs, 1080, 1920, ROUNDS)
        np.testing.assert_allclose(pixels, expected, rtol=1e-4, atol=1e-5)
        rows["4000×3000, tinynet"], _ = in_fresh_process(_enlarge, ours, 3000, 4000, 1)
    yield "One image through examples/upscaler.py's model, each row in a fresh process. Memory is the first call's:"
    yield tabulated(["Input", "first call, ms", "later call, ms", "peak MB", "MB beyond input and output"], rows)
