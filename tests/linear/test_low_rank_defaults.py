"""The default of `low_rank`, which learns its penalties, against alternating least squares with the best one."""

import numpy as np
import pandas
import pytest
from sklearn.datasets import load_digits, load_wine

from torchstoch import linear


def alternating_least_squares(observed, rank, penalty):
    is_known = ~np.isnan(observed)
    mean = np.nanmean(observed)
    spread = np.nanstd(observed)
    values = np.nan_to_num((observed - mean) / spread)
    other = np.random.default_rng(0).normal(0, 0.3, (observed.shape[1], 1 + rank))
    for _ in range(20):
        features = np.column_stack([np.ones(len(other)), other[:, 1:]])
        outer = (features[:, :, None] * features[:, None]).reshape(len(other), -1)
        grams = (is_known @ outer).reshape(-1, 1 + rank, 1 + rank) + penalty * np.eye(1 + rank)
        own = np.linalg.solve(grams, ((is_known * (values - other[:, 0])) @ features)[..., None])[..., 0]
        completed = own @ features.T + other[:, 0]
        values, is_known, other = values.T, is_known.T, own
    return mean + spread * completed.T


def product(rng, rows, columns, rank):
    return rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns))


def stars(rng):
    scores = 3 + rng.normal(0, 0.5, 200) + 0.5 * product(rng, 2000, 200, 3) + rng.normal(0, 0.4, (2000, 200))
    return scores.round().clip(1, 5)


# Each has a matrix, the share of it that is known, and the rank to fit.
MATRICES = {
    "ten ratings a user": (stars, 0.05, 3),
    "too high a rank": (stars, 0.05, 16),
    "noise alone": (lambda rng: rng.normal(size=(300, 200)), 0.1, 16),
    "no noise": (lambda rng: product(rng, 300, 200, 5), 0.15, 16),
    "small": (lambda rng: product(rng, 30, 20, 2) + rng.normal(0, 0.3, (30, 20)), 0.5, 16),
}


def completed(solution, shape):
    return solution.predict((np.arange(shape[0])[:, None], np.arange(shape[1])))


def hidden(truth, share, rng):
    """Return the matrix with gaps, and a function that gives a completion's RMSE in them."""
    is_gap = rng.random(truth.shape) > share
    return np.where(is_gap, np.nan, truth), lambda filled: np.sqrt(np.square(filled - truth)[is_gap].mean())


@pytest.mark.parametrize("name", MATRICES)
def test_the_default_is_as_good_as_a_penalty_tuned_on_the_gaps(name):
    rng = np.random.default_rng(1)
    make, share, rank = MATRICES[name]
    truth = make(rng)
    observed, error = hidden(truth, share, rng)
    solution = linear.low_rank(observed, rank=rank, seed=0)
    best = min(error(alternating_least_squares(observed, rank, penalty)) for penalty in (0.3, 1, 3, 10, 30))
    filled = completed(solution, truth.shape)
    assert error(filled) < 1.02 * best
    assert solution.converged
    assert np.diff([record["bound"] for record in solution.history]).min() > -1e-9
    assert solution.objective == pytest.approx(np.nanmean(np.square(filled - observed)) / 2 / np.nanvar(observed))


def test_on_pixels_whose_noise_is_not_gaussian_the_default_beats_sgd():
    truth = load_digits().data[:600]
    observed, error = hidden(truth, 0.4, np.random.default_rng(1))
    default, sgd = (error(completed(linear.low_rank(observed, l2=l2, seed=0), truth.shape)) for l2 in (None, 0.02))
    assert default < sgd


@pytest.mark.parametrize("item", [int, str])
def test_a_pivot_tables_numbers_are_not_taken_for_positions_in_silence(item):
    rng = np.random.default_rng(0)
    observed = hidden(product(rng, 30, 20, 2), 0.7, rng)[0]
    pivot = pandas.DataFrame(observed, pandas.RangeIndex(1, 31, name="user"), [item(each) for each in range(1, 21)])
    with pytest.warns(UserWarning, match=r"takes positions from 0.*stack"):
        by_position = linear.low_rank(pivot, seed=0).model(4, 6)
    by_label = linear.low_rank(pivot.stack().dropna().reset_index(), seed=0).model(5, item(7))
    assert by_label.item() == pytest.approx(by_position.item(), abs=0.05)


@pytest.mark.parametrize("size", [10, 100])
def test_factors_are_found_beside_far_larger_biases(size):
    rng = np.random.default_rng(0)
    truth = rng.normal(0, size, 100) + product(rng, 300, 100, 2)
    observed, error = hidden(truth, 0.3, rng)
    solution = linear.low_rank(observed + rng.normal(0, 0.3, truth.shape), seed=0)
    assert error(completed(solution, truth.shape)) < 0.3


def test_too_few_epochs_are_reported():
    rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="after 5 epochs.*leave out epochs"):
        linear.low_rank(hidden(stars(rng), 0.05, rng)[0], epochs=5, seed=0)


def test_columns_in_different_units_are_reported():
    with pytest.warns(UserWarning, match="very different spreads.*standardise each column"):
        linear.low_rank(hidden(load_wine().data, 0.8, np.random.default_rng(0))[0], seed=0)


@pytest.mark.parametrize("bias", [False, True])
def test_a_constant_matrix_with_an_empty_row(bias):
    observed = np.full((6, 5), 3, np.float32)
    observed[0] = observed[1, 1] = np.nan
    model = linear.low_rank(observed, bias=bias, seed=0).model
    assert model(1, 1).item() == pytest.approx(3, abs=0.05)
    assert not model.row_factors[0].any()
    assert bias or not (model.row_bias.any() or model.column_bias.any())
