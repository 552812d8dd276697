"""Convert a pickle that tinynet 0.1.0 wrote into one that later versions load.

    python tools/migrate_pickle.py old.pkl new.pkl

The pickle may hold models, layers, optimizers, losses, steps and image folders, in any containers and beside any other
objects. Like any pickle, it must come from a source that you trust.

The old pickle is read into stand-ins, which only record how each object was to be made. They are then pickled again:
tinynet's objects as the records of pickle format 1 (see tinynet/model/pickling.py), and all others as they were. Both
of those forms are frozen, so this script needs nothing of tinynet's internals. Nor does it import your own classes,
which may therefore live in a training script's `__main__`.
"""

import argparse
import copyreg
import io
import pickle
import pkgutil
import sys
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

FORMAT = 1
RECURSION_LIMIT = 10_000  # a tensor that a user's layer keeps is pickled by recursion through all that it depends on

State = dict[str, Any]

# Objects from these packages are really made, because the conversion reads arrays and sets. Protocol 2 has the names
# of Python 2.
REAL_PACKAGES = {"builtins", "__builtin__", "copyreg", "copy_reg", "_codecs", "numpy"}

# The constructor arguments of the built-in layers of 0.1.0, apart from `name`, and from `bias`, kept as `has_bias`.
LAYER_SETTINGS = {
    *("activation", "alpha", "axis", "beta", "bias_init", "count_padding", "dilation", "eps", "exponent", "function"),
    *("groups", "k", "kernel", "mean", "mode", "momentum", "out_channels", "output_padding", "output_size", "padding"),
    *("positions", "rate", "scale", "shape", "shared", "shift", "size", "slope", "start", "std", "step", "stop"),
    *("stride", "table", "units", "weight_init", "widths"),
}
LAYER_ATTRIBUTES = {"name", "trainable", "variables", "built_for"}
MODEL_ATTRIBUTES = LAYER_ATTRIBUTES | {
    *("inputs", "outputs", "single_output", "nodes", "layers", "backend", "seed", "training_noise", "inference_noise"),
    *("_inferences", "_last_prediction", "_memory"),
}
OPTIMIZER_ATTRIBUTES = {"_rate", "_slots", "_scalars", "_leaders", "_claimed", "_revision"}
STEP_ATTRIBUTES = {"loss_function", "optimizer", "update", "model", "_plans"}

# Public functions, and classes whose objects can be converted, by their old modules. They are now `tinynet.NAME`.
PUBLIC_NAMES = {
    "tinynet.models": {"Graph", "Sequential", "load"},
    "tinynet.gradient_check": {"gradient_check"},
    "tinynet.interop": {"load_ncnn", "load_onnx"},
    "tinynet.layers.base": {"Input"},
    "tinynet.threads": {"get_threads", "set_threads"},
    "tinynet.layers.table": {"ConnectionTable"},
    "tinynet.training.checkpoints": {"Checkpoint"},
    "tinynet.training.evaluation": {"Evaluation"},
    "tinynet.training.history": {"History"},
    "tinynet.training.losses": {"BinaryCrossEntropy", "CrossEntropy", "Huber", "MAE", "MSE"},
    "tinynet.training.optimizers": {"Adagrad", "Adam", "AdamW", "Adamax", "RMSprop", "SGD"},
    "tinynet.training.step": {"Step"},
    "tinynet.training.stopping": {"EarlyStopping"},
}
# Old packages and modules whose public names are now found directly in another.
PUBLIC_MODULES = {
    "tinynet.datasets.": "tinynet.datasets",
    "tinynet.pictures.": "tinynet.pictures",
    "tinynet.inspection.profiling": "tinynet.inspection",
    "tinynet.training.schedules": "tinynet.training.schedules",
}
LAYER_MODULES = {
    f"tinynet.layers.{family}"
    for family in ("activation", "elementwise", "linear", "normalization", "pooling", "shaping", "upsampling")
}
# The members of `tn.ops` that are plain functions, by their old names.
OPS_FUNCTIONS = {"as_tensor": "constant"} | {name: name for name in ("dropout", "normal", "per_channel", "uniform")}


class MigrationError(Exception):
    """The pickle holds something that cannot be converted."""


# Reading


