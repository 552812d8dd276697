"""The table of cases that every back end must pass. twins.py has each layer's counterpart in PyTorch.

`python -m benchmarks.cases` times the same cases. The large ones use only smooth activations: among very many
values, one would round to the other side of a kink such as ReLU's, and get a different gradient.
"""

import random

import numpy as np

import tinynet as tn
from tests.helpers.parity import Case, Formula
from tinynet import ops
from tinynet.ops.integer import quantize
from tinynet.ops.pointwise import broadcast
from tinynet.ops.pooling import pool_geometry, window_pick

TILE_EDGES = [*range(1, 10), 15, 16, 17, 31, 32, 33]  # just below, at and above each vector width and tile
BATCHES = [1, 15, 16, 17, 50]
LINEAR = {(1, False): tn.Conv1D, (2, False): tn.Conv2D, (1, True): tn.Deconv1D, (2, True): tn.Deconv2D}
PADDINGS = ["valid", "same", "same_lower", "number", "pairs"]
CONNECTIONS = ["dense", "grouped", "depthwise", "multiplier", "table"]
LEAKY = tn.Activation("leaky_relu", slope=0.2)
FUSED_ACTIVATIONS = [None, "relu", None, "tanh", LEAKY, "sigmoid", tn.Activation("clip", low=-0.3, high=0.4)]


def sequential_case(name, shape, batch, *chain, **options):
    """Make a case whose layers each feed the next."""
    return Case(name, [shape], batch, list(chain), **options)


def parallel_case(name, shape, batch, *parts, **options):
    """Make a case whose layers all read the same input, and each give an output."""
    return Case(name, [shape], batch, list(parts), lambda f, x: tuple(layer(x) for layer in f), **options)


def formula_case(name, shapes, batch, function, twin, parameters=(), **options):
    """Make a case from a function of ops and its PyTorch twin, which may be None."""
    return Case(name, shapes, batch, [Formula(function, twin, parameters)], has_twin=twin is not None, **options)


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


def same_padded(kind, outputs, kernel, **options):
    return kind(outputs, kernel, padding="same", **options)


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

