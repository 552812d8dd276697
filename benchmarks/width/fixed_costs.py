"""What is paid once a step, a call or a process, however small the work is."""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from tempfile import TemporaryDirectory

import numpy as np

import tinynet as tn
from benchmarks.chains.spec import Chain
from benchmarks.chains.with_tinynet import network
from benchmarks.width.measuring import ROUNDS, in_fresh_process, median_calls, medians, seconds, tabulated, training
from benchmarks.workloads import CHAINS

_IMPORT = "import time, numpy; start = time.perf_counter(); import tinynet; print(time.perf_counter() - start)"


def callback() -> Iterator[str]:
    steps, rows = 256, {}
    for chain in (chain for chain in CHAINS if chain.name in ("lenet", "mlp")):
        x, y = chain.data(steps * chain.batch)
        callbacks = None, lambda run: None, lambda run: run.loss
        runs = [training(network(chain), x, y, chain.loss, chain.batch, on_batch=call) for call in callbacks]
        plain, *others = (epoch / steps * 1e6 for epoch in medians(*runs))
        rows[chain.name] = [plain, *(time - plain for time in others)]
    yield "Microseconds per step, and what an `on_batch` callback adds:"
    yield tabulated(["Workload", "without", "an empty one adds", "one that reads the loss adds"], rows)

    net, x = tn.Sequential([tn.Dense(4)], input_shape=4), np.ones((4, 4), np.float32)
    step = tn.Step(lambda x: net(x) ** 2, tn.Adam(), net)
    calls = {
        "fit": lambda: net.fit(x, x, loss="mse", progress=False),
        "evaluate": lambda: net.evaluate(x, x, loss="mse"),
        "Step": lambda: step(x),
        "predict": lambda: net.predict(x),
    }
    yield "A later call on four samples, with a model of 20 weights:"
    yield tabulated(["Call", "µs"], {n: [t * 1e6] for n, t in zip(calls, median_calls(*calls.values()), strict=True)})


def _import_seconds() -> float:
    with TemporaryDirectory() as folder:  # the first import fills it with bytecode
        environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        times = [subprocess.check_output([sys.executable, "-c", _IMPORT], env=environment) for _ in range(1 + ROUNDS)]
    return statistics.median(map(float, times[1:]))


def _first_step(chain: Chain) -> float:
    train = training(network(chain), *chain.data(chain.batch), chain.loss, chain.batch)
    return seconds(lambda: train(1))


def start() -> Iterator[str]:
    yield f"`import tinynet` takes {_import_seconds() * 1e3:.0f} ms beyond NumPy, with bytecode cached."
    rows = {c.name: [statistics.median(in_fresh_process(_first_step, c) for _ in range(3)) * 1e3] for c in CHAINS}
    yield "The first `fit` of a process, which plans and takes one step (medians of 3 processes):"
    yield tabulated(["Workload", "ms"], rows)
