"""Schedules that follow `fit`, the weight average, and rates and decay for some layers."""

import copy
import pickle

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import X, Y, assert_close, assert_same, fit, noisy, plain, values
from tests.helpers.support import require

torch = require("torch")


def torch_rates(make_scheduler, arguments):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    scheduler, rates = make_scheduler(optimizer), []
    for argument in arguments:
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(*argument)
    return rates


def test_one_cycle_has_pytorchs_rates_in_the_history():
    history = fit(plain(), batch_size=50, epochs=12, optimizer=tn.SGD(0.1, schedule=tn.schedules.OneCycle()))
    expected = torch_rates(lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 12), [()] * 12)
    np.testing.assert_allclose(history["lr"], expected, rtol=1e-5)


def test_a_schedule_without_steps_spans_each_fit():
    net, twin, optimizer = plain(), plain(), tn.SGD(0.1, schedule=tn.schedules.Cosine(warmup=0.25))
    for epochs in (2, 3):
        fit(net, epochs=epochs, optimizer=optimizer)
        fit(twin, epochs=epochs, optimizer=tn.SGD(0.1, schedule=tn.schedules.Cosine(4 * epochs, warmup=epochs)))
    assert_close(net, twin, 1e-6)


def test_plateau_has_pytorchs_rates_across_fits():
    scores = [5, 4, 4, 4.5, 3.9999, 3, 3, 3, 3, 3, 3, 3]
    schedule = tn.schedules.Plateau(0.5, 1, monitor="score", maximize=False, min_lr=0.02)
    net, optimizer, remaining, rates = plain(), tn.SGD(0.1, schedule=schedule), iter(scores), []
    for epochs in (3, 9):
        rates += fit(net, epochs=epochs, optimizer=optimizer, on_epoch=lambda run: run.record(score=next(remaining)))[
            "lr"
        ]
    expected = torch_rates(
        lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, min_lr=0.02),
        zip(scores),
    )
    np.testing.assert_allclose(rates, expected, rtol=1e-6)


def test_the_model_validates_and_ends_on_the_average():
    net, twin, trajectory = noisy(), noisy(), []
    fit(twin, epochs=2, optimizer=tn.SGD(0.1), on_batch=lambda run: trajectory.append(values(twin)))
    history = fit(net, epochs=2, optimizer=tn.SGD(0.1, ema_decay=0.8), validation=(X, Y))
    np.testing.assert_allclose(values(net), np.average(trajectory, 0, 0.8 ** np.arange(8)[::-1]), atol=1e-5)
    assert history["loss"] == pytest.approx(twin.history["loss"], rel=1e-5)
    assert history["val_loss"][-1] == pytest.approx(net.evaluate(X, Y, loss="mse").loss)


def test_the_average_continues_in_a_copy_and_keeps_assigned_and_frozen_weights():
    net, twin, optimizer = noisy(), noisy(), tn.Adam(0.1, ema_decay=0.9)
    fit(twin, epochs=2, optimizer=copy.deepcopy(optimizer))
    fit(net, optimizer=optimizer)
    net, optimizer = pickle.loads(pickle.dumps((net, optimizer)))
    fit(net, optimizer=optimizer)
    assert_same(net, twin)
    net.layers[0].trainable, net.layers[-1].bias, optimizer.lr = False, [7, 8, 9], 0
    fit(net, optimizer=optimizer)
    np.testing.assert_array_equal(net.layers[0].weight, twin.layers[0].weight)
    assert net.layers[-1].bias.tolist() == [7, 8, 9]


def test_rates_and_decay_of_single_layers_match_parameter_groups():
    body = tn.Sequential(
        [tn.Dense(4, name="a"), tn.LayerNorm(name="norm"), tn.Dense(4, name="b")], 6, name="body", seed=0
    )
    net = tn.Sequential([body, tn.Dense(3, name="head")], 6, backend="numpy", seed=0)
    nn = torch.nn
    twin = nn.Sequential(nn.Linear(6, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 3))
    net.load_weights(twin.state_dict())
    groups = [
        {"params": [parameter], "lr": 0.1 * factor, "weight_decay": 0.5 * (parameter.ndim > 1)}
        for layer, factor in zip(twin, (0.1, 0.1, 0.5, 1), strict=True)
        for parameter in layer.parameters()
    ]
    theirs = torch.optim.AdamW(groups)
    for _ in range(3):
        theirs.zero_grad()
        nn.functional.mse_loss(twin(torch.tensor(X)), torch.tensor(Y)).backward()
        theirs.step()
    optimizer = tn.AdamW(0.1, weight_decay=0.5, weight_decay_on="weights", lr_factors={"body.b": 0.5, "body": 0.1})
    fit(net, epochs=3, batch_size=50, optimizer=optimizer)
    for ours, expected in zip(net.weights.values(), twin.state_dict().values(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)


@pytest.mark.parametrize("schedule", [tn.schedules.OneCycle(), tn.schedules.Plateau(0.5, 0, threshold=0.5)], ids=type)
def test_a_run_resumes_exactly_and_refuses_other_settings(schedule, tmp_path):
    def run(epochs=4, ema_decay=0.9, validation=0.2, **options):
        optimizer = tn.Adam(0.05, schedule=schedule, ema_decay=ema_decay, lr_factors={"dense_1": 0.5})
        fit(net := noisy(), epochs=epochs, optimizer=optimizer, validation=validation, **options)
        return net

    checkpoint = tn.Checkpoint(tmp_path / "run", resume=True)
    run(checkpoint=checkpoint, on_batch=lambda run: run.epoch == 3 and run.stop())
    changes = [{"ema_decay": None}, {"validation": 0.3}] + [{"epochs": 5}] * isinstance(schedule, tn.schedules.OneCycle)
    for change in changes:
        with pytest.raises(ValueError, match="holds another run"):
            run(checkpoint=checkpoint, **change)
    resumed, unbroken = run(checkpoint=checkpoint), run()
    assert_same(resumed, unbroken)
    assert_same(tn.load(tmp_path / "run"), unbroken)
    assert resumed.history == unbroken.history


@pytest.mark.parametrize(
    ("message", "attempt"),
    [
        ("no layer 'dense_9'", lambda net: fit(net, optimizer=tn.SGD(lr_factors={"dense_9": 2}))),
        ("no length", lambda net: fit(net, iter([(X, Y)]), None, optimizer=tn.SGD(schedule=tn.schedules.Linear()))),
        ("includes the warm-up", lambda net: fit(net, optimizer=tn.SGD(schedule=tn.schedules.Linear(warmup=9)))),
        ("follows the epochs", lambda net: tn.Step(net, tn.SGD(schedule=tn.schedules.Cosine()), net)),
        ("follows the epochs", lambda net: tn.Step(net, tn.SGD(schedule=tn.schedules.Plateau()), net)),
        ("copy_from", lambda net: tn.Step(net, tn.SGD(ema_decay=0.9), net)),
    ],
)
def test_refusals(message, attempt):
    with pytest.raises(ValueError, match=message):
        attempt(plain())
