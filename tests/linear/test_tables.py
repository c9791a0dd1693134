"""The defaults on tables as people have them, against optima that other solvers found."""

import numpy as np
import pandas
import pytest
import scipy.sparse
import torch
from linear_problems import BUNDLED, DEFAULT_L2, GENERATED, bundled_table, generated_table, objective_of, optimum
from sklearn.linear_model import LogisticRegression

from torchstoch import linear
from torchstoch.linear._fits import tables as _tables
from torchstoch.linear._solvers import newton_system as _newton_system
from torchstoch.linear._solvers import preconditioners as _preconditioners

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
each_fit = pytest.mark.parametrize("fit", DEFAULT_L2, ids=lambda fit: fit.__name__)


def assert_optimal(fit, table, values, labels, weights, form=np.asarray, tol=None, is_factored=True, **options):
    """The solution is within its tolerance, its objective is its model's, and its gap covers the true distance."""
    targets = values if fit is linear.least_squares else labels
    solution = fit(form(table), targets, sample_weight=weights, tol=tol, seed=0, **options)
    best = optimum(fit, table, targets, weights, options.get("l2"))
    reached = objective_of(solution, fit, table, targets, weights, options.get("l2"))
    tol = tol or (1e-4 if fit is linear.svm else 1e-6)
    assert solution.converged
    assert solution.objective == pytest.approx(reached, rel=1e-8, abs=1e-15)
    assert reached - best <= tol * reached + 1e-15
    assert solution.gap is None or reached - best <= solution.gap + 1e-8 * best + 1e-15
    if is_factored:  # Otherwise only the gradient bounds the gap, and loosely if some columns are huge.
        assert solution.gap <= 1.01 * tol * reached + 1e-15
    return solution


@pytest.mark.slow
@each_fit
@pytest.mark.parametrize("name", BUNDLED)
def test_scikit_learns_tables_as_they_come(fit, name):
    table, values, labels, _ = bundled_table(name)
    solution = assert_optimal(fit, table[:600], values[:600], labels[:600], None)
    if (fit, name) == (linear.svm, "wine"):
        assert (solution.predict(table) == labels).all()


@each_fit
@pytest.mark.parametrize("name", GENERATED)
@pytest.mark.parametrize("seed", [0, 1])
def test_awkward_tables(fit, name, seed):
    assert_optimal(fit, *generated_table(name, seed))


@each_fit
def test_each_form_and_device(fit, form):
    assert_optimal(fit, *generated_table("all at once", 1), form)