class Global(type):
    """A class or function that the old pickle names. It is a class, because pickle makes instances of nothing else."""

    module: str
    name: str

    def __call__(cls, *arguments: Any) -> Any:
        stand_in = StandIn.__new__(cls, *arguments)  # type: ignore[arg-type]
        stand_in.was_called = True
        return stand_in


class StandIn(metaclass=Global):
    """An object of the old pickle: the arguments that were to make it, and the state and items that it was to get."""

    module: ClassVar[str]
    name: ClassVar[str]

    arguments: tuple[Any, ...]
    was_called: bool  # True for `cls(*arguments)`, False for `cls.__new__(cls, *arguments)`
    state: Any
    list_items: list[Any]
    dict_items: list[tuple[Any, Any]]

    def __new__(cls, *arguments: Any) -> "StandIn":
        self = object.__new__(cls)
        self.arguments, self.was_called, self.state = arguments, False, None
        self.list_items, self.dict_items = [], []
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.dict_items.append((key, value))

    def append(self, item: Any) -> None:
        self.list_items.append(item)


class OldUnpickler(pickle.Unpickler):
    """Loads stand-ins for everything outside `REAL_PACKAGES`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.globals: dict[tuple[str, str], Global] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "tinynet":
            raise MigrationError("a later version than 0.1.0 wrote it, so it needs no migration")
        if (module, name) == ("__builtin__", "getattr"):
            module = "builtins"
        # `getattr` makes bound methods, which stand-ins do not have.
        if module.partition(".")[0] in REAL_PACKAGES and name != "getattr":
            return super().find_class(module, name)
        if (module, name) not in self.globals:
            self.globals[module, name] = Global(name, (StandIn,), {"module": module, "name": name})
        return self.globals[module, name]


# What the stand-ins of tinynet's objects hold


def is_tinynet(module: str) -> bool:
    return module.partition(".")[0] == "tinynet"


def network_attributes(item: StandIn) -> State | None:
    """The attributes of a model or of a bare network, whose state was (tensors, attributes); else None."""
    state = item.state
    is_pair = isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict)
    return state[1] if is_pair and {"nodes", "single_output"} <= state[1].keys() else None


def tensor_attributes(tensor: StandIn) -> State:
    """A plain tensor had only slots, so its state was (None, slots)."""
    attributes: State = tensor.state if tensor.name == "Variable" else tensor.state[1]
    return attributes


def op_name(tensor: StandIn) -> str:
    return str(tensor_attributes(tensor)["op"].arguments[0])


def value_of(variable: StandIn) -> Any:
    """A variable that was never written holds zeros."""
    state = variable.state
    return np.zeros(state["shape"], state["dtype"]) if state["_host"] is None else state["_host"]


def subset(attributes: State, *keys: str) -> State:
    return {key: attributes[key] for key in keys}


def without(attributes: State, keys: set[str]) -> State:
    return {key: value for key, value in attributes.items() if key not in keys}


# Writing


def named(module: str, name: str) -> Global:
    return Global(name, (StandIn,), {"module": module, "name": name})


UNPICKLE = named("tinynet", "_unpickle")


def record(kind: str, *arguments: Any) -> Any:
    """A stand-in for the call that makes one of tinynet's objects from format 1."""
    return UNPICKLE(FORMAT, kind, *arguments)


def new_name(module: str, name: str) -> str:
    """Where a class or function is found today, as "module:name"."""
    if not is_tinynet(module) or module in ("tinynet", "tinynet.initializers"):
        return f"{module}:{name}"
    if module in LAYER_MODULES or name in PUBLIC_NAMES.get(module, ()):
        return f"tinynet:{name}"
    for old, new in PUBLIC_MODULES.items():
        if module.startswith(old):
            return f"{new}:{name}"
    if module.startswith("tinynet.graph.") and name in OPS_FUNCTIONS:
        return f"tinynet.ops:{OPS_FUNCTIONS[name]}"
    raise MigrationError(
        f"it holds {module}.{name}, which cannot be converted. "
        "Load it with tinynet 0.1.0, and pickle it again without that object"
    )


