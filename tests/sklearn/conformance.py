"""scikit-learn's own checks of an estimator, and the promised scores. Only .ci/sklearn runs them."""

import numpy as np
import pytest
from sklearn import datasets
from sklearn.base import is_classifier
from sklearn.model_selection import RepeatedKFold, cross_val_score
from sklearn.utils import estimator_checks

from benchmarks.tables import BUNDLED, peer_of
from tinynet.sklearn import Classifier, Regressor


@pytest.mark.parametrize("estimator", [Classifier(), Regressor(), Classifier((8, 8), dropout=0.1)], ids=str)
def test_every_check_passes(estimator):
    results = estimator_checks.check_estimator(estimator)
    assert {result["status"] for result in results} == {"passed"}
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", BUNDLED)
def test_the_defaults_score_as_well_as_a_scaled_perceptron(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    ours = (Regressor if y.dtype.kind == "f" else Classifier)(random_state=0)
    folds = RepeatedKFold(n_splits=5, n_repeats=2, random_state=0)
    score, peer_score = (np.mean(cross_val_score(each, x, y, cv=folds)) for each in (ours, peer_of(ours)))
    assert score >= peer_score - is_classifier(ours) / len(x)  # One row may fall either way on another processor.


def test_vulkan_learns_the_same(gpu):
    x, y = datasets.load_iris(return_X_y=True)
    on_gpu, on_cpu = (Classifier(8, epochs=2, backend=name, random_state=0).fit(x, y) for name in ("vulkan", "auto"))
    np.testing.assert_allclose(on_gpu.predict_proba(x), on_cpu.predict_proba(x), atol=1e-4)
