"""An install from source without a compiler says so in one line."""

import os
import subprocess
import sys

import pytest

from tests.helpers.paths import ROOT
from tests.helpers.support import require


@pytest.mark.parametrize(
    "variables",
    [{"CC": "no-such-compiler", "TINYNET_ZIG_TARGET": ""}, {"TINYNET_PYTHON_HEADERS": "no-such-folder"}],
    ids=["compiler", "headers"],
)
def test_a_build_without_its_tools_names_the_wheels(variables, tmp_path):
    require("setuptools")
    command = [sys.executable, ROOT / "setup.py", "bdist_wheel"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    (line,) = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 1
    assert line.startswith("error: building tinynet needs")
    assert "install a wheel" in line
