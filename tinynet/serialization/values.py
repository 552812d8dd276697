"""Encoding the settings of layers and ops as JSON values, and decoding them.

Decoding only ever constructs the classes listed here or in `BUILT_IN`, so a file cannot make it run other code.
"""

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
    """The placeholder for a user's own initializer, which is Python code and so cannot be saved."""

    def __call__(self, *args: object) -> NoReturn:
        raise ValueError("new weights need an initializer of your own, which a file cannot hold; build the model anew")


_INITIALIZERS: dict[str, Callable[..., Any]] = {
    name: getattr(initializers, name) for name in ("Default", "Xavier", "He", "LeCun", "Normal", "Constant")
}
_INITIALIZERS["Unsaved"] = Unsaved


def is_built_in(layer: Layer) -> bool:
    """Whether a layer's class and settings say what it computes, which they do not if it runs the user's code."""
    return layer._is_built_in()


def encode(value: Any) -> Any:
    """One setting as a JSON value. Any callable other than a layer is taken for an initializer."""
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
    """The setting that `encode` turned into this JSON value, with tuples for its sequences."""
    if isinstance(value, list):
        return tuple(decode(item) for item in value)
    if not isinstance(value, dict):
        return value
    if "table" in value:
        return ConnectionTable(table_array(decode(value["table"])))
    if "layer" in value:
        return check_choice(value["layer"], BUILT_IN, "layer")(**decode_all(value["settings"]))
    return check_choice(value["initializer"], _INITIALIZERS, "initializer")(**decode_all(value["settings"]))


def decode_all(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: decode(value) for key, value in settings.items()}
