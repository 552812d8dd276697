"""Looking up, cutting, copying and loading the parts of a model, and parts that are functions or int8."""

import copy
import pickle

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import X, Y, assert_close, assert_same, fit, noisy, plain, values
from tests.helpers.support import require


def residual():
    hidden = tn.Dense(4, activation="tanh", name="stem")(x := tn.Input(6))
    hidden = hidden + tn.Dense(4, name="branch")(hidden)
    return tn.Graph(x, tn.Dense(3, name="head")(hidden), backend="numpy", seed=0, name="base")


@pytest.mark.parametrize("imported", [False, True])
def test_a_cut_gives_each_stages_output(imported, tmp_path):
    net = residual()
    if imported:
        require("onnx")
        net.export_onnx(tmp_path / "net.onnx")
        net = tn.load_onnx(tmp_path / "net.onnx", "numpy")
    expected = net.layer_outputs(X)
    assert len(expected) >= 3
    for name, array in expected.items():
        np.testing.assert_allclose(net.until(name).predict(X), array, atol=1e-6)


def test_a_new_head_on_a_nested_cut_shares_the_weights_and_is_saved(tmp_path):
    base = residual()
    outer = tn.Sequential([tn.Normalize(1, 2), base], 6, backend="numpy")
    features, inner = outer.until("base.add"), base.layer_outputs((X - 1) / 2)
    np.testing.assert_allclose(features.predict(X), inner["stem"] + inner["branch"], atol=1e-6)
    net = tn.Sequential([features, tn.Dense(3)], 6, backend="numpy")
    fit(net)
    assert outer["base.stem"] is base["stem"] is net["graph_1.base.stem"]
    assert not np.array_equal(base["stem"].weight, residual()["stem"].weight)
    net.save(tmp_path / "net")
    assert list(tn.load(tmp_path / "net").weights) == list(net.weights)
    for look_up in (base.until, base.__getitem__):
        with pytest.raises(KeyError, match="choose from 'stem'"):
            look_up("stom")


@pytest.mark.parametrize("part", [slice(-1), slice(None), slice(1, None)])
def test_a_chain_of_a_residual_graphs_layers_is_refused(part):
    net = residual()
    net.until("branch")
    with pytest.raises(ValueError, match=r"graph\.until"):
        tn.Sequential([*net.layers[part], tn.Flatten()], 4 if part.start else 6)


def test_a_chain_of_layers_that_a_graph_chains_too_is_accepted():
    first, second, a, b = tn.Dense(6), tn.Dense(2), tn.Input(6), tn.Input(6)
    tn.Graph([a, b], [first(a), second(b)])
    graph = tn.Graph(a, tn.Dense(1)(second(first(a))))
    np.testing.assert_array_equal(tn.Sequential(graph.layers, 6).predict(X), graph.predict(X))


def test_copying_and_blending():
    net, other = noisy(seed=1), noisy(seed=2)
    fit(other)
    expected = 0.75 * values(net) + 0.25 * values(other)
    net.copy_from(other, rate=0.25)
    np.testing.assert_allclose(values(net), expected, atol=1e-7)
    net.copy_from(other)
    with pytest.raises(ValueError, match="has 4 variables"):
        net.copy_from(plain())
    assert_same(net, other)


def test_loading_some_weights(tmp_path):
    base = residual()
    base.save(tmp_path / "base")
    net = tn.Sequential([tn.Dense(4, name="stem"), tn.PReLU(name="new"), tn.Dense(2, name="head")], 6)
    before = values(net)
    with pytest.raises(ValueError, match=r"head.weight is \(3, 4\).*lack 'new.weight'.*no 'branch.weight'"):
        net.load_weights(base.weights)
    with pytest.raises(ValueError, match="NaN"):
        net.load_weights(base.weights | {"stem.bias": np.full(4, np.nan)}, strict=False)
    with pytest.raises(ValueError, match="same names"):
        net.load_weights(plain().weights, strict=False)
    np.testing.assert_array_equal(values(net), before)
    report = net.load_weights(tmp_path / "base", strict=False)
    assert (report.loaded, report.mismatched) == (["stem.weight", "stem.bias"], ["head.weight", "head.bias"])
    np.testing.assert_array_equal(net["stem"].weight, base["stem"].weight)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pytorch_state_dict(dtype, tmp_path):
    torch, save_file = require("torch"), require("safetensors.torch").save_file

    class Block(tn.Layer):
        def __init__(self):
            self.steps = [tn.Conv2D(3, 2), tn.BatchNorm(), tn.Deconv2D(2, 2)]

        def forward(self, x):
            return self.steps[2](self.steps[1](self.steps[0](x)))

    nn, x = torch.nn, torch.rand(4, 1, 4, 5)
    steps = nn.Sequential(nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.ConvTranspose2d(3, 2, 2))
    steps(x)
    save_file(steps.to(getattr(torch, dtype)).state_dict(prefix="block_1.steps."), tmp_path / "state")
    net = tn.Sequential([Block()], (1, 4, 5), backend="numpy")
    net.load_weights(tmp_path / "state")
    np.testing.assert_allclose(net.predict(x), steps.float().eval()(x).detach(), atol=1e-6)


