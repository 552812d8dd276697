"""Helpers that many tests share."""

import contextlib
import gc
import importlib
import os
import sys

import pytest


def unavailable(reason):
    """Skip on a user's machine; CI has every oracle and driver, so there it is a failure."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def require(module):
    is_new = module not in sys.modules
    try:
        imported = importlib.import_module(module)
    except ImportError as error:
        return unavailable(f"needs {module}: {error}")
    if is_new:
        if module == "torch":
            imported.set_num_threads(1)  # Its idle threads would spin on the cores that other tests need.
        gc.collect()
        gc.freeze()  # An oracle brings up to a million objects, which every later collection would walk.
    return imported


@contextlib.contextmanager
def calls_of(*functions):
    """Yield a list that gets the name of one of these functions whenever this thread calls it."""
    codes, calls, previous = {function.__code__ for function in functions}, [], sys.getprofile()

    def note(frame, event, _):
        if event == "call" and frame.f_code in codes:
            calls.append(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(previous)
