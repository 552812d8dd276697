"""Settings of layers and ops as JSON, and back. Only the classes listed here or in `BUILT_IN` are ever made."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tinynet import initializers
from tinynet._util.checks import check_choice
from tinynet.ir.geometry import table_array
from tinynet.layers.base import BUILT_IN, Layer
from tinynet.layers.table import ConnectionTable


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """Stands for an initialiser that was Python code."""

    def __call__(self, *args: object) -> NoReturn:
        raise ValueError("new weights need an initialiser of your own, which a file cannot hold; build the model anew")


_INITIALIZERS: dict[str, Callable[..., Any]] = {
    name: getattr(initializers, name) for name in ("Default", "Xavier", "He", "LeCun", "Normal", "Constant")
}
_INITIALIZERS["Unsaved"] = Unsaved


def is_built_in(layer: Layer) -> bool:
    return BUILT_IN.get(type(layer).__name__) is type(layer)


def encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Sequence):
        return [encode(item) for item in value]
    if isinstance(value, ConnectionTable):
        return {"table": list(value.rows)}
    if isinstance(value, Layer):
        if is_built_in(value) and not value.variables:
            return {"layer": type(value).__name__, "settings": encode_all(value.settings())}
    elif callable(value):
        known = value if type(value) in _INITIALIZERS.values() else Unsaved()
        return {"initializer": type(known).__name__, "settings": encode_all(vars(known))}
    raise TypeError(f"a model file cannot hold a setting of type {type(value).__name__}")


def encode_all(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: encode(value) for key, value in settings.items()}


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(decode(item) for item in value)
    if not isinstance(value, dict):
        return value
    if "table" in value:
        return ConnectionTable(table_array(decode(value["table"])))
    if "layer" in value:
        return check_choice(value["layer"], BUILT_IN, "layer")(**decode_all(value["settings"]))
    return check_choice(value["initializer"], _INITIALIZERS, "initialiser")(**decode_all(value["settings"]))


def decode_all(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: decode(value) for key, value in settings.items()}
