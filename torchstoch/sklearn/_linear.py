"""The linear models for scikit-learn's pipelines and searches, with the objectives and main arguments of its own."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, check_random_state, validate_data

from .. import linear
from .._checks import check_count, check_number
from .._warn import warn
from ..linear._fits.epochs import ShortFitWarning
from ..linear._problems.labels import class_factors

_READ_AS: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}


def _checked_weights(sample_weight: Any, rows: int) -> Any:
    weights = np.ones(rows) if sample_weight is None else np.asarray(sample_weight)
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {rows} rows")
    if weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight must be at least 0, and not all zero")
    return weights


class _LinearModel(BaseEstimator):
    """scikit-learn adds a penalty to the sum of the losses, where `torchstoch.linear` adds it to their mean."""

    fit_intercept: bool
    tol: float
    max_iter: int
    random_state: Any
    verbose: int

    def _solve(self, fit: Callable[..., linear.Solution], X: Any, y: Any, weights: Any, penalty: float) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ShortFitWarning)
            solution = fit(
                X,
                y,
                l2=penalty / weights.sum(),
                bias=self.fit_intercept,
                epochs=check_count("max_iter", self.max_iter),
                tol=check_number("tol", self.tol, above=0),
                sample_weight=None if (weights == 1).all() else weights,
                seed=int(check_random_state(self.random_state).randint(2**31 - 1)),
                progress=bool(self.verbose),
            )
        if not solution.converged:
            warn(
                f"{type(self).__name__} stopped short of tol={self.tol:g} after {len(solution.history)} iterations; "
                "raise max_iter or tol, strengthen the penalty, or pass X as float64",
                ConvergenceWarning,
            )
        model = solution.model
        self.coef_ = model.weight.numpy(force=True)
        self.intercept_ = np.zeros_like(self.coef_[:, 0]) if model.bias is None else model.bias.numpy(force=True)
        self.n_iter_ = len(solution.history)

    def _scores(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **_READ_AS) @ self.coef_.T + self.intercept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class _LinearClassifier(ClassifierMixin, _LinearModel):
    C: float
    class_weight: Any

    def _fit_classes(self, fit: Callable[..., linear.Solution], X: Any, y: Any, sample_weight: Any) -> Any:
        X, y = validate_data(self, X, y, **_READ_AS)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes.tolist()[0]!r}, and a classifier needs two")
        weights = _checked_weights(sample_weight, len(y))
        if self.class_weight is not None:
            weights = weights * class_factors(self.class_weight, classes, np.bincount(labels, weights))[labels]
        penalty = 0.0 if np.isposinf(self.C) else 1 / check_number("C", self.C, above=0)
        self._solve(fit, X, labels, _checked_weights(weights, len(y)), penalty)
        self.classes_ = classes
        return self

    def decision_function(self, X: Any) -> Any:
        """Return w·x + b for the rows of `X`, of shape (rows,) with two classes, or else (rows, classes)."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> Any:
        """Return the label of each row of `X`."""
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(1) if scores.ndim == 2 else (scores > 0).astype(int)]


class LinearSVC(_LinearClassifier):
    """`torchstoch.linear.svm`: minimises ½ ‖w‖² + C Σ hinge, for each class against the rest.

    That is `sklearn.svm.LinearSVC(loss="hinge")`, except that the intercept is not penalised.

    Args:
        C: The weight of the losses.
        fit_intercept: Fit an intercept.
        class_weight: A dict from labels to factors of their sample weights, or "balanced".
        tol: Stop once the objective is within this fraction of the optimum.
        max_iter: The most epochs of SGD and iterations of Newton's method.
        random_state: For the order of the examples.
        verbose: Show a progress bar.

    Attributes:
        coef_: The weights. With `intercept_`, `classes_` and `n_iter_`, as in scikit-learn.

    Example:
        >>> LinearSVC().fit([[1990], [2000], [2010], [2020]], ["old", "old", "new", "new"]).predict([[2015]]).tolist()
        ['new']
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        tol: float = 1e-6,
        max_iter: int = 1000,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.C = C
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "LinearSVC":
        """Fit to the rows of `X` and their labels `y`. A `sample_weight` of 2 counts as a row that comes twice."""
        return self._fit_classes(linear.svm, X, y, sample_weight)


class LogisticRegression(_LinearClassifier):
    """`torchstoch.linear.logistic`: minimises ½ ‖w‖² + C Σ cross-entropy, as scikit-learn's class of this name does.

    Its arguments and attributes are those of `LinearSVC`. With `C=numpy.inf` there is no penalty.
    """

    __init__ = LinearSVC.__init__

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "LogisticRegression":
        """Fit to the rows of `X` and their labels `y`. A `sample_weight` of 2 counts as a row that comes twice."""
        return self._fit_classes(linear.logistic, X, y, sample_weight)

    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each of `classes_` for the rows of `X`, of shape (rows, classes)."""
        return softmax(self._logits(X), axis=1)

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of `predict_proba(X)`."""
        return log_softmax(self._logits(X), axis=1)

    def _logits(self, X: Any) -> Any:
        scores = self._scores(X)
        return np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores


class Ridge(MultiOutputMixin, RegressorMixin, _LinearModel):
    """`torchstoch.linear.least_squares`: minimises ‖Xw + b − y‖² + alpha ‖w‖², as scikit-learn's `Ridge` does.

    Its other arguments and attributes are those of `LinearSVC`.

    Args:
        alpha: The weight of the penalty.
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        tol: float = 1e-6,
        max_iter: int = 1000,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "Ridge":
        """Fit to the rows of `X` and the targets `y`. A `sample_weight` of 2 counts as a row that comes twice."""
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_READ_AS)
        penalty = check_number("alpha", self.alpha, at_least=0)
        self._solve(linear.least_squares, X, y, _checked_weights(sample_weight, X.shape[0]), penalty)
        if y.ndim == 1:
            self.coef_ = self.coef_[0]
            self.intercept_ = self.intercept_[0]
        return self

    def predict(self, X: Any) -> Any:
        """Return the targets of the rows of `X`."""
        return self._scores(X)
