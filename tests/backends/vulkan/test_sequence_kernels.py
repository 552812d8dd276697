"""The Vulkan kernels for cells, tables and attention, in forms that the case table's small shapes do not reach."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.parity import Case, Formula, Trial, assert_close, definition
from tinynet import ops
from tinynet.backends.vulkan.machine import PlanOptions
from tinynet.backends.vulkan.spirv.elements import Element


def checked_plan(case, backend):
    trial = Trial(case, backend)
    assert_close(trial.predicted() | trial.trained(), definition(case), 1e-5)
    return trial.net.explain(case.batch)


def test_a_cell_on_several_samples_with_a_short_last_workgroup(vulkan):
    plan = checked_plan(Case("cell", [(2, 3)], 5, [tn.GRU(7, sequences=True)]), vulkan(units=2))
    assert "on 3 of the samples, gates of 7 units" in plan


def test_a_cell_of_two_dense_layers_and_a_state_of_one_value(gpu):
    def cell(x, first, second):
        def step(states, x):
            h, count = states
            new = ops.tanh(ops.dense(ops.sigmoid(ops.dense(ops.concat(h, x), first)) * h, second)) * count
            return (new, count * 0.5 + 1), new

        return ops.scan(step, (x[:, 0], ops.sum(x)), x)[1]

    net = tn.Sequential([Formula(cell, parameters=[(3, 6), (3, 3)])], (3, 4), backend=gpu, seed=0)
    x = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    assert "gates of 3 units" in net.explain(2)
    np.testing.assert_allclose(net.predict(x), net.to("numpy").predict(x), rtol=1e-5, atol=1e-6)


def test_a_cell_whose_weights_outgrow_the_registers_reads_them_transposed(gpu):
    net = tn.Sequential([tn.RNN(130)], (1, 3), backend=gpu, seed=0)
    x = np.random.default_rng(0).normal(size=(1, 1, 3)).astype(np.float32)
    np.testing.assert_allclose(net.predict(x), net.to("numpy").predict(x), atol=1e-6)


@pytest.mark.parametrize(("rows", "columns", "ids"), [(3, 5, 700), (900, 33, 40)])
def test_the_gradient_of_a_table_with_many_ids_or_many_rows(vulkan, rows, columns, ids):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, rows, (2, ids)), rng.normal(size=(2, columns, ids)).astype(np.float32)
    nets = [tn.Sequential([tn.Embedding(rows, columns)], ids, backend=b, seed=0) for b in (vulkan(units=2), "numpy")]
    for net in nets:
        net.fit(x, y, loss="mse", optimizer=tn.SGD(10), progress=False)
    np.testing.assert_allclose(*(net.layers[0].weight for net in nets), atol=1e-5)


def test_products_of_two_activations_in_the_gemm_kernel(gpu, vulkan):
    case = Case("products", [(2, 9, 4), (2, 4, 5)], 2, [Formula(lambda a, b: a @ b)])
    matrices = tuple(shape for shape in gpu.device.machine.matrices if shape.element is not Element.FLOAT16)
    assert "GEMM 4 of" in checked_plan(case, vulkan(PlanOptions(linear="gemm"), matrices=matrices))


@pytest.mark.parametrize("layer", [tn.GRU(31, sequences=True), tn.LSTM(4)], ids=["gru", "lstm"])
def test_a_wide_cell_takes_a_dispatch_for_each_step(vulkan, layer):
    assert "loop of 3 dispatches" in checked_plan(
        Case("wide", [(2, 3)], 2, [layer]), vulkan(PlanOptions(linear="gemm"))
    )


def derivative_by_input(layer, order):
    def wiring(layers, x):
        y = layers[0](x)
        for _ in range(order):
            y = ops.grad(ops.sum(y * y), x)
        return y

    return Case("derivative", [(2, 3)], 3, [layer], wiring)


def assert_matches_definition(case, backend):
    trial = Trial(case, backend)
    assert_close(trial.predicted() | trial.trained(), definition(case), 1e-4)


@pytest.mark.slow
def test_a_third_derivative_of_an_lstm_has_more_sequences_than_the_device_binds(vulkan):
    assert_matches_definition(derivative_by_input(tn.LSTM(3), 2), vulkan(max_buffers=31))


def test_a_second_derivative_of_a_gru_on_the_smallest_device(vulkan):
    assert_matches_definition(derivative_by_input(tn.GRU(3), 1), vulkan(max_buffers=14))


@pytest.mark.parametrize("page_words", [2**25, 128], ids=["one-bundle", "several"])
@pytest.mark.parametrize("dense", [True, False], ids=["dense-cell", "staged"])
def test_a_cell_that_reads_more_sequences_than_the_device_binds(vulkan, dense, page_words):
    def cell(x):
        def step(h, xs):
            new = ops.tanh(h + sum(xs))
            return new if dense else new - ops.mean(new), new

        return ops.scan(step, x[:, 0], tuple(ops.sin(x * k) for k in range(1, 16)))[1]

    net = tn.Sequential([Formula(cell)], (3, 3), backend=vulkan(max_buffers=14, page_words=page_words))
    x = np.random.default_rng(0).normal(size=(3, 3, 3)).astype(np.float32)
    np.testing.assert_allclose(net.predict(x), net.to("numpy").predict(x), atol=1e-5)
