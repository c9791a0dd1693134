"""Runs that used to be lost, or to go wrong with no word."""

import json
import math
import warnings

import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS
from torch.distributions import Gamma, MultivariateNormal, constraints

from torchstoch import mcmc

pytestmark = pytest.mark.filterwarnings("ignore:the chains have not mixed", "ignore:.*diverged")


def standard(x):
    return -x.square().sum(1) / 2


def by_distribution(covariance, y):
    return MultivariateNormal(torch.zeros_like(y), covariance).log_prob(y)


def by_cholesky(covariance, y):
    factor = torch.linalg.cholesky(covariance)
    whitened = torch.linalg.solve_triangular(factor, y[:, None], upper=False)[..., 0]
    return standard(whitened) - factor.diagonal(dim1=1, dim2=2).log().sum(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:log_prob or its gradient")
@pytest.mark.parametrize(
    ("density", "kernel", "chains"), [(by_distribution, mcmc.HMC(), 32), (by_cholesky, mcmc.NUTS(), 4)]
)
def test_a_gaussian_process_matches_quadrature_though_far_proposals_raise(density, kernel, chains):
    x = torch.linspace(0, 10, 20)
    y = x.sin() + 0.1 * torch.randn(20)
    errors = []

    def log_prob(logs):
        amplitude, length, noise = logs.exp()[..., None, None].unbind(1)
        covariance = amplitude**2 * (-((x[:, None] - x) / length).square() / 2).exp() + noise**2 * torch.eye(20)
        try:
            return density(covariance, y.to(logs.dtype)) + standard(logs / 2)
        except (ValueError, RuntimeError) as error:
            errors.append(error)
            raise

    trace = mcmc.sample(log_prob, 4 * torch.rand(chains, 3) - 2, kernel=kernel, warmup=150, draws=200, seed=0)
    assert errors
    axes = [torch.linspace(low, high, 28).double() for low, high in [(-2, 4), (-1, 2), (-4, -0.5)]]
    grid = torch.cartesian_prod(*axes)
    assert ((trace.mean() - log_prob(grid).softmax(0) @ grid).abs() < MOST_STANDARD_ERRORS * trace.mcse()).all()


@pytest.mark.parametrize("kernel", [mcmc.Metropolis(), mcmc.HMC(max_steps=4)], ids=repr)
def test_an_error_rejects_only_the_chain_that_caused_it(kernel):
    def raising(x):
        if (x > 1).any():
            raise ValueError("too far")
        return standard(x)

    options = {"initial": torch.zeros(6, 1), "kernel": kernel, "warmup": 20, "draws": 40, "seed": 0}
    with pytest.warns(UserWarning, match="or it raised ValueError: too far"):
        trace = mcmc.sample(raising, **options)
    with pytest.warns(UserWarning, match="NaN or infinite"):
        with_nan = mcmc.sample(lambda x: standard(x).where(x[:, 0] <= 1, math.nan), **options)
    assert trace.faults == with_nan.faults > 0
    assert torch.equal(trace.draws, with_nan.draws)


@pytest.mark.parametrize("sound_calls", [0, 30])
def test_a_fault_at_every_point_still_raises(sound_calls):
    calls = []

    def breaking(x):
        calls.append(x)
        if len(calls) > sound_calls:
            raise RuntimeError("the data have gone")
        return standard(x)

    with pytest.raises(RuntimeError, match="the data have gone"):
        mcmc.sample(breaking, torch.zeros(4, 1))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [mcmc.Metropolis(), mcmc.HMC(max_steps=8)], ids=repr)
def test_restarts_keep_a_wide_mode_beside_a_narrow_one(kernel):
    def log_prob(x):
        return torch.logaddexp(math.log(0.1) + standard(x - 10), math.log(0.9 / 0.001**10) + standard(x / 0.001))

    initial = torch.cat([10 + torch.randn(6, 10), 0.001 * torch.randn(58, 10)])
    with pytest.warns(UserWarning, match="have not mixed"):
        trace = mcmc.sample(log_prob, initial, kernel=kernel, draws=100, seed=0)
    assert trace.restarts == 0
    assert trace.std().min() > 2.5


