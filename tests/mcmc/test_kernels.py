"""Each kernel against targets with known answers, in standard errors from independent chains."""

import enumeration
import numpy as np
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS, randomised
from scipy import stats
from torch.distributions import (
    Bernoulli,
    Categorical,
    Gamma,
    LogNormal,
    MultivariateNormal,
    Normal,
    Uniform,
    constraints,
)

from torchstoch import mcmc
from torchstoch.nn import RBM
from torchstoch.optim import SGLD

pytestmark = pytest.mark.filterwarnings("ignore:the chains have not mixed", "ignore:the ladder")
CHAINS = 4000
PAIR = MultivariateNormal(torch.tensor([1.0, -2.0]), torch.tensor([[1.0, 0.8], [0.8, 1.0]]))


def last_draws(log_prob, initial, kernel, warmup=150, **options):
    """Only the last of each chain, so that they are independent."""
    trace = mcmc.sample(log_prob, initial, kernel=kernel, warmup=warmup, draws=1, thin=30, seed=0, **options)
    draws = trace.draws
    return {name: value[:, 0] for name, value in draws.items()} if isinstance(draws, dict) else draws[:, 0]


def fits(draws, law):
    return stats.kstest(draws.cpu().double().numpy(), law.cdf).pvalue > LEAST_P_VALUE


def given(other):
    return lambda x: Normal(PAIR.mean[1 - other] + 0.8 * (x[:, other] - PAIR.mean[other]), 0.6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        mcmc.Metropolis(),
        mcmc.Metropolis(scale=1),
        mcmc.HMC(),
        mcmc.NUTS(),
        mcmc.Gibbs([(0, given(1)), (slice(1, 2), mcmc.NUTS())]),
        mcmc.ParallelTempering(mcmc.NUTS(), 2, hottest=3),
        mcmc.MetropolisHastings(lambda x: Normal(0.7 * x + 0.2, 1.0)),
        mcmc.MetropolisHastings(lambda x: MultivariateNormal(torch.zeros(2), 9 * torch.eye(2))),
        mcmc.Gibbs({0: given(1), 1: given(0)}),
        mcmc.Gibbs({0: lambda x: given(1)(x).sample(), 1: given(0)}, order="random"),
        mcmc.Gibbs([(0, given(1)), (slice(1, 2), mcmc.HMC())]),
        mcmc.Gibbs({0: mcmc.Metropolis(), (1,): mcmc.Metropolis()}),
        mcmc.ParallelTempering(mcmc.HMC(), 3, hottest=9),
        mcmc.ParallelTempering(mcmc.Gibbs({0: given(1), 1: given(0)}), [1, 1.5]),
    ],
    ids=repr,
)
def test_a_correlated_gaussian_and_not_a_wrong_one(kernel):
    x = last_draws(PAIR.log_prob, torch.randn(CHAINS, 2), kernel)
    assert fits(x[:, 0], stats.norm(1, 1))
    assert fits(x[:, 0] - x[:, 1], stats.norm(3, 0.4**0.5))
    assert not fits(x[:, 0], stats.norm(1, 1.35))


@pytest.mark.parametrize(
    "proposal", [lambda x: LogNormal(x.log(), 0.7), lambda x: Uniform(x / 3, 2 * x), lambda x: Normal(x, 1.5)]
)
def test_an_asymmetric_proposal_gets_its_hastings_term(proposal):
    kernel, law = mcmc.MetropolisHastings(proposal), Gamma(3.0, 2.0)
    x = last_draws(law.log_prob, torch.ones(CHAINS), kernel, constraints=constraints.positive)
    assert fits(x, stats.gamma(3, scale=0.5))
    assert not fits(x, stats.gamma(2, scale=0.5))  # What the first would give without the term.


