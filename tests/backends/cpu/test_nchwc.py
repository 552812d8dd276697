"""One sample in NCHWc layout: its kernels, the transpositions between layouts, and the epilogues that they share."""

import random
import re

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cpu_plans import FORCINGS, SINGLE_SAMPLE_FORCINGS, Forcing, Recording, forced, with_machine
from tinynet import ops
from tinynet.ops.integer import quantize_linear


def randomized(net, seed):
    rng = np.random.default_rng(seed)
    for layer in net.layers:
        for name, variable in layer.variables.items():
            if name != "weight":
                variable.value = rng.uniform(-1, 1, variable.shape)
    return net


def predicted_plan(net, x, backend, tolerance=1e-5):
    """Check a prediction against the NumPy back end, and return the plan's calls for each block."""
    expected, recording = net.to("numpy").predict(x), Recording(backend)
    np.testing.assert_allclose(net.to(recording).predict(x), expected, rtol=0, atol=tolerance * np.abs(expected).max())
    return recording.explain(len(x)).partition("(for each block)")[2]


def kernels_in(plan):
    return re.findall(r"(\w+) \[", plan)


def in_nchwc(backend, seed, **options):
    forcing = SINGLE_SAMPLE_FORCINGS[seed % len(SINGLE_SAMPLE_FORCINGS)]._replace(across_channels=True)
    return forced(backend, forcing, isolate_buffers=True, **options)


def without_biases(net):
    """A fused multiply-add would round a bias differently in the last bit."""
    for layer in net.layers:
        if "bias" in layer.variables:
            layer.variables["bias"].value = np.zeros(layer.variables["bias"].shape)
    return net


@pytest.mark.parametrize("kind", ["float32", "unsigned", "signed"])
@pytest.mark.parametrize(("width", "stride"), [(2, 2), (3, 1), (3, 2), (4, 2), (5, 1), (5, 2), (7, 1)])
def test_depthwise_windows_at_every_edge(width, stride, kind, cpu_backend):
    rng = random.Random(f"{width} {stride} {kind}")
    channels, seed = 4 * rng.randint(2, 9), rng.randrange(100)
    padding = [(rng.randint(0, 4), rng.randint(0, 2)), (rng.randrange(width), rng.randint(0, width))]
    window = {"stride": (rng.randint(1, 3), stride), "padding": padding, "groups": channels}
    layers = [
        tn.Conv2D(channels, 1, activation="relu" if kind == "unsigned" else None),
        tn.Conv2D(channels, (rng.randint(1, 4), width), activation=rng.choice([None, "relu6"]), **window),
        tn.Conv2D(5, 1),
    ]
    x = np.random.default_rng(seed).normal(size=(2, 3, rng.randint(4, 7), rng.choice([7, 8, 9, 17, 35])))
    net = randomized(tn.Sequential(layers, x.shape[1:], backend="numpy", seed=seed), seed)
    if kind != "float32":
        net = without_biases(net.quantize(x, tolerance=None))
    plan = predicted_plan(net, x, in_nchwc(cpu_backend, seed), 1e-5 if kind == "float32" else 0)
    assert kernels_in(plan).count("sliding_window") == 1


@pytest.mark.parametrize(("width", "stride"), [(2, 2), (3, 1), (3, 2), (4, 2), (5, 1), (5, 2), (7, 1)])
def test_first_layers_and_pooling_slide_their_windows(width, stride, cpu_backend):
    """The machine has slow GEMMs. The values are negative, so that padding would win a maximum."""
    pooling = tn.MaxPool2D(min(width, 3), stride=stride, padding="same")
    layers = [tn.Conv2D(21, (3, width), stride=stride, padding="same"), tn.Activation("tanh"), pooling]
    net = tn.Sequential(layers, (3, 9, 41 + width), backend="numpy", seed=width)
    layers[0].bias = np.linspace(-2, 0, 21)
    backend = with_machine(in_nchwc(cpu_backend, width), k_step_cycles=100)
    plan = predicted_plan(net, np.random.default_rng(0).normal(size=(2, 3, 9, 41 + width)), backend)
    assert kernels_in(plan).count("sliding_window") == 2


@pytest.mark.parametrize("inputs", [2, 67, 1030])
@pytest.mark.parametrize("forcing", FORCINGS[4:], ids=str)
def test_vectors_are_quantized_on_their_way_into_a_block(forcing, inputs, cpu_backend):
    x = np.random.default_rng(0).normal(size=(37, inputs))
    net = without_biases(tn.Sequential([tn.Dense(5)], (inputs,), backend="numpy", seed=0).quantize(x, tolerance=None))
    plan = predicted_plan(net, x, forced(cpu_backend, forcing, isolate_buffers=True), 0)
    assert kernels_in(plan)[0] == "quantize_input"
    x[36, -1] = np.inf
    with pytest.raises(ValueError, match="sample 36 of x holds inf"):
        net.predict(x)


@pytest.mark.parametrize("seed", range(6))
def test_winograd_on_channel_blocks(seed, cpu_backend):
    rng = random.Random(seed)
    kernel, stride, dilation = [(3, 1, 1), (3, 1, 1), (3, 1, 2), (4, 2, 1), (5, 1, 1), (3, 2, 1)][seed]
    window = {"stride": stride, "dilation": dilation, "padding": "same"}
    layers = [
        tn.Conv2D(rng.randint(17, 40), kernel, activation="leaky_relu", **window),
        tn.Deconv2D(rng.randint(1, 70), 4 if stride > 1 else kernel, bias=seed % 2 == 0, activation="relu", **window),
    ]
    x = np.random.default_rng(seed).normal(size=(2, rng.randint(1, 20), rng.randint(5, 13), rng.randint(5, 19)))
    net = randomized(tn.Sequential(layers, x.shape[1:], backend="numpy", seed=seed), seed)
    kernels = kernels_in(predicted_plan(net, x, in_nchwc(cpu_backend, seed, winograd_tile=rng.choice([2, 4]))))
    assert set(kernels) - {"igemm"} == {"pack_input", "copy", "winograd_nchwc", "unpack_output"}


