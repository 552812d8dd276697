"""`tinynet.sklearn` on raw tables. conformance.py has scikit-learn's own checks."""

import datetime
import decimal
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.helpers.support import calls_of, require
from tinynet.backends.cpu import CpuBackend

pd = require("pandas")
require("sklearn")

from sklearn.exceptions import NotFittedError  # noqa: E402
from sklearn.model_selection import GridSearchCV  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.preprocessing import OneHotEncoder  # noqa: E402

from tinynet.sklearn import Classifier, Regressor  # noqa: E402

X = np.random.default_rng(0).normal(size=(60, 3))
LABELS = X.argmax(1)


def houses(rows=300):
    """A raw frame, and prices that depend on each of its columns."""
    rng = np.random.default_rng(rows)
    area, town, days = rng.uniform(1e5, 9e5, rows), rng.integers(3, size=rows), rng.integers(900, size=rows)
    plot, lift = rng.integers(3, size=rows), rng.integers(2, size=rows)
    frame = pd.DataFrame(
        {
            "area": area,
            "town": np.array(["Ely", "Rye", None])[town],
            "plot": pd.Categorical(np.array([10, 20, 30])[plot]),
            "lift": pd.array(np.where(lift, True, None), "boolean"),
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
        }
    )
    return frame, 1e12 + area + 2e5 * town + 4e5 * (plot == 1) + 3e5 * lift + 500 * days


def test_a_raw_frame_with_unscaled_targets_or_text_labels():
    (frame, price), (new_frame, new_price) = houses(), houses(100)
    regressor = Regressor(random_state=0).fit(frame, price)
    assert regressor.categorical_features_ == [1, 2]
    assert regressor.score(new_frame, new_price) > 0.98
    assert regressor.loss_curve_[-1] < 0.1 * regressor.loss_curve_[0]
    labels, new_labels = (pd.Series(np.where(y > np.median(price), "dear", "cheap")) for y in (price, new_price))
    classifier = Classifier(random_state=0).fit(frame, labels)
    assert list(classifier.classes_) == ["cheap", "dear"]
    assert classifier.score(new_frame, new_labels) > 0.9
    assert_allclose(np.exp(classifier.predict_log_proba(new_frame)), classifier.predict_proba(new_frame))


def test_the_inputs_are_standardised_numbers_flags_and_categories():
    table = [[1, 5, "a"], [3, 5, "b"], [np.nan, 5, None]]
    encode = Regressor(epochs=1).fit(table, [0, 1, 2]).encode
    assert_array_equal(encode(table), [[-1, 0, 0, 1, 0, 0], [1, 0, 0, 0, 1, 0], [0, 0, 1, 0, 0, 1]])
    assert_array_equal(encode([[7, 99, "new"]]), [[5, 0, 0, 0, 0, 0]])


def test_the_types_that_hold_the_same_values_do_not_matter():
    day, zone = datetime.date(2020, 1, 2), datetime.timezone(datetime.timedelta(hours=1))
    plain = pd.DataFrame(
        {"n": [1.5, 2, np.nan], "c": pd.Categorical([1, 2, None]), "t": pd.to_datetime([0, day, None])}
    )
    odd = pd.DataFrame(
        {
            "n": [decimal.Decimal("1.5"), " 2", ""],
            "c": [1.0, "2", pd.NA],
            "t": [datetime.datetime(1970, 1, 1, 1, tzinfo=zone), "2020-01-02", pd.NaT],
        }
    )
    encode = Regressor(epochs=1).fit(plain, [0, 1, 2]).encode
    assert_array_equal(encode(odd), encode(plain))


def test_a_weight_counts_as_repeated_rows_in_any_order():
    weights = np.arange(len(X)) % 4
    weighted = Classifier(random_state=0).fit(X, LABELS, sample_weight=weights)
    repeated = Classifier(random_state=0).fit(X.repeat(weights, 0)[::-1], LABELS.repeat(weights)[::-1])
    assert_array_equal(weighted.predict_proba(X), repeated.predict_proba(X))
    calm = Regressor(learning_rate=3e-4, epochs=2000, random_state=0)  # so that the last batches' noise averages out
    assert calm.fit([[0], [0]], [0, 10], [0.3, 0.1]).predict([[0]]) == pytest.approx(2.5, abs=0.1)


def test_estimators_that_share_plans_keep_their_own_weights():
    def probabilities(seed):
        return Classifier(dropout=0.1, random_state=seed).fit(X, LABELS).predict_proba(X)

    first = Classifier(dropout=0.1, random_state=0).fit(X, LABELS)
    expected = list(map(probabilities, range(4)))
    assert not np.array_equal(*expected[:2])
    assert_array_equal(first.predict_proba(X), expected[0])
    assert_array_equal(pickle.loads(pickle.dumps(first)).predict_proba(X[:1]), expected[0][:1])
    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(list(pool.map(probabilities, range(4))), expected)