def test_a_discrete_proposal_matches_enumeration():
    chances, moves = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3]), torch.rand(5, 5) + 0.1
    kernel = mcmc.MetropolisHastings(lambda x: Categorical(moves[x]))
    x = last_draws(lambda x: chances[x].log(), torch.zeros(CHAINS, dtype=torch.long), kernel)
    counts, possible = x.bincount(minlength=5).numpy(), chances.numpy() > 0
    assert counts[2] == 0
    assert stats.chisquare(counts[possible], np.array([1, 4, 2, 3]) * CHAINS / 10).pvalue > LEAST_P_VALUE


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [mcmc.Metropolis(), mcmc.HMC(), mcmc.ParallelTempering(mcmc.Metropolis(), [1, 2])])
def test_constraints_come_with_their_jacobians(kernel, device):
    def log_prob(x):
        return 2 * x["rate"].log() - 2 * x["rate"] + x["shares"].log() @ powers + (5 - x["middle"]).log()

    powers = torch.tensor([0.0, 1.0, 2.0], device=device)
    initial = {"rate": torch.ones(CHAINS), "shares": torch.ones(CHAINS, 3) / 3, "middle": torch.full((CHAINS,), 4.0)}
    bounds = {"rate": constraints.positive, "shares": constraints.simplex, "middle": constraints.interval(3, 5)}
    initial = {name: value.to(device) for name, value in initial.items()}
    x = last_draws(log_prob, initial, kernel, constraints=bounds)
    assert fits(x["rate"], stats.gamma(3, scale=0.5))
    assert fits(x["shares"][:, 2], stats.beta(3, 3))
    assert fits(x["middle"], stats.beta(1, 2, loc=3, scale=2))


@pytest.mark.parametrize("for_precision", [None, mcmc.Metropolis(), mcmc.HMC()])
def test_a_conjugate_posterior_by_blocks_that_must_refresh_each_other(for_precision):
    data = torch.tensor([0.3, 2.1, 1.2, -0.4, 1.8, 0.9])

    def squares(x):
        return (data - x["mean"][:, None]).square().sum(1)

    def log_prob(x):  # A flat prior on the mean and on the log of the precision.
        return 2 * x["precision"].log() - x["precision"] * squares(x) / 2

    blocks = {
        "mean": lambda x: Normal(data.mean(), (6 * x["precision"]).rsqrt()),
        "precision": for_precision or (lambda x: Gamma(3.0, squares(x) / 2)),
    }
    initial = {"mean": torch.zeros(CHAINS), "precision": torch.ones(CHAINS)}
    x = last_draws(log_prob, initial, mcmc.Gibbs(blocks), constraints={"precision": constraints.positive})
    assert fits(x["mean"], stats.t(5, data.mean().item(), data.std().item() / 6**0.5))
    assert fits(x["precision"], stats.gamma(2.5, scale=2 / (5 * data.var().item())))


@pytest.mark.slow
def test_tempering_weighs_modes_that_a_plain_chain_never_leaves():
    def log_prob(x):
        return torch.logaddexp(np.log(0.2) - 2 * (x + 6) ** 2, np.log(0.8) - 2 * (x - 6) ** 2)

    start = torch.full((CHAINS,), -6.0)
    assert (last_draws(log_prob, start, mcmc.Metropolis()) < 0).float().mean() > 0.9
    x = last_draws(log_prob, start, mcmc.ParallelTempering(mcmc.Metropolis(), 5), warmup=400)
    assert stats.binomtest(int((x < 0).sum()), CHAINS, 0.2).pvalue > LEAST_P_VALUE


def test_an_rbm_is_sampled_with_tempered_gibbs_and_with_flips():
    rbm = randomised(RBM(5, 4), scale=1.5)
    blocks = {
        "h": lambda x, beta: Bernoulli(logits=beta * (x["v"] @ rbm.weight.T + rbm.hidden_bias)),
        "v": lambda x, beta: Bernoulli(logits=beta * (x["h"] @ rbm.weight + rbm.visible_bias)),
    }
    kernel = mcmc.ParallelTempering(mcmc.Gibbs(blocks), 3, hottest=4)
    initial = {"v": torch.zeros(CHAINS, 5), "h": torch.zeros(CHAINS, 4)}
    tempered = last_draws(lambda x: -rbm.energy(x["v"], x["h"]), initial, kernel, warmup=50)["v"]
    flipped = last_draws(lambda v: -rbm.free_energy(v), initial["v"].bool(), None, warmup=500)
    for draws in (tempered, flipped):
        assert enumeration.p_value(draws, enumeration.marginal(rbm)) > LEAST_P_VALUE


