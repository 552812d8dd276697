"""Gradients of a model's outputs by its inputs and layers, and pictures of what a prediction rests on."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tinynet._util.checks import check_choice, check_int
from tinynet.backends.base import Data, Executable
from tinynet.inference.input_checks import as_array, check_finite, common_length
from tinynet.inference.interface import Model
from tinynet.inspection.stages import output_names, stages
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.layers.network import Network, variables_in
from tinynet.layers.tracing import Input, strip_layer_marks
from tinynet.ops.activations import softmax
from tinynet.ops.derivatives import grad
from tinynet.ops.pointwise import sigmoid
from tinynet.passes.index_inputs import float_tensors
from tinynet.passes.program import Program
from tinynet.passes.resolve_modes import resolve_modes
from tinynet.pictures.heat_maps import heat_map_grid
from tinynet.training.gradient_check import weighted_total
from tinynet.training.probabilities import skip_markers

if TYPE_CHECKING:
    from PIL.Image import Image


def _layer_tensors(network: Network) -> dict[str, Tensor]:
    return {name: y for y, name in output_names([stage for stage in stages(network) if stage.layer]).items()}


def _logits(output: Tensor) -> Tensor:
    """Return what goes into a final softmax or sigmoid, whose own gradient vanishes for a confident prediction."""
    final = skip_markers(output)
    return final.inputs[0] if final.op in (softmax, sigmoid) else output


def _compile(model: Model, shapes: tuple[Shape, ...], layer: str | None, of_logits: bool) -> Executable:
    """Compile a vector-Jacobian product, which takes the inputs and a weight for each value of each output.

    It gives the gradient by each input or, with `layer`, the gradient by that layer's output and the output itself.
    """
    inputs, outputs = model.trace(shapes)
    weights = [Input(y.shape) for y in outputs]
    total = weighted_total([_logits(y) if of_logits else y for y in outputs], weights)
    if layer is None:
        if float_tensors(Program(tuple(inputs), tuple(strip_layer_marks(outputs)))).isdisjoint(inputs):
            raise ValueError("ids have no gradient; name the layer that embeds them with layer=")
        results = [grad(total, x) for x in inputs]
    else:
        source = check_choice(layer, _layer_tensors(Network(inputs, outputs)), "layer")
        source = _logits(source) if of_logits and source in outputs else source
        results = [grad(total, source), source]
    results, updates = resolve_modes(strip_layer_marks(results), model.inference_random_state, training=False)
    return model.backend.compile(Program((*inputs, *weights), tuple(results), (), updates))


def _output_weights(outputs: list[Tensor], count: int, output: Any) -> list[Array]:
    """Return arrays that are 1 at the values that `output` selects, and 0 elsewhere."""
    if output is None:
        return [np.ones((count, *y.shape), np.float32) for y in outputs]
    if len(outputs) > 1:
        if check_int(output, "output", 0) >= len(outputs):
            raise ValueError(f"the model has {len(outputs)} outputs, so there is no output {output}")
        return [np.full((count, *y.shape), position == output, np.float32) for position, y in enumerate(outputs)]
    (y,), indices = outputs, as_array(np.atleast_1d(output), "output")
    units = y.shape[0] if y.shape else 1
    if (
        indices.dtype.kind not in "iu"
        or indices.shape not in ((1,), (count,))
        or ((indices < 0) | (indices >= units)).any()
    ):
        raise ValueError(f"output must be an index from 0 to {units - 1}, or one for each sample, not {output!r}")
    weights = np.zeros((count, units, *y.shape[1:]), np.float32)
    weights[np.arange(count), indices] = 1
    return [weights.reshape(count, *y.shape)]


def _run(model: Model, x: Any, output: Any, layer: str | None, *, of_logits: bool) -> list[Array]:
    if any(variable.dtype == "int8" for variable in variables_in(model.outputs)):
        raise ValueError("an int8 model has no gradients; use the float32 model that it came from")
    arrays = model.samples(x)
    count, shapes = common_length(arrays), tuple(array.shape[1:] for array in arrays)
    if not count:
        raise ValueError("x must hold at least one sample")
    for array in arrays:
        check_finite(array, "x")
    model.drop_stale_plans()
    inference = model.inference(shapes)
    weights = _output_weights(inference.outputs, count, output)
    key = model.backend, "gradient", layer, of_logits
    executable = inference.executables.get(key, lambda: _compile(model, shapes, layer, of_logits), size=())
    return executable.run(Data([*arrays, *weights], count))


def gradient(model: Model, x: Any, output: Any, layer: str | None) -> Any:
    """Return the gradient that `Graph.gradient` describes."""
    results = _run(model, x, output, layer, of_logits=False)
    return results[0] if layer is not None or len(results) == 1 else tuple(results)


def _images_and_classes(model: Model, x: Any, output: Any) -> tuple[Array, Any]:
    """Return the samples to draw, and what to explain for each: `output`, or else the highest-scoring class."""
    if len(model.inputs) > 1 or len(model.inputs[0].shape) != 3:
        raise ValueError("this picture needs a model with one input of (channels, height, width); see net.gradient")
    if output is None and len(model.outputs) == 1 and len(model.outputs[0].shape) == 1:
        output = model.predict(x).argmax(1)
    return model.samples(x)[0], output


def saliency(model: Model, x: Any, output: Any, zoom: int | None) -> "Image":
    """Draw each pixel's largest absolute gradient over the channels (Simonyan et al., 2014)."""
    images, output = _images_and_classes(model, x, output)
    (gradients,) = _run(model, x, output, None, of_logits=True)
    return heat_map_grid(images, np.abs(gradients).max(1), zoom)


def grad_cam(model: Model, x: Any, output: Any, layer: str | None, zoom: int | None) -> "Image":
    """Draw the positive part of a layer's channels, weighted by their mean gradients (Selvaraju et al., 2017)."""
    images, output = _images_and_classes(model, x, output)
    maps = [name for name, y in _layer_tensors(model.network).items() if len(y.shape) == 3 and max(y.shape[1:]) > 1]
    if not maps:
        raise ValueError("Grad-CAM needs a layer that gives (channels, height, width), outside any nested model")
    layer = maps[-1] if layer is None else check_choice(layer, {name: name for name in maps}, "layer that gives images")
    gradients, features = _run(model, x, output, layer, of_logits=True)
    return heat_map_grid(images, (gradients.mean((2, 3), keepdims=True) * features).sum(1).clip(0), zoom)
