"""`from_pyro` against Pyro's own densities and against closed forms."""

import math

import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS

from torchstoch import mcmc

pyro = pytest.importorskip("pyro")
reparam = pytest.importorskip("pyro.infer.reparam")
dist = pyro.distributions
pytestmark = pytest.mark.filterwarnings("ignore:the chains have not mixed")
COUNTS = torch.tensor([3.0, 7.0, 4.0, 6.0])


def poisson(counts, shape=2.0):
    rate = pyro.sample("rate", dist.Gamma(shape, 1.0))
    pyro.deterministic("interval", 1 / rate)
    with pyro.plate("days", len(counts)):
        pyro.sample("counts", dist.Poisson(rate), obs=counts)


def everything():
    cuts = pyro.sample("cuts", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
    factor = pyro.sample("factor", dist.LKJCholesky(2, 2.0))
    with pyro.plate("groups", 3):
        sds = pyro.sample("sds", dist.HalfCauchy(1.0))
        with pyro.poutine.scale(scale=2.5), pyro.poutine.mask(mask=torch.tensor([True, False, True])):
            pyro.sample("y", dist.Normal(shares, sds), obs=torch.tensor([0.5, 1e9, -1.0]))
    pyro.sample("pair", dist.MultivariateNormal(cuts, scale_tril=factor), obs=torch.ones(2))
    pyro.factor("penalty", -cuts.square().sum())


def branching():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(x if x > 0 else 2 * x, 1.0), obs=torch.tensor(0.3))


@pytest.mark.parametrize("model", [everything, branching])
def test_the_density_is_pyros_own(model):
    posterior = mcmc.from_pyro(model)
    initial = posterior.initial(5, seed=0)
    points = [{name: value[chain] for name, value in initial.items()} for chain in range(5)]
    expected = [pyro.poutine.trace(pyro.condition(model, point)).get_trace().log_prob_sum() for point in points]
    torch.testing.assert_close(posterior(initial), torch.stack(expected))
    torch.testing.assert_close(posterior.log_prior(initial) + posterior.log_likelihood(initial), posterior(initial))
    torch.testing.assert_close(posterior.initial(5, seed=0), initial)


@pytest.mark.filterwarnings("error:vmap")
def test_a_model_is_sampled_within_its_bounds_and_exported():
    posterior = mcmc.from_pyro(poisson, COUNTS, shape=2.0)
    trace = mcmc.sample(posterior, posterior.initial(64), kernel=mcmc.HMC(), warmup=60, draws=60, seed=0)
    assert abs(trace.mean()["rate"] - 22 / 5) < MOST_STANDARD_ERRORS * trace.mcse()["rate"] < 0.2
    pytest.importorskip("arviz_base")
    data = trace.to_arviz(
        log_likelihood=posterior.pointwise_log_likelihood, predict=posterior.predict, observed=posterior.observed
    )
    expected = dist.Poisson(trace.draws["rate"][..., None]).log_prob(COUNTS)
    torch.testing.assert_close(torch.from_numpy(data["log_likelihood"]["counts"].values), expected)
    assert data["posterior_predictive"]["counts"].values.var() == pytest.approx(22 / 5 + 22 / 25, rel=0.1)
    assert data["posterior_predictive"]["interval"].shape == (64, 60)


@pytest.mark.slow
def test_smc_gives_a_models_evidence():
    posterior = mcmc.from_pyro(poisson, COUNTS)
    result = mcmc.smc(posterior.log_prior, posterior.log_likelihood, posterior.prior_draws(1000), seed=0)
    truth = math.lgamma(22) - 22 * math.log(5) - (COUNTS + 1).lgamma().sum()
    assert abs(result.log_evidence - truth) < MOST_STANDARD_ERRORS * result.stderr < 0.5


def test_the_density_is_zero_outside_any_support():
    def model():
        least = pyro.sample("least", dist.Exponential(1.0))
        pyro.sample("y", dist.Pareto(least.abs(), 1.0), obs=torch.tensor(2.0))

    values = mcmc.from_pyro(model)({"least": torch.tensor([-1.0, 1.0, 3.0])})
    assert values.isfinite().tolist() == [False, True, False]


