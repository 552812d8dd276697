"""Results under forced partitions and vectorizations, and the optimizations that the planner must keep making."""

import functools
import random
import re
import tracemalloc

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cases import CASES
from tests.helpers.cpu_plans import (
    FORCINGS,
    SINGLE_SAMPLE_FORCINGS,
    Forcing,
    Recording,
    check_random_chain,
    forced,
    with_machine,
)
from tests.helpers.parity import Case, Trial, check_backend
from tinynet.backends.cpu.isa import elementwise_instructions, instruction_sets
from tinynet.ops.pointwise import POINTWISE


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_partition_matches_the_definition(case, cpu_backend):
    """The instruction sets with the widest vectors, which plan floats alike, divide the forcings among themselves.

    The others share their planner, so each takes a third.
    """
    supported = [isa for isa in instruction_sets() if isa.supported]
    widest = [isa for isa in supported if isa.simd_width == supported[0].simd_width]
    stride = len(widest) if cpu_backend.isa in widest else 3
    forcings = FORCINGS[(CASES.index(case) + cpu_backend.isa.index) % stride :: stride]
    print(*forcings)  # shown if the check fails
    check_backend(case, *(forced(cpu_backend, forcing) for forcing in forcings))


def test_every_pointwise_op_has_an_instruction():
    assert {op.name for op in POINTWISE} <= elementwise_instructions().keys()


def test_common_formulas_still_match_their_superinstructions(cpu_backend):
    layers = [
        tn.Conv2D(4, 1, activation="relu"),
        tn.BatchNorm(activation="relu"),
        tn.Conv2D(2, 3, padding="same", activation="tanh"),
    ]
    backend, x = Recording(cpu_backend), np.random.default_rng(0).random((8, 2, 5, 5))
    tn.Sequential(layers, x.shape[1:], backend=backend, seed=0).fit(
        x, x, loss="mse", optimizer=tn.Adam(), progress=False
    )
    instructions = " ".join(re.findall(r"elementwise \[.*\] ([\w ]*),", backend.explain(8))).split()
    assert set(instructions) >= {"adam", "batch_norm_relu", "batch_norm_backward", "relu_backward", "tanh_backward"}
    assert "batch_norm_relu_backward" in instructions


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_chains_of_layers_match_under_any_vectorization_of_each(seed, cpu_backend):
    check_random_chain(seed, cpu_backend)


def test_a_separable_convolution_of_one_image_stays_in_nchwc_layout(cpu_backend):
    layers = [tn.Conv2D(64, 1, activation="relu"), tn.Conv2D(64, 3, stride=2, groups=64), tn.Conv2D(64, 1)]
    backend = Recording(cpu_backend)
    tn.Sequential(layers, (32, 15, 15), backend=backend).predict(np.ones((1, 32, 15, 15)))
    per_block = backend.explain(1).partition("(for each block)")[2]
    kernels = re.findall(r"(\w+) \[", per_block)
    assert kernels == ["pack_input", "igemm", "sliding_window", "igemm", "copy", "unpack_output"]
    assert per_block.count("channels across lanes") == 3


def test_upsampling_folds_into_the_convolution_after_it(cpu_backend):
    net = tn.Sequential([tn.Upsample2D(2), tn.Conv2D(3, 3, padding="same")], (2, 9, 8), backend="numpy", seed=0)
    x = np.random.default_rng(0).normal(size=(5, 2, 9, 8))
    quantized = net.quantize(x, tolerance=None)
    quantized.layers[1].variables["bias"].value = np.zeros(3)  # so that no rounding can differ
    expected, backend = quantized.predict(x), Recording(cpu_backend)
    net.to(backend).predict(x)
    np.testing.assert_array_equal(quantized.to(backend).predict(x), expected)
    linear_ops = [line for line in backend.explain(5).splitlines() if "= fused_linear(" in line]
    assert ["stride 2x2" in line for line in linear_ops] == [True, True]


@pytest.mark.parametrize("forcing", SINGLE_SAMPLE_FORCINGS, ids=str)
@pytest.mark.parametrize("inputs", [16, 17, 32, 47, 271])
def test_dense_layers_train_on_single_samples_with_unpacked_weights(inputs, forcing, cpu_backend):
    def trained(backend):
        layers = [tn.Dense(inputs + 2, activation="relu6"), tn.Dense(19, activation="relu"), tn.Dense(3, bias=False)]
        net = tn.Sequential(layers, (inputs,), backend=backend, seed=0)
        net.fit(x, x[:, :3], loss="mse", optimizer=tn.SGD(1e-3), batch_size=3, progress=False)
        return net.predict(x)

    x = 5 * np.random.default_rng(0).normal(size=(8, inputs))
    backend = Recording(forced(cpu_backend, forcing))
    np.testing.assert_allclose(trained(backend), trained("numpy"), rtol=1e-4, atol=1e-4)
    assert set(re.findall(r"GEMV (\w+) across lanes", backend.explain(3))) == {"inputs", "outputs"}


def test_a_wide_dense_layer_has_one_gradient_gemm_over_all_blocks(cpu_backend):
    """The last block is short, and one thread group has more blocks than the other."""
    backend, batch = Recording(forced(cpu_backend, Forcing(1, 2, 1, True))), 2 * cpu_backend.isa.simd_width + 3
    check_backend(Case("wide", [(150,)], batch, [tn.Dense(130)]), backend)
    stages = backend.explain(batch).split("\nstage ")
    assert any("igemm" in stage for stage in stages if "(once)" in stage)


@pytest.mark.parametrize("forcing", FORCINGS, ids=str)
def test_layers_that_overflow_l2_are_blocked_for_it(forcing, cpu_backend):
    """Blocks of N for both convolutions, passes for the few outputs of the second, and prefetching of the matrix."""
    layers = [tn.Conv2D(19, 3, padding="same", activation="relu"), tn.Conv2D(2, 2), tn.Flatten(), tn.Dense(23)]
    backend = with_machine(forced(cpu_backend, forcing, isolate_buffers=True), l2_bytes=2048)
    check_backend(Case("blocked", [(5, 9, 11)], 19, layers), backend)


def test_a_huge_padded_kernel_gets_no_table_for_each_kind_of_edge(cpu_backend):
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


@functools.cache
def int8_chain(seed):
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
    return net, x, net.predict(x)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_chains_of_int8_layers_give_the_defined_integers(seed, cpu_backend):
    net, x, expected = int8_chain(seed)
    backend = forced(cpu_backend, FORCINGS[seed % len(FORCINGS)])
    np.testing.assert_array_equal(net.to(backend).predict(x), expected)