def body_record(network: State) -> State:
    """A network's inputs, and its nodes as a body of the file format."""
    references: dict[StandIn, Any] = {x: number for number, x in enumerate(network["inputs"])}
    call_numbers: dict[StandIn, int] = {}
    nodes: list[State] = []
    for tensor in network["nodes"]:
        attributes, number = tensor_attributes(tensor), len(network["inputs"]) + len(nodes)
        settings = attributes["attrs"]
        references[tensor] = number
        if tensor.name == "Variable":
            nodes.append({"variable": tensor})
        elif op_name(tensor) == "constant":
            nodes.append({"array": settings["value"]})
        elif op_name(tensor) == "layer_output":
            call, position = settings["call"], settings["position"]
            if call not in call_numbers:
                call_numbers[call] = number
                inputs = [references[x] for x in call.state["inputs"]]
                nodes.append(subset(call.state, "layer", "training") | {"inputs": inputs})
            references[tensor] = call_numbers[call] if position is None else [call_numbers[call], position]
        else:
            inputs = [references[x] for x in attributes["inputs"]]
            nodes.append({"op": attributes["op"], "inputs": inputs, "settings": settings})
    outputs = [references[y] for y in network["outputs"]]
    return {
        "inputs": network["inputs"],
        "body": {"nodes": nodes, "outputs": outputs, "single": network["single_output"]},
    }


def backend_choice(backend: StandIn) -> Any:
    """The name that chooses a built-in back end. A user's own is pickled as it was."""
    if not is_tinynet(backend.module):
        return backend
    if backend.name == "CpuBackend":
        family, instruction_set = backend.arguments
        return (family or "auto") + (f":{instruction_set}" if instruction_set else "")
    if backend.name == "VulkanBackend":
        return f"vulkan:{backend.arguments[0]}"
    if backend.name == "NumpyBackend" and backend.state["dtype"] == np.float32:
        return "numpy"
    raise MigrationError(f'a model has the back end {backend.name}; with tinynet 0.1.0, call its to("numpy") first')


def model_record(model: State) -> State:
    random_states = model["training_noise"].state, model["inference_noise"].state
    return {
        "format": FORMAT,
        **subset(model, "name", "trainable", "variables", "seed", "layers"),
        "noise": [state[counter] for state in random_states for counter in ("stream", "step")],
        "backend": record("backend", backend_choice(model["backend"])),
        **body_record(model),
    }


def callee_states(tensors: list[StandIn]) -> list[tuple[StandIn, State]]:
    """The states of the nested models and users' layers that a model's tensors call, in case they refer back to it."""
    calls = (tensor_attributes(y)["attrs"]["call"] for y in tensors if op_name(y) == "layer_output")
    states = []
    for layer in dict.fromkeys(call.state["layer"] for call in calls):
        attributes = network_attributes(layer)
        if attributes and "seed" in attributes:
            states.append((layer, model_record(attributes)))
        elif not is_tinynet(layer.module) and isinstance(layer.state, dict):
            states.append((layer, dict(layer.state)))
    return states


def model_state(tensors: list[StandIn], model: State) -> State:
    return model_record(model) | {
        "callees": callee_states(tensors),
        "training": subset(model["_memory"].state, "history", "optimizer", "epochs"),
        "attributes": without(model, MODEL_ATTRIBUTES),
    }


def optimizer_state(optimizer: State) -> State:
    """The settings stay attributes. The rest becomes the arrays of a checkpoint, which name variables by position."""
    leaders, slots, scalars = optimizer["_leaders"], optimizer["_slots"], optimizer["_scalars"]
    owners = [owner for owner, _ in (*slots, *scalars) if owner is not None]
    variables = list(dict.fromkeys([*leaders, *owners]))
    positions = {None: -1} | {variable: position for position, variable in enumerate(variables)}
    arrays = {"leaders": np.array([positions[leaders.get(variable)] for variable in variables], np.int64)}
    for kind, held in (("slot", slots), ("scalar", scalars)):
        arrays |= {f"{kind}.{positions[owner]}.{name}": value_of(value) for (owner, name), value in held.items()}
    storage = record("optimizer_state", value_of(optimizer["_rate"]), variables, arrays, list(optimizer["_claimed"]))
    return without(optimizer, OPTIMIZER_ATTRIBUTES) | {"storage": storage}


