"""What each augmentation layer adds to a training step of the small workloads: python -m benchmarks.augmentation"""

import argparse
import math
import time
from collections.abc import Callable

import numpy as np

import tinynet as tn
from benchmarks.chains.spec import Chain
from benchmarks.chains.with_tinynet import network
from benchmarks.task import on_gpu
from benchmarks.workloads import CHAINS

ROUND_FLOPS = 1.5e9  # of one timed fit, which is ten milliseconds or more
GPU_FACTOR = 150  # a GPU needs this much more to hide the fixed costs of a fit
STEPS_PER_EPOCH = 16

# Each makes a layer for samples with so many spatial axes.
LAYERS: dict[str, Callable[[int], tn.Layer]] = {
    "flip": lambda rank: tn.RandomFlip(),
    "crop": lambda rank: tn.RandomCrop(padding=2),
    "affine": lambda rank: tn.RandomAffine(10 if rank > 1 else 0, shift=0.1, scale=0.1),
    "erasing": lambda rank: tn.RandomErasing(),
    "brightness": lambda rank: tn.RandomBrightness(0.2),
    "contrast": lambda rank: tn.RandomContrast(0.2),
    "noise": lambda rank: tn.GaussianNoise(0.1),
    "mixup": lambda rank: tn.Mixup(),
}


def sample_shape(chain: Chain) -> tuple[int, ...]:
    """A vector is taken for a square grey image."""
    side = math.isqrt(chain.input_shape[0])
    return chain.input_shape if len(chain.input_shape) > 1 else (1, side, side)


def timer(chain: Chain, backend: str, layers: list[tn.Layer]) -> Callable[[], float]:
    """A function that trains for a moment, and returns the seconds of a step."""
    flops = ROUND_FLOPS * (GPU_FACTOR if on_gpu(backend) else 1)
    shape, steps = sample_shape(chain), math.ceil(flops / chain.flops(True) / chain.batch)
    epochs, optimizer = math.ceil(steps / STEPS_PER_EPOCH), tn.Adam(1e-3)
    steps = math.ceil(steps / epochs)
    x, y = chain.data(chain.batch * steps)
    net = tn.Sequential([*layers, tn.Reshape(chain.input_shape), network(chain)], shape, backend=backend, seed=0)
    x = x.reshape(-1, *shape)

    def seconds() -> float:
        start = time.perf_counter()
        net.fit(x, y, loss=chain.loss, optimizer=optimizer, epochs=epochs, batch_size=chain.batch, progress=False)
        return (time.perf_counter() - start) / (epochs * steps)

    seconds()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    with_cells = [chain.name for chain in CHAINS if chain.name != "generator"]  # its input is noise
    parser.add_argument("--workloads", nargs="+", choices=with_cells, default=with_cells)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()
    print(f"| Workload | Step, µs | {' | '.join(args.layers)} |\n|---|{'--:|' * (len(args.layers) + 1)}")
    for chain in (chain for chain in CHAINS if chain.name in args.workloads):
        variants = [[], *([LAYERS[name](len(sample_shape(chain)) - 1)] for name in args.layers)]
        timers = [timer(chain, args.backend, layers) for layers in variants]
        # Other work on the machine changes its speed by more than a layer does, so ratios are taken within a round.
        times = np.array([[seconds() for seconds in timers] for _ in range(args.rounds)])
        added = np.median(times[:, 1:] / times[:, :1], axis=0) - 1
        print(f"| {chain.name} | {np.median(times[:, 0]) * 1e6:,.0f} | {' | '.join(f'{x:.0%}' for x in added)} |")


if __name__ == "__main__":
    main()
