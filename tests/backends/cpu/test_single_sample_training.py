"""Training on blocks of one sample, which serves batches that would leave a vector of samples mostly empty."""

import random
import re

import numpy as np
import pytest

import tinynet as tn
from benchmarks.calibration.programs import training_program
from benchmarks.chains.spec import Chain, Conv, Sized
from tests.helpers.cpu_plans import Forcing, Recording, forced, with_machine
from tests.helpers.parity import Case, check_backend


@pytest.mark.parametrize(("inputs", "thread_groups"), [(32, 1), (47, 3)])
def test_large_dense_layers_take_all_samples_in_one_gemm(inputs, thread_groups, cpu_backend):
    """The last step has fewer samples than the GEMMs."""

    def trained(backend):
        layers = [tn.Dense(inputs + 2, activation="relu6"), tn.Dense(19, activation="tanh"), tn.Dense(3)]
        net = tn.Sequential(layers, (inputs,), backend=backend, seed=0)
        net.fit(x, x[:, :3], loss="mse", optimizer=tn.SGD(1e-2), batch_size=7, progress=False)
        return np.concatenate([weight.ravel() for weight in net.weights.values()])

    x = 5 * np.random.default_rng(0).normal(size=(17, inputs))
    backend = forced(cpu_backend, Forcing(0, thread_groups, 1, True), isolate_buffers=True)
    backend = Recording(with_machine(backend, min_whole_batch_weights=100, min_words_per_moved_call=1))
    np.testing.assert_allclose(trained(backend), trained("numpy"), atol=1e-5)
    once = "".join(stage for stage in backend.explain(7).split("\nstage ") if "(once)" in stage)
    assert sorted(re.findall(r"(\w+) across lanes, .*[MNK]=7\b", once)) == ["channels"] * 2 + ["inputs"] * 2 + [
        "outputs"
    ]


def test_short_calls_between_the_batched_stages_go_to_all_threads(cpu_backend):
    def trained(backend):
        layers = [tn.Dense(30, activation="tanh") for _ in range(4)]
        net = tn.Sequential(layers, (30,), backend=backend, seed=0)
        net.fit(x, x, loss="mse", optimizer=tn.Adam(), epochs=3, batch_size=len(x), progress=False)
        return np.concatenate([weight.ravel() for weight in net.weights.values()])

    x = np.random.default_rng(0).normal(size=(2 * cpu_backend.isa.simd_width, 30))
    backend = forced(cpu_backend, Forcing(1, 2, 1, True))
    backend = Recording(with_machine(backend, min_cycles_per_shard=1e9, min_cycles_per_stolen_shard=1e9))
    np.testing.assert_allclose(trained(backend), trained("numpy"), atol=1e-5)
    assert "on thread 1" in backend.explain(len(x))


def test_a_network_of_many_channels_trains_without_leaving_nchwc_layout(cpu_backend):
    layers = [
        tn.Conv2D(32, 3, activation="relu"),
        tn.Conv2D(32, 3, stride=2, padding="same", groups=32),
        tn.BatchNorm(activation="relu"),
        tn.MaxPool2D(2),
        tn.Deconv2D(16, 2, stride=2, activation="tanh"),
        tn.GlobalAvgPool2D(),
    ]
    backend = Recording(forced(cpu_backend, Forcing(0, 2, 1, True), isolate_buffers=True))
    check_backend(Case("nchwc", [(1, 14, 15)], 3, layers), backend)
    per_block = "".join(stage for stage in backend.executables[-1].explain(3).split("\nstage ") if "(for each" in stage)
    assert "polyphase" not in per_block
    assert per_block.count(" copy [") == 1  # of the input's gradient


def random_case(seed, simd_width):
    """Channel counts that do and do not fill vectors, so that the layout changes between some of the layers."""
    rng = random.Random(seed)
    channels, layers = 3, []
    for _ in range(3):
        groups = rng.choice([1, 1, channels])
        channels = channels if groups > 1 else rng.choice([simd_width, 2 * simd_width, rng.randint(1, 40)])
        window = {"stride": rng.randint(1, 2), "dilation": rng.randint(1, 2), "padding": "same", "groups": groups}
        layers.append(rng.choice([tn.Conv2D, tn.Deconv2D])(channels, rng.randint(2, 4), **window))
        activation = rng.choice(["relu", "tanh"])
        layers.append(rng.choice([tn.BatchNorm(activation=activation), tn.Activation(activation)]))
    layers.append(tn.MaxPool2D(2, padding="same"))
    return Case(f"random{seed}", [(3, 9, 11)], 3, layers)


@pytest.mark.parametrize("seed", range(3))
def test_random_layers_match_the_definition(seed, cpu_backend):
    forcing = [Forcing(0, 2, 1, True), Forcing(0, 1, 3, True)][seed % 2]
    check_backend(random_case(seed, cpu_backend.isa.simd_width), forced(cpu_backend, forcing, isolate_buffers=True))


def test_a_dense_layer_does_not_make_a_step_keep_the_images_of_a_large_batch(cpu_backend):
    chain = Chain("images", (1, 64, 64), 2, "mse", (Conv(8, 3), "relu", "flatten", Sized("dense", 2)))
    executable = forced(cpu_backend, Forcing(0, 2, 1, True)).compile(training_program(chain))
    few, many = (int(re.search(r"workspace ([\d,]+)", executable.explain(n))[1].replace(",", "")) for n in (2, 500))
    assert many < 2 * few