@pytest.mark.parametrize("seed", range(4))
def test_a_residual_network_is_never_transposed(seed, cpu_backend):
    image = tn.Input((3, 9, 11))
    x = tn.MaxPool2D(3, stride=2, padding="same")(tn.Conv2D(32, 3, padding="same", activation="tanh")(image))
    gate = tn.Conv2D(32, 1, activation="sigmoid")(ops.mean(x, axis=(1, 2), keepdims=True))
    x = ops.relu(x + tn.Conv2D(32, 3, padding="same")(x * gate))
    net = randomized(tn.Graph(image, ops.max(x, axis=(1, 2), keepdims=True), backend="numpy", seed=seed), seed)
    plan = predicted_plan(net, np.random.default_rng(seed).normal(size=(2, 3, 9, 11)), in_nchwc(cpu_backend, seed))
    assert not {"copy", "polyphase"} & set(kernels_in(plan))


@pytest.mark.parametrize("seed", range(10))
def test_branches_in_either_layout(seed, cpu_backend):
    rng, image = random.Random(seed), tn.Input((5, 6, 7))
    channels = rng.choice([7, 16, 20, 32])
    values = [tn.Conv2D(channels, 1)(image)]
    steps = [
        lambda a, b: tn.Conv2D(channels, 3, padding="same", activation=rng.choice([None, "leaky_relu"]))(a),
        lambda a, b: tn.Conv2D(channels, 3, padding="same", groups=channels)(a),
        lambda a, b: tn.PReLU()(tn.Conv2D(channels, 1)(a)),
        lambda a, b: tn.MaxPool2D(3, stride=1, padding="same")(a),
        lambda a, b: ops.tanh(a) + b,
        lambda a, b: a * ops.mean(b, axis=(1, 2), keepdims=True),
        lambda a, b: a - ops.mean(b, axis=0, keepdims=True),
        lambda a, b: a.reshape(channels, 7, 6).reshape(channels, 6, 7) * b,
    ]
    for _ in range(8):
        values.append(rng.choice(steps)(values[-1], rng.choice(values)))
    net = randomized(tn.Graph(image, [values[-1], rng.choice(values[:-1])], backend="numpy", seed=seed), seed)
    backend = in_nchwc(cpu_backend, seed, across_channels=tuple(rng.random() < 0.7 for _ in range(5)))
    predicted_plan(net, np.random.default_rng(seed).normal(size=(2, 5, 6, 7)), backend)


@pytest.mark.parametrize("winograd_tile", [0, 4])
@pytest.mark.parametrize("forcing", FORCINGS[1:5], ids=str)
def test_only_complete_sums_take_their_slopes(forcing, winograd_tile, cpu_backend):
    layers = [tn.Conv2D(21, 3), tn.PReLU(), tn.Conv2D(3, 2, bias=False, activation="leaky_relu")]
    net = randomized(tn.Sequential(layers, (40, 6, 7), backend="numpy", seed=0), 0)
    backend = with_machine(forced(cpu_backend, forcing, winograd_tile=winograd_tile), l2_bytes=1024)
    plan = predicted_plan(net, np.random.default_rng(0).normal(size=(2, 40, 6, 7)), backend)
    assert "elementwise" not in kernels_in(plan)


@pytest.mark.parametrize("forcing", FORCINGS, ids=str)
def test_signed_inputs_give_the_defined_integers(forcing, cpu_backend):
    """The first layer's padding is written out, and the second has its input shifted by the epilogue of the first."""
    layers = [tn.Conv2D(18, 3, padding="same"), tn.Conv2D(7, 2), tn.Flatten(), tn.Dense(9), tn.Dense(3)]
    x = np.random.default_rng(0).normal(size=(5, 3, 8, 9))
    net = tn.Sequential(layers, x.shape[1:], backend="numpy", seed=0).quantize(x, tolerance=None)
    without_biases(net)
    plan = predicted_plan(net, 2 * x, forced(cpu_backend, forcing, isolate_buffers=True), 0)
    assert ("int16x2" not in plan) == (cpu_backend.isa.name in ("avx512vnni", "neondot"))


@pytest.mark.parametrize("channels", [3, 4])
def test_images_with_few_channels_last_are_transposed(channels, cpu_backend):
    image = tn.Input((7, 11, channels))
    net = tn.Graph(image, ops.transpose(ops.tanh(ops.transpose(image, axes=(2, 0, 1))), axes=(1, 2, 0)))
    backend = forced(cpu_backend, Forcing(0, 1, 2, False), isolate_buffers=True)
    predicted_plan(net, np.random.default_rng(0).normal(size=(2, 7, 11, channels)), backend)


def test_an_imported_models_rounding_is_one_instruction(cpu_backend):
    x = np.array([[-300, -2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 2.5000002, 2**23 + 1, 1e30]], np.float32)
    values = tn.Input(x.shape[1:])
    net = tn.Graph(values, quantize_linear(values, scale=1.0, zero_point=3, unsigned=False))
    assert "fused_round" in predicted_plan(net, x, cpu_backend, 0)
