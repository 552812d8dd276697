"""Pickles of version 0.1.0 are converted, and training then continues as it did in that version."""

import collections
import functools
import pickle
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinynet as tn
from tests.helpers import step_loops
from tests.helpers.models_to_keep import Residual, inputs_for
from tests.helpers.paths import DATA, ROOT
from tools.migrate_pickle import main, migrate


def old_path(backend):
    return DATA / f"pickles/0.1.0_{backend}.pkl"


def migrated(backend):
    return pickle.loads(migrate(old_path(backend).read_bytes()))


@pytest.mark.parametrize("name", ["auto", "numpy"])
def test_a_step_loop_resumes_as_the_unbroken_run_went_on(name):
    stored = migrated(name)
    run = stored["run"]
    trunk = run["classifier"].layers[0]
    assert trunk is run["autoencoder"].layers[0]
    assert (trunk.layers[0], type(trunk.layers[1])) == (run["first"], Residual)
    assert (type(run["classifier"]), run["classifier"].class_names) == (step_loops.Classifier, ["a", "b", "c"])
    assert trunk.backend.description == tn.Sequential([tn.Flatten()], 1, backend=name).backend.description
    assert_allclose(step_loops.take_steps(run, 2), stored["next_losses"], rtol=1e-4)


@pytest.mark.parametrize("name", ["auto", "numpy", "vulkan"])
def test_fit_resumes_with_the_models_own_optimizer(name, request):
    if name == "vulkan":
        request.getfixturevalue("gpu")
    stored = migrated(name)
    assert stored["fitted"].history.epochs == 2
    assert (stored["fitted"].backend.name == name) == (name != "auto")
    assert_allclose(step_loops.fit(stored["fitted"]).history["loss"], stored["next_history"]["loss"], rtol=1e-5)


def test_int8_models_and_losses():
    stored = migrated("numpy")
    assert_allclose(stored["int8"].predict(inputs_for(stored["int8"])), stored["int8_outputs"], atol=1e-4)
    assert repr(stored["loss"]) == repr(tn.CrossEntropy(class_weight={1: 2.0}))


def test_steps_and_what_a_script_keeps_beside_them():
    stored = migrated("step")
    for loop in (pickle.loads(pickle.dumps(stored["loop"])), stored["loop"]):
        assert_allclose([loop.step(step_loops.X) for _ in range(2)], stored["next_losses"], rtol=1e-5)
    assert type(stored["folder"]) is tn.datasets.ImageFolder
    assert (stored["folder"].images.shape, stored["folder"].classes) == ((1, 3, 2, 2), ["a"])
    assert stored["functions"] == [tn.load, tn.datasets.corrupt, tn.pictures.read_image, tn.schedules.Cosine]
    assert "66 parameters" in stored["summary"]
    assert set(re.findall(rb"tinynet[.\w]*", pickle.dumps([stored["loop"], stored["folder"]], 2))) == {
        b"tinynet",
        b"tinynet.datasets",
        b"tinynet.initializers",
    }


def test_other_objects_pass_through_and_a_file_may_hold_several_pickles(tmp_path):
    rng = np.random.default_rng(0)
    plain = [collections.OrderedDict(a=1), collections.deque([1, 2]), SimpleNamespace(b={3}), tmp_path]
    calls = [functools.partial(max, 4), collections.UserList([5]).pop]
    (tmp_path / "new").write_bytes(migrate(b"".join(map(pickle.dumps, (plain, calls, rng)))))
    with open(tmp_path / "new", "rb") as file:
        assert pickle.load(file) == plain
        at_least_four, pop = pickle.load(file)
        assert (at_least_four(1), pop()) == (4, 5)
        assert pickle.load(file).random() == rng.random()


def test_the_script_needs_none_of_the_users_classes(tmp_path):
    command = [sys.executable, "-I", ROOT / "tools/migrate_pickle.py", old_path("numpy"), "new.pkl"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert type(pickle.loads((tmp_path / "new.pkl").read_bytes())["run"]["classifier"]) is step_loops.Classifier


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a pickle"),
        (old_path("auto").read_bytes()[:999], "truncated"),
        ((DATA / "pickles/format1.pkl").read_bytes(), "needs no migration"),
        (b"ctinynet.training.fit\nRun\n.", "holds tinynet.training.fit.Run"),
    ],
    ids=["empty", "truncated", "new", "run"],
)
def test_what_cannot_be_converted_is_named_and_nothing_is_written(content, message, tmp_path):
    (tmp_path / "old").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        main([str(tmp_path / "old"), str(tmp_path / "new")])
    assert not (tmp_path / "new").exists()


def test_an_existing_file_is_not_overwritten(tmp_path):
    (tmp_path / "new").write_bytes(b"kept")
    with pytest.raises(SystemExit, match="exists"):
        main([str(old_path("numpy")), str(tmp_path / "new")])
    assert (tmp_path / "new").read_bytes() == b"kept"


def test_an_old_pickle_fails_with_the_error_that_the_manual_names():
    with pytest.raises(ModuleNotFoundError, match=r"No module named 'tinynet\."):
        pickle.loads(old_path("auto").read_bytes())
