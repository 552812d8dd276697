"""Settings of losses and optimizers that checkpoints name only where they are in use."""

from dataclasses import field, fields
from typing import Any, TypeVar

T = TypeVar("T")

_OPTIONAL = "optional"


def optional_setting(default: T) -> T:
    """Return a dataclass field that a checkpoint omits at its default, so that files without it still match."""
    return field(default=default, metadata={_OPTIONAL: True})


def unused_settings(instance: Any) -> list[str]:
    """Return the names of a dataclass's optional settings that have their defaults."""
    return [f.name for f in fields(instance) if f.metadata.get(_OPTIONAL) and getattr(instance, f.name) == f.default]
