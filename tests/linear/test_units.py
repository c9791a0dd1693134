"""Outputs of very different sizes, and columns so small that the default penalty swamps them."""

import numpy as np
import pandas
import pytest
from linear_problems import BUNDLED, GENERATED, batches_of, bundled_table, generated_table

from torchstoch import linear

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
each_classifier = pytest.mark.parametrize("fit", [linear.svm, linear.logistic], ids=lambda fit: fit.__name__)


def small_between_large_outputs(large):
    """Return correlated columns, three outputs, and the least mean squared error of the middle one."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(500, 6)) + 3 * rng.normal(size=(500, 1))
    small = 1e-3 * (table[:, 0] - table[:, 1] + 0.1 * rng.normal(size=500))
    first = np.full(500, 1e12) if large == "constant" else 1e9 * rng.normal(size=500)
    least = np.linalg.lstsq(np.column_stack([table, np.ones(500)]), small, rcond=None)[1][0] / 500
    return table, np.column_stack([first, small, table[:, 2] + rng.normal(size=500)]), least


@pytest.mark.parametrize("large", ["constant", "noisy"])
@pytest.mark.parametrize("way", ["table", "stream", "svrg"])
def test_a_small_output_is_fitted_beside_a_huge_one(large, way):
    table, targets, least = small_between_large_outputs(large)
    data = (batches_of(table, targets, 100),) if way == "stream" else (table, targets)
    solution = linear.least_squares(*data, method="svrg" if way == "svrg" else "auto", seed=0)
    assert solution.converged
    assert np.square(solution.predict(table) - targets)[:, 1].mean() == pytest.approx(least, rel=1e-5, abs=0)


@pytest.mark.parametrize("method", ["sgd", "allreduce"])
def test_a_method_that_leaves_the_small_output_short_says_so(method):
    table, targets, least = small_between_large_outputs("constant")
    with pytest.warns(UserWarning, match="stopped short"):
        solution = linear.least_squares(table, targets, method=method, epochs=4, tol=1e-3, seed=0)
    assert np.square(solution.predict(table) - targets)[:, 1].mean() > 1.001 * least


def separable(classes=2):
    table = np.random.default_rng(0).normal(size=(600, 4))
    return table, table[:, :classes].argmax(1)


@each_classifier
@pytest.mark.parametrize("classes", [2, 3])
def test_columns_that_the_default_penalty_swamps_are_reported(fit, classes):
    table, labels = separable(classes)
    with pytest.warns(UserWarning, match=r"default l2=0.0001 leaves the fit nearly empty.*pass l2=1e-12"):
        assert fit(1e-4 * table, labels).scores(1e-4 * table).std(0).max() < 0.01
    advised = fit(1e-4 * table, labels, l2=1e-12)
    assert advised.objective == pytest.approx(fit(table, labels).objective, rel=1e-4)


@pytest.mark.parametrize("way", ["stream", "sgd", "allreduce", "no bias"])
def test_every_way_of_fitting_reports_swamped_columns(way):
    table, labels = separable()
    data = (batches_of(1e-4 * table, labels, 100),) if way == "stream" else (1e-4 * table, labels)
    options = {"method": way, "epochs": 3} if way in ("sgd", "allreduce") else {"bias": way != "no bias"}
    with pytest.warns(UserWarning, match="nearly empty"):
        linear.logistic(*data, seed=0, **options)


@each_classifier
def test_a_swamped_column_is_named_only_if_it_holds_the_signal(fit):
    table, labels = separable()
    with pytest.warns(UserWarning, match="column '[ab]' of X, which tells the classes apart"):
        fit(pandas.DataFrame(table * [1e-4, 1e-4, 1, 1], columns=list("abcd")), labels)
    assert fit(table[:, 2:] * [1e-4, 1], labels).converged
    assert fit(table * [1, 1, 1e-4, 1e-4], labels).converged
    assert fit(table, labels, l2=1e4).converged


@pytest.mark.slow
@each_classifier
def test_no_table_of_the_benchmark_is_taken_for_swamped(fit):
    tables = [*map(bundled_table, BUNDLED), *(generated_table(name, seed) for name in GENERATED for seed in range(4))]
    for table, _, labels, weights in tables:
        assert fit(table, labels, sample_weight=weights, seed=0).converged
