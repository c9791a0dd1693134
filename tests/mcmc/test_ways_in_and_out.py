"""Densities of one point, constraints on vectors and matrices, compilation, and export to ArviZ."""

import math

import numpy as np
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS
from scipy import stats
from torch import _inductor
from torch.distributions import Dirichlet, LKJCholesky, MultivariateNormal, Normal, Wishart, constraints
from torch.fx.experimental.proxy_tensor import make_fx

from torchstoch import mcmc
from torchstoch.mcmc._dynamics.compiled import _cpu_decompositions

pytestmark = pytest.mark.filterwarnings("ignore:the chains have not mixed", "ignore:.*diverged")


def standard(x):
    return -x.square().sum(1) / 2


@pytest.mark.parametrize("log_prob", [lambda x: -x.square().sum() / 2, lambda x: -x @ x, lambda x: -(x[0] ** 2)])
def test_a_density_of_one_point_is_told_of_batched(log_prob):
    with pytest.raises((ValueError, RuntimeError), match="batched=False"):
        mcmc.sample(log_prob, torch.randn(4, 3))


def branching(x):
    return -(x[0] ** 2) / 2 if x[0] > 0 else -x[0].square() / 2


@pytest.mark.parametrize(
    ("log_prob", "kernel"),
    [
        (lambda x: Normal(0, 1).log_prob(x).sum(), mcmc.NUTS()),
        (lambda x: MultivariateNormal(x, 1 + 0 * x[None]).log_prob(torch.zeros(1)), mcmc.HMC()),
        (branching, mcmc.HMC()),
        (lambda x: -(float(x.numpy()[0]) ** 2) / 2, mcmc.Metropolis(2)),
    ],
)
def test_a_density_of_one_point_gives_the_draws_of_the_batched_one(log_prob, kernel):
    options = {"initial": torch.randn(4, 1).double(), "kernel": kernel, "warmup": 0, "draws": 15, "seed": 0}
    torch.testing.assert_close(
        mcmc.sample(log_prob, batched=False, **options).draws, mcmc.sample(standard, **options).draws
    )


def test_a_loop_over_many_chains_is_reported():
    with pytest.warns(UserWarning, match="vmap cannot take log_prob.*each of 20 chains"):
        mcmc.sample(branching, torch.randn(20, 1), batched=False, kernel=mcmc.Metropolis(1), warmup=0, draws=1)


def last_draws(log_prob, start, constraint):
    options = {"kernel": mcmc.HMC(max_steps=8), "warmup": 80, "draws": 1, "thin": 20, "seed": 0}
    return mcmc.sample(log_prob, start.expand(2000, *start.shape), constraints=constraint, **options).draws[:, 0]


def fits(draws, law):
    return stats.kstest(draws.double().numpy(), law.cdf).pvalue > LEAST_P_VALUE