@pytest.mark.parametrize("spins", [False, True])
@pytest.mark.parametrize("path", ["default", "colours", "tempered"])
def test_a_quadratic_model_matches_enumeration(spins, path, device, monkeypatch):
    couplings, fields = torch.randn(6, 6).double() * (torch.rand(6, 6) < 0.5) / 2, torch.randn(6).double() / 2
    model = mcmc.Quadratic(couplings.to_sparse(), fields, spins=spins, offset=3)
    states = torch.from_numpy(enumeration.states(6)) * (1 + spins) - int(spins)
    values = ((states @ couplings + fields) * states).sum(1) + 3
    torch.testing.assert_close(model(states), values)
    if path == "colours":
        monkeypatch.setattr(model._couplings, "sweep", model._couplings.sweep_by_colours)
    kernel = mcmc.ParallelTempering(mcmc.SingleFlip(), [1, 3]) if path == "tempered" else None
    draws = last_draws(model, torch.ones(CHAINS, 6, device=device), kernel, warmup=30)
    assert enumeration.p_value(draws > 0, values.softmax(0).numpy()) > LEAST_P_VALUE
    assert enumeration.p_value(draws > 0, (1.5 * values).softmax(0).numpy()) < LEAST_P_VALUE


@pytest.fixture
def regression():
    """Data, and the posterior of the weights under unit noise and a prior of sd 0.5."""
    inputs = torch.randn(40, 2) @ torch.tensor([[1.0, 0.5], [0.0, 0.5]])
    targets = inputs.sum(1) + torch.randn(40)
    covariance = (inputs.T @ inputs + 4 * torch.eye(2)).inverse()
    return inputs, targets, stats.norm((covariance @ inputs.T @ targets)[1].item(), covariance[1, 1].item() ** 0.5)


def test_the_weights_of_a_module(regression):
    (inputs, targets, law), module = regression, torch.nn.Linear(2, 1, bias=False)
    before = module.weight.clone()
    posterior = mcmc.WeightPosterior(
        module, lambda net: -(net(inputs)[:, 0] - targets).square().sum() / 2, prior_sd=0.5
    )
    assert fits(last_draws(posterior, posterior.initial(CHAINS), mcmc.HMC(), 60)["weight"][:, 0, 1], law)
    assert torch.equal(module.weight, before)
    assert module.weight.grad is None


@pytest.mark.slow
def test_sgld_finds_a_conjugate_posterior_from_batches(regression):
    (inputs, targets, law), weights = regression, torch.zeros(CHAINS, 2, requires_grad=True)
    optimizer = SGLD([weights], lr=0.01, size=40, weight_decay=4 / 40, seed=0)
    for _ in range(2000):
        picks = torch.randint(40, (CHAINS, 10))
        residuals = (inputs[picks] * weights.detach()[:, None]).sum(2) - targets[picks]
        weights.grad = (residuals[..., None] * inputs[picks]).mean(1)
        optimizer.step()
    assert fits(weights.detach()[:, 1], law)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [mcmc.Metropolis(), mcmc.HMC()], ids=repr)
@pytest.mark.parametrize(("chains", "size"), [(1, 3), (4, 10), (64, 300)])
def test_tuning_copes_with_unequal_scales_and_few_chains_or_many_coordinates(kernel, chains, size):
    scales = torch.logspace(-2, 1, size) if size < 100 or isinstance(kernel, mcmc.HMC) else torch.ones(size)
    trace = mcmc.sample(lambda x: -(x / scales).square().sum(1) / 2, scales * torch.randn(chains, size), kernel=kernel)
    assert (trace.mean() / trace.mcse()).abs().median() < MOST_STANDARD_ERRORS / 2
    assert (trace.std() / scales).log().abs().max() < np.log(2)
    assert 0.1 < trace.acceptance_rate < 0.97


@pytest.mark.slow
def test_nuts_is_exact_where_it_ends_before_the_u_turn():
    """In 100 dimensions, seven steps of 0.38 fall just short of a U-turn, which would take fifteen."""
    kernel = mcmc.NUTS()
    state = kernel.init(lambda x: -x.square().sum(1) / 2, torch.randn(2000, 100), warmup=0)
    state.tuning["log_step"].fill_(0.38).log_()
    for _ in range(15):
        state, info = kernel.step(state)
    assert info.statistics["n_steps"].median() == 7
    assert fits(state.position.square().sum(1), stats.chi2(100))
    assert not fits(state.position.square().sum(1), stats.chi2(103))
