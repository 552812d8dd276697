"""How training time goes with connections, threads, processes and data."""

from collections.abc import Iterator

import numpy as np

import tinynet as tn
from benchmarks.chains.spec import Chain
from benchmarks.chains.with_tinynet import network
from benchmarks.race import Settings
from benchmarks.task import Run
from benchmarks.width import measuring
from benchmarks.width.measuring import in_fresh_process, median_calls, medians, peak_megabytes, tabulated, training
from benchmarks.workloads import CHAINS

NAMED = {chain.name: chain for chain in CHAINS}


def table() -> Iterator[str]:
    rng, steps, rows = np.random.default_rng(0), 8, {}
    quarter = tn.ConnectionTable(rng.permutation(32 * 32).reshape(32, 32) % 4 == 0)
    for side, batch in ((16, 16), (32, 64), (64, 4)):
        x, y = rng.random((2, steps * batch, 32, side, side), np.float32)
        nets = [tn.Sequential([tn.Conv2D(32, 3, padding="same", table=t)], x.shape[1:]) for t in (None, quarter)]
        dense, sparse = medians(*(training(net, x, y, "mse", batch) for net in nets))
        rows[f"{side}×{side}, batch {batch}"] = [dense / steps * 1e6, sparse / steps * 1e6, dense / sparse]
    yield "Microseconds per step of a 32→32 3×3 layer, dense and with a random quarter of its pairs connected:"
    yield tabulated(["Images", "dense", "a quarter", "× dense"], rows)


def _on_threads(chain: Chain, steps: int, count: int) -> Run:
    train = training(network(chain), *chain.data(steps * chain.batch), chain.loss, chain.batch)

    def run(epochs: int) -> None:
        tn.set_threads(count)
        try:
            train(epochs)
        finally:
            tn.set_threads(None)

    return run


def threads() -> Iterator[str]:
    cores, rows = tn.get_threads(), {}
    counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    for chain in CHAINS:
        steps = Settings(True, "auto", cores, 1, 0).epoch_steps(chain, chain.batch)
        times = [epoch / steps * 1e6 for epoch in medians(*(_on_threads(chain, steps, count) for count in counts))]
        rows[chain.name] = [*times, *(times[0] / time for time in times[1:])]
    yield "Microseconds per step by the number of threads, and the speed-up over one:"
    yield tabulated(["Workload", *map(str, counts), *(f"× at {count}" for count in counts[1:])], rows)


def _whole_training(name: str, epochs: int) -> None:
    chain = NAMED[name]
    training(network(chain), *chain.data(16 * chain.batch), chain.loss, chain.batch)(epochs)


def pool() -> Iterator[str]:
    cores, rows = tn.get_threads(), {}
    with measuring.processes(cores) as workers:

        def compare(name: str, epochs: int) -> list[float]:
            jobs = [name] * cores, [epochs] * cores
            serial, pooled = median_calls(
                lambda: list(map(_whole_training, *jobs)), lambda: list(workers.map(_whole_training, *jobs))
            )
            return [serial * 1e3, pooled * 1e3, pooled / serial]

        for name, epochs in (("lenet", 40), ("autoencoder", 8)):
            rows[f"{name}, {16 * epochs} steps"] = compare(name, epochs)
    yield f"Milliseconds for {cores} trainings with default settings, and in a running pool of {cores} processes:"
    yield tabulated(["Each training", "one after another", "pool", "pool ÷ one after another"], rows)


def _epoch(samples: int) -> list[float]:
    chain, rng = NAMED["autoencoder"], np.random.default_rng(0)
    net, x = network(chain), rng.random((samples, *chain.input_shape), np.float32)
    before = peak_megabytes()
    (seconds,) = medians(training(net, x, x, chain.loss, chain.batch))
    return [x.nbytes / 1e6, seconds * 1e3, seconds / samples * 1e6, peak_megabytes() - before]


def data() -> Iterator[str]:
    rows = {f"{samples:,}": in_fresh_process(_epoch, samples) for samples in (3200, 32000)}
    yield "An epoch of the autoencoder, each row in a fresh process:"
    yield tabulated(["Samples", "data, MB", "ms", "µs a sample", "peak MB beyond the data"], rows)