def built_in_layer(layer: StandIn) -> Any:
    attributes = layer.state
    settings = {key: value for key, value in attributes.items() if key in LAYER_SETTINGS}
    if layer.name == "Activation":
        settings |= attributes["parameters"]
    if "has_bias" in attributes:
        settings["bias"] = attributes["has_bias"]
    converted = record("layer", subset(attributes, *LAYER_ATTRIBUTES) | {"class": layer.name, "settings": settings})
    converted.state = without(attributes, LAYER_ATTRIBUTES | LAYER_SETTINGS | {"has_bias", "parameters"}) or None
    return converted


def as_record(item: StandIn) -> Any:
    """The record for an object that format 1 stores as one, or None if it is stored by its class and its state."""
    state = item.state
    match item.module.removeprefix("tinynet."), item.name:
        case "graph.variable", "Variable":
            entry = subset(state, "name", "shape", "dtype", "learned", "mask")
            return record("variable", entry | {"init": state["draw"], "array": state["_host"]})
        case "graph.tensor", "Tensor":
            fields = subset(tensor_attributes(item), "op", "inputs", "attrs", "shape", "batched", "dtype")
            return record("tensor", [], *fields.values())
        case "graph.tensor", "_named_op":
            return record("op", *item.arguments)
        case "layers.base", "Call":
            return record("call", state["layer"], state["inputs"], state["training"])
        case "layers.base", "Draw":
            return record("draw", state["initializer"], state["shape"], state["fans"].arguments)
        case "layers.network", "Network":
            return record("network", subset(state[1], "name", "trainable", "variables") | body_record(state[1]))
        case "storage.recording", "RecordedLayer":
            bodies = [recording.arguments for recording in state["recordings"]]
            entry = {"recorded_from": state["class_name"], "bodies": bodies, "frozen": []}
            return record("recorded", subset(state, "name", "trainable", "variables") | entry)
        case "storage.values", "Unsaved":
            return record("unsaved")
        case "inspection.text", "Table":  # the result of `summary`
            return named("builtins", "str")(*item.arguments)
        case "training.schedules", _:
            return record("schedule", item.name, state)
    return built_in_layer(item) if item.module in LAYER_MODULES else None


def new_state(item: StandIn) -> Any:
    """Models, optimizers and steps are known by their attributes, because their classes may be the user's."""
    attributes = network_attributes(item)
    if attributes is not None:
        return model_state(item.state[0], attributes)
    if isinstance(item.state, dict) and item.state.keys() >= OPTIMIZER_ATTRIBUTES:
        return optimizer_state(item.state)
    if isinstance(item.state, dict) and item.state.keys() >= STEP_ATTRIBUTES:
        return without(item.state, {"_plans"}) | {"last_batch_size": 0}
    return item.state


class NewPickler(pickle.Pickler):
    """Writes each stand-in as the object that it stands for."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Global):
            return pkgutil.resolve_name, (new_name(item.module, item.name),)
        if not isinstance(item, StandIn):
            return NotImplemented
        if is_tinynet(item.module):
            item = as_record(item) or item
        rest = new_state(item), iter(item.list_items), iter(item.dict_items)
        if item.was_called:
            return type(item), item.arguments, *rest
        return copyreg.__newobj__, (type(item), *item.arguments), *rest  # type: ignore[attr-defined]


def migrate(old: bytes) -> bytes:
    """Convert the bytes of a pickle, or of several that were dumped into one file."""
    source, new = io.BytesIO(old), io.BytesIO()
    while True:
        NewPickler(new).dump(OldUnpickler(source).load())
        if source.tell() == len(old):
            return new.getvalue()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Convert a pickle that tinynet 0.1.0 wrote.")
    parser.add_argument("old", type=Path, help="the pickle, which is left as it is")
    parser.add_argument("new", type=Path, help="where to write the result; it must not exist yet")
    paths = parser.parse_args(arguments)
    try:
        converted = migrate(paths.old.read_bytes())
        with paths.new.open("xb") as file:
            file.write(converted)
    except (pickle.UnpicklingError, EOFError) as error:
        sys.exit(f"cannot migrate {paths.old}: it is truncated, compressed or not a pickle ({error})")
    except (MigrationError, OSError) as error:
        sys.exit(f"cannot migrate {paths.old}: {error}")


if __name__ == "__main__":
    sys.setrecursionlimit(RECURSION_LIMIT)
    main()
