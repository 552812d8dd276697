"""`fit`: reproducibility, shuffling, divergence, callbacks, Ctrl-C and progress."""

import copy
import gc
import pickle
import re
import signal
import sys
import weakref
from unittest import mock

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import LABELS, Interrupting, X, Y, assert_close, assert_same, fit, noisy, plain, values
from tests.helpers.support import require
from tinynet.backends.numpy import NumpyBackend
from tinynet.training import interrupts


class Counting(NumpyBackend):
    """A back end that counts the programs that it compiles and the data sets that it stages."""

    def __init__(self):
        super().__init__()
        self.compiled = self.staged = 0

    def compile(self, program):
        self.compiled += 1
        return super().compile(program)

    def stage(self, arrays, count):
        self.staged += 1
        return super().stage(arrays, count)


def test_results_depend_on_neither_calls_nor_slices_nor_validation(backend):
    whole, pieces, stepwise = (noisy(backend) for _ in range(3))
    ours = [tn.Adam(0.01, schedule=tn.schedules.Linear(12)) for _ in range(3)]
    expected = fit(whole, optimizer=ours[0], epochs=3)["loss"]
    assert [fit(pieces, optimizer=ours[1], validation=(X, Y))["loss"][0] for _ in range(3)] == expected
    one_step_a_slice = {"on_batch": lambda run: None}
    assert fit(stepwise, optimizer=ours[2], epochs=3, validation=(X, Y), **one_step_a_slice)["loss"] == expected
    assert_same(whole, pieces)
    assert_same(whole, stepwise)


def test_a_model_moves_between_back_ends_in_mid_training(backend):
    stays, moves = noisy(), noisy()
    fit(stays, epochs=3)
    for place in ("numpy", backend, "numpy"):
        fit(moves.to(place))
    assert_close(stays, moves)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_of_a_model_and_its_optimizer_continues_identically(duplicate):
    net, optimizer = noisy("auto"), tn.AdamW(0.01, schedule=tn.schedules.Cosine(20))
    fit(net, optimizer=optimizer, validation=(X, Y))
    twin, its_own = duplicate((net, optimizer))
    assert twin.history == net.history
    assert fit(twin, optimizer=its_own) == fit(net, optimizer=optimizer)
    assert_same(net, twin)


def test_a_trained_model_is_freed_without_a_garbage_collection():
    net = noisy("auto")
    fit(net, validation=(X, Y), early_stopping=tn.EarlyStopping())
    alive = weakref.ref(net)
    gc.disable()
    try:
        del net
        assert alive() is None
    finally:
        gc.enable()


def test_a_clone_starts_afresh():
    net = noisy()
    first = fit(net)
    assert net.clone(0).history == {}
    assert fit(net.clone(0)) == first


def test_each_epoch_takes_every_sample_once_in_a_new_order():
    def orders(seed, **options):
        seen, x = [], np.arange(9)[:, None]
        net = tn.Sequential([tn.Dense(1, weight_init="zeros", bias=False)], 1, seed=seed)
        settings = {"loss": "mae", "optimizer": tn.SGD(0), "batch_size": 1, "epochs": 2}
        fit(net, x, x, on_batch=lambda run: seen.append(run.loss), **settings, **options)
        return seen[:9], seen[9:]

    first, second = orders(0)
    assert sorted(first) == sorted(second) == list(range(9))
    assert second != first != orders(1)[0]
    assert orders(0, shuffle=False) == (sorted(first),) * 2


def test_the_epochs_loss_weights_a_short_batch_by_its_samples():
    net, weights = plain(), np.arange(50.0)
    errors = np.square(net.predict(X) - Y).mean(1)
    assert fit(net, optimizer=tn.SGD(0))["loss"] == pytest.approx([errors.mean()])
    assert fit(net, optimizer=tn.SGD(0), sample_weight=weights)["loss"] == pytest.approx([errors @ weights / 1225])


def test_a_batch_with_nothing_to_count_changes_nothing():
    net = plain()
    labels, loss = np.where(np.arange(50) < 16, -1, LABELS), tn.CrossEntropy(ignore_label=-1)
    history = fit(net, y=labels, loss=loss, shuffle=False, on_batch=lambda run: run.stop())
    assert np.isnan(history["loss"]).all()
    assert_same(net, plain())


