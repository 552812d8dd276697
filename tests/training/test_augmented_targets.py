"""In `fit`, targets follow the augmentation of their inputs. Models that copy their input show that by a loss of 0."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import assert_same, fit
from tests.helpers.support import require
from tinynet import ops

MASKS = np.random.default_rng(0).integers(0, 3, (16, 6, 8))
ONE_HOT = np.eye(3, dtype=np.float32)[MASKS].transpose(0, 3, 1, 2)


def copying(*layers, shape=(3, 6, 8), backend="auto"):
    return tn.Sequential([*layers, tn.ScaleShift()], shape, backend=backend, seed=0)


def first_step(net, x=ONE_HOT, y=ONE_HOT, **options):
    return {name: values[0] for name, values in fit(net, x, y.copy(), shuffle=False, **options).items()}


def test_a_mask_follows_and_what_comes_from_outside_is_left_out(backend):
    net = copying(tn.RandomFlip("both"), tn.RandomAffine(30, interpolation="nearest"), backend=backend)
    assert first_step(net, ONE_HOT * 50, MASKS, loss="cross_entropy", metrics=["accuracy"]) == {
        "loss": pytest.approx(0, abs=1e-6),
        "accuracy": 1,
    }


def test_each_way_to_fill_a_mask():
    def accuracy(loss="cross_entropy", **options):
        net = copying(tn.RandomCrop(padding=2, **options), tn.RandomCrop(padding=1, **options))
        return first_step(net, y=MASKS, loss=loss, metrics=["accuracy"])["accuracy"]

    assert accuracy() == accuracy(tn.CrossEntropy() + tn.Dice()) == 1
    assert accuracy(tn.CrossEntropy(ignore_label=255), target_fill=255) == 1
    assert accuracy(target_fill=0) == 1  # The first of three equal channels wins.
    assert 0.5 < accuracy(target_fill=2) < 0.9
    assert accuracy(move_targets=False) < 0.5


def test_a_model_trains_on_patches_and_predicts_whole_images(tmp_path):
    copying(tn.RandomCrop((3, 4), 1, predict_whole=True), tn.RandomFlip()).save(tmp_path / "net")
    net, options = tn.load(tmp_path / "net"), {"loss": "cross_entropy", "metrics": ["accuracy"]}
    np.testing.assert_array_equal(net.predict(ONE_HOT), ONE_HOT)
    assert "f32[N,3,3,4]" in net.explain(loss="cross_entropy")
    history = first_step(net, y=MASKS, validation=(ONE_HOT, MASKS), sample_weight=MASKS + 1, **options)
    assert history["accuracy"] == history["val_accuracy"] == 1
    assert net(tn.Input((3, 6, 8)), training=True).shape == (3, 3, 4)
    with pytest.raises(ValueError, match="call the model with training=True"):
        tn.Step(lambda x: ops.mean(net(x)), update=net, optimizer=tn.SGD())(ONE_HOT)


def test_images_follow_with_interpolation_and_at_their_own_size():
    def loss(*layers, y=ONE_HOT):
        return first_step(copying(*layers), y=y)["loss"]

    assert loss(tn.RandomAffine(30, scale=0.2), tn.Mixup(1), tn.RandomFlip()) < 1e-12
    assert loss(tn.RandomAffine(30, fill=5, target_fill=5)) < 1e-12
    assert loss(tn.RandomAffine(30, target_interpolation="nearest")) > 0.01
    assert loss(tn.RandomCrop(padding=2), tn.Upsample2D(2), y=ONE_HOT.repeat(2, 2).repeat(2, 3)) == 0
    assert loss(tn.RandomErasing(1)) > 0.01  # A change of values leaves the target, as a denoiser needs.


@pytest.mark.parametrize("layer", [tn.RandomFlip, lambda: tn.RandomCrop(padding=2), lambda: tn.Mixup(1)])
def test_missing_targets_stay_left_out(layer):
    y = np.where(MASKS[:, None] == 0, np.nan, ONE_HOT)
    assert first_step(copying(layer()), y=y, sample_weight=MASKS > 0)["loss"] < 1e-12


@pytest.mark.parametrize("options", [{}, {"ignore_label": 1, "class_weight": [1, 2, 3, 4]}])
def test_mixed_labels_blend_their_losses_as_in_pytorch(options):
    """The inputs are their own labels as one-hot, so once mixed they are both the logits and the soft targets."""
    torch, labels = require("torch"), np.arange(4)

    def step(loss):
        return first_step(copying(tn.Mixup(2), shape=4, backend="numpy"), np.eye(4), labels, loss=loss)["loss"]

    shares = np.array([4 * step(lambda y, _, c=c: y[c] * (y[c] > 0.5)) for c in labels])
    mixed = np.diag(shares) + np.roll(np.diag(1 - shares), 1, 1)
    by_class = np.array(options.get("class_weight", [1] * 4), float) * (labels != options.get("ignore_label"))
    total = torch.nn.functional.cross_entropy(*map(torch.tensor, (mixed, mixed, by_class)), reduction="sum")
    assert shares.max() < 0.99
    assert step(tn.CrossEntropy(**options)) == pytest.approx(total.item() / (mixed @ by_class).sum(), rel=1e-5)


def test_labels_of_whole_images_stay():
    net = copying(tn.RandomAffine(30, shift=0.3), tn.GlobalMaxPool2D(), tn.Reshape((3, 1, 1)))
    images = np.broadcast_to(ONE_HOT[..., :1, :1], ONE_HOT.shape)
    assert first_step(net, images, MASKS[:, :1, :1], loss="cross_entropy", metrics=["accuracy"])["accuracy"] == 1


@pytest.mark.parametrize(("numbers", "options"), [(1, {}), (3, {"move_targets": False})])
def test_a_single_number_stays_and_so_do_several_if_asked(numbers, options):
    net = copying(tn.RandomFlip(**options), tn.GlobalMaxPool2D(), tn.Dense(numbers))
    assert first_step(net, y=net.predict(ONE_HOT))["loss"] < 1e-12


def test_a_run_repeats_resumes_and_survives_saving(tmp_path):
    def build(seed=0):
        layers = [tn.RandomAffine(20), tn.Mixup(), tn.GaussianNoise(0.1), tn.Conv2D(3, 1, weight_init="ones")]
        return tn.Sequential(layers, (3, 6, 8), seed=seed)

    def train(net, epochs, **options):
        fit(net, ONE_HOT, MASKS, loss="cross_entropy", epochs=epochs, batch_size=7, **options)
        return net

    unbroken, resume = train(build(), 2), tn.Checkpoint(tmp_path / "run", resume=True)
    train(build(), 1, checkpoint=resume)
    assert_same(train(build(None), 2, checkpoint=resume), unbroken)
    build().save(tmp_path / "net")
    assert_same(train(tn.load(tmp_path / "net"), 2), unbroken)


def two_inputs(first, second):
    a, b = tn.Input((3, 6, 8)), tn.Input((3, 6, 8))
    return tn.Graph([a, b], tn.ScaleShift()(first(a) + second(b)))


def test_inputs_that_change_apart_are_refused_and_together_are_not():
    for layer, message in ((tn.RandomFlip, "all images together"), (tn.Mixup, "all inputs together")):
        with pytest.raises(ValueError, match=message):
            first_step(two_inputs(layer(), layer()), [ONE_HOT, ONE_HOT])
        inputs = tn.Input((3, 6, 8)), tn.Input((3, 6, 8))
        net = tn.Graph(inputs, tn.ScaleShift()(tn.Add()(*layer()(*inputs))))
        assert first_step(net, [ONE_HOT, ONE_HOT], 2 * ONE_HOT)["loss"] < 1e-12


@pytest.mark.parametrize(
    ("layers", "y", "loss", "message"),
    [
        (lambda: [tn.RandomAffine(9, target_fill=255)], MASKS, "cross_entropy", "target_fill holds 255"),
        (lambda: [tn.RandomAffine(9)], ONE_HOT, lambda y, t: ops.mean(abs(y - t)), "give the layer a target_fill"),
        (lambda: [tn.RandomAffine(9), tn.Crop2D(1)], ONE_HOT[..., 1:-1, 1:-1], "mse", "move_targets=False"),
        (lambda: [tn.RandomFlip(), tn.Flatten()], ONE_HOT.reshape(16, -1), "mse", "as a vector"),
        (lambda: [tn.RandomFlip(), tn.GlobalMaxPool2D()], np.ones((16, 3)), "mse", "boxes or key points"),
        (lambda: [tn.RandomCrop((3, 4))], ONE_HOT, "mse", "predict_whole=True"),
        (lambda: [tn.RandomCrop((2, 4))], ONE_HOT[..., :2, :4], "mse", "move_targets=False"),
        (lambda: [tn.RandomCrop((6, 4))], ONE_HOT[..., :4], "mse", "predict_whole=True"),
    ],
)
def test_targets_that_cannot_follow_are_refused(layers, y, loss, message):
    with pytest.raises(ValueError, match=message):
        first_step(copying(*layers()), y=y, loss=loss)
