"""The Vulkan kernels in forms that the software device would not choose, and under limits that it does not have.

The GEMM kernel uses the device's cooperative matrices if it has any, and float32 otherwise; .ci/vulkan runs both.
"""

import functools
from random import Random

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.parity import Case, Formula, Trial, assert_close, check_backend, definition
from tinynet.backends.vulkan.kernels.gemm_tile import GemmTile
from tinynet.backends.vulkan.machine import PlanOptions

pytestmark = pytest.mark.slow

GEMM = PlanOptions(linear="gemm")


def random_layer(rng):
    if rng.random() < 0.15:
        return (rng.choice([7, 24, 100]),), tn.Dense(rng.choice([3, 8, 12]), activation="tanh")
    rank, groups = rng.choice([1, 2, 2]), rng.choice([1, 1, 1, 2])
    inputs, outputs = (groups * rng.choice([1, 3, 4, 6, 8, 8, 9]) for _ in range(2))
    kind = rng.choice([(tn.Conv1D, tn.Conv2D), (tn.Deconv1D, tn.Deconv2D)])[rank - 1]
    kernel, stride, dilation = rng.choice([1, 2, 3, 3, 4, 5]), rng.choice([1, 1, 2, 2, 3]), rng.choice([1, 1, 1, 2])
    padding = rng.choice(["same", "same", kernel // 2 * dilation])
    layer = kind(outputs, kernel, stride=stride, dilation=dilation, groups=groups, padding=padding, activation="tanh")
    return (inputs, *(rng.choice([4, 5, 8, 8, 12]) for _ in range(rank))), layer


def any_tile(rng):
    """Half of the choices split K or share taps, if any tile does."""

    def choose(offers):
        unusual = [i for i, offer in enumerate(offers) if offer.tile[-1] > 1 or getattr(offer.key[0], "taps", 1) > 1]
        return rng.choice(unusual) if unusual and rng.random() < 0.5 else rng.randrange(len(offers))

    return choose


def plan_of(net, batch, loss="mse"):
    return net.explain(batch, loss).split("\nPlan on ")[1]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kernel", ["direct", "gemm"])
def test_any_tile_gives_the_same_sums(vulkan, kernel, seed):
    rng = Random(f"{kernel} {seed}")
    shape, layer = random_layer(rng)
    case = Case(f"tile-{seed}", [shape], rng.choice([1, 3, 4, 6]), [layer])
    trial = Trial(case, vulkan(PlanOptions(linear=kernel, choose_tile=any_tile(rng))))
    assert_close(trial.predicted() | trial.trained(), definition(case), 1e-5)


def small_network():
    return [
        tn.Conv2D(8, 3, padding="same"),
        tn.BatchNorm(),
        tn.MaxPool2D(2),
        tn.Deconv2D(4, 4, stride=2, padding="same", activation="tanh"),
        Formula(lambda x: tn.ops.concat(x[1:], x[:1])),
    ]


def assert_trains_as_numpy(make_layers, shape, backend, batch, atol=1e-5):
    x = np.random.default_rng(0).random((2 * batch, *shape), np.float32)
    nets = [tn.Sequential(make_layers(), shape, backend=each, seed=0) for each in (backend, "numpy")]
    y = np.sin(nets[1].predict(x) * 5)
    for net in nets:
        optimizer = tn.SGD(0.1, momentum=0.5)
        for _ in range(2):  # the second run starts from weights that the first has changed
            net.fit(x, y, loss="mse", optimizer=optimizer, batch_size=batch, progress=False)
    np.testing.assert_allclose(nets[0].predict(x), nets[1].predict(x), atol=atol)
    return plan_of(nets[0], batch)


def test_channels_last_with_statistics_in_the_epilogue(vulkan):
    layers = [tn.Conv2D(8, 3, padding="same"), tn.BatchNorm(), tn.Conv2D(8, 3, groups=8, stride=2), tn.MaxPool2D(2)]
    backend = vulkan(PlanOptions(linear="gemm", long_row=16), units=4)
    check_backend(Case("channels-last", [(4, 9, 9)], 3, [*layers, tn.Flatten(), tn.Dense(3)]), backend)
    plan = plan_of(tn.Sequential(layers, (4, 9, 9), backend=backend), 3)
    assert plan.count("channels-last") == 1
    assert "reduction" not in plan.split("GEMM")[1].split("merge of")[0]  # that GEMM took the statistics itself


@pytest.mark.parametrize("kernel", ["direct", "gemm"])
def test_chains_give_the_same_step(vulkan, kernel):
    def layers():
        return [tn.Dense(12, activation="tanh"), tn.Dense(9, activation="relu"), tn.Dense(4), tn.Activation("softmax")]

    backend = vulkan(PlanOptions(linear=kernel, chains=True), units=2)
    plan = assert_trains_as_numpy(layers, (6,), backend, 7)  # the second workgroup has a sample less
    assert ("chain of" in plan) == backend.device.machine.vulkan_memory_model


@pytest.mark.parametrize("seed", range(4))
def test_dense_layers_of_a_chain_relay_their_operands_with_any_tile(vulkan, seed):
    rng = Random(seed)
    widths = [rng.choice([5, 8, 12, 16, 24]) for _ in range(3)]

    def whole_layer(offers):
        single = [i for i, offer in enumerate(offers) if GemmTile(*offer.tile).workgroups(offer.key[0]) == 1]
        return rng.choice(single[:20] or [0])

    def layers():
        return [tn.Dense(width, activation=name) for width, name in zip(widths, ["sigmoid", "relu", None], strict=True)]

    backend = vulkan(PlanOptions(linear="gemm", chains=True, choose_tile=whole_layer), units=2)
    assert_trains_as_numpy(layers, (6,), backend, 11)


def test_relayed_tensors_stay_out_of_memory(vulkan):
    backend = vulkan(PlanOptions(linear="gemm", chains=True), matrices=())  # in float16, scales would come between
    net, x = tn.Sequential([tn.Dense(16, activation="tanh") for _ in range(3)], 16, backend=backend), np.eye(16)
    assert ("2 tensors on chip" in plan_of(net, 16, None)) == backend.device.machine.vulkan_memory_model
    np.testing.assert_allclose(net.predict(x), net.to("numpy").predict(x), atol=1e-5)


def test_a_chain_of_convolutions_and_dropout_repeats_the_definition(vulkan):
    layers = [tn.Conv2D(4, 3, activation="tanh"), tn.AvgPool2D(2), tn.Dropout(0.3), tn.Deconv2D(2, 2, stride=2)]
    check_backend(Case("chained", [(2, 8, 8)], 3, layers), vulkan(PlanOptions(chains=True), units=2))


def test_updates_merge_partial_gradients_and_still_stop_at_a_failed_check(vulkan):
    def split(offers):
        return next((i for i, offer in enumerate(offers) if offer.tile[-1] > 1), 0)

    backend = vulkan(PlanOptions(choose_tile=split), units=4)
    plan = assert_trains_as_numpy(lambda: [tn.Conv1D(2, 3, bias=False)], (1, 300), backend, 4)
    assert "merge of" in plan.split("commit")[1]
    net = tn.Sequential([tn.Conv1D(2, 3, bias=False, weight_init="zeros")], (1, 300), backend=backend)
    with pytest.raises(tn.NonFiniteError):  # the loss is finite, and only the gradient is not
        net.fit(np.full((4, 1, 300), 3e38), np.full((4, 2, 298), 1e4), loss="mse", batch_size=4, progress=False)
    assert not net.layers[0].weight.any()


def test_batch_norm_sums_the_gradient_of_overlapping_padded_pools_by_window(gpu):
    layers = [tn.BatchNorm(), tn.Activation("relu"), tn.MaxPool2D(3, stride=2, padding="same")]
    check_backend(Case("pooled-sums", [(2, 5, 4)], 3, layers), gpu)


@pytest.mark.parametrize("kind", [tn.Conv2D, tn.Deconv2D])
def test_int8_products_are_exact_in_either_kernel(vulkan, kind):
    x = np.random.default_rng(0).normal(size=(3, 8, 5, 6)).astype(np.float32)
    net = tn.Sequential([kind(12, 3, stride=2, bias=False)], x.shape[1:], seed=0).quantize(x, tolerance=None)
    expected = net.to("numpy").predict(x)
    np.testing.assert_allclose(net.to(vulkan(GEMM)).predict(x), expected, rtol=1e-6, atol=1e-7)
    assert ("in int8" in plan_of(net, 3, None)) == bool(net.backend.device.machine.matrices)


def test_more_workgroups_than_an_axis_takes_on_the_smallest_device(vulkan):
    least = {"max_workgroups": 3, "max_threads": 128, "shared_words": 4096, "max_buffers": 14, "alignment_words": 64}
    check_backend(Case("least", [(3, 8, 8)], 5, small_network()), vulkan(**least))


def test_really_more_than_65535_workgroups(vulkan):
    x = np.random.default_rng(0).random((1, 128 * 65536 + 1), np.float32)
    net = tn.Sequential([Formula(lambda x: x * 2)], x.shape[1], backend=vulkan(max_workgroups=65535))
    np.testing.assert_array_equal(net.predict(x), x * 2)


def test_tensors_larger_than_a_descriptor_covers(vulkan):
    check_backend(
        Case("paged", [(3, 8, 8)], 3, small_network()),
        vulkan(page_words=512, allocation_words=4096, staging_words=4096),
    )


def test_weights_and_data_larger_than_a_descriptor_covers(vulkan):
    assert_trains_as_numpy(lambda: [tn.Dense(25)], (25,), vulkan(page_words=256), 15)


def test_too_many_pages_are_refused(vulkan):
    with pytest.raises(MemoryError, match="storage buffers"):
        tn.Sequential([tn.Dense(64)], 64, backend=vulkan(page_words=64, max_buffers=30)).predict(np.ones((1, 64)))


def test_long_sums_are_split_as_on_a_large_gpu(vulkan):
    gpu = vulkan(PlanOptions(long_row=128), units=4)
    check_backend(Case("long-rows", [(2, 10, 10)], 50, [tn.BatchNorm()]), gpu)
    check_backend(Case("long-softmax", [(5000,)], 2, [tn.Activation("softmax")]), gpu)
    x = np.random.default_rng(0).normal(1e4, 0.1, (50, 2, 10, 10)).astype(np.float32)
    net = tn.Sequential([tn.BatchNorm()], (2, 10, 10), backend=gpu)
    assert "merge of" in plan_of(net, 50)
    assert net.fit(x, x * 0, loss="mse", batch_size=50, progress=False)["loss"][0] == pytest.approx(0.999, abs=1e-3)


def test_formulas_longer_than_one_dispatch_takes(vulkan):
    def series(x):
        return functools.reduce(lambda total, k: total * x + 1 / k, range(2, 150), x)

    def shifts(x):  # written out in full, this would double with each turn
        return functools.reduce(lambda h, _: (h[1:] + h[:-1]) / 2, range(30), x)

    check_backend(Case("series", [(6,)], 3, [Formula(series)], spread=0.2), vulkan(max_buffers=14))
    check_backend(Case("shifts", [(33,)], 2, [Formula(shifts)], trains=False), vulkan(max_buffers=14))


def test_new_values_that_read_other_elements_of_their_variables(gpu):
    x, a, b = tn.Input(()), tn.Variable("a", (3, 3)), tn.Variable("b", (3, 3))
    a.value, b.value = np.arange(9).reshape(3, 3), np.eye(3)
    updates = {a: tn.ops.transpose(a, axes=(1, 0)) + b, b: a - a[1, 1]}
    gpu.compile(tn.Program((x,), (x,), (), updates)).run(tn.Data([np.zeros(1)], 1), 1)
    np.testing.assert_array_equal(a.value, np.arange(9).reshape(3, 3).T + np.eye(3))
    np.testing.assert_array_equal(b.value, np.arange(9).reshape(3, 3) - 4)


def test_maxima_start_without_an_infinity(gpu):
    net = tn.Sequential([Formula(lambda x: tn.ops.max(tn.ops.log(x), keepdims=True))], 5, backend=gpu)
    assert net.predict([[0] * 5, [0, 0, 1, 0, 0]]).tolist() == [[-np.inf], [0]]


def test_a_sum_of_a_million_terms(gpu):
    x = np.random.default_rng(0).random((1, 2**20 + 3), np.float32)
    net = tn.Sequential([tn.Dense(1, bias=False)], x.shape[1], backend=gpu)
    net.layers[0].weight = x
    assert net.predict(x).item() == pytest.approx(np.square(x, dtype=float).sum(), rel=1e-5)


def test_a_window_that_would_outlast_mesas_loops_is_refused(vulkan):
    net = tn.Sequential([tn.MaxPool1D(40000)], (1, 40000), backend=vulkan(software=True))
    with pytest.raises(ValueError, match="at most 32,768 cells"):
        net.predict(np.ones((1, 1, 40000)))


@pytest.mark.parametrize(
    ("shape", "formula"),
    [
        ((32, 5000), lambda x: tn.ops.sum(tn.MaxPool1D(600, stride=1)(x), axis=-1)),
        ((1, 30000), lambda x: sum(tn.MaxPool1D(30000)(x * factor) for factor in (1, 2, 3))),
    ],
    ids=["nested", "in-a-row"],
)
def test_fused_loops_that_together_would_outlast_mesas_are_refused(vulkan, shape, formula):
    net = tn.Sequential([Formula(formula)], shape, backend=vulkan(software=True, units=1))
    with pytest.raises(ValueError, match="at most 65,535 turns"):
        net.predict(np.ones((1, *shape)))


@pytest.mark.parametrize("kind", [tn.Conv1D, tn.Deconv1D])
def test_odd_channels_are_padded_to_whole_vectors(vulkan, kind):
    backend = vulkan(PlanOptions(linear="gemm", align_from=0))
    layers = lambda: [kind(17, 1, activation="tanh"), kind(19, 3, stride=2)]  # noqa: E731
    plan = assert_trains_as_numpy(layers, (18, 5), backend, 2)
    assert plan != assert_trains_as_numpy(layers, (18, 5), vulkan(GEMM), 2)
