"""CPU back ends that plan small test cases as they would large ones, and a way to read their plans."""

import dataclasses
import functools
import random
from typing import NamedTuple

import numpy as np

import tinynet as tn
from tinynet.backends.cpu import CpuBackend, Partition, PlanOptions


class Forcing(NamedTuple):
    """A partition and a vectorization, in terms that suit every instruction set."""

    vectors: int  # in a cell of a block, or 0 for blocks of one sample
    thread_groups: int
    group_size: int
    across_channels: bool

    def __str__(self):
        return "{}v-{}x{}-{}".format(*self)


FORCINGS = [
    Forcing(0, 1, 1, False),
    Forcing(0, 2, 1, True),
    Forcing(0, 1, 3, False),
    Forcing(0, 1, 2, True),
    Forcing(1, 2, 2, False),
    Forcing(2, 1, 3, True),
]
SINGLE_SAMPLE_FORCINGS = [forcing for forcing in FORCINGS if not forcing.vectors]

_L1_PANEL_VECTORS = 40


def forced(backend, forcing, **options):
    """A back end like `backend` that obeys `forcing`, if that is not None, and any further `PlanOptions`.

    Its machine has a tiny L1 and cheap threads, so that small cases need several passes, shards and row ranges.
    """
    isa, machine = backend.isa, backend.target.machine
    if forcing is not None:
        partition = Partition(forcing.vectors * isa.simd_width or 1, forcing.thread_groups, forcing.group_size)
        direct = {"winograd_tile": 0, "keeps_tables": True}
        options = {"partition": partition, "across_channels": (forcing.across_channels,)} | direct | options
        machine = dataclasses.replace(
            machine,
            min_cycles_per_shard=1,
            min_cycles_per_stolen_shard=1,
            max_shards_per_thread=2,
            max_stealing_overhead=1,
            min_vectors_per_row_range=2,
            max_l1_panel_bytes=_L1_PANEL_VECTORS * isa.simd_width * 4,
        )
    return CpuBackend(isa.family, isa.name, machine, PlanOptions(**options))


def with_machine(backend, **changes):
    """A back end like `backend` with some constants of its `Machine` changed."""
    machine = dataclasses.replace(backend.target.machine, **changes)
    return CpuBackend(backend.isa.family, backend.isa.name, machine, backend.target.options)


class Recording(tn.Backend):
    """Runs on another back end, and keeps the executables so that a test can read their plans."""

    def __init__(self, backend):
        self.name, self.backend, self.executables = backend.name, backend, []

    def compile(self, program):
        self.executables.append(self.backend.compile(program))
        return self.executables[-1]

    def explain(self, batch_size):
        return "\n".join(executable.explain(batch_size) for executable in self.executables)


@functools.cache
def _random_chain(seed):
    """A model, its inputs and outputs, and for each layer whether to put its channels across the lanes."""
    rng = random.Random(seed)
    channels = input_channels = rng.randint(1, 40)
    layers = []
    for _ in range(5):
        groups = rng.choice([1, 1, channels, channels, 2 - channels % 2])
        channels = channels if groups == channels > 1 else groups * rng.randint(1, 40 // groups)
        settings = {"stride": rng.randint(1, 2), "dilation": rng.randint(1, 2), "groups": groups}
        settings["activation"] = rng.choice([None, "relu", "relu", "tanh"])
        layers.append(rng.choice([tn.Conv2D, tn.Deconv2D])(channels, rng.randint(1, 4), padding="same", **settings))
    x = np.random.default_rng(seed).normal(size=(3, input_channels, 4, 7))
    net = tn.Sequential(layers, x.shape[1:], backend="numpy", seed=seed)
    for layer in layers:
        layer.bias = np.linspace(-1, 1, len(layer.bias))
    return net, x, net.predict(x), tuple(rng.random() < 0.75 for _ in layers)


def check_random_chain(seed, backend, **options):
    """Five random layers on blocks of one sample, of which a random few have channels across the lanes."""
    net, x, expected, across_channels = _random_chain(seed)
    forcing = SINGLE_SAMPLE_FORCINGS[seed % len(SINGLE_SAMPLE_FORCINGS)]
    backend = forced(backend, forcing, across_channels=across_channels, **options)
    np.testing.assert_allclose(net.to(backend).predict(x), expected, atol=1e-5 * abs(expected).max())
