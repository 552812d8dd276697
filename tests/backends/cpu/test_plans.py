"""The case table under every way of dividing a batch and of filling the lanes, not just the one to be chosen."""

import random
import tracemalloc

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cases import CASES
from tests.helpers.parity import Case, Trial, check_backend
from tinynet.backends.cpu import plan_builder
from tinynet.backends.cpu.conv import gemv, igemm, nchwc, problem, weight_gradient
from tinynet.backends.cpu.planning import analysis, partition

# Vectors in a block's cell (0 for blocks of one sample), teams, members, and whether channels go across the lanes.
WAYS = [(0, 1, 1, False), (0, 2, 1, True), (0, 1, 3, False), (0, 1, 2, True), (1, 2, 2, False), (2, 1, 3, True)]


def force(way, cpu_backend, monkeypatch):
    vectors, teams, members, across_channels = way
    shape = plan_builder.Partition(vectors * cpu_backend.isa.lanes or 1, teams, members)
    monkeypatch.setattr(partition.PartitionSearch, "divide", lambda *_: partition.PartitionChoice(1e8, shape))
    monkeypatch.setattr(plan_builder, "_CYCLES_A_PART", 1)
    monkeypatch.setattr(plan_builder, "_VECTORS_A_STRIPE", 2)
    monkeypatch.setattr(problem.Choice, "between", lambda *_: problem.Choice(1, across_channels))
    for module in (igemm, weight_gradient):  # small cases then need several passes, as large ones do
        monkeypatch.setattr(module, "L1_WORDS", 40 * cpu_backend.isa.lanes)


@pytest.mark.parametrize("way", WAYS, ids=lambda way: "{}v-{}x{}-{}".format(*way))
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_division_matches_the_definition(case, way, cpu_backend, monkeypatch):
    force(way, cpu_backend, monkeypatch)
    check_backend(case, cpu_backend)


def instructions(net, x):
    """The names of the map instructions in a training step."""
    names, compile_loop = set(), analysis.compile_loop

    def noting(*arguments):
        code = compile_loop(*arguments)
        names.update(name for name, *_ in code.instructions)
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(analysis, "compile_loop", noting)
        net.fit(x, x, loss="mse", optimizer=tn.Adam(), progress=False)
    return names


def test_common_formulas_still_match_their_instructions(cpu_backend):
    layers = [tn.Conv2D(4, 1), tn.BatchNorm(activation="relu"), tn.Conv2D(2, 1, activation="tanh")]
    net = tn.Sequential(layers, (2, 5, 5), backend=cpu_backend, seed=0)
    found = instructions(net, np.random.default_rng(0).random((8, 2, 5, 5)))
    assert found >= {"adam", "normalize_relu", "normalize_slope", "gate", "tanh_slope"}


def calls(monkeypatch, module, name):
    """Collects the arguments of a function's calls."""
    seen, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: seen.append(arguments) or function(*arguments))
    return seen


