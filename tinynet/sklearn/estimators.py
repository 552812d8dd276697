"""`Classifier` and `Regressor`: multilayer perceptrons behind scikit-learn's interface."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from tinynet._util.checks import check_float, check_int, check_positive
from tinynet.ir.tensor import Array
from tinynet.model.model import Sequential
from tinynet.sklearn import networks, recipe
from tinynet.sklearn.columns import LARGEST_NUMBER, as_table, find_categorical, is_missing, read_columns
from tinynet.sklearn.features import FeatureEncoder
from tinynet.sklearn.sampling import merge_equal_rows, orders


def _checked_weights(sample_weight: Any, rows: int) -> Array:
    if sample_weight is None:
        return np.ones(rows)
    weights: Array = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight needs a number for each of the {rows} rows, but has shape {weights.shape}")
    if weights.min() < 0:
        raise ValueError(f"sample_weight must not be negative, but is {weights.min()} for row {weights.argmin()}")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row, which leaves nothing to learn from")
    return weights


def _is_plain_target(y: Any, weights: Array, kinds: str) -> bool:
    """Return whether `y` can do without scikit-learn's checks, which take a good part of a small table's fit."""
    return (
        type(y) is np.ndarray and y.dtype.kind in kinds and y.ndim in (1, 2) and y.size > 0 and len(y) == len(weights)
    )


def _checked_labels(y: Any, weights: Array) -> Array:
    labels: Array = column_or_1d(y, warn=True)
    check_consistent_length(labels, weights)
    if labels.dtype.kind in "Of" and any(missing := list(map(is_missing, labels))):
        raise ValueError(f"y has NaN or no label in row {missing.index(True)}; leave such rows out")
    check_classification_targets(labels)
    return labels


def _generator(random_state: Any) -> np.random.Generator:
    """A number is the seed itself, since seeding a legacy `RandomState` takes as long as twenty steps of training."""
    if isinstance(random_state, Integral):
        return np.random.default_rng(check_int(random_state, "random_state", 0))
    return np.random.default_rng(check_random_state(random_state).randint(2**31))


class _Perceptron(BaseEstimator):  # type: ignore[misc]
    """What the two estimators share: the settings, the preprocessing of X and the network."""

    def __init__(
        self,
        hidden_layer_sizes: int | Iterable[int] | None = None,
        *,
        activation: str = "relu",
        dropout: float = 0.0,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        max_categories: int = 100,
        backend: str = "auto",
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.dropout = dropout
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.max_categories = max_categories
        self.backend = backend
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_weights" in vars(self)

    def _encode_targets(self, y: Any, weights: Array) -> tuple[Array, int]:
        """Learn what the outputs stand for. Return the targets and the number of outputs."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new network on a table `X` and targets `y`. A row of weight 2 counts as two, and one of 0 as none."""
        self.__dict__.pop("_weights", None)  # After an error, the old network must not meet the new preprocessing.
        table = as_table(X)
        validate_data(self, table, y, skip_check_array=True)
        weights = _checked_weights(sample_weight, table.shape[0])
        targets, outputs = self._encode_targets(y, weights)
        self.categorical_features_ = find_categorical(table)
        columns = read_columns(table, self.categorical_features_)
        if not weights.all():
            kept = weights > 0
            columns, targets, weights = columns.rows(kept), targets[kept], weights[kept]
        with config_context(skip_parameter_validation=True):
            self._encoder = FeatureEncoder(columns, weights, check_int(self.max_categories, "max_categories", 2))
        x = self._encoder.encode(columns)
        rows, weights = merge_equal_rows(x, targets, weights)
        total_weight = float(weights.sum())
        size = recipe.effective_rows(len(rows), total_weight)
        self._architecture = self._choose_architecture(size, x.shape[1], outputs)
        settings = self._choose_settings(size, total_weight)
        rng = _generator(self.random_state)
        rounds = orders(rows, weights, settings.steps, settings.batch_size, rng)
        self._weights, losses = networks.train(self._architecture, settings, (x, targets), rounds, rng)
        # The rounds do not end where epochs do, so the steps are cut into `n_iter_` runs and each is averaged.
        starts = np.arange(self.n_iter_) * settings.steps // self.n_iter_
        self.loss_curve_ = (np.add.reduceat(losses, starts) / np.diff(starts, append=settings.steps)).tolist()
        return self

    def _choose_architecture(self, rows: int, inputs: int, outputs: int) -> networks.Architecture:
        sizes: Any = recipe.default_hidden(rows) if self.hidden_layer_sizes is None else self.hidden_layer_sizes
        sizes = sizes if isinstance(sizes, Iterable) else [sizes]
        if not isinstance(self.activation, str) or not isinstance(self.backend, str):
            raise TypeError(f"activation and backend must be names, not {self.activation!r} and {self.backend!r}")
        return networks.Architecture(
            inputs=inputs,
            hidden=tuple(check_int(size, "hidden_layer_sizes") for size in sizes),
            outputs=outputs,
            activation=self.activation,
            dropout=check_float(self.dropout, "dropout", 0, 1),
            classifies=isinstance(self, ClassifierMixin),
            backend=self.backend,
        )

    def _choose_settings(self, rows: int, total_weight: float) -> networks.Settings:
        def setting(name: str, default: float) -> Any:
            return default if getattr(self, name) is None else getattr(self, name)

        self.n_iter_ = check_int(setting("epochs", recipe.default_epochs(rows)), "epochs")
        batch_size = check_int(setting("batch_size", recipe.default_batch_size(rows)), "batch_size")
        batch_size = min(batch_size, recipe.largest_batch(rows))
        hidden, observations = self._architecture.hidden, max(rows, total_weight)
        learning_rate = check_positive(setting("learning_rate", recipe.default_learning_rate(hidden)), "learning_rate")
        weight_decay = setting("weight_decay", recipe.default_weight_decay(observations, hidden, learning_rate))
        return networks.Settings(
            steps=self.n_iter_ * math.ceil(rows / batch_size),
            batch_size=batch_size,
            learning_rate=learning_rate,
            weight_decay=check_float(weight_decay, "weight_decay", 0),
            label_smoothing=recipe.label_smoothing(observations),
        )

    def encode(self, X: Any) -> Array:
        """Return the network's inputs for a table, as float32."""
        check_is_fitted(self)
        table = as_table(X)
        validate_data(self, table, reset=False, skip_check_array=True)
        return self._encoder.encode(read_columns(table, self.categorical_features_))

    def _outputs(self, X: Any) -> Array:
        x = self.encode(X)
        return networks.predict(self._architecture, self._weights, x)

    def to_model(self) -> Sequential:
        """Return a copy of the network, to save, quantize or export. It takes the results of `encode`."""
        check_is_fitted(self)
        return networks.build(self._architecture, self._weights)


