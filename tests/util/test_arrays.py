"""Frames, Series, sparse and masked arrays, at each place where the API takes an array."""

from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinynet as tn
from tests.helpers.support import require
from tinynet._util.arrays import real_array

pd, sparse = require("pandas"), require("scipy.sparse")

TABLE = np.array([[1.5, 2, 0], [0.25, 1, 1], [-3, 0, 1], [2, 4, 0]])
LABELS = np.array([2, 0, 1, 2])


def model(*first):
    return tn.Sequential([*first, tn.Dense(3)], 3, seed=0)


def fit_results(x, y, loss="mse", **options):
    net = model()
    return [*net.fit(x, y, loss=loss, progress=False, **options).values(), net.layers[0].weight]


def step_losses(x, **options):
    net = model()
    return tn.Step(lambda x: net(x) ** 2, tn.SGD(0.1), net).run(x, batch_size=2, **options)


def assign_and_read(name, value):
    net = tn.Sequential([tn.Dense(4)], 3)
    setattr(net.layers[0], name, value)
    return getattr(net.layers[0], name)


def predict_formula(formula):
    x = tn.Input(4)
    return tn.Graph(x, formula(x)).predict(TABLE.T)


USES_OF_TABLES = {
    "predict": lambda x: model().predict(x),
    "fit": lambda x: fit_results(x, x, validation=(x, x)),
    "stream": lambda x: fit_results([(x, TABLE)], None),
    "evaluate": lambda x: model().evaluate(TABLE, x, loss="mse").loss,
    "step": step_losses,
    "calibration": lambda x: model().quantize(x).predict(TABLE),
    "layer outputs": lambda x: list(model().layer_outputs(x).values()),
    "gradient check": lambda x: tn.gradient_check(tn.ops.tanh, x),
    "weight": lambda x: assign_and_read("weight", x),
    "initializer": lambda x: tn.Sequential([tn.Dense(4, weight_init=lambda *_: x)], 3).layers[0].weight,
    "corrupt": lambda x: tn.datasets.corrupt(x, 0.5, seed=0),
    "picture": lambda x: np.asarray(tn.pictures.to_image(x, limits=None)),
    "grid": lambda x: np.asarray(tn.pictures.image_grid([x, x], limits=None)),
}
USES_OF_COLUMNS = {
    "labels": lambda y: fit_results(TABLE, y, "cross_entropy"),
    "sample weights": lambda w: fit_results(TABLE, TABLE, sample_weight=w),
    "order": lambda rows: step_losses(TABLE, order=rows),
    "bias": lambda bias: assign_and_read("bias", bias),
    "normalize": lambda mean: tn.Sequential([tn.Normalize(mean, mean + 1)], 4).predict(TABLE.T),
    "operand": lambda c: predict_formula(lambda x: c * x - c),
    "class weights": lambda w: fit_results(TABLE, LABELS, tn.CrossEntropy(class_weight=w[:3])),
}


@pytest.mark.parametrize("use", USES_OF_TABLES.values(), ids=USES_OF_TABLES)
def test_every_kind_of_table_gives_the_result_of_its_array(use):
    frame = pd.DataFrame(TABLE, index=[9, 7, 8, 6]).astype({1: int, 2: bool})
    expected = use(TABLE)
    for table in (frame, frame.convert_dtypes(), frame.to_numpy(), sparse.csr_matrix(TABLE), np.ma.array(TABLE)):
        np.testing.assert_equal(use(table), expected)
    masked = np.ma.masked_equal(TABLE, -3)
    for table in (masked, list(masked), [list(row) for row in masked]):
        with pytest.raises(ValueError, match=r"\[2.*filled"):
            use(table)


@pytest.mark.parametrize("use", USES_OF_COLUMNS.values(), ids=USES_OF_COLUMNS)
def test_every_kind_of_series_gives_the_result_of_its_array(use):
    expected = use(LABELS)
    for dtype in ("int64", "Int64", "UInt8", object):
        np.testing.assert_equal(use(pd.Series(LABELS, dtype=dtype)), expected)
    with pytest.raises(ValueError, match=r"masked at \[2\]"):
        use(np.ma.masked_equal(LABELS, 1))


def test_a_series_of_class_weights_goes_by_its_index():
    labels = pd.Series([2, 2, 2, 0, 0, 1])
    weights = tn.CrossEntropy(class_weight=6 / labels.value_counts()).class_weight  # the commonest comes first
    assert weights == {0: 3, 1: 6, 2: 2}
    assert tn.BinaryCrossEntropy(class_weight=(labels != 1).value_counts()).class_weight == {0: 1, 1: 5}
    with pytest.raises(ValueError, match="number or name once"):
        tn.CrossEntropy(class_weight=pd.Series([1, 2], ["dog", "dog"]))


@pytest.mark.parametrize("dtype", ["Float64", "Int64", "boolean", "category", object])
def test_a_missing_value_names_its_sample(dtype):
    frame = pd.DataFrame({"a": TABLE[:, 0], "b": pd.Series([1, 0, None, 1], dtype=dtype), "c": True})
    with pytest.raises(ValueError, match="sample 2 of x holds nan"):
        model().predict(frame)


@pytest.mark.parametrize("column", [["1", "2"], pd.Categorical(["a", "b"]), pd.to_datetime([0, 1]), [1j, 2j]])
def test_a_column_that_is_not_numbers_is_named(column):
    with pytest.raises(TypeError, match="column 'town' of x must be"):
        model().predict(pd.DataFrame({"a": 1.0, "b": True, "town": column}))


def test_other_containers_convert_and_a_huge_sparse_matrix_is_refused():
    assert_array_equal(real_array(pd.Series(list(TABLE)), "x"), TABLE)
    assert_array_equal(real_array([Decimal("1.5"), True, 2], "x"), [1.5, 1, 2])
    assert np.shares_memory(real_array(pd.DataFrame(TABLE, copy=False), "x"), TABLE)
    assert tn.ConnectionTable(pd.DataFrame({"a": [1, 0], "b": True})) == tn.ConnectionTable([[1, 1], [0, 1]])
    with pytest.raises(ValueError, match="sparse matrix of shape"):
        real_array(sparse.csr_matrix((2**10, 2**30)), "x")
