"""The data and settings that `fit` and `evaluate` take or refuse, and what `evaluate` finds."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import LABELS, X, Y, assert_same, fit, noisy, plain


def spoiled(array, value, dtype=float):
    array = array.astype(dtype)
    array[37] = value
    return array


CE = {"loss": "cross_entropy"}
REFUSED = [
    ({"x": spoiled(X, np.nan)}, "sample 37 of x holds nan"),
    ({"x": spoiled(X, 1e300)}, "sample 37 of x .* finite in float32"),
    ({"y": spoiled(Y, np.inf)}, "sample 37 of y holds inf"),
    ({"y": spoiled(LABELS, 3, int), **CE}, "sample 37 of y holds 3: labels .* from 0 to 2"),
    ({"y": spoiled(LABELS, -1, int), **CE}, "sample 37 of y holds -1"),
    ({"y": spoiled(LABELS, 0.5), **CE}, "whole numbers"),
    ({"y": spoiled(LABELS, np.nan), **CE}, "sample 37 of y holds nan"),
    ({"y": LABELS.astype(str)}, "real numbers"),
    ({"y": Y, **CE}, "probabilities"),
    ({"y": Y, "loss": "binary_cross_entropy"}, "targets in 0..1"),
    ({"y": LABELS}, r"y must have shape \(N, 3\)"),
    ({"y": Y[:, :1]}, r"y must have shape \(N, 3\)"),
    ({"y": Y[:49]}, r"\[50, 49\] rows"),
    ({"x": X[:0], "y": Y[:0]}, "no samples"),
    ({"y": None}, "for an autoencoder, x twice"),
    ({"x": X.tolist(), "y": None}, "must be a batch"),
    ({"x": [], "y": None}, "gave no batches"),
    ({"x": iter([(X, Y)]), "y": None, "epochs": 2}, "empty after one epoch"),
    ({"x": [(X, Y)], "y": None, "batch_size": 8}, "its own batches"),
    ({"x": [(X, Y)], "y": None, "sample_weight": LABELS}, "goes with arrays"),
    ({"x": [(X, LABELS)], "y": None, "loss": tn.CrossEntropy(class_weight="balanced")}, "needs all targets"),
    ({"y": LABELS, "loss": tn.CrossEntropy(class_weight={3: 2})}, "there are 3 classes"),
    ({"validation": (X, spoiled(Y, np.nan))}, "sample 37 of y of validation"),
    ({"validation": X}, "validation must be inputs and targets"),
    ({"validation": (X,)}, "has 1 items"),
    ({"sample_weight": spoiled(LABELS, -1)}, "sample 37 of sample_weight"),
    ({"sample_weight": X}, "sample_weight must have shape"),
    ({"loss": "mes"}, "unknown loss 'mes'"),
    ({"loss": tn.MSE}, r"write MSE\(\)"),
    ({"loss": lambda y, t: 0.5}, "must return a tensor"),
    ({"loss": lambda y, t: y if y > t else t}, "cannot branch"),
    ({"loss": lambda y, t: t}, "nothing to train"),
    ({"loss": ["mse", "mae"]}, "one item for each"),
    ({"optimizer": "adam"}, "such as tn.Adam"),
    ({"optimizer": tn.Adam}, "such as tn.Adam"),
    ({"epochs": 0}, "epochs must be at least 1"),
    ({"batch_size": 2.5}, "batch_size must be a whole number"),
    ({"metrics": ["acc"]}, "unknown metric"),
    ({"metrics": ["iou"]}, "pass validation="),
    ({"y": LABELS, "metrics": ["mae"], **CE}, "not labels"),
    ({"on_epoch": [print]}, "must be a function"),
    ({"early_stopping": tn.EarlyStopping(monitor="val_loss")}, "unknown value to monitor"),
    ({"early_stopping": 3}, "tn.EarlyStopping"),
    ({"checkpoint": 3}, "must be a path"),
    ({"comm": "world"}, "mpi4py communicator"),
]


@pytest.mark.parametrize(("options", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_bad_input_is_refused_before_anything_changes(options, message):
    net, untouched = noisy(), noisy()
    with pytest.raises((ValueError, TypeError), match=message):
        fit(net, **options)
    assert fit(net) == fit(untouched)
    assert_same(net, untouched)


@pytest.mark.parametrize(
    ("activation", "y", "loss", "message"),
    [
        ("sigmoid", abs(Y) * 255, "mse", "scale the targets"),
        ("sigmoid", LABELS, "cross_entropy", "ends in sigmoid"),
        ("softmax", abs(Y), "binary_cross_entropy", "ends in softmax"),
    ],
)
def test_targets_and_losses_must_suit_the_last_activation(activation, y, loss, message):
    for call in (fit, tn.Graph.evaluate):
        with pytest.raises(ValueError, match=message):
            call(plain(activation=activation), X, y, loss=loss)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tn.Adam(-1),
        lambda: tn.Adam(betas=0.9),
        lambda: tn.Adam(clip_norm=0),
        lambda: tn.Adam(schedule="cosine"),
        lambda: tn.SGD(nesterov=True),
        lambda: tn.Huber(0),
        lambda: tn.CrossEntropy(class_weight="even"),
        lambda: tn.CrossEntropy(class_weight=[1, -1]),
        lambda: tn.schedules.Cosine(5, warmup=5),
        lambda: tn.Checkpoint("run", resume=True, overwrite=True),
    ],
)
def test_bad_settings(make):
    with pytest.raises((ValueError, TypeError)):
        make()


@pytest.mark.parametrize("threads", [1, 2])
def test_the_first_bad_sample_of_a_large_array_is_named(threads, request):
    request.addfinalizer(partial(tn.set_threads, tn.get_threads()))
    tn.set_threads(threads)
    x = np.zeros((7000, 1000), np.float32)
    net = tn.Sequential([tn.Activation("sigmoid")], 1000)
    for sample, value in [(6999, 255), (3001, np.nan)]:
        x[sample, -1] = value
        with pytest.raises(ValueError, match=f"sample {sample} of y"):
            net.evaluate(x, x, loss="mse")


def test_an_optimizer_refuses_another_model():
    optimizer = tn.Adam()
    fit(plain(), optimizer=optimizer)
    with pytest.raises(ValueError, match="another model's parameters"):
        fit(plain(), optimizer=optimizer)


def test_an_int8_model_evaluates_but_does_not_train():
    small = plain().quantize(X)
    assert small.evaluate(X, Y, loss="mse").loss == pytest.approx(np.square(small.predict(X) - Y).mean(), 1e-5)
    with pytest.raises(ValueError, match="int8 model cannot be trained"):
        fit(small)


def test_every_form_of_an_array_trains_alike(backend, tmp_path):
    x = np.random.default_rng(0).integers(4, size=(20, 1, 4, 5), dtype=np.uint8)
    np.save(tmp_path / "x.npy", x.astype(np.float32))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    forms = x, x[:, 0], x.tolist(), x.astype(">f8"), np.asfortranarray(x, np.float32), x.repeat(2, 3)[..., ::2], mapped
    nets = [tn.Sequential([tn.Conv2D(1, 3, padding="same")], (1, 4, 5), backend=backend, seed=0) for _ in forms]
    for net, form in zip(nets, forms, strict=True):
        fit(net, form, x)
        assert_same(net, nets[0])
    with pytest.raises(ValueError, match=r"y.transpose\(0, 3, 1, 2\)"):
        fit(nets[0], x, x.transpose(0, 2, 3, 1))


def test_streams_train_like_arrays_and_are_checked_batch_by_batch():
    weights = np.arange(50) % 2 * 3.0 + 1  # each batch has the mean of the whole set

    def batches():
        return ((X[i : i + 16], Y[i : i + 16], weights[i : i + 16]) for i in range(0, 50, 16))

    nets = noisy(), noisy(), noisy()
    expected = fit(nets[0], epochs=2, shuffle=False, sample_weight=weights)
    assert fit(nets[1], batches, None, epochs=2) == fit(nets[2], list(batches()), None, epochs=2) == expected
    assert_same(*nets[:2])
    with pytest.raises(ValueError, match="sample 37 of x in batch 2 of the stream"):
        fit(nets[0], [(X, Y), (spoiled(X, np.nan), Y)], None)


def test_a_stream_may_change_its_image_size():
    net = tn.Sequential([tn.Conv2D(1, 1, weight_init="zeros", bias=False)], (1, 2, 2))
    stream = [(np.full((2, 1, size, size), size),) * 2 for size in (1, 3)]
    assert fit(net, stream, None, loss="mae", optimizer=tn.SGD(0))["loss"] == [2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float32", "uint8", "stream"])
def test_memory_does_not_grow_with_the_data(kind, tmp_path):
    net = tn.Sequential([tn.Conv2D(2, 1)], (1, 64, 64))

    def peak(count):
        files = [("x", "float32" if kind == "stream" else kind), ("y", "uint8")]
        x, y = (np.memmap(tmp_path / f"{name}{count}", dtype, "w+", shape=(count, 64, 64)) for name, dtype in files)
        data = (lambda: ((x[i : i + 32].copy(), y[i : i + 32]) for i in range(0, count, 32)), None)
        data = data if kind == "stream" else (x, y)
        tracemalloc.start()
        try:
            fit(net, *data, **CE)
            assert net.evaluate(*data, **CE).confusion.sum() == y.size
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1100) + 2**25 > peak(4400)  # as float32, each array of the second is 54 MB larger


def test_evaluating_a_classifier(backend):
    net = plain(backend, activation="softmax")
    scores, result = net.predict(X), net.evaluate(X, LABELS, **CE, per_sample=True, batch_size=16)
    expected = np.zeros((3, 3), int)
    np.add.at(expected, (LABELS, scores.argmax(1)), 1)
    np.testing.assert_array_equal(result.confusion, expected)
    assert result.accuracy == expected.trace() / 50
    np.testing.assert_allclose(result.losses, -np.log(scores[range(50), LABELS]), rtol=1e-5)
    assert result.loss == pytest.approx(result.losses.mean())
    one_hot = net.evaluate(X, np.eye(3)[LABELS], loss="mse", metrics=["accuracy"])
    np.testing.assert_array_equal(one_hot.confusion, expected)


def test_iou_leaves_out_ignored_pixels_and_absent_classes():
    net = tn.Sequential([tn.Activation("relu")], (4, 6))
    x, labels = np.eye(4)[[0, 0, 1, 1, 2, 2]].T[None], [[0, 1, 1, 1, 9, 0]]
    result = net.evaluate(x, labels, loss=tn.CrossEntropy(ignore_label=9))
    np.testing.assert_allclose(result.iou, [1 / 3, 2 / 3, 0, np.nan])
    assert result.metrics == pytest.approx({"accuracy": 3 / 5, "iou": 1 / 3})
    assert net.evaluate(0 * x, [[0] * 6], **CE).accuracy == 1  # ties go to the first class


def test_binary_classes_and_other_metrics():
    def worst(output, target):
        return tn.ops.max(abs(output - target))

    net, x, y = tn.Sequential([tn.Activation("sigmoid")], 1), np.array([-2, -0.1, 0.1, 3]), np.array([0, 1, 1, 1])
    result = net.evaluate(x, y, loss="binary_cross_entropy", metrics=["mae", worst])
    assert result.confusion.tolist() == [[1, 0], [1, 2]]
    assert result.metrics["mae"] == result.metrics["worst"] == pytest.approx(abs(1 / (1 + np.exp(-x)) - y).mean())
    with pytest.raises(AttributeError, match="needs a cross-entropy loss"):
        _ = net.evaluate(x, y, loss="mse").accuracy


def test_very_many_classes_give_accuracy_without_a_matrix():
    net = tn.Sequential([tn.Activation("relu")], 5000)
    result = net.evaluate(np.eye(2, 5000, 4500), [4500, 7], **CE)
    assert result.accuracy == 0.5
    with pytest.raises(AttributeError, match="up to 4096 classes"):
        _ = result.confusion


@pytest.mark.parametrize(
    ("activation", "after"),
    [
        ("sigmoid", [tn.Crop2D(1), tn.PixelShuffle(2)]),
        ("sigmoid", [tn.MaxPool2D(2), tn.Slice(1), tn.GlobalMaxPool2D()]),
        ("softmax", [tn.Upsample2D(2), tn.Crop2D(1)]),
    ],
)
def test_cross_entropy_finds_an_activation_whose_values_are_then_moved(activation, after):
    net = tn.Sequential([tn.Conv2D(4, 1, activation=activation), *after], (1, 4, 4), seed=0)
    x = np.random.default_rng(0).normal(size=(5, 1, 4, 4))
    p = net.predict(x)
    if activation == "sigmoid":
        loss, expected = net.evaluate(x, np.ones_like(p), loss="binary_cross_entropy").loss, p
    else:
        loss, expected = net.evaluate(x, np.ones_like(p[:, 0]), loss="cross_entropy").loss, p[:, 1]
    assert loss == pytest.approx(-np.log(expected).mean(), 1e-5)
