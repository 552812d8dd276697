"""Values that change while a model trains: each takes effect, or is refused."""

import copy
import functools
import gc
import itertools
import sys
import types
import weakref
from collections import namedtuple

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import LABELS, X, Y, assert_close, assert_same, fit, plain, values
from tests.training.test_fit import Counting
from tinynet.training.reachable_state import ReachableState

SCALE = 1.0


@pytest.mark.parametrize("callback", ["on_epoch", "on_batch"])
def test_a_number_in_a_loss_follows_a_callback(backend, callback):
    net, beta = plain(backend), [1.0]
    error = np.square(net.predict(X) - Y).mean()

    def anneal(run):
        beta[0] *= 10

    options = {"optimizer": tn.SGD(0), "epochs": 3, "batch_size": 50, "validation": (X, Y), callback: anneal}
    history = fit(net, loss=lambda output, target: beta[0] * (output - target) ** 2, **options)
    assert history["loss"] == pytest.approx(error * np.array([1, 10, 100]), 1e-5)
    late = 10 if callback == "on_batch" else 1
    assert history["val_loss"] == pytest.approx(error * late * np.array([1, 10, 100]), 1e-5)


def test_a_number_that_changes_at_every_step_compiles_once_more():
    net, twin, settings = plain(Counting()), plain(), types.SimpleNamespace(beta=1.0)

    def loss(output, target):
        return settings.beta * (output - target) ** 2

    def anneal(run):
        settings.beta += 1

    def raise_the_rate(run):
        run.optimizer.lr += 0.01

    for _ in range(2):  # the second fit starts from the first value again
        settings.beta = 1.0
        fit(net, loss=loss, optimizer=tn.SGD(0.01), epochs=2, on_batch=anneal)
        fit(twin, optimizer=tn.SGD(0.01), epochs=2, on_batch=raise_the_rate)
        assert_close(net, twin)
    assert net.backend.compiled == 2


def test_a_formula_a_schedule_and_frozen_layers_change_within_an_epoch():
    net, twin, later = plain(), plain(), []

    def switch(run):
        later.append(True)
        run.model.layers[0].trainable = False

    optimizer = tn.SGD(0.1, schedule=lambda step: 0.5 if later else 1.0)
    loss = lambda output, target: abs(output - target) if later else (output - target) ** 2  # noqa: E731
    fit(net, X[:32], Y[:32], loss=loss, optimizer=optimizer, shuffle=False, on_batch=switch)
    fit(twin, X[:16], Y[:16], optimizer=tn.SGD(0.1), shuffle=False)
    twin.layers[0].trainable = False
    fit(twin, X[16:32], Y[16:32], loss="mae", optimizer=tn.SGD(0.05), shuffle=False)
    assert_close(net, twin)


def test_a_value_that_a_users_layer_reads_takes_effect():
    gain = [1.0]

    class Gain(tn.Layer):
        def forward(self, x):
            return gain[0] * x

    net = tn.Sequential([tn.Dense(3), tn.BatchNorm(), tn.Dropout(0.0), Gain()], 6, backend=Counting(), seed=0)
    options = {"y": 0 * Y, "optimizer": tn.SGD(0), "batch_size": 50}
    step = tn.Step(lambda x: net(x) ** 2, tn.SGD(0), net)
    first, compiled = step(X), net.backend.compiled
    fit(net, **options, epochs=2, on_epoch=lambda run: gain.append(gain[0]))
    fit(net, **options)
    assert net.backend.compiled == compiled + 1
    history = fit(net, **options, epochs=2, validation=(X, 0 * Y), on_epoch=lambda run: gain.insert(0, 2.0))
    assert history["loss"] == pytest.approx([first, 4 * first], 1e-5)
    assert history["val_loss"][1] == pytest.approx(np.square(net.predict(X)).mean(), 1e-5)
    assert history["val_loss"][1] > 3 * history["val_loss"][0]
    assert step(X) == pytest.approx(4 * first, 1e-5)


class Settings:
    beta = 1.0

    @property
    def weight(self):
        return self.beta

    def __call__(self, y):
        return self.weight * y


def ways_to_read_a_number(monkeypatch):
    """Yield pairs of a function that scales by a Python value, and a function that sets that value to 3."""
    number, table, array, large = 1.0, {"a": [1.0]}, np.ones(1), np.ones(20_000)
    first, second, third, module = Settings(), Settings(), Settings(), types.ModuleType("config")
    module.beta = 1.0

    def rebind():
        nonlocal number
        number = 3.0

    imported = types.ModuleType("imported_config")
    imported.beta = 1.0
    monkeypatch.setitem(sys.modules, "imported_config", imported)

    def imports_it(y):
        from imported_config import beta

        return beta * y

    yield imports_it, lambda: setattr(imported, "beta", 3.0)
    yield (lambda y: number * y), rebind
    yield (lambda y: SCALE * y), lambda: monkeypatch.setitem(globals(), "SCALE", 3.0)
    yield (lambda y: table["a"][0] * y), lambda: table["a"].insert(0, 3.0)
    yield (lambda y: array * y), lambda: array.fill(3)
    yield (lambda y: large.mean() * y), lambda: large.fill(3)
    yield (lambda y: module.beta * y), lambda: setattr(module, "beta", 3.0)
    yield first, lambda: setattr(first, "beta", 3.0)
    yield functools.partial(Settings.__call__, second), lambda: setattr(second, "beta", 3.0)
    yield (lambda y, name="beta": getattr(third, name) * y), lambda: setattr(third, "beta", 3.0)
    numbers = iter([1.0, 3.0])
    yield (lambda y: next(numbers) * y), lambda: None


