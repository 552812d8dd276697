"""Graphs, user-defined layers, freezing, and the gradient check."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinynet as tn
from tests.helpers.parity import Case, Formula, check_backend
from tinynet import ops
from tinynet.ir.tensor import OPS, composite
from tinynet.layers.network import variables_in

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


class Gated(tn.Layer):
    """It has a parameter, and layers from both its constructor and `build`, one of them deep in containers."""

    def __init__(self):
        self.norm = tn.BatchNorm()

    def build(self, shape):
        self.gain = self.add_parameter("gain", shape, "normal")
        self.parts = {"gates": [tn.Dense(shape[0], activation="sigmoid")]}

    def forward(self, x):
        return x + self.gain * self.parts["gates"][0](self.norm(x))


def fit(net, x, y):
    return net.fit(x, y, loss="mse", optimizer=tn.SGD(0.1), epochs=3, progress=False)


def test_user_defined_layers_get_their_gradients_on_every_back_end(backend):
    check_backend(Case("gated", [(4,)], 17, [Gated(), tn.Dense(2)]), backend)


def test_several_inputs_and_outputs_with_arithmetic(backend):
    a, b = tn.Input(4), tn.Input(1)
    net = tn.Graph([a, b], [1 - a / 2 * b, np.arange(4) * 2**a, a[..., ::-1], b], backend=backend)
    for result, expected in zip(
        net.predict([X, X[:, 0]]), [1 - X / 2 * X[:, :1], np.arange(4) * 2**X, X[:, ::-1], X[:, :1]], strict=True
    ):
        assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
    with pytest.raises(ValueError, match="list or tuple of 2"):
        net.predict(X)
    with pytest.raises(ValueError, match=r"\[6, 5\] rows"):
        net.predict([X, X[:5, 0]])


def test_nested_models_share_their_weights(backend):
    inner = tn.Sequential([tn.Dense(4, activation="tanh")], 4, backend="numpy", seed=0)
    x = tn.Input(4)
    outer = tn.Graph(x, inner(inner(x)) + x, backend=backend)
    before = inner.layers[0].weight
    fit(outer, X, X)
    assert not np.array_equal(inner.layers[0].weight, before)
    assert_allclose(outer.predict(X), inner.predict(inner.predict(X)) + X, atol=1e-5)
    assert outer.layers == (inner,)


def test_a_call_can_fix_its_mode(backend):
    x = tn.Input(100)
    block = tn.Sequential([tn.Dropout(0.5)], 100, backend="numpy")
    outer = tn.Sequential([tn.Graph(x, (block(x, training=True), block(x)), backend="numpy")], 100, backend=backend)
    dropped, kept = outer.predict(np.ones((1, 100)))
    assert set(dropped[0]) == {0, 2}
    assert_array_equal(kept, 1)


def test_a_graph_must_list_its_inputs():
    a, b = tn.Input(2), tn.Input(2)
    for inputs, outputs, message in [
        (a, a + b, "list it too"),
        ([a, a], a, "distinct"),
        (a * 2, a, "made by tn.Input"),
        (a, ops.sum(a, batch=True), "a value for each sample"),
    ]:
        with pytest.raises(ValueError, match=message):
            tn.Graph(inputs, outputs, backend="numpy")


def test_trainable_reaches_the_layers_inside():
    early, late = Gated(), Gated()
    early.trainable = False  # before it has made all its layers
    inner = tn.Sequential([early, late], 4, backend="numpy")
    net = tn.Sequential([inner, tn.Dense(1)], 4, backend="numpy")

    def flags():
        return [layer.trainable for gated in (early, late) for layer in (gated, gated.norm, *gated.parts["gates"])]

    assert flags() == [False] * 3 + [True] * 3
    inner.trainable = False
    assert flags() == [False] * 6
    assert net.layers[1].trainable
    net.trainable = True
    assert flags() == [True] * 6
    with pytest.raises(TypeError, match="True or False"):
        net.trainable = "no"


def test_a_frozen_layer_stays_frozen_in_a_saved_model(tmp_path):
    net = tn.Sequential([tn.Dense(2), tn.Dense(1)], 4, backend="numpy")
    net.layers[0].trainable = False
    net.save(tmp_path / "net.safetensors")
    assert [layer.trainable for layer in tn.load(tmp_path / "net.safetensors").layers] == [False, True]


def test_a_masked_parameter_stays_zero_in_training(backend):
    class Masked(tn.Layer):
        def build(self, shape):
            self.matrix = self.add_parameter("matrix", (4, 4), mask=np.tri(4, dtype=bool))

        def forward(self, x):
            return ops.dense(x, self.matrix)

    layer = Masked()
    fit(tn.Sequential([layer], 4, backend=backend), X, X[:, ::-1])
    assert_array_equal(layer.matrix.value != 0, np.tri(4))
    assert tn.gradient_check(layer, X) < 1e-5


def test_assigning_to_a_user_defined_parameter_sets_its_value(backend):
    layer = Gated()
    net = tn.Sequential([layer], 4, backend=backend, seed=0)
    assert not np.allclose(net.predict(X), X)
    layer.gain = np.zeros(4)
    assert layer.gain is layer.variables["gain"]
    assert_array_equal(net.predict(X), X)


def test_weights_made_in_forward_are_refused():
    with pytest.raises(ValueError, match="forward makes a new Dense; make that in __init__ or build"):
        Formula(lambda x: tn.Dense(2)(x))(tn.Input(4))
    assert Formula(lambda x: tn.Flatten()(x))(tn.Input((2, 2))).shape == (4,)


@pytest.mark.parametrize(
    "branch",
    [
        lambda x: x if ops.sum(x) > 0 else -x,
        lambda x: x if x[0] == 0 else -x,
        lambda x: x if x[0] != 0 else -x,
        lambda x: x if x[0] == x[1] else -x,
        lambda x: x if x[0] != x[1] else -x,
        lambda x: x and x,
        lambda x: max(x, 0),
        lambda x: math.exp(x[0]),
        lambda x: range(x[0]),
        lambda x: np.asarray(x),
        lambda x: ops.where(x == x * 2, x, 0),
    ],
)
def test_python_cannot_branch_on_a_traced_value(branch):
    with pytest.raises(TypeError, match=r"tn\.ops\.equal"):
        Formula(branch)(tn.Input(4))


@pytest.fixture
def square():
    @composite
    def square(x):
        return x * x

    yield square
    del OPS["square"]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x, dy: dy * x,
        lambda x, dy: dy * x * 2.001,
        lambda x, dy: (dy * x * 2)[::-1],
        lambda x, dy: dy * x * np.array([2, 2, 2, 0]),
        lambda x, dy: dy * ops.log(-abs(x)),
        lambda x, dy: None,
    ],
    ids=["half", "slightly", "mirrored", "one-entry", "nan", "none"],
)
def test_gradient_check_rejects_a_wrong_rule(square, wrong):
    square.differentiate(lambda y, dy: [dy * y.inputs[0] * 2])
    assert tn.gradient_check(square, X) < 1e-8
    square.differentiate(lambda y, dy: [wrong(y.inputs[0], dy)])
    with pytest.raises(ValueError, match="the gradient for input 0"):
        tn.gradient_check(square, X)


@pytest.mark.parametrize("size", [1, 1e-4])
def test_gradient_check_names_the_parameter_even_if_its_gradient_is_small(size):
    layer = Formula(lambda x, p: x + p * ops.stop_gradient(p) * size, parameters=[(4,)])
    with pytest.raises(ValueError, match=r"the gradient for formula\.p0 is wrong"):
        tn.gradient_check(layer, X)


def test_gradient_check_leaves_layers_as_they_were():
    checked, fresh = Gated(), Gated()
    assert tn.gradient_check(checked, X) < 1e-5
    nets = [tn.Sequential([layer], 4, backend="numpy", seed=3) for layer in (checked, fresh)]
    assert tn.gradient_check(nets[0], X) < 1e-5
    assert_array_equal(nets[0].predict(X), nets[1].predict(X))


def test_a_layer_that_is_unfrozen_inside_a_frozen_model_trains(tmp_path):
    body = tn.Sequential([Gated(), Gated()], 4, seed=0)
    built = tn.Sequential([body, tn.Dense(4)], 4, seed=0)
    built.trainable = False
    body.layers[1].norm.trainable = True
    built.save(tmp_path / "net.safetensors")
    for net in (built, tn.load(tmp_path / "net.safetensors")):
        before = {variable: variable.value for variable in variables_in(net.outputs)}
        net.fit(X, X, loss="mse", progress=False)
        moved = [variable.name for variable, value in before.items() if (variable.value != value).any()]
        assert sorted(moved) == ["bias", "running_mean", "running_var", "weight"]


def test_assignments_that_plans_would_not_follow_are_refused():
    net = tn.Sequential([Gated(), tn.Dense(4)], 4)
    for owner, name, message in [
        (net.layers[0], "norm", "its norm is fixed.*add_state"),
        (net.layers[1], "weights", "has no weights.*trainable, weight, bias"),
        (net, "layers", "make a new model"),
        (tn.Adam(), "learning_rate", "called lr"),
    ]:
        with pytest.raises(AttributeError, match=message):
            setattr(owner, name, 1)
    net.layers[0].note = "a new attribute of one's own layer changes no plan"


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda a, b: a if a == b else a - b, TypeError, r"tn\.ops\.equal"),
        (lambda a, b: tn.Dense(1)(a - b), ValueError, "the loss makes a new Dense"),
        (lambda a, b: ops.concat([a, b]), TypeError, "separate arguments"),
    ],
)
def test_mistakes_in_a_loss_function(function, error, message):
    net = tn.Sequential([tn.Dense(4)], 4)
    with pytest.raises(error, match=message):
        net.fit(X, X, loss=function, progress=False)
    with pytest.raises(error, match=message):
        tn.Step(lambda x: function(net(x), x), tn.Adam(), net)(X)


def test_input_shapes_in_the_manner_of_other_frameworks():
    with pytest.warns(UserWarning, match=r"32 channels.*give \(3, 32, 32\)"):
        tn.Sequential([tn.Conv2D(4, 3)], (32, 32, 3))
    with pytest.raises(ValueError, match="leave the batch axis out"):
        tn.Sequential([tn.Conv2D(4, 3)], (100, 3, 32, 32))


def test_weights_that_a_loss_reads_take_part_in_training():
    net = tn.Sequential([tn.Dense(4)], 4, seed=0)
    layer, before = net.layers[0], net.layers[0].weight
    net.fit(X, X, loss=lambda a, b: 0 * a + ops.sum(layer.weight**2), optimizer=tn.SGD(0.25), progress=False)
    assert_allclose(layer.weight, before / 2, 1e-6)
    with pytest.raises(TypeError, match=r"leave out \.value"):
        net.fit(X, X, loss=lambda a, b: a * layer.variables["bias"].value, progress=False)


def test_a_loss_may_predict_a_constant(backend):
    net, other = (tn.Sequential([tn.Dense(4), tn.BatchNorm()], 4, seed=seed, backend=backend) for seed in (0, 1))
    result = net.evaluate(X, X, loss=lambda a, b: (a - other.predict(X[:1])[0]) ** 2)
    assert result.loss == pytest.approx(np.mean((net.predict(X) - other.predict(X[:1])) ** 2), 1e-5)


def test_a_traced_layer_says_where_its_variables_are(tmp_path):
    tn.Sequential([Gated()], 4).save(tmp_path / "net")
    with pytest.raises(AttributeError, match=r"variables\[name\]\.value.*gain"):
        tn.load(tmp_path / "net").layers[0].gain = np.ones(4)
