"""The linear estimators of `torchstoch.sklearn`."""

import numpy as np
import pytest
from sklearn import linear_model
from sklearn.datasets import load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchstoch.sklearn import LinearSVC, LogisticRegression, Ridge


@parametrize_with_checks([LinearSVC(), LogisticRegression(), Ridge()])
def test_they_pass_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 5}])
def test_the_classifiers_have_scikit_learns_objectives(data, class_weight):
    table, targets = data
    weights = np.linspace(0.5, 3, 90)
    ours = LogisticRegression(C=0.3, class_weight=class_weight).fit(table, targets["three"], weights)
    peer = linear_model.LogisticRegression(C=0.3, class_weight=class_weight, tol=1e-10)
    peer.fit(table, targets["three"], weights)
    np.testing.assert_allclose(ours.predict_proba(table), peer.predict_proba(table), atol=1e-5)
    ours = LinearSVC(C=0.3, class_weight=class_weight).fit(table, targets["two"])
    peer = SVC(C=0.3, class_weight=class_weight, kernel="linear", tol=1e-8).fit(table, targets["two"])
    np.testing.assert_allclose(ours.coef_, peer.coef_, atol=1e-3)


@pytest.mark.parametrize("outputs", [0, slice(2)])
def test_ridge_has_scikit_learns_objective_and_shapes(data, outputs):
    table, targets = data[0], data[1]["real"][:, outputs]
    ours, peer = (make(7.0).fit(table, targets, np.linspace(0.5, 3, 90)) for make in (Ridge, linear_model.Ridge))
    np.testing.assert_allclose(ours.coef_, peer.coef_, strict=True)
    np.testing.assert_allclose(ours.intercept_, peer.intercept_, strict=True)


@pytest.mark.filterwarnings("error")
def test_a_search_on_an_unscaled_frame():
    table, labels = load_wine(return_X_y=True, as_frame=True)
    assert GridSearchCV(LinearSVC(), {"C": [1e-4, 1]}, cv=3).fit(table, labels).best_score_ > 0.9


def test_stopping_short_gives_scikit_learns_warning(data):
    with pytest.warns(ConvergenceWarning, match="raise max_iter") as caught:
        LogisticRegression(max_iter=1).fit(data[0], data[1]["two"])
    assert len(caught) == 1