def test_a_new_learning_rate_needs_no_new_program():
    backend, optimizer = Counting(), tn.SGD(0.1)
    net = plain(backend)
    fit(net, optimizer=optimizer, epochs=3, validation=(X, Y))
    assert (backend.compiled, backend.staged) == (2, 2)
    before, optimizer.lr = values(net), 0
    fit(net, optimizer=optimizer, batch_size=7, validation=(X, Y))
    assert backend.compiled == 2
    np.testing.assert_array_equal(values(net), before)
    with pytest.raises(AttributeError, match="momentum is fixed"):
        optimizer.momentum = 0.9


def test_a_loss_function_sees_python_values_as_they_are_at_each_fit():
    net, optimizer, scale = plain(Counting()), tn.SGD(0), [1.0]

    def scaled(output, target):
        return scale[0] * abs(output - target)

    first = fit(net, loss=scaled, optimizer=optimizer)["loss"][0]
    fit(net, loss=scaled, optimizer=optimizer)
    assert net.backend.compiled == 1
    scale[0] = 3.0
    assert fit(net, loss=scaled, optimizer=optimizer)["loss"] == pytest.approx([3 * first])


def test_a_loss_function_may_call_another_model():
    net, features = plain(), tn.Sequential([tn.Dense(4), tn.BatchNorm()], 3, seed=1)
    before = values(features)

    def perceptual(output, target):
        return (features(output, training=False) - features(target, training=False)) ** 2

    history = fit(net, loss=perceptual, epochs=3, validation=(X, Y))
    expected = np.square(features.predict(net.predict(X)) - features.predict(Y)).mean()
    assert history["val_loss"][0] > history["val_loss"][-1] == pytest.approx(expected, 1e-5)
    np.testing.assert_array_equal(values(features), before)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (tn.schedules.Linear(6, final=0.2, warmup=2), [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (tn.schedules.Cosine(3), [1, 0.75, 0.25, 0, 0]),
        (tn.schedules.Exponential(2, 0.25), [1, 0.5, 0.25, 0.125]),
        (tn.schedules.Exponential(3, 0.1, staircase=True), [1, 1, 1, 0.1, 0.1, 0.1, 0.01]),
        (lambda step: 1 / (step + 1), [1, 1 / 2, 1 / 3]),
    ],
)
def test_schedules(schedule, factors):
    net = tn.Sequential([tn.Dense(1, weight_init="zeros", bias=False)], 1)
    step = tn.Step(lambda x: -net(x), tn.SGD(1, schedule=schedule), net)
    weights = -step.run(np.ones((len(factors) + 1, 1)), batch_size=1)
    assert np.diff(weights) == pytest.approx(factors, abs=1e-6)


def test_a_schedule_keeps_counting_past_the_integers_of_float32():
    net = tn.Sequential([tn.Dense(1, weight_init="zeros", bias=False)], 1)
    optimizer = tn.SGD(1, schedule=lambda step: step > 2**24 + 3)
    optimizer.scalar(None, "laps").value, optimizer.scalar(None, "steps").value = 15, 2**20 - 2
    tn.Step(lambda x: -net(x), optimizer, net).run(np.ones((20, 1)), batch_size=1)
    assert 10 < net.layers[0].weight.item() < 16


def test_cross_entropy_of_huge_logits(backend):
    net = tn.Sequential([tn.Dense(2, bias=False, activation="softmax")], 1, backend=backend)
    net.layers[0].weight = [[1000], [-1000]]
    assert fit(net, [[1]], [1], loss="cross_entropy", optimizer=tn.SGD(1))["loss"] == [2000]
    assert net.layers[0].weight.tolist() == [[999], [-999]]


def test_a_step_that_is_not_finite_is_not_applied(backend):
    y = Y.copy()
    y[40] = 1e30
    broken, good = noisy(backend), noisy(backend)
    with pytest.raises(tn.NonFiniteError, match="batch 3 of epoch 1, so that step was not applied"):
        fit(broken, y=y, shuffle=False)
    fit(good, X[:32], Y[:32], shuffle=False)
    assert_same(broken, good)
    assert fit(broken) == fit(good)  # This shows that the optimizer and the random state are intact too.


