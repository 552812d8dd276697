"""Cases of dense, convolution and deconvolution layers, many of them drawn at random."""

import random

import numpy as np

import tinynet as tn
from tests.helpers.cases.builders import BATCHES, LEAKY, parallel_case, same_padded, sequential_case

TILE_EDGES = [*range(1, 10), 15, 16, 17, 31, 32, 33]  # just below, at and above each vector width and tile
LINEAR = {(1, False): tn.Conv1D, (2, False): tn.Conv2D, (1, True): tn.Deconv1D, (2, True): tn.Deconv2D}
PADDINGS = ["valid", "same", "same_lower", "number", "pairs"]
CONNECTIONS = ["dense", "grouped", "depthwise", "multiplier", "table"]
FUSED_ACTIVATIONS = [None, "relu", None, "tanh", LEAKY, "sigmoid", tn.Activation("clip", low=-0.3, high=0.4)]


def random_table(rng, inputs, outputs, share=0.4):
    """Draw a connection table that has at least one connection."""
    rows = np.array([[rng.random() < share for _ in range(outputs)] for _ in range(inputs)])
    rows[rng.randrange(inputs), rng.randrange(outputs)] = True
    return tn.ConnectionTable(rows)


def resampling_case(seed):
    """Upsampling before a linear layer, or pooling after one, which a back end may fold into it."""
    rng = random.Random(seed)
    rank, groups = 1 if seed % 3 == 2 else 2, rng.choice([1, 1, 2, 3])
    scale, kernel, dilation = (tuple(rng.choices(among, k=rank)) for among in ([1, 2, 2, 3], range(1, 6), [1, 1, 2]))
    options = {
        "padding": rng.choice([*PADDINGS[:3], 1, 3]),
        "dilation": dilation,
        "groups": groups,
        "bias": seed % 8 < 5,
    }
    linear = LINEAR[rank, seed % 2 == 1](groups * rng.randint(1, 5), kernel, **options)
    shape = groups * rng.randint(1, 4), *([(66,), (9, 12)][rank - 1])
    up, pool = [(tn.Upsample1D, tn.AvgPool1D), (tn.Upsample2D, tn.AvgPool2D)][rank - 1]
    chain = [up(scale), linear] if seed % 4 < 3 else [linear, pool(scale)]
    return sequential_case(f"resampled-{seed}", shape, rng.choice([1, 3, 17]), *chain)


