"""Giving a model the weights of a file, a dict or another model. After an error, none of them has changed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tinynet._util.arrays import real_array
from tinynet._util.checks import check_float
from tinynet._util.paths import PathLike
from tinynet.backends.numpy import NumpyBackend
from tinynet.inference.interface import Model, as_layer, is_model
from tinynet.ir.locks import VariableLock
from tinynet.ir.tensor import Array
from tinynet.ir.variable import Variable
from tinynet.layers.elementwise import Normalize
from tinynet.model.pytorch_names import translated_names
from tinynet.serialization.container import ForeignFileError
from tinynet.serialization.deserialize import check_value
from tinynet.serialization.model_file import ModelFile
from tinynet.serialization.paths import layer_paths, listed, variable_paths
from tinynet.serialization.state_dict import read_state_dict


class LoadedWeights(NamedTuple):
    """What `load_weights` did, as lists of names."""

    loaded: list[str]
    missing: list[str]  # The model's variables that the source lacks.
    unexpected: list[str]  # The source's arrays that the model lacks.
    mismatched: list[str]  # Those that both have, in different shapes.


def snapshot(model: Model) -> dict[str, Array]:
    """Return a read-only copy of each variable, by its path. All belong to the same training step."""
    variables = variable_paths(as_layer(model))
    with VariableLock(frozenset(variables.values())):
        return {path: variable.value for path, variable in variables.items()}


def _checked(variable: Variable, array: Array, name: str) -> Array:
    """Return an array as the variable will hold it, or raise the error that assigning it would."""
    if variable.dtype == "float32" and array.dtype != np.int8:
        with np.errstate(over="ignore"):
            array = array.astype(np.float32, copy=False)
    check_value(variable, array, name)
    if not np.isfinite(array).all():
        raise ValueError(f"array {name!r} holds NaN or infinity")
    return array


def _assign(values: Mapping[Variable, Array]) -> None:
    with VariableLock(values.keys(), values.keys()):
        for variable, array in values.items():
            variable.value = array


def _load_by_name(model: Model, source: Mapping[str, Any], strict: bool) -> LoadedWeights:
    if not all(isinstance(name, str) for name in source):
        raise TypeError("the keys of weights must be names as text, such as those of net.weights")
    if nested := [name for name, value in source.items() if isinstance(value, Mapping)]:
        raise TypeError(
            f"weights must be arrays, but there are dicts under {listed(nested)}; pass the one with the weights"
        )
    variables = variable_paths(as_layer(model))
    arrays = {ours: real_array(source[name], name) for ours, name in translated_names(source, variables).items()}
    shared = [name for name in variables if name in arrays]
    report = LoadedWeights(
        loaded=[name for name in shared if arrays[name].shape == variables[name].shape],
        missing=[name for name in variables if name not in arrays],
        unexpected=[name for name in arrays if name not in variables],
        mismatched=[name for name in shared if arrays[name].shape != variables[name].shape],
    )
    problems = [f"{name} is {arrays[name].shape}, not {variables[name].shape}" for name in report.mismatched]
    problems += [f"they lack {listed(report.missing)}"] if report.missing else []
    problems += [f"the model has no {listed(report.unexpected)}"] if report.unexpected else []
    if problems and (strict or not report.loaded):
        advice = "pass strict=False to load the others" if report.loaded else "give the layers the same names"
        raise ValueError(f"the weights do not fit the model: {'; '.join(problems)}; {advice}")
    _assign({variables[name]: _checked(variables[name], arrays[name], name) for name in report.loaded})
    return report


def load_weights(model: Model, source: PathLike | Mapping[str, Any], strict: bool) -> LoadedWeights:
    """Implement `Graph.load_weights`."""
    if isinstance(source, Mapping):
        return _load_by_name(model, source, strict)
    if is_model(source) or hasattr(source, "state_dict"):
        advice = "other.weights" if is_model(source) else "module.state_dict()"
        raise TypeError(f"load_weights takes a path or a dict of arrays, not a model; pass {advice}")
    from tinynet.interop.tiny_dnn.weights import is_text_weights, read_text_weights

    if is_text_weights(source):
        _assign(read_text_weights(model, source))
        return LoadedWeights(list(variable_paths(as_layer(model))), [], [], [])
    try:
        file = ModelFile(source)
    except ForeignFileError:
        return _load_by_name(model, read_state_dict(source), strict)
    if not strict:
        return _load_by_name(model, snapshot(file.build(model.constructors, NumpyBackend())), strict)
    file.load_into(model, random_state=False)
    return LoadedWeights(list(variable_paths(as_layer(model))), [], [], [])


def _check_same_scaling(model: Model, other: Model) -> None:
    """Refuse a model whose weights belong to inputs that are scaled otherwise, as after `Normalize.from_data`."""
    ours, theirs = (
        {path: layer for path, layer in layer_paths(as_layer(each)).items() if isinstance(layer, Normalize)}
        for each in (model, other)
    )
    for (path, own), layer in zip(ours.items(), theirs.values(), strict=False):
        if len(ours) == len(theirs) and own.settings() != layer.settings():
            raise ValueError(
                f"{path} has another mean or std in the other model, and those are settings that cannot be copied; "
                "build this model with the other's Normalize, or use net.load_weights(other.weights) to ignore that"
            )


def copy_weights(model: Model, other: Model, rate: float) -> None:
    """Implement `Graph.copy_from`."""
    if check_float(rate, "rate", 0) > 1:
        raise ValueError(f"rate is the share of the other model's weights, from 0 to 1, not {rate}")
    ours, theirs = variable_paths(as_layer(model)), snapshot(other)
    if len(ours) != len(theirs):
        raise ValueError(
            f"the other model has {len(theirs)} variables, not {len(ours)}; "
            "to take those that fit, use net.load_weights(other.weights, strict=False)"
        )
    _check_same_scaling(model, other)
    names = ours if ours.keys() == theirs.keys() else theirs
    values = {v: _checked(v, theirs[name], name) for v, name in zip(ours.values(), names, strict=True)}
    if any(variable.dtype != "float32" for variable in values):
        raise ValueError("int8 weights hold only with their own scales; copy the float32 model, and quantize it again")
    with VariableLock(values.keys(), values.keys()):
        _assign(values if rate == 1 else {v: v.host() + rate * (array - v.host()) for v, array in values.items()})