@pytest.mark.parametrize("optimizer", [tn.SGD(1e20), tn.Adam(), tn.Adamax(), tn.Adagrad(), tn.RMSprop()], ids=str)
def test_huge_finite_gradients_leave_finite_weights(optimizer):
    net = tn.Sequential([tn.Dense(1)], 1)
    step = tn.Step(lambda x: tn.ops.tanh(net(x) * 1e-30) * 1e30, optimizer, net)
    step.run(np.full((3, 1), 1e25), batch_size=3)
    assert all(np.isfinite(array).all() for array in optimizer.state(list(net.layers[0].variables.values())).values())
    assert np.isfinite(values(net)).all()


def test_unconnected_weights_stay_zero(backend):
    table, x = tn.ConnectionTable.lenet5(), np.random.default_rng(0).normal(size=(4, 6, 3, 3))
    net = tn.Sequential([tn.Conv2D(16, 3, table=table)], (6, 3, 3), backend=backend)
    unconnected = net.layers[0].weight == 0
    tn.Step(lambda x: net(x) ** 2 + tn.ops.sum(net.layers[0].variables["weight"]), tn.Adam(), net)(x)
    assert unconnected.any()
    np.testing.assert_array_equal(net.layers[0].weight == 0, unconnected)


def test_a_frozen_model_inside_another_keeps_its_weights_and_uses_its_statistics():
    body = tn.Sequential([tn.Dense(4), tn.BatchNorm()], 6, seed=1)
    net = tn.Sequential([body, tn.Dense(3)], 6, seed=0)
    fit(net)
    before, head, body.trainable = values(body), net.layers[1].weight, False
    expected = net.evaluate(X, Y, loss="mse").loss
    assert fit(net, batch_size=50)["loss"] == pytest.approx([expected], 1e-5)
    np.testing.assert_array_equal(values(body), before)
    assert (net.layers[1].weight != head).all()
    body.trainable = True
    fit(net)
    assert (values(body) != before).any()
    net.trainable = False
    with pytest.raises(ValueError, match="nothing to train"):
        fit(net)


def test_several_inputs_and_outputs():
    a, b = tn.Input(6), tn.Input(3)
    hidden = tn.Dense(8, activation="tanh")(a) + tn.Dense(8)(b)
    net = tn.Graph([a, b], [tn.Dense(3)(hidden), tn.Dense(3)(hidden)], seed=0)
    twin, data = copy.deepcopy(net), ([X, Y], [Y, LABELS])
    goals = {"loss": ["mae", "cross_entropy"], "loss_weights": [2, 0.5], "metrics": [[], ["accuracy"]]}
    history = fit(net, *data, optimizer=tn.SGD(0.1), batch_size=50, validation=data, **goals)
    names = ["loss", "loss_0", "loss_1", "accuracy_1"]
    assert list(history) == names + [f"val_{name}" for name in names]
    result = net.evaluate(*data, **goals)
    assert (result.loss, result.outputs[1].accuracy) == (*history["val_loss"], *history["val_accuracy_1"])

    def by_hand(x, y, one_hot):
        first, second = twin(x, y)
        return 2 * tn.ops.mean(abs(first - y)) - 0.5 * tn.ops.sum(one_hot * tn.ops.log_softmax(second))

    assert history["loss"] == pytest.approx([tn.Step(by_hand, tn.SGD(0.1), twin)(X, Y, np.eye(3)[LABELS])])
    assert_close(net, twin)


