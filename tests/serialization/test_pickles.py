"""Pickles name no internal module, and keep classes, sharing, back ends and training state."""

import copy
import inspect
import io
import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinynet as tn
from tests.helpers import step_loops
from tests.helpers.cases import CASES
from tests.helpers.models_to_keep import MODELS, flat, inputs_for, own_layers
from tests.helpers.parity import as_tuple
from tests.helpers.paths import DATA
from tests.helpers.step_loops import X, make_run, take_steps
from tinynet.backends.numpy import NumpyBackend
from tinynet.layers.base import BUILT_IN
from tinynet.layers.network import layers_in

PUBLIC_MODULES = {"tinynet", "tinynet.initializers", "tinynet.ops"}


class PublicOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert module in PUBLIC_MODULES or not module.startswith("tinynet"), f"the pickle names {module}.{name}"
        return super().find_class(module, name)


def pickled(value, protocol=None):
    return PublicOnlyUnpickler(io.BytesIO(pickle.dumps(value, protocol))).load()


each_way_of_copying = pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_step_loop_resumes_exactly(protocol):
    run = make_run("numpy")
    take_steps(run, 2)
    resumed = pickled(run, protocol)
    assert take_steps(resumed, 2) == take_steps(run, 2)


@each_way_of_copying
def test_classes_attributes_and_sharing_are_kept(duplicate):
    original = make_run("numpy")
    run = duplicate(original)
    trunk = run["classifier"].layers[0]
    assert (type(run["classifier"]), run["classifier"].class_names) == (step_loops.Classifier, ["a", "b", "c"])
    assert trunk is run["autoencoder"].layers[0]
    assert trunk.layers[0] is run["first"] is not original["first"]
    assert [layer.trainable for layer in trunk.layers] == [True, True, False]
    assert_array_equal(run["classifier"].clone().layers[3].weight, step_loops.ramp(None, (3, 32), None).astype("f4"))


@each_way_of_copying
def test_fit_continues_with_the_models_own_optimizer(duplicate):
    net = step_loops.make_fitted("numpy")
    twin = duplicate(net)
    assert twin.history == net.history
    assert step_loops.fit(twin).history == step_loops.fit(net).history


def test_an_optimizer_stays_tied_to_its_model():
    run = make_run("numpy")
    take_steps(run, 1)
    optimizer, other = pickled(run)["optimizers"][0], step_loops.make_fitted("numpy")
    with pytest.raises(ValueError, match="another model"):
        other.fit(X, X[:, :, 0, 0], loss="mse", optimizer=optimizer, progress=False)


def test_the_back_end_is_chosen_again_by_its_name(backend):
    net = tn.Sequential([tn.Dense(2)], 2, backend=backend)
    assert pickled(net).backend.description == backend.description
    assert copy.deepcopy(net).backend is backend


class OwnBackend(NumpyBackend):
    pass


def test_a_users_back_end_is_pickled_as_an_object():
    backend = pickled(tn.Sequential([tn.Dense(2)], 2, backend=OwnBackend(np.float64))).backend
    assert (type(backend), backend.dtype) == (OwnBackend, np.float64)


def test_every_built_in_layer():
    seen = set()
    for case in CASES:
        if all(type(layer) in BUILT_IN.values() for layer in case.layers):
            inputs = [tn.Input(shape) for shape in case.shapes]
            outputs = as_tuple(case.wiring(copy.deepcopy(case.layers), *inputs))
            net = tn.Graph(inputs, outputs, backend="numpy", seed=0)
            twin, x = pickled(net), inputs_for(net, 2)
            assert list(map(repr, twin.layers)) == list(map(repr, net.layers))
            assert_array_equal(flat(twin.predict(x)), flat(net.predict(x)), case.name)
            seen |= {type(layer).__name__ for layer in layers_in(twin.outputs)}
    assert seen >= set(BUILT_IN)


@pytest.mark.parametrize("make", MODELS)
def test_loaded_and_quantized_models(make, tmp_path):
    net = make()
    x = inputs_for(net)
    net.save(tmp_path / "model")
    for model in (tn.load(tmp_path / "model", "numpy"), net.quantize(x, tolerance=None)):
        assert_array_equal(flat(pickled(model).predict(x)), flat(model.predict(x)))


