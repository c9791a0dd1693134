"""Fits that would give a bad model in silence."""

import numpy as np
import pytest
import scipy.sparse
import torch

from torchstoch import linear


@pytest.fixture
def problem():
    random = np.random.default_rng(0)
    table = random.normal(size=(2000, 6))
    return table, table[:, 0] + random.normal(size=2000)


def test_a_result_worse_than_the_start_is_reported(problem):
    table, values = problem
    with pytest.warns(UserWarning, match="worse than the 0.693 that it began at; lower lr=100"):
        linear.logistic(table, values > 0, method=linear.SAGA(lr=100), epochs=10, seed=0)


def test_one_small_column_among_large_ones_is_reported(problem):
    table, values = problem
    with pytest.warns(UserWarning, match="very different sizes"):
        linear.svm(table * [1, *[1000] * 5], values > 0, method=linear.SGD(power=0.5), epochs=1, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_stream_of_single_rows_keeps_its_weights(problem, form):
    table, targets = problem[0], np.tile([3.0, -3.0, 50.0], 667)[:2000]
    weights = np.tile([99.0, 1.0, 0.0], 667)[:2000]
    rows = ((form(table[at : at + 1]), targets[at : at + 1], weights[at : at + 1]) for at in range(2000))
    assert linear.least_squares(rows, seed=0).model.bias.item() == pytest.approx(2.94, abs=0.3)


def test_a_solution_that_a_callback_kept_resumes_from_its_own_epoch(problem):
    kept, options = [], {"method": "sgd", "seed": 0}
    whole = linear.least_squares(*problem, epochs=4, callback=kept.append, **options)
    resumed = linear.least_squares(*problem, epochs=3, resume=kept[0], **options)
    assert torch.equal(resumed.model.weight, whole.model.weight)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_table_with_too_few_row_starts_is_refused():
    table = torch.sparse_csr_tensor([0, 1, 2], [0, 1], [1.0, 1.0], (9, 2), check_invariants=False)
    with pytest.raises(ValueError, match="corrupt sparse matrix"):
        linear.least_squares(table, torch.zeros(9))


def test_a_corrupt_matrix_is_refused_before_scipy_converts_it():
    table = scipy.sparse.csc_array(np.eye(4))
    table.indices[1] = 10**9
    with pytest.raises(ValueError, match="corrupt sparse matrix"):
        linear.least_squares(table, np.zeros(4))


@pytest.mark.parametrize("options", [{}, {"method": "sgd", "epochs": 2}])
def test_entries_that_a_sparse_row_holds_twice_add_up(problem, options):
    table, values = problem
    halves = (np.tile(table, 2).ravel() / 2, np.tile(np.arange(6), 4000), np.arange(0, 24_001, 12))
    twice, once = (
        linear.least_squares(scipy.sparse.csr_array(each), values, seed=0, **options) for each in (halves, table)
    )
    assert torch.equal(twice.model.weight, once.model.weight)


def test_saga_does_not_resume_on_reordered_rows(problem):
    start = linear.least_squares(*problem, method="saga", epochs=1)
    with pytest.raises(ValueError, match="checksum of the rows"):
        linear.least_squares(*(each[::-1] for each in problem), method="saga", resume=start)


def test_epochs_are_passes_over_a_loader_and_an_iterator_has_one(problem):
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.tensor, problem)), 500)
    thrice, chained = linear.least_squares(loader, epochs=3, seed=0), linear.least_squares(iter([*loader] * 3), seed=0)
    assert torch.equal(thrice.model.weight, chained.model.weight)
    with pytest.raises(ValueError, match=r"epochs=3 needs several passes.*islice"):
        linear.least_squares(iter(loader), epochs=3)


@pytest.mark.parametrize(("answer", "epochs"), [(np.True_, 1), (torch.tensor(True), 1), (np.False_, 3), (0.5, 3)])
def test_any_kind_of_true_stops_a_fit(problem, answer, epochs):
    assert len(linear.least_squares(*problem, epochs=3, callback=lambda _: answer).history) == epochs


@pytest.mark.parametrize("form", [np.asarray, torch.tensor])
def test_predictions_come_in_the_form_of_the_rows(problem, form):
    table, values = map(form, problem)
    for solution in (linear.least_squares(table, values), linear.svm(table, values > 0)):
        assert type(solution.predict(table)) is type(table)
    assert set(linear.svm(table, np.where(problem[1] > 0, "yes", "no")).predict(table)) == {"yes", "no"}


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, bool])
def test_a_narrow_type_of_rows_does_not_round_the_predictions(problem, dtype):
    table = (problem[0] > 0).astype(float)
    solution = linear.least_squares(table, 1.7e9 + problem[1])
    np.testing.assert_allclose(solution.predict(table.astype(dtype)), solution.predict(table), rtol=0, atol=1e-5)


def test_a_stream_that_is_sorted_by_class_is_told_to_shuffle(problem):
    table = np.tile(problem[0], (20, 1))
    labels = np.arange(len(table)) >= len(table) / 2
    batches = zip(np.split(table, 40), np.split(labels, 40), strict=True)
    with pytest.warns(UserWarning, match="shuffle the rows of the stream"):
        linear.logistic(batches, classes=[False, True], method="sgd", seed=0)