def discrete():
    pyro.sample("z", dist.Bernoulli(0.5))


def nested_bounds():
    pyro.sample("inner", dist.Uniform(0.0, pyro.sample("outer", dist.Exponential(1.0))))


def subsampled():
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 4, subsample_size=2) as rows:
        pyro.sample("y", dist.Normal(mean, 1.0), obs=COUNTS[rows])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mcmc.from_pyro(discrete), "'z' is discrete"),
        (lambda: mcmc.from_pyro(nested_bounds), "'inner' depend on another unknown"),
        (lambda: mcmc.from_pyro(subsampled), "'rows' draws a subsample"),
        (lambda: mcmc.from_pyro(lambda: None), "no unknowns"),
        (lambda: mcmc.from_pyro(poisson, COUNTS + 0.5), "support"),
        (lambda: mcmc.from_pyro(poisson, COUNTS)({"speed": COUNTS}), r"the chains of \['rate'\]"),
        (lambda: mcmc.from_pyro(poisson, COUNTS)({"rate": COUNTS[:, None]}), r"then the shape \(\)"),
    ],
)
def test_what_would_go_wrong_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "law",
    [
        dist.Bernoulli,
        lambda p: dist.Poisson(1 - p),
        lambda p: dist.Binomial(3, p).expand([2]).to_event(1),
        lambda p: dist.Categorical(torch.stack([p, 1 - p])),
    ],
)
def test_an_argument_out_of_its_bounds_is_a_fault(law):
    def model():
        data = law(pyro.sample("p", dist.Normal(0.5, 1.0)))
        pyro.sample("y", data, obs=torch.zeros(data.shape()))

    assert mcmc.from_pyro(model)({"p": torch.tensor([0.5, 1.5])}).isnan().tolist() == [False, True]


@pytest.mark.parametrize("wrap", [lambda law: law, lambda law: law.to_event(1), lambda law: law.mask(COUNTS > 0)])
def test_a_transformed_law_gives_nothing_outside_its_image(wrap):
    def model():
        shift = dist.transforms.AffineTransform(pyro.sample("shift", dist.Normal(0.0, 1.0)), 1.0)
        pyro.sample("y", wrap(dist.TransformedDistribution(dist.Exponential(torch.ones(4)), shift)), obs=COUNTS)

    values = mcmc.from_pyro(model).log_likelihood({"shift": torch.tensor([2.5, 3.5])})
    assert values.tolist() == [-10, -math.inf]


@pytest.mark.parametrize("family", [dist.Gumbel, dist.Weibull, dist.InverseGamma, dist.LogNormal])
def test_the_far_tail_of_a_built_in_transformed_law_is_kept(family):
    values = torch.tensor([1e-3, 40.0])
    posterior = mcmc.from_pyro(lambda: pyro.sample("x", family(1.0, 1.0)))
    torch.testing.assert_close(posterior({"x": values}), family(1.0, 1.0).log_prob(values))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:vmap")
def test_a_multinomial_is_taken_for_all_chains_at_once():
    counts = torch.tensor([12.0, 0.0, 3.0])

    def model():
        pyro.sample("y", dist.Multinomial(15, pyro.sample("shares", dist.Dirichlet(torch.ones(3)))), obs=counts)

    posterior = mcmc.from_pyro(model)
    result = mcmc.smc(posterior.log_prior, posterior.log_likelihood, posterior.prior_draws(500), seed=0)
    assert abs(result.log_evidence + math.log(math.comb(17, 2))) < MOST_STANDARD_ERRORS * result.stderr < 0.7


def test_an_unknown_may_have_a_mixture_for_its_prior():
    def model():
        parts = dist.Categorical(torch.tensor([0.8, 0.2]))
        rate = pyro.sample("rate", dist.MixtureSameFamily(parts, dist.Exponential(torch.tensor([10.0, 0.5]))))
        pyro.sample("count", dist.Poisson(rate), obs=torch.tensor(2.0))

    posterior = mcmc.from_pyro(model)
    result = mcmc.smc(posterior.log_prior, posterior.log_likelihood, posterior.prior_draws(500), jumps=False, seed=0)
    truth = math.log(0.8 * 10 / 11**3 + 0.2 * 0.5 / 1.5**3)
    assert abs(result.log_evidence - truth) < MOST_STANDARD_ERRORS * result.stderr < 0.7