LAYERS = [
    sequential_case("max-pool", (3, 9, 8), 17, tn.MaxPool2D(2)),
    sequential_case("max-pool-overlapping", (17, 7, 9), 1, tn.MaxPool2D((3, 2), stride=(2, 1), padding="same")),
    sequential_case("max-pool-padded", (2, 6, 7), 16, tn.MaxPool2D(3, stride=4, padding=((2, 0), (1, 1)))),
    sequential_case("max-pool-1d", (5, 33), 50, tn.MaxPool1D(4, stride=3, padding="same_lower")),
    sequential_case("avg-pool", (9, 7, 6), 15, tn.AvgPool2D(2), tn.AvgPool2D(3, stride=1, padding=1)),
    sequential_case("avg-pool-uncounted", (4, 17), 16, tn.AvgPool1D(4, stride=2, padding="same", count_padding=False)),
    parallel_case(
        "pool-ceil-mode",
        (2, 6, 7),
        3,
        tn.MaxPool2D(3, stride=2, padding=0, ceil_mode=True),
        tn.AvgPool2D(3, stride=2, padding=1, ceil_mode=True),
    ),
    sequential_case("upsample", (3, 4, 5), 17, tn.Upsample2D((2, 3))),
    sequential_case("batch-norm-vectors", (17,), 50, tn.BatchNorm(momentum=0.3)),
    sequential_case("batch-norm-signals", (3, 33), 1, tn.BatchNorm(eps=1e-2, activation="relu")),
    sequential_case("batch-norm-folded", (3, 6, 5), 17, tn.Conv2D(9, 3), tn.BatchNorm(activation=LEAKY)),
    sequential_case(
        "batch-norm-deconv", (4, 3, 3), 15, tn.Deconv2D(6, 2, stride=2, groups=2, bias=False), tn.BatchNorm()
    ),
    Case("batch-norm-frozen", [(5, 3, 4)], 16, [tn.BatchNorm()], lambda f, x: f[0](x, training=False)),
    sequential_case("softmax-pixels", (5, 3, 7), 15, tn.Activation("softmax"), spread=5),
    *(
        sequential_case(name, (3, 11), batch, tn.Activation(name), spread=5)
        for name, batch in [("relu6", 50), ("mish", 17), ("hard_swish", 16), ("sigmoid", 15), ("tanh", 1)]
    ),
    parallel_case(
        "smooth-activations",
        (3, 33),
        17,
        *map(tn.Activation, ["elu", "selu", "gelu", "silu", "softplus", "softsign", "asinh"]),
        tn.Activation("elu", alpha=0.3),
        spread=3,
    ),
    sequential_case(
        "fused-smooth", (3, 5, 6), 16, tn.Conv2D(9, 3, activation="gelu"), tn.Deconv2D(4, 2, activation="silu")
    ),
    parallel_case("prelu", (5, 3, 4), 15, tn.PReLU(), tn.PReLU(-0.1, shared=True)),
    sequential_case("dropout", (3, 17), 50, tn.Dropout(0.3), tn.Conv1D(4, 3), tn.Dropout(0.5), has_twin=False),
    parallel_case("scalings", (3, 4, 5), 17, tn.ScaleShift(2, 1), tn.Normalize([1, 2, 3], 4), tn.Power(3, scale=0.5)),
    Case(
        "add-concat-slice",
        [(4, 3, 5)] * 2,
        16,
        [tn.Add(activation="relu"), tn.Concat(), tn.Slice(1, -2, 2), tn.Slice(step=-2, axis=2), tn.Concat(1)],
        lambda f, a, b: (f[2](f[1](f[0](a, b, a), b)), f[3](f[4](a, b))),
    ),
    sequential_case("pad-and-crop", (2, 4, 5), 15, tn.ZeroPad2D(((1, 0), 2)), tn.Crop2D((1, (0, 3)))),
    parallel_case("signal-shapes", (6, 17), 1, tn.ZeroPad1D(2), tn.Crop1D(((3, 1),)), tn.PixelShuffle(3)),
    parallel_case("global-pools", (9, 5, 7), 17, tn.GlobalAvgPool2D(), tn.GlobalMaxPool2D()),
    parallel_case("global-pools-1d", (3, 33), 50, tn.GlobalAvgPool1D(), tn.GlobalMaxPool1D()),
    Case(
        "max-unpool",
        [(3, 7, 9)],
        17,
        [tn.MaxPool2D((2, 3), positions=True), tn.Conv2D(3, 1), tn.MaxUnpool2D((2, 3))],
        lambda f, x: f[2](f[1]((pooled := f[0](x))[0]), pooled[1], x),
    ),
    Case(
        "max-unpool-overlapping",  # PyTorch keeps an arbitrary one of the values that meet in a cell
        [(2, 17)],
        15,
        [tn.MaxPool1D(3, stride=2, padding=1, positions=True), tn.MaxUnpool1D(3, stride=2, padding=1)],
        has_twin=False,
    ),
    sequential_case("avg-unpool", (3, 4, 5), 16, tn.AvgUnpool2D((3, 2), stride=2, padding=(1, 0))),
    sequential_case("subsample", (6, 8, 9), 50, tn.Subsample2D(2, activation="tanh")),
    parallel_case(
        "upsample-1d", (3, 9), 15, tn.Upsample1D(3), tn.Upsample1D(4, mode="linear"), tn.AvgUnpool1D(2, padding=0)
    ),
    sequential_case("bilinear", (3, 5, 4), 17, tn.Upsample2D((2, 3), mode="bilinear")),
    sequential_case("bilinear-one-row", (2, 1, 3), 1, tn.Upsample2D((5, 1), mode="bilinear")),
    sequential_case("pixel-shuffle", (12, 3, 5), 16, tn.PixelShuffle(2)),
    parallel_case(
        "local-response", (7, 3, 4), 15, tn.LocalResponseNorm(5), tn.LocalResponseNorm(2, alpha=2, beta=0.6, k=0.5)
    ),
    parallel_case("l2-norm", (5, 3, 4), 17, tn.L2Norm(), tn.L2Norm(2, eps=1.5)),
    parallel_case("group-norm", (6, 5, 3), 17, tn.GroupNorm(2, activation="relu"), tn.GroupNorm(6), tn.GroupNorm(1)),
    parallel_case("layer-norm", (5, 3, 4), 16, tn.LayerNorm(), tn.LayerNorm(None, eps=0.1)),
    parallel_case("norms-on-vectors", (33,), 50, tn.LayerNorm(activation="tanh"), tn.GroupNorm(3)),
]


def arithmetic(f, a, b):
    """The same in both libraries: `f` is `tn.ops` or `torch`."""
    return f.maximum(a, b) * f.minimum(a, b * 0.5) - abs(a) / (b * b + 1) + f.floor(a * 2) * b


