"""Symbolic links, for the tests that need them."""

import sys
from contextlib import nullcontext, suppress

import pytest


def link(path, target):
    """Make `path` a link, or skip the test: Windows allows links only with a privilege, and Wine ignores the call."""
    with suppress(OSError) if sys.platform == "win32" else nullcontext():
        path.symlink_to(target)
    if not path.is_symlink():
        pytest.skip("this Windows makes no symbolic links")