def check_chain(seed, cpu_backend, monkeypatch):
    """Five random layers on blocks of one sample, a random few of them with channels across the lanes."""
    rng = random.Random(seed)
    channels = first = rng.randint(1, 40)
    layers = []
    for _ in range(5):
        groups = rng.choice([1, 1, channels, channels, 2 - channels % 2])
        channels = channels if groups == channels > 1 else groups * rng.randint(1, 40 // groups)
        options = {"stride": rng.randint(1, 2), "dilation": rng.randint(1, 2), "groups": groups}
        options["activation"] = rng.choice([None, "relu", "relu", "tanh"])
        layers.append(rng.choice([tn.Conv2D, tn.Deconv2D])(channels, rng.randint(1, 4), padding="same", **options))
    x = np.random.default_rng(seed).normal(size=(3, first, 4, 7))
    net = tn.Sequential(layers, x.shape[1:], backend="numpy", seed=seed)
    for layer in layers:
        layer.bias = np.linspace(-1, 1, len(layer.bias))
    expected = net.predict(x)
    force(WAYS[seed % 4], cpu_backend, monkeypatch)
    monkeypatch.setattr(problem.Choice, "between", lambda *_: problem.Choice(1, rng.random() < 0.75))
    np.testing.assert_allclose(net.to(cpu_backend).predict(x), expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("seed", range(60))
def test_chains_of_layers_match_however_each_fills_its_lanes(seed, cpu_backend, monkeypatch):
    check_chain(seed, cpu_backend, monkeypatch)


def test_a_separable_convolution_of_one_image_stays_packed_by_channel(cpu_backend, monkeypatch):
    layers = [tn.Conv2D(64, 1, activation="relu"), tn.Conv2D(64, 3, stride=2, groups=64), tn.Conv2D(64, 1)]
    seen = calls(monkeypatch, nchwc, "add_product")
    tn.Sequential(layers, (32, 15, 15), backend=cpu_backend).predict(np.ones((1, 32, 15, 15)))
    assert [x.lanes > 1 for _, _, _, x, *_ in seen] == [False, True, True]


def test_upsampling_folds_into_the_convolution_after_it(cpu_backend, monkeypatch):
    net = tn.Sequential([tn.Upsample2D(2), tn.Conv2D(3, 3, padding="same")], (2, 9, 8), backend="numpy", seed=0)
    x = np.random.default_rng(0).normal(size=(5, 2, 9, 8))
    small = net.quantize(x, tolerance=None)
    small.layers[1].variables["bias"].value = np.zeros(3)  # which leaves no rounding to differ
    expected, seen = small.predict(x), calls(monkeypatch, analysis, "ConvProblem")
    net.to(cpu_backend).predict(x)
    np.testing.assert_array_equal(small.to(cpu_backend).predict(x), expected)
    assert [[axis.stride for axis in geometry.axes] for geometry, *_ in seen] == [[2, 2]] * 2


@pytest.mark.parametrize("way", WAYS[:4], ids=str)
@pytest.mark.parametrize("inputs", [16, 17, 32, 47, 271])
def test_dense_layers_train_on_single_samples_with_weights_as_they_lie(inputs, way, cpu_backend, monkeypatch):
    def trained(backend):
        layers = [tn.Dense(inputs + 2, activation="relu6"), tn.Dense(19, activation="relu"), tn.Dense(3, bias=False)]
        net = tn.Sequential(layers, (inputs,), backend=backend, seed=0)
        net.fit(x, x[:, :3], loss="mse", optimizer=tn.SGD(1e-3), batch_size=3, progress=False)
        return net.predict(x)

    x = 5 * np.random.default_rng(0).normal(size=(8, inputs))
    force(way, cpu_backend, monkeypatch)
    seen = calls(monkeypatch, gemv, "add_product")
    np.testing.assert_allclose(trained(cpu_backend), trained("numpy"), rtol=1e-4, atol=1e-4)
    assert {c.in_stride == 1 for _, c, *_ in seen} == {False, True}


def test_a_wide_dense_layer_has_one_gradient_over_all_blocks(cpu_backend, monkeypatch):
    """The last block is short, and one team has more blocks than the other."""
    force((1, 2, 1, True), cpu_backend, monkeypatch)
    seen = calls(monkeypatch, weight_gradient, "_all_blocks")
    check_backend(Case("wide", [(150,)], 2 * cpu_backend.isa.lanes + 3, [tn.Dense(130)]), cpu_backend)
    assert seen


def test_a_huge_padded_kernel_is_not_listed_edge_by_edge(cpu_backend):
    case = Case("huge", [(1, 70, 70)], 16, [tn.Conv2D(1, 61, stride=1, padding="same")])
    trial = Trial(case, cpu_backend)
    tracemalloc.start()
    (y,) = trial.net.predict(trial.x[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24
    layer = trial.layers[0]
    np.testing.assert_allclose(
        y[:, 0, 30, 30], (trial.x[0][..., :61, :61] * layer.weight).sum((1, 2, 3)) + layer.bias, atol=1e-5
    )


@pytest.mark.parametrize("seed", range(60))
def test_chains_of_int8_layers_give_the_defined_integers(seed, cpu_backend, monkeypatch):
    """Channel counts that do and do not fill words, groups that straddle them, and inputs of either sign."""
    rng = random.Random(seed)
    channels = first = rng.choice([1, rng.randint(2, 12)])
    layers = []
    for _ in range(4):
        groups = rng.choice([1, channels, rng.choice([n for n in range(1, 9) if channels % n == 0])])
        channels = groups * rng.randint(1, 18 // groups or 1)
        options = {"stride": rng.randint(1, 2), "dilation": rng.randint(1, 2), "groups": groups}
        options["activation"] = rng.choice([None, "relu", "relu6"])
        layers.append(rng.choice([tn.Conv2D, tn.Deconv2D])(channels, rng.randint(1, 5), padding="same", **options))
    x = np.random.default_rng(seed).normal(size=(9, first, 3, 9))
    net = tn.Sequential(layers, x.shape[1:], backend="numpy", seed=seed).quantize(x, tolerance=None)
    for layer in net.layers:  # a fused multiply-add would round a bias differently in the last bit
        layer.variables["bias"].value = np.zeros(layer.variables["bias"].shape)
    expected = net.predict(x)
    force(WAYS[seed % len(WAYS)], cpu_backend, monkeypatch)
    np.testing.assert_array_equal(net.to(cpu_backend).predict(x), expected)
