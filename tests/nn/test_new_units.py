"""A kind of unit that is defined outside the package works everywhere, and matches enumeration."""

import itertools

import numpy as np
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS, array, randomised, states
from scipy import stats
from scipy.special import comb, logsumexp

import torchstoch
from torchstoch._units import Units, softplus
from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import DBN, RBM
from torchstoch.training import fit

TRIALS = 3
ROWS = np.array(list(itertools.product(range(TRIALS + 1), repeat=4)), float)


class BinomialUnits(Units):
    """Each unit counts the successes in three trials."""

    kind = "binomial"

    def log_base(self, activities):
        return np.log(6) - (activities + 1).lgamma() - (TRIALS - activities + 1).lgamma()

    def log_normalizer(self, fields):
        return TRIALS * softplus(fields)

    def moments(self, fields):
        return TRIALS * fields.sigmoid(), TRIALS * fields.sigmoid() * (-fields).sigmoid()

    def draw(self, fields, generator):
        return torch.binomial(torch.full_like(fields, TRIALS), fields.sigmoid(), generator)

    def fields_at(self, means, counts):
        return ((means * counts + 0.5) / (TRIALS * counts + 1)).logit()

    def pseudo_likelihood(self, activities, rbm, generator):
        """From the first column alone."""
        rows = activities.repeat(TRIALS + 1, 1, 1)
        rows[..., 0] = torch.arange(TRIALS + 1)[:, None]
        logits = (self.log_base(rows) + rows * rbm.input_bias).sum(-1) + softplus(rows @ rbm.weight.T + rbm.bias).sum(
            -1
        )
        return float(logits.log_softmax(0).gather(0, activities[:, :1].long().T).mean()) * activities.shape[1]


def log_weights(rbm):
    hidden = states(rbm.n_hidden)
    joint = ROWS @ array(rbm.weight).T @ hidden.T + hidden @ array(rbm.hidden_bias)
    return logsumexp(joint, 1) + ROWS @ array(rbm.visible_bias) + np.log(comb(TRIALS, ROWS)).sum(1)


def log_marginal(rbm):
    return log_weights(rbm) - logsumexp(log_weights(rbm))


@pytest.fixture
def teacher():
    rbm = randomised(RBM(4, 3, visible="binomial"))
    rbm.visible_bias.data = -rbm.weight.data.sum(0) / 2
    rbm.hidden_bias.data = -rbm.weight.data.sum(1) * TRIALS / 2
    return rbm


@pytest.mark.slow
def test_likelihoods_and_samples_match_enumeration(teacher):
    np.testing.assert_allclose(log_likelihood(teacher, ROWS).per_example, log_marginal(teacher), atol=1e-5)
    annealed = log_partition(teacher, method="ais", steps=100, chains=2000, seed=0)
    assert abs(annealed.value - logsumexp(log_weights(teacher))) < MOST_STANDARD_ERRORS * annealed.stderr < 0.1
    counts = np.bincount((array(teacher.sample(40_000, 60)) @ 4 ** np.arange(4)[::-1]).astype(int), minlength=256)
    expected = 40_000 * np.exp(log_marginal(teacher))
    pooled = [np.append(each[expected > 20], each[expected <= 20].sum()) for each in (counts, expected)]
    assert stats.chisquare(*pooled).pvalue > LEAST_P_VALUE


@pytest.mark.slow
def test_it_is_trained_and_saved(teacher, tmp_path):
    truth = log_marginal(teacher)
    data = ROWS[np.random.default_rng(0).choice(len(ROWS), 10_000, p=np.exp(truth))]
    independent = stats.binom.logpmf(ROWS, TRIALS, data.mean(0) / TRIALS).sum(1)
    for model in (RBM(4, 6, visible="binomial"), DBN([4, 6, 4], visible="binomial")):
        fit(model, data, epochs=30, seed=0, progress=False)
        torchstoch.save(model, tmp_path / "model.pt")
        learned = array(log_likelihood(torchstoch.load(tmp_path / "model.pt"), ROWS, seed=0).per_example)
        assert np.exp(truth) @ (truth - learned) < 0.1 * np.exp(truth) @ (truth - independent)
    with pytest.raises(ValueError, match=r"backend='numba' needs binary.* units, and the model's are binomial"):
        fit(model, data, backend="numba")