class Classifier(ClassifierMixin, _Perceptron):  # type: ignore[misc]
    """A multilayer perceptron that minimises the cross-entropy, for a raw table and labels of any type.

    X may have categorical, missing and unscaled columns. After `fit`, it has `classes_`, `categorical_features_`,
    `n_iter_` and `loss_curve_`.

    Args:
        hidden_layer_sizes: The units of each hidden layer. By default (128,), or (128, 64) from 1,000 rows on.
        activation: The name of the hidden layers' activation.
        dropout: The share of each hidden layer's outputs that a training step drops.
        epochs: The number of passes over the rows. By default 30, and up to 100 below 100 rows.
        batch_size: The number of rows in a step. By default from 32 to 256, as the table grows.
        learning_rate: AdamW's peak rate, between a linear warm-up and a linear decay. By default 0.02, and less for
            layers of over 128 units.
        weight_decay: AdamW's decay of the weight matrices. By default 20 / √rows for each hidden layer.
        max_categories: The most inputs for one categorical column. Its rarest categories share the last.
        backend: The back end's name.
        random_state: Determines the initial weights, the order of the rows and the dropout masks.
    """

    def _encode_targets(self, y: Any, weights: Array) -> tuple[Array, int]:
        labels = y if _is_plain_target(y, weights, "biuU") and y.ndim == 1 else _checked_labels(y, weights)
        self.classes_, numbers = np.unique(labels, return_inverse=True)
        if labels is y and 2 * len(self.classes_) > len(labels):
            check_classification_targets(labels)  # It warns that such labels may be amounts.
        return numbers, max(2, len(self.classes_))

    def _logits(self, X: Any) -> Array:
        return self._outputs(X)[:, : len(self.classes_)]

    def predict(self, X: Any) -> Array:
        """Return the most probable class of each row."""
        best = self._logits(X).argmax(1)
        return np.asarray(self.classes_[best])

    def predict_proba(self, X: Any) -> Array:
        """Return each row's probabilities, in the order of `classes_`."""
        return np.asarray(softmax(self._logits(X), axis=1))

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithms of `predict_proba`."""
        return np.asarray(log_softmax(self._logits(X), axis=1))


class Regressor(RegressorMixin, _Perceptron):  # type: ignore[misc]
    """A multilayer perceptron that minimises the squared error, for a raw table and one or several unscaled targets.

    X may have categorical, missing and unscaled columns. After `fit`, it has `target_mean_`, `target_scale_`,
    `categorical_features_`, `n_iter_` and `loss_curve_`.

    Args:
        hidden_layer_sizes: The units of each hidden layer. By default (128,), or (128, 64) from 1,000 rows on.
        activation: The name of the hidden layers' activation.
        dropout: The share of each hidden layer's outputs that a training step drops.
        epochs: The number of passes over the rows. By default 30, and up to 100 below 100 rows.
        batch_size: The number of rows in a step. By default from 32 to 256, as the table grows.
        learning_rate: AdamW's peak rate, between a linear warm-up and a linear decay. By default 0.02, and less for
            layers of over 128 units.
        weight_decay: AdamW's decay of the weight matrices. By default 20 / √rows for each hidden layer.
        max_categories: The most inputs for one categorical column. Its rarest categories share the last.
        backend: The back end's name.
        random_state: Determines the initial weights, the order of the rows and the dropout masks.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _encode_targets(self, y: Any, weights: Array) -> tuple[Array, int]:
        if _is_plain_target(y, weights, "f") and np.isfinite(y).all():
            values = y.astype(np.float64, copy=False)
        else:
            values = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y", estimator=self)
            check_consistent_length(values, weights)
        if (largest := np.abs(values).max()) > LARGEST_NUMBER:
            raise ValueError(f"y holds a number of size {largest}, which is beyond ±{LARGEST_NUMBER}; scale it down")
        self.target_mean_ = np.average(values, axis=0, weights=weights)
        self.target_scale_ = np.sqrt(np.average((values - self.target_mean_) ** 2, axis=0, weights=weights))
        standardised = (values - self.target_mean_) / np.where(self.target_scale_, self.target_scale_, 1)
        targets = standardised.reshape(len(values), -1).astype(np.float32)
        return targets, targets.shape[1]

    def predict(self, X: Any) -> Array:
        """Return the targets of each row, in the units and the shape that `fit` had."""
        outputs = self._outputs(X)
        return np.asarray(outputs.reshape(-1, *np.shape(self.target_mean_)) * self.target_scale_ + self.target_mean_)
