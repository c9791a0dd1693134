"""Every back end's update, in lockstep with autograd and `torch.optim.Adam` in centered coordinates."""

import enumeration
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS, bits_of, randomised
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from torchstoch._kernels.belief_nets.interface import Step, initial_state
from torchstoch.nn import RBM

RATE, DECAY, SQUARE_DECAY, OFFSET_SHARE, EPSILON = 0.01, 0.02, 0.9, 0.3, 0.05


def step_settings(count):
    return Step(RATE, (1 - SQUARE_DECAY) / (1 - SQUARE_DECAY**count), OFFSET_SHARE, DECAY, EPSILON)


class CenteredAdam:
    """Adam's second moments for the centered parameters, applied with epsilon under the root."""

    def __init__(self, state):
        self.centered = {name: value.double().clone().requires_grad_() for name, value in state.items()}
        self.adam = torch.optim.Adam(self.centered.values(), lr=0, betas=(0.0, SQUARE_DECAY))

    def changes(self, objective, count):
        self.adam.zero_grad()
        (objective - DECAY / 2 * self.centered["weight"].square().sum()).backward()
        self.adam.step()
        squares = {name: self.adam.state[value]["exp_avg_sq"] for name, value in self.centered.items()}
        return {
            name: RATE * value.grad / (squares[name] / (1 - SQUARE_DECAY**count) + EPSILON**2).sqrt()
            for name, value in self.centered.items()
        }

    def move_to(self, **values):
        for name, value in values.items():
            self.centered[name].data.copy_(value)


def in_half_precision(learner):
    return type(learner).__name__.startswith("Triton")


def snapshot(learner, names):
    """The parameters in float64, and the weights as the learner's chains see them."""
    values = {name: learner.read(name).cpu().double().clone() for name in names}
    quantum = getattr(learner, "quantum", None)
    seen = values["weight"] if quantum is None else (values["weight"] / quantum).round() * quantum
    if in_half_precision(learner):
        seen = values["weight"].half().double()
    return values, seen - values["weight"]


def assert_changes(learner, before, expected):
    # float16 rounds a probability by up to 2⁻¹², in each of two phases, and a step magnifies that by RATE / EPSILON.
    atol = 5e-6 + in_half_precision(learner) * 2 * 2**-12 * RATE / EPSILON
    for name, change in expected.items():
        torch.testing.assert_close(learner.read(name).cpu().double() - before[name], change, rtol=1e-3, atol=atol)


@pytest.mark.parametrize(
    ("visibles", "hiddens", "rows", "chains"), [(5, 3, 7, 7), (70, 33, 3, 50), (32, 64, 150, 1), (1, 1, 1, 2)]
)
def test_machine_steps(engine, visibles, hiddens, rows, chains):
    rbm = randomised(RBM(visibles, hiddens), scale=0.5).requires_grad_(False)
    start = {"weight": rbm.weight, "bias": rbm.hidden_bias, "input_bias": rbm.visible_bias}
    learner, oracle = engine.machine_learner(initial_state(**start)), CenteredAdam(start)
    hidden = engine.draw(torch.rand(chains, hiddens))
    mu, lam = torch.zeros(visibles).double(), torch.zeros(hiddens).double()
    for count in range(1, 6):
        data = (torch.rand(rows, visibles) < 0.3).double()
        before, rounding = snapshot(learner, start)
        visible, hidden = learner.learn(engine.draw(data), hidden, 2, step_settings(count))

        seen = before["weight"] + rounding
        mu = mu.lerp(data.mean(0), OFFSET_SHARE)
        lam = lam.lerp((data @ seen.T + before["bias"]).sigmoid().mean(0), OFFSET_SHARE)
        oracle.move_to(
            weight=before["weight"],
            bias=before["bias"] + seen @ mu,
            input_bias=before["input_bias"] + lam @ seen,
        )

        def minus_free_energy(v, mu=mu, lam=lam, rounding=rounding):
            field = (v - mu) @ (oracle.centered["weight"] + rounding).T + oracle.centered["bias"]
            return ((v - mu) @ oracle.centered["input_bias"] + (softplus(field) - lam * field).sum(1)).mean()

        negative = bits_of(engine, visible, visibles).double()
        change = oracle.changes(minus_free_energy(data) - minus_free_energy(negative), count)
        change["bias"] -= change["weight"] @ mu
        change["input_bias"] -= lam @ change["weight"]
        assert_changes(learner, before, change)


@pytest.mark.parametrize(("inputs", "outputs", "rows"), [(5, 3, 7), (70, 33, 40), (32, 64, 1)])
def test_layer_steps(engine, inputs, outputs, rows):
    start = {"weight": 0.5 * torch.randn(outputs, inputs), "bias": torch.randn(outputs)}
    learner, oracle = engine.layer_learner(initial_state(**start)), CenteredAdam(start)
    mu = torch.zeros(inputs).double()
    for count in range(1, 6):
        given, targets = torch.rand(rows, inputs).round().double(), torch.rand(rows, outputs).round().double()
        before, rounding = snapshot(learner, start)
        learner.learn(engine.draw(given), engine.draw(targets), step_settings(count))

        mu = mu.lerp(given.mean(0), OFFSET_SHARE)
        oracle.move_to(weight=before["weight"], bias=before["bias"] + (before["weight"] + rounding) @ mu)
        logits = (given - mu) @ (oracle.centered["weight"] + rounding).T + oracle.centered["bias"]
        change = oracle.changes(-binary_cross_entropy_with_logits(logits, targets, reduction="sum") / rows, count)
        change["bias"] -= change["weight"] @ mu
        assert_changes(learner, before, change)


def test_chains_and_gradient_match_enumeration(engine):
    rbm = randomised(RBM(5, 4)).requires_grad_(False)
    learner = engine.machine_learner(initial_state(rbm.weight, rbm.hidden_bias, rbm.visible_bias))
    data, chains = torch.rand(20, 5).round(), 40_000
    # With the squares held at 1 and the offsets at 0, the step is the plain gradient.
    step = Step(rate=1.0, square_share=0.0, offset_share=0.0, weight_decay=0.0, epsilon=1.0)
    visible, _ = learner.learn(engine.draw(data), engine.draw(torch.zeros(chains, 4)), 20, step)

    assert enumeration.p_value(bits_of(engine, visible, 5), enumeration.marginal(rbm)) > LEAST_P_VALUE
    expected_pairs = enumeration.states(4).T @ enumeration.joint(rbm).T @ enumeration.states(5)
    gradient = rbm(data).T @ data / len(data) - torch.from_numpy(expected_pairs)
    largest_standard_error = 0.5 / chains**0.5
    error = learner.read("weight").cpu() - rbm.weight - gradient
    assert error.abs().max() < MOST_STANDARD_ERRORS * largest_standard_error


@pytest.mark.parametrize("size", [3.99, 4.0, 8.0, 1e4])
def test_the_largest_weights_do_not_overflow_a_sum(engine, size):
    weight = size * torch.tensor([[1.0], [-1.0]]).expand(2, 100)
    learner = engine.layer_learner(initial_state(weight, torch.zeros(2)))
    ones = engine.draw(torch.ones(50, 100))
    for _ in range(3):  # The weights grow past a power of two on the way.
        assert torch.equal(bits_of(engine, learner.sample(ones), 2), torch.tensor([1.0, 0.0]).expand(50, 2))
        learner.learn(ones, learner.sample(ones), Step(size, 1.0, 0.0, -1.0, 1e-3))
    assert learner.read("weight").cpu().abs().min() > 3.9 * size
