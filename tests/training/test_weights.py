"""Class and sample weights: they hold at every batch size, and data in which nothing counts is refused."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import LABELS, X, Y, assert_same, fit, plain

ONES, RARE = np.ones((16, 1)), (np.arange(16) == 5).astype(int)
WEIGHTS = np.where(RARE, 15.0, 1.0)  # their mean is 15/8


def constant(backend, units=1):
    """Return a model whose output is 0 for every sample."""
    return tn.Sequential([tn.Dense(units, weight_init="zeros", bias=False)], 1, backend=backend)


def gradients(net, x=ONES, y=RARE, **options):
    """Return each step's gradient of the last output's weight, which is reset to zero after every step."""
    layer, found = net.layers[0], []

    def record(run):
        found.append(-layer.weight[-1, 0])
        layer.weight = np.zeros_like(layer.weight)

    net.fit(x, y, optimizer=tn.SGD(1), shuffle=False, progress=False, on_batch=record, **options)
    return found


@pytest.mark.parametrize(
    ("units", "options", "expected"),
    [
        (1, {"loss": tn.BinaryCrossEntropy(class_weight="balanced")}, [4 / 15, -4 / 5, 4 / 15, 4 / 15]),
        (2, {"loss": tn.CrossEntropy(class_weight="balanced")}, [4 / 15, -4 / 5, 4 / 15, 4 / 15]),
        (1, {"loss": "mse", "sample_weight": WEIGHTS * 1000}, [0, -4, 0, 0]),
    ],
    ids=["binary", "classes", "samples"],
)
def test_the_steps_of_an_epoch_average_to_the_gradient_of_the_whole_set(units, options, expected, backend):
    net = constant(backend, units)
    assert gradients(net, batch_size=4, **options) == pytest.approx(expected, abs=1e-6)
    assert gradients(net.to("numpy"), batch_size=16, **options) == pytest.approx([np.mean(expected)], abs=1e-6)


def batches():
    return ((ONES[i : i + 4], RARE[i : i + 4], WEIGHTS[i : i + 4]) for i in range(0, 16, 4))


def test_a_list_of_batches_is_weighed_as_a_whole():
    assert gradients(constant("auto"), list(batches()), None, loss="mse") == pytest.approx([0, -4, 0, 0])


def test_another_stream_is_weighed_by_all_its_batches_so_far_across_fits():
    net, means = constant("auto"), [22 / 8, 52 / 24, 82 / 40]  # up to the rare batch of each epoch
    found = gradients(net, batches, None, loss="mse", epochs=2) + gradients(net, batches, None, loss="mse")
    assert found[1::4] == pytest.approx([-7.5 / mean for mean in means])
    assert gradients(net, lambda: batches(), None, loss="mse")[1] == pytest.approx(-7.5 / means[0])


def test_a_large_set_is_weighed_in_parts():
    """Samples this large are weighed two at a time. The only one with a weight is in the last part."""
    size = 2**17
    net = tn.Sequential([tn.ScaleShift()], (1, size), backend="numpy")
    x, weights = np.zeros((5, 1, size), np.float32), np.zeros((5, size), np.float32)
    weights[4] = 7
    net.fit(x, x + 1, loss="mse", optimizer=tn.SGD(0.25), sample_weight=weights, progress=False)
    assert net.predict(x[:1, :, :1]).item() == pytest.approx(0.25 * 2, rel=1e-4)


def test_a_batch_without_weights_has_weights_of_one():
    mixed = [batch if batch[1].any() else batch[:2] for batch in batches()]
    nets = plain_net, weighted_net = constant("auto"), constant("auto")
    expected = fit(weighted_net, list(batches()), None, optimizer=tn.SGD(0.1))["loss"]
    assert fit(plain_net, mixed, None, optimizer=tn.SGD(0.1))["loss"] == pytest.approx(expected)
    assert_same(*nets)


def test_weights_that_a_callback_refills_are_weighed_again():
    weights = WEIGHTS.copy()
    options = {"loss": "mse", "batch_size": 4, "sample_weight": weights, "epochs": 2}
    found = gradients(constant("auto"), on_epoch=lambda run: weights.fill(7), **options)
    assert found[1::4] == pytest.approx([-4, -0.5])


@pytest.mark.parametrize(
    ("loss", "y"), [(tn.BinaryCrossEntropy, [[0.1]]), (tn.CrossEntropy, [[0.9, 0.1]])], ids=["binary", "classes"]
)
def test_class_weights_apply_to_each_part_of_a_soft_target(loss, y):
    net = constant("auto", len(y[0]))
    assert gradients(net, [[1]], y, loss=loss(class_weight=[1, 3])) == pytest.approx([0.5 - 0.3 / 1.2])


def test_targets_of_zeros_are_left_out_like_ignored_labels():
    labels, net = np.where(np.arange(50) % 3, LABELS, 3), plain("auto")
    expected = net.evaluate(X, labels, loss=tn.CrossEntropy(ignore_label=3))
    found = net.evaluate(X, np.eye(4, 3)[labels], loss="cross_entropy")
    assert (found.loss, found.metrics) == (pytest.approx(expected.loss), expected.metrics)


@pytest.mark.parametrize(
    "data",
    [(X, np.full(50, 9)), (X, LABELS, np.zeros(50)), (X, np.zeros((50, 3))), (X, np.zeros(50))],
    ids=["ignored", "sample weights", "unlabelled", "class weights"],
)
def test_data_in_which_nothing_counts_is_refused(data):
    net, loss = plain(), tn.CrossEntropy(ignore_label=9, class_weight=[0, 1, 1])
    arrays = dict(zip(("x", "y", "sample_weight"), data, strict=False))
    for options in (arrays, {"x": [data], "y": None}, {"y": LABELS, "validation": data}):
        with pytest.raises(ValueError, match=r"nothing in (the data|validation) counts"):
            fit(net, loss=loss, **options)
    assert_same(net, plain())
    with pytest.raises(ValueError, match="nothing in the data counts"):
        net.evaluate(**arrays, loss=loss)
    with pytest.raises(ValueError, match="nothing in epoch 1 counts"):
        fit(net, lambda: [data], None, loss=loss)


def test_an_output_without_labels_may_be_switched_off():
    net = tn.Graph(x := tn.Input(6), [tn.Dense(3)(x), tn.Dense(3)(x)], seed=0)
    history = fit(net, y=[Y, np.full(50, -1)], loss=["mse", tn.CrossEntropy(ignore_label=-1)], loss_weights=[1, 0])
    assert history["loss"] == history["loss_0"]
    assert np.isnan(history["loss_1"]).all()
