"""Other devices, and the generators that threads share."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.distributions import constraints

from torchstoch import mcmc

pytestmark = pytest.mark.filterwarnings("ignore:the chains have not mixed", "ignore:.*diverged", "ignore:the ladder")


def two_modes(x):
    return -((x.abs() - 2) / 0.3).square().sum(1) / 2


@pytest.mark.slow
def test_on_a_simulated_accelerator():
    pytest.importorskip("torch._C._acc")
    checks = Path(__file__).with_name("on_an_accelerator.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", checks], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_nothing_is_made_on_the_default_device(tmp_path):
    """The meta device holds no values, so a tensor that is made there by default spoils any result."""
    initial = torch.rand(64, 2) + 1
    kernels = [mcmc.HMC(), mcmc.NUTS(), mcmc.ParallelTempering(mcmc.Gibbs({(0, 1): mcmc.Metropolis()}, order="random"))]
    ordered = {"constraints": constraints.positive, "draws": 8, "warmup": 20, "seed": 0}

    def results():
        cut = mcmc.Quadratic.max_cut(edges)
        traces = [mcmc.sample(two_modes, initial, kernel=kernel, **ordered) for kernel in kernels]
        return [
            [(trace.summary(), trace.quantile(0.5).tolist(), trace.cov().tolist()) for trace in traces],
            mcmc.sample(two_modes, initial, checkpoint=tmp_path / "run.pt", **ordered).best_log_prob,
            mcmc.smc(lambda x: -x.square().sum(1) / 8, two_modes, prior_draws, seed=0).log_evidence,
            mcmc.anneal(two_modes, initial, steps=30, seed=0).log_prob,
            mcmc.anneal(cut, torch.zeros(4, 3, device="cpu"), steps=5, seed=0).log_prob,
        ]

    edges = torch.tensor([[0, 1], [1, 2], [0, 2]])
    prior_draws = 2 * torch.randn(512, 1)
    expected = results()
    with torch.device("meta"):
        assert results() == expected


@pytest.mark.slow
def test_runs_in_two_threads_give_what_each_gives_alone():
    def run(seed):
        return mcmc.sample(two_modes, torch.ones(8, 2), draws=200, warmup=100, seed=seed).draws

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run, range(4)))
    assert all(torch.equal(draws, run(seed)) for seed, draws in enumerate(together))
