"""Model files in ncnn. An ONNX file goes through tinynet's export."""

from pathlib import Path
from tempfile import TemporaryDirectory

import ncnn

from benchmarks.chains.with_ncnn import predictor
from benchmarks.files.spec import ModelFile
from benchmarks.task import Array, Run, Task, repeated


def build(model: ModelFile, task: Task, x: Array, y: Array) -> Run:
    with TemporaryDirectory() as folder:
        stem = Path(folder, "net") if model.is_onnx else model.path.with_suffix("")
        if model.is_onnx:
            model.load().export_ncnn(stem, any_size=False)
        # A first layer that works in place crashes on memory that ncnn does not own.
        return model.checked(repeated(predictor(stem, task, x, lambda sample: ncnn.Mat(sample).clone())), x)
