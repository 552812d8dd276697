"""How a run ends, and what resuming restores or refuses."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import Interrupting, X, Y, assert_same, fit, noisy, plain
from tinynet.serialization.model_file import ModelFile, save_model


@pytest.fixture
def keep(tmp_path):
    return tn.Checkpoint(tmp_path / "run.safetensors", resume=True)


def overfit(net, **options):
    """Train in such a way that the best epoch comes early."""
    settings = {"optimizer": tn.Adam(0.05), "epochs": 6, "validation": (X, 0.2 * Y)}
    return fit(net, **settings | {"early_stopping": tn.EarlyStopping(50)} | options)


def test_a_metric_of_unknown_direction_needs_maximize():
    def psnr(output, target):
        return -tn.ops.log(tn.ops.mean((output - target) ** 2))

    net = plain()
    with pytest.raises(ValueError, match="maximize=True"):
        overfit(net, metrics=psnr, early_stopping=tn.EarlyStopping(monitor="val_psnr"))
    assert_same(net, plain())
    history = overfit(net, metrics=psnr, early_stopping=tn.EarlyStopping(monitor="val_psnr", maximize=True))
    assert net.evaluate(X, 0.2 * Y, loss="mse", metrics=psnr).metrics["psnr"] == max(history["val_psnr"])


@pytest.mark.parametrize("error", [KeyboardInterrupt, tn.NonFiniteError])
def test_the_best_weights_survive_an_error(backend, error):
    def fail(run):
        if run.epoch == 4:
            run.optimizer.lr = 1e30
            if error is KeyboardInterrupt:
                raise error

    net = plain(backend)
    with pytest.raises(error):
        overfit(net, on_epoch=fail)
    assert net.evaluate(X, 0.2 * Y, loss="mse").loss == min(net.history["val_loss"]) < net.history["val_loss"][-1]


def test_a_second_ctrl_c_loses_no_step():
    net, good = plain(Interrupting(lambda: 2)), plain()
    fit(good, batch_size=50)
    with pytest.raises(KeyboardInterrupt):
        fit(net, batch_size=50)
    assert_same(net, good)


def test_a_finished_run_loads_as_it_ended_and_resumes_from_its_last_epoch(backend, keep):
    net, unbroken = plain(backend), plain(backend)
    assert np.argmin(overfit(net, epochs=4, checkpoint=keep)["val_loss"]) < 3
    assert_same(tn.load(keep.path), net)
    net = plain(backend)
    assert overfit(net, checkpoint=keep) == overfit(unbroken)
    assert_same(net, unbroken)


@pytest.mark.parametrize("place", [(1, 2), (3, 2), (3, 4)])
def test_a_run_that_a_callback_stops_writes_its_checkpoint(place, keep):
    net, rarely = noisy(), tn.Checkpoint(keep.path, every=10)
    fit(net, epochs=4, checkpoint=rarely, on_batch=lambda run: (run.epoch, run.batch) == place and run.stop())
    assert_same(tn.load(keep.path), net)
    epochs = []
    assert fit(noisy(), epochs=4, checkpoint=keep, on_epoch=lambda run: epochs.append(run.epoch)) == fit(
        noisy(), epochs=4
    )
    assert epochs[0] == place[0] + (place[1] == 4)


def scaled(factor):
    return lambda output, target: factor * (output - target) ** 2


def one_changed(array):
    changed = array.copy()
    changed[37, 1] += 0.01
    return changed


def stream(x):
    return lambda: [(x[rows], Y[rows]) for rows in np.array_split(np.random.default_rng().permutation(50), 3)]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"x": one_changed(X)}, "whose data"),
        ({}, {"y": one_changed(Y)}, "whose data"),
        ({"sample_weight": np.ones(50)}, {"sample_weight": np.arange(50)}, "whose data"),
        ({"validation": (X, Y)}, {"validation": (X, -Y)}, "whose validation data"),
        ({"x": [(X, Y)], "y": None}, {"x": [(X, -Y)], "y": None}, "whose data"),
        ({"x": stream(X), "y": None}, {"x": stream(one_changed(X)), "y": None}, "other samples"),
        ({"loss": scaled(1)}, {"loss": scaled(2)}, "another formula for loss"),
        ({"metrics": scaled(1)}, {"metrics": scaled(2)}, "another formula for lambda"),
        ({"metrics": tn.Huber(1)}, {"metrics": tn.Huber(2)}, "another formula for huber"),
        ({}, {"early_stopping": tn.EarlyStopping()}, "early stopping"),
        ({"early_stopping": tn.EarlyStopping(3)}, {"early_stopping": tn.EarlyStopping(4)}, "patience=3"),
    ],
)
def test_whatever_differs_is_refused(first, second, message, keep):
    expected = fit(plain(seed=1), epochs=2, checkpoint=keep, **first)
    before, net = keep.path.read_bytes(), plain()
    with pytest.raises(ValueError, match=message):
        fit(net, epochs=2, checkpoint=keep, **second)
    assert_same(net, plain())
    with pytest.raises(ValueError, match=message):
        fit(net, epochs=3, checkpoint=keep, **second)
    assert keep.path.read_bytes() == before
    assert fit(plain(), epochs=3, checkpoint=keep, **first)["loss"][:2] == expected["loss"]


def test_the_same_values_in_another_form_and_an_augmenting_stream_resume(keep):
    fit(plain(), checkpoint=keep)
    assert fit(plain(), np.asfortranarray(X, np.float64), Y.tolist(), epochs=2, checkpoint=keep).epochs == 2
    keep.path.unlink()
    for epochs in (2, 2, 3):
        augmented = lambda: [(X + np.random.default_rng().random(), Y)]  # noqa: E731
        assert fit(plain(), augmented, None, epochs=epochs, checkpoint=keep).epochs == epochs


def test_a_weighted_stream_resumes_bit_for_bit(keep):
    def batches():
        return [(X[:40], Y[:40], np.ones(40)), (X[40:], Y[40:], np.full(10, 9))]

    net, unbroken = noisy(), noisy()
    fit(noisy(), batches, None, checkpoint=keep)
    assert fit(net, batches, None, epochs=2, checkpoint=keep) == fit(unbroken, batches, None, epochs=2)
    assert_same(net, unbroken)


def test_layers_that_a_callback_unfroze_are_restored_and_other_frozen_layers_refused(keep):
    def script(frozen=0, **options):
        net = plain()
        net.layers[frozen].trainable = False
        fit(net, on_epoch=lambda run: run.epoch == 1 and setattr(net, "trainable", True), **options)
        return net

    script(epochs=2, checkpoint=keep)
    with pytest.raises(ValueError, match="frozen layers"):
        script(1, epochs=3, checkpoint=keep)
    assert_same(script(epochs=3, checkpoint=keep), script(epochs=3))


def as_version_0_1(path):
    """Imitate version 0.1.0, whose model had the latest weights and whose metadata had only two items."""
    file, net = ModelFile(path), tn.load(path)
    assert not any(name.startswith("latest") for name in file.arrays)
    save_model(net, path, arrays=file.arrays, metadata={name: file.metadata[name] for name in ("settings", "first_lr")})


@pytest.mark.parametrize("rule", [tn.EarlyStopping(50), None])
def test_a_checkpoint_of_version_0_1_resumes(rule, keep):
    net, unbroken = noisy(), noisy()
    with pytest.raises(ZeroDivisionError):
        overfit(noisy(), checkpoint=keep, early_stopping=rule, on_epoch=lambda run: 1 / (run.epoch - 5))
    as_version_0_1(keep.path)
    if rule is None:
        with pytest.raises(ValueError, match="did not keep the weights of its best epoch"):
            overfit(net, checkpoint=keep)
    assert overfit(net, checkpoint=keep, early_stopping=rule) == overfit(unbroken, early_stopping=rule)
    assert_same(net, unbroken)


def test_a_model_that_cannot_be_saved_is_refused_before_training(keep):
    class Doubled(tn.Sequential):
        def forward(self, x):
            return 2 * super().forward(x)

    net = Doubled([tn.Dense(3)], 6, seed=0)
    with pytest.raises(TypeError, match="overrides forward"):
        fit(net, checkpoint=keep)
    assert net.history.epochs == 0


def test_a_callback_that_can_reach_the_data_changes_no_bit(backend):
    """Each batch is then read anew, and a short one must still be run on the plan of a full one."""
    x, plain_run, watched = X[:36].copy(), noisy(backend), noisy(backend)
    fit(plain_run, x, Y[:36], batch_size=32, epochs=2)
    fit(watched, x, Y[:36], batch_size=32, epochs=2, on_batch=lambda run: x.sum())
    assert_same(watched, plain_run)
