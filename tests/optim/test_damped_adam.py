"""`DampedAdam` in a loop of one's own. Its fused steps are compared with the same oracle among the kernels' tests."""

import pytest
import torch
from spectra import Spectrum, observe_fully

from torchstoch.optim import CenteredAdam, DampedAdam


def test_a_step_is_the_normalised_one_between_two_dense_dampings():
    weight = torch.randn(40, 50, dtype=torch.float64, requires_grad=True)
    inputs, outputs = Spectrum.random(50), Spectrum.random(40)
    optimizer = DampedAdam([weight], lr=0.1, eps=0.5, weight_decay=0.3)
    observe_fully(optimizer, weight, inputs, outputs)
    weight.grad = torch.randn_like(weight)
    before = weight.detach().clone()
    optimizer.step()
    assert inputs.spared(before).abs().max() > 0.1
    gradient = weight.grad + 0.3 * (before - inputs.spared(before))
    expected = -0.1 * outputs.damping() @ (gradient / (gradient.square() + 0.25).sqrt()) @ inputs.damping()
    torch.testing.assert_close(weight.detach() - before, expected, atol=1e-6, rtol=0)


def test_the_axes_follow_activities_that_change():
    weight = torch.zeros(3, 200, requires_grad=True)
    optimizer = DampedAdam([weight])
    for axis in torch.eye(200)[:2]:
        for _ in range(12):
            optimizer.observe(weight, 0.1 * torch.randn(256, 200) + 5 * torch.randn(256, 1) * axis)
        state = optimizer.state[weight]
        assert (state["input_axes"][0] @ axis).abs() > 0.99
        assert state["input_variances"][0] == pytest.approx(25, rel=0.25)


def test_a_wide_layer_fits_one_strong_direction_where_the_undamped_rule_swings():
    width = 2000

    def last_loss(rule):
        torch.manual_seed(0)
        weight = torch.zeros(1, width, requires_grad=True)
        optimizer = rule([weight], lr=0.01)
        losses = []
        for step in range(60):
            inputs = (causes := torch.randn(32, 1)) + 0.1 * torch.randn(32, width)
            if rule is DampedAdam and step % 20 == 0:
                optimizer.observe(weight, inputs)
            optimizer.zero_grad()
            losses.append((inputs @ weight.T - causes).square().mean())
            losses[-1].backward()
            optimizer.step()
        return max(losses[10:]).item()

    assert last_loss(DampedAdam) < 1 < 10 < last_loss(CenteredAdam)


def test_bad_observations_are_named():
    optimizer = DampedAdam([weight := torch.zeros(3, 4, requires_grad=True)])
    with pytest.raises(ValueError, match=r"inputs has shape \(5, 3\)"):
        optimizer.observe(weight, torch.zeros(5, 3))
    with pytest.raises(ValueError, match=r"outputs has shape \(4, 3\)"):
        optimizer.observe(weight, torch.zeros(5, 4), torch.zeros(4, 3))
    with pytest.raises(ValueError, match="not among"):
        optimizer.observe(torch.zeros(3, 4), torch.zeros(5, 4))


def test_with_a_spared_size_the_penalty_is_that_of_a_students_t_prior():
    weight = (3 * torch.randn(4, 6, dtype=torch.float64)).requires_grad_()
    optimizer = DampedAdam([weight], lr=0.1)
    optimizer.observe(weight, torch.randn(20, 6), spared_size=0.5)
    (slope,) = torch.autograd.grad(-torch.distributions.StudentT(4.0, 0.0, 0.25).log_prob(weight).sum(), weight)
    torch.testing.assert_close(optimizer._penalised(weight) * (4 + 1) / 0.5**2, slope)
