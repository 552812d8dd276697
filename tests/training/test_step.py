"""`Step`: training steps with a loss function that the user writes."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import X, Y, assert_close, assert_same, fit, noisy, plain, values


def squared_error(net, optimizer):
    return tn.Step(lambda x, y: (net(x) - y) ** 2, optimizer, update=[net])


def test_single_calls_and_run_and_fit_take_the_same_steps(backend):
    called, run, fitted = (noisy(backend) for _ in range(3))
    step = squared_error(called, tn.Adam())
    losses = [step(X[i : i + 16], Y[i : i + 16]) for i in range(0, 48, 16)]
    order, many = np.arange(50)[::-1], squared_error(run, tn.Adam())
    assert many.run(X[::-1], Y[::-1], batch_size=16, order=order[:48]).tolist() == losses
    assert_same(called, run)
    # A call plans for its own two samples, and a run for a whole batch, so these two may round differently.
    assert many.run(X[::-1], Y[::-1], batch_size=16, order=order[48:]) == pytest.approx(
        [step(X[48:], Y[48:])], rel=1e-6
    )
    assert_close(called, run)
    fit(fitted, shuffle=False)
    assert_close(called, fitted)


def test_it_traces_once_for_each_shape_and_returns_extra_values():
    net, traced = tn.Sequential([tn.Conv1D(2, 1)], (1, 4)), []

    def loss(x):
        traced.append(x.shape)
        return net(x) ** 2, net(x), tn.ops.mean(x, batch=True), tn.ops.sum(x, axis=0, batch=True)

    step, x = tn.Step(loss, tn.SGD(0.1), net), X[:, None]
    expected = net.predict(x)
    value, output, mean, sums = step(x)
    np.testing.assert_allclose(output, expected, atol=1e-6)
    np.testing.assert_allclose(sums, X.sum(0), atol=1e-5)
    assert (value, mean) == pytest.approx((np.square(expected).mean(), X.mean()), 1e-5)
    assert [y.shape for y in step.run(x, batch_size=20)] == [(3,), (50, 2, 6), (3,), (3, 6)]
    step(x[:7, :, :3])
    assert traced == [(1, 6), (1, 3)]


def test_random_numbers_are_new_at_each_replay_and_in_each_step(backend):
    first, second = plain(backend), noisy(backend)  # Both have the same seed.

    def step_of(net):
        def loss():
            z = tn.ops.normal((6,))
            return net(z) ** 2, z

        return tn.Step(loss, tn.Adam(), net)

    steps = step_of(first), step_of(first), step_of(second)
    draws = [step(samples=4)[1] for step in steps * 2] + [steps[0].run(samples=12, batch_size=4)[1]]
    assert len(np.unique(np.concatenate(draws))) == 36 * 6


def test_gradients_flow_through_a_model_that_is_not_updated():
    maker, judge = tn.Sequential([tn.Dense(6)], 6, seed=0), noisy()
    before = values(judge)
    losses = tn.Step(lambda x, y: (judge(maker(x)) - y) ** 2, tn.Adam(0.05), [maker]).run(
        X, Y, batch_size=50, order=np.tile(np.arange(50), 30)
    )
    assert losses[-5:].mean() < 0.7 * losses[0]
    np.testing.assert_array_equal(values(judge), before)


def test_freezing_and_moving_take_effect_at_the_next_call():
    net = plain()
    step = squared_error(net, tn.SGD(0.1))
    for trainable, place in [(True, "numpy"), (False, "numpy"), (True, "numpy"), (False, "auto")]:
        before, net.to(place).layers[0].trainable = net.layers[0].weight, trainable
        step(X, Y)
        assert (net.layers[0].weight != before).any() == trainable


def test_errors():
    net = plain()
    step = squared_error(net, tn.Adam())
    for call, message in [
        (lambda: step(X, Y[:3]), "different numbers of rows"),
        (lambda: step(X, Y * np.nan), "sample 0 of argument 2"),
        (lambda: step(X, Y * 1e30), "not finite at batch 1"),
        (lambda: step(X[:0], Y[:0]), "number of samples"),
        (lambda: step(), "samples="),
        (lambda: step.run(X, Y, batch_size=2, order=[0, 50]), "from 0 to 49"),
        (lambda: tn.Step(lambda x: 1.0, tn.Adam(), net)(X), "must be symbolic tensors"),
        (lambda: tn.Step(plain(), tn.Adam(), net)(X), "nothing to train"),
        (lambda: tn.Step(net, tn.Adam(), []), "at least one model"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert_same(net, plain())


def test_a_built_in_loss_finds_the_logits_within_a_step():
    net = tn.Sequential([tn.Dense(3, activation="sigmoid")], 4, seed=0)
    x, y = np.random.default_rng(0).random((8, 4)), np.random.default_rng(1).random((8, 3))
    step = tn.Step(lambda a, b: tn.BinaryCrossEntropy().terms(net(a), b), tn.SGD(0.0), update=[net])
    assert step(x, y) == pytest.approx(net.evaluate(x, y, loss="binary_cross_entropy").loss)


def test_an_order_that_repeats_rows_may_fill_batches_larger_than_the_data(backend):
    def losses(x, **options):
        net = plain(backend)
        return tn.Step(lambda x: net(x) ** 2, tn.SGD(0.1), net).run(x, batch_size=8, **options)

    order = np.arange(24) % 5
    np.testing.assert_allclose(losses(X[:5], order=order), losses(X[order]), rtol=1e-6)