def test_a_search_in_a_pipeline_plans_once():
    pipeline = make_pipeline(OneHotEncoder(), Classifier(7, random_state=0))
    grid = {
        "classifier__learning_rate": [1e-6, 0.03],
        "classifier__weight_decay": [0, 0.1],
        "classifier__epochs": [9, 20],
    }
    with calls_of(CpuBackend.compile) as plans:
        search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(LABELS[:, None], LABELS)
    assert len(plans) == 2  # one to train and one to predict
    assert (search.best_score_, search.best_params_["classifier__learning_rate"]) == (1, 0.03)


def test_back_ends_learn_the_same_and_give_their_network(cpu_backend):
    settings = {"hidden_layer_sizes": 4, "epochs": 2, "random_state": 0}
    regressor = Regressor(backend=cpu_backend.chosen_by, **settings).fit(X, X[:, :2] * 100)
    expected = Regressor(backend="numpy", **settings).fit(X, X[:, :2] * 100).predict(X)
    assert_allclose(regressor.predict(X), expected, atol=1e-3)
    outputs = regressor.to_model().to("numpy").predict(regressor.encode(X))
    assert_allclose(outputs * regressor.target_scale_ + regressor.target_mean_, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("x", "y", "settings", "message"),
    [
        (
            pd.DataFrame({"age": [*map(str, range(59)), "?"]}),
            LABELS,
            {},
            r"column 'age' of X holds numbers, but also \['\?'\]",
        ),
        (np.where(X[7, 2] == X, np.inf, X), LABELS, {}, "row 7 of column 2 of X holds inf"),
        (X[:2], pd.Series(["a", None]), {}, "no label in row 1"),
        (pd.DataFrame({"a": []}), [], {}, "0 sample"),
        (X, LABELS, {"hidden_layer_sizes": (8, 0)}, "hidden_layer_sizes"),
        (X, LABELS, {"learning_rate": 0}, "learning_rate"),
    ],
)
def test_bad_input_is_named_and_leaves_no_stale_model(x, y, settings, message):
    classifier = Classifier(epochs=1).fit(X, LABELS).set_params(**settings)
    with pytest.raises(ValueError, match=message):
        classifier.fit(x, y)
    with pytest.raises(NotFittedError):
        classifier.predict(X)


def test_targets_whose_variance_would_overflow_are_refused():
    with pytest.raises(ValueError, match=r"y holds a number .* beyond"):
        Regressor(epochs=1).fit(X, X[:, 0] * 1e160)


def test_text_in_a_numeric_column_is_named():
    regressor = Regressor(epochs=1).fit(X, LABELS)
    with pytest.raises(ValueError, match=r"column 1 of X held numbers in fit.*'high'"):
        regressor.predict([[0, "high", 0]])


@pytest.mark.parametrize("form", ["${:,}.50", "{},5", "{} %", "{:,}", "€ {}"])
def test_numbers_that_are_formatted_as_text_are_not_taken_for_categories(form):
    frame = require("pandas").DataFrame({"price": [form.format(50 * n) for n in range(len(X))]})
    with pytest.raises(ValueError, match="column 'price' of X holds numbers that are formatted"):
        Regressor(epochs=1).fit(frame, LABELS)
    assert Regressor(epochs=1).fit(frame.astype("category"), LABELS).categorical_features_ == [0]


@pytest.mark.parametrize("form", ["{}_1", "10.0.0.{}", "A{}"])
def test_codes_that_resemble_numbers_are_categories(form):
    assert Regressor(epochs=1).fit([[form.format(n)] for n in range(len(X))], LABELS).categorical_features_ == [0]


def test_times_in_any_zone_count_as_in_utc():
    pd = require("pandas")
    times = pd.Series(pd.date_range("2020-03-28", periods=len(X), freq="h", tz="UTC")).mask(LABELS == 0)
    frames = [each.to_frame() for each in (times.dt.tz_localize(None), times.dt.tz_convert("Europe/Paris"))]
    regressor = Regressor(epochs=1).fit(frames[0], LABELS)
    assert_array_equal(*map(regressor.encode, frames))


def test_a_few_rows_that_repeat_are_trained_on_as_many_and_limit_the_batch():
    x = np.random.default_rng(0).integers(2, size=(1000, 5))
    assert Classifier(random_state=0).fit(x, x.sum(1) % 2).score(x, x.sum(1) % 2) == 1
    whole, beyond = (Regressor(epochs=2, batch_size=size, random_state=0).fit(X, LABELS) for size in (len(X), 10**9))
    assert_array_equal(whole.predict(X), beyond.predict(X))
