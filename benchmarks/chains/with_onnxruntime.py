"""Chains in ONNX Runtime, from tinynet's export. Options: int8 (by its own quantizer, as QDQ), qoperator."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import onnxruntime

from benchmarks.chains.spec import Chain
from benchmarks.chains.with_tinynet import CALIBRATION_SAMPLES, checked, network
from benchmarks.task import Array, Run, Task, repeated


def predictor(path: Path, task: Task, x: Array) -> Callable[[], list[Array]]:
    """A function that returns the outputs for `x` of the model in a file."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = task.threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feed)


def build(chain: Chain, task: Task, x: Array, y: Array) -> Run:
    net = network(chain)
    with TemporaryDirectory() as folder:
        path = Path(folder, "float.onnx")
        net.export_onnx(path, any_size=False)
        run = checked(repeated(predictor(path, task, x)), net, x)
        return repeated(predictor(_quantized(path, chain, task), task, x)) if "int8" in task.options else run


def _quantized(path: Path, chain: Chain, task: Task) -> Path:
    import onnx
    from onnxruntime import quantization

    folded, result = path.with_stem("folded"), path.with_stem("int8")
    quantization.quant_pre_process(path, folded, skip_symbolic_shape=True)
    feeds = iter([{onnx.load(folded).graph.input[0].name: chain.data(CALIBRATION_SAMPLES)[0]}])
    quantization.quantize_static(
        folded,
        result,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        quant_format=quantization.QuantFormat["QOperator" if "qoperator" in task.options else "QDQ"],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,  # its fast kernels on x86-64 take unsigned activations
    )
    return result
