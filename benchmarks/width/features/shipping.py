"""Files, conversions and first calls, whose cost follows the depth of the model and not its data."""

import subprocess
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

import ncnn
import onnxruntime
import safetensors.torch
import torch
from onnxruntime.quantization import QuantType, quantize_static
from torch import nn

import tinynet as tn
from benchmarks.width.features.job import (
    BLOCKS,
    CHANNELS,
    SIDE,
    Call,
    Job,
    Setup,
    labels,
    random,
    residual_network,
    transformer,
)

CALIBRATION_SAMPLES = 128
IMAGES = random(CALIBRATION_SAMPLES, 3, SIDE, SIDE)
DEPTH = f"{BLOCKS} residual blocks"


def _torch_network(scale: int) -> Any:
    """The weights of the residual network, for the peers that only store them."""
    blocks = [nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 3), nn.BatchNorm2d(CHANNELS)) for _ in range(BLOCKS * scale)]
    return nn.Sequential(nn.Conv2d(3, CHANNELS, 3), *blocks, nn.Linear(CHANNELS, 10))


def _first_fit(scale: int) -> Call:
    x, y = IMAGES[:16], labels(10, 16)
    return lambda: residual_network(scale).fit(x, y, loss="cross_entropy", progress=False)


def _first_transformer_fit(scale: int) -> Call:
    ids = labels(100, 16, 32)
    return lambda: transformer(scale).fit(ids, ids, loss="cross_entropy", progress=False)


def _load_weights(scale: int) -> Call:
    net = residual_network(scale)
    net.save("net.safetensors")
    return lambda: net.load_weights("net.safetensors")


def _torch_load_weights(scale: int) -> Call:
    net = _torch_network(scale)
    safetensors.torch.save_model(net, "torch.safetensors")
    return lambda: safetensors.torch.load_model(net, "torch.safetensors")


def _checkpoint(scale: int) -> Call:
    net = residual_network(scale)
    step = tn.Step(lambda x: net(x) ** 2, tn.Adam(), net)
    step(IMAGES[:2])

    def run() -> None:
        tn.save_checkpoint("steps.safetensors", [step])
        tn.load_checkpoint("steps.safetensors", [step])

    return run


def _torch_checkpoint(scale: int) -> Call:
    net = _torch_network(scale)
    optimizer = torch.optim.Adam(net.parameters())
    torch.stack([parameter.sum() for parameter in net.parameters()]).sum().backward()
    optimizer.step()

    def run() -> None:
        torch.save([net.state_dict(), optimizer.state_dict()], "steps.pt")
        for part, state in zip((net, optimizer), torch.load("steps.pt"), strict=True):
            part.load_state_dict(state)

    return run


def _quantizing(**options: Any) -> Setup:
    return lambda scale: partial(residual_network(scale).quantize, IMAGES, **options)


def _onnxruntime_quantize(scale: int) -> Call:
    residual_network(scale).export_onnx("float32.onnx", any_size=False)

    def run() -> None:
        reader = SimpleNamespace(get_next=partial(next, iter([{"input": IMAGES}]), None))
        quantize_static("float32.onnx", "int8.onnx", reader, per_channel=True, activation_type=QuantType.QUInt8)

    return run


def _exporting(method: str, path: str) -> Setup:
    return lambda scale: partial(getattr(residual_network(scale), method), path)


def _loading_onnx(model: Any, x: Any) -> tuple[Setup, str, Setup]:
    def ours(scale: int) -> Call:
        model(scale).export_onnx("net.onnx")
        return lambda: tn.load_onnx("net.onnx", input_shape=x.shape[1:]).predict(x)

    def theirs(scale: int) -> Call:
        model(scale).export_onnx("net.onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = tn.get_threads()
        return lambda: onnxruntime.InferenceSession("net.onnx", options).run(None, {"input": x})

    return ours, "ONNX Runtime", theirs


def _load_ncnn(scale: int) -> Call:
    residual_network(scale).export_ncnn("net")
    return lambda: tn.load_ncnn("net", input_shape=IMAGES.shape[1:]).predict(IMAGES[:1])


def _ncnn_load(scale: int) -> Call:
    residual_network(scale).export_ncnn("net")

    def run() -> None:
        net = ncnn.Net()
        net.opt.num_threads = tn.get_threads()
        if net.load_param("net.param") or net.load_model("net.bin"):
            raise RuntimeError("ncnn has refused the files")
        with net.create_extractor() as extractor:
            extractor.input("input", ncnn.Mat(IMAGES[0]))
            extractor.extract("output")

    return run


def _command(name: str, *arguments: str) -> Job:
    command = sys.executable, "-m", "tinynet", *arguments

    def setup(scale: int) -> Call:
        residual_network(scale).save("net.safetensors")
        return lambda: subprocess.run(command, check=True, capture_output=True)

    return Job(name, DEPTH, setup, command=command)


JOBS = [
    Job("Build and first fit", DEPTH, _first_fit),
    Job("Build and first fit, transformer", "1 block", _first_transformer_fit),
    Job("load_weights", DEPTH, _load_weights, "PyTorch", _torch_load_weights),
    Job("Checkpoint, save and load", DEPTH, _checkpoint, "PyTorch", _torch_checkpoint),
    Job("quantize", DEPTH, _quantizing(), "ONNX Runtime", _onnxruntime_quantize),
    Job("quantize, tolerance=None", DEPTH, _quantizing(tolerance=None), "ONNX Runtime", _onnxruntime_quantize),
    Job("export_onnx", DEPTH, _exporting("export_onnx", "net.onnx")),
    Job("export_ncnn", DEPTH, _exporting("export_ncnn", "net")),
    Job("export_c", DEPTH, _exporting("export_c", "net.c")),
    Job("load_onnx and first predict", DEPTH, *_loading_onnx(residual_network, IMAGES[:1])),
    Job("load_onnx and first predict, transformer", "1 block", *_loading_onnx(transformer, labels(100, 1, 32))),
    Job("load_ncnn and first predict", DEPTH, _load_ncnn, "ncnn", _ncnn_load),
    _command("tinynet info", "info", "net.safetensors"),
    _command("tinynet convert, to ONNX", "convert", "net.safetensors", "net.onnx"),
]
