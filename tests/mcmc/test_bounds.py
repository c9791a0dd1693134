"""Mass that is nearer to a bound than its dtype can hold, and angles, against SciPy's distribution functions."""

import math

import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS
from scipy import stats
from torch.distributions import AffineTransform, Beta, Dirichlet, Gamma, TransformedDistribution, VonMises, constraints

from torchstoch import mcmc
from torchstoch.mcmc._core.constraints import transform_of

pytestmark = pytest.mark.filterwarnings("ignore:the chains have not mixed", "error:.*as near a bound", "error:log_prob")
BETA = Beta(0.1, 0.1)
SHIFTED = TransformedDistribution(BETA, AffineTransform(3.0, 7.0), validate_args=False)
REFLECTED = TransformedDistribution(Gamma(0.1, 1.0), AffineTransform(2.0, -1.0), validate_args=False)
NEAR_1 = stats.beta(0.1, 0.1).sf(1 - 1e-5)


def sample(log_prob, start, constraint, draws=150, **options):
    initial = torch.as_tensor(start).expand(256, *torch.as_tensor(start).shape)
    return mcmc.sample(log_prob, initial, constraints=constraint, warmup=150, draws=draws, seed=0, **options)


def assert_mean(values, truth, most_error=0.04):
    means = values.double().mean(1)
    assert abs(means.mean() - truth) < MOST_STANDARD_ERRORS * means.std() / len(means) ** 0.5 < most_error


