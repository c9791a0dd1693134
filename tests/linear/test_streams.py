"""Streams whose later rows are unlike their first."""

import copy
import itertools
import pickle
import warnings

import numpy as np
import pandas
import pytest
import scipy.sparse
import torch
from linear_problems import DEFAULT_L2, batches_of, objective_of, optimum, rare_value_stream

from torchstoch import linear
from torchstoch.linear._streams import sample as _stream_sample

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def late_column(seed):
    """The last column is 0 for 600 rows, and then 10 in 1% of them."""
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(20_000, 3))
    table[:, 2] = 10 * (rng.random(20_000) < 0.01) * (np.arange(20_000) >= 600)
    return table, table @ [1, -1, 0.5] + 0.1 * rng.normal(size=20_000)


@pytest.fixture
def _short_memory(monkeypatch):
    """The sample then holds about a fifth of 20,000 rows."""
    monkeypatch.setattr(_stream_sample, "_MOST_ENTRIES", 2**17)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "sgd", linear.SGD(batch_size=2)], ids=["auto", "sgd", "batches"])
def test_a_column_that_wakes_late(method):
    for seed in range(20 if method == "auto" else 5):
        table, values = late_column(seed)
        solution = linear.least_squares(batches_of(table, values, 500), method=method, seed=seed)
        np.testing.assert_allclose(solution.model.weight.detach(), [[1, -1, 0.5]], atol=0.01)
        assert solution.objective == pytest.approx(objective_of(solution, linear.least_squares, table, values))
        assert solution.converged == (method == "auto")


@pytest.mark.usefixtures("_short_memory")
@pytest.mark.parametrize("fit", DEFAULT_L2, ids=lambda fit: fit.__name__)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_rare_large_values_in_a_stream_too_long_to_hold(fit, form):
    for seed in range(3):
        table, values, _ = rare_value_stream(seed)
        targets = values if fit is linear.least_squares else (values > 0) * 1
        solution = fit(batches_of(form(table), targets, 500), seed=seed)
        reached = objective_of(solution, fit, table, targets)
        assert reached < 1.05 * fit(table, targets).objective
        assert solution.objective == pytest.approx(reached, rel=0.2)
        assert (solution.converged, solution.gap) == (False, None)


@pytest.mark.usefixtures("_short_memory")
def test_the_sample_favours_the_few_rows_that_have_any_loss():
    """An even sample of this size holds a few dozen of them."""
    errors = []
    for seed in range(6):
        table = np.random.default_rng(seed).normal(size=(20_000, 4))
        labels = (table.sum(1) > 0) * 1
        solution = linear.svm(batches_of(table, labels, 1000), seed=seed)
        errors.append(solution.objective / objective_of(solution, linear.svm, table, labels) - 1)
    assert np.abs(errors).mean() < 0.03


@pytest.mark.usefixtures("_short_memory")
def test_where_sgd_crawls_the_sample_is_solved():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(20_000, 1)) + 1e-3 * rng.normal(size=(20_000, 2))
    values = 1e3 * (table[:, 0] - table[:, 1]) + 0.1 * rng.normal(size=20_000)
    fit = linear.least_squares
    best = optimum(fit, table, values)
    assert objective_of(fit(batches_of(table, values, 500), method="sgd", seed=0), fit, table, values) > 10 * best
    assert objective_of(fit(batches_of(table, values, 500), seed=0), fit, table, values) < 1.01 * best


@pytest.mark.usefixtures("_short_memory")
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_pickled_stream_goes_on_exactly_and_its_memory_is_bounded(form):
    table, values = late_column(0)
    batches = list(batches_of(form(table), values, 130))
    first = linear.least_squares(iter(batches[:77]), seed=0)
    whole = linear.least_squares(iter(batches), seed=0)
    assert torch.equal(
        linear.least_squares(iter(batches[77:]), resume=copy.deepcopy(first)).model.weight, whole.model.weight
    )
    first.pickles_rows = whole.pickles_rows = True
    start = pickle.loads(pickle.dumps(first))
    assert torch.equal(linear.least_squares(iter(batches[77:]), resume=start).model.weight, whole.model.weight)
    assert len(pickle.dumps(whole)) < table.nbytes


@pytest.mark.parametrize("method", ["auto", "sgd", linear.SGD(0.05)], ids=["auto", "sgd", "own step"])
@pytest.mark.parametrize("rows", [300, 501, 5000])
def test_a_pickled_stream_holds_no_row_unless_asked_and_still_goes_on(method, rows):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(rows + 5, 3))
    values = table @ [1, -1, 0.5] + 0.1 * rng.normal(size=rows + 5)
    solution = linear.least_squares(batches_of(table[:rows], values[:rows], 100), method=method, seed=0)
    pickled = pickle.dumps(solution)
    assert not any(value.tobytes() in pickled for value in [*table.flat, *values])
    later = linear.least_squares(iter([(table[rows:], values[rows:])]), method=method, resume=pickle.loads(pickled))
    np.testing.assert_allclose(later.model.weight.detach(), solution.model.weight.detach(), atol=0.02)
    solution.pickles_rows = True
    assert table[0].tobytes() in pickle.dumps(solution)


