import numpy as np
import pandas
import pytest
import scipy.sparse
import torch

from torchstoch import linear
from torchstoch.linear._low_rank import sgd as _low_rank


@pytest.fixture
def matrix():
    """A matrix of rank 2 with biases, and a noisy third of it."""
    truth = torch.randn(150, 2) @ torch.randn(2, 120) + torch.randn(150, 1) + torch.randn(120) + 3
    return truth, (truth + 0.1 * torch.randn(150, 120)).where(torch.rand(150, 120) < 1 / 3, torch.nan)


def completed(solution):
    return solution.model(torch.arange(150)[:, None], torch.arange(120)).detach().cpu()


@pytest.mark.slow
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("unit", [1, 1000])
def test_the_gaps_are_filled_to_within_the_noise(matrix, batched, unit, device, monkeypatch):
    if batched:
        monkeypatch.setattr(_low_rank, "_compiled", _low_rank._in_batches)
    solution = linear.low_rank(unit * matrix[1].to(device), rank=2, l2=0.002, epochs=40, seed=0)
    assert (completed(solution) / unit - matrix[0])[matrix[1].isnan()].square().mean().sqrt() < 0.1


def test_each_form_and_going_on_give_one_model(matrix):
    table = matrix[1].round().index_fill(0, torch.tensor(149), torch.nan)  # With stored zeros and an empty row.
    rows, columns = (~table.isnan()).nonzero(as_tuple=True)
    expected = linear.low_rank(table, rank=3, l2=0.02, epochs=4, seed=0)
    stored = scipy.sparse.coo_array((table[rows, columns], (rows, columns)), table.shape)
    start = linear.low_rank(
        (rows.int(), columns.numpy(), table[rows, columns]), shape=(150, 120), rank=3, l2=0.02, epochs=1, seed=0
    )
    assert torch.equal(completed(linear.low_rank(stored, rank=3, epochs=3, resume=start)), completed(expected))
    assert not expected.model.row_factors[149].any()
    assert expected.objective < start.objective


@pytest.mark.parametrize("batched", [False, True])
def test_the_objective_is_the_documented_one(matrix, batched, monkeypatch):
    if batched:
        monkeypatch.setattr(_low_rank, "_compiled", _low_rank._in_batches)
    rows, columns = (~matrix[1].isnan()).nonzero(as_tuple=True)
    values = matrix[1][rows, columns].double()
    values = (values - values.mean()) / values.std(correction=0)
    model = (solution := linear.low_rank((rows, columns, values), rank=19, l2=0.1, epochs=3, seed=0)).model
    used = [model.row_factors[rows], model.column_factors[columns], model.row_bias[rows], model.column_bias[columns]]
    total = (model(rows, columns) - values).square().sum() + 0.1 * sum(each.square().sum() for each in used)
    assert solution.objective == pytest.approx(total.item() / (2 * len(values)), rel=1e-10)


def ratings(noise=0.3):
    """Users, items and the scores of a model of rank 2 with biases."""
    rng = np.random.default_rng(0)
    users, items = rng.integers(200, size=12_000), rng.integers(100, size=12_000)
    products = (rng.normal(size=(200, 2))[users] * rng.normal(size=(100, 2))[items]).sum(1)
    return (
        users,
        items,
        products + rng.normal(size=200)[users] + rng.normal(size=100)[items] + rng.normal(0, noise, 12_000),
    )


def held_out_errors(users, items, values, **options):
    solution = linear.low_rank((users[1000:], items[1000:], values[1000:]), seed=0, **options)
    return np.abs(solution.predict((users[:1000], items[:1000])) - values[:1000])


@pytest.fixture(params=["variational", "compiled", "batched"])
def method(request, monkeypatch):
    if request.param == "batched":
        monkeypatch.setattr(_low_rank, "_compiled", _low_rank._in_batches)
    return {} if request.param == "variational" else {"l2": 0.02}


def test_one_wild_value_is_reported_and_spares_the_other_rows_and_columns(method):
    users, items, scores = ratings()
    values = 50 + scores
    values[-1] = 9999
    with pytest.warns(UserWarning, match="outliers, such as 9999"):
        errors = held_out_errors(users, items, values, **method)
    is_apart = (users[:1000] != users[-1]) & (items[:1000] != items[-1])
    assert np.sqrt(np.square(errors[is_apart]).mean()) < 2 * 0.3


@pytest.mark.filterwarnings("ignore:observed has outliers")
def test_the_objective_is_that_of_the_users_values_though_outliers_are_clipped():
    users, items, values = ratings()
    values[-2:] = 9999, -500
    solution = linear.low_rank((users, items, values), seed=0)
    errors = (solution.predict((users, items)) - values) / values[:-2].std()
    assert solution.objective == solution.history[-1]["objective"] == pytest.approx(np.mean(errors**2) / 2, rel=1e-6)


