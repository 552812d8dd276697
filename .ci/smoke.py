"""Train on the packaged digits, as a user would. The argument, if any, must be in the back end's description."""

import platform
import sys
import tempfile
from importlib.resources import files

import tinynet as tn

(x, _), (x_test, _) = tn.datasets.mnist_sample()
x, x_test = x[:128], x_test[:16]
layers = [tn.Conv2D(4, 4, stride=2, padding="same", activation="relu"), tn.Deconv2D(1, 4, stride=2, padding="same")]
net = tn.Sequential(layers, input_shape=(1, 28, 28), seed=0)
net.fit(x, x, loss="mse", optimizer=tn.Adam(0.03), epochs=4, batch_size=16, progress=False)
with tempfile.TemporaryDirectory() as folder:
    net.quantize(x_test).save(f"{folder}/model")
    loss = tn.load(f"{folder}/model").evaluate(x_test, x_test, loss="mse").loss
print(f"Python {platform.python_version()} on {platform.machine()}, {net.backend.description}: int8 MSE {loss:.4f}")

assert loss < 0.02, "a blank image scores 0.1"
assert all(expected in net.backend.description for expected in sys.argv[1:])
for name in ("py.typed", "_cpu.pyi", "datasets/mnist_sample.md"):
    assert files("tinynet").joinpath(name).is_file(), name
