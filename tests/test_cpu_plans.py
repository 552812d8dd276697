"""The case table under every way of dividing a batch and of filling the lanes, not just the one to be chosen."""

import random
import tracemalloc

import numpy as np
import pytest

import tinynet as tn
from tests.cases import CASES
from tests.parity import Case, Trial, check_backend
from tinynet.backends.cpu import builder, connection, division, linear, planner, weight_gradient

# Vectors in a block's cell (0 for blocks of one sample), teams, members, and whether channels go across the lanes.
WAYS = [(0, 1, 1, False), (0, 2, 1, True), (0, 1, 3, False), (0, 1, 2, True), (1, 2, 2, False), (2, 1, 3, True)]


def force(way, cpu_backend, monkeypatch):
    vectors, teams, members, across_channels = way
    shape = builder.Shape(vectors * cpu_backend.isa.lanes or 1, teams, members)
    monkeypatch.setattr(division.Divider, "divide", lambda *_: division.Division(1e8, shape))
    monkeypatch.setattr(builder, "_CYCLES_A_PART", 1)
    monkeypatch.setattr(builder, "_VECTORS_A_STRIPE", 2)
    monkeypatch.setattr(connection.Choice, "between", lambda *_: connection.Choice(1, across_channels))
    for module in (linear, weight_gradient):  # small cases then need several passes, as large ones do
        monkeypatch.setattr(module, "L1_WORDS", 40 * cpu_backend.isa.lanes)


@pytest.mark.parametrize("way", WAYS, ids=lambda way: "{}v-{}x{}-{}".format(*way))
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_division_matches_the_definition(case, way, cpu_backend, monkeypatch):
    force(way, cpu_backend, monkeypatch)
    check_backend(case, cpu_backend)


def instructions(net, x):
    """The names of the map instructions in a training step."""
    names, compile_loop = set(), planner.compile_loop

    def noting(*arguments):
        code = compile_loop(*arguments)
        names.update(name for name, *_ in code.instructions)
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "compile_loop", noting)
        net.fit(x, x, loss="mse", optimizer=tn.Adam(), progress=False)
    return names


def test_common_formulas_still_match_their_instructions(cpu_backend):
    layers = [tn.Conv2D(4, 1), tn.BatchNorm(activation="relu"), tn.Conv2D(2, 1, activation="tanh")]
    net = tn.Sequential(layers, (2, 5, 5), backend=cpu_backend, seed=0)
    found = instructions(net, np.random.default_rng(0).random((8, 2, 5, 5)))
    assert found >= {"adam", "normalize_relu", "gate", "tanh_slope"}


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
    net = tn.Sequential(layers, x.shape[1:], backend="numpy", seed=seed).quantize(x)
    expected = net.predict(x)
    force(WAYS[seed % len(WAYS)], cpu_backend, monkeypatch)
    np.testing.assert_array_equal(net.to(cpu_backend).predict(x), expected)
