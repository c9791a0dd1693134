"""With default tuning and from random starts, four posteriors of posteriordb."""

import json

import pytest
import torch
from torch.distributions import Beta, HalfCauchy, Normal
from torch.distributions.constraints import positive, unit_interval

from torchstoch import mcmc


def normal(x, mean, sd):
    return Normal(mean, sd, validate_args=False).log_prob(x)


def eight_schools(data):
    def effects(x):
        return x["mu"][..., None] + x["tau"][..., None] * x["z"]

    def log_prob(x):
        prior = normal(x["z"], 0, 1).sum(1) + normal(x["mu"], 0, 5) + HalfCauchy(5).log_prob(x["tau"])
        return prior + normal(data["y"], effects(x), data["sigma"]).sum(1)

    return log_prob, {"z": (8,), "mu": (), "tau": ()}, lambda x: [effects(x), x["mu"], x["tau"]]


def kidiq(data):
    def log_prob(x):
        means = x["beta"][:, :1] + x["beta"][:, 1:] * data["mom_iq"]
        return HalfCauchy(2.5).log_prob(x["sigma"]) + normal(data["kid_score"], means, x["sigma"][:, None]).sum(1)

    return log_prob, {"beta": (2,), "sigma": ()}, dict.values


def sblrc(data):
    def log_prob(x):
        prior = normal(x["beta"], 0, 10).sum(1) + normal(x["sigma"], 0, 10)
        return prior + normal(data["y"], x["beta"] @ data["X"].T, x["sigma"][:, None]).sum(1)

    return log_prob, {"beta": (5,), "sigma": ()}, dict.values


def gauss_mix(data):
    def means(x):
        return torch.stack([x["low"], x["low"] + x["gap"]], -1)

    def log_prob(x):
        prior = normal(means(x), 0, 2).sum(1) + normal(x["sigma"], 0, 2).sum(1) + Beta(5, 5).log_prob(x["theta"])
        shares = torch.stack([x["theta"], 1 - x["theta"]], 1).log()
        terms = shares[..., None] + normal(data["y"], means(x)[..., None], x["sigma"][..., None])
        return prior + torch.logaddexp(*terms.unbind(1)).sum(1)

    return log_prob, {"low": (), "gap": (), "sigma": (2,), "theta": ()}, lambda x: [means(x), x["sigma"], x["theta"]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the chains have not mixed")
@pytest.mark.parametrize("model", [eight_schools, kidiq, sblrc, gauss_mix])
@pytest.mark.parametrize(("kernel", "draws"), [(mcmc.HMC(), 400), (mcmc.Metropolis(), 3000)], ids=["HMC", "Metropolis"])
def test_means_and_spreads_match_the_reference(model, kernel, draws, reference):
    published = json.loads((reference / "posteriors" / f"{model.__name__}.json").read_text())
    log_prob, shapes, report = model({name: torch.tensor(value).float() for name, value in published["data"].items()})
    known = {"tau": positive, "sigma": positive, "gap": positive, "theta": unit_interval}
    bounds = {name: known[name] for name in shapes if name in known}
    initial = {name: 4 * torch.rand(128, *shape) - 2 for name, shape in shapes.items()}
    initial |= {name: torch.distributions.biject_to(bound)(initial[name]) for name, bound in bounds.items()}

    trace = mcmc.sample(log_prob, initial, kernel=kernel, draws=draws, constraints=bounds, seed=0, progress=False)
    table = torch.cat([value.reshape(128 * draws, -1) for value in report(trace.draws)], 1).double()
    means, sds = (torch.tensor([each[key] for each in published["reference"].values()]) for key in ("mean", "sd"))
    assert ((table.mean(0) - means) / sds).abs().max() < 0.05
    assert (table.std(0) / sds - 1).abs().max() < 0.05
