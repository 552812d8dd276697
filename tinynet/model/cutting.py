"""Cutting a model at a layer."""

from collections.abc import Sequence

from tinynet.inference.interface import Model, as_layer, is_model
from tinynet.ir.tensor import Tensor, topological
from tinynet.layers.base import Layer
from tinynet.layers.network import call_inputs
from tinynet.layers.tracing import as_tensors
from tinynet.serialization.paths import layer_paths, no_such_layer


def _tensors_at(model: Model, name: str) -> Sequence[Tensor]:
    """Return the results of a layer or op, which may be inside nested models, as tensors of the model's inputs."""
    from tinynet.inspection.stages import stages

    by_name = {stage.name: stage for stage in stages(model.network)}
    if name in by_name:
        return by_name[name].outputs
    for outer, stage in by_name.items():
        if name.startswith(outer + ".") and is_model(stage.layer) and not stage.layer.overrides_forward:
            call, inner = stage.outputs[0].attrs["call"], cut(stage.layer, name.removeprefix(outer + "."))
            as_layer(inner).name, vars(inner)["trainable"] = stage.layer.name, stage.layer.trainable
            inputs = [x for x, own in zip(call.inputs, stage.layer.inputs, strict=True) if own in inner.inputs]
            return as_tensors(as_layer(inner)(*inputs, training=call.training), "a model's outputs")
    if name in layer_paths(as_layer(model)):
        raise ValueError(f"{name} is inside a layer with a forward of its own, which cannot be cut; cut at that layer")
    raise KeyError(no_such_layer(name, by_name))


def _path_of(model: Model, layer: Layer) -> str:
    for path, candidate in layer_paths(as_layer(model)).items():
        if candidate is layer:
            return path
    raise ValueError(f"{layer!r} is not one of this model's layers; a copy of a model has layers of its own")


def cut(model: Model, where: str | Layer) -> Model:
    """Implement `Graph.until`."""
    name = _path_of(model, where) if isinstance(where, Layer) else where
    if not isinstance(name, str):
        raise TypeError(f"a model is cut at a layer, such as net.layers[-2], or at its name, not at {name!r}")
    if model.overrides_forward:
        raise TypeError(f"{type(model).__name__} overrides forward, so it cannot be cut")
    outputs = sorted(_tensors_at(model, name), key=lambda y: y.attrs.get("position") or 0)
    needed = set(topological(outputs, (), call_inputs))
    inputs = [x for x in model.inputs if x in needed]
    result = outputs[0] if len(outputs) == 1 else outputs
    return model.constructors.graph(inputs, result, backend=model.backend, seed=model.seed)