def functions(f, x):
    return f.exp(x), f.log(abs(x) + 0.01), f.log1p(x * x * 1e-4), f.sqrt(x * x + 0.1), f.tanh(x * 1e-3)


def powers(x):
    return x**3, x**5, (abs(x) + 0.5) ** -1.5, x**0


def reduction_case(shape, batch, axes):
    dims = [axis + 1 for axis in axes]
    return formula_case(
        f"reduce-{'x'.join(map(str, shape))}-over-{''.join(map(str, axes))}",
        [shape],
        batch,
        lambda x: (ops.sum(x, axis=axes), ops.max(x, axis=axes), x * ops.mean(x, axis=axes, keepdims=True, batch=True)),
        lambda t, x: (x.sum(dims), x.amax(dims), x * x.mean([0, *dims], keepdim=True)),
    )


def broadcast_case(name, shapes, batch, parameters=()):
    def twin(t, *tensors):
        rank = max(map(len, [*shapes, *parameters]))
        x = [v.reshape(batch, *[1] * (rank + 1 - v.ndim), *v.shape[1:]) for v in tensors[: len(shapes)]]
        return function(*x, *tensors[len(shapes) :])

    def function(a, b, c):
        return a * b + c * a

    return formula_case(f"broadcast-{name}", shapes, batch, function, twin, parameters)


def pick_arbitrary_taps(x, choices):
    """Pick taps of which some lie in the padding, and some beyond the window."""
    geometry = pool_geometry(x, (3, 2), (2, 1), "same")
    return window_pick(x, ops.floor(choices * 2 + 3), geometry=geometry)


def int8_case(name, shape, batch, linear, weight_shape, **options):
    weight = tn.Variable("weight", weight_shape, dtype="int8")
    weight.value = np.random.default_rng(0).integers(-127, 128, weight_shape)

    def function(x):
        return linear(quantize(x, scale=0.02), weight, **options) * 1e-4

    return formula_case(f"int8-{name}", [shape], batch, function, None, trains=False)


