"""Accuracy and IoU whatever the loss, and targets that are narrower than the output."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import LABELS, X, Y, fit
from tinynet import ops

SCORES, BITS, ONE_HOT = X[:, :3], X[:, :3] + X[:, 3:] > 0, np.eye(3)[LABELS]


def passing(activation=None, shape=3, backend="numpy"):
    """Return a model that only applies the activation to its input."""
    return tn.Sequential([tn.Activation(activation) if activation else tn.ScaleShift()], shape, backend=backend)


def logistic(o, t):
    return ops.softplus(o) - o * t


def dice(p, t):
    return 1 - 2 * ops.sum(p * t) / ops.sum(p + t)


def focal(o, label):
    return -ops.sum(ops.equal(label, np.arange(3)) * (1 - ops.softmax(o)) ** 2 * ops.log_softmax(o))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("activation", "loss", "low", "threshold"),
    [
        (None, "binary_cross_entropy", 0, 0),
        (None, logistic, 0, 0),
        (None, lambda o, t: ops.maximum(o, 0) - o * t + ops.log1p(ops.exp(-abs(o))), 0, 0),
        (None, lambda o, t: dice(ops.sigmoid(o), t), 0, 0),
        (None, lambda o, t: ops.relu(1 - o * t), -1, 0),
        (None, lambda o, t: ops.relu(1 - o * (2 * t - 1)), 0, 0),
        (None, lambda o, t: ops.softplus(o * (1 - 2 * t)), 0, 0),
        ("relu", lambda o, t: -ops.sum(o * t) / ops.maximum(ops.sum(o + t), 1), 0, 0.5),
        (None, "mse", 0, 0.5),
        (None, lambda o, t: abs(t - o), 0, 0.5),
        ("tanh", "mse", -1, 0),
        ("sigmoid", "mse", 0, 0),
        ("sigmoid", dice, 0, 0),
        ("sigmoid", lambda p, t: -t * ops.log(p) - (1 - t) * ops.log(1 - p), 0, 0),
    ],
)
def test_binary_accuracy_does_not_depend_on_how_the_loss_is_written(activation, loss, low, threshold, channels):
    x, bits = SCORES[:, :channels], BITS[:, :channels]
    result = passing(activation, channels).evaluate(x, np.where(bits, 1, low), loss=loss, metrics=["accuracy"])
    assert result.accuracy == pytest.approx(((x > threshold) == bits).mean())


def test_a_binary_formula_scores_one_hot_targets_as_the_built_in_loss_does(backend):
    net, expected = passing(backend=backend), ((SCORES > 0) == ONE_HOT).mean()
    for loss in ("binary_cross_entropy", logistic):
        assert net.evaluate(SCORES, ONE_HOT, loss=loss, metrics=["accuracy"]).accuracy == pytest.approx(expected)


@pytest.mark.parametrize(
    ("activation", "loss", "y"),
    [
        (None, focal, LABELS),
        (None, lambda o, t: ops.log(ops.sum(ops.exp(o))) - ops.sum(o * t), ONE_HOT),
        ("softmax", dice, ONE_HOT),
        ("sigmoid", "mse", ONE_HOT),
        ("tanh", "mse", ONE_HOT * 1.6 - 0.8),
    ],
)
def test_the_largest_channel_is_the_class_whatever_the_loss(activation, loss, y):
    result = passing(activation).evaluate(SCORES, y, loss=loss, metrics=["accuracy"])
    assert result.accuracy == pytest.approx((SCORES.argmax(1) == LABELS).mean())


@pytest.mark.parametrize(
    ("loss", "y", "weights"),
    [
        (dice, [[[1, 0, 0, 0], [0, 1, 0, 0]]], None),
        (lambda p, t: -p * ops.equal(t, [[0], [1]]), [[0, 1, 255, -1]], None),
        ("cross_entropy", [[0, 1, 0, 0]], [[1, 3, 0, 0]]),
    ],
    ids=["zeros", "void labels", "no weight"],
)
def test_unlabelled_pixels_are_left_out(loss, y, weights, backend):
    net, x = passing("softmax", (2, 4), backend), [[[9, 0, 0, 0], [0, 9, 9, 9]]]
    result = net.evaluate(x, y, loss=loss, sample_weight=weights, metrics=["accuracy", "iou"])
    assert result.metrics == {"accuracy": 1, "iou": 1}
    assert result.confusion.tolist() == [[1, 0], [0, 1]]


def test_weights_of_zero_leave_samples_out_of_any_metric():
    result = passing().evaluate(SCORES, Y, loss="mse", metrics=["mae"], sample_weight=LABELS)
    assert result.metrics["mae"] == pytest.approx(abs(SCORES - Y)[LABELS > 0].mean())


@pytest.mark.parametrize(
    ("channels", "y", "loss", "metric", "message"),
    [
        (1, LABELS + 1, "mse", "accuracy", "for ratings"),
        (1, LABELS - 1, "mse", "accuracy", "-1 and 1"),
        (3, LABELS + 1, focal, "accuracy", "labels from 0 to 2"),
        (3, BITS, lambda o, t: -t * ops.log_softmax(o), "accuracy", "has several"),
        (3, 0 * ONE_HOT, lambda o, t: -t * ops.log_softmax(o), "accuracy", "nothing in the data counts"),
        (3, LABELS, "cross_entropy", tn.Huber(), "would broadcast"),
        (3, LABELS, "cross_entropy", lambda o, t: abs(o - t), "would broadcast"),
        (3, LABELS % 2, "cross_entropy", tn.BinaryCrossEntropy(), r"must have shape \(N, 3\)"),
        (3, LABELS - 1, tn.CrossEntropy(ignore_label=-1), tn.CrossEntropy(), "for the metric CrossEntropy"),
        (3, LABELS, lambda o, t: (o - t) ** 2, "mse", "would broadcast"),
        (3, X, lambda o, t: (o - t) ** 2, "mse", r"must have shape \(N, 3\)"),
    ],
)
def test_targets_that_do_not_suit_a_metric_are_refused(channels, y, loss, metric, message):
    with pytest.raises(ValueError, match=message):
        passing(shape=channels).evaluate(SCORES[:, :channels], y, loss=loss, metrics=[metric])


def test_a_loss_function_takes_labels(backend):
    net = passing(backend=backend)
    p = np.exp(SCORES)
    p = p[range(50), LABELS] / p.sum(1)
    history = fit(net, SCORES, LABELS, loss=focal, batch_size=50)
    assert history["loss"] == pytest.approx([-np.mean((1 - p) ** 2 * np.log(p))], 1e-5)


def test_a_quantile_loss_takes_one_target_for_all_its_outputs():
    levels = np.array([0.1, 0.5, 0.9])
    result = passing().evaluate(
        SCORES, Y[:, 0], loss=lambda o, t: ops.maximum(levels * (t - o), (levels - 1) * (t - o))
    )
    errors = Y[:, :1] - SCORES
    assert result.loss == pytest.approx(np.maximum(levels * errors, (levels - 1) * errors).mean())


def pooled_rmse(output, target):
    return tn.ops.sqrt(tn.ops.mean((output - target) ** 2, batch=True))


def pooled_r2(output, target):
    variance = tn.ops.mean((target - tn.ops.mean(target, batch=True)) ** 2, batch=True)
    return 1 - tn.ops.mean((output - target) ** 2, batch=True) / variance


def test_a_function_that_reduces_over_the_batch_is_evaluated_on_all_samples(backend):
    y = np.linspace(0, 3, 600)[:, None] ** 2
    net = tn.Sequential([tn.Activation("relu")], 1, backend=backend)
    errors = (0.5 * y - y) ** 2
    result = net.evaluate(0.5 * y, y, loss=pooled_rmse, metrics=[pooled_r2])
    assert result.loss == pytest.approx(np.sqrt(errors.mean()), 1e-5)
    assert result.metrics["pooled_r2"] == pytest.approx(1 - errors.mean() / y.var(), 1e-5)


def test_batches_that_were_asked_for_count_by_their_sizes():
    x = np.linspace(0, 3, 50)[:, None]
    net = tn.Sequential([tn.Dense(1)], 1, seed=0)
    errors = (net.predict(x) - x) ** 2
    expected = pytest.approx((40 * np.sqrt(errors[:40].mean()) + 10 * np.sqrt(errors[40:].mean())) / 50, 1e-5)
    assert net.evaluate(x, x, loss=pooled_rmse, batch_size=40).loss == expected
    history = net.fit(x, x, loss=pooled_rmse, optimizer=tn.SGD(0), batch_size=40, validation=(x, x), progress=False)
    assert history["val_loss"][0] == expected


def test_a_pooled_function_is_refused_on_data_too_large_for_one_batch():
    net = tn.Sequential([tn.Upsample2D(256), tn.GlobalMaxPool2D()], (1, 1, 1))
    x = np.ones((5000, 1, 1, 1))
    with pytest.raises(ValueError, match=r"all 5,000 samples in one batch.*batch_size"):
        net.evaluate(x, x[:, 0, 0], loss=pooled_rmse)


def test_a_final_mean_over_the_batch_still_has_a_value_for_each_sample():
    def mse(output, target):
        return tn.ops.mean((output - target) ** 2, batch=True)

    net, x = tn.Sequential([tn.Activation("relu")], 1), np.array([[1.0], [2.0], [3.0]])
    result = net.evaluate(x, 0 * x, loss=mse, metrics=[mse], sample_weight=[1, 1, 0], per_sample=True)
    assert (result.loss, result.metrics["mse"], result.losses.tolist()) == (2.5, 2.5, [1, 4, 9])
    with pytest.raises(ValueError, match="no loss of its own"):
        net.evaluate(x, 0 * x, loss=pooled_rmse, per_sample=True)
    with pytest.raises(ValueError, match="pooled_rmse reduces over the batch, so it cannot leave out"):
        net.evaluate(x, 0 * x, loss=mse, metrics=[pooled_rmse], sample_weight=[1, 1, 0])


@pytest.mark.parametrize("names", [["iou"], ["accuracy"], ["accuracy", "iou"], ["f1", "mse"]])
@pytest.mark.parametrize(("loss", "y"), [("cross_entropy", LABELS), ("mse", ONE_HOT)])
def test_a_function_with_the_name_of_a_built_in_metric_is_still_the_users(names, loss, y):
    def mean_output(name):
        def metric(output, target):
            return ops.mean(output)

        metric.__name__ = name
        return metric

    net, options = passing(), {"loss": loss, "metrics": list(map(mean_output, names))}
    result = net.evaluate(SCORES, y, **options)
    history = fit(net, SCORES, y, optimizer=tn.SGD(0), validation=(SCORES, y), **options)
    for name in names:
        reported = [result.metrics[name], *history[name], *history["val_" + name]]
        assert reported == pytest.approx([SCORES.mean()] * 3, abs=1e-6)
    if loss == "cross_entropy":
        assert result.confusion.trace() == (SCORES.argmax(1) == LABELS).sum()