@each_fit
@pytest.mark.parametrize("name", ["all at once", "powers of a year", "wider than long"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_the_path_of_a_table_too_large_to_factor(fit, name, form, monkeypatch):
    monkeypatch.setattr(_tables, "_LEAST_WARMED_ENTRIES", 0)
    monkeypatch.setattr(_preconditioners, "_MOST_ENTRIES", 0)
    assert_optimal(fit, *generated_table(name, 0), form, is_factored=False, l2=1e-4)


@each_fit
def test_a_hessian_from_a_sample_of_the_rows(fit, monkeypatch):
    monkeypatch.setattr(_newton_system, "_LEAST_BUDGET", 0)
    monkeypatch.setattr(_newton_system, "_CALL_COST", 1)
    monkeypatch.setattr(_newton_system, "_FIRST_BUDGET_PASSES", 0.2)
    assert_optimal(fit, *generated_table("heavy tails", 0), is_factored=False, l2=1e-3)


@pytest.mark.parametrize("method", ["sgd", "saga", "svrg", "allreduce"])
@pytest.mark.parametrize("name", ["scales from 1e-6 to 1e9", "years and timestamps", "skewed weights"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_the_named_methods_need_no_scaling(method, name, form):
    tol = 0.05 if method == "sgd" else 1e-6
    assert_optimal(linear.logistic, *generated_table(name, 0), form, tol, method=method)


@pytest.mark.parametrize("options", [{}, {"method": "sgd", "epochs": 200}])
def test_heavy_weights_count_as_repeated_rows(options):
    solution = linear.svm([[0], [0], [1], [1]], [0, 1, 0, 1], sample_weight=[1000, 100, 1, 9], seed=0, **options)
    assert solution.predict([[0], [1]]).tolist() == [0, 1]


@each_fit
@pytest.mark.parametrize("options", [{}, {"epochs": 30}])
def test_a_constant_column_has_no_weight(data, fit, options):
    data[0][:, 4] = 2024.1
    assert fit(data[0], data[1]["two"], l2=0.01, seed=0, **options).model.weight[0, 4] == 0


def test_classes_that_are_apart_need_no_penalty():
    table, _, labels, _ = bundled_table("wine")
    for fit in (linear.svm, linear.logistic):
        assert fit(table, labels, l2=0).objective < 1e-7


@pytest.mark.parametrize("options", [{"epochs": 3, "tol": 1e-6}, {"method": "sgd"}, {"epochs": 5}])
def test_a_fit_that_stops_short_says_so(options):
    table, _, labels, _ = bundled_table("wine")
    with pytest.warns(UserWarning, match="stopped short of tol|the optimum is"):
        solution = linear.svm(table, labels, seed=0, **options)
    assert not solution.converged
    assert solution.gap is None or solution.objective - solution.gap <= optimum(linear.svm, table, labels)


def test_an_objective_that_stands_still_is_not_taken_for_the_optimum():
    table, values, _, _ = generated_table("powers of a year", 0)
    with pytest.warns(UserWarning, match="above the optimum"):
        solution = linear.least_squares(table, values, method="svrg", tol=1e-3, epochs=30, seed=0)
    assert np.ptp([record["objective"] for record in solution.history[-3:]]) < 1e-3 * solution.objective


def test_a_model_that_float32_cannot_hold_is_reported():
    table = (1e7 + np.arange(8.0, dtype=np.float32)).repeat(10)[:, None]
    with pytest.warns(UserWarning, match="pass it as float64"):
        assert not linear.least_squares(table, 0.123 * (table[:, 0] - 1e7)).converged


def test_newton_goes_on_from_any_solution(data):
    table, labels = data[0], data[1]["three"]
    whole = linear.logistic(table, labels)
    for start in (linear.logistic(table, labels, method="sgd", epochs=2), linear.logistic(table, labels, tol=0.1)):
        assert linear.logistic(table, labels, resume=start).objective == pytest.approx(whole.objective, rel=1e-6)
    assert linear.logistic(table, labels, method="svrg", epochs=1, resume=whole).objective == pytest.approx(
        whole.objective
    )


@pytest.fixture
def frame(data):
    colours = np.array(["red", "green", "blue"])[data[1]["three"]]
    columns = {"a": data[0][:, 0], "b": pandas.array(np.arange(90), "Int64"), "colour": colours}
    return pandas.get_dummies(pandas.DataFrame(columns))


def test_a_frames_columns_are_matched_by_name(frame, data):
    labels = pandas.Series(np.where(data[1]["two"], "yes", "no"), dtype="category")
    solution = linear.logistic(frame, labels)
    expected = linear.logistic(frame.to_numpy(float), labels).probabilities(frame.to_numpy(float))
    backwards = frame.iloc[:, ::-1]
    np.testing.assert_allclose(solution.probabilities(backwards), expected)
    np.testing.assert_allclose(linear.logistic(backwards, labels, resume=solution).probabilities(frame), expected, 1e-4)
    stream = iter([(frame[:50], labels[:50]), (backwards[50:], labels[50:])])
    np.testing.assert_allclose(linear.logistic(stream).probabilities(backwards), expected, 1e-4)
    with pytest.raises(ValueError, match="lacks the columns 'a'"):
        solution.predict(frame.rename(columns={"a": "z"}))


@pytest.mark.parametrize("kind", ["two", "three"])
@pytest.mark.parametrize("class_weight", [None, "balanced", {1: 4}])
def test_probabilities_and_class_weights(data, kind, class_weight):
    table, labels = data[0], data[1][kind]
    peer = LogisticRegression(C=np.inf, class_weight=class_weight, tol=1e-10).fit(table, labels)
    solution = linear.logistic(table, labels, l2=0, class_weight=class_weight, tol=1e-10)
    np.testing.assert_allclose(solution.probabilities(table), peer.predict_proba(table), atol=1e-5)


def test_only_logistic_regression_has_probabilities(data):
    with pytest.raises(ValueError, match="only a solution from logistic"):
        linear.svm(data[0], data[1]["two"]).probabilities(data[0])


@pytest.mark.parametrize(
    ("rows", "columns", "classes", "message"),
    [
        (4, 10**12, 2, "1,000,000,000,000 columns needs"),
        (50_000, 1, 50_000, "50,000 different labels in 50,000 rows"),
        (10**6, 1, 50_000, "50,000 outputs to 1,000,000 rows"),
    ],
)
def test_a_fit_too_large_for_memory_is_refused_at_once(rows, columns, classes, message):
    with pytest.raises(ValueError, match=message):
        linear.logistic(scipy.sparse.csr_array((rows, columns)), np.arange(rows) % classes)


def test_pegasos_is_as_good_on_any_device(data, form):
    options = {"l2": 0.01, "bias": False, "method": linear.SGD.pegasos(0.01), "epochs": 2, "seed": 0}
    table, labels = np.tile(data[0], (10, 1)), np.tile(data[1]["two"], 10)
    solution = linear.svm(given := form(table), labels, **options)
    assert solution.objective == pytest.approx(linear.svm(table, labels, **options).objective)
    assert solution.history[0]["loss"] == pytest.approx(
        linear.svm(table, labels, **options | {"method": linear.SGD(100, 1, batch_size=1)}).history[0]["loss"]
    )
    assert solution.model.weight.device == getattr(given, "device", torch.device("cpu")) or not torch.is_tensor(given)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* the optimum")
def test_the_default_device_is_not_used(data, form):
    table, labels = form(data[0]), data[1]["three"]

    def objectives():
        options = {"l2": 0.1, "seed": 0}
        methods = ["auto", "sgd", "saga", "svrg", "allreduce", linear.SGD(batch_size=5), linear.SAGA(0.1, 5)]
        fits = [linear.logistic(table, labels, method=each, epochs=2, **options) for each in methods]
        fits += [fit(table, labels, sample_weight=labels + 1, **options) for fit in DEFAULT_L2]
        fits += [linear.svm(iter([(table, labels)] * 7), class_weight={0: 2}, **options)]
        assert all(len(each.predict(table)) == 90 for each in fits)
        fits += [linear.low_rank(table, seed=0), linear.low_rank(table, l2=0.02, epochs=2, seed=0)]
        fits += [linear.low_rank((["u", "v"], ["i", "j"], [1, 2]), seed=0)]
        assert sorted(fits[-1].model.top("u")[0]) == ["i", "j"]
        assert fits[-2].predict(([0], [1])).shape == (1,)
        return [each.objective for each in fits]

    expected = objectives()
    with torch.device("meta"):
        assert objectives() == pytest.approx(expected)
