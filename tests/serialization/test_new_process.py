"""Names that a file may hold are known to its reader, whatever else the process has imported."""

import subprocess
import sys

CODE = """
import tinynet as tn, tinynet.serialization.model_file
from tinynet.ir.tensor import OPS
from tinynet.layers.base import BUILT_IN

known = {*OPS, *BUILT_IN}
for name in tn.__all__:
    getattr(tn, name)
print(*({*OPS, *BUILT_IN} - known))
"""


def test_the_reader_knows_every_op_and_layer():
    assert subprocess.run([sys.executable, "-c", CODE], check=True, capture_output=True, text=True).stdout.split() == []
