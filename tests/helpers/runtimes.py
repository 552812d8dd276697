"""Running exported files in ONNX Runtime and in ncnn."""

from pathlib import Path

import numpy as np

from tests.helpers.parity import as_tuple, assert_close, numbered
from tests.helpers.support import require


def onnx_session(path, signed_weights=False, optimized=True):
    onnx, runtime = require("onnx"), require("onnxruntime")
    onnx.checker.check_model(path, full_check=True)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if signed_weights:  # their sums saturate by default without VNNI
        options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimized:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_onnx(path, *arrays, **options):
    session = onnx_session(path, **options)
    return session.run(None, {i.name: array for i, array in zip(session.get_inputs(), arrays, strict=True)})


def _id_blobs(stem):
    """The blobs that reach an Embed layer, which reads them as int32."""
    blobs = set()
    for kind, _, _, count, source, *more in map(
        str.split, Path(f"{stem}.param").read_text("utf-8").splitlines()[:1:-1]
    ):
        if kind == "Embed" or (kind in ("Split", "Flatten") and blobs.intersection(more[: int(count)])):
            blobs.add(source)
    return blobs


def export_ncnn_at_any_or_one_size(net, stem):
    """Export for any size if ncnn allows that, and otherwise for the size that the model was built for."""
    try:
        net.export_ncnn(stem)
    except ValueError as error:
        if "pass any_size=False" not in str(error):
            raise
        net.export_ncnn(stem, any_size=False)


def run_ncnn(stem, *arrays):
    ncnn = require("ncnn")
    net = ncnn.Net()
    net.opt.num_threads = 1
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute"):
        setattr(net.opt, f"use_{option}", False)
    assert net.load_param(f"{stem}.param") == 0
    assert net.load_model(f"{stem}.bin") == 0
    names = sorted(net.output_names(), key=lambda name: (len(name), name))
    ids = _id_blobs(stem)
    results = []
    for samples in zip(*arrays, strict=True):
        samples = [
            np.array(x, np.int32 if name in ids else np.float32, order="C", ndmin=1)
            for name, x in zip(net.input_names(), samples, strict=True)
        ]
        with net.create_extractor() as extractor:
            for name, sample in zip(net.input_names(), samples, strict=True):
                extractor.input(name, ncnn.Mat(sample).clone())
            statuses, blobs = zip(*map(extractor.extract, names), strict=True)
            assert not any(statuses)
            results.append([np.array(blob) for blob in blobs])
    return [np.stack(rows) for rows in zip(*results, strict=True)]


def predict(net, *arrays):
    return as_tuple(net.predict(arrays if len(arrays) > 1 else arrays[0]))


def assert_same(actual, expected, tolerance=1e-4):
    assert_close(numbered("output", actual), numbered("output", expected), tolerance)


def samples(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