@each_way_of_copying
def test_a_layer_outside_a_model_draws_its_weights_later(duplicate):
    unbuilt, built = tn.Dense(2), tn.Dense(2)
    unbuilt.note = "set by the user"
    built(tn.Input(3))
    copies = duplicate([unbuilt, built])
    assert copies[0].note == "set by the user"
    for layer in (built, *copies):
        tn.Sequential([layer], 3, backend="numpy", seed=0)
        assert_array_equal(layer.weight, built.weight)


@each_way_of_copying
def test_layers_may_refer_back_to_their_model(duplicate):
    inner = own_layers()
    outer = tn.Sequential([inner, tn.Dense(2)], inner.inputs[0].shape, backend="numpy")
    residual, x = inner.layers[1], inputs_for(outer)
    residual.owner = inner.owner = outer
    for first in (outer, inner, residual):
        _, twin = duplicate((first, outer))
        assert twin.layers[0].owner is twin.layers[0].layers[1].owner is twin
        assert_array_equal(twin.predict(x), outer.predict(x))


@each_way_of_copying
def test_a_tensor_from_deep_inside_a_model_still_belongs_to_it(duplicate):
    x = y = tn.Input(2)
    for _ in range(300):
        y = tn.Activation("tanh")(y)
    hidden = tn.Dense(2)(y)
    net, hidden = duplicate((tn.Graph(x, hidden * 2, backend="numpy"), hidden))
    part = tn.Graph(net.inputs, hidden, backend="numpy")
    assert part.layers == net.layers
    assert_array_equal(part.predict([[1, 2]]) * 2, net.predict([[1, 2]]))


class Picky(tn.Layer):
    """It leaves an attribute that cannot be pickled out of its state."""

    def __init__(self):
        self.function = lambda x: x * 3

    def forward(self, x):
        return self.function(x)

    def __getstate__(self):
        return vars(self) | {"function": None}

    def __setstate__(self, state):
        vars(self).update(state, function=lambda x: x * 3)


class Doubled(tn.Sequential):
    def forward(self, x):
        return super().forward(x) * 2


def test_users_pickle_hooks_and_overridden_forward_are_respected():
    assert_array_equal(pickled(Doubled([Picky()], 1, backend="numpy")).predict([[1]]), [[6]])


def test_losses_and_other_public_objects():
    objects = [tn.CrossEntropy(), tn.Huber(), tn.EarlyStopping(3), tn.schedules.Exponential(2, 0.5), tn.ops.relu]
    assert repr(pickled(objects)) == repr(objects)
    functions = [getattr(tn.ops, name) for name in tn.ops.__all__]
    assert pickled(functions) == functions


def test_a_spawned_process_carries_on_a_loop():
    run = make_run("auto")
    take_steps(run, 1)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(take_steps, (run, 2)) == take_steps(run, 2)


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="format 3, newer than the 2"):
        tn._unpickle(3, "anything")


def test_a_stored_pickle_of_format_1_still_resumes():
    """If this fails, a change has broken users' pickles. Mend the change, not the file."""
    stored = pickle.loads((DATA / "pickles/format1.pkl").read_bytes())
    assert_allclose(take_steps(stored["run"], 2), stored["next_losses"], rtol=1e-4)


@pytest.mark.parametrize("name", ["Dense", "Sequential", "Adam", "MSE"])
def test_public_names_do_not_hide_the_source_of_a_class(name):
    assert f"class {name}(" in inspect.getsource(getattr(tn, name))


def test_a_new_process_finds_the_layers_that_are_imported_late(tmp_path):
    net = tn.Sequential([tn.RandomFlip(), tn.MaxPool1D(2), tn.GRU(2)], (1, 4), backend="numpy")
    net.save(tmp_path / "net")
    (tmp_path / "pickle").write_bytes(pickle.dumps(net))
    for load in ("tn.load('net')", "pickle.load(open('pickle', 'rb'))"):
        code = f"import pickle, tinynet as tn; assert b'tinynet.layers' not in pickle.dumps({load})"
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
