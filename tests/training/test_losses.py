"""Sums of losses, the losses beyond the basic five, and weights for single values, against PyTorch."""

import pickle

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import LABELS, X, Y, assert_close, assert_same, fit, plain
from tests.helpers.support import require

torch = require("torch")
F = torch.nn.functional

rng = np.random.default_rng(0)
IMAGES = rng.uniform(size=(5, 2, 8, 9)).astype(np.float32)
MASKS = rng.integers(0, 4, (5, 8, 9))
VOID_MASKS = np.where(rng.uniform(size=MASKS.shape) < 0.2, 255, MASKS)
FOUR = rng.uniform(size=(5, 4, 8, 9)).astype(np.float32)
VALUE_WEIGHTS = rng.uniform(size=IMAGES.shape) * (rng.uniform(size=IMAGES.shape) > 0.3)
CLASS_WEIGHTS = [1.0, 2.0, 0.5, 3.0]


def pixelwise(backend="numpy", activation=None):
    return tn.Sequential([tn.Conv2D(4, 1, activation=activation)], IMAGES.shape[1:], backend=backend, seed=0)


def dice(p, t, counted=1):
    return 1 - (2 * (p * t * counted).sum((2, 3)) + 1) / (((p + t) * counted).sum((2, 3)) + 1)


def smoothed_with_dice(z, t):
    entropy = F.cross_entropy(z, t, torch.tensor(CLASS_WEIGHTS), ignore_index=255, label_smoothing=0.1)
    one_hot = F.one_hot(t.clamp(max=3)).permute(0, 3, 1, 2)
    return entropy + 0.5 * dice(z.softmax(1), one_hot, (t != 255)[:, None]).mean()


def focal(z, t):
    entropy = F.cross_entropy(z, t, reduction="none")
    return ((1 - (-entropy).exp()) ** 1.5 * entropy).mean()


def multi_label(z, t):
    p, entropy = z.sigmoid(), F.binary_cross_entropy_with_logits(z, t, reduction="none")
    return entropy.mean() + dice(p, t).mean() + ((1 - p * t - (1 - p) * (1 - t)) ** 2 * entropy).mean() / 4


def masked_quantiles(z, t):
    weights = torch.tensor(VALUE_WEIGHTS)
    errors = [(q, t.nan_to_num() - part) for q, part in zip((0.1, 0.8), z.split(2, 1), strict=True)]
    return sum((torch.maximum(q * e, (q - 1) * e) * weights).sum() for q, e in errors) / weights.sum() / 2


def ssim(z, t):
    mx, my, xx, yy, xy = (F.avg_pool2d(a, 7, 1) for a in (z, t, z * z, t * t, z * t))
    contrast = (2 * (xy - mx * my) * 49 / 48 + 9e-4) / ((xx - mx**2 + yy - my**2) * 49 / 48 + 9e-4)
    return 1 - ((2 * mx * my + 1e-4) / (mx**2 + my**2 + 1e-4) * contrast).mean() + 2 * F.l1_loss(z, t)


CASES = {
    "smoothed with dice": (
        tn.CrossEntropy(label_smoothing=0.1, class_weight=CLASS_WEIGHTS) + 0.5 * tn.Dice(ignore_label=255),
        VOID_MASKS,
        None,
        smoothed_with_dice,
    ),
    "focal": (tn.Focal(1.5), MASKS, None, focal),
    "multi-label": (sum([tn.BinaryCrossEntropy(), tn.Dice(), tn.Focal() / 4]), FOUR.round(), None, multi_label),
    "quantiles": (tn.Quantile([0.1, 0.8]), np.where(VALUE_WEIGHTS, IMAGES, np.nan), VALUE_WEIGHTS, masked_quantiles),
    "gaussian": (tn.GaussianNLL(), IMAGES, None, lambda z, t: F.gaussian_nll_loss(z[:, :2], t, z[:, 2:].exp())),
    "ssim": (tn.SSIM() + np.float32(2) * tn.MAE(), FOUR, None, ssim),
}


@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient_match_pytorch(case):
    loss, targets, weights, reference = CASES[case]
    net = pixelwise()
    weight, bias = (torch.tensor(array, requires_grad=True) for array in net.weights.values())
    expected = reference(F.conv2d(torch.tensor(IMAGES), weight, bias), torch.tensor(targets))
    expected.backward()
    history = fit(net, IMAGES, targets, loss=loss, sample_weight=weights, optimizer=tn.SGD(1.0))
    assert history["loss"] == [pytest.approx(expected.item(), rel=2e-5)]
    np.testing.assert_allclose(net.layers[0].weight, (weight - weight.grad).detach(), atol=2e-5)