@pytest.mark.parametrize(
    "kernel",
    [
        mcmc.Metropolis(),
        mcmc.HMC(max_steps=8),
        pytest.param(mcmc.NUTS(max_depth=4), marks=pytest.mark.slow),
        mcmc.ParallelTempering(mcmc.Metropolis(), 3, hottest=4),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_a_beta_in_float32_has_its_mass_near_1(kernel):
    """A sampler that stops where float32 does finds 0.07 of the 0.16."""
    trace = sample(BETA.log_prob, 0.5, BETA.support, kernel=kernel)
    assert trace.draws.dtype == torch.float32
    assert_mean(trace.draws > 1 - 1e-5, NEAR_1)
    assert_mean(trace.draws, 0.5)
    torch.testing.assert_close(trace.log_prob, BETA.log_prob(trace.draws))


@pytest.mark.parametrize(
    ("distribution", "constraint", "start", "event", "truth"),
    [
        (SHIFTED, constraints.interval(3.0, 10.0), 5.0, lambda x: x < 3.0007, stats.beta(0.1, 0.1).cdf(1e-4)),
        (REFLECTED, constraints.less_than(2.0), 1.0, lambda x: x > 1.9999, stats.gamma(0.1).cdf(1e-4)),
        (Gamma(0.01, 1.0), constraints.positive, 1.0, lambda x: x < 1e-20, stats.gamma(0.01).cdf(1e-20)),
        (
            Dirichlet(torch.full((3,), 0.1)),
            constraints.simplex,
            [0.25, 0.25, 0.5],
            lambda x: x[..., 2] < 1e-9,
            stats.beta(0.1, 0.2).cdf(1e-9),
        ),
    ],
    ids=["interval", "upper bound", "underflow", "simplex"],
)
def test_other_bounds_keep_their_mass(distribution, constraint, start, event, truth):
    assert_mean(event(sample(distribution.log_prob, start, constraint, draws=300).draws), truth)


@pytest.mark.slow
def test_an_unknown_that_sets_the_power_keeps_its_prior():
    def log_prob(p):
        return Gamma(4.0, 20.0).log_prob(p["a"]) + Beta(p["a"][:, None], p["a"][:, None]).log_prob(p["x"]).sum(1)

    initial = {"a": torch.full((128,), 0.8), "x": torch.full((128, 3), 0.5)}
    bounds = {"a": constraints.positive, "x": constraints.unit_interval}
    trace = mcmc.sample(
        log_prob, initial, kernel=mcmc.HMC(max_steps=12), constraints=bounds, warmup=100, draws=60, seed=0
    )
    assert_mean(trace.draws["a"], 0.2, most_error=0.015)


def test_smc_keeps_the_tails_of_its_prior():
    result = mcmc.smc(BETA.log_prob, torch.log1p, BETA.sample((4000,)), constraints=BETA.support, seed=0)
    assert abs(result.log_evidence - math.log(1.5)) < MOST_STANDARD_ERRORS * result.stderr < 0.1
    assert_mean(result.draws[:, None] > 1 - 1e-5, 2 * NEAR_1 / 1.5)


@pytest.mark.parametrize(("log_prob", "constraint"), [(BETA, BETA.support), (VonMises(3.0, 9.0), mcmc.Circular())])
def test_a_run_with_tails_or_angles_resumes_exactly(log_prob, constraint, tmp_path):
    sample(log_prob.log_prob, 0.5, constraint, draws=5, checkpoint=tmp_path / "run.pt")
    resumed = sample(log_prob.log_prob, 0.5, constraint, draws=20, checkpoint=tmp_path / "run.pt")
    whole = sample(log_prob.log_prob, 0.5, constraint, draws=20)
    torch.testing.assert_close((resumed.draws, resumed.mean()), (whole.draws, whole.mean()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("log_prob", "kernel"),
    [
        (lambda p: BETA.log_prob(p["x"].detach()), mcmc.Metropolis()),
        (lambda p: BETA.log_prob(p["x"]), mcmc.Gibbs({"x": mcmc.Metropolis()})),
    ],
    ids=["no gradient", "Gibbs"],
)
def test_a_tail_that_cannot_be_followed_is_reported(log_prob, kernel):
    initial, bounds = {"x": torch.full((128,), 0.5)}, {"x": BETA.support}
    with pytest.warns(UserWarning, match="draws of x are as near a bound"):
        mcmc.sample(log_prob, initial, kernel=kernel, constraints=bounds, warmup=150, draws=100, seed=0)


@pytest.mark.parametrize("beta", [Beta(0.5, 0.5), Beta(0.1, 1.0), Beta(torch.tensor(0.3).double(), 0.3)], ids=repr)
def test_a_density_that_the_dtype_holds_gets_no_warning(beta):
    assert_mean(sample(beta.log_prob, beta.mean, beta.support).draws, beta.mean)


def test_the_map_onto_the_simplex_is_pytorchs():
    ours, theirs = transform_of(constraints.simplex), torch.distributions.StickBreakingTransform()
    free = torch.randn(7, 2, 4, dtype=torch.float64)
    value = theirs(free)
    torch.testing.assert_close((ours(free), ours.inv(value)), (value, free))
    torch.testing.assert_close(ours.log_abs_det_jacobian(free, value), theirs.log_abs_det_jacobian(free, value))


@pytest.mark.parametrize("keep_draws", [True, False])
@pytest.mark.parametrize("center", [0.0, 3.0, -2.0])
def test_an_angle_has_its_mean_and_spread_wherever_it_points(center, keep_draws):
    trace = sample(VonMises(center, 9.0).log_prob, 1.0, mcmc.Circular(), keep_draws=keep_draws)
    assert abs(trace.mean() - center) < MOST_STANDARD_ERRORS * trace.mcse() < 0.03
    grid = torch.linspace(-math.pi, math.pi, 1001)
    assert trace.std() ** 2 == pytest.approx(float((9 * grid.cos()).softmax(0) @ grid**2), rel=0.1)
    if keep_draws:
        assert trace.draws.abs().max() <= math.pi
        assert trace.quantile(0.9) == pytest.approx(center + stats.vonmises(9).ppf(0.9), abs=0.03)


def test_smc_weighs_the_modes_of_an_angle_with_one_across_the_cut():
    prior = VonMises(0.0, 0.5)
    draws = prior.sample((2000,))
    result = mcmc.smc(prior.log_prob, lambda x: 20 * (2 * x).cos(), draws, constraints=mcmc.Circular(), seed=0)
    grid = torch.linspace(-math.pi, math.pi, 4001)[1:]
    truth = (prior.log_prob(grid) + 20 * (2 * grid).cos()).softmax(0)[grid.cos() > 0].sum()
    assert len(result.mode_weights) == 2
    assert abs(result.mode_weights[0] - truth) < MOST_STANDARD_ERRORS * result.mode_stderrs[0] < 0.15
