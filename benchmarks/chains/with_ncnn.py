"""Chains in ncnn, from tinynet's export. It takes a batch one sample at a time."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ncnn
import numpy as np

from benchmarks.chains.spec import Chain
from benchmarks.chains.with_tinynet import checked, network
from benchmarks.task import Array, Run, Task, repeated


def predictor(stem: Path, task: Task, x: Array, as_mat: Callable[[Array], Any] = ncnn.Mat) -> Callable[[], list[Array]]:
    """A function that returns the outputs for `x` of the model in `stem`.param and `stem`.bin, in float32."""
    peer = ncnn.Net()
    peer.opt.num_threads = task.threads
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute"):
        setattr(peer.opt, f"use_{option}", False)
    if peer.load_param(f"{stem}.param") or peer.load_model(f"{stem}.bin"):
        raise RuntimeError(f"ncnn could not load {stem}.param")
    (source,), sinks = peer.input_names(), peer.output_names()
    with peer.create_extractor() as extractor:
        extractor.input(source, as_mat(x[0]))
        shapes = [(len(x), *np.array(extractor.extract(sink)[1]).shape) for sink in sinks]

    def predict() -> list[Array]:
        results = [np.empty(shape, np.float32) for shape in shapes]
        for index, sample in enumerate(x):
            with peer.create_extractor() as extractor:
                extractor.input(source, as_mat(sample))
                for number, sink in enumerate(sinks):
                    results[number][index] = extractor.extract(sink)[1]
        return results

    return predict


def build(chain: Chain, task: Task, x: Array, y: Array) -> Run:
    net = network(chain)
    with TemporaryDirectory() as folder:
        net.export_ncnn(stem := Path(folder, "net"))
        return checked(repeated(predictor(stem, task, x)), net, x)
