"""Starting several MPI ranks on this machine."""

import os
import shutil
import subprocess
import sys

from tests.helpers.paths import ROOT
from tests.helpers.support import require, unavailable


def under_mpiexec(ranks, *arguments):
    """Run `python -m` with these arguments on each rank, with one thread."""
    require("mpi4py")
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    if not mpiexec:
        unavailable("needs mpiexec")
    command = [mpiexec, "-n", str(ranks), sys.executable, "-m", *map(str, arguments)]
    environment = os.environ | {"TINYNET_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=120, check=False)
