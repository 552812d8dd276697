"""Running a test in a process of its own, for what it measures or changes about the whole process."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.paths import ROOT

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork, FIFOs, modes or `resource`")
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="is about Windows' own rules")


def in_own_process(test):
    """A decorator for a test without arguments. It fails if that process crashes or hangs."""

    @functools.wraps(test)
    def launch():
        code = f"from {test.__module__} import {test.__name__} as test; test.__wrapped__()"
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # leaves only our own threads
        command, root = [sys.executable, "-c", code], ROOT
        done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr

    return launch


def status(name):
    """A number that Linux keeps about this process: Threads, or in KiB VmRSS (resident) or VmSize (addresses)."""
    return int(Path("/proc/self/status").read_text("utf-8").split(f"\n{name}:")[1].split()[0])
