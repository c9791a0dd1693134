import inspect

import numpy as np
import pytest
import torch
from scipy.special import log_expit
from sklearn import neural_network
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchstoch.sklearn import BernoulliRBM


@pytest.mark.filterwarnings("ignore:X runs from")
@parametrize_with_checks([BernoulliRBM(3, n_iter=2)])
def test_it_passes_scikit_learns_checks(estimator, check):
    check(estimator)


def test_it_has_the_arguments_and_methods_of_scikit_learns():
    theirs = neural_network.BernoulliRBM()
    assert BernoulliRBM().get_params() == theirs.get_params()
    methods = {name for name, _ in inspect.getmembers(theirs, inspect.ismethod) if not name.startswith("_")}
    assert methods <= set(dir(BernoulliRBM))


def test_its_outputs_match_scikit_learns_at_the_same_weights():
    rows = np.random.default_rng(0).random((50, 6)).round()
    ours, theirs = BernoulliRBM(4, learning_rate=3, random_state=0).fit(rows), neural_network.BernoulliRBM(4).fit(rows)
    vars(theirs).update({name: value for name, value in vars(ours).items() if name.endswith("_")})
    np.testing.assert_allclose(ours.transform(rows), theirs.transform(rows))
    gaps = [theirs._free_energy(np.abs(rows - unit)) - theirs._free_energy(rows) for unit in np.eye(6)]
    np.testing.assert_allclose(ours.score_samples(rows), log_expit(gaps).sum(0))
    assert ours.gibbs(rows[0]).shape == (6,)
    assert not np.array_equal(ours.gibbs(rows), ours.gibbs(rows))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_it_needs_no_global_generator_which_threads_would_share(method, monkeypatch):
    state = torch.get_rng_state()
    monkeypatch.delattr(torch, "set_rng_state")
    first, second = (getattr(BernoulliRBM(3, random_state=0), method)(np.eye(5)) for _ in range(2))
    assert np.array_equal(first.components_, second.components_)
    assert torch.equal(torch.get_rng_state(), state)
    assert first.to_torch().weight.dtype == torch.float32


def test_partial_fit_learns():
    rows, rbm = np.eye(3).repeat(3, 1).repeat(10, 0), BernoulliRBM(8, learning_rate=0.5, random_state=0)
    first = rbm.partial_fit(rows).score(rows)
    for _ in range(500):
        rbm.partial_fit(rows)
    assert rbm.score(rows) > first / 3


@pytest.mark.slow
def test_a_grid_search_over_a_pipeline_finds_useful_features():
    steps = (
        MinMaxScaler(clip=True),
        BernoulliRBM(random_state=0, batch_size=50, n_iter=30),
        LogisticRegression(C=10, max_iter=500),
    )
    search = GridSearchCV(make_pipeline(*steps), {"bernoullirbm__n_components": [2, 64]}, cv=2).fit(
        *load_digits(return_X_y=True)
    )
    assert search.best_params_ == {"bernoullirbm__n_components": 64}
    assert search.best_score_ > 0.88


def test_unscaled_pixels_get_a_warning():
    with pytest.warns(UserWarning, match="from 0 to 16.*MinMaxScaler"):
        BernoulliRBM(2, n_iter=1).fit(load_digits().data)


def test_no_passes_leave_scikit_learns_starting_weights():
    rows = np.eye(5)
    ours = BernoulliRBM(3, n_iter=0, random_state=0).fit(rows)
    theirs = neural_network.BernoulliRBM(3, n_iter=0, random_state=0).fit(rows)
    for name in ("components_", "intercept_hidden_", "intercept_visible_", "h_samples_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-6)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_does_not_depend_on_pytorchs_gradient_mode(method, mode):
    def train():
        return getattr(BernoulliRBM(3, n_iter=1, random_state=0), method)(np.eye(5)).components_

    with mode():
        weights = train()
    np.testing.assert_array_equal(weights, train())
