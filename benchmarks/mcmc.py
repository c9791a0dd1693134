"""Samplers beside their peers, and `smc` beside closed forms. About 30 minutes on two cores.

The measure of speed is the smallest bulk ESS of any coordinate, over all the seconds of a run. Each contender has one
core to itself, and as many run side by side as there are cores.
"""

import math
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import mcmc_contenders as contenders
import numpy as np
import torch
from mcmc_targets import Target, targets
from report import chosen_parts, print_table
from torch.distributions import MultivariateNormal

from torchstoch import mcmc

SECONDS = 12
SLOW_SECONDS = {"lotka_volterra": 40}
CHAINS = {"logistic": 256, "hierarchical": 256, "eight_schools": 1024, "kidiq": 256, "sblrc": 1024, "gauss_mix": 64}
CHAINS |= {"earn_height": 128, "lotka_volterra": 4096}
HMC_WARMUP = 100
SMC_SEEDS = 20
PARTICLES = 4000


def hmc(target: Target, seconds: float) -> contenders.Run:
    return contenders.ours(target, seconds, mcmc.HMC(target_acceptance=0.8), CHAINS[target.name], warmup=HMC_WARMUP)


CONTENDERS: dict[str, Callable[[Target, float], contenders.Run]] = {
    "HMC": hmc,
    "NumPyro": contenders.numpyro_nuts,
    "BlackJAX": partial(contenders.blackjax_nuts, chains=1),
    "BlackJAX, 64 chains": partial(contenders.blackjax_nuts, chains=64),
    "nutpie": contenders.nutpie_nuts,
    "Pyro": contenders.pyro_nuts,
    "Metropolis": partial(contenders.ours, kernel=mcmc.Metropolis(), chains=512, warmup=1500, thin=20),
    "emcee": contenders.emcee_walkers,
}


def take_a_core(cores: Any) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {cores.get()})