@pytest.mark.parametrize("has_gradient", [True, False])
def test_exact_draws_of_a_spiked_gamma_are_not_restarted(has_gradient):
    law = Gamma(torch.tensor(0.05, dtype=torch.float64), 1.0)
    log_prob = law.log_prob if has_gradient else lambda x: law.log_prob(x.detach())
    trace = mcmc.sample(log_prob, law.sample((64,)), constraints=constraints.positive, draws=300, seed=0)
    assert trace.restarts == 0
    assert abs(trace.mean() - 0.05) < MOST_STANDARD_ERRORS * trace.mcse()


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [mcmc.HMC(), mcmc.NUTS()], ids=repr)
def test_a_badly_scaled_regression_converges_in_float32_on_four_chains(kernel, reference):
    published = json.loads((reference / "hard-posteriors" / "earn_height.json").read_text())
    earn, height = (torch.tensor(published["data"][name]).float() for name in ("earn", "height"))

    def log_prob(x):
        residuals = earn - x["beta"][:, :1] - x["beta"][:, 1:] * height
        return standard(residuals / x["sigma"][:, None]) - len(earn) * x["sigma"].log()

    initial = {"beta": 4 * torch.rand(4, 2) - 2, "sigma": (4 * torch.rand(4) - 2).exp()}
    trace = mcmc.sample(log_prob, initial, kernel=kernel, constraints={"sigma": constraints.positive}, seed=0)
    means, sds = (torch.tensor([each[key] for each in published["reference"].values()]) for key in ("mean", "sd"))
    assert ((torch.hstack(list(trace.mean().values())) - means) / sds).abs().max() < 0.1
    assert trace.gradients < 10 * 4 * 1000


def test_trouble_is_reported_during_warm_up():
    calls = []

    def too_coarse(x):
        calls.append(None)
        return standard(x) - 1e8

    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"of warm-up.*use float64"):
        mcmc.sample(too_coarse, torch.zeros(4, 2), warmup=1000, draws=10**6)
    assert len(calls) < 500


def unequal_modes(x):
    """The mode at positive x has the weight 0.75."""
    narrow = math.log(0.75 / 0.7**5) + standard((x - 3) / 0.7)
    return torch.logaddexp(narrow, math.log(0.25) + standard(x + 3))


@pytest.mark.slow
def test_a_ladder_tunes_itself_and_one_without_round_trips_warns():
    initial = torch.full((64, 5), -3.0)
    with pytest.warns(UserWarning, match="round trips.*lowest swap rate is 0.0.*leave out temperatures="):
        mcmc.sample(
            unequal_modes, initial, kernel=mcmc.ParallelTempering(mcmc.Metropolis(), [1, 8, 64]), draws=200, seed=0
        )

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the ladder")
        trace = mcmc.sample(
            unequal_modes, initial, kernel=mcmc.ParallelTempering(mcmc.HMC(max_steps=8)), draws=300, seed=0
        )
    fractions = (trace.draws.mean(2) > 0).float().mean(1)
    assert abs(fractions.mean() - 0.75) < MOST_STANDARD_ERRORS * fractions.std() / 8 < 0.15
    assert trace.tuning["swap_rates"].min() > 0.35
    assert trace.tuning["round_trips"].min() > 0


@pytest.mark.filterwarnings("ignore:the ladder")
def test_all_levels_go_in_one_batch_unless_the_density_has_the_number_of_chains_in_it():
    sizes = []

    def log_prob(x):
        sizes.append(len(x))
        return standard(x)

    options = {"kernel": mcmc.ParallelTempering(mcmc.Metropolis(), 5), "warmup": 0, "draws": 30, "seed": 0}
    mcmc.sample(log_prob, torch.zeros(4, 1), **options)
    assert sizes.count(20) == 30
    centers = torch.tensor([[0.0], [100.0]])
    assert (mcmc.sample(lambda x: standard(x - centers), centers, **options).draws - centers[:, None]).abs().max() < 6


@pytest.mark.parametrize("initial", [torch.zeros(2, 3), torch.zeros(64, 3), torch.linspace(-1, 1, 24).view(8, 3)])
@pytest.mark.parametrize("prior_sd", [1, 100])
def test_a_sum_over_the_chains_is_refused(initial, prior_sd):
    with pytest.raises(ValueError, match=r"couples the chains.*\.sum\(1\)"):
        mcmc.sample(lambda x: standard(x - 1) - (x / prior_sd).square().sum(), initial, warmup=20, draws=1)


def test_a_shared_maximum_that_cancels_is_no_coupling():
    def log_prob(x):
        return (standard(x) - standard(x).max()).exp().log() + standard(x).max()

    assert mcmc.sample(log_prob, torch.randn(8, 2), warmup=20, draws=20).draws.shape == (8, 20, 2)
