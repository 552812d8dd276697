"""Saving follows the system's rules for the names of files, and for files that another program has open."""

import os
import threading

import pytest
from numpy.testing import assert_array_equal

import tinynet as tn
from tests.helpers.learners import X, fit, plain
from tests.helpers.processes import posix_only, windows_only


@pytest.fixture
def net():
    return plain("numpy")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("name", ["new/", f"new{os.sep}", "new/.", "new/inner/..", "."])
def test_the_name_of_a_folder_is_refused(name, net, tmp_path):
    with pytest.raises(IsADirectoryError, match="is a folder"):
        net.save(f"{tmp_path}/{name}")
    assert not os.listdir(tmp_path)


def test_a_missing_folder_or_file_is_refused(net, tmp_path):
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        net.save(tmp_path / "missing" / "model")
    with pytest.raises(FileNotFoundError):
        tn.load(tmp_path / "missing")


@posix_only
def test_a_pipe_is_refused(net, path):
    os.mkfifo(path)
    with pytest.raises(OSError, match="pipe"):
        net.save(path)
    with pytest.raises(ValueError, match="not a file"):
        tn.load(path)


@windows_only
@pytest.mark.parametrize("name", ["run-12:30", "what?", "model.", "model ", "NUL", "con.safetensors"])
def test_names_that_windows_reserves_are_refused(name, net, tmp_path):
    with pytest.raises(OSError, match="Windows allows no file of this name"):
        net.save(f"{tmp_path}/{name}")
    assert not os.listdir(tmp_path)


def test_a_loaded_model_leaves_its_file_free(net, tmp_path):
    net.save(path := tmp_path / "console 模型")
    loaded = tn.load(path)
    loaded.save(path)
    path.unlink()
    assert_array_equal(loaded.to("numpy").predict(X), net.predict(X))


def test_saving_outlasts_a_brief_reader(net, path):
    path.write_bytes(b"previous")
    with path.open("rb") as reader:
        (closer := threading.Timer(0.05, reader.close)).start()
        net.save(path)
        closer.join()
    assert_array_equal(tn.load(path, "numpy").predict(X), net.predict(X))


@windows_only
def test_saving_over_an_open_file_is_an_error_that_leaves_it_whole(net, path):
    path.write_bytes(b"previous")
    with path.open("rb"), pytest.raises(PermissionError, match=r"has this file open.*run\.safetensors"):
        net.save(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"previous", [path.name])


@windows_only
@pytest.mark.parametrize(("closed_in_epoch", "latest"), [(3, "run.safetensors"), (None, "run.safetensors.pending")])
def test_fit_goes_on_while_its_checkpoint_is_open(closed_in_epoch, latest, net, path):
    def close_when_due(run):
        if run.epoch == closed_in_epoch:
            reader.close()

    checkpoint = tn.Checkpoint(path, resume=True)
    fit(net, epochs=1, checkpoint=checkpoint)
    with path.open("rb") as reader, pytest.warns(UserWarning, match=r"go to .*\.pending") as warned:
        fit(net, epochs=4, checkpoint=checkpoint, on_epoch=close_when_due)
    assert len(warned) == 1
    assert set(os.listdir(path.parent)) == {path.name, latest}
    assert_array_equal(tn.load(path.with_name(latest), "numpy").predict(X), net.predict(X))
    resumed = plain("numpy")
    fit(resumed, epochs=4, checkpoint=checkpoint)
    assert_array_equal(resumed.predict(X), net.predict(X))
