"""pickle, copy.deepcopy and clone."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinynet as tn
from tests.helpers.models_to_keep import MODELS, Residual, chain, flat, inputs_for, own_layers, train
from tinynet.layers.network import layers_in, variables_in


def pickled(net):
    return pickle.loads(pickle.dumps(net))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("make", MODELS)
def test_a_copy_is_equal_and_shares_nothing(make, duplicate, backend):
    if duplicate is pickled and backend.name == "vulkan":
        pytest.skip("a device belongs to one process")
    net = train(make(backend))
    x = inputs_for(net)
    before = flat(net.predict(x))
    twin = duplicate(net)
    assert twin.backend.description == backend.description
    assert_array_equal(flat(twin.predict(x)), before)
    assert not set(layers_in(net.outputs)) & set(layers_in(twin.outputs))
    for old, new in zip(variables_in(net.outputs), variables_in(twin.outputs), strict=True):
        assert new.host().ctypes.data % 64 == 0
        assert new.version > old.version
    after = flat(train(twin).predict(x))
    assert not np.array_equal(after, before)
    assert_array_equal(flat(net.predict(x)), before)
    assert_array_equal(flat(train(net).predict(x)), after)


def test_deep_models_are_copied_and_saved(tmp_path):
    x = y = tn.Input(2)
    for _ in range(300):
        y = y + tn.Dense(2, activation="tanh")(y)
    net = tn.Sequential([tn.Graph(x, y), *(tn.Dense(2) for _ in range(200))], 2, backend="numpy", seed=0)
    net.save(tmp_path / "deep")
    expected = net.predict([[1, 2]])
    for twin in (copy.deepcopy(net), pickled(net), tn.load(tmp_path / "deep", "numpy")):
        assert_array_equal(twin.predict([[1, 2]]), expected)


@pytest.mark.parametrize("make", [chain, own_layers])
def test_a_clone_is_the_model_built_anew_with_its_seed(make, tmp_path):
    net = train(make())
    net.save(tmp_path / "model")
    x = inputs_for(net)
    before, expected = net.predict(x), train(make(seed=7)).predict(x)
    for source in (net, tn.load(tmp_path / "model", "numpy")):
        twin = source.clone(seed=7)
        assert twin.seed == 7
        assert_array_equal(train(twin).predict(x), expected)
    assert_array_equal(net.predict(x), before)


def test_a_clone_keeps_users_classes_and_draws_a_fresh_seed():
    net = own_layers()
    assert type(net.clone().layers[1]) is Residual
    assert len({net.seed, net.clone().seed, net.clone().seed}) == 3


def test_loaded_and_int8_models_pickle(tmp_path):
    net = own_layers()
    x = inputs_for(net)
    net.save(tmp_path / "model")
    for model in (tn.load(tmp_path / "model", "numpy"), net.quantize(x)):
        assert_array_equal(pickled(model).predict(x), model.predict(x))