@pytest.mark.parametrize(
    "law",
    [dist.Normal(0.0, 1.0), dist.Beta(2.0, 2.0), dist.HalfCauchy(1.0), dist.StudentT(3.0), dist.Laplace(0.0, 1.0)],
)
def test_prior_draws_differ(law):
    assert len(mcmc.from_pyro(lambda: pyro.sample("x", law)).prior_draws(20)["x"].unique()) == 20


def test_draws_of_a_prior_that_overflows_are_refused_with_the_cause():
    posterior = mcmc.from_pyro(lambda: pyro.sample("variance", dist.InverseGamma(0.01, 0.01)))
    with pytest.raises(ValueError, match="so vague that its draws overflow"):
        mcmc.smc(posterior.log_prior, posterior.log_likelihood, posterior.prior_draws(100))


def sampled(posterior):
    kernel = mcmc.HMC(max_steps=8)
    return mcmc.sample(posterior, posterior.initial(32, seed=0), kernel=kernel, warmup=40, draws=80, seed=0)


def assert_mean(trace, name, truth, index=()):
    assert abs(trace.mean()[name][index] - truth) < MOST_STANDARD_ERRORS * trace.mcse()[name][index] < 0.3


def loo_of(trace, posterior):
    data = trace.to_arviz(log_likelihood=posterior.pointwise_log_likelihood, observed=posterior.observed)
    return data, pytest.importorskip("arviz_stats").loo(data)


def normal_means(data, mask=None, obs_mask=None):
    mean = pyro.sample("mean", dist.Normal(1.0, 2.0))
    with pyro.plate("rows", len(data)), pyro.poutine.mask(mask=True if mask is None else mask):
        pyro.sample("y", dist.Normal(mean, 2.0), obs=data, obs_mask=obs_mask)


@pytest.mark.filterwarnings("error:vmap")
def test_a_reparametrised_site_is_derived_and_in_the_posterior():
    config = {"mean": reparam.LocScaleReparam(0.0)}
    posterior = mcmc.from_pyro(pyro.poutine.reparam(normal_means, config), COUNTS)
    assert list(posterior.observed) == ["y"]
    trace = sampled(posterior)
    assert_mean(trace, "mean_decentered", (21 / 5 - 1) / 2)
    data, loo = loo_of(trace, posterior)
    torch.testing.assert_close(torch.tensor(data["posterior"]["mean"].values), 1 + 2 * trace.draws["mean_decentered"])
    left_out = dist.Normal((21 - COUNTS) / 4, 5**0.5).log_prob(COUNTS)
    assert loo.elpd == pytest.approx(left_out.sum().item(), abs=0.3)


def test_the_jacobian_of_a_reparametrised_site_is_in_the_prior():
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(torch.zeros(4), 2.0).to_event(1)), 1.0), obs=COUNTS)

    posterior = mcmc.from_pyro(pyro.poutine.reparam(model, {"x": reparam.SplitReparam([1, 3], -1)}))
    x = torch.randn(5, 4)
    values = {"x_split_0": x[:, :1], "x_split_1": x[:, 1:]}
    torch.testing.assert_close(posterior.log_prior(values), dist.Normal(0.0, 2.0).log_prob(x).sum(1))
    torch.testing.assert_close(posterior.log_likelihood(values), dist.Normal(x, 1.0).log_prob(COUNTS).sum(1))


GAPPED = torch.tensor([3.0, math.nan, 4.0, 6.0])


