"""Run the README's first program on an installed wheel. The argument must be in the back end's description."""

import os
import platform
import re
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import tinynet as tn

ROOT = Path(__file__).resolve().parents[1]

program = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE | re.DOTALL)[1]
names = {}
with tempfile.TemporaryDirectory() as folder, chdir(folder):
    exec(program, names)
    assert os.listdir(), "the program saves its model"
net, (_, (x, _)) = names["net"], tn.datasets.mnist_sample()
loss = net.evaluate(x[:256], x[:256], loss="mse").loss
print(f"{sys.platform} on {platform.machine()}, {net.backend.description}: MSE {loss:.4f}")

assert loss < 0.01, "a blank image scores 0.1"
assert sys.argv[1] in net.backend.description
assert not Path(tn.__file__).is_relative_to(ROOT), "this is the checkout's package, not the wheel's"