def rates(entry: tuple[str, str]) -> tuple[float, float]:
    """ESS a second over a whole run, and after its start-up. Both are 0 if a mean is off by over 0.1 sd."""
    name, contender = entry
    target = next(each for each in targets() if each.name == name)
    run = CONTENDERS[contender](target, SLOW_SECONDS.get(name, SECONDS))
    ess = 0 if target.error(run.draws[:, :: 1 + run.draws.size // 10**7]) > 0.1 else contenders.smallest_ess(run.draws)
    return ess / run.seconds, ess / (run.seconds - run.start_up)


def race(names: list[str], entrants: list[str]) -> Iterator[list[tuple[float, float]]]:
    """For each of the targets `names`, the rates of all `entrants`."""
    context = multiprocessing.get_context("spawn")
    cores = context.SimpleQueue()
    usable = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
    for core in usable:
        cores.put(core)
    with context.Pool(len(usable), take_a_core, (cores,)) as pool:
        results = pool.imap(rates, [(name, entrant) for name in names for entrant in entrants])
        for _ in names:
            yield [next(results) for _ in entrants]


def speed_rows(names: list[str]) -> Iterator[list[str]]:
    entrants = ["HMC", "NumPyro", "BlackJAX", "BlackJAX, 64 chains", "nutpie"]
    for name, (own, numpyro, one, many, nutpie) in zip(names, race(names, entrants), strict=True):
        peers = [numpyro, np.maximum(one, many), nutpie]
        leads = np.divide(own, np.max(peers, 0))
        yield [name, *(f"{rate[0]:,.0f}" for rate in [own, *peers]), *(f"{lead:.1f}x" for lead in leads)]


def default_run(target: Target, kernel: mcmc.Kernel, chains: int) -> mcmc.Trace:
    """Nothing here is timed, so JAX solves the ODE, which saves some minutes."""
    initial = torch.from_numpy(target.starts(chains))
    density = contenders.through_jax(target) if target.name in SLOW_SECONDS else target.in_torch()
    return mcmc.sample(density, initial, kernel=kernel, seed=0, progress=False)


def default_row(target: Target) -> list[str]:
    """The errors with the defaults, and what a gradient of `NUTS` is worth. NumPyro has the better of its metrics."""
    nuts = default_run(target, mcmc.NUTS(), 4)
    traces = [nuts, *(default_run(target, mcmc.HMC(), chains) for chains in (4, 128))]
    errors = [target.error(trace.draws.numpy()) for trace in traces]
    own = contenders.smallest_ess(nuts.draws.numpy()) / nuts.gradients
    metrics = [False, True] if target.size <= contenders.MOST_DENSE else [False]
    theirs = max(contenders.numpyro_efficiency(target, 1000, is_dense) for is_dense in metrics)
    cells = [
        f"{error:.3f}" if math.isfinite(error) else f"R-hat {trace.rhat().max():.3f}"
        for error, trace in zip(errors, traces, strict=True)
    ]
    return [target.name, *cells, f"{own:.3f}", f"{theirs:.3f}", f"{own / theirs:.1f}x"]


def compile_rows() -> Iterator[list[str]]:
    """Both go on from their warm-up by turns, so that a drift in the machine's speed falls on both."""
    target = next(targets())
    for chains, draws in [(4, 1000), (128, 400)]:
        initial = torch.from_numpy(target.starts(chains))
        traces = []
        start_ups = []
        for kernel in (mcmc.HMC(), mcmc.HMC(compile=True)):
            started = time.perf_counter()
            traces.append(mcmc.sample(target.in_torch(), initial, kernel=kernel, draws=1, seed=0, progress=False))
            start_ups.append(time.perf_counter() - started)
        costs = np.empty((3, 2))
        for turn, index in np.ndindex(costs.shape):
            started = time.perf_counter()
            gradients = traces[index].extend(draws).gradients / chains
            costs[turn, index] = 1e6 * (time.perf_counter() - started) / gradients
        plain, compiled = np.median(costs, 0)
        yield [
            str(chains),
            f"{plain:.0f}",
            f"{compiled:.0f}",
            f"{plain / compiled:.1f}x",
            f"{start_ups[1] - start_ups[0]:.0f}",
        ]


def squares(x: torch.Tensor) -> torch.Tensor:
    return x.square().sum(1) / 2


class Problem(NamedTuple):
    """A likelihood under a normal prior of `size` coordinates and the sd `sd`, with the exact answers."""

    name: str
    log_likelihood: Callable[[torch.Tensor], torch.Tensor]
    size: int
    sd: float
    log_evidence: float
    weight: float


def smc_problems() -> list[Problem]:
    torch.manual_seed(0)
    inputs = torch.randn(100, 20) @ (torch.eye(20) + 0.3 * torch.randn(20, 20))
    y = inputs @ torch.randn(20) + 0.5 * torch.randn(100)
    covariance = inputs.double() @ inputs.double().T + 0.25 * torch.eye(100)
    evidence = MultivariateNormal(torch.zeros_like(covariance[0]), covariance).log_prob(y.double()).item()
    centers = 2 * torch.randn(2, 30)

    def regression(weights: torch.Tensor) -> torch.Tensor:
        return -squares((y - weights @ inputs.T) / 0.5) - 100 * math.log(0.5 * math.sqrt(2 * math.pi))

    def two_modes(x: torch.Tensor) -> torch.Tensor:
        """The mixture over the prior, so that the evidence is 1. The heavier mode is the narrower."""
        narrow = math.log(0.75 / 0.5**30) - squares((x - centers[0]) / 0.5)
        wide = math.log(0.25 / 0.6**30) - squares((x - centers[1]) / 0.6)
        return torch.logaddexp(narrow, wide) + squares(x / 4) + 30 * math.log(4)

    return [Problem("regression", regression, 20, 1, evidence, 1), Problem("two modes", two_modes, 30, 4, 0, 0.75)]


def smc_run(problem: Problem, seed: int) -> mcmc.Evidence:
    torch.manual_seed(1 + seed)  # The data have the seed 0.
    draws = problem.sd * torch.randn(PARTICLES, problem.size)
    return mcmc.smc(lambda x: -squares(x / problem.sd), problem.log_likelihood, draws, progress=False)


def smc_rows() -> Iterator[list[str]]:
    for problem in smc_problems():
        results = [smc_run(problem, seed) for seed in range(SMC_SEEDS)]
        errors = np.abs([result.log_evidence - problem.log_evidence for result in results])
        covered = (errors < 1.96 * np.array([result.stderr for result in results])).sum()
        weight_error = max(abs(result.mode_weights[0] - problem.weight) for result in results)
        yield [
            problem.name,
            f"{np.sqrt(np.mean(errors**2)):.3f}",
            f"{errors.max():.3f}",
            f"{covered} of {SMC_SEEDS}",
            f"{weight_error:.3f}",
        ]


def main() -> None:
    packages = ["torch", "jax", "numpyro", "blackjax", "nutpie", "pyro-ppl", "emcee"]
    parts = chosen_parts(__doc__, ["defaults", *CHAINS, "others", "compile", "smc"], packages)
    warnings.simplefilter("ignore")
    if "defaults" in parts:
        header = ["Target", "NUTS, 4 chains", "HMC, 4", "HMC, 128", "NUTS: ESS a gradient", "NumPyro", "Ratio"]
        print_table("The largest error of a mean, in sds, with the defaults", header, map(default_row, targets()))
    names = [each.name for each in targets() if each.name in parts]
    if names:
        header = ["Target", "HMC", "NumPyro", "BlackJAX", "nutpie", "Lead", "Lead after start-up"]
        print_table("Smallest ESS a second", header, speed_rows(names))
    if "others" in parts:
        header = ["HMC", "Pyro", "Metropolis", "emcee"]
        rows = ([f"{whole:,.0f}" for whole, _ in row] for row in race(["logistic"], header))
        print_table("Smallest ESS a second on the logistic regression", header, rows)
    if "compile" in parts:
        header = ["Chains", "Plain", "Compiled", "Speed", "Seconds to compile"]
        print_table("Microseconds for each leapfrog step of HMC on the logistic regression", header, compile_rows())
    if "smc" in parts:
        header = [
            "Target",
            "RMS error of the log evidence",
            "Largest",
            "Intervals that cover",
            "Largest error of the weight",
        ]
        print_table(f"smc with {PARTICLES} particles", header, smc_rows())


if __name__ == "__main__":
    main()