def test_a_step_follows_python_values(monkeypatch):
    net = plain()
    for scaled, change in ways_to_read_a_number(monkeypatch):
        step = tn.Step(lambda x, scaled=scaled: scaled(net(x) ** 2), tn.SGD(0), net)
        before = step(X)
        change()
        assert step(X) == pytest.approx(3 * before)


def test_what_a_function_does_not_read_causes_no_trace():
    class Trainer:
        def __init__(self):
            self.net, self.steps, self.beta = plain(), 0, 1.0

        def loss(self, x):
            return self.beta * tn.ops.softplus(self.net(x)) * np.arange(3)

    trainer = Trainer()
    reach = ReachableState(trainer.loss)
    trainer.steps += 1
    fit(trainer.net)
    assert not reach.changed()
    assert not reach.includes([X])


def test_a_step_follows_a_model_whose_name_is_rebound(backend):
    net, target = plain(backend), plain(backend, seed=1)
    step = tn.Step(lambda x: (net(x) - target(x)) ** 2, tn.SGD(0), net)
    assert step(X) > 1e-3
    former, target = weakref.ref(target), copy.deepcopy(net)
    assert step(X) < 1e-12
    gc.collect()
    assert former() is None


def test_a_step_takes_plain_numbers(backend):
    net = plain(backend)
    step, square = tn.Step(lambda beta, x: beta * net(x) ** 2, tn.SGD(0), net), np.square(net.predict(X)).mean()
    for beta in (0.5, 2, np.float32(3), np.array(4.0)):
        assert step(beta, X) == pytest.approx(beta * square, 1e-5)
    assert step.run(5, X, batch_size=25).mean() == pytest.approx(5 * square, 1e-5)
    with pytest.raises(ValueError, match="argument 1"):
        step(np.nan, X)
    with pytest.raises(TypeError, match="samples="):
        step(1.0, 2.0)


@pytest.mark.parametrize("callback", ["on_epoch", "on_batch"])
def test_refilled_arrays_take_effect_in_every_sample(backend, callback):
    net, twin, x, labels = plain(backend), plain(backend), X.copy(), LABELS.tolist()
    options = {"loss": "cross_entropy", "shuffle": False, "batch_size": 25}

    def refill(run):
        x[:], labels[:] = -X, LABELS[::-1].tolist()

    history = fit(net, x[:], labels, epochs=2, validation=(x, labels), **options, **{callback: refill})
    if callback == "on_batch":
        fit(twin, np.r_[X[:25], -X[25:]], np.r_[LABELS[:25], LABELS[::-1][25:]], **options)
    else:
        fit(twin, X, LABELS, **options)
    assert fit(twin, x, labels, validation=(x, labels), **options)["val_loss"] == history["val_loss"][1:]
    assert_same(net, twin)


def test_refilled_arrays_are_checked_and_others_are_not_read_again():
    labels, net, seen = LABELS.copy(), plain(Counting()), []
    fit(net, epochs=3, on_epoch=lambda run: seen.append(run.loss))
    assert net.backend.staged == 1
    with pytest.raises(ValueError, match="sample 0 of y"):
        fit(net, y=labels, loss="cross_entropy", epochs=2, on_epoch=lambda run: labels.fill(7))


@pytest.mark.parametrize(
    "schedule", [tn.schedules.Cosine(8), tn.schedules.Linear(8), lambda step: tn.ops.maximum(1 - step / 8, 0.0)]
)
def test_epochs_after_a_schedule_has_reached_zero_are_refused(schedule, tmp_path):
    net, optimizer, keep = plain(), tn.SGD(0.1, schedule=schedule), tn.Checkpoint(tmp_path / "run", resume=True)
    with pytest.raises(ValueError, match="zero for all of epoch 3"):
        fit(net, optimizer=optimizer, epochs=3)
    with pytest.raises(ValueError, match="zero for all of epoch 3"):
        fit(plain(), lambda: [(X, Y)] * 4, None, optimizer=tn.SGD(0.1, schedule=schedule), epochs=9)
    assert_same(net, plain())
    fit(net, optimizer=optimizer, epochs=2, checkpoint=keep)
    with pytest.raises(ValueError, match="has taken 8"):
        fit(net, optimizer=optimizer)
    fresh = plain()
    with pytest.raises(ValueError, match="has taken 8"):
        fit(fresh, optimizer=tn.SGD(0.1, schedule=schedule), epochs=3, checkpoint=keep)
    assert_same(fresh, plain())
    assert fit(fresh, optimizer=tn.SGD(0.1, schedule=schedule), epochs=2, checkpoint=keep).epochs == 2


