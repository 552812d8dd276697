"""The models that users build: `Graph`, and its chain case `Sequential`."""

import copy
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

from tinynet._util.paths import PathLike
from tinynet.backends import get_backend
from tinynet.backends.base import Backend
from tinynet.ir.tensor import Array, Shape
from tinynet.layers.base import Layer
from tinynet.layers.builtin import Spatial
from tinynet.layers.network import name_layers, variables_in
from tinynet.layers.tracing import Input
from tinynet.model.trainer import Trainer
from tinynet.serialization import ModelFile, save_model
from tinynet.serialization.limits import MODELS

if TYPE_CHECKING:
    from PIL.Image import Image

    from tinynet import inspection, quantization  # each method imports its own, to keep `import tinynet` quick


class Graph(Trainer):
    """A model made of whatever lies between some `Input`s and some outputs. It is itself a layer."""

    def to(self, backend: str | Backend) -> Self:
        """Use another back end from now on. Weights and optimizer state come along."""
        self.backend = get_backend(backend)
        return self

    def save(self, path: PathLike) -> None:
        """Write the graph and the weights to one safetensors file. If that fails, an earlier file stays whole."""
        with self._between_steps():
            save_model(self, path)

    def load_weights(self, path: PathLike) -> None:
        """Take the weights and running statistics of a saved model that has the same structure."""
        with self._between_steps(writing=True):
            ModelFile(path).load_into(self, random_state=False)

    def clone(self, seed: int | None = None) -> Self:
        """An untrained copy, with new weights from `seed`. For a copy with the same weights, use `copy.deepcopy`."""
        twin = copy.deepcopy(self)
        for variable in variables_in(twin.outputs):
            if variable.draw:
                variable.version = 0
            elif variable.dtype == "int8":
                raise ValueError("an int8 model cannot be trained, so it has no clone; clone the float32 model")
        twin.start(seed)
        return twin

    def quantize(
        self,
        calibration: Any,
        *,
        per_channel: bool = True,
        quantile: float = 1.0,
        skip: Iterable[str] = (),
        tolerance: float | None = 0.05,
    ) -> "Graph":
        """A new model for inference, with batch norm folded and int8 dense, convolution and deconvolution layers.

        `calibration` is some typical samples. A layer's input scale covers this `quantile` of their largest values.
        Weights get a scale for each output channel, or one for all. The layers named in `skip` stay float32, and
        so do as few others as keep the outputs' relative error within `tolerance`; with `None`, no others do.
        """
        from tinynet import quantization

        with self._between_steps():
            return cast(Graph, quantization.quantize_model(self, calibration, per_channel, quantile, skip, tolerance))

    def quantization_report(self, x: Any, original: "Graph") -> "quantization.QuantizationReport":
        """Each int8 layer's saturation and error against the float32 `original`, and which layers stayed float32."""
        from tinynet import quantization

        return quantization.quantization_report(self, x, original)

    def export_onnx(self, path: PathLike, *, any_size: bool = True) -> None:
        """Write the model as ONNX, for any batch size. With `any_size`, spatial axes are free wherever they can be."""
        from tinynet.interop.onnx.exporter import export_onnx

        with self._between_steps():
            export_onnx(self, path, any_size=any_size)

    def export_ncnn(self, stem: PathLike) -> None:
        """Write the model as `stem`.param and `stem`.bin for ncnn."""
        from tinynet.interop.ncnn.exporter import export_ncnn

        with self._between_steps():
            export_ncnn(self, stem)

    def summary(self) -> str:
        """A table of layers, output shapes and parameter counts."""
        from tinynet import inspection

        return inspection.summarize(self)

    def __repr__(self) -> str:
        from tinynet import inspection

        return inspection.one_line(self)

    def _repr_html_(self) -> str:
        from tinynet import inspection

        return inspection.summarize(self)._repr_html_()

    def to_graphviz(self) -> Any:
        """The layers and their connections as a `graphviz.Digraph`."""
        from tinynet import inspection

        return inspection.to_graphviz(self)

    def layer_outputs(self, x: Any) -> dict[str, Array]:
        """By name, what each layer gives for some samples at inference."""
        from tinynet import inspection

        with self._between_steps():
            return inspection.layer_outputs(self, x)

    def layer_images(self, x: Any, *, zoom: int | None = None) -> dict[str, "Image"]:
        """`layer_outputs` as images: a tile for each channel and, for several samples, a row for each sample."""
        from tinynet import inspection

        with self._between_steps():
            return inspection.layer_images(self, x, zoom)

    def profile(self, x: Any, batch_size: int | None = None, *, repeats: int = 5) -> "inspection.Profile":
        """The time that each layer takes to predict `x` on this model's back end, as the best of `repeats` runs."""
        from tinynet import inspection

        return inspection.profile(self, x, batch_size, repeats)


def _looks_channels_last(shape: Shape) -> bool:
    """Such a shape is valid, and the data would match it, so nothing else shows the mistake."""
    return len(shape) == 3 and shape[2] in (1, 3) and min(shape[:2]) >= 24


class Sequential(Graph):
    """A model whose layers each feed the next. Shapes are inferred and checked here."""

    def __init__(
        self,
        layers: Iterable[Layer],
        input_shape: int | Sequence[int],
        *,
        backend: str | Backend = "auto",
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        chain = tuple(layers)
        if not chain:
            raise ValueError("a Sequential model needs at least one layer")
        for position, layer in enumerate(chain):
            if not isinstance(layer, Layer):
                raise TypeError(f"layers[{position}] must be a layer, such as tn.Flatten(), not {layer!r}")
        name_layers(chain)
        x = y = Input(input_shape)
        if _looks_channels_last(x.shape) and any(isinstance(layer, Spatial) for layer in chain):
            wanted = (x.shape[2], *x.shape[:2])
            message = f"input_shape {x.shape} means {x.shape[0]} channels; for channels-last images, give {wanted}"
            warnings.warn(f"{message} and pass x.transpose(0, 3, 1, 2)", stacklevel=2)
        for layer in chain:
            y = layer(y)
        super().__init__(x, y, backend=backend, seed=seed, name=name)
        vars(self)["layers"] = chain  # with a layer that is used twice in both places


MODELS.update(Graph=Graph, Sequential=Sequential)


def load(path: PathLike, backend: str | Backend = "auto") -> Graph:
    """The model in a file that `save` or a checkpoint wrote. Loading runs no code from the file."""
    return cast(Graph, ModelFile(path).build(backend))