@pytest.mark.parametrize("form", ["argument", "layer", "layer as argument"])
def test_an_activation_function_trains_saves_and_exports(form, tmp_path):
    def make(*layers):
        return tn.Sequential(layers, 6, backend="numpy", seed=0)

    def silu(x, gain=1.0):
        return x * tn.ops.sigmoid(gain * x)

    activation = silu if form == "argument" else tn.Activation(silu, gain=1.0)
    first = [tn.Dense(3), activation] if form == "layer" else [tn.Dense(3, activation=activation)]
    net = make(*first, tn.BatchNorm(activation=tn.ops.tanh))
    twin = make(tn.Dense(3, activation="silu"), tn.BatchNorm(activation="tanh"))
    for model in (net, twin):
        fit(model, optimizer=tn.SGD(0.1))
    assert_close(net, twin)
    assert net.layers[-1].activation == tn.Activation(tn.ops.tanh).function == "tanh"
    net.save(tmp_path / "net")
    require("onnx")
    net.export_onnx(tmp_path / "net.onnx")
    for model in (tn.load(tmp_path / "net"), tn.load_onnx(tmp_path / "net.onnx"), copy.deepcopy(net)):
        np.testing.assert_allclose(model.predict(X), twin.predict(X), atol=1e-5)
    net.clone().load_weights(tmp_path / "net")


def test_an_activation_function_follows_the_values_that_it_reads():
    gain = 1.0
    net = plain(activation=lambda x: gain * x)
    before, gain = net.evaluate(X, 0 * Y, loss="mse").loss, 2.0
    assert net.evaluate(X, 0 * Y, loss="mse").loss == pytest.approx(4 * before)


@pytest.mark.parametrize("count", [1, 3, 6])
def test_a_graph_of_lists_takes_lists(count):
    def make():
        return tn.Graph([x := tn.Input(6)], [tn.Dense(3)(x)], backend="numpy", seed=0)

    net, twin, x, labels = make(), make(), X[:count], np.arange(count) % 3
    fit(net, [x], [labels], loss=["cross_entropy"], metrics=[["accuracy"]], validation=([x], [labels]))
    fit(twin, x, labels, loss="cross_entropy")
    np.testing.assert_array_equal(net.predict([x])[0], twin.predict(x)[0])


def test_a_frozen_int8_part_feeds_layers_that_train(backend):
    part, head = plain(backend).quantize(X, tolerance=None), tn.Sequential([tn.Dense(3)], 3, backend=backend, seed=0)
    net = tn.Sequential([part, copy.deepcopy(head)], 6, backend=backend, seed=0)
    with pytest.raises(ValueError, match=r"part\.trainable = False"):
        fit(net)
    part.trainable = False
    fit(net, optimizer=tn.SGD(0.1))
    fit(head, part.predict(X), optimizer=tn.SGD(0.1))
    assert_close(net.layers[1], head)


def test_copies_of_a_graphs_layers_are_refused_as_a_chain_too():
    hidden = tn.Dense(3)(x := tn.Input(3))
    layers = tn.Graph(x, tn.Dense(2)(hidden + tn.Dense(3)(hidden))).layers
    for copies in (copy.deepcopy(layers), list(map(copy.deepcopy, layers)), pickle.loads(pickle.dumps(layers))):
        with pytest.raises(ValueError, match="skip connection"):
            tn.Sequential(copies[:-1], 3)
        assert tn.Sequential(copies[:1], 3).outputs[0].shape == (3,)


def test_a_model_is_cut_at_a_layer_itself_but_has_no_positions():
    net = plain()
    np.testing.assert_array_equal(net.until(net.layers[0]).predict(X), net.layer_outputs(X)["dense_1"])
    with pytest.raises(ValueError, match="not one of this model's layers"):
        net.until(plain().layers[0])
    for index in (-1, slice(-1)):
        with pytest.raises(TypeError, match=r"net\.until\(layer\)"):
            net[index]


def test_weights_are_not_copied_to_a_model_that_scales_its_inputs_otherwise():
    net, other = (tn.Sequential([tn.Normalize.from_data(x), tn.Dense(3)], 6, backend="numpy") for x in (X, X + 1))
    with pytest.raises(ValueError, match="normalize_1 has another mean"):
        net.copy_from(other)
    net.clone().copy_from(net)
