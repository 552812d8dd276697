"""A validation split, labels that are text, and scaling that is measured on the data."""

import copy

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import LABELS, X, Y, assert_same, fit, plain
from tests.helpers.support import require
from tinynet.training.split import split_rows

NAMES = np.array(["ant", "bee", "cat"])


@pytest.mark.parametrize("stepwise", [False, True])
def test_a_split_trains_as_its_two_parts_do(stepwise):
    net, twin, weights, x = plain(), plain(), np.arange(50), X.copy()
    options = {
        "loss": tn.CrossEntropy(class_weight="balanced"),
        "epochs": 2,
        "on_batch": (lambda run: x) if stepwise else None,
    }
    train, held = split_rows(50, 0.2, LABELS)
    fit(net, x, LABELS, sample_weight=weights, validation=0.2, **options)
    validation = X[held], LABELS[held], weights[held]
    fit(twin, X[train], LABELS[train], sample_weight=weights[train], validation=validation, **options)
    assert_same(net, twin)
    assert net.history == twin.history


def test_a_split_is_shuffled_and_stratified_and_keeps_rare_classes():
    labels = np.repeat([0, 1, 2, 3], [70, 20, 9, 1])
    train, held = split_rows(100, 0.2, labels)
    assert sorted([*train, *held]) == list(range(100))
    assert np.bincount(labels[held]).tolist() == [14, 4, 2]
    assert np.ptp(held[:14]) > 40


@pytest.mark.parametrize("container", ["list", "array", "bytes", "str", "category"])
def test_text_labels_train_as_their_numbers_do(container):
    text = NAMES[LABELS]
    if container == "bytes":
        text = text.astype("S")
    elif container != "array":
        text = text.tolist() if container == "list" else require("pandas").Series(text, dtype=container)
    net, twin = plain(), plain()
    fit(net, y=text, loss="cross_entropy", validation=0.2)
    fit(twin, y=LABELS, loss="cross_entropy", validation=0.2)
    assert_same(net, twin)
    assert net.classes == ("ant", "bee", "cat")
    assert net.classify(X).tolist() == NAMES[twin.predict(X).argmax(1)].tolist()
    assert net.evaluate(X, text, loss="cross_entropy").accuracy == np.mean(twin.classify(X) == LABELS)


def test_the_classes_stay_with_the_model(tmp_path):
    net, other = plain(), plain()
    net.classes = NAMES[::-1]
    fit(net, [(X[:2], ["ant", "ant"])], None, loss="cross_entropy", checkpoint=tmp_path / "run")
    other.load_weights(tmp_path / "run")
    for model in (tn.load(tmp_path / "run"), other, copy.deepcopy(net), net.clone(), net.quantize(X, tolerance=None)):
        assert model.classes == ("cat", "bee", "ant")
    onnx = require("onnx")
    net.export_onnx(tmp_path / "net.onnx")
    assert '["cat", "bee", "ant"]' in [entry.value for entry in onnx.load(tmp_path / "net.onnx").metadata_props]


def test_one_output_stands_for_two_classes_and_a_checkpoint_compares_them(tmp_path):
    def run(names):
        net = tn.Sequential([tn.Dense(1)], 6, backend="numpy", seed=0)
        checkpoint = tn.Checkpoint(tmp_path / "run", resume=True)
        fit(net, y=np.where(X[:, 0] > 0, *names), loss="binary_cross_entropy", checkpoint=checkpoint)
        return net

    net = run(["yes", "no"])
    assert net.classify(X).tolist() == np.where(net.predict(X)[:, 0] > 0, "yes", "no").tolist()
    with pytest.raises(ValueError, match="list of classes"):
        run(["up", "down"])


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("holds 2 classes", {"y": NAMES[LABELS % 2]}),
        ("sample 1 of y of validation holds 'dog'", {"y": NAMES[LABELS], "validation": (X[:2], ["ant", "dog"])}),
        ("sample 49 of y holds None", {"y": [*NAMES[LABELS[1:]], None]}),
        ("no class names", {"x": [(X, NAMES[LABELS])], "y": None}),
        ("cannot be split", {"x": [(X, LABELS)], "y": None, "validation": 0.2}),
        ("must be below 1", {"y": LABELS, "validation": 20}),
        ("one of each of the 3 classes", {"y": LABELS, "validation": 0.97}),
    ],
)
def test_refusals_change_nothing(message, options):
    net = plain()
    with pytest.raises(ValueError, match=message):
        fit(net, loss="cross_entropy", **options)
    assert net.classes is None
    assert_same(net, plain())


def test_normalize_from_data():
    images = np.random.default_rng(0).integers(0, 256, (9, 3, 4, 5), np.uint8)
    images[:, 2] = 7
    result = tn.Sequential([tn.Normalize.from_data(images)], (3, 4, 5)).predict(images)
    np.testing.assert_allclose(result.mean((0, 2, 3)), 0, atol=1e-6)
    np.testing.assert_allclose(result.std((0, 2, 3)), [1, 1, 0], atol=1e-6)
    layer = tn.Normalize.from_data(Y.astype(float) + 1e6, per_channel=False)
    assert (layer.mean - 1e6, layer.std) == pytest.approx((Y.mean(), Y.std()), abs=1e-6)
    with pytest.raises(ValueError, match="NaN or infinity"):
        tn.Normalize.from_data([[1.0], [np.inf]])


@pytest.mark.parametrize("as_series", [False, True])
def test_class_weights_go_by_the_names_of_the_classes(as_series):
    def loss(weights):
        return tn.CrossEntropy(class_weight=weights) + tn.Focal(class_weight=weights)

    by_name = require("pandas").Series({"cat": 3, "ant": 0.5}) if as_series else {"cat": 3, "ant": 0.5}
    net, twin = plain(), plain()
    history = fit(net, y=NAMES[LABELS], loss=loss(by_name), metrics=[loss(by_name)], validation=0.2)
    assert history == fit(twin, y=LABELS, loss=loss([0.5, 1, 3]), metrics=[loss([0.5, 1, 3])], validation=0.2)
    assert net.evaluate(X, LABELS, loss=loss(by_name)).loss == twin.evaluate(X, LABELS, loss=loss([0.5, 1, 3])).loss
    with pytest.raises(ValueError, match=r"names \['dog'\], but the classes are 'ant'"):
        fit(net, y=LABELS, loss=loss({"dog": 2}))
    with pytest.raises(ValueError, match="needs labels that are text"):
        fit(twin, y=LABELS, loss=loss(by_name))


def test_a_missing_label_is_named_wherever_it_is():
    with pytest.raises(ValueError, match="sample 0 of y holds None"):
        fit(plain(), y=[None, *NAMES[LABELS[1:]]], loss="cross_entropy")


def test_a_segmenter_classifies_an_image_of_any_size():
    net = tn.Sequential([tn.Conv2D(2, 2, stride=2), tn.Deconv2D(3, 2, stride=2)], (1, 4, 4), backend="numpy")
    net.classes, image = NAMES, X[None, None, :7, :5]
    np.testing.assert_array_equal(
        net.classify(image, any_size=True), NAMES[net.predict(image, any_size=True).argmax(1)]
    )
