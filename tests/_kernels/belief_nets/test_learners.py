"""Every back end's update, in lockstep with autograd and `torch.optim.Adam` in centered coordinates."""

import enumeration
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS, bits_of, randomised
from spectra import Spectrum, observe_fully
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from torchstoch._kernels.belief_nets.interface import Offsets, RuleState, Step
from torchstoch._units import Weights
from torchstoch.nn import RBM
from torchstoch.optim import DampedAdam

RATE, DECAY, SQUARE_DECAY, OFFSET_WEIGHT, EPSILON = 0.01, 0.02, 0.9, 0.3, 0.05


class Stepper:
    """A learner with the rule: fused where the back end has that, and otherwise through `optim.DampedAdam`.

    The rule has observed activities whose covariance has the axes and variances of `sides`, if those are given.
    """

    def __init__(self, engine, start, fused, sides=()):
        if fused and not engine.is_fused:
            pytest.skip("this back end has no fused step")
        self.fused = fused
        self.values = {name: engine.cast(value).clone().contiguous() for name, value in start.items()}
        self.weights = weights = Weights(**self.values)
        self.learner = (engine.machine_learner if "input_bias" in start else engine.layer_learner)(weights)
        self.offsets = Offsets(*(weights.bias.new_zeros(size) for size in weights.weight.shape[::-1]))
        self.rule = DampedAdam(self.values.values(), beta=SQUARE_DECAY)
        self.state = RuleState.undamped(Weights(*map(torch.zeros_like, self.values.values())), self.offsets)
        if sides:
            observe_fully(self.rule, weights.weight, *sides)
            dampings = [self.rule._damping(weights.weight, side) for side in ("input", "output")]
            self.state = RuleState(*self.state[:2], *dampings, self.rule.state[weights.weight]["anchor"])

    def step(self, given, against, count, lr=RATE, decay=DECAY, eps=EPSILON):
        contrast = self.learner.contrast(given, against)
        if self.fused:
            square_weight = (1 - SQUARE_DECAY) / (1 - SQUARE_DECAY**count)
            return self.learner.descend(contrast, self.state, Step(lr, square_weight, OFFSET_WEIGHT, decay, eps))
        gradient = self.learner.gradient(contrast)
        for value, slope in zip(self.values.values(), gradient.weights, strict=False):
            value.grad = slope
        for offset, mean in zip(self.offsets, gradient.means, strict=True):
            offset.lerp_(mean, OFFSET_WEIGHT)
        weight, bias, input_bias = self.weights
        self.rule.center(
            weight, bias, self.offsets.inputs, *() if input_bias is None else (input_bias, self.offsets[1])
        )
        self.rule.param_groups[0].update(lr=lr, eps=eps, weight_decay=decay)
        self.rule.step()
        return self.learner.refresh()


@pytest.fixture(params=["fused", "by gradient"])
def fused(request):
    return request.param == "fused"


class Oracle:
    """Adam's second moments for the centered parameters, applied with epsilon under the root, and dense damping."""

    def __init__(self, state, inputs, outputs=None):
        self.centered = {name: value.double().clone().requires_grad_() for name, value in state.items()}
        self.adam = torch.optim.Adam(self.centered.values(), lr=0, betas=(0.0, SQUARE_DECAY))
        self.anchor = inputs.spared(state["weight"].double())
        self.inputs = inputs.damping()
        self.outputs = torch.eye(len(state["bias"])).double() if outputs is None else outputs.damping()

    def changes(self, objective, count):
        self.adam.zero_grad()
        (objective - DECAY / 2 * (self.centered["weight"] - self.anchor).square().sum()).backward()
        self.adam.step()
        squares = {name: self.adam.state[value]["exp_avg_sq"] for name, value in self.centered.items()}
        plain = {
            name: RATE * value.grad / (squares[name] / (1 - SQUARE_DECAY**count) + EPSILON**2).sqrt()
            for name, value in self.centered.items()
        }
        damped = {"weight": self.outputs @ plain["weight"] @ self.inputs, "bias": self.outputs @ plain["bias"]}
        return damped | ({"input_bias": self.inputs @ plain["input_bias"]} if "input_bias" in plain else {})

    def move_to(self, **values):
        for name, value in values.items():
            self.centered[name].data.copy_(value)