@pytest.mark.parametrize("way", ["mask", "obs_mask"])
@pytest.mark.filterwarnings("error:vmap", "error:log_prob or its gradient", "ignore:Estimated shape parameter")
def test_masked_observations_may_be_nan(way):
    posterior = mcmc.from_pyro(normal_means, GAPPED, **{way: ~GAPPED.isnan()})
    trace = sampled(posterior)
    assert_mean(trace, "mean", 14 / 4)
    if way == "obs_mask":
        assert_mean(trace, "y_unobserved", 14 / 4, index=1)
        assert trace.rhat()["y_unobserved"].max() < 1.2
    known = GAPPED[~GAPPED.isnan()]
    left_out = dist.Normal((14 - known) / 3, (4 + 4 / 3) ** 0.5).log_prob(known)
    assert loo_of(trace, posterior)[1].elpd == pytest.approx(left_out.sum().item(), abs=0.3)


@pytest.mark.parametrize("filler", [math.nan, -999.0])
@pytest.mark.parametrize(
    ("family", "good"),
    [
        (lambda x: dist.LogNormal(x, 1.0), 2.0),
        (lambda x: dist.Poisson(x.exp()), 2.0),
        (lambda x: dist.Beta(x.exp(), 0.5), 0.3),
        (lambda x: dist.Categorical(logits=torch.stack([x, -x])), 1.0),
        (lambda x: dist.OneHotCategorical(logits=torch.stack([x, -x])), [0.0, 1.0]),
        (lambda x: dist.Dirichlet(torch.stack([x, -x]).exp()), [0.3, 0.7]),
    ],
)
def test_what_a_mask_hides_touches_neither_the_density_nor_its_gradient(family, good, filler):
    def model(data, mask):
        pyro.sample("y", family(pyro.sample("x", dist.Normal(0.0, 1.0))).mask(mask).to_event(1), obs=data)

    good, x = torch.tensor(good), torch.tensor([0.4], requires_grad=True)
    value = mcmc.from_pyro(model, torch.stack([good, 0 * good + filler]), torch.tensor([True, False]))({"x": x})
    expected = family(x[0]).log_prob(good) + dist.Normal(0.0, 1.0).log_prob(x)
    torch.testing.assert_close((value, *torch.autograd.grad(value, x)), (expected, *torch.autograd.grad(expected, x)))


@pytest.mark.slow
def test_the_unused_entries_of_obs_mask_leave_the_evidence_alone():
    def model(data):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 4):
            pyro.sample("y", dist.LogNormal(mean, 1.0), obs=data, obs_mask=~data.isnan())

    posterior, logs = mcmc.from_pyro(model, GAPPED), GAPPED[~GAPPED.isnan()].log()
    result = mcmc.smc(posterior.log_prior, posterior.log_likelihood, posterior.prior_draws(500), jumps=False, seed=0)
    truth = dist.MultivariateNormal(torch.zeros(3), torch.eye(3) + 1).log_prob(logs) - logs.sum()
    assert abs(result.log_evidence - truth) < MOST_STANDARD_ERRORS * result.stderr < 0.7


def test_a_masked_unknown_that_is_used_keeps_its_flat_prior():
    def model():
        x = pyro.sample("x", dist.Normal(torch.zeros(4), 1.0).mask(COUNTS > 5))
        pyro.sample("y", dist.Normal(x, 1.0), obs=COUNTS)

    x = torch.randn(3, 4)
    torch.testing.assert_close(mcmc.from_pyro(model).log_prior({"x": x}), dist.Normal(0, 1).log_prob(x[:, 1::2]).sum(1))


def test_an_angle_has_one_turn_and_one_mode():
    def model():
        angle = pyro.sample("angle", dist.VonMises(torch.zeros(1), 0.5).to_event(1))
        pyro.sample("y", dist.VonMises(angle, 10.5), obs=torch.tensor([math.pi]))

    posterior = mcmc.from_pyro(model)
    trace = sampled(posterior)
    assert trace.draws["angle"].abs().max() <= math.pi
    assert_mean(trace, "angle", math.copysign(math.pi, trace.mean()["angle"]))
    result = mcmc.smc(posterior.log_prior, posterior.log_likelihood, posterior.prior_draws(500), seed=0)
    bessels = torch.special.i0(torch.tensor([10, 0.5, 10.5])).log()
    assert result.mode_weights == [1]
    truth = bessels[0] - bessels[1:].sum() - math.log(2 * math.pi)
    assert abs(result.log_evidence - truth) < MOST_STANDARD_ERRORS * result.stderr < 0.7
