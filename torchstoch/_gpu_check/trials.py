"""What a path must get right. The truth comes from enumeration, or from the plain path in float64 on the CPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._damping import Damping
from .._kernels.belief_nets import select_backend
from .._kernels.belief_nets.interface import Backend, Layer, Negatives, Offsets, RuleState, Step
from .._kernels.belief_nets.plain.backend import PlainBackend
from .._kernels.belief_nets.plain.layers import PlainLayer
from .._kernels.belief_nets.replay import LONGEST, capturing_after
from .._modes.jumps import Jumps
from .._units import Weights
from ..nn import DBN, RBM
from ..optim import DampedAdam
from ..training import PCD, fit
from ..training._stages import Batch, JointStage

_MOST_STANDARD_ERRORS = 6  # A sound path fails one of the few hundred comparisons about once in a million checks.
_CHAINS = 20_000
_SWEEPS = 75
_STEPS = 110
_BLOCK = 8
_CAUSES = 12
_EARLY_CAPTURES = {LONGEST: 1, 8: 1, 1: 1}
# Rows, visible and hidden units. No tile divides them, and the last fills a card, so that it gets the large tiles.
_SHAPES = ((100, 784, 500), (37, 333, 77), (2100, 1300, 1030))
_COLUMNS: dict[str, Any] = {"visible": "categorical", "categories": [3, 2, 4]}


class WrongResult(Exception):
    pass


def run(trial: Callable[[str, torch.device], None], name: str, device: torch.device) -> None:
    """Raise an error unless the path called `name` passes this one of the `TRIALS`."""
    torch.manual_seed(0)
    with capturing_after(_EARLY_CAPTURES), torch.no_grad():
        trial(name, device)


def _require_close(what: str, found: Tensor, expected: Tensor, tolerance: Tensor | float) -> None:
    excess = ((found.cpu().double() - expected.cpu().double()).abs() / tolerance).max()
    if not excess <= 1:
        raise WrongResult(f"the error in {what} is {float(excess):.3g} times what is allowed")


def _random_rbm(columns: int, hidden: int, scale: float, **units: Any) -> RBM:
    rbm = RBM(columns, hidden, **units)
    for parameter in rbm.parameters():
        parameter.normal_(0, scale)
    return rbm


def _engine(name: str, device: torch.device) -> Backend:
    engine = select_backend(name, torch.empty(0, device=device))
    engine.reseed(0)
    return engine


def _machine(engine: Backend, rbm: RBM) -> Any:
    return engine.machine(rbm.weight, rbm.hidden_bias, rbm.visible_bias, rbm._units)


def _small_rbms() -> list[RBM]:
    return [_random_rbm(4, 3, 0.7), _random_rbm(3, 3, 0.7, **_COLUMNS)]


def _enumerate(rbm: RBM) -> tuple[Tensor, Tensor, Tensor]:
    """Return every visible state, every hidden state, and the negative energy of each pair."""
    sizes = [size or 2 for size in rbm._units.categories(rbm.n_visible)]
    visible = rbm._units.encode(torch.cartesian_prod(*map(torch.arange, sizes)).double())
    hidden = torch.cartesian_prod(*[torch.arange(2.0)] * rbm.n_hidden).double()
    fields = visible @ rbm.weight.double().T + rbm.hidden_bias
    return visible, hidden, fields @ hidden.T + (visible @ rbm.visible_bias.double())[:, None]


def _require_law(what: str, draws: Tensor, states: Tensor, log_weights: Tensor) -> None:
    expected = len(draws) * log_weights.softmax(0)
    counts = (draws.cpu()[:, None] == states).all(2).sum(0)
    # The square root of a count has a standard deviation of about a half, even for a rare state.
    _require_close(what, counts.sqrt(), expected.sqrt(), _MOST_STANDARD_ERRORS / 2)


def chains_against_enumeration(name: str, device: torch.device) -> None:
    for rbm in _small_rbms():
        visible, hidden, log_weights = _enumerate(rbm)
        engine = _engine(name, device)
        machine = _machine(engine, rbm)
        chains = machine.gibbs(engine.draw(visible[:1].expand(_CHAINS, -1)), _SWEEPS)
        _require_law("Gibbs sampling", engine.to_tensor(chains, visible.shape[1]), visible, log_weights.logsumexp(1))
        jumps = Jumps(engine, rbm.n_hidden)
        jumps.follow(engine.draw(hidden[:3]))
        jumped = engine.to_tensor(jumps.jump(machine, machine.up.sample(chains)), rbm.n_hidden)
        _require_law("jumps between modes", jumped, hidden, log_weights.logsumexp(0))


def picked_latents_against_enumeration(name: str, device: torch.device) -> None:
    """Of two draws with the weights w and w′, the first is picked with probability w / (w + w′)."""
    dbn = DBN([4, 3, 2])
    for parameter in dbn.parameters():
        parameter.normal_(0, 0.7)
    row = torch.tensor([[1.0, 0.0, 1.0, 1.0]]).double()
    latents, _, log_top = _enumerate(dbn.top)
    up, down = dbn._stack().samplers(_reference())[0]
    rows = row.expand(len(latents), -1)
    log_proposal = up.log_prob(rows, latents)
    log_weights = log_top.logsumexp(1) + down.log_prob(latents, rows) - log_proposal
    log_law = log_proposal + ((log_weights[:, None] - log_weights).sigmoid() @ log_proposal.exp()).log()

    engine = _engine(name, device)
    stage = JointStage(dbn.to(device), engine)
    stage.build_learners()
    picked = stage.posterior(Batch(engine.draw(row.expand(_CHAINS, -1))), 2)[-1]
    _require_law("the latents of joint training", engine.to_tensor(picked, latents.shape[1]), latents, log_law)


def annealing_against_enumeration(name: str, device: torch.device) -> None:
    for rbm in _small_rbms():
        visible, hidden, log_weights = _enumerate(rbm)
        engine = _engine(name, device)
        base = torch.randn(1, visible.shape[1])
        starts = engine.draw_at(engine.cast(base).expand(_CHAINS, -1), rbm._units)
        betas = torch.linspace(0, 1, _SWEEPS + 1)
        _, gains = _machine(engine, rbm).anneal(starts, betas, base, torch.zeros(_CHAINS, dtype=torch.long))
        base_log_z = (visible @ base[0].double()).logsumexp(0) + math.log(len(hidden))
        ratios = (gains.cpu() + base_log_z - log_weights.logsumexp((0, 1))).exp()
        stderr = (ratios.std() / math.sqrt(_CHAINS)).clamp(max=0.02)
        _require_close("the partition function", ratios.mean(), torch.ones(()), _MOST_STANDARD_ERRORS * stderr)


def _reference() -> Backend:
    return PlainBackend(torch.device("cpu"), torch.float64, None)


def wide_layers_against_the_plain_path(name: str, device: torch.device) -> None:
    for rows, width, units in _SHAPES:
        rbm = _random_rbm(width, units, 2 / math.sqrt(width))
        engine = _engine(name, device)
        machine = _machine(engine, rbm)
        truth = _machine(_reference(), rbm)
        visible = torch.rand(rows, width).round().double()
        states = engine.draw(visible)
        hidden = machine.up.sample(states)
        bits = engine.to_tensor(hidden, units).cpu().double()
        _require_close("F(v)", machine.free_energy(states), truth.free_energy(visible), 0.02)
        _require_close("F(h)", machine.hidden_free_energy(hidden), truth.hidden_free_energy(bits), 0.02)
        _require_draws("hidden draws", bits, truth.up.expected(visible))
        _require_draws("visible draws", engine.to_tensor(machine.down.sample(hidden), width), truth.down.expected(bits))

        # Blocks of sweeps and of annealing, each of which may be one kernel, draw what single layers would.
        engine.reseed(1)
        singly = machine.down.sample(machine.up.sample(states))
        engine.reseed(1)
        _require_alike("a block of sweeps", machine.gibbs(states, 1), singly)
        engine.reseed(1)
        base = torch.zeros(1, width)
        annealed, gains = machine.anneal(states, torch.tensor([0.0, 1.0]), base, torch.zeros(rows, dtype=torch.long))
        _require_alike("a block of annealing", annealed, singly)
        _require_close("AIS weights", gains, -truth.free_energy(visible) - units * math.log(2), 0.02)


def blocks_against_single_sweeps(name: str, device: torch.device) -> None:
    """A kernel that loops is used only for few chains, so enumeration never meets it."""
    for rows, width, units in _SHAPES:
        engine = _engine(name, device)
        machine = _machine(engine, _random_rbm(width, units, 2 / math.sqrt(width)))
        starts = engine.draw(torch.rand(rows, width))
        betas = torch.linspace(0, 1, _BLOCK + 1)
        bases = (torch.randn(2, width), torch.arange(rows) % 2)
        outcomes = []
        for length in (1, _BLOCK):
            engine.reseed(1)
            swept = starts
            for _ in range(0, _BLOCK, length):
                swept = machine.gibbs(swept, length)
            annealed = starts
            log_weights = torch.zeros(rows, dtype=torch.float64, device=device)
            for first in range(0, _BLOCK, length):
                annealed, gains = machine.anneal(annealed, betas[first : first + length + 1], *bases)
                log_weights += gains
            outcomes.append((swept, annealed, log_weights))
        swept_singly, annealed_singly, log_weights_singly = outcomes[0]
        _require_alike("a block of sweeps", swept, swept_singly)
        _require_alike("a block of annealing", annealed, annealed_singly)
        is_off = ~torch.isclose(log_weights, log_weights_singly, rtol=0, atol=0.02)
        _require_close("a block's AIS weights", is_off.float().mean(), torch.zeros(()), 0.03)  # A row may have flipped.


def training_draws_against_the_plain_path(name: str, device: torch.device) -> None:
    """Training rounds the weights, and so has kernels of its own."""
    for rows, width, units in _SHAPES:
        engine = _engine(name, device)
        truth = _roundable_weights(width, units)
        reference = _reference().machine_learner(truth).machine
        learner = engine.machine_learner(_cast(engine, truth))
        starts = torch.rand(rows, units).round().double()
        hidden = engine.draw(starts)
        negatives = learner.advance(hidden.clone(), 1)
        visible = engine.to_tensor(negatives.visible, width).cpu().double()
        _require_draws("visible draws", visible, _expected(reference.down, starts))
        _require_draws("hidden draws", engine.to_tensor(negatives.hidden, units), _expected(reference.up, visible))
        _require_close("F(v)", learner.machine.free_energy(negatives.visible), reference.free_energy(visible), 0.02)

        engine.reseed(1)
        in_a_block = learner.advance(hidden.clone(), 2).visible
        engine.reseed(1)
        singly = learner.advance(learner.advance(hidden, 1).hidden, 1).visible
        _require_alike("a block of sweeps", in_a_block, singly)


def _roundable_weights(width: int, units: int) -> Weights:
    """Return weights in float64 that float16 holds all but exactly."""
    return Weights(*(torch.randn(shape).half().double() / 16 for shape in [[units, width], [units], [width]]))


def _cast(engine: Backend, weights: Weights) -> Weights:
    return Weights(*(engine.cast(each) for each in weights if each is not None))


def _expected(layer: Layer, inputs: Tensor) -> Tensor:
    assert isinstance(layer, PlainLayer)
    return layer.expected(inputs)


def _require_draws(what: str, bits: Tensor, probabilities: Tensor) -> None:
    """Each draw is scored by its own probability, so that those of other rows or units would not pass."""
    scores = probabilities - 0.5
    stderr = (scores.square() * probabilities * (1 - probabilities)).sum().sqrt()
    _require_close(what, (scores * bits.cpu()).sum(), (scores * probabilities).sum(), _MOST_STANDARD_ERRORS * stderr)


def _require_alike(what: str, states: Tensor, expected: Tensor) -> None:
    """Rounding may flip a rare unit, and then others in its row."""
    _require_close(what, (states != expected).float().mean(), torch.zeros(()), 0.002)


def steps_against_the_plain_path(name: str, device: torch.device) -> None:
    step = Step(lr=0.01, square_weight=1.0, offset_weight=1.0, weight_decay=0.02, eps=0.05)
    for rows, width, units in _SHAPES:
        engine = _engine(name, device)
        truth = _roundable_weights(width, units)
        weights = _cast(engine, truth)
        learner = engine.machine_learner(weights)
        reference = _reference().machine_learner(truth)
        data = torch.rand(rows, width).round().double()
        negatives = learner.advance(engine.draw(torch.rand(rows, units)), 2)
        contrast = learner.contrast(engine.draw(data), negatives)
        visible = engine.to_tensor(negatives.visible, width).cpu().double()
        probabilities = torch.addmm(truth.bias, visible, truth.weight.T).sigmoid()
        compared = reference.contrast(data, Negatives(visible, None, probabilities))
        gradient = reference.gradient(compared, 0.02)
        for found, expected in zip(learner.gradient(contrast, 0.02).weights, gradient.weights, strict=True):
            assert found is not None
            assert expected is not None
            _require_close("the gradient", found, expected, 1e-3)  # float16 rounds a probability by up to 2⁻¹².
        if engine.is_fused:
            rule = _observing_rule(truth, step)
            learner.descend(contrast, _state_of(engine, rule, truth), step)
            _take_plain_step(rule, truth, reference.gradient(compared).weights, gradient.means)
            for found, expected in zip(weights, truth, strict=True):
                assert found is not None
                assert expected is not None
                # A bias takes up the changes of all its weights, and their errors.
                _require_close("the fused step", found, expected, 2e-4 if found.ndim == 2 else 1e-2)


def _observing_rule(weights: Weights, step: Step) -> DampedAdam:
    """Return a rule that has seen activities with many strong axes, so that all parts of its damping act."""
    rule = DampedAdam(
        [each for each in weights if each is not None], step.lr, eps=step.eps, weight_decay=step.weight_decay
    )
    causes = torch.randn(_CAUSES * 4, _CAUSES, dtype=torch.float64) * torch.linspace(1, 2, _CAUSES)
    sides = (causes @ torch.randn(_CAUSES, size).double() / math.sqrt(size) for size in weights.weight.shape[::-1])
    rule.observe(weights.weight, *sides, spared_axes=_CAUSES)
    return rule


def _state_of(engine: Backend, rule: DampedAdam, weights: Weights) -> RuleState:
    """Return the state of `rule` before its first step, as the fused kernels take it."""
    squares = Weights(*(engine.cast(0 * each) for each in weights if each is not None))
    offsets = Offsets(*(squares.bias.new_zeros(size) for size in weights.weight.shape[::-1]))
    inputs, outputs = (Damping(*map(engine.cast, rule._damping(weights.weight, side))) for side in ("input", "output"))
    return RuleState(squares, offsets, inputs, outputs, engine.cast(rule.state[weights.weight]["anchor"]))


def _take_plain_step(rule: DampedAdam, weights: Weights, slopes: Weights, offsets: Offsets) -> None:
    for parameter, slope in zip(weights, slopes, strict=True):
        assert parameter is not None
        parameter.grad = slope
    rule.center(weights.weight, weights.bias, offsets.inputs, weights.input_bias, offsets.outputs)
    rule.step()


def replays_draw_fresh_numbers(name: str, device: torch.device) -> None:
    engine = _engine(name, device)
    coins = engine.machine(torch.zeros(8, 64), torch.zeros(8), torch.zeros(64))
    start = engine.draw(torch.zeros(100, 64))
    *_, before, after = (engine.to_tensor(coins.gibbs(start, 1), 64) for _ in range(4))
    stderr = 0.5 / math.sqrt(after.numel())
    agreement = (before == after).float().mean()
    _require_close("the agreement of two replays", agreement, torch.tensor(0.5), _MOST_STANDARD_ERRORS * stderr)


def replays_see_the_step_size(name: str, device: torch.device) -> None:
    rbm = RBM(6, 4, device=device)
    rule = DampedAdam(rbm.parameters(), 0.01)
    trainer = PCD(rbm, rule, gibbs_steps=1, seed=0, backend=name, distributed=False)
    for lr in (0.01, 0.01, 0.01, 0.0, 0.01):
        rule.param_groups[0]["lr"] = lr
        before = rbm.weight.clone()
        trainer.step(torch.rand(8, 6))
        if torch.equal(rbm.weight, before) != (lr == 0):
            raise WrongResult(f"a step did not follow lr={lr}")


def replays_against_plain_launches(name: str, device: torch.device) -> None:
    if name == "torch":
        return
    codes = torch.stack([torch.randint(size, (5 * _STEPS,)) for size in _COLUMNS["categories"]], 1)
    cases = [([6, 5, 4], {}, torch.rand(len(codes), 6)), ([3, 4], _COLUMNS, codes)]
    if name != "triton":
        cases.append(([3, 4], {"visible": "gaussian"}, torch.randn(len(codes), 3)))

    def trained(sizes: list[int], units: dict[str, Any], data: Tensor) -> Tensor:
        torch.manual_seed(0)
        model = DBN(sizes, **units).to(device)
        fit(model, data, epochs=1, batch_size=5, gibbs_steps=2, seed=0, backend=name, progress=False, distributed=False)
        return torch.cat([parameter.flatten() for parameter in model.parameters()])

    for case in cases:
        with capturing_after({}):
            expected = trained(*case)
        _require_close("the trained weights", trained(*case), expected, 1e-5)


TRIALS = (
    wide_layers_against_the_plain_path,
    replays_draw_fresh_numbers,
    replays_see_the_step_size,
    chains_against_enumeration,
    annealing_against_enumeration,
    picked_latents_against_enumeration,
    blocks_against_single_sweeps,
    training_draws_against_the_plain_path,
    steps_against_the_plain_path,
    replays_against_plain_launches,
)
