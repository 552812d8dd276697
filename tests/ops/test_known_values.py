"""Values worked out by hand, and the faults that users of other frameworks met, on every back end."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinynet as tn
from tests.helpers.parity import Case, Formula, Trial, chain, check_backend
from tinynet import ops


def run(backend, layers, x, dy=None, wiring=chain, **weights):
    """The predictions, outputs and gradients for a batch `x`, after setting the first layer's `weights`."""
    x = np.float32(x)
    trial = Trial(Case("known", [x.shape[1:]], len(x), layers, wiring), backend)
    for name, value in weights.items():
        variable = trial.layers[0].variables[name]
        variable.value = np.broadcast_to(value, variable.shape)
    trial.x = [x]
    trial.dy = [np.float32(np.broadcast_to(1 if dy is None else dy, each.shape)) for each in trial.dy]
    return trial.predicted() | trial.trained()


@pytest.mark.parametrize(
    ("weight", "stride", "valid", "same", "same_lower"),
    [
        ([1, 10], 1, [1, 12, 23, 30], [1, 12, 23], [12, 23, 30]),
        ([1, 10, 100], 2, [1, 10, 102, 20, 203, 30, 300], [1, 10, 102, 20, 203, 30], [10, 102, 20, 203, 30, 300]),
        ([1, 10, 100, 1000], 2, [1, 10, 102, 1020, 203, 2030, 300, 3000], [10, 102, 1020, 203, 2030, 300], None),
        ([1], 2, [1, 0, 2, 0, 3], [1, 0, 2, 0, 3, 0], None),
    ],
)
def test_deconvolution_in_each_mode(backend, weight, stride, valid, same, same_lower):
    for padding, expected in {"valid": valid, "same": same, "same_lower": same_lower or same}.items():
        layer = tn.Deconv1D(1, len(weight), stride=stride, padding=padding, bias=False)
        net = tn.Sequential([layer], (1, 3), backend=backend)
        layer.weight = [[weight]]
        assert_array_equal(net.predict([[[1, 2, 3]]]), [[expected]])


def test_weight_gradient_follows_the_stride(backend):
    results = run(backend, [tn.Deconv1D(1, 2, stride=2)], [[[1, 2]]], [1, 2, 3, 4])
    assert_array_equal(results["gradient of weight 0"], [[[7, 10]]])


def test_input_gradient_reads_the_right_cell(backend):
    results = run(backend, [tn.Deconv1D(1, 1, stride=2)], [[[5, 6]]], [1.5, 0, 0.7], weight=2)
    assert_allclose(results["gradient of input 0"], [[[3, 1.4]]])


def test_cells_that_the_stride_never_reaches_get_no_gradient(backend):
    dx = run(backend, [tn.Conv2D(3, 5, stride=3, padding=1)], np.ones((1, 9, 32, 32)))["gradient of input 0"]
    assert not dx[:, :, -1].any()
    assert not dx[:, :, :, -1].any()
    assert dx[:, :, :-1, :-1].all()


@pytest.mark.parametrize(("activation", "last"), [(None, 0.5), ("tanh", np.tanh(0.5))])
def test_output_padding_holds_the_activated_bias(backend, activation, last):
    layer = tn.Deconv1D(1, 3, stride=2, output_padding=1, activation=activation)
    y = run(backend, [layer], [[[1, 2, 3]]], weight=[1, 10, 100], bias=0.5)["prediction 0"]
    assert y.shape == (1, 1, 8)
    assert_allclose(y[0, 0, -1], last, rtol=1e-6)


@pytest.mark.parametrize(("kernel", "stride"), [((2, 3), (1, 2)), ((3, 4), (3, 1)), ((4, 2), (2, 3))])
def test_same_padding_backward_on_non_square_shapes(backend, kernel, stride):
    layers = [
        tn.Deconv2D(3, kernel, stride=stride, padding="same", bias=stride[0] > 1),
        tn.Conv2D(2, kernel, stride=stride, padding="same", bias=stride[1] > 1),
    ]
    case = Case("oblong", [(2, 4, 7)], 2, layers)
    trial = Trial(case, "numpy")
    assert tn.gradient_check(trial.net, *trial.x) < 1e-5
    check_backend(case, backend)


