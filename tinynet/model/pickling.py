"""Pickles that name no internal module, and so keep loading when the code moves.

Every object of tinynet's that a model or an optimizer holds is reduced to a call
`tinynet._unpickle(format, kind, *arguments)`, whose arguments follow the file format and name classes as users do.
`copy.deepcopy` uses the same reductions. A model's own record is in `pickle_records`, and the kinds for
training are in `training_pickles`.

Kinds and their arguments are stored data: add to them, but keep reading those that exist.
"""

import copyreg
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias, cast

from tinynet.backends import get_backend
from tinynet.backends.base import Backend
from tinynet.initializers import Fans
from tinynet.ir.tensor import OPS, Op, Tensor, topological
from tinynet.ir.variable import Variable
from tinynet.layers.base import BUILT_IN, Call, Draw, Layer
from tinynet.layers.builtin import BUILT_IN_HOOKS
from tinynet.layers.network import Network, call_inputs
from tinynet.layers.tracing import layer_output
from tinynet.model.pickle_records import BackendChoice, check_format, network_record, replay_record
from tinynet.serialization.body import Entry
from tinynet.serialization.container import FORMAT
from tinynet.serialization.traced_layer import LayerTrace, TracedLayer
from tinynet.serialization.values import Unsaved

PickleReduction: TypeAlias = tuple[Any, ...]  # what `__reduce__` returns


def _unpickle(version: int, kind: str, *arguments: Any) -> Any:
    """The one function that pickles call. They know it as `tinynet._unpickle`."""
    check_format(version)
    import_module("tinynet.layers.catalog")  # for the layers and ops that pickles name
    if kind not in READERS:
        import_module("tinynet.model.training_pickles")
    return READERS[kind](*arguments)


def reduction(kind: str, *arguments: Any) -> PickleReduction:
    """Return a reduction that is restored by calling `READERS[kind]` on the arguments."""
    return _unpickle, (FORMAT, kind, *arguments)


# Public classes

_NEW_OBJECT = vars(copyreg)["__newobj__"]  # the function that an object's default reduction calls


def _reduce_public(value: object) -> PickleReduction:
    """The default reduction, with the class's public name in place of its module."""
    function, arguments, *state = cast(PickleReduction, value.__reduce_ex__(2))
    if function is _NEW_OBJECT:
        return *reduction("object", type(value).__name__, *arguments[1:]), *state
    return function, arguments, *state


# Layers


def _layer_entry(layer: Layer) -> dict[str, Any]:
    return {"name": layer.name, "trainable": layer.trainable, "variables": layer.variables}


def _with_entry(layer: Layer, entry: Entry) -> Layer:
    # Assignments would be refused by a built layer, and `trainable` would reach the layers inside.
    vars(layer).update(name=entry["name"], trainable=entry["trainable"], variables=entry["variables"])
    return layer


def _reduce_built_in(layer: Layer) -> PickleReduction:
    settings = layer.settings()
    entry = _layer_entry(layer) | {"class": type(layer).__name__, "settings": settings, "built_for": layer.built_for}
    usual = {*vars(type(layer)(**settings)), *entry}
    added_by_user = {name: value for name, value in vars(layer).items() if name not in usual}
    return *reduction("layer", entry), added_by_user or None


def _read_built_in(entry: Entry) -> Layer:
    layer = BUILT_IN[entry["class"]](**entry["settings"])
    layer.built_for = entry["built_for"]
    return _with_entry(layer, entry)


def _reduce_traced(layer: TracedLayer) -> PickleReduction:
    bodies = [(trace.network, trace.any_size) for trace in layer.traces]
    frozen_bodies = [(trace.network, trace.any_size) for trace in layer.frozen_traces]
    entry = _layer_entry(layer) | {"recorded_from": layer.class_name, "bodies": bodies, "frozen": frozen_bodies}
    return reduction("recorded", entry)


def _read_traced(entry: Entry) -> Layer:
    traces, frozen_traces = ([LayerTrace(*body) for body in entry[key]] for key in ("bodies", "frozen"))
    return _with_entry(TracedLayer(entry["recorded_from"], traces, frozen_traces), entry)


def _reduce_network(network: Network) -> PickleReduction:
    return reduction("network", _layer_entry(network) | network_record(network))


