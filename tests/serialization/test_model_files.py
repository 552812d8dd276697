"""Saving and loading give back the same model, and a failed save loses nothing."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open

import tinynet as tn
from tests.helpers.cases import CASES
from tests.helpers.models_to_keep import MODELS, Residual, chain, flat, inputs_for, own_layers, tangle, train
from tests.helpers.parity import Formula, Trial
from tests.helpers.paths import DATA
from tests.helpers.processes import posix_only
from tinynet import ops
from tinynet._util.atomic_write import atomic_write
from tinynet.layers.base import BUILT_IN
from tinynet.layers.network import layers_in, variables_in
from tinynet.serialization.model_file import ModelFile, save_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def reloaded(net, path, backend="numpy"):
    net.save(path)
    return tn.load(path, backend=backend)


def assert_same_values(first, second):
    for a, b in zip(variables_in(first.outputs), variables_in(second.outputs), strict=True):
        assert (a.name, a.learned) == (b.name, b.learned)
        assert_array_equal(a.value, b.value)


@pytest.mark.parametrize("make", MODELS)
def test_a_file_predicts_the_same_on_any_back_end(make, path, backend):
    net = make()
    x = inputs_for(net)
    loaded = reloaded(net, path, backend)
    assert type(loaded) is type(net)
    assert loaded.backend is backend
    assert_allclose(flat(loaded.predict(x)), flat(net.predict(x)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", MODELS)
def test_a_loaded_model_trains_like_the_original(make, path):
    net = train(make())
    loaded = reloaded(net, path)
    before = flat(loaded.predict(inputs_for(net)))
    assert_same_values(train(net), train(loaded))
    assert not np.array_equal(before, flat(loaded.predict(inputs_for(net))))


@pytest.mark.parametrize("make", MODELS)
def test_saving_again_gives_the_same_bytes(make, path, tmp_path):
    reloaded(make(), path).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_every_case_and_built_in_layer_comes_back(path):
    seen = set()
    for case in CASES:
        trial = Trial(case, "numpy")
        if case.name == "window-pick":  # made of a primitive that no user can reach
            with pytest.raises(ValueError, match=r"window_pick is not one of tn\.ops"):
                trial.net.save(path)
            continue
        original, loaded = trial.net, reloaded(trial.net, path)
        x = trial.x if len(trial.x) > 1 else trial.x[0]
        assert_array_equal(flat(loaded.predict(x)), flat(original.predict(x)), case.name)
        for old, new in zip(original.layers, loaded.layers, strict=True):
            if type(old) in BUILT_IN.values():
                assert (type(new), repr(new)) == (type(old), repr(old))
        seen |= {type(layer).__name__ for layer in layers_in(loaded.outputs)}
    assert not set(BUILT_IN) - seen


def test_names_seed_flags_and_layer_features_are_kept(path):
    net = chain(seed=2**70)
    net.name, net.layers[2].name = 'a "net"\n', "\ud800 <ü>"
    net.layers[1].trainable = False
    loaded = reloaded(net, path)
    assert (loaded.name, loaded.seed) == (net.name, 2**70)
    assert [(a.name, a.trainable) for a in loaded.layers] == [(a.name, a.trainable) for a in net.layers]
    assert loaded.layers[3].weight_image() == net.layers[3].weight_image()
    loaded.layers[3].weight = np.ones((16, 6, 3, 3))
    assert loaded.layers[3].weight.sum() == 60 * 9


def test_a_frozen_layer_inside_a_trainable_one_stays_frozen(path):
    net = own_layers()
    net.layers[1].norm.trainable = False
    flags = [layer.trainable for layer in layers_in(reloaded(net, path).outputs)]
    assert flags == [layer.trainable for layer in layers_in(net.outputs)]
    assert flags.count(False) == 1


def test_tied_weights_stay_tied(path):
    encoder = tn.Dense(2)
    decoder = Formula(lambda x: ops.dense(x, ops.transpose(encoder.variables["weight"], axes=(1, 0))))
    loaded = reloaded(tn.Sequential([encoder, decoder], 3, backend="numpy"), path)
    loaded.layers[0].weight, loaded.layers[0].bias = np.ones((2, 3)), np.zeros(2)
    assert_array_equal(loaded.predict([[1, 2, 3]]), [[12, 12, 12]])


def test_a_layer_that_is_used_twice_in_a_chain_stays_one(path):
    shared = tn.Dense(3)
    loaded = reloaded(tn.Sequential([shared, tn.Activation("tanh"), shared], 3), path)
    assert loaded.layers[0] is loaded.layers[2]


def test_a_saved_user_layer_takes_other_sizes_if_it_reads_none(path):
    gate = Formula(lambda x: x[: x.shape[0] // 2] * ops.sigmoid(x[x.shape[0] // 2 :]))
    net = tn.Sequential([Residual(2), gate], (2, 6, 6), backend="numpy")
    x = np.random.default_rng(0).normal(size=(2, 2, 9, 5))
    assert_array_equal(reloaded(net, path).predict(x), net.predict(x))


def special_at_eleven(x):
    return x * 2 if x.shape[1] == 11 else x


def hidden_size(x):
    return getattr(x, "sha" + "pe")[-1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.sum(x, axis=(1, 2)) / (x.shape[1] * x.shape[2]),
        lambda x: x / x.size,
        lambda x: special_at_eleven(x),
        lambda x: x[:, :, : hidden_size(x) // 2],
        lambda x: x * 2 if hidden_size(x) % 2 else x,
    ],
)
def test_a_saved_layer_that_reads_a_size_refuses_other_sizes(function, path):
    net = tn.Sequential([Formula(function)], (2, 6, 6), backend="numpy")
    loaded = reloaded(reloaded(net, path), path)
    assert_array_equal(loaded.predict(inputs_for(net)), net.predict(inputs_for(net)))
    with pytest.raises(ValueError, match=r"recorded for \(2, 6, 6\).*load_weights"):
        loaded.predict(np.ones((1, 2, 11, 11)))


def test_a_size_reading_layer_is_right_at_each_size_where_the_model_calls_it(path):
    shrink = Formula(lambda x: x / x.shape[1])
    inner = tn.Sequential([shrink], (1, 2), backend="numpy")
    a, b = tn.Input((1, 4)), tn.Input((1, 8))
    loaded = reloaded(tn.Graph([a, b], [shrink(a), inner(b)]), path)
    assert [y.max() for y in loaded.predict([np.ones((1, 1, 4)), np.ones((1, 1, 8))])] == [1 / 4, 1 / 8]


def test_a_file_with_a_users_class_loads_where_that_is_unknown(path):
    net = own_layers()
    net.save(path)
    code = "import sys, tinynet as tn, numpy as np; print(tn.load(sys.argv[1], 'numpy').predict(np.ones((1, 2, 6, 6)))"
    code += ".sum().item()); assert not any(name.startswith('tests') for name in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code, path], check=True, capture_output=True).stdout
    assert float(printed) == pytest.approx(net.predict(np.ones((1, 2, 6, 6))).sum())


def test_a_users_initializer_is_not_silently_replaced(path):
    loaded = reloaded(tn.Sequential([tn.Dense(2, weight_init=lambda rng, shape, fans: 7.0)], 3), path)
    assert (loaded.layers[0].weight == 7).all()
    with pytest.raises(ValueError, match="initializer of your own"):
        loaded.clone()


@pytest.mark.parametrize("make", MODELS)
def test_extras_are_stored_and_values_load_into_an_existing_model(make, path):
    net, other = train(make()), make(seed=5)
    arrays = {"step": np.array(7), "moments": np.arange(6.0).reshape(2, 3).T}
    save_model(net, path, arrays=arrays, metadata={"epoch": 3, "loss": [0.1]})
    file = ModelFile(path)
    assert file.metadata == {"epoch": 3, "loss": [0.1]}
    np.testing.assert_equal(file.arrays, arrays)
    file.load_into(other)
    assert other.seed == net.seed
    assert_same_values(tn.load(path), net)
    assert_same_values(train(other), train(net))


def test_load_weights_keeps_the_seed(path):
    net, other = tangle(), tangle(seed=5)
    net.save(path)
    other.load_weights(path)
    assert other.seed == 5
    assert_same_values(net, other)


@pytest.mark.parametrize(
    ("layers", "size", "message"),
    [
        ([tn.Dense(4), tn.Dense(3)], 3, "dense_2 has units 3, not 2"),
        ([tn.Dense(4, activation="relu"), tn.Dense(2)], 3, "activation 'relu', not None"),
        ([tn.Dense(4)], 3, "another model"),
        ([tn.Dense(4), tn.Dense(2)], 5, r"\(4, 3\), not float32 \(4, 5\)"),
    ],
)
def test_another_structure_is_refused_and_unchanged(layers, size, message, path):
    tn.Sequential([tn.Dense(4), tn.Dense(2)], 3).save(path)
    other = tn.Sequential(layers, size)
    before = other.layers[0].weight
    with pytest.raises(ValueError, match=message):
        other.load_weights(path)
    assert_array_equal(other.layers[0].weight, before)


def save_in_subprocess(path, setup):
    code = f"import os, sys, tinynet as tn\nnet = tn.Sequential([tn.Dense(99)], 99)\n{setup}"
    return subprocess.run([sys.executable, "-c", code + "\nnet.save(sys.argv[1])", path], capture_output=True)


def test_a_kill_in_mid_write_leaves_the_previous_file(path):
    path.write_bytes(b"previous")
    result = save_in_subprocess(path, "os.fsync = lambda file: os._exit(9)")  # no clean-up runs
    assert result.returncode == 9
    assert path.read_bytes() == b"previous"


@posix_only
def test_a_full_disk_leaves_the_previous_file_and_no_temporary_file(path):
    path.write_bytes(b"previous")
    result = save_in_subprocess(path, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))")
    assert f"[Errno {errno.EFBIG}]" in result.stderr.decode()
    assert path.name in result.stderr.decode().splitlines()[-1]
    assert path.read_bytes() == b"previous"
    assert os.listdir(path.parent) == [path.name]


@posix_only
def test_permissions_and_links_are_as_for_any_file(path, tmp_path):
    (tmp_path / "plain").touch()
    chain().save(path)
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    with atomic_write(tmp_path / "link") as file:
        file.write(b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o600)
    assert (tmp_path / "link").is_symlink()


def test_what_would_not_load_is_not_saved(path):
    net = tn.Sequential([tn.Flatten()], 2, backend="numpy")
    for _ in range(32):
        net = tn.Sequential([net], 2, backend="numpy")
    with pytest.raises(ValueError, match=r"cannot save .* nested more than 32 deep"):
        net.save(path)
    assert not path.exists()


@pytest.mark.parametrize("name", ["model", "int8", "checkpoint"])
def test_files_of_format_1_still_open(name, backend):
    """Version 0.1.0 wrote these files. Never regenerate them: they stand for the files that users already have."""
    expected = np.load(DATA / "format1_outputs.npz")
    net = tn.load(DATA / f"format1_{name}.safetensors", backend=backend)
    assert_allclose(net.predict(expected["x"]), expected[name], atol=3e-3 if name == "int8" else 1e-4)


def test_a_run_that_version_0_1_saved_resumes_as_it_would_have_gone_on(tmp_path):
    """That version wrote the checkpoint after six epochs, and the expected values in an unbroken run of nine."""
    expected = np.load(DATA / "format1_run.npz")
    x, y = expected["x"], expected["y"]
    checkpoint = tn.Checkpoint(shutil.copy(DATA / "format1_run.safetensors", tmp_path), resume=True)
    net = tn.Sequential([tn.Dense(16, activation="tanh"), tn.Dense(1)], 4, seed=1)  # the file's seed must replace it
    settings = {"optimizer": tn.Adam(0.1), "validation": (x[40:], y[40:]), "early_stopping": tn.EarlyStopping(50)}
    history = net.fit(x[:40], y[:40], loss="mse", epochs=9, checkpoint=checkpoint, progress=False, **settings)
    assert_allclose(history["loss"], expected["losses"], rtol=1e-4)
    assert_allclose(net.predict(x), expected["outputs"], atol=1e-4)


def test_new_files_have_a_format_that_version_0_1_refuses(tmp_path):
    """That version would resume a run from its best weights instead of its latest, and drop the names of classes."""
    tn.Sequential([tn.Dense(2)], 2).save(tmp_path / "net")
    with safe_open(tmp_path / "net", "np") as file:
        assert json.loads(file.metadata()["tinynet"])["format"] == 2


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(tmp_path))
    net, x = tn.Sequential([tn.Dense(2)], 2), np.ones((3, 2))
    for epochs in (1, 2):
        net.fit(x, x, loss="mse", epochs=epochs, progress=False, checkpoint=tn.Checkpoint("~/run", resume=True))
    net.save("~/net")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["net", "run"]
    assert (tn.load("~/net").predict(x) == tn.load("~/run").predict(x)).all()


def test_a_model_that_saved_before_is_refused_once_it_would_not_load(tmp_path):
    net, path = tn.Sequential([tn.Dense(2)], 3, seed=0), tmp_path / "model"
    net.save(path)
    saved = path.read_bytes()
    net.layers[0].variables["weight"].host()[0, 0] = np.nan
    with pytest.raises(ValueError, match=r"cannot save .* NaN"):
        net.save(path)
    assert path.read_bytes() == saved