def test_dilated_depthwise_writes_every_cell(backend):
    layer = tn.Conv2D(4, 3, dilation=2, padding=2, groups=4)
    y = run(backend, [layer], np.ones((1, 4, 5, 5)), weight=1 / 9, bias=1)["prediction 0"]
    assert_allclose(y[0, :, 2, 2], 2, rtol=1e-6)
    assert_allclose(y[0, :, ::4, ::4], 13 / 9, rtol=1e-6)


@pytest.mark.parametrize("kind", [tn.Conv2D, tn.Deconv2D])
def test_depthwise_multiplier_keeps_channels_apart(backend, kind):
    net = tn.Sequential([kind(8, 3, groups=4, bias=False)], (4, 3, 3), backend=backend, seed=0)
    y = net.predict(np.eye(4)[:, :, None, None] * np.ones((3, 3)))
    assert_array_equal(y.any((2, 3)), np.arange(8) // 2 == np.arange(4)[:, None])


def test_results_are_never_stale_or_overwritten(backend):
    net = tn.Sequential([tn.Deconv2D(3, 3, stride=2, activation="relu")], (2, 4, 4), backend=backend, seed=0)
    x = np.random.default_rng(0).normal(size=(22, 2, 4, 4))
    first = net.predict(x[:5])
    kept = first.copy()
    net.predict(x[5:])
    assert_array_equal(first, kept)
    assert_array_equal(net.predict(x[:5]), kept)
    net.layers[0].bias = net.layers[0].bias + 10
    assert net.predict(x[:5]).min() > 5


def test_fused_clip_keeps_its_lower_bound(backend):
    layer = tn.Conv1D(1, 1, activation=tn.Activation("clip", low=-1, high=1))
    assert_array_equal(run(backend, [layer], [[[-3, 0.5, 3]]], weight=1, bias=0)["prediction 0"], [[[-1, 0.5, 1]]])


def test_dropout_drops_its_rate_and_keeps_the_mean(backend):
    results = run(backend, [tn.Dropout(0.1)], np.ones((100, 1000)))
    y = results["output 0"]
    assert np.mean(y == 0) == pytest.approx(0.1, abs=0.004)
    assert y.mean() == pytest.approx(1, abs=0.005)
    assert len(np.unique(y, axis=0)) == 100
    assert_array_equal(results["gradient of input 0"], y)
    assert_array_equal(results["prediction 0"], 1)


def test_log_softmax_of_extreme_logits_is_finite(backend):
    results = run(backend, [Formula(lambda x: -ops.log_softmax(x)[1])], [[1000, -1000]])
    assert_array_equal(results["output 0"], [2000])
    assert_allclose(results["gradient of input 0"], [[1, -1]], atol=1e-30)


@pytest.mark.parametrize("layer", [tn.BatchNorm(), tn.GroupNorm(1), tn.LayerNorm(None)], ids=lambda layer: layer.kind)
def test_normalisation_stays_accurate_with_a_large_mean(backend, layer):
    x = np.random.default_rng(0).normal(1e4, 0.1, (17, 2, 20, 20))
    y = run(backend, [layer], x, weight=1, bias=0)["output 0"]
    assert y.std() == pytest.approx(1, abs=0.01)
    assert abs(y.mean()) < 0.01
    assert_allclose(run(backend, [layer], np.full_like(x, 1e7), bias=0.25)["output 0"], 0.25, atol=1e-6)


def test_batch_norm_of_one_value_a_channel_keeps_the_running_variance(backend):
    results = run(backend, [tn.BatchNorm()], [[3, -4]], bias=0.5, running_mean=0, running_var=2)
    assert all(np.isfinite(array).all() for array in results.values())
    assert_allclose(results["output 0"], 0.5)
    assert_allclose(results["new running_mean 2"], [0.3, -0.4], rtol=1e-6)
    assert_array_equal(results["new running_var 3"], 2)


def test_max_unpooling_remembers_positions_for_each_sample(backend):
    x = [[[[1, 4], [3, 2]]], [[[1, 2], [5, 3]]], [[[7, 7], [7, 7]]]]
    y = run(backend, [tn.MaxPool2D(2, positions=True), tn.MaxUnpool2D(2)], x)["prediction 0"]
    assert_array_equal(y, [[[[0, 4], [0, 0]]], [[[0, 0], [5, 0]]], [[[7, 0], [0, 0]]]])


def test_max_unpooling_restores_a_maximum_that_windows_share(backend):
    layers = [tn.MaxPool1D(3, stride=1, positions=True), tn.MaxUnpool1D(3, stride=1)]
    assert_array_equal(run(backend, layers, [[[1, 2, 9, 3, 4, 5]]])["prediction 0"], [[[0, 0, 9, 0, 0, 5]]])


def test_max_pooling_ignores_padding_and_gives_a_tie_one_gradient(backend):
    results = run(backend, [tn.MaxPool1D(2, padding=1)], [[[-1, -2, -2, -3]]])
    assert_array_equal(results["prediction 0"], [[[-1, -2, -3]]])
    assert_array_equal(results["gradient of input 0"], [[[1, 1, 0, 1]]])


def test_gradients_of_branches_and_of_a_shared_layer_add(backend):
    results = run(backend, [tn.Dense(1, bias=False)], [[3]], wiring=lambda f, x: f[0](f[0](x)) + f[0](x), weight=2)
    assert_array_equal(results["gradient of input 0"], [[2 * 2 + 2]])
    assert_array_equal(results["gradient of weight 0"], [[2 * 2 * 3 + 3]])


def test_power_and_l2_norm_are_finite_at_zero(backend):
    results = run(backend, [Formula(lambda x: x**1.5 + x**5 + ops.l2_norm(x, eps=0.5))], [[0, 0]])
    assert_allclose(results["output 0"], 0, atol=1e-30)
    assert_allclose(results["gradient of input 0"], 2)


def test_random_numbers_have_their_distributions_and_are_new_each_time(backend):
    x = tn.Input(500)
    nets = [tn.Graph(x, (ops.uniform(x), ops.normal(x), ops.normal(x)), backend=backend, seed=s) for s in (1, 1, 2)]
    first, same_seed, other_seed = (net.predict(np.zeros((200, 500))) for net in nets)
    second = nets[0].predict([[0] * 500])
    uniform, normal, independent = (array.ravel() for array in first)
    assert 0 < uniform.min() < uniform.max() < 1
    assert_allclose(np.quantile(uniform, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.006)
    assert_allclose(np.quantile(normal, [0.0228, 0.1587, 0.5, 0.8413, 0.9772]), [-2, -1, 0, 1, 2], atol=0.04)
    assert abs(np.corrcoef(normal, independent)[0, 1]) < 0.015
    assert_array_equal(first, same_seed)
    assert np.mean(first[0] == other_seed[0]) < 0.01
    assert np.mean(first[0][:1] == second[0]) < 0.01


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, seq: ops.layer_norm(x, np.ones((4, 4)), np.zeros((4, 4)), axis=seq([1, 2])),
        lambda x, seq: ops.l2_norm(x, axis=seq([1, 2])),
        lambda x, seq: ops.logsumexp(x, axis=seq([1, 2])),
        lambda x, seq: ops.transpose(x, axes=seq([2, 0, 1])),
        lambda x, seq: ops.max_pool(x, size=seq([2, 2]), stride=seq([1, 2])),
    ],
    ids=["layer_norm", "l2_norm", "logsumexp", "transpose", "max_pool"],
)
def test_an_op_takes_a_list_where_it_takes_a_tuple(formula):
    def trained(seq):
        class Applied(tn.Layer):
            def forward(self, x):
                return formula(x, seq)

        net = tn.Sequential([tn.ScaleShift(), Applied(), tn.Flatten()], x.shape[1:], backend="numpy", seed=0)
        net.fit(x, np.ones((len(x), *net.outputs[0].shape)), loss="mse", epochs=1)
        return net.predict(x)

    x = np.random.default_rng(0).normal(size=(3, 2, 4, 4))
    assert_array_equal(trained(list), trained(tuple))
