"""A model file as a workload."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tinynet as tn
from benchmarks.task import Array, Run
from tinynet.inference.predictor import trace_inference
from tinynet.ops.convolution import gather, scatter
from tinynet.ops.integer import INT8_MAX

_TOLERANCE = 0.02  # of an output's largest value; int8 files round differently in each runtime


@dataclass(frozen=True)
class ModelFile:
    """An .onnx file, or an ncnn .param file with its .bin beside it, that has one input."""

    path: Path
    input_shape: tuple[int, ...] | None
    batch = 1
    builders = "benchmarks.files"
    has_images = True

    @classmethod
    def parse(cls, text: str) -> "ModelFile":
        """From PATH, or PATH@3x64x64 with the shape of a sample. A file that cannot be raced is refused here."""
        path, _, shape = text.rpartition("@") if "@" in Path(text).name else (text, "", "")
        if not path.endswith((".onnx", ".param")) or not all(size.isdecimal() for size in shape.split("x") if shape):
            raise ValueError(f"expected FILE.onnx or FILE.param, and then perhaps a shape as in @3x64x64, not {text}")
        model = cls(Path(path), tuple(map(int, shape.split("x"))) if shape else None)
        if (inputs := len(model.load("numpy").inputs)) != 1:
            raise ValueError(f"only models with one input can be raced, but {path} has {inputs}")
        return model

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def is_onnx(self) -> bool:
        return self.path.suffix == ".onnx"

    @property
    def input_type(self) -> np.dtype[Any]:
        """The type that the file declares. tinynet takes the same values as floats."""
        if not self.is_onnx:
            return np.dtype(np.float32)
        import onnx

        declared = onnx.load(self.path, load_external_data=False).graph.input[0].type.tensor_type.elem_type
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(declared))

    def load(self, backend: str = "auto") -> tn.Graph:
        if self.is_onnx:
            return tn.load_onnx(self.path, backend, input_shape=self.input_shape)
        return tn.load_ncnn(self.path.with_suffix(""), backend, input_shape=self.input_shape)

    def _tensors(self) -> list[tn.Tensor]:
        net = self.load("numpy")
        return [x for x in trace_inference(net, [net.inputs[0].shape]).program().lower().nodes if x.batched]

    def flops(self, training: bool) -> int:
        geometries = [x.attrs["geometry"] for x in self._tensors() if x.op in (gather, scatter)]
        return 2 * sum(math.prod(g.weight_shape) * math.prod(g.narrow_shape[1:]) for g in geometries)

    def values(self) -> int:
        return sum(x.size for x in self._tensors())

    def depth(self) -> int:
        return 1

    def data(self, samples: int) -> tuple[Array, Array]:
        """Inputs from 0 to 1, as images are, or whole numbers that fit any byte, and no targets."""
        shape = samples, *self.load("numpy").inputs[0].shape
        x = np.random.default_rng(0).random(shape, np.float32)
        return x if self.input_type.kind == "f" else np.floor(x * INT8_MAX), np.empty((samples, 0))

    def checked(self, run: Run, x: Array) -> Run:
        """Refuse to time a runtime whose list of outputs differs from tinynet's."""
        outputs, expected = run(1), self.load().predict(x)
        assert isinstance(outputs, list)
        for theirs, ours in zip(outputs, expected if isinstance(expected, tuple) else [expected], strict=True):
            np.testing.assert_allclose(np.reshape(theirs, ours.shape), ours, atol=_TOLERANCE * np.abs(ours).max())
        return run
