import enumeration
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.distributions import Categorical, constraints

from torchstoch import mcmc


def rastrigin(x):
    return -((x - 1) ** 2 + 10 * (1 - torch.cos(2 * torch.pi * (x - 1)))).sum(1)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_temperatures_follow_the_objectives_scale(scale, device):
    initial = (10 * torch.rand(64, 2, dtype=torch.float64) - 5).to(device)
    result = mcmc.anneal(lambda x: scale * rastrigin(x), initial, steps=1000, seed=0)
    assert (result.best - 1).abs().max() < 1e-2
    assert 1 < result.temperatures[0] / scale < 100
    assert result.log_prob == result.chain_log_prob.max() == scale * rastrigin(result.best[None])


@pytest.mark.parametrize("kernel", [None, mcmc.HMC(max_steps=8)])
def test_bounds_hold_and_the_jacobian_is_left_out(kernel):
    def log_prob(x):
        assert (x["rate"] > 0).all()
        return 2 * x["rate"].log() - x["rate"]  # With the Jacobian, the peak would be at 3.

    initial, bounds = {"rate": torch.ones(8, dtype=torch.float64)}, {"rate": constraints.positive}
    result = mcmc.anneal(log_prob, initial, steps=400, kernel=kernel, constraints=bounds, seed=0)
    assert result.best["rate"].item() == pytest.approx(2, abs=1e-2)


def ackley(x):
    return 20 * (-0.2 * x.square().mean(1).sqrt()).exp() + (2 * torch.pi * x).cos().mean(1).exp() - 20 - torch.e


def schwefel(x):
    return (x * x.abs().sqrt().sin() - 418.98288727).sum(1)


@pytest.mark.parametrize("seed", range(3))
def test_the_defaults_leave_a_far_peak_of_rastrigins_function(seed):
    assert mcmc.anneal(rastrigin, torch.full((32, 6), -3.0), seed=seed).log_prob > -1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("function", "bound"), [(rastrigin, 5.12), (ackley, 32.768), (schwefel, 500)])
def test_the_defaults_find_the_optimum_in_ten_dimensions_and_joint_steps_do_not(function, bound):
    initial = bound * (2 * torch.rand(32, 10, dtype=torch.float64) - 1)
    options = {"constraints": constraints.interval(-bound, bound), "seed": 0}
    assert mcmc.anneal(function, initial, **options).log_prob > -1e-3
    assert mcmc.anneal(function, initial, kernel=mcmc.Metropolis(), steps=1000, **options).log_prob < -1e-3


@pytest.mark.slow
def test_one_chain_and_a_function_of_one_point_will_do():
    result = mcmc.anneal(lambda x: rastrigin(x[None])[0], torch.zeros(1, 2), batched=False, steps=1500, seed=0)
    assert result.log_prob > -1e-3


def test_logarithmic_cooling_on_a_discrete_state():
    values, kernel = torch.randn(50), mcmc.MetropolisHastings(lambda _: Categorical(torch.ones(50)))
    start = torch.zeros(4, dtype=torch.long)
    result = mcmc.anneal(lambda x: values[x], start, steps=300, kernel=kernel, cooling="logarithmic", seed=0)
    assert result.best == values.argmax()
    torch.testing.assert_close(result.temperatures[[2, 6]], result.temperatures[0] / torch.tensor([2, 3]).double())


@pytest.mark.parametrize("compiled", [True, False])
def test_the_largest_cut_matches_enumeration(compiled, device):
    edges, weights = torch.randint(14, (50, 2)), torch.randn(50).double() + 1
    states = torch.from_numpy(enumeration.states(14))
    cuts = (states[:, edges[:, 0]] != states[:, edges[:, 1]]).double() @ weights
    model = mcmc.Quadratic.max_cut(edges, weights, nodes=14)
    torch.testing.assert_close(model(states), cuts)
    start = torch.zeros(16, 14, dtype=torch.bool, device=device)
    result = mcmc.anneal(model if compiled else lambda x: model(x), start, steps=100 if compiled else 1000, seed=0)
    assert result.log_prob == pytest.approx(cuts.max().item())
    assert result.best.dtype == torch.bool
    assert result.history[-1].item() == pytest.approx(result.chain_log_prob.mean().item(), rel=0.05)


def test_the_compiled_path_does_not_depend_on_threads(set_threads):
    model = mcmc.Quadratic(scipy.sparse.random_array((300, 300), density=0.03, rng=0) * -1, np.zeros(300), spins=True)
    results = []
    for threads in (1, 2):
        set_threads(threads)
        results.append(mcmc.anneal(model, torch.ones(5, 300), steps=50, seed=0).chain_best)
    assert torch.equal(*results)
    assert set(results[0].unique().tolist()) == {-1, 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mcmc.anneal(rastrigin, torch.zeros(2, 2), steps=0), "steps .* got 0"),
        (lambda: mcmc.anneal(rastrigin, torch.zeros(2, 2), cooling="linear"), "cooling must be one of"),
        (lambda: mcmc.anneal(rastrigin, torch.zeros(2, 2), temperatures=(1, 2)), "first of temperatures"),
        (lambda: mcmc.anneal(mcmc.Quadratic(torch.eye(2), spins=True), torch.zeros(2, 2)), "other than -1 and 1"),
        (lambda: mcmc.anneal(mcmc.Quadratic(torch.eye(2)), torch.zeros(2, 3)), r"shape \(chains, 2\)"),
        (lambda: mcmc.Quadratic(torch.ones(2, 3)), "square matrix"),
        (lambda: mcmc.Quadratic.max_cut([[0, 5]], nodes=3), "nodes .* at least 6, got 3"),
        (lambda: mcmc.ParallelTempering(mcmc.HMC(), [2, 4]), "start at 1 and rise"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