def random_geometry(seed):
    """Draw a convolution or deconvolution. Consecutive seeds cycle through the layers, paddings and connections."""
    rng = random.Random(seed)
    transposed, rank = seed % 2 == 1, 1 if seed % 3 == 2 else 2
    mode, connection = PADDINGS[seed % 5], CONNECTIONS[(seed + seed // 10) % 5]

    def per_axis(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    kernel, stride, dilation = per_axis(1, 2, 3, 3, 4, 5), per_axis(1, 1, 2, 2, 3, 4), per_axis(1, 1, 1, 2, 3)
    padding = {"number": rng.randint(1, 2), "pairs": tuple(zip(per_axis(0, 1, 3), per_axis(0, 1, 2), strict=True))}
    options = {"stride": stride, "dilation": dilation, "padding": padding.get(mode, mode)}
    sizes = per_axis(*range(1, 10)) if rank == 2 else per_axis(*TILE_EDGES)
    if not mode.startswith("same"):  # leave at least one output cell
        least = [5 * (mode != "valid") if transposed else d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
        sizes = tuple(n + extra for n, extra in zip(sizes, least, strict=True))
        options |= {"output_padding": per_axis(0, 1, 2)} if transposed else {}
    elif transposed and rng.random() < 0.6:
        options["output_size"] = tuple(max(1, n * s + rng.randint(-2, 3)) for n, s in zip(sizes, stride, strict=True))
    inputs, outputs = rng.choice(TILE_EDGES), rng.choice(TILE_EDGES)
    if connection == "grouped":
        options["groups"] = groups = rng.choice([2, 3, 4])
        inputs, outputs = groups * rng.randint(2, 9), groups * rng.randint(1, 9)
    elif connection == "table":
        options["table"] = random_table(rng, inputs, outputs)
    elif connection != "dense":
        options["groups"], outputs = inputs, inputs * (rng.randint(2, 3) if connection == "multiplier" else 1)
    large = outputs * np.prod(sizes) * (np.prod(stride) if transposed else 1) > 1500
    batch = rng.choice([1, 2, 3] if large else BATCHES)
    layer = LINEAR[rank, transposed](
        outputs, kernel, bias=rng.random() < 0.7, activation=rng.choice(FUSED_ACTIVATIONS), **options
    )
    return sequential_case(f"{type(layer).__name__.lower()}-{mode}-{connection}-{seed}", (inputs, *sizes), batch, layer)


def tile_edge_case(position, inputs):
    """Over all positions, each of the TILE_EDGES is once the input channels, the output channels and the width."""
    outputs, width = TILE_EDGES[(position * 4 + 9) % 15], TILE_EDGES[(position * 7 + 3) % 15]
    kind, kernel, stride = [(tn.Conv2D, 3, 1), (tn.Deconv2D, 4, 2), (tn.Conv2D, 4, 2)][position % 3]
    layer = kind(outputs, kernel, stride=stride, padding="same")
    return sequential_case(f"edge-{layer.kind}-{inputs}-to-{outputs}", (inputs, 3, width), BATCHES[position % 5], layer)


CONVOLUTIONS = [
    *map(random_geometry, range(40)),
    *map(resampling_case, range(16)),
    *(tile_edge_case(position, inputs) for position, inputs in enumerate(TILE_EDGES)),
    sequential_case("large-conv", (3, 67, 130), 1, same_padded(tn.Conv2D, 8, 3, activation="tanh")),
    sequential_case("large-deconv", (5, 40, 33), 2, same_padded(tn.Deconv2D, 3, 4, stride=2, activation="sigmoid")),
    sequential_case("large-depthwise", (6, 48, 65), 2, same_padded(tn.Conv2D, 6, 5, groups=6)),
    sequential_case(
        "long-signal", (2, 1031), 3, same_padded(tn.Conv1D, 5, 9, stride=2), same_padded(tn.Deconv1D, 1, 8, stride=2)
    ),
    sequential_case("many-channels", (70, 4, 4), 17, tn.Conv2D(130, 1), tn.Deconv2D(65, 2, stride=2)),
    parallel_case(
        "padding-modes",
        (2, 4, 5),
        3,
        tn.Conv2D(3, 3, padding=((2, 1), (0, 3)), padding_mode="reflect"),
        same_padded(tn.Conv2D, 2, 4, stride=2, padding_mode="edge"),
        same_padded(tn.Conv2D, 2, 3, dilation=2, padding_mode="wrap"),
    ),
    sequential_case("causal", (2, 9), 17, tn.Conv1D(3, 3, dilation=2, padding="causal", padding_mode="edge")),
    sequential_case("kernel-beyond-input", (3, 2, 1), 16, same_padded(tn.Conv2D, 4, (7, 5))),
    sequential_case(
        "lenet-table", (6, 8, 8), 17, tn.Conv2D(16, 5, table=tn.ConnectionTable.lenet5(), activation="tanh")
    ),
    sequential_case("idle-channels", (3, 4, 5), 15, tn.Deconv2D(3, 3, table=[[1, 0, 1], [0, 0, 0], [0, 0, 1]])),
    *(
        sequential_case(
            f"dense-{inputs}-to-{units}", (inputs,), batch, tn.Dense(units, bias=batch != 16, activation=activation)
        )
        for inputs, units, batch, activation in [
            (1, 1, 15, None),
            (33, 17, 1, "relu"),
            (7, 32, 16, "tanh"),
            (31, 10, 17, "softmax"),
            (300, 67, 50, None),
        ]
    ),
]