def _read_network(entry: Entry) -> Layer:
    return _with_entry(Network(*replay_record(entry)), entry)


# Variables and tensors


def _reduce_variable(variable: Variable) -> PickleReduction:
    entry = {key: getattr(variable, key) for key in ("name", "shape", "dtype", "learned", "mask")}
    # A variable that has no value yet draws one from the seed of the first model that it joins.
    array = variable.host() if variable.version else None
    return reduction("variable", entry | {"init": variable.draw, "array": array})


def _read_variable(entry: Entry) -> Variable:
    options = {key: entry[key] for key in ("dtype", "learned", "mask")}
    variable = Variable(entry["name"], entry["shape"], entry["init"], **options)
    if entry["array"] is not None:
        variable.written()  # first, so that `host` draws no initial value
        variable.host()[...] = entry["array"]
    return variable


def _reduce_tensor(tensor: Tensor) -> PickleReduction:
    """For the inputs of a model, and for any tensor that is kept in an attribute or pickled beside the model."""
    # With the earlier layers' results listed first, pickle recurses through one layer at a time, not the whole graph.
    earlier_results = [node for node in topological(call_inputs(tensor), (), call_inputs) if node.op is layer_output]
    return reduction("tensor", earlier_results, tensor.op, tensor.inputs, tensor.attrs, *tensor.spec)


def _reduce_op(op: Op[...]) -> PickleReduction | str:
    return reduction("op", op.name) if OPS.get(op.name) is op else op.__reduce__()


# Back ends


def _reduce_backend_choice(choice: BackendChoice) -> PickleReduction:
    """A back end that the user constructed has no name, and is pickled as any other object."""
    return reduction("backend", choice.backend.chosen_by or choice.backend, choice.backend.precision)


def _read_backend_choice(backend: str | Backend, precision: str = "float32") -> BackendChoice:
    return BackendChoice(get_backend(backend, precision))


_REDUCERS: dict[type, Callable[[Any], PickleReduction | str]] = {
    TracedLayer: _reduce_traced,
    Network: _reduce_network,
    Variable: _reduce_variable,
    Draw: lambda draw: reduction("draw", draw.initializer, draw.shape, tuple(draw.fans)),
    Unsaved: lambda _: reduction("unsaved"),
    Tensor: _reduce_tensor,
    Call: lambda call: reduction("call", call.layer, call.inputs, call.training),
    Op: _reduce_op,
    BackendChoice: _reduce_backend_choice,
}

READERS: dict[str, Callable[..., Any]] = {
    "object": lambda name, *arguments: _NEW_OBJECT(getattr(sys.modules["tinynet"], name), *arguments),
    "layer": _read_built_in,
    "recorded": _read_traced,
    "network": _read_network,
    "variable": _read_variable,
    "draw": lambda initializer, shape, fans: Draw(initializer, shape, Fans(*fans)),
    "unsaved": Unsaved,
    "tensor": lambda earlier_results, *arguments: Tensor(*arguments),
    "call": Call,
    "op": OPS.__getitem__,
    "backend": _read_backend_choice,
}


def register_public(value: Any, module: str, name: str) -> None:
    """Pickle a public function, or the objects of a public class, by the public name.

    A class keeps its `__module__`, by which editors find it.
    """
    if inspect.isfunction(value):
        value.__module__, value.__qualname__ = module, name
    elif inspect.isclass(value):
        reducer: Any = _reduce_built_in if value is BUILT_IN.get(name) else _REDUCERS.get(value, _reduce_public)
        copyreg.pickle(value, reducer)


def register(package: ModuleType, ops: ModuleType) -> None:
    """Tell pickle the public names that `tinynet` and `tinynet.ops` have so far, and the reductions above."""
    _unpickle.__module__ = package.__name__
    for module in (package, ops):
        for name in vars(module).keys() & module.__all__:
            register_public(getattr(module, name), module.__name__, name)
    # These apply to exact types only. A user's subclass is pickled as any object is: by its name and its attributes.
    for cls, reducer in (dict.fromkeys(BUILT_IN.values(), _reduce_built_in) | _REDUCERS).items():
        copyreg.pickle(cls, reducer)
    BUILT_IN_HOOKS.append(lambda cls: copyreg.pickle(cls, _reduce_built_in))
