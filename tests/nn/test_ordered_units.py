"""Ordered units: the law of categorical ones, with weights that training keeps smooth."""

import itertools

import numpy as np
import pytest
import torch
from enumeration import LEAST_P_VALUE, array, randomised, states
from scipy import stats
from scipy.special import logsumexp, softmax

import torchstoch
from torchstoch._units.ordered import KNOTS
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import DBN, RBM
from torchstoch.training import fit

SIZES = (12, 3, 14)
SCORES = [*np.linspace(-2, 2, 6).tolist(), None, *np.linspace(2.5, 5, 7).tolist()]
OPTIONS = {"visible": ["ordered", "categorical", "ordered"], "categories": [12, 3, SCORES]}
ROWS = np.array(list(itertools.product(*map(range, SIZES))))


def log_marginal(rbm):
    visible = np.hstack([np.eye(size)[ROWS[:, column]] for column, size in enumerate(SIZES)])
    hidden = states(rbm.n_hidden)
    joint = visible @ (hidden @ array(rbm.weight) + array(rbm.visible_bias)).T + hidden @ array(rbm.hidden_bias)
    return logsumexp(joint, 1) - logsumexp(joint)


def test_every_back_end_draws_from_the_enumerated_law(engine):
    rbm = randomised(RBM(3, 3, **OPTIONS), scale=0.4).to(engine.device)
    machine = rbm._machine(engine)
    starts = np.random.default_rng(0).choice(len(ROWS), 8000, p=np.exp(log_marginal(rbm)))
    visible = engine.states_of(rbm._units.encode(torch.tensor(ROWS[starts], device=engine.device)), rbm._units)
    drawn = array(rbm._values(engine, machine.gibbs(visible, 2))).astype(int)
    counts = np.bincount(drawn[:, 0] * SIZES[2] + drawn[:, 2], minlength=SIZES[0] * SIZES[2])

    def p_value(model):
        return stats.chisquare(counts, 8000 * softmax(log_marginal(model)).reshape(SIZES).sum(1).ravel()).pvalue

    assert p_value(rbm) > LEAST_P_VALUE > p_value(randomised(rbm, seed=1, scale=0.4))


def test_a_saved_model_has_the_enumerated_likelihood_and_its_scores(tmp_path):
    torchstoch.save(randomised(RBM(3, 3, **OPTIONS)), tmp_path / "model.pt")
    rbm = torchstoch.load(tmp_path / "model.pt")
    np.testing.assert_allclose(log_likelihood(rbm, ROWS).per_example, log_marginal(rbm), atol=1e-4)
    assert rbm._options["visible"] == OPTIONS["visible"]
    assert rbm._options["categories"][2] == SCORES


def test_training_keeps_the_weights_smooth_and_matches_any_marginal(backend):
    rng = np.random.default_rng(0)
    shares = softmax(np.arange(12) % 2 * 1.5)  # As rough as can be.
    first = rng.choice(12, 4000, p=shares)
    rows = np.stack([first, first % 3, first + rng.integers(3, size=4000)], 1)
    fit(rbm := RBM(3, 6, **OPTIONS), rows, epochs=20, seed=0, progress=False, backend=backend)

    weight = array(rbm.weight)[:, 15:]
    places = np.array([score for score in SCORES if score is not None])
    hats = np.stack([np.interp(places, np.linspace(-2, 5, KNOTS), each) for each in np.eye(KNOTS)], 1)
    smooth = np.delete(weight, 6, 1).T
    np.testing.assert_allclose(hats @ np.linalg.lstsq(hats, smooth)[0], smooth, atol=1e-5)
    assert abs(smooth).max() > 0.3
    assert abs(weight[:, 6] - weight[:, [5, 7]].mean(1)).max() > 1e-3
    marginal = np.exp(log_marginal(rbm)).reshape(SIZES).sum((1, 2))
    np.testing.assert_allclose(marginal, shares, atol=5 * np.sqrt(shares.max() / 4000))


@pytest.mark.parametrize(("categories", "message"), [(None, "need categories="), ([[0, "a"]], "a number or None")])
def test_bad_categories_are_refused(categories, message):
    with pytest.raises(ValueError, match=message):
        RBM(1, 2, visible="ordered", categories=categories)


def test_joint_training_keeps_both_directions_smooth():
    rows = np.random.default_rng(0).integers(20, size=(500, 1)).repeat(2, 1)
    dbn = DBN([2, 4, 3], visible="ordered", categories=20)
    fit(dbn, rows, epochs=10, seed=0, progress=False)
    for weight in dbn.recognition[0].weight, dbn.generative[0].weight.T:
        places = stats.norm.ppf((np.arange(20) + 0.5) / 20)
        hats = np.stack([np.interp(places, np.linspace(*places[[0, -1]], KNOTS), each) for each in np.eye(KNOTS)], 1)
        first = array(weight)[:, :20].T
        np.testing.assert_allclose(hats @ np.linalg.lstsq(hats, first)[0], first, atol=1e-5)
    assert not torch.allclose(dbn.recognition[0].weight, dbn.generative[0].weight.T)