def in_half_precision(stepper):
    return type(stepper.learner).__name__.startswith("Triton")


def snapshot(stepper):
    """The parameters in float64, and the weights as the learner's chains see them."""
    values = {name: value.cpu().double().clone() for name, value in stepper.values.items()}
    quantum = stepper.learner.packed.rounded.scale if hasattr(stepper.learner, "packed") else None
    seen = values["weight"] if quantum is None else (values["weight"] / quantum).round() * quantum
    if in_half_precision(stepper):
        seen = values["weight"].half().double()
    return values, seen - values["weight"]


def error_rounding(stepper, errors):
    """What the learner's rounding added to these errors, which its carry keeps within half a quantum in any sum."""
    if not hasattr(stepper.learner, "batch") or stepper.learner.batch.errors.dtype.kind == "f":
        return torch.zeros_like(errors)
    batch, (rows, outputs) = stepper.learner.batch, errors.shape
    panels = torch.from_numpy(batch.errors).double().unflatten(1, (-1, 32))
    rounding = panels.transpose(0, 1).flatten(1)[:rows, :outputs] * batch.scale - errors
    assert batch.scale < 1 / 4000
    assert rounding.cumsum(0).abs().max() < 0.5 * batch.scale + 2e-6
    return rounding


def assert_changes(stepper, before, expected):
    # float16 rounds a probability by up to 2⁻¹², in each of two phases, and a step magnifies that by RATE / EPSILON.
    atol = 5e-6 + in_half_precision(stepper) * 2 * 2**-12 * RATE / EPSILON
    for name, change in expected.items():
        torch.testing.assert_close(stepper.values[name].cpu().double() - before[name], change, rtol=1e-3, atol=atol)


@pytest.mark.parametrize(
    ("visibles", "hiddens", "rows", "chains"),
    [(5, 3, 7, 7), (70, 33, 3, 50), (32, 64, 150, 1), (1, 1, 1, 2), (170, 40, 70, 70)],
)
def test_machine_steps(engine, fused, visibles, hiddens, rows, chains):
    rbm = randomised(RBM(visibles, hiddens), scale=0.5).requires_grad_(False)
    start = {"weight": rbm.weight, "bias": rbm.hidden_bias, "input_bias": rbm.visible_bias}
    sides = [Spectrum.random(visibles), Spectrum.random(hiddens)]
    rbm.weight[0] += 6 * sides[0].axes[0].float()  # The penalty spares most of this.
    stepper, oracle = Stepper(engine, start, fused, sides), Oracle(start, *sides)
    hidden = engine.draw(torch.rand(chains, hiddens))
    mu, lam = torch.zeros(visibles).double(), torch.zeros(hiddens).double()
    for count in range(1, 6):
        data = (torch.rand(rows, visibles) < 0.3).double()
        before, rounding = snapshot(stepper)
        visible, hidden, _ = negatives = stepper.learner.advance(hidden, 2)
        stepper.step(engine.draw(data), negatives, count)

        seen = before["weight"] + rounding
        mu = mu.lerp(data.mean(0), OFFSET_WEIGHT)
        lam = lam.lerp((data @ seen.T + before["bias"]).sigmoid().mean(0), OFFSET_WEIGHT)
        oracle.move_to(
            weight=before["weight"],
            bias=before["bias"] + seen @ mu,
            input_bias=before["input_bias"] + lam @ seen,
        )

        def minus_free_energy(v, mu=mu, lam=lam, rounding=rounding):
            field = (v - mu) @ (oracle.centered["weight"] + rounding).T + oracle.centered["bias"]
            return ((v - mu) @ oracle.centered["input_bias"] + (softplus(field) - lam * field).sum(1)).mean()

        negative = bits_of(engine, visible, visibles).double()
        both = torch.cat([data, negative])
        signs = torch.tensor([-1 / rows] * rows + [1 / chains] * chains, dtype=torch.float64)[:, None]
        excess = error_rounding(stepper, signs * (both @ seen.T + before["bias"]).sigmoid())
        excess_term = (excess * ((both - mu) @ oracle.centered["weight"].T + oracle.centered["bias"])).sum()
        change = oracle.changes(minus_free_energy(data) - minus_free_energy(negative) - excess_term, count)
        change["bias"] -= change["weight"] @ mu
        change["input_bias"] -= lam @ change["weight"]
        assert_changes(stepper, before, change)