OPS = [
    formula_case("arithmetic", [(3, 11)] * 2, 17, lambda a, b: arithmetic(ops, a, b), arithmetic),
    formula_case("functions", [(33,)], 15, lambda x: functions(ops, x), functions, spread=2),
    formula_case("powers", [(7,)], 16, powers, lambda t, x: powers(x)),
    formula_case(
        "choices",
        [(4, 5)] * 2,
        50,
        lambda a, b: ops.where(a, b, a * 2) + (a >= b) * a + ops.equal(ops.floor(a), ops.floor(b)) * b,
        lambda t, a, b: t.where(a > 0, b, a * 2) + (a >= b) * a + (a.floor() == b.floor()) * b,
    ),
    formula_case(
        "log-softmax", [(3, 17)], 16, lambda x: ops.log_softmax(x, axis=1), lambda t, x: x.log_softmax(2), spread=50
    ),
    broadcast_case("rows-and-columns", [(3, 5, 1), (3, 1, 17), (5, 17)], 15),
    broadcast_case("per-sample", [(4, 3, 3), (), (4, 1, 1)], 17),
    broadcast_case("parameters", [(9, 4, 5)], 50, [(9, 1, 1), (5,)]),
    broadcast_case("scalar-and-whole", [(2, 33)], 1, [(), (2, 33)]),
    broadcast_case("six-axes", [(2, 1, 3, 1, 2, 3), (1, 2, 1, 3, 1, 3)], 2, [(2, 3, 1, 2, 1)]),
    formula_case(
        "broadcast-alone",
        [(3, 1)],
        17,
        lambda x, p: (broadcast(x, shape=(2, 3, 5), batched=True), broadcast(p, shape=(3, 4), batched=True)),
        lambda t, x, p: (x[:, None].expand(-1, 2, 3, 5), p.expand(len(x), 3, 4)),
        [(4,)],
    ),
    *(
        reduction_case((5, 3, 17), BATCHES[position % 5], axes)
        for position, axes in enumerate([(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)])
    ),
    reduction_case((2, 70, 67), 3, (1, 2)),
    reduction_case((2, 3, 4, 5), 17, (1, 3)),
    formula_case("reduce-batch", [(33,)], 50, lambda x: x * ops.sum(x, axis=(), batch=True), lambda t, x: x * x.sum(0)),
    formula_case(
        "unbatched",
        [(7,)],
        15,
        lambda x, p, q: x * ops.sum(ops.tanh(ops.concat(p, ops.transpose(q, axes=(1, 0))[1:])), axis=0) + ops.max(p),
        lambda t, x, p, q: x * t.cat([p, q.T[1:]]).tanh().sum(0) + p.max(),
        [(33, 7), (7, 4)],
    ),
    formula_case(
        "computed-weights",
        [(3, 5, 6)],
        16,
        lambda x, w, b: ops.conv(x, w * ops.mean(w * w), ops.exp(b)),
        lambda t, x, w, b: t.conv2d(x, w * (w * w).mean(), b.exp()),
        [(4, 3, 2, 2), (4,)],
    ),
    formula_case(
        "transpose",
        [(3, 17, 5)],
        17,
        lambda x: (ops.transpose(x, axes=(2, 0, 1)), ops.reshape(ops.transpose(x, axes=(1, 0, 2)), shape=(-1,))),
        lambda t, x: (x.permute(0, 3, 1, 2), x.transpose(1, 2).flatten(1)),
    ),
    formula_case(
        "concat",
        [(3, 4, 5), (2, 4, 5)],
        15,
        lambda a, b: (ops.concat(a, b, a), ops.concat(a[:2], b, axis=1), ops.concat(b, b * 2, axis=-1)),
        lambda t, a, b: (t.cat([a, b, a], 1), t.cat([a[:, :2], b], 2), t.cat([b, b * 2], -1)),
    ),
    formula_case(
        "slices",
        [(5, 6, 17)],
        16,
        lambda x: (x[1:4, ::2, 3:], x[::-1, 4:0:-3, ::-2], x[-1, :, 2]),
        lambda t, x: (x[:, 1:4, ::2, 3:], x.flip(1, 2, 3)[:, :, 1:5:3, ::2], x[:, -1, :, 2]),
    ),
    formula_case(
        "pad",
        [(2, 3, 4)],
        1,
        lambda x: ops.pad(x, widths=((1, 0), (0, 2), (3, 1))),
        lambda t, x: t.nn.functional.pad(x, (3, 1, 0, 2, 1, 0)),
    ),
    formula_case("random", [(3, 11)], 17, lambda x, p: (x * ops.uniform(x), x + p * ops.uniform(p)), None, [(11,)]),
    formula_case("random-normal", [(33,)], 50, lambda x: x * ops.normal(x) + ops.normal((2, 1)), None),
    formula_case("window-pick", [(3, 7, 5), (3, 4, 5)], 17, pick_arbitrary_taps, None),
    int8_case("dense", (33,), 17, ops.dense, (9, 33)),
    int8_case("conv", (5, 7, 9), 15, ops.conv, (17, 5, 3, 3), padding="same"),
    int8_case("depthwise", (9, 6, 7), 1, ops.conv, (9, 1, 3, 3), groups=9, stride=2, padding=1),
    int8_case("deconv", (6, 4, 5), 16, ops.deconv, (6, 3, 4, 4), stride=2, padding="same"),
]

VOLUMES = [
    sequential_case("conv3d", (2, 4, 5, 3), 17, same_padded(tn.Conv3D, 3, 3), tn.BatchNorm(activation="tanh")),
    parallel_case(
        "conv3d-strided",
        (4, 6, 7, 4),
        2,
        tn.Conv3D(6, (2, 3, 1), stride=(2, 3, 1), dilation=(2, 1, 1), padding=((3, 0), (1, 4), 0), groups=2),
        tn.Conv3D(2, (3, 1, 2), stride=(4, 2, 1), table=[[1, 0], [1, 1], [0, 0], [0, 1]], bias=False),
    ),
    parallel_case(
        "deconv3d",
        (2, 3, 2, 4),
        3,
        same_padded(tn.Deconv3D, 4, (4, 3, 2), stride=2, groups=2, activation="tanh"),
        tn.Deconv3D(2, 2, stride=(3, 1, 1), dilation=(1, 2, 1), padding=1, output_padding=2, table=[[1, 0], [1, 1]]),
    ),
    parallel_case(
        "pool3d",
        (2, 5, 4, 5),
        3,
        tn.MaxPool3D((3, 2, 3), stride=(2, 1, 2), padding="same"),
        tn.AvgPool3D(3, stride=2, padding=1, ceil_mode=True),
        tn.GlobalAvgPool3D(),
        tn.GlobalMaxPool3D(),
    ),
    Case(
        "max-unpool3d",
        [(2, 5, 4, 3)],
        2,
        [tn.MaxPool3D(2, positions=True), tn.MaxUnpool3D(2)],
        lambda f, x: f[1](*f[0](x), x),
    ),
    int8_case("conv3d", (3, 3, 4, 5), 2, ops.conv, (4, 3, 2, 3, 3), padding="same"),
    int8_case("deconv3d", (3, 2, 3, 2), 2, ops.deconv, (3, 2, 3, 2, 2), stride=2),
]