def test_a_blow_up_under_the_users_own_step_is_not_hidden():
    table, values = late_column(0)
    table[-100, 2] = 1e4
    with pytest.raises(FloatingPointError, match="diverged"):
        linear.least_squares(batches_of(table, values, 500), method=linear.SGD(0.05, power=0))


def test_a_stream_may_fill_one_buffer_again_and_again():
    table, values = late_column(0)

    def stream():
        rows, targets = np.empty((100, 3)), np.empty(100)
        for rows[:], targets[:] in batches_of(table, values, 100):
            yield rows, targets

    assert linear.least_squares(stream()).objective == pytest.approx(optimum(linear.least_squares, table, values))


def test_a_stream_goes_on_from_the_fit_of_a_table():
    table, values = late_column(0)
    start = linear.least_squares(table[1000:], values[1000:])
    solution = linear.least_squares(batches_of(table[:3], values[:3], 1), resume=start)
    np.testing.assert_allclose(solution.model.weight.detach(), [[1, -1, 0.5]], atol=0.01)


def test_a_stream_that_ends_before_it_settles_says_so():
    with pytest.warns(UserWarning, match="give it more batches"):
        linear.least_squares(itertools.islice(batches_of(*late_column(0), 500), 2), method="sgd", tol=1e-9)


def partly_sorted(fraction, classes=2, columns=5):
    """Return 20,000 rows, of which the last `fraction` are sorted by their targets. With no classes these are real."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(20_000, columns))
    scores = table[:, :3] + rng.normal(size=(20_000, 3))
    targets = scores[:, :classes].argmax(1) if classes else scores[:, 0]
    order = np.arange(20_000)
    tail = order[round(20_000 * (1 - fraction)) :]
    tail[:] = tail[targets[tail].argsort(kind="stable")]
    return table[order], targets[order]


@pytest.mark.parametrize(("fit", "classes"), [(linear.svm, 2), (linear.logistic, 3), (linear.least_squares, 0)])
def test_a_partly_sorted_stream_is_reported_though_it_beats_the_start(fit, classes):
    table, targets = partly_sorted(0.3, classes)
    with pytest.warns(UserWarning, match="not in random order"):
        solution = fit(batches_of(table, targets, 1000), method="sgd", seed=0)
    assert solution.objective < solution._state.first_loss
    shuffled = fit(batches_of(*partly_sorted(0, classes), 1000), method="sgd", seed=0)
    assert shuffled.objective < solution.objective


@pytest.mark.usefixtures("_short_memory")
def test_a_long_sorted_stream_is_solved_if_its_sample_is_ample_and_else_reported():
    table, labels = partly_sorted(0.5)
    solution = linear.logistic(batches_of(table, labels, 1000), seed=0)
    assert objective_of(solution, linear.logistic, table, labels) < 1.01 * optimum(linear.logistic, table, labels)
    with pytest.warns(UserWarning, match="not in random order"):
        linear.logistic(batches_of(*partly_sorted(0.5, columns=100), 1000), seed=0)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, pandas.DataFrame])
def test_a_stream_that_is_sorted_by_a_column_is_reported(form):
    """The targets have the same mean all along, and a slope that changes its sign."""
    table = np.random.default_rng(0).normal(size=(5000, 3))
    table = table[table[:, 1].argsort()]
    values = table[:, 0] * np.sign(table[:, 1])
    with pytest.warns(UserWarning, match="not in random order but sorted by column 1,"):
        linear.least_squares(batches_of(form(table), values, 500), method="sgd", seed=0)


@pytest.mark.filterwarnings("error:the rows of the stream")
def test_rare_columns_and_uneven_weights_are_not_taken_for_order():
    rng = np.random.default_rng(0)
    table = scipy.sparse.random_array((3001, 20_000), density=5e-4, rng=rng, data_sampler=rng.standard_cauchy).tocsr()
    values, weights = rng.normal(size=3001), rng.lognormal(0, 4, 3001)
    parts = [slice(start, start + 250) for start in range(0, 3001, 250)]
    linear.least_squares(((table[at], values[at], weights[at]) for at in parts), l2=0.1, method="sgd", seed=0)


@pytest.mark.parametrize("rows", [501, 1001, 3000])
def test_chance_is_not_taken_for_order(rows):
    """The targets have heavy tails, the last row is an outlier, and one output is constant."""
    for seed in range(4):
        rng = np.random.default_rng(seed)
        targets = np.column_stack([rng.standard_t(2, rows), np.full(rows, 0.1)])
        targets[-1, 0] = 1e3 * (seed % 2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            linear.least_squares(batches_of(rng.normal(size=(rows, 2)), targets, 250), method="sgd", seed=0)
        assert not [each for each in caught if "random order" in str(each.message)]
