"""`smc` against closed forms."""

import math
import warnings

import enumeration
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS
from scipy import special, stats
from torch.distributions import Gamma, MultivariateNormal, Normal, Poisson, constraints

from torchstoch import mcmc

pytestmark = pytest.mark.filterwarnings("error")


def standard(x):
    return -x.square().sum(1) / 2


def covers(result, truth, most_error):
    return abs(result.log_evidence - truth) < MOST_STANDARD_ERRORS * result.stderr and result.stderr < most_error


class Regression:
    """Standard normal weights, and noise of sd 0.5."""

    def __init__(self, size):
        self.inputs = torch.randn(5 * size, size) @ (torch.eye(size) + 0.3 * torch.randn(size, size))
        self.y = self.inputs @ torch.randn(size) + 0.5 * torch.randn(5 * size)
        covariance = self.inputs.double() @ self.inputs.double().T + 0.25 * torch.eye(5 * size)
        self.log_evidence = MultivariateNormal(0 * self.y.double(), covariance).log_prob(self.y.double()).item()

    def log_likelihood(self, weights):
        return Normal(weights @ self.inputs.T, 0.5).log_prob(self.y).sum(1)

    def conditional(self, _, beta):
        precision = torch.eye(self.inputs.shape[1]) + 4 * beta * self.inputs.T @ self.inputs
        mean = torch.linalg.solve(precision, 4 * beta * self.inputs.T @ self.y)
        return MultivariateNormal(mean, precision_matrix=precision)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "kernel"), [(20, None), (3, mcmc.NUTS()), (3, mcmc.Metropolis()), (3, "gibbs")], ids=repr
)
def test_the_evidence_and_draws_of_a_conjugate_regression(size, kernel):
    model = Regression(size)
    kernel = mcmc.Gibbs({(0, 1, 2): model.conditional}) if kernel == "gibbs" else kernel
    result = mcmc.smc(standard, model.log_likelihood, torch.randn(2000, size), kernel=kernel, seed=0)
    assert covers(result, model.log_evidence, 0.15)
    assert not covers(result, model.log_evidence + 1, 0.15)
    posterior = model.conditional(None, 1.0)
    scores = (result.draws[::4, 0] - posterior.mean[0]) / posterior.stddev[0]
    assert stats.kstest(scores, stats.norm.cdf).pvalue > LEAST_P_VALUE
    assert result.mode_weights == [1]


@pytest.mark.slow
def test_the_interval_covers_the_truth_and_is_not_idly_wide():
    model = Regression(3)
    options = {"jumps": False, "progress": False}
    results = [mcmc.smc(standard, model.log_likelihood, torch.randn(640, 3), **options) for _ in range(40)]
    scores = torch.tensor([(result.log_evidence - model.log_evidence) / result.stderr for result in results])
    assert stats.binomtest(int((scores.abs() < 1.96).sum()), 40, 0.95, "less").pvalue > 0.001
    assert scores.std() > 0.6


@pytest.mark.slow
def test_jumps_keep_a_narrow_mode_that_tempering_loses():
    def log_likelihood(x):
        narrow = math.log(0.75 / 0.5**30) + standard((x - 2) / 0.5)
        wide = math.log(0.25 / 0.7**30) + standard((x + 2) / 0.7)
        return torch.logaddexp(narrow, wide) - standard(x / 4) + 30 * math.log(4)

    draws = 4 * torch.randn(2000, 30)
    result = mcmc.smc(lambda x: standard(x / 4), log_likelihood, draws, seed=0)
    assert covers(result, 0, 0.15)
    assert abs(result.mode_weights[0] - 0.75) < MOST_STANDARD_ERRORS * result.mode_stderrs[0] < 0.1
    assert torch.equal(result.modes == 0, result.draws.mean(1) > 0)
    assert result.draws[result.modes == 0].std() == pytest.approx(0.5, rel=0.03)
    with warnings.catch_warnings(action="ignore"):  # Whether the loss shows in the groups' spread is a matter of luck.
        tempered = mcmc.smc(lambda x: standard(x / 4), log_likelihood, draws, jumps=False, seed=0)
    assert not covers(tempered, 0, 0.15)