NETWORKS = [
    sequential_case(
        "autoencoder",
        (1, 12, 12),
        17,
        same_padded(tn.Conv2D, 8, 4, stride=2, activation="relu"),
        same_padded(tn.Conv2D, 16, 4, stride=2, activation="relu"),
        same_padded(tn.Deconv2D, 8, 4, stride=2, activation="relu"),
        same_padded(tn.Deconv2D, 1, 4, stride=2, activation="sigmoid"),
    ),
    sequential_case(
        "classifier",
        (1, 10, 10),
        50,
        tn.Conv2D(6, 3, activation="relu"),
        tn.MaxPool2D(2),
        tn.Flatten(),
        tn.Dense(10, activation="softmax"),
    ),
    sequential_case(
        "generator", (5,), 16, tn.Dense(36), tn.BatchNorm(), tn.Reshape((4, 3, 3)), tn.Deconv2D(2, 3, stride=2)
    ),
    Case(
        "fan-out-and-shared-layer",
        [(4, 5, 5)],
        15,
        [same_padded(tn.Conv2D, 4, 3, activation="tanh"), tn.BatchNorm()],
        lambda f, x: x + f[1](f[0](f[1](f[0](x)) * x)),
    ),
    Case(
        "read-before-activation",
        [(3, 9), (5, 7)],
        17,
        [tn.Conv1D(5, 3), tn.Activation("relu")],
        lambda f, a, b: (y := f[0](a), f[1](y), f[1](y + b)),
    ),
]

RECURRENT = [
    sequential_case("recurrent-stacked", (3, 4), 17, tn.RNN(17, sequences=True), tn.GRU(5, bidirectional=True)),
    Case(
        "recurrent-states-and-mask",
        [(2, 5), (9,), (9,)],
        15,
        [tn.LSTM(9, sequences=True, states=True, masked=True)],
        lambda f, x, h, c: f[0](x, x[..., 0, :], h, c),
    ),
]


def ids_of(x):
    """Turn normally distributed values into ids from 0 to 4, in tinynet or in PyTorch."""
    return sum((x > edge) * 1 for edge in (-0.8, -0.3, 0.3, 0.8))


SEQUENCES = [
    formula_case(
        "angles-and-scans",
        [(3, 6)],
        3,
        lambda x, p: (
            ops.stack(ops.sin(x * 9), ops.cos(x) ** 2, p, axis=1)[None, 1] + (abs(x) + 0.5) ** p,
            ops.cumsum(x, axis=1) + ops.argmax(x) + ops.min(x, axis=0) + ops.logsumexp(x * 9, axis=1)[:, None],
        ),
        lambda t, x, p: (
            t.stack([(x * 9).sin(), x.cos() ** 2, p.expand_as(x)], 2)[:, None, 1] + ((abs(x) + 0.5) ** p)[:, None],
            x.cumsum(2) + (x.argmax(1) + x.amin(1))[:, None] + (x * 9).logsumexp(2, True),
        ),
        [(3, 6)],
    ),
    formula_case(
        "matmul",
        [(2, 3, 5), (5, 17)],
        17,
        lambda a, b, p, q: (p @ q) @ (a @ b),
        lambda t, a, b, p, q: (p @ q) @ (a @ b[:, None]),
        [(4, 2), (2, 3)],
    ),
    formula_case(
        "take",
        [(3, 5), (4,)],
        17,
        lambda x, ids: (ops.take(x, ids_of(ids), axis=1), ops.resize(x, size=7, mode="linear")),
        lambda t, x, ids: (
            x.take_along_dim(ids_of(ids)[:, None], 2),
            t.nn.functional.interpolate(x, 7, mode="linear"),
        ),
    ),
    Case(
        "tokens",
        [(5,)],
        17,
        [tn.Embedding(5, 18), tn.PositionEmbedding()],
        lambda f, x: f[1](f[0](ids_of(x))),
    ),
    Case(
        "attention",
        [(4, 3), (4, 5), (5,)],
        3,
        [tn.TransformerBlock(2, 5, causal=True), tn.MultiHeadAttention(2)],
        lambda f, x, context, mask: f[1](f[0](x), context, mask + 0.5),
    ),
]

CASES = [*CONVOLUTIONS, *LAYERS, *RECURRENT, *OPS, *VOLUMES, *NETWORKS, *SEQUENCES]
