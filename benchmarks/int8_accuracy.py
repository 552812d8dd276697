"""`python -m benchmarks.int8_accuracy --data FOLDER [--backbone FILE.onnx]`: what int8 costs in accuracy on MNIST."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

import tinynet as tn
from benchmarks import report
from benchmarks.chains.with_tinynet import network
from benchmarks.task import LEARNING_RATE, Array
from benchmarks.workloads import CHAINS

EPOCHS, BATCH, CALIBRATION_SAMPLES = 5, 64, 500
BACKBONE_SIDE, HEAD_SAMPLES, HEAD_EPOCHS, HEAD_CALIBRATION_SAMPLES, HEAD_TEST_SAMPLES = 64, 3000, 10, 200, 2000
CLASSES, IMAGENET_MEAN, IMAGENET_STD = 10, 0.45, 0.225
VARIANTS: dict[str, dict[str, Any]] = {
    "quantize": {},
    "per_channel=False": {"per_channel": False},
    "tolerance=0.1": {"tolerance": 0.1},
    "tolerance=None": {"tolerance": None},
}


def _kilobytes(net: tn.Graph) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.safetensors")
        net.save(path)
        return f"{path.stat().st_size / 1e3:,.0f}"


def _score(outputs: Array, targets: Array) -> str:
    """The mean squared error against images, or the accuracy against labels."""
    if outputs.shape == targets.shape:
        return f"{np.mean((outputs - targets) ** 2):.5f}"
    return f"{np.mean(outputs.argmax(1) == targets):.2%}"


def compare(net: tn.Graph, calibration: Array, x: Array, y: Array) -> str:
    """A table with a row for the float32 model, and one for each way to quantize it."""
    rows = [["float32", "all", _score(net.predict(x), y), _kilobytes(net)]]
    for name, options in VARIANTS.items():
        small = net.quantize(calibration, **options)
        kept = small.quantization_report(calibration, original=net).float32_layers
        rows.append([name, str(len(kept)), _score(small.predict(x), y), _kilobytes(small)])
    heads = ["Model", "Layers in float32", "Test score", "File, kB"]
    return report.table_of_rows(heads, rows)


def _enlarged(digits: Array) -> Array:
    """Digits as the standardized colour images that a backbone trained on ImageNet expects."""
    factor = BACKBONE_SIDE / digits.shape[-1]
    enlarged = ndimage.zoom(digits, (1, 1, factor, factor), order=1)
    return np.repeat((enlarged - IMAGENET_MEAN) / IMAGENET_STD, 3, axis=1)


def _with_new_head(path: Path, x: Array, labels: Array) -> tn.Graph:
    backbone = tn.load_onnx(path, input_shape=x.shape[1:])
    backbone.trainable = False
    net = tn.Sequential([backbone, tn.Dense(CLASSES)], x.shape[1:], seed=0)
    net.fit(x, labels, loss="cross_entropy", optimizer=tn.Adam(LEARNING_RATE), epochs=HEAD_EPOCHS, progress=False)
    return net


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FOLDER", required=True, help="MNIST's four IDX files")
    parser.add_argument("--backbone", type=Path, help="an ONNX model from colour images to a vector of features")
    arguments = parser.parse_args()
    (x, labels), (x_test, labels_test) = tn.datasets.mnist(arguments.data)
    for chain in (chain for chain in CHAINS if chain.name in ("lenet", "autoencoder")):
        margin = (chain.input_shape[-1] - x.shape[-1]) // 2
        train, test = (np.pad(images, [(0, 0)] * 2 + [(margin, margin)] * 2) for images in (x, x_test))
        y, y_test = (train, test) if chain.loss == "mse" else (labels, labels_test)
        net, adam = network(chain), tn.Adam(LEARNING_RATE)
        net.fit(train, y, loss=chain.loss, optimizer=adam, epochs=EPOCHS, batch_size=BATCH, progress=False)
        print(f"{chain.name}\n\n{compare(net, train[:CALIBRATION_SAMPLES], test, y_test)}\n")
    if arguments.backbone:
        train, test = _enlarged(x[:HEAD_SAMPLES]), _enlarged(x_test[:HEAD_TEST_SAMPLES])
        net = _with_new_head(arguments.backbone, train, labels[:HEAD_SAMPLES])
        table = compare(net, train[:HEAD_CALIBRATION_SAMPLES], test, labels_test[:HEAD_TEST_SAMPLES])
        print(f"{arguments.backbone.stem}\n\n{table}")


if __name__ == "__main__":
    main()
