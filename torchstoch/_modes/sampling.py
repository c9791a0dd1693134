"""Draws from an RBM's own distribution: annealed from its modes, resampled by weight, and moved apart again."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import check_count, check_number, has_values
from .._kernels.belief_nets.interface import Backend, States
from .._units import Units, Weights
from .._warn import warn
from .annealing import Annealer, Base, Particles, resample
from .jumps import Jumps
from .mixture import Mixture
from .survey import survey

_LEAST_CHAINS = 64  # The weights of fewer would say too little about the modes' shares.
_STEP_LADDER = (1000, 3000, 10_000)
_ENOUGH_EFFICIENCY = 0.5  # The effective fraction of the chains at which more steps are not tried.
_LEAST_EFFICIENCY = 0.1
_MOVING_FRACTION = 0.2  # Of the steps, which follow the resampling.
_JUMPS = 40
_PROPOSAL_ROWS = 512
_PROPOSAL_UPDATES = 24


class SampleRequest(NamedTuple):
    """Arguments of `RBM.sample`."""

    size: int
    steps: int | None
    temperature: float
    progress: bool

    @classmethod
    def checked(cls, count: int, steps: int | None, temperature: float, progress: bool) -> "SampleRequest":
        steps = None if steps is None else check_count("steps", steps)
        return cls(check_count("count", count), steps, check_number("temperature", temperature, above=0), progress)


def sample_fields(
    backend: Backend, weights: Weights, units: Units, summary: Mixture | None, request: SampleRequest
) -> tuple[Units, Tensor]:
    """Draw the hidden layer, and return the visible units at the temperature, with their fields given each draw."""
    assert weights.input_bias is not None
    units, factor = units.frozen(backend.cast).tempered(request.temperature)
    weight = backend.cast(weights.weight) * factor
    visible_bias = backend.cast(weights.input_bias) * factor
    hidden_bias = backend.cast(weights.bias) / request.temperature
    if not has_values(weight):  # There are shapes, and no values to weigh.
        return units, visible_bias.expand(request.size, -1)
    with torch.autocast(backend.device.type, enabled=False):
        annealer = Annealer(backend, Weights(weight, hidden_bias, visible_bias), units, request.progress)
        hidden = _sample_hidden(annealer, summary, request.size, request.steps)
        return annealer.units, torch.addmm(visible_bias, backend.to_tensor(hidden, len(weight)), weight)


def _sample_hidden(annealer: Annealer, summary: Mixture | None, count: int, steps: int | None) -> States:
    modes = survey(annealer, summary, max(1, (steps or _STEP_LADDER[1]) // 10))
    base = modes.base
    chains = max(count, _LEAST_CHAINS)
    if steps is None:
        steps, particles = _anneal_enough(annealer, base, chains)
    else:
        particles = annealer.forward(base, chains, _annealing_steps(steps), "sampling")
    if particles.effective_size < _LEAST_EFFICIENCY * chains:
        hint = ", and pass rows like those it was trained on as data=" if summary is None else ""
        warn(
            f"the samples may not have the model's own shares of its modes, as their {chains} chains are worth only "
            f"{particles.effective_size:.0f} independent draws; raise steps={steps}{hint}"
        )
    if modes.is_mostly_astray(particles):
        warn("most samples lie in a mode far from the model's data; train with more weight_decay or gibbs_steps")
    return _equalise(annealer, base, particles, count, steps)


def _equalise(annealer: Annealer, base: Base, particles: Particles, count: int, steps: int) -> States:
    backend = annealer.backend
    picks = resample(backend, particles.log_weights.softmax(0), count)
    picks = picks[torch.randperm(count, generator=backend.cpu_generator(), device="cpu")]
    return _move_apart(annealer, base, backend.take(particles.visible, picks), steps - _annealing_steps(steps))


def quick_draws(annealer: Annealer, summary: Mixture | None, count: int, steps: int) -> tuple[States, bool]:
    """Return hidden states after so many `steps`, with no warning, and whether their shares can be vouched for."""
    base, _ = survey(annealer, summary, max(1, steps // 2))
    particles = annealer.forward(base, max(count, _LEAST_CHAINS), _annealing_steps(steps), "sampling")
    is_even = particles.effective_size >= _LEAST_EFFICIENCY * len(particles.visible)
    return _equalise(annealer, base, particles, count, steps), is_even


def _annealing_steps(steps: int) -> int:
    return steps - int(_MOVING_FRACTION * steps)


def _anneal_enough(annealer: Annealer, base: Base, chains: int) -> tuple[int, Particles]:
    """Return the fewest steps with which the chains have even weights, or else the most, and those chains.

    A few chains go first. They can miss a rare heavy weight, so the whole run must pass too.
    """
    for steps in _STEP_LADDER[:-1]:
        particles = annealer.forward(base, _LEAST_CHAINS, _annealing_steps(steps), "sampling")
        if particles.effective_size < _ENOUGH_EFFICIENCY * _LEAST_CHAINS:
            continue
        if chains > _LEAST_CHAINS:
            particles = annealer.forward(base, chains, _annealing_steps(steps), "sampling")
        if particles.effective_size >= _LEAST_EFFICIENCY * chains:
            return steps, particles
    steps = _STEP_LADDER[-1]
    return steps, annealer.forward(base, chains, _annealing_steps(steps), "sampling")


def _move_apart(annealer: Annealer, base: Base, visible: States, sweeps: int) -> States:
    """Return hidden states after sweeps and jumps, which part the copies of a chain and mend errors in the shares."""
    machine = annealer.machine
    rounds = min(_JUMPS, sweeps)
    jumps = Jumps(annealer.backend, annealer.hidden_units)
    # The proposal is fitted to other chains, because it must not depend on those that it moves.
    examples, _ = annealer.draw_from(base, _PROPOSAL_ROWS)

    def follow() -> None:
        jumps.follow(codes := machine.up.sample(examples))
        examples[:] = machine.down.sample(codes)

    def jump() -> None:
        visible[:] = machine.down.sample(jumps.jump(machine, machine.up.sample(visible)))

    _repeater(annealer.backend, follow)(min(rounds, _PROPOSAL_UPDATES))
    make_jumps = _repeater(annealer.backend, jump)
    with annealer.bar("sampling", sweeps) as bar:
        for _ in range(rounds):
            make_jumps(1)
            visible[:] = annealer.gibbs(visible, sweeps // rounds - 1)
            bar.update(sweeps // rounds)
    return machine.up.sample(visible)


def _repeater(backend: Backend, step: Callable[[], None]) -> Callable[[int], None]:
    """Return a function that takes `step` so many times, as graphs if it can. The step must work in place."""

    def work(count: int) -> None:
        for _ in range(count):
            step()

    replayer = backend.replayer()
    return work if replayer is None else partial(replayer.repeat, work)