def test_callbacks_see_the_run_and_can_stop_it():
    batches, epochs = [], []

    def on_batch(run):
        batches.append((run.epoch, run.batch, run.loss))
        if len(batches) == 6:
            run.stop()

    history = fit(plain(), epochs=5, on_batch=on_batch, on_epoch=lambda run: epochs.append(run.loss))
    assert [batch[:2] for batch in batches] == [(1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (2, 2)]
    losses = [batch[2] for batch in batches]
    assert epochs == history["loss"] == pytest.approx([np.dot(losses[:4], [16, 16, 16, 2]) / 50, np.mean(losses[4:])])
    assert fit(plain(), epochs=5, on_epoch=lambda run: run.epoch == 2 and run.stop()).epochs == 2


def test_early_stopping_restores_the_best_epoch():
    net, optimizer = noisy(), tn.Adam(0.03)
    settings = {"optimizer": optimizer, "epochs": 99, "validation": (X, 0.6 * Y)}
    history = fit(net, early_stopping=tn.EarlyStopping(3), **settings)
    best = np.argmin(history["val_loss"])
    assert 0 < best == history.epochs - 4
    assert net.evaluate(X, 0.6 * Y, loss="mse").loss == history["val_loss"][best]
    rule = tn.EarlyStopping(2, monitor="val_accuracy", restore_best=False)
    history = fit(net, metrics="accuracy", early_stopping=rule, **settings)
    assert np.argmax(history["val_accuracy"]) == history.epochs - 3
    assert net.evaluate(X, 0.6 * Y, loss="mse").loss == history["val_loss"][-1]
    assert fit(net, early_stopping=tn.EarlyStopping(2, min_delta=9), **settings).epochs == 3


def test_ctrl_c_waits_for_the_step_and_keeps_the_history():
    net, good = plain(Interrupting(lambda: net.history.epochs == 2)), plain()
    fit(good, epochs=3, batch_size=50)
    with pytest.raises(KeyboardInterrupt):
        fit(net, epochs=10**9, batch_size=50)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert net.history["loss"] == good.history["loss"][:2]
    assert fit(net) == fit(good)


def test_slices_grow_to_the_measured_speed_which_later_runs_reuse():
    class Millisecond(tn.Executable):
        def run(self, data, batch_size=None, order=None):
            clock[0] += len(order) / batch_size / 1000
            return []

    clock, paced = [0.0], interrupts.SlicedExecutable(Millisecond(), clock=lambda: clock[0])
    runs = [[samples // 4 for samples, _ in paced.slices(None, 4, np.arange(800))] for _ in range(2)]
    assert runs == [[1, 80, 80, 39], [80, 80, 40]]


def test_the_history_survives_an_error():
    net = plain()
    with pytest.raises(ZeroDivisionError):
        fit(net, epochs=5, on_epoch=lambda run: 1 / (run.epoch - 2))
    assert net.history.epochs == 2


def test_progress(capsys):
    net = plain("auto")
    fit(net)
    assert capsys.readouterr() == ("", "")
    history = fit(net, epochs=2, validation=(X, Y), progress=True)
    shown = capsys.readouterr().err
    assert f"epoch 2/2: loss {history['loss'][1]:.4g}, val_loss {history['val_loss'][1]:.4g}\n" in shown
    assert f"samples/s, {net.backend.description}" in shown
    assert "\r" not in shown


def test_a_program_without_a_console_trains(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert fit(plain(), progress=True).epochs == 1


def test_progress_in_a_terminal_leaves_room_for_callbacks(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fit(plain(), epochs=3, progress=True, on_epoch=lambda run: print("called", file=sys.stderr))
    assert re.search(r"epoch 3/3: loss.*\r +\rcalled\n.*100%", capsys.readouterr().err, re.DOTALL)


@pytest.mark.parametrize("shell", [None, mock.Mock(["kernel"])], ids=["script", "notebook"])
def test_progress_is_one_output_in_a_notebook_but_not_in_a_script_that_imports_ipython(shell, capsys, monkeypatch):
    ipython = mock.Mock(get_ipython=lambda: shell)
    for name in ("IPython", "IPython.display", "ipykernel"):
        monkeypatch.setitem(sys.modules, name, ipython)
    fit(plain(), epochs=3, validation=(X, Y), progress=True)
    printed, logged = capsys.readouterr()
    assert (printed, ipython.display.call_count, logged.count("\n")) == (("", 1, 0) if shell else ("", 0, 4))
    if shell:
        assert re.match(r"epoch 3/3 100%.*val_loss", ipython.display().update.call_args.args[0]["text/plain"])


def test_a_history_in_a_notebook():
    page = tn.History({"loss": [0.5] * 1000, "<script>": [2.0] * 1000})._repr_html_()
    assert "&lt;script&gt;" in page
    assert page.count("<tr>") == 22


def test_plots():
    require("matplotlib")
    net = plain()
    history = fit(net, y=LABELS, loss="cross_entropy", epochs=2)
    assert list(history.plot().axes[0].lines[0].get_ydata()) == history["loss"]
    figure = net.evaluate(X, LABELS, loss="cross_entropy").plot(["a", "b", "c"])
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["a", "b", "c"]
