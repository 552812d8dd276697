"""Time `fit` on all the ranks against one of them, a thread each: `mpiexec -n 2 python -m benchmarks.mpi`."""

import argparse
import statistics
import time
from typing import Any

import tinynet as tn
from benchmarks.chains.spec import Chain
from benchmarks.chains.with_tinynet import network
from benchmarks.workloads import CHAINS
from tinynet._util.extras import require

SAMPLES = 2048


def step_seconds(chain: Chain, batch: int, repeats: int, comm: Any) -> float:
    """The median over epochs, after one to warm up."""
    net, (x, y) = network(chain), chain.data(max(SAMPLES // batch, 4) * batch)
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        net.fit(x, y, loss=chain.loss, batch_size=batch, progress=False, comm=comm)
        times.append((time.perf_counter() - start) * batch / len(x))
    return statistics.median(times[1:])


def main() -> None:
    chains = {chain.name: chain for chain in CHAINS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=chains, default=["autoencoder", "lenet", "mlp"])
    parser.add_argument("--batches", nargs="+", type=int, default=[16, 64, 512], help="global batch sizes")
    parser.add_argument("--repeats", type=int, default=5)
    options, comm = parser.parse_args(), require("mpi4py.MPI", "mpi").COMM_WORLD
    tn.set_threads(1)
    if not comm.rank:
        print(f"| Workload | Batch | One rank, µs a step | {comm.size} ranks | Gain |\n|---|---|---|---|---|")
    for name in options.workloads:
        for batch in options.batches:
            shared = step_seconds(chains[name], batch, options.repeats, comm)
            if not comm.rank:
                alone = step_seconds(chains[name], batch, options.repeats, None)
                print(f"| {name} | {batch} | {alone * 1e6:,.0f} | {shared * 1e6:,.0f} | {alone / shared:.2f}× |")
            done = comm.Ibarrier()
            while not done.Test():  # a blocking wait would spin beside the rank that is being timed
                time.sleep(0.01)


if __name__ == "__main__":
    main()
