"""Calls that look right and would give a wrong answer in silence."""

import math

import pytest
import torch
from torch.distributions import Normal

from torchstoch import mcmc


def standard(x):
    return -x.square().sum(1) / 2


@pytest.mark.slow
def test_the_order_of_a_proposals_keys_does_not_matter():
    kernel = mcmc.MetropolisHastings(lambda x: {"b": Normal(x["b"], 2.0), "a": Normal(x["a"], 2.0)})
    initial = {"a": torch.zeros(200), "b": torch.full((200,), 9.0)}
    trace = mcmc.sample(lambda x: -(x["a"] ** 2 + (x["b"] - 9) ** 2) / 2, initial, kernel=kernel, warmup=50, seed=0)
    assert abs(trace.mean()["b"] - 9) < 5 * trace.mcse()["b"]


@pytest.mark.parametrize("draws", [200, 256, 300])
def test_streaming_sees_a_drift_that_all_chains_share(draws):
    options = {"kernel": mcmc.Metropolis(0.2), "warmup": 0, "draws": draws, "keep_draws": False}
    with pytest.warns(UserWarning, match="have not mixed"):
        mcmc.sample(standard, torch.full((32, 1), 100.0), **options)


def test_streaming_rhat_is_that_of_the_halves():
    kept, streamed = (
        mcmc.sample(standard, torch.zeros(12, 2), draws=512, keep_draws=keep, seed=0) for keep in (True, False)
    )
    halves = torch.cat(kept.draws.double().chunk(2, 1))
    expected = (255 / 256 + halves.mean(1).var(0) / halves.var(1).mean(0)).sqrt()
    torch.testing.assert_close(streamed.rhat(), expected.float())


def test_errors_from_few_streamed_chains_come_with_a_warning():
    with pytest.warns(UserWarning, match="only 4 chains"):
        mcmc.sample(standard, torch.zeros(4, 1), keep_draws=False, seed=0).mcse()


@pytest.mark.parametrize(
    "kernel", [mcmc.MetropolisHastings(lambda x: Normal(x.float(), 1.0)), mcmc.Gibbs({0: lambda x: Normal(0.0, 1.0)})]
)
def test_continuous_draws_are_not_cut_to_an_integer_state(kernel):
    with pytest.raises(ValueError, match=r"torch\.int64 where the draws are not whole"):
        mcmc.sample(standard, torch.zeros(8, 1, dtype=torch.int64), kernel=kernel)


def test_a_conditionals_own_beta_is_left_alone():
    kernel = mcmc.Gibbs({0: lambda x, beta=5.0: Normal(beta, 1.0)})
    trace = mcmc.sample(lambda x: standard(x - 5), torch.zeros(50, 1), kernel=kernel, warmup=1, draws=100)
    assert (trace.mean() - 5).abs() < 5 * trace.mcse()


def test_a_conditional_that_lands_where_the_density_is_zero_is_reported():
    kernel = mcmc.Gibbs({0: lambda x: Normal(0.0, 1.0)})
    with pytest.warns(UserWarning, match="which were rejected"):
        mcmc.sample(lambda x: standard(x).where(x[:, 0] > 0, -torch.inf), torch.ones(20, 1), kernel=kernel, warmup=1)


def test_a_frozen_coordinate_is_reported():
    kernel = mcmc.Gibbs({0: lambda x: Normal(0.0, 1.0), 1: lambda x: x[:, 1]})
    with pytest.warns(UserWarning, match=r"x\[1\] never changed"):
        mcmc.sample(standard, torch.zeros(20, 2), kernel=kernel, warmup=1, draws=100)


@pytest.mark.parametrize("has_gradient", [True, False])
def test_a_low_and_wide_mode_is_kept_or_else_its_loss_is_reported(has_gradient):
    def equal_modes(x):
        x = x if has_gradient else x.detach()
        return torch.logaddexp(standard(x), standard(x / 1000 - 10) - 10 * math.log(1000))

    initial = 10_000.0 * (torch.arange(40) < 10)[:, None].expand(-1, 10)
    with pytest.warns(UserWarning, match="not mixed" if has_gradient else "restarted 10 of 40 chains.*restart=False"):
        trace = mcmc.sample(equal_modes, initial, kernel=mcmc.Metropolis(0.7), draws=200)
    assert trace.restarts == (0 if has_gradient else 10)


def test_a_density_in_half_precision_has_lost_its_resolution():
    with pytest.warns(UserWarning, match="torch.bfloat16 has a resolution"):
        mcmc.sample(lambda x: (standard(x) - 200).bfloat16(), torch.zeros(20, 1), warmup=100)


def test_spins_need_a_signed_dtype():
    with pytest.raises(ValueError, match="cannot hold a spin of -1"):
        mcmc.sample(mcmc.Quadratic(torch.eye(3), spins=True), torch.ones(4, 3, dtype=torch.bool))


@pytest.mark.parametrize(
    "kernel", [None, mcmc.Gibbs({(0, 1): lambda x, beta: Normal(torch.full_like(x, 0.3), beta**-0.5)})]
)
def test_annealing_from_whole_numbers_ends_cold(kernel):
    result = mcmc.anneal(lambda x: standard(x - 0.3), torch.zeros(2, 2), kernel=kernel, steps=1000, seed=0)
    assert result.temperatures[0] < 100
    assert result.history[-1] > -1e-4


def test_annealing_a_quadratic_ends_at_a_local_maximum():
    model = mcmc.Quadratic(torch.randn(300, 300) * (torch.rand(300, 300) < 0.01), spins=True)
    result = mcmc.anneal(model, torch.ones(4, 300), steps=300, seed=0)
    assert model(result.best * (1 - 2 * torch.eye(300))).max() <= result.log_prob + 1e-9


def test_chains_that_share_a_mean_and_differ_in_spread_have_not_mixed():
    def nested(x):
        return torch.logaddexp(-x.square().sum(1) / 2, -(10 * x).square().sum(1) / 2 + 20 * math.log(10))

    sds = torch.tensor([[1], [0.1]]).repeat(4, 1)
    # Each chain draws exactly from the component that it is in, and all means are 0.
    within = mcmc.Gibbs({tuple(range(20)): lambda x: sds * torch.randn_like(x)})
    with pytest.warns(UserWarning, match="have not mixed"):
        mcmc.sample(nested, sds * torch.randn(8, 20), kernel=within, warmup=0, draws=200, seed=0)


@pytest.mark.filterwarnings("error:vmap", "error:There is a performance drop", "ignore:the chains have not mixed")
@pytest.mark.parametrize(
    "branching",
    [
        lambda x: torch.distributions.MultivariateNormal(torch.zeros(2), (1 + 0 * x) * torch.eye(2)).entropy(),
        lambda x: torch.distributions.Geometric(0.5 + 0 * x).mean,
    ],
    ids=["covariance", "geometric"],
)
def test_validation_stays_on_though_it_branches(branching):
    """Without it, the exponential's density would rise for ever below 0."""

    def log_prob(x):
        return torch.distributions.Exponential(1.0).log_prob(x) + 0 * branching(x)

    with pytest.warns(UserWarning, match="declare its bounds"):
        trace = mcmc.sample(
            log_prob, torch.ones(16), kernel=mcmc.Metropolis(0.5), batched=False, warmup=0, draws=8, seed=0
        )
    assert trace.draws.min() >= 0
