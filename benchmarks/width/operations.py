"""Everything but training steps, at a small and a large size."""

import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tinynet as tn
from benchmarks.chains.spec import Chain, Conv, Sized, weight_count
from benchmarks.chains.with_tinynet import CALIBRATION_SAMPLES, network
from benchmarks.width.measuring import seconds, tabulated
from benchmarks.width.scaling import NAMED

_LARGE = Chain("large", (3, 64, 64), 64, "cross_entropy", (
    Conv(32, 3, 2), "bn", "relu", Conv(64, 3, 2), "bn", "relu",
    Conv(128, 3, 2), "bn", "relu", Conv(256, 3, 2), "bn", "relu", "flatten", Sized("dense", 1000),
))  # fmt: skip
# A model, its number of samples, and the side and number of JPEG files.
SIZES = {"small": (NAMED["lenet"], 256, 32, 200), "large": (_LARGE, 2048, 2000, 8)}


def _write_photos(folder: Path, side: int, count: int) -> None:
    folder.mkdir()
    tn.pictures.to_image(np.random.default_rng(0).random((3, 32, 32))).resize((side, side)).save(folder / "0.jpg")
    for number in range(1, count):
        (folder / f"{number}.jpg").hardlink_to(folder / "0.jpg")


def _median(call: Callable[[], object]) -> float:
    call()
    return statistics.median(seconds(call) for _ in range(3))


def _milliseconds(folder: Path, chain: Chain, samples: int, side: int, photos: int) -> dict[str, float]:
    net, (x, y) = network(chain), chain.data(samples)
    _write_photos(folder / "photos", side, photos)
    weighted = [layer for layer in net.layers if isinstance(layer, tn.Conv2D)]
    calls: dict[str, Callable[[], object]] = {
        "predict": lambda: net.predict(x),
        "evaluate": lambda: net.evaluate(x, y, loss=chain.loss),
        "fit on one sample": lambda: net.fit(x[:1], y[:1], loss=chain.loss, progress=False),
        "the same with validation": lambda: net.fit(x[:1], y[:1], loss=chain.loss, progress=False, validation=(x, y)),
        "save": lambda: net.save(folder / "net.safetensors"),
        "load": lambda: tn.load(folder / "net.safetensors"),
        f"quantize on {CALIBRATION_SAMPLES} samples": lambda: net.quantize(x[:CALIBRATION_SAMPLES]),
        "export_onnx": lambda: net.export_onnx(folder / "net.onnx"),
        "export_ncnn": lambda: net.export_ncnn(folder / "net"),
        "load_onnx": lambda: tn.load_onnx(folder / "net.onnx"),
        "load_ncnn": lambda: tn.load_ncnn(folder / "net", input_shape=chain.input_shape),
        "read_image": lambda: tn.pictures.read_image(folder / "photos/0.jpg"),
        "image_folder, to 32×32": lambda: tn.datasets.image_folder(folder / "photos", size=32),
        "weight_image of each convolution": lambda: [layer.weight_image() for layer in weighted],
    }
    return {name: _median(call) * 1e3 for name, call in calls.items()}


def operations() -> Iterator[str]:
    columns, sizes = [], []
    for name, (chain, samples, side, photos) in SIZES.items():
        with TemporaryDirectory() as folder:
            columns.append(_milliseconds(Path(folder), chain, samples, side, photos))
        weights = sum(weight_count(*pair) for pair in chain.with_inputs())
        sizes.append(f"- {name}: {weights:,} weights, {samples:,} samples, {photos} JPEG files of {side}×{side}")
    yield "Milliseconds per call (medians of 3, after a first one):"
    yield tabulated(["Operation", *SIZES], {name: [column[name] for column in columns] for name in columns[0]})
    yield "\n".join(sizes)
