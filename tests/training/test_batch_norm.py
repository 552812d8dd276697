"""Running statistics under short batches and shared layers, and batches that have no statistics."""

import copy

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import X, Y, assert_same, fit, noisy

COLUMN = X[:11, :1] + 3


def moved(batches, full):
    """Return the running mean and variance after these batches."""
    mean, variance = 0.0, 1.0
    for batch in batches:
        momentum = 0.1 * len(batch) / full
        mean += momentum * (batch.mean() - mean)
        variance += momentum * (batch.var(ddof=1) - variance) if len(batch) > 1 else 0
    return pytest.approx((mean, variance), 1e-5)


def statistics(norm):
    return norm.running_mean.item(), norm.running_var.item()


WAYS = {
    "arrays": lambda net, x, parts: fit(net, x, x, batch_size=4, shuffle=False),
    "stream": lambda net, x, parts: fit(net, lambda: ((part, part) for part in parts), None),
    "run": lambda net, x, parts: tn.Step(net, tn.SGD(), net).run(x, batch_size=4),
    "steps": lambda net, x, parts: list(map(tn.Step(net, tn.SGD(), net), parts)),
}


def check_short_batch(way, count, backend):
    net, x = tn.Sequential([tn.BatchNorm()], 1, backend=backend), COLUMN[:count]
    parts = np.split(x, [4, 8])
    WAYS[way](net, x, parts)
    assert statistics(net.layers[0]) == moved(parts, 4)


@pytest.mark.parametrize("count", [9, 11])
def test_a_short_batch_moves_the_statistics_by_its_size(count, backend):
    check_short_batch("arrays", count, backend)


@pytest.mark.parametrize("way", ["stream", "run", "steps"])
def test_a_short_batch_in_other_ways_of_training(way):
    check_short_batch(way, 9, "auto")


@pytest.mark.parametrize(
    "train",
    [
        lambda net: fit(net, batch_size=1),
        lambda net: fit(net, X[:1], Y[:1]),
        lambda net: fit(net, [(X[:1], Y[:1])] * 3, None),
        lambda net: fit(net, lambda: iter(lambda: (X[:1], Y[:1]), None), None),  # An endless stream.
        lambda net: tn.Step(net, tn.SGD(), net)(X[:1]),
        lambda net: tn.Step(net, tn.SGD(), net).run(X, batch_size=1),
    ],
)
def test_one_value_per_channel_in_every_batch_is_refused(train):
    net = noisy()
    with pytest.raises(ValueError, match="one value a channel"):
        train(net)
    assert_same(net, noisy())


def test_single_samples_are_accepted_for_images_and_frozen_layers():
    image = tn.Sequential([tn.BatchNorm()], (1, 11))
    fit(image, COLUMN.T[None], COLUMN.T[None], batch_size=1)
    assert statistics(image.layers[0]) == moved([COLUMN], 11)
    net = noisy()
    net.layers[1].trainable = False
    fit(net, batch_size=1)
    assert (net.layers[0].weight != noisy().layers[0].weight).any()


def test_a_stream_may_begin_with_single_samples_in_one_buffer():
    def batches():
        buffer = np.empty((4, 1), np.float32)
        for part in parts:
            buffer[: len(part)] = part
            yield buffer[: len(part)], part

    net, parts = tn.Sequential([tn.BatchNorm()], 1), np.split(COLUMN[:9], [1, 2, 6])
    fit(net, batches, None)
    assert statistics(net.layers[0]) == moved(parts, 4)


def shared(backend="numpy"):
    """The later call comes first in the graph."""
    given, norm = tn.Input(1), tn.BatchNorm()
    inner = tn.Sequential([norm], 1)
    first, second = norm(given), inner(given + 10)
    return tn.Graph(given, second + first, backend=backend)


def assert_in_call_order(net):
    fit(net, COLUMN, COLUMN)
    (norm,) = (layer for layer in net.layers if isinstance(layer, tn.BatchNorm))
    assert statistics(norm) == moved([COLUMN, COLUMN + 10], 11)


def test_a_shared_layer_updates_its_statistics_in_the_order_of_its_calls(backend):
    assert_in_call_order(shared(backend))


def test_the_order_of_calls_survives_copying_and_saving(tmp_path):
    shared().save(tmp_path / "model")
    assert_in_call_order(tn.load(tmp_path / "model"))
    assert_in_call_order(copy.deepcopy(shared()))


def test_a_step_follows_the_order_of_its_calls():
    net = tn.Sequential([tn.BatchNorm()], 1)

    def loss(x):
        first, second = net(x), net(x + 10)
        return second * first

    tn.Step(loss, tn.SGD(), net)(COLUMN)
    assert statistics(net.layers[0]) == moved([COLUMN, COLUMN + 10], 11)
