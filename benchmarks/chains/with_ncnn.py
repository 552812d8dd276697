"""Chains in ncnn, from tinynet's export. It takes a batch one sample at a time."""

from tempfile import TemporaryDirectory

import ncnn
import numpy as np

from benchmarks.chains.spec import Chain
from benchmarks.chains.with_tinynet import checked, network
from benchmarks.task import Array, Run, Task, repeated


def build(chain: Chain, task: Task, x: Array, y: Array) -> Run:
    net, peer = network(chain), ncnn.Net()
    peer.opt.num_threads = task.threads
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute"):
        setattr(peer.opt, f"use_{option}", False)
    with TemporaryDirectory() as folder:
        net.export_ncnn(f"{folder}/net")
        if peer.load_param(f"{folder}/net.param") or peer.load_model(f"{folder}/net.bin"):
            raise RuntimeError("ncnn could not load the export")
    (source,), (sink,) = peer.input_names(), peer.output_names()
    shape = (len(x), *chain.shapes()[-1])

    def predict() -> Array:
        result = np.empty(shape, np.float32)
        for index, sample in enumerate(x):
            with peer.create_extractor() as extractor:
                extractor.input(source, ncnn.Mat(sample))
                result[index] = extractor.extract(sink)[1]
        return result

    return checked(repeated(predict), net, x)
