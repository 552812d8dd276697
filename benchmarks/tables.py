"""`tinynet.sklearn`'s estimators with no arguments against scikit-learn's scaled perceptrons.

    python -m benchmarks.tables bundled large search

The peer is an `MLPClassifier` or `MLPRegressor` with its defaults, behind a `StandardScaler`. The regressor's targets
are scaled too, without which it scores far worse. Scores are accuracy or R².
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn import datasets
from sklearn.base import is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, ShuffleSplit, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tinynet.sklearn import Classifier, Regressor

BUNDLED = ("iris", "wine", "breast_cancer", "digits", "diabetes", "linnerud")
LARGE_ROWS = 100_000


def peer_of(estimator: Any) -> Any:
    seed = estimator.random_state
    if is_classifier(estimator):
        return make_pipeline(StandardScaler(), MLPClassifier(random_state=seed))
    regressor = TransformedTargetRegressor(MLPRegressor(random_state=seed), transformer=StandardScaler())
    return make_pipeline(StandardScaler(), regressor)


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - started


def compare(name: str, x: Any, y: Any, seeds: int, folds: Any) -> None:
    """Print mean scores over the seeds, and the median time of a cross-validation. Ours plans during its first."""
    ours = [(Regressor if y.dtype.kind == "f" else Classifier)(random_state=seed) for seed in range(seeds)]
    (scores, times), (peer_scores, peer_times) = (
        zip(*(timed(cross_val_score, estimator, x, y, cv=folds) for estimator in side), strict=True)
        for side in (ours, map(peer_of, ours))
    )
    seconds, peer_seconds = np.median(times), np.median(peer_times)
    print(
        f"| {name} | {np.mean(scores):.3f} | {np.mean(peer_scores):.3f} | {seconds * 1e3:,.0f} | {times[0] * 1e3:,.0f} "
        f"| {peer_seconds * 1e3:,.0f} | {peer_seconds / seconds:.1f} |",
        flush=True,
    )


def large_sets() -> Iterator[tuple[Any, ...]]:
    """None of these generators had a part in choosing the defaults."""
    x, y = datasets.make_hastie_10_2(LARGE_ROWS, random_state=0)
    yield "hastie_10_2", x, y.astype(int)
    yield "blobs", *datasets.make_blobs(LARGE_ROWS, 20, centers=30, cluster_std=8, random_state=0)
    yield "friedman2", *datasets.make_friedman2(LARGE_ROWS, noise=50, random_state=0)
    yield "sparse_uncorrelated", *datasets.make_sparse_uncorrelated(LARGE_ROWS, 40, random_state=0)


def search() -> None:
    """Time a search over 200 settings of one shape, and again once the plans exist."""
    grid = {"learning_rate": np.geomspace(1e-3, 0.1, 10), "weight_decay": np.geomspace(0.01, 5, 10), "epochs": [20, 40]}
    searcher, data = GridSearchCV(Classifier(96, random_state=0), grid), datasets.load_wine(return_X_y=True)
    first, again = (timed(searcher.fit, *data)[1] for _ in range(2))
    print(f"200 settings × 5 folds on wine: {first:.2f} s with planning, {again:.2f} s without")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Race tinynet.sklearn against scikit-learn's perceptrons.")
    parser.add_argument("parts", nargs="+", choices=["bundled", "large", "search"])
    parser.add_argument("--seeds", type=int, default=5, help="for the bundled data sets")
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore", ConvergenceWarning)
    if {"bundled", "large"} & set(options.parts):
        print("| Data | Score | MLP's | ms | First run, ms | MLP's, ms | Times as fast |\n|---" + "|--:" * 6 + "|")
    for name in BUNDLED if "bundled" in options.parts else ():
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        compare(name, x, y, options.seeds, folds=5)
    for name, x, y in large_sets() if "large" in options.parts else ():
        compare(name, x, y, seeds=1, folds=ShuffleSplit(1, test_size=0.2, random_state=0))
    if "search" in options.parts:
        search()


if __name__ == "__main__":
    main()
