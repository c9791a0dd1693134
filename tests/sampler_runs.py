"""The runs whose checkpoints are in `fixtures/format-*/samplers`. Each was saved once in warm-up and once after it."""

import torch
from torch.distributions import Normal, constraints

from torchstoch import mcmc

WARMUP = 60


def log_prob(x):
    """A standard normal, beside a Gamma(3, 1)."""
    return -x["real"].square().sum(1) / 2 + 2 * x["rate"].log() - x["rate"]


def proposal(x):
    return {name: Normal(value, 1.0) for name, value in x.items()}


def conditional(x):
    return Normal(torch.zeros_like(x["real"]), 1.0)


# The kernel, the number of normal coordinates, and further arguments.
RUNS = {
    "metropolis": (mcmc.Metropolis(), 2, {"thin": 2}),
    "streamed": (mcmc.Metropolis(scale=1), 2, {"keep_draws": False}),
    "hastings": (mcmc.MetropolisHastings(proposal), 2, {}),
    "hmc": (mcmc.HMC(target_acceptance=0.8), 2, {}),
    "nuts": (mcmc.NUTS(), 2, {}),
    "wide-hmc": (mcmc.HMC(), 260, {"thin": 5}),
    "gibbs": (mcmc.Gibbs({"real": conditional, "rate": mcmc.HMC()}, order="random"), 2, {}),
    "tempering": (mcmc.ParallelTempering(mcmc.HMC(), 3, hottest=4), 2, {}),
}


def run(name, path, draws, **changes):
    kernel, size, options = RUNS[name]
    initial = {"real": torch.zeros(10, size), "rate": torch.ones(10)}
    options = {"kernel": kernel, "warmup": WARMUP, "constraints": {"rate": constraints.positive}, **options}
    return mcmc.sample(log_prob, initial, draws=draws, seed=0, checkpoint=path, progress=False, **options | changes)