@pytest.mark.parametrize(("inputs", "outputs", "rows"), [(5, 3, 7), (70, 33, 40), (32, 64, 1), (33, 70, 140)])
def test_layer_steps(engine, fused, inputs, outputs, rows):
    start = {"weight": 0.5 * torch.randn(outputs, inputs), "bias": torch.randn(outputs)}
    side = Spectrum.random(inputs)
    stepper, oracle = Stepper(engine, start, fused, [side]), Oracle(start, side)
    mu = torch.zeros(inputs).double()
    for count in range(1, 6):
        given, targets = torch.rand(rows, inputs).round().double(), torch.rand(rows, outputs).round().double()
        before, rounding = snapshot(stepper)
        stepper.step(engine.draw(given), engine.draw(targets), count)

        mu = mu.lerp(given.mean(0), OFFSET_WEIGHT)
        oracle.move_to(weight=before["weight"], bias=before["bias"] + (before["weight"] + rounding) @ mu)
        logits = (given - mu) @ (oracle.centered["weight"] + rounding).T + oracle.centered["bias"]
        excess_term = (error_rounding(stepper, (logits.detach().sigmoid() - targets) / rows) * logits).sum()
        loss = binary_cross_entropy_with_logits(logits, targets, reduction="sum") / rows
        change = oracle.changes(-loss - excess_term, count)
        change["bias"] -= change["weight"] @ mu
        assert_changes(stepper, before, change)


def test_chains_and_gradient_match_enumeration(engine):
    rbm = randomised(RBM(5, 4)).requires_grad_(False)
    learner = engine.machine_learner(Weights(*map(engine.cast, (rbm.weight, rbm.hidden_bias, rbm.visible_bias))))
    data, chains = torch.rand(20, 5).round(), 40_000
    visible, _, _ = negatives = learner.advance(engine.draw(torch.zeros(chains, 4)), 20)

    assert enumeration.p_value(bits_of(engine, visible, 5), enumeration.marginal(rbm)) > LEAST_P_VALUE
    expected_pairs = enumeration.states(4).T @ enumeration.joint(rbm).T @ enumeration.states(5)
    gradient = rbm(data).T @ data / len(data) - torch.from_numpy(expected_pairs)
    largest_standard_error = 0.5 / chains**0.5
    error = learner.gradient(learner.contrast(engine.draw(data), negatives)).weights.weight.cpu() + gradient
    assert error.abs().max() < MOST_STANDARD_ERRORS * largest_standard_error


@pytest.mark.parametrize("size", [3.99, 4.0, 8.0, 1e4])
def test_the_largest_weights_do_not_overflow_a_sum(engine, fused, size):
    weight = size * torch.tensor([[1.0], [-1.0]]).expand(2, 100)
    stepper = Stepper(engine, {"weight": weight, "bias": torch.zeros(2)}, fused)
    ones = engine.draw(torch.ones(50, 100))
    for count in range(1, 4):  # The weights grow past a power of two on the way.
        assert torch.equal(
            bits_of(engine, stepper.learner.layer.sample(ones), 2), torch.tensor([1.0, 0.0]).expand(50, 2)
        )
        stepper.step(ones, stepper.learner.layer.sample(ones), count, lr=size, decay=-1.0, eps=1e-3)
    assert stepper.values["weight"].cpu().abs().min() > 3.9 * size
