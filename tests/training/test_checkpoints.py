"""Checkpoints of `fit`: resuming exactly, and never overwriting or resuming another run."""

import copy

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import X, Y, assert_same, fit, noisy, plain
from tinynet.serialization.model_file import ModelFile, save_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def interrupt_at(epoch, batch=2):
    def on_batch(run):
        if (run.epoch, run.batch) == (epoch, batch):
            raise KeyboardInterrupt

    return on_batch


def long_run(net, **options):
    def lower_the_rate(run):
        run.optimizer.lr *= 0.9

    optimizer = tn.Adam(0.03, schedule=tn.schedules.Cosine(200, warmup=6))
    settings = {"epochs": 99, "validation": (X, 0.6 * Y), "early_stopping": tn.EarlyStopping(3)}
    return fit(net, optimizer=optimizer, on_epoch=lower_the_rate, **settings | options)


def test_a_run_resumes_bit_for_bit(backend, path):
    unbroken, resume = noisy(backend), tn.Checkpoint(path, resume=True)
    expected = long_run(unbroken)
    for seed, epoch in enumerate([2, expected.epochs]):  # the second time, the best epoch is past
        with pytest.raises(KeyboardInterrupt):
            long_run(noisy(backend, seed), checkpoint=resume, on_batch=interrupt_at(epoch))
    for net in (tn.load(path, backend), noisy(backend, None)):  # the second finds the run finished
        assert long_run(net, checkpoint=resume) == expected
        assert_same(net, unbroken)


def test_the_same_objects_resume_after_ctrl_c(path):
    net, unbroken, resume = noisy(), noisy(), tn.Checkpoint(path, resume=True, every=2)
    with pytest.raises(KeyboardInterrupt):
        fit(net, epochs=5, checkpoint=resume, on_batch=interrupt_at(4))
    assert ModelFile(path).arrays["history"].shape == (1, 2)
    assert fit(net, epochs=5, checkpoint=resume) == fit(unbroken, epochs=5)
    assert_same(tn.load(path), unbroken)


def test_an_epoch_that_was_cut_short_is_not_kept(path):
    fit(noisy(), epochs=3, checkpoint=path, on_batch=lambda run: run.epoch == 2 and run.stop())
    assert fit(noisy(), epochs=3, checkpoint=tn.Checkpoint(path, resume=True)) == fit(noisy(), epochs=3)


def test_only_a_runs_own_file_is_overwritten_by_default(path):
    net, other = plain(), plain(seed=1)
    fit(net, checkpoint=path)
    fit(net, checkpoint=path)
    for stranger in (other, copy.deepcopy(net)):
        with pytest.raises(FileExistsError, match="resume=True"):
            fit(stranger, checkpoint=path)
    assert_same(tn.load(path), net)
    assert_same(other, plain(seed=1))
    fit(other, checkpoint=tn.Checkpoint(path, overwrite=True))
    with pytest.raises(FileExistsError):
        fit(net, checkpoint=path)
    path.unlink()
    with pytest.raises(FileExistsError):  # The file appears after the run has begun.
        fit(net, checkpoint=path, on_epoch=lambda run: other.save(path))
    assert_same(tn.load(path), other)


def test_the_path_is_checked_before_training(tmp_path):
    net = plain()
    for bad in (tmp_path, tmp_path / "missing" / "run"):
        with pytest.raises(OSError, match="folder"):
            fit(net, checkpoint=bad)
    assert_same(net, plain())


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (noisy, {}, "another model"),
        (plain, {"batch_size": 8}, "batch_size is 16, not 8"),
        (plain, {"optimizer": tn.Adam(0.5)}, "lr is 0.001, not 0.5"),
        (plain, {"optimizer": tn.SGD()}, "optimizer is Adam"),
        (plain, {"loss": "mae"}, "whose loss"),
        (plain, {"x": X[:9], "y": Y[:9]}, "whose data"),
    ],
)
def test_another_run_is_not_resumed(make, options, message, path):
    fit(plain(seed=1), checkpoint=path)
    before, net = path.read_bytes(), make()
    with pytest.raises(ValueError, match=message):
        fit(net, epochs=2, checkpoint=tn.Checkpoint(path, resume=True), **options)
    assert path.read_bytes() == before
    assert_same(net, make())


def test_a_malformed_checkpoint_changes_nothing(path):
    source, net, resume = plain(seed=1), plain(), tn.Checkpoint(path, resume=True)
    fit(source, checkpoint=path, early_stopping=tn.EarlyStopping())
    good = ModelFile(path)
    files = [(good.arrays, metadata) for metadata in (None, [], {"settings": 1})]
    for name, array in good.arrays.items():
        files.append((good.arrays | {name: np.zeros((2, 2, 2))}, good.metadata))
        if name != "history":
            files.append((good.arrays | {name: array * np.nan}, good.metadata))
    for arrays, metadata in files:
        save_model(source, path, arrays=arrays, metadata=metadata)
        with pytest.raises(ValueError, match=r"cannot load .*run\.safetensors"):
            fit(net, epochs=2, checkpoint=resume)
    assert fit(net) == fit(plain())