@pytest.mark.filterwarnings("ignore:observed has outliers")
def test_skewed_counts_are_fitted(method):
    users, items, scores = ratings()
    counts = np.random.default_rng(0).poisson(np.exp(scores))
    errors = held_out_errors(users, items, counts, **method)
    assert errors.mean() < 0.7 * np.abs(counts[:1000] - counts[1000:].mean()).mean()


@pytest.mark.usefixtures("method")
def test_a_step_that_is_far_too_long_is_cut_short():
    assert held_out_errors(*ratings(), lr=5).mean() < 2 * 0.3


@pytest.fixture(scope="module")
def frame():
    users, items, values = ratings()
    return pandas.DataFrame({"user": [f"u{user}" for user in users], "item": 10**15 - 7 * items, "rating": values})


@pytest.fixture(scope="module")
def fitted(frame):
    return linear.low_rank(frame[1000:], rank=4, seed=0)


def test_a_frame_of_ratings_has_any_ids(frame, fitted):
    held = frame[:1000]
    predictions = fitted.predict(held[["rating", "item", "user"]])
    assert np.sqrt(np.square(predictions - held.rating).mean()) < 1.5 * 0.3
    np.testing.assert_array_equal(fitted.model(held.user, held.item).detach(), predictions)
    kept = frame[1000:]
    for form in (kept.astype({"user": "category", "item": "Int64"}), [kept.user.tolist(), kept.item, kept.rating]):
        np.testing.assert_array_equal(linear.low_rank(form, rank=4, seed=0).predict(held), predictions)
    start = linear.low_rank(kept, rank=4, seed=0, callback=lambda solution: len(solution.history) == 5)
    longer = linear.low_rank(kept[["item", "rating", "user"]], rank=4, resume=start)
    np.testing.assert_array_equal(longer.predict(held), predictions)


def test_a_list_and_a_frame_of_whole_numbers_are_triples():
    users, items, values = ratings()
    for form in ([users, items, values], pandas.DataFrame(np.column_stack([users, items, values]))):
        assert linear.low_rank(form).model.row_factors.shape == (200, 16)


def test_a_frame_with_gaps_is_a_matrix():
    table = pandas.DataFrame({"a": [1, 2, None, 5], "b": [1, 3, 3, 4], "c": [2, None, 3, 5]})
    assert linear.low_rank(table).model.column_ids.tolist() == [0, 1, 2]


def test_what_could_be_ratings_or_a_matrix_is_not_guessed(frame):
    with pytest.raises(ValueError, match="select the three of user, item and rating"):
        linear.low_rank(frame.assign(time=0))
    with pytest.warns(UserWarning, match="read as a matrix with no gaps"):
        linear.low_rank(np.column_stack(ratings()))


def test_unseen_ids_are_predicted_from_the_biases(fitted):
    model = fitted.model
    user, item = model.row_ids[3], model.column_ids[7]
    expected = model.mean + torch.stack([model.column_bias[7], model.row_bias[3], 0 * model.mean])
    torch.testing.assert_close(model(["new", user, None], [item, 5, 5]), expected)
    model = linear.low_rank(ratings()).model
    torch.testing.assert_close(model([-1, 200], [7]), (model.mean + model.column_bias[7]).expand(2))


def test_a_users_top_items(frame, fitted):
    rated = frame.item[frame.user == "u5"]
    others = np.setdiff1d(frame.item, rated)
    scores = fitted.model("u5", others).detach().numpy()
    items, entries = fitted.model.top("u5", 5, exclude=rated)
    np.testing.assert_array_equal(items, others[np.argsort(-scores)[:5]])
    np.testing.assert_allclose(entries, np.sort(scores)[::-1][:5])
    assert len(fitted.model.top("u5", 1000, exclude=set(rated))[0]) == len(others)
    assert fitted.model.top("new", 1)[0] == fitted.model.column_ids[fitted.model.column_bias.argmax()]


def test_bad_ids_are_named(frame, fitted):
    with pytest.raises(ValueError, match=r"columns has ids such as '7'.*convert"):
        fitted.model(["u1"], ["7"])
    with pytest.raises(ValueError, match="missing id, first in entry 2"):
        linear.low_rank(frame.assign(user=frame.user.mask(frame.index == 2)))
    with pytest.raises(ValueError, match="ids that the model in resume lacks"):
        linear.low_rank(frame.assign(user="new"), rank=4, resume=fitted)
    with pytest.raises(ValueError, match="whole numbers from 0, or -1"):
        linear.LowRank(3, 3, 1)([-2], [0])
