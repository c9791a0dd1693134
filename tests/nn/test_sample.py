"""`sample` and AIS on models whose modes no Gibbs chain crosses."""

import enumeration
import numpy as np
import pytest
import torch
from clustered import exact_draws, shares_nearest
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS, p_value, randomised
from scipy.special import softmax
from torch.nn.functional import softplus

from torchstoch.likelihood import log_likelihood, log_partition
from torchstoch.nn import RBM

SHARES = torch.tensor([0.6, 0.3, 0.1])


@pytest.fixture
def far_modes():
    """An RBM with a hidden unit for each of three modes, and their means. The smallest has the widest basin."""
    rbm = RBM(150, 3).requires_grad_(False)
    fields = torch.where(torch.rand(3, 150) < 0.5, 1.0, -1.0) * torch.tensor([[4.0], [3.0], [2.0]])
    rbm.visible_bias.copy_(fields.mean(0))
    rbm.weight.copy_(fields - fields.mean(0))
    rbm.hidden_bias.copy_(SHARES.log() - softplus(fields).sum(1) + softplus(fields.mean(0)).sum() + 25)
    return rbm, fields.sigmoid()


def z_scores(shares, exact, count):
    return (shares - exact).abs() / (exact * (1 - exact) / count).sqrt()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("with_data", [False, True])
def test_each_mode_gets_its_share(far_modes, with_data, backend):
    rbm, means = far_modes
    exact = shares_nearest(means, exact_draws(rbm, 50_000))
    data = torch.bernoulli(means.repeat(50, 1)) if with_data else None  # In other shares than the model's.
    samples = rbm.sample(600, 300, data=data, backend=backend)
    assert z_scores(shares_nearest(means, samples), exact, 600).max() < MOST_STANDARD_ERRORS
    plain = rbm.gibbs(torch.rand(600, 150), 300, backend=backend)
    assert z_scores(shares_nearest(means, plain), exact, 600).max() > MOST_STANDARD_ERRORS


@pytest.mark.filterwarnings("error")
def test_log_z_is_right_and_the_same_whichever_rows_are_scored(far_modes):
    rbm, means = far_modes
    truth = log_partition(rbm).value
    found = []
    for mean in means:
        rows = torch.bernoulli(mean.expand(40, -1))
        estimate = log_likelihood(rbm, rows, method="ais", steps=500, seed=0)
        found.append(-float(rbm.free_energy(rows).double().mean()) - estimate.value)
        assert abs(found[-1] - truth) < MOST_STANDARD_ERRORS * estimate.stderr < 0.5
    assert np.ptp(found) < 1e-3


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_a_temperature_is_a_power_of_the_joint_law(temperature, backend):
    rbm = randomised(RBM(5, 3))
    law = softmax(enumeration.negative_energies(rbm) / temperature).sum(1)
    samples = rbm.sample(10_000, 50, temperature=temperature, backend=backend)
    assert p_value(samples, law) > LEAST_P_VALUE > p_value(samples, enumeration.marginal(rbm))


@pytest.mark.parametrize("visible", ["gaussian", ["gaussian", "binary"]])
def test_a_temperature_scales_the_variance_of_a_gaussian_unit_and_keeps_its_mean(visible):
    rbm = RBM(2, 2, visible=visible).requires_grad_(False)
    rbm.weight.zero_()
    rbm.visible_bias.fill_(1.5)
    values = rbm.sample(10_000, 5, temperature=4)[:, 0]
    assert abs(values.mean() - 1.5) < MOST_STANDARD_ERRORS * 2 / 10_000**0.5
    assert abs(values.std() - 2) < MOST_STANDARD_ERRORS * 2 / 20_000**0.5


def test_too_few_steps_get_a_warning():
    with pytest.warns(UserWarning, match="may not have the model's own shares.*raise steps=2"):
        randomised(RBM(300, 100), scale=0.5).sample(200, 2)


@pytest.mark.filterwarnings("ignore:the samples may not")
def test_no_call_of_a_kernel_is_so_long_that_ctrl_c_must_wait(monkeypatch):
    rbm = randomised(RBM(784, 500), scale=0.02)
    machine_type = type(rbm._machine(rbm._backend("numba")))
    sweeps = []

    def gibbs(_, visible, count):
        sweeps.append(count * len(visible))
        return visible

    def anneal(machine, visible, betas, *_):
        return gibbs(machine, visible, len(betas) - 1), torch.zeros(len(visible))

    monkeypatch.setattr(machine_type, "gibbs", gibbs)
    monkeypatch.setattr(machine_type, "anneal", anneal)
    rbm.sample(100, 10_000, backend="numba")
    assert max(sweeps) < 20_000 < 900_000 < sum(sweeps)  # A core does about 100,000 a second.


@pytest.mark.parametrize("temperature", [0, -1, float("nan")])
def test_a_bad_temperature_is_named(temperature):
    with pytest.raises(ValueError, match="temperature"):
        RBM(3, 2).sample(1, temperature=temperature)
