"""`tn.metrics` against scikit-learn and scikit-image, and the values that early stopping can monitor."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import LABELS, X, Y, assert_same, fit, plain
from tests.helpers.support import require

sklearn = require("sklearn.metrics")
skimage = require("skimage.metrics")

rng = np.random.default_rng(1)
FUNCTIONS = {tn.metrics.F1: "f1_score", tn.metrics.Precision: "precision_score", tn.metrics.Recall: "recall_score"}


def identity(shape):
    return tn.Sequential([tn.ScaleShift()], shape, backend="numpy")


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


@pytest.mark.parametrize("task", ["binary", "two classes", "classes", "multi-label"])
def test_class_metrics(task):
    channels = {"binary": 1, "two classes": 2}.get(task, 4)
    logits = rng.integers(-4, 5, (60, channels)) / 2  # With ties.
    kept = rng.uniform(size=60) > 0.2
    if task in ("binary", "multi-label"):
        loss, y, predicted, scores = "binary_cross_entropy", rng.integers(0, 2, logits.shape), logits > 0, logits
    else:
        logits[:, :channels] += np.arange(channels) * np.pi / 100
        loss, y, predicted = "cross_entropy", rng.integers(0, channels, 60), logits.argmax(1)
        scores = softmax(logits.astype(np.float32).astype(float))[:, 1 if channels == 2 else slice(None)]
    metrics = {kind(average): name for kind, name in FUNCTIONS.items() for average in (None, "micro", "weighted")}
    result = identity(channels).evaluate(
        logits, y, loss=loss, metrics=[*metrics, "auc"], sample_weight=kept, batch_size=7
    )
    for metric, name in metrics.items():
        average = metric.average or ("binary" if channels <= 2 else "macro")
        expected = getattr(sklearn, name)(y[kept], predicted[kept], average=average, zero_division=0)
        assert result.metrics[metric.name] == pytest.approx(expected, abs=1e-12)
    expected = sklearn.roc_auc_score(y[kept], scores[kept], multi_class="ovr")
    assert result.metrics["auc"] == pytest.approx(expected, abs=1e-12 if loss[0] == "b" else 1e-3)


def test_a_class_that_never_occurs_has_no_score():
    logits, y = np.eye(4)[[0, 1, 1, 2]], [0, 0, 1, 1]
    result = identity(4).evaluate(logits, y, loss="cross_entropy", metrics=["f1"])
    assert result.metrics["f1"] == pytest.approx(sklearn.f1_score(y, logits.argmax(1), average="macro"))


def test_r2_survives_a_large_mean_and_a_constant_target():
    y = np.stack([1e5 + rng.normal(size=40), rng.normal(size=40), np.full(40, 0.1)], 1).astype(np.float32)
    predicted = (y + rng.normal(0, 0.5, y.shape)).astype(np.float32)
    result = identity(3).evaluate(predicted, y, loss="mse", metrics="r2", batch_size=16)
    assert result.metrics["r2"] == pytest.approx(sklearn.r2_score(y.astype(float), predicted.astype(float)), abs=1e-9)


@pytest.mark.parametrize("gaussian", [False, True])
def test_image_metrics(gaussian):
    y = rng.uniform(0, 255, (3, 2, 12, 13))
    noisy = y + rng.normal(0, [[[[5]]], [[[20]]], [[[60]]]], y.shape)
    metrics = [tn.metrics.PSNR(255), tn.metrics.SSIM(255, gaussian=gaussian), tn.SSIM(255, gaussian=gaussian)]
    result = identity(y.shape[1:]).evaluate(noisy, y, loss="mse", metrics=metrics, batch_size=2)
    options = {
        "data_range": 255,
        "channel_axis": 0,
        "gaussian_weights": gaussian,
        "use_sample_covariance": not gaussian,
    }
    psnr = np.mean([skimage.peak_signal_noise_ratio(*pair, data_range=255) for pair in zip(y, noisy, strict=True)])
    ssim = np.mean([skimage.structural_similarity(*pair, **options) for pair in zip(y, noisy, strict=True)])
    assert result.metrics == pytest.approx({"psnr": psnr, "ssim": ssim, "ssim_loss": 1 - ssim}, rel=1e-5)


def test_training_reports_them_over_each_epoch():
    net, one_hot = plain(), np.eye(3)[LABELS]
    history = fit(net, y=one_hot, optimizer=tn.SGD(0), metrics=["f1", "recall", "auc", "r2"])
    predicted = net.predict(X)
    assert history["f1"] == [pytest.approx(sklearn.f1_score(LABELS, predicted.argmax(1), average="macro"))]
    assert history["auc"] == [pytest.approx(sklearn.roc_auc_score(LABELS, softmax(predicted), multi_class="ovr"))]
    assert history["r2"] == [pytest.approx(sklearn.r2_score(one_hot, predicted), rel=1e-5)]


def test_early_stopping_knows_their_direction():
    rule = tn.EarlyStopping(1, monitor="val_r2")
    assert fit(plain(), epochs=4, validation=(X, Y), metrics="r2", early_stopping=rule).epochs == 4


def test_early_stopping_follows_a_recorded_value_and_resumes(tmp_path):
    def run(epochs, **options):
        def measure(run):
            run.record(score=[1, 3, 2, 2.5, 9][run.epoch - 1])

        net, rule = plain(), tn.EarlyStopping(2, monitor="score", maximize=True)
        fit(net, epochs=epochs, on_epoch=measure, early_stopping=rule, **options)
        return net

    checkpoint = tn.Checkpoint(tmp_path / "run", resume=True)
    run(3, checkpoint=checkpoint)
    resumed = run(5, checkpoint=checkpoint)
    assert resumed.history["score"] == [1, 3, 2, 2.5]
    assert_same(resumed, run(2))


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("unknown value to monitor", {"early_stopping": tn.EarlyStopping(monitor="score", maximize=True)}),
        ("upwards or downwards", {"early_stopping": tn.EarlyStopping(monitor="score"), "on_epoch": id}),
        ("run.record", {"early_stopping": tn.EarlyStopping(monitor="score", maximize=True), "on_epoch": id}),
        ("records loss itself", {"on_epoch": lambda run: run.record(loss=1)}),
        ("in the output's shape", {"y": LABELS, "loss": "cross_entropy", "metrics": "r2"}),
        ("needs two classes", {"y": LABELS, "loss": "cross_entropy", "metrics": tn.metrics.F1("binary")}),
    ],
)
def test_refusals(message, options):
    with pytest.raises(ValueError, match=message):
        fit(plain(), **options)


@pytest.mark.parametrize(("low", "high"), [(0, 255), (-1, 1)])
@pytest.mark.parametrize("measure", [tn.metrics.PSNR, tn.metrics.SSIM, tn.SSIM])
def test_images_beyond_the_default_range_need_their_own(measure, low, high):
    images, net = np.linspace(low, high, 128).reshape(2, 1, 8, 8), identity((1, 8, 8))
    uses = [lambda given: {"loss": "mse", "metrics": [given]}] + [lambda given: {"loss": given}] * (measure is tn.SSIM)
    for options in uses:
        with pytest.raises(ValueError, match=f"from {low} to {high}.*data_range=255"):
            net.evaluate(images, images, **options(measure()))
        assert net.evaluate(images, images, **options(measure(high - low))).loss < 1e-5


def test_a_callback_may_record_an_array_of_no_axes():
    history = fit(plain(), on_epoch=lambda run: run.record(ours=np.array(2), theirs=require("torch").tensor(0.5)))
    assert (history["ours"], history["theirs"]) == ([2], [0.5])


def test_a_schedule_that_cannot_work_is_named():
    with pytest.raises(TypeError, match=r"write Cosine\(\)"):
        tn.Adam(schedule=tn.schedules.Cosine)
    with pytest.raises(ValueError, match=r"warmup=9.*1 epochs of 4 steps"):
        fit(plain(), optimizer=tn.Adam(schedule=tn.schedules.Cosine(warmup=9)))
