"""Cases of the other layers for vectors, signals, images and volumes, and of small networks."""

import tinynet as tn
from tests.helpers.cases.builders import LEAKY, int8_case, parallel_case, same_padded, sequential_case
from tests.helpers.parity import Case
from tinynet import ops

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