@pytest.mark.parametrize("positive", [False, True])
def test_ordered_vectors_are_order_statistics(positive):
    x = last_draws(standard, torch.tensor([1.0, 2.0, 3.0]), mcmc.Ordered(positive=positive))
    uniform = torch.from_numpy((stats.halfnorm if positive else stats.norm).cdf(x))
    assert all(fits(uniform[:, rank], stats.beta(rank + 1, 3 - rank)) for rank in range(3))
    assert not fits(uniform[:, 0], stats.beta(1, 2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:log_prob or its gradient")
def test_a_covariance_matrix_is_wishart():
    scale = torch.tensor([[1.0, 5.0, 0.0], [5.0, 100.0, 0.0], [0.0, 0.0, 0.01]]).double()
    x = last_draws(Wishart(torch.tensor(6.0).double(), scale).log_prob, scale, constraints.positive_definite)
    for direction in [*torch.eye(3).double(), torch.ones(3).double()]:
        ratios = (x @ direction) @ direction / (direction @ scale @ direction)
        assert fits(ratios, stats.chi2(6))
        assert not fits(ratios, stats.chi2(5))


@pytest.mark.slow
def test_a_cholesky_factor_has_its_jacobian():
    x = last_draws(lambda x: standard(x.flatten(1)), torch.eye(3), constraints.lower_cholesky)
    assert fits(x[:, 2, 0], stats.norm)
    assert all(fits(x[:, index, index], stats.halfnorm) for index in range(3))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_entries_that_a_constraint_holds_constant_are_left_out():
    def log_prob(x):
        return LKJCholesky(3, 2.0).log_prob(x["factor"]) + Dirichlet(torch.ones(3)).log_prob(x["shares"])

    initial = {"factor": torch.eye(3).expand(32, 3, 3), "shares": torch.ones(32, 3) / 3}
    bounds = {"factor": constraints.corr_cholesky, "shares": constraints.simplex}
    trace = mcmc.sample(log_prob, initial, kernel=mcmc.HMC(), constraints=bounds, warmup=60, draws=100, seed=0)
    for name in initial:
        assert 100 < trace.ess()[name].min() < math.inf
        assert trace.rhat()[name].max() < 1.05
        assert trace.mcse()[name].isfinite().all()
    assert "factor[0, 1]" not in trace.summary()
    assert "nan" not in trace.summary()


@pytest.mark.slow
@pytest.mark.parametrize("batched", [True, False])
def test_arviz_gets_what_loo_bfmi_and_predictive_checks_need(batched):
    arviz = pytest.importorskip("arviz_stats")
    y = torch.randn(20)
    calls = []

    def log_prob(mean):
        calls.append(None)
        return standard(y - mean)

    trace = mcmc.sample(log_prob, torch.zeros(4, 1), kernel=mcmc.NUTS(), warmup=100, draws=300, seed=0)
    data = trace.to_arviz(
        log_likelihood=lambda mean: Normal(mean, 1).log_prob(y),
        predict=lambda mean: mean + torch.randn(*mean.shape[:-1], 20),
        observed=y,
        batched=batched,
        seed=0,
    )
    exact = Normal((y.sum() - y) / 19, (20 / 19) ** 0.5).log_prob(y).sum()
    assert arviz.loo(data).elpd == pytest.approx(exact.item(), abs=0.25)
    assert (arviz.bfmi(data)["energy"] > 0.7).all()
    assert data["posterior_predictive"]["y"].values.var() == pytest.approx(1.05, abs=0.05)
    np.testing.assert_array_equal(data["observed_data"]["y"], y)
    statistics = data["sample_stats"]
    assert statistics["n_steps"].sum() == trace.gradients
    assert (trace.gradients + trace.warmup_gradients) / 4 < len(calls)
    kinetic = (statistics["energy"] + statistics["lp"]).values.ravel()  # Half of a χ² with one degree of freedom.
    assert kinetic.min() > -1e-4
    assert abs(kinetic.mean() - 0.5) < 2 * MOST_STANDARD_ERRORS * (0.5 / len(kinetic)) ** 0.5


def bounded(x):
    return (
        Normal(0, x["sd"][:, None]).log_prob(x["real"]).sum(1) + 2 * x["sd"].log() - x["sd"] + 0 * (3 - x["sd"]).log()
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*diverged", "ignore:log_prob or its gradient", "error:.*compiled")
def test_a_compiled_run_compiles_once_and_follows_the_plain_one(monkeypatch):
    compilations = []
    compile_ = _inductor.compile
    monkeypatch.setattr(
        _inductor, "compile", lambda *args, **options: compilations.append(0) or compile_(*args, **options)
    )
    initial = {"real": torch.randn(16, 2).double(), "sd": torch.ones(16).double()}
    options = {"constraints": {"sd": constraints.positive}, "warmup": 20, "draws": 10, "seed": 0}
    plain, compiled = (
        mcmc.sample(bounded, initial, kernel=mcmc.HMC(compile=flag), **options).extend(5) for flag in (False, True)
    )
    assert len(compilations) == 1
    torch.testing.assert_close(compiled.draws, plain.draws, rtol=1e-4, atol=1e-4)
    assert compiled.faults == plain.faults > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "function",
    [
        torch.log1p,
        torch.nn.functional.logsigmoid,
        torch.nn.functional.softplus,
        lambda x: torch.logaddexp(x, 2 * x),
        lambda x: torch.nn.functional.binary_cross_entropy_with_logits(x, torch.ones_like(x), reduction="none"),
    ],
)
def test_the_rewritten_log1p_keeps_its_precision_and_its_limits(function, dtype):
    sizes = torch.cat([torch.logspace(-30, 30, 601, dtype=dtype), torch.tensor([0, 1, math.inf, math.nan])])
    values = torch.cat([sizes, -sizes])
    graph = make_fx(lambda x: function(x), _cpu_decompositions())(values)
    assert "aten.log.default" in graph.code
    assert "log1p" not in graph.code
    limits = torch.finfo(dtype)
    # The sum of two logs may cancel, as in logaddexp near x = -0.48.
    torch.testing.assert_close(graph(values), function(values), rtol=64 * limits.eps, atol=limits.tiny, equal_nan=True)


@pytest.mark.parametrize(
    ("log_prob", "reason"),
    [
        (standard, "no compiler"),
        (lambda x: standard(x) if x.sum() < 1e9 else None, ""),
        (lambda x: standard(x) + 0 * torch.rand(len(x)), "draws random numbers"),
        (lambda x: standard(x) + torch.from_numpy(x.detach().numpy()[:, 0] / 100), "leaves PyTorch"),
    ],
)
def test_a_run_that_cannot_be_compiled_goes_on_without(log_prob, reason, monkeypatch):
    def without_a_compiler(*_, **__):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(_inductor, "compile", without_a_compiler)
    options = {"initial": torch.zeros(4, 2), "warmup": 0, "draws": 10, "seed": 0}
    with pytest.warns(UserWarning, match=f"could not be compiled .*{reason}") as caught:
        trace = mcmc.sample(log_prob, kernel=mcmc.NUTS(compile=True), **options)
    assert sum("compiled" in str(each.message) for each in caught) == 1
    assert torch.equal(trace.draws, mcmc.sample(log_prob, kernel=mcmc.NUTS(), **options).draws)
