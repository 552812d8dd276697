"""Helpers that many tests share."""

import importlib
import os

import pytest


def unavailable(reason):
    """Skip on a user's machine; CI has every oracle and driver, so there it is a failure."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def require(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        return unavailable(f"needs {module}: {error}")