def test_a_whole_recipe_gives_the_same_on_each_back_end(backend):
    net, twin = pixelwise(backend), pixelwise()
    for model in (net, twin):
        optimizer = tn.SGD(0.5, schedule=tn.schedules.Linear(), ema_decay=0.5)
        loss = tn.Focal() + tn.Dice(ignore_label=255)
        fit(model, IMAGES, VOID_MASKS, loss=loss, optimizer=optimizer, epochs=2, metrics=["f1", "auc"])
    assert_close(net, twin)
    np.testing.assert_allclose(list(net.history.values()), list(twin.history.values()), rtol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_loss_gives_the_same_in_a_step_as_a_metric_and_at_any_batch_size(case):
    loss, targets, weights, _ = CASES[case]
    loss, net, twin = pickle.loads(pickle.dumps(loss)), pixelwise(), pixelwise()
    result = net.evaluate(IMAGES, targets, loss=loss, sample_weight=weights, batch_size=2, metrics=[loss])
    arrays = (IMAGES, targets) if weights is None else (IMAGES, np.nan_to_num(targets), weights)
    step = tn.Step(lambda x, *rest: loss(net(x), *rest), tn.SGD(1.0), net)
    assert step(*arrays) == pytest.approx(result.loss, rel=1e-5)
    fit(twin, IMAGES, targets, loss=loss, sample_weight=weights, optimizer=tn.SGD(1.0))
    assert_close(net, twin)
    if weights is None:
        assert next(iter(result.metrics.values())) == pytest.approx(result.loss, rel=1e-5)


def test_probabilities_give_what_logits_give():
    loss = tn.Dice() + tn.Focal()
    logits, probabilities = (pixelwise(activation=a).evaluate(IMAGES, MASKS, loss=loss) for a in (None, "softmax"))
    assert (probabilities.loss, probabilities.accuracy) == pytest.approx((logits.loss, logits.accuracy), rel=1e-6)


def test_a_binary_mask_ignores_a_label_as_if_its_weight_were_zero():
    net = tn.Sequential([tn.Conv2D(1, 1)], IMAGES.shape[1:], backend="numpy", seed=0)
    counted, loss = VOID_MASKS < 255, tn.BinaryCrossEntropy() + tn.Dice(ignore_label=255)
    ignoring = net.evaluate(IMAGES, np.where(counted, MASKS % 2, 255), loss=loss)
    weighted = net.evaluate(IMAGES, MASKS % 2, loss=tn.BinaryCrossEntropy() + tn.Dice(), sample_weight=counted)
    assert (ignoring.loss, ignoring.accuracy) == pytest.approx((weighted.loss, weighted.accuracy))


def test_missing_targets_are_masked_for_each_value_and_each_output():
    known = rng.uniform(size=Y.shape) > 0.3
    hidden = tn.Dense(4)(x := tn.Input(6))
    net = tn.Graph(x, [tn.Dense(3)(hidden), tn.Dense(3)(hidden)], backend="numpy", seed=0)
    targets = [np.where(known, Y, np.nan), np.where(known[:, 0], LABELS, np.nan)]
    options = {"loss": [tn.MSE() + tn.MAE(), "cross_entropy"], "sample_weight": [known, known[:, 0]]}
    result = net.evaluate(X, targets, metrics=[["mae"], []], **options)
    amounts, logits = net.predict(X)
    errors = abs(amounts - Y)[known]
    assert result.outputs[0].loss == pytest.approx((errors**2 + errors).mean())
    assert result.metrics["mae_0"] == pytest.approx(errors.mean())
    assert result.outputs[1].accuracy == pytest.approx((logits.argmax(1) == LABELS)[known[:, 0]].mean())
    assert fit(net, X, targets, validation=0.2, **options).epochs == 1
    with pytest.raises(ValueError, match="y_1 holds nan"):
        net.evaluate(X, targets, **options | {"sample_weight": [known, None]})


def test_a_sum_with_a_function_resumes_on_a_stream_and_refuses_another_factor(tmp_path):
    def run(net, epochs, factor=0.5, **options):
        def batches():
            yield from [(X[:30], Y[:30], np.arange(30)), (X[30:], Y[30:], np.ones(20))]

        fit(net, batches, None, loss=factor * tn.Huber() + (lambda y, t: abs(y - t)), epochs=epochs, **options)
        return net

    checkpoint = tn.Checkpoint(tmp_path / "run", resume=True)
    run(plain(), 1, checkpoint=checkpoint)
    with pytest.raises(ValueError, match="whose loss is"):
        run(plain(), 2, 0.25, checkpoint=checkpoint)
    assert_same(run(plain(), 2, checkpoint=checkpoint), run(plain(), 2))


def test_a_function_and_a_step_check_the_targets_of_a_loss_that_they_call():
    net = plain()
    for data in [(X, LABELS + 1), ([(X, LABELS), (X, LABELS + 1)].__iter__, None)]:
        with pytest.raises(ValueError, match="holds 3: labels must be"):
            fit(net, *data, loss=lambda y, label: tn.Focal()(y, label))
    step = tn.Step(lambda x, label: tn.CrossEntropy()(net(x), label), tn.SGD(), net)
    step(X, LABELS)
    with pytest.raises(ValueError, match="of argument 2 holds 3"):
        step(X, LABELS + 1)
    with pytest.raises(ValueError, match=r"must have \(3,\) for each sample"):
        tn.Step(lambda x, label: tn.MSE()(net(x), label), tn.SGD(), net)(X, LABELS)


@pytest.mark.parametrize(
    ("message", "attempt"),
    [
        ("must be above 0", lambda: -1 * tn.MSE()),
        ("adds to another loss", lambda: tn.MSE() + "mae"),
        ("must be below 1", lambda: tn.Quantile([0.5, 50])),
        ("2 channels for each", lambda: fit(plain(), loss=tn.GaussianNLL())),
        ("Dice compares masks", lambda: fit(plain(), y=LABELS, loss=tn.Dice())),
        ("hold a window of 7", lambda: fit(plain(), loss=tn.SSIM())),
        ("must have shape", lambda: fit(plain(), y=LABELS, loss=tn.CrossEntropy() + tn.MSE())),
        ("does not fit", lambda: fit(plain(), y=LABELS, loss="cross_entropy", sample_weight=abs(Y))),
        ("multi_label=True", lambda: fit(pixelwise(activation="sigmoid"), IMAGES, FOUR, loss=tn.Dice())),
    ],
)
def test_refusals(message, attempt):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
