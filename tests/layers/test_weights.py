"""Weights: reading and setting them, connection tables, initializers and their pictures."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinynet as tn
from tests.helpers.support import require
from tinynet.initializers import Constant, He, LeCun, Normal, Xavier

TABLE = tn.ConnectionTable([[1, 0, 1], [0, 1, 1]])


def built(layer, shape, seed=0):
    tn.Sequential([layer], shape, backend="numpy", seed=seed)
    return layer


def test_a_weight_is_a_read_only_copy():
    layer = built(tn.Dense(2), 3)
    before = layer.weight
    with pytest.raises(ValueError, match="read-only"):
        layer.weight[0, 0] = 1
    layer.weight = np.ones((2, 3), int)
    assert layer.weight.dtype == np.float32
    assert not np.array_equal(before, layer.weight)


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.ones((3, 2)), r"\(2, 3\).*\(3, 2\)"), (1.0, "shape"), (np.full((2, 3), 1e300), "infinity"), ("a", "real")],
)
def test_a_bad_weight_changes_nothing(value, message):
    layer = built(tn.Dense(2), 3)
    before = layer.weight
    with pytest.raises((ValueError, TypeError), match=message):
        layer.weight = value
    assert_array_equal(layer.weight, before)


def test_missing_weights_are_explained():
    with pytest.raises(AttributeError, match="put it in a model first"):
        _ = tn.Dense(2).weight
    layer = built(tn.Dense(2, bias=False), 3)
    assert layer.bias is None
    with pytest.raises(AttributeError, match="made without one"):
        layer.bias = [1, 2]


def test_a_larger_model_keeps_the_weights_of_its_layers():
    layer = built(tn.Dense(2), 3)
    layer.weight = np.full((2, 3), 7)
    tn.Sequential([tn.Dense(3), layer, tn.Dense(1)], 5, backend="numpy", seed=1)
    assert_array_equal(layer.weight, 7)


def test_seeds_decide_weights_and_an_omitted_one_is_recorded():
    def model(seed):
        return tn.Sequential([tn.Dense(4), tn.Dense(4)], 4, backend="numpy", seed=seed)

    first = model(None)
    assert_array_equal(model(first.seed).layers[1].weight, first.layers[1].weight)
    assert not np.array_equal(model(first.seed + 1).layers[1].weight, first.layers[1].weight)
    assert not np.array_equal(first.layers[0].weight, first.layers[1].weight)


def test_the_ready_made_tables():
    lenet = tn.ConnectionTable.lenet5().connected
    assert lenet.sum(0).tolist() == [3] * 6 + [4] * 9 + [6]
    assert lenet.sum(1).tolist() == [10] * 6
    assert len({tuple(column) for column in lenet.T}) == 16
    assert tn.ConnectionTable.grouped(2, 2, 4) == tn.ConnectionTable([[1, 1, 0, 0], [0, 0, 1, 1]])


@pytest.mark.parametrize("kind", [tn.Conv2D, tn.Deconv2D])
def test_unconnected_weights_are_always_zero(backend, kind):
    layer = kind(3, 2, table=TABLE)
    net = tn.Sequential([layer], (2, 4, 4), backend=backend, seed=0)
    connected = TABLE.connected if kind is tn.Deconv2D else TABLE.connected.T
    assert_array_equal(layer.weight.any((2, 3)), connected)
    layer.weight = np.ones_like(layer.weight)
    assert_array_equal(layer.weight.any((2, 3)), connected)
    x = np.random.default_rng(0).normal(size=(8, 2, 4, 4))
    net.fit(x, net.predict(x) + 1, loss="mse", optimizer=tn.Adam(0.1, weight_decay=0.1), epochs=3, progress=False)
    assert_array_equal(layer.weight.any((2, 3)), connected)
    assert (layer.weight[connected] != 1).all()


def test_a_table_of_groups_equals_groups(backend):
    grouped, tabled = tn.Conv1D(6, 3, groups=2), tn.Conv1D(6, 3, table=tn.ConnectionTable.grouped(2, 4, 6))
    nets = [tn.Sequential([layer], (4, 5), backend=backend) for layer in (grouped, tabled)]
    tabled.weight, tabled.bias = np.tile(grouped.weight, (1, 2, 1)), grouped.bias
    x = np.random.default_rng(0).normal(size=(3, 4, 5))
    assert_allclose(nets[0].predict(x), nets[1].predict(x), atol=1e-5)


def assert_same_distribution(ours, theirs):
    """Compare the quantiles and the standard deviations of two arrays of some 20,000 values."""
    quantiles = [0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99]
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape
    assert_allclose(np.quantile(ours, quantiles), np.quantile(theirs, quantiles), atol=0.1 * theirs.std())
    assert ours.std() == pytest.approx(theirs.std(), rel=0.02)


@pytest.mark.parametrize(
    ("init", "reference"),
    [
        ("default", lambda init, w: w),
        ("xavier", lambda init, w: init.xavier_uniform_(w)),
        (Xavier(2, normal=True), lambda init, w: init.xavier_normal_(w, 2)),
        ("he", lambda init, w: init.kaiming_uniform_(w)),
        (He(normal=True), lambda init, w: init.kaiming_normal_(w)),
        ("lecun", lambda init, w: init.kaiming_uniform_(w, nonlinearity="linear")),
        (LeCun(normal=True), lambda init, w: init.kaiming_normal_(w, nonlinearity="linear")),
        (Normal(0.02, 1), lambda init, w: init.normal_(w, 1, 0.02)),
    ],
)
def test_initializers_have_pytorchs_distributions(init, reference):
    torch = require("torch")
    torch.manual_seed(0)
    for layer, shape, torch_layer in [
        (tn.Dense(100, weight_init=init), 300, torch.nn.Linear(300, 100)),
        (tn.Conv2D(90, 3, weight_init=init), (30, 3, 3), torch.nn.Conv2d(30, 90, 3)),
        (tn.Deconv1D(40, 5, weight_init=init), (120, 3), torch.nn.ConvTranspose1d(120, 40, 5)),
    ]:
        assert_same_distribution(built(layer, shape).weight, reference(torch.nn.init, torch_layer.weight))


@pytest.mark.parametrize(
    ("layer", "fan_in"),
    [
        (tn.Conv1D(400, 3, groups=4), 50 * 3),
        (tn.Deconv1D(400, 3, groups=4), 100 * 3),
        (tn.Conv1D(400, 3, table=tn.ConnectionTable.grouped(4, 200, 400)), 50 * 3),
        (tn.Deconv1D(400, 3, table=tn.ConnectionTable.grouped(4, 200, 400)), 100 * 3),
    ],
)
def test_fans_count_connected_pairs_only(layer, fan_in):
    built(layer, (200, 3))
    for values in (layer.weight, layer.bias):
        assert 0.97 < abs(values).max() * math.sqrt(fan_in) <= 1.000001


def test_constant_and_own_initializers():
    layer = built(tn.Dense(2, weight_init=lambda rng, shape, fans: np.eye(*shape), bias_init=Constant(0.5)), 3)
    assert_array_equal(layer.weight, np.eye(2, 3))
    assert_array_equal(layer.bias, 0.5)


@pytest.mark.parametrize("kind", [tn.Conv2D, tn.Deconv2D])
def test_weight_image_has_a_row_per_input_and_a_column_per_output(kind):
    layer = built(kind(3, (1, 2), table=TABLE), (2, 4, 4))
    tiles = np.array([[[10, 20], [0, 0], [30, 40]], [[0, 0], [50, 60], [70, 265]]])[:, :, None]
    layer.weight = tiles if kind is tn.Deconv2D else tiles.swapaxes(0, 1)
    image = layer.weight_image()
    W = 255  # white: borders, unconnected tiles and the largest weight
    assert (image.mode, image.size) == ("L", (3 * 3 + 1, 2 * 2 + 1))
    assert_array_equal(np.asarray(image)[::2], W)
    assert_array_equal(np.asarray(image)[1::2], [[W, 0, 10, W, W, W, W, 20, 30, W], [W, W, W, W, 40, 50, W, 60, W, W]])


@pytest.mark.parametrize("kind", [tn.Conv1D, tn.Deconv1D])
def test_weight_image_of_groups_shows_the_weight_that_links_each_pair(kind):
    layer = kind(6, 1, groups=2, bias=False)
    net = tn.Sequential([layer], (4, 1), backend="numpy")
    layer.weight = np.arange(1, 13).reshape(layer.weight.shape)
    links = net.predict(np.eye(4)[:, :, None])[:, :, 0]
    assert_array_equal(np.asarray(layer.weight_image(limits=(0, 255)))[1::2, 1::2], np.where(links, links, 255))


def test_weight_image_of_a_dense_layer_takes_a_tile():
    layer = built(tn.Dense(5), 12)
    assert layer.weight_image().size == (5 * 13 + 1, 3)
    assert layer.weight_image((3, 4), zoom=2).size == (5 * 9 + 1, 8)
    assert layer.weight_image((3, 2, 2), rgb=True).mode == "RGB"
    with pytest.raises(ValueError, match="12 weights a unit"):
        layer.weight_image((5, 2))


@pytest.mark.parametrize(
    ("cls", "arguments", "shape"),
    [
        (tn.Dense, {"units": 3}, (3,)),
        (tn.Dense, {"units": 3, "bias": False}, (3,)),
        (tn.Conv1D, {"out_channels": 3, "kernel": 2, "bias": False}, (3, 4)),
        (tn.Deconv1D, {"out_channels": 3, "kernel": 2, "bias": False}, (3, 4)),
        (tn.BatchNorm, {}, (3, 4)),
        (tn.GroupNorm, {"groups": 1}, (3, 4)),
        (tn.LayerNorm, {}, (3, 4)),
        (tn.ScaleShift, {}, (3, 4)),
        (tn.Subsample2D, {"size": 2}, (3, 4, 4)),
    ],
)
def test_a_subclass_of_a_built_in_layer_may_add_variables(cls, arguments, shape):
    class Gained(cls):
        def build(self, shape):
            super().build(shape)
            self.add_parameter("gain", 3, Constant(2))

        def forward(self, x):
            y = super().forward(x)
            return y * tn.ops.per_channel(self.variables["gain"], y)

    plain, gained = (tn.Sequential([kind(**arguments)], shape, backend="numpy") for kind in (cls, Gained))
    for name, variable in plain.layers[0].variables.items():
        gained.layers[0].variables[name].value = variable.value
    x = np.random.default_rng(0).normal(size=(2, *shape))
    assert_allclose(gained.predict(x), 2 * plain.predict(x), atol=1e-6)
