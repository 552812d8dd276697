"""Model files in ONNX Runtime. A file of ncnn's goes through tinynet's export."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.chains.with_onnxruntime import predictor
from benchmarks.files.spec import ModelFile
from benchmarks.task import Array, Run, Task, repeated


def build(model: ModelFile, task: Task, x: Array, y: Array) -> Run:
    with TemporaryDirectory() as folder:
        path = model.path if model.is_onnx else Path(folder, "net.onnx")
        if not model.is_onnx:
            model.load().export_onnx(path, any_size=False)
        return model.checked(repeated(predictor(path, task, x.astype(model.input_type))), x)