def test_a_curved_posterior_is_one_mode():
    result = mcmc.smc(standard, lambda x: standard((x[:, 1:] + 1 - x[:, :1] ** 2) / 0.1), torch.randn(1000, 2), seed=0)
    grid = torch.linspace(-5, 5, 2001).double()
    truth = (Normal(0, 1).log_prob(grid) + Normal(0, 1.01**0.5).log_prob(grid**2 - 1)).logsumexp(0).item()
    assert covers(result, truth + math.log(0.005 * 0.1 * math.sqrt(2 * math.pi)), 0.15)
    assert result.mode_weights == [1]


def test_a_constrained_density_of_one_point():
    counts = torch.tensor([3.0, 7.0, 4.0, 6.0])
    prior = Gamma(2.0, 1.0)
    result = mcmc.smc(
        lambda x: prior.log_prob(x["rate"]),
        lambda x: Poisson(x["rate"]).log_prob(counts).sum(),
        {"rate": prior.sample((2000,))},
        constraints={"rate": constraints.positive},
        batched=False,
        seed=0,
    )
    assert covers(result, special.gammaln(22) - 22 * math.log(5) - (counts + 1).lgamma().sum().item(), 0.1)


def test_a_likelihood_that_is_mostly_zero_and_has_no_gradient():
    result = mcmc.smc(standard, lambda x: (x[:, 0] > 1).float().log(), torch.randn(4000, 1), seed=0)
    assert covers(result, stats.norm.logsf(1), 0.1)
    assert result.draws.min() > 1


def test_binary_states_match_enumeration():
    model = mcmc.Quadratic(torch.randn(10, 10))
    truth = model(torch.from_numpy(enumeration.states(10))).logsumexp(0).item() - 10 * math.log(2)
    result = mcmc.smc(lambda x: torch.zeros(len(x)), model, torch.rand(2000, 10) < 0.5, seed=0)
    assert covers(result, truth, 0.1)


def test_draws_at_which_the_likelihood_raises_count_as_zero_and_are_reported():
    def log_likelihood(x):
        if (x < -2).any():
            raise ValueError("too far")
        return standard((x - 1) / 0.1)

    with pytest.warns(UserWarning, match=r"log_likelihood .* at \d+ prior draws \(or it raised ValueError: too far"):
        result = mcmc.smc(standard, log_likelihood, torch.randn(300, 1), jumps=False, seed=0)
    assert covers(result, math.log(0.1 / 1.01**0.5) - 0.5 / 1.01, 0.3)


@pytest.mark.parametrize("draws", [lambda: 2 * torch.randn(2000, 3), lambda: torch.rand(2000, 3)])
def test_draws_from_another_prior_are_reported(draws):
    with pytest.warns(UserWarning, match="prior_draws do not follow log_prior"):
        mcmc.smc(standard, standard, draws(), seed=0)


def test_particles_that_do_not_mix_are_reported():
    with pytest.warns(UserWarning, match="had not mixed after 4 moves|rests on"):
        mcmc.smc(standard, lambda x: standard(x / 0.1), torch.randn(500, 2), kernel=mcmc.Metropolis(1e-3), most_moves=4)


def test_a_seed_repeats_a_run_and_leaves_the_global_generator_alone():
    draws = torch.randn(200, 1)
    before = torch.get_rng_state()
    first, again, other = (mcmc.smc(standard, standard, draws, seed=seed).draws for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prior_draws": torch.zeros(10, 2)}, "at least 64 draws .* got 10"),
        ({"prior_draws": [1.0]}, "prior_draws must be a tensor"),
        ({"log_prior": 1}, "log_prior must be a function"),
        ({"log_likelihood": lambda x: x.sum()}, "log_likelihood must return one value a chain.*batched=False"),
        ({"log_likelihood": lambda x: standard(x) + x.sum()}, "log_likelihood couples the chains"),
        ({"log_likelihood": lambda x: standard(x) - math.inf}, "at all of prior_draws"),
        ({"constraints": constraints.positive}, "prior_draws starts chains .* outside"),
        ({"kernel": mcmc.ParallelTempering(mcmc.HMC())}, "smc tempers the density itself"),
        ({"kernel": mcmc.Gibbs({(0, 1): lambda x: x})}, "must take an argument beta"),
        ({"kernel": mcmc.HMC(compile=True)}, "changes at every stage"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        mcmc.smc(**{"log_prior": standard, "log_likelihood": standard, "prior_draws": torch.randn(100, 2)} | arguments)
