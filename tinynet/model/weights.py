"""Giving a model the weights of a file, a dict or another model. After an error, none of them has changed."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tinynet._util.arrays import real_array
from tinynet._util.checks import check_float
from tinynet._util.paths import PathLike
from tinynet.backends.numpy import NumpyBackend
from tinynet.inference.interface import Model, as_layer
from tinynet.ir.locks import VariableLock
from tinynet.ir.tensor import Array
from tinynet.ir.variable import Variable
from tinynet.serialization.container import ForeignFileError
from tinynet.serialization.deserialize import check_value
from tinynet.serialization.model_file import ModelFile
from tinynet.serialization.paths import listed, variable_paths
from tinynet.serialization.state_dict import read_state_dict

_PYTORCH_COUNTER = "num_batches_tracked"  # PyTorch's batch norm keeps it, and tinynet's has no use for it.
_FIRST_RECURRENT_LAYER = re.compile(r"(_ih|_hh)_l0")  # PyTorch numbers the layers within one recurrent module.
_ATTENTION_PART = re.compile(r"(?:self_attn\.)?(in_proj|out_proj|linear[12]|norm[12])[._](weight|bias)$")
_POSITIONAL_KEY = re.compile(r"(\d+\.)+\w+")  # As `torch.nn.Sequential` names its layers' weights.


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


def _renamed_by_position(arrays: dict[str, Array], variables: Mapping[str, Variable]) -> dict[str, Array]:
    """Give keys like "0.weight" the model's names, if both have as many layers with weights and share no name."""
    if not all(map(_POSITIONAL_KEY.fullmatch, arrays)) or arrays.keys() & variables.keys():
        return arrays
    theirs = sorted({key.rpartition(".")[0] for key in arrays}, key=lambda layer: list(map(int, layer.split("."))))
    ours = dict.fromkeys(path.rpartition(".")[0] for path in variables)
    if len(theirs) != len(ours):
        return arrays
    layers = dict(zip(theirs, ours, strict=True))
    return {f"{layers[key.rpartition('.')[0]]}.{key.rpartition('.')[2]}": array for key, array in arrays.items()}


def _from_pytorch(name: str, variables: Mapping[str, Variable]) -> str:
    """Return our name for a weight of PyTorch's recurrent or attention modules, and any other name as it is."""
    if name in variables:
        return name
    joined = _ATTENTION_PART.sub(r"\1_\2", name)
    if any(path.rpartition(".")[2] == joined.rpartition(".")[2] for path in variables):
        name = joined
    return _FIRST_RECURRENT_LAYER.sub(r"\1", name)


def _load_by_name(model: Model, source: Mapping[str, Any], strict: bool) -> LoadedWeights:
    if not all(isinstance(name, str) for name in source):
        raise TypeError("the keys of weights must be names as text, such as those of net.weights")
    variables = variable_paths(as_layer(model))
    kept = [name for name in source if name in variables or name.rpartition(".")[2] != _PYTORCH_COUNTER]
    names = {_from_pytorch(name, variables): name for name in kept}
    arrays = _renamed_by_position({ours: real_array(source[name], name) for ours, name in names.items()}, variables)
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
    names = ours if ours.keys() == theirs.keys() else theirs
    values = {v: _checked(v, theirs[name], name) for v, name in zip(ours.values(), names, strict=True)}
    if any(variable.dtype != "float32" for variable in values):
        raise ValueError("int8 weights hold only with their own scales; copy the float32 model, and quantize it again")
    with VariableLock(values.keys(), values.keys()):
        _assign(values if rate == 1 else {v: v.host() + rate * (array - v.host()) for v, array in values.items()})
