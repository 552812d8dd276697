"""Optional dependencies."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import a module that comes with one of the package's extras, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RuntimeError(
            f'this needs the {extra} extra ({error}); in your copy of tinynet, run: pip install ".[{extra}]"'
        ) from error