def test_a_schedule_that_starts_at_zero_and_rises_is_accepted():
    net = plain()
    fit(net, optimizer=tn.SGD(0.1, schedule=lambda step: step > 5), epochs=2, early_stopping=tn.EarlyStopping())
    assert (values(net) != values(plain())).all()


@pytest.mark.parametrize("size", [1e-3, 1.0, 1e18, 2e19, 1e30, 3e38])
def test_a_norm_that_overflows_still_clips(backend, size):
    net = tn.Sequential([tn.Dense(1, bias=False, weight_init="zeros")], 2, backend=backend)
    tn.Step(net, tn.SGD(1, clip_norm=0.5), net)([[0.6 * size, 0.8 * size]])
    np.testing.assert_allclose(net.layers[0].weight, -min(size, 0.5) * np.array([[0.6, 0.8]]), rtol=1e-5)


def test_a_loaders_length_is_its_epoch():
    shuffles = []

    class Indexed:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return X[index::3], Y[index::3]

    class Endless(Indexed):
        def __iter__(self):
            return (self[index % 3] for index in itertools.count())

    class Shuffling(Indexed):
        def __iter__(self):
            yield from map(self.__getitem__, range(3))
            shuffles.append(True)

    class OwnIterator(Indexed):
        batches = iter(Endless())

        def __iter__(self):
            return self

        def __next__(self):
            return next(self.batches)

    batches = list(Shuffling())
    expected = fit(plain(), batches, None, epochs=2, validation=batches)
    for loader in (Indexed(), Endless(), Shuffling(), OwnIterator()):
        assert fit(plain(), loader, None, epochs=2, validation=loader) == expected
    assert len(shuffles) == 5
    with pytest.raises(ValueError, match="item 1 of the stream is a single sample"):
        fit(plain(), list(zip(X, Y, strict=True)), None)


def test_a_new_optimizer_starts_afresh_and_the_earlier_one_continues(backend):
    net, twin = plain(backend), plain(backend)
    first, twin_optimizer = (tn.Adam(0.01, schedule=tn.schedules.Cosine(20)) for _ in range(2))
    step = tn.Step(lambda x: net(x) ** 2, first, net)
    step(X), tn.Step(lambda x: twin(x) ** 2, twin_optimizer, twin)(X)
    fit(net, optimizer=first), fit(twin, optimizer=twin_optimizer)
    fit(net, optimizer=tn.Adam(0.02, schedule=tn.schedules.Cosine(20)))
    twin, twin_optimizer = copy.deepcopy((twin, twin_optimizer))  # A copy has no plans to inherit.
    fit(twin, optimizer=tn.Adam(0.02, schedule=tn.schedules.Cosine(20)))
    assert step(X) == tn.Step(lambda x: twin(x) ** 2, twin_optimizer, twin)(X)
    assert fit(net, optimizer=first) == fit(twin, optimizer=twin_optimizer)
    assert_same(net, twin)


def test_new_optimizers_reuse_the_plan_and_dead_ones_are_freed():
    net = plain(Counting())
    for lr in (0.1, 0.01, 0.001):
        fit(net, optimizer=tn.Adam(lr))
    assert net.backend.compiled == 1
    optimizer = tn.RMSprop()
    fit(net, optimizer=optimizer)
    held = [weakref.ref(item) for item in (optimizer, *optimizer.storage.slots.values())]
    del optimizer
    fit(net, optimizer=tn.SGD())
    assert not any(item() for item in held)


def test_a_number_of_a_users_optimizer_is_fixed_once_in_use():
    class Damped(tn.Optimizer):
        damping = 0.5

        def step(self, parameter, gradient, lr, updates):
            return parameter - self.damping * lr * gradient

    optimizer = Damped()
    fit(plain(), optimizer=optimizer)
    with pytest.raises(AttributeError, match="damping is fixed"):
        optimizer.damping = 1.0


def test_predict_and_files_follow_a_value_that_a_layer_reads(tmp_path):
    gain = [1.0]

    class Scaled(tn.Layer):
        def forward(self, x):
            return x * gain[0]

    net, x = tn.Sequential([Scaled()], 2), np.ones((1, 2), np.float32)
    for gain[0] in (1.0, 3.0, 1.0, 2.0):
        assert net.predict(x)[0, 0] == gain[0]
    gain[0] = 5.0
    net.save(tmp_path / "model.safetensors")
    assert tn.load(tmp_path / "model.safetensors").predict(x)[0, 0] == 5
    assert [y[0, 0] for y in net.layer_outputs(x).values()] == [5]


def test_a_named_tuple_of_settings_is_watched_and_not_traced_at_every_step():
    settings = namedtuple("Settings", "scale extras")(2.0, {"shift": 1.0})
    reach = ReachableState(lambda x: x * settings.scale + settings.extras["shift"])
    assert not reach.changed()
    settings.extras["shift"] = 3.0
    assert reach.changed()
