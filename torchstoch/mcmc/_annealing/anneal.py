"""Simulated annealing."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..._checks import check_choice, check_count, check_number, memory_advice
from ..._progress import Bar
from ..._seeds import private_rng, resolve_seed
from .._core.kernel import Kernel, State, check_kernel
from .._core.positions import Position, apply, checked_copy, choose, first, parts
from .._core.quadratic import Quadratic
from .._core.target import LogProb
from .._interop.pyro import constraints_of
from .._kernels.flip import SingleFlip, default_kernel, quadratic_of
from .._kernels.metropolis import Metropolis
from .._running.warnings import warn_of_faults
from .population import PopulationAnnealing, default_steps

_DEFAULT_STEPS = 5000
_TRIALS = 10
_CONTINUOUS_RANGE = 1e-6
_SEARCH_RANGE = 1e-8  # Resampling lets the search cool faster.
_HOT = 1e-30
_QUENCH_SWEEPS = 3
_FLIPS_BETWEEN_UPDATES = 2**25


@dataclass(frozen=True)
class Annealed:
    """The best point that any chain saw, and its `log_prob`, with no Jacobian.

    Attributes:
        best: That point.
        log_prob: Its value.
        chain_best: The best point of each chain.
        chain_log_prob: Their values. If chains that stay apart seldom reach the best, cool more slowly.
        temperatures: That of each step.
        history: The mean of `log_prob` over the chains after each step.
    """

    best: Position = field(repr=False)
    log_prob: float
    chain_best: Position = field(repr=False)
    chain_log_prob: Tensor = field(repr=False)
    temperatures: Tensor = field(repr=False)
    history: Tensor = field(repr=False)


@torch.no_grad()
@memory_advice("the number of chains")
def anneal(
    log_prob: LogProb,
    initial: Position,
    *,
    steps: int | None = None,
    kernel: Kernel | None = None,
    cooling: str = "geometric",
    temperatures: tuple[float, float] | None = None,
    constraints: Any = None,
    batched: bool = True,
    seed: int | None = None,
    progress: bool = True,
) -> Annealed:
    """Maximise `log_prob` by sampling exp(log_prob / T) while T falls.

    Args:
        log_prob: Maps positions to a tensor of shape (chains,).
        initial: Where the chains start, as for `sample`. A few dozen chains are usual.
        steps: The number of temperatures. For a `Quadratic`, each is a sweep over all variables. By default there are
            5,000, or for the default search of a continuous function 75 for each coordinate and at least 750, and
            more with fewer than 32 chains.
        kernel: It tunes itself throughout, and the chains stay apart. By default binary states get `SingleFlip`.
            Continuous ones get near and far moves of one coordinate between steps of `Metropolis`, and chains that
            fall behind are replaced by copies of others.
        cooling: "geometric" falls by a constant factor. "logarithmic" is T₁ log 2 / log(k + 1), which in the limit
            finds the global maximum if T₁ is high enough, but stays warm for any run that you can afford.
        temperatures: The first and the last. By default they come from the changes that trial moves make.
        constraints: As for `sample`.
        batched: If false, `log_prob` takes one point, as for `sample`.
        seed: Of a private stream; by default one drawn from PyTorch's global generator.
        progress: Show a bar for a run that takes over a second.

    Example:
        >>> result = anneal(lambda x: -(x - 3).abs().sum(1), torch.randn(8, 2), steps=500, seed=0)
        >>> result.best.round(decimals=2)
        tensor([3., 3.])
    """
    steps = None if steps is None else check_count("steps", steps)
    check_choice("cooling", cooling, ("geometric", "logarithmic"))
    is_default = kernel is None
    kernel = default_kernel(log_prob, initial) if kernel is None else check_kernel(kernel)
    kernel = PopulationAnnealing() if is_default and isinstance(kernel, Metropolis) else kernel
    device = first(checked_copy(initial)).device
    with (
        private_rng(resolve_seed(seed), device),
        Bar(desc="annealing", delay=1, leave=False, disable=not progress) as bar,
    ):
        state = kernel._start(log_prob, initial, 0, constraints_of(log_prob, constraints), batched)
        steps = steps or (default_steps(state) if isinstance(kernel, PopulationAnnealing) else _DEFAULT_STEPS)
        bar.total = steps
        # A warm-up that outlasts the run keeps the kernel tuning at its full rate.
        state = replace(state, warmup=2 * steps)
        model = quadratic_of(state) if type(kernel) is SingleFlip else None
        if temperatures is None:
            temperatures = _measure_temperatures(kernel, state) if model is None else model._couplings.temperatures()
        schedule = _schedule(temperatures, steps, cooling)
        if model is not None and device.type == "cpu":
            points, history = _cool_compiled(model, state, schedule, bar)
        else:
            points, values, history = _cool(kernel, state, schedule, bar)
        if model is not None:
            points = _quench(model, points)
            values = model(points)
    warn_of_faults(state.target.faults)
    winner = int(values.argmax())
    return Annealed(apply(lambda each: each[winner], points), float(values[winner]), points, values, schedule, history)


def _measure_temperatures(kernel: Kernel, state: State) -> tuple[float, float]:
    """Start where a typical move is often taken. End where even a small one is not."""
    for beta in (_HOT, 1.0):  # A tempered conditional's moves grow with the temperature, so heat tells nothing.
        trials = [kernel.step(replace(state, beta=beta, warmup=0))[0] for _ in range(_TRIALS)]
        sizes = (torch.stack([trial.log_prob for trial in trials]) - state.log_prob).abs().flatten().sort().values
        changes = sizes[sizes > 0].tolist() or [1.0]
        typical = changes[len(changes) // 2]
        if sizes.any() and typical * _HOT < 1e-6:
            break
    is_continuous = any(
        (each != each.round()).any()
        for trial in trials
        for each in parts(trial.position).values()
        if each.is_floating_point()
    )
    fall = _SEARCH_RANGE if isinstance(kernel, PopulationAnnealing) else _CONTINUOUS_RANGE
    return typical, typical * fall if is_continuous else changes[len(changes) // 20] / 20


def _schedule(temperatures: Any, steps: int, cooling: str) -> Tensor:
    if not isinstance(temperatures, tuple | list) or len(temperatures) != 2:
        raise ValueError(f"temperatures must be a pair, the first and the last, got {temperatures!r}")
    last = check_number("the last of temperatures", temperatures[1], above=0)
    start = check_number("the first of temperatures", temperatures[0], at_least=last)
    if cooling == "logarithmic":
        return start * math.log(2) / torch.arange(2, steps + 2, dtype=torch.float64, device="cpu").log()
    return torch.logspace(math.log10(start), math.log10(last), steps, dtype=torch.float64, device="cpu")


def _cool(kernel: Kernel, state: State, schedule: Tensor, bar: Any) -> tuple[Position, Tensor, Tensor]:
    points = state.position
    values = state.log_prob
    history = state.log_prob.new_empty(len(schedule))
    for index, temperature in enumerate(schedule.tolist()):
        cache = (
            state.cache if isinstance(kernel, PopulationAnnealing) else {}
        )  # Nothing in its cache depends on the temperature.
        state, _ = kernel.step(replace(state, beta=1 / temperature, cache=cache))
        points = choose(state.log_prob > values, state.position, points)
        values = values.maximum(state.log_prob)
        history[index] = state.log_prob.mean()
        bar.update()
    return points, values, history


def _cool_compiled(model: Quadratic, state: State, schedule: Tensor, bar: Any) -> tuple[Tensor, Tensor]:
    spins = model._to_spins(state.position)
    best = spins.clone()
    history = []
    for piece in schedule.split(max(1, _FLIPS_BETWEEN_UPDATES // spins.numel())):
        history.append(model._couplings.cool(spins, best, piece))
        bar.update(len(piece))
    return model._from_spins(best, state.position), torch.cat(history)


def _quench(model: Quadratic, points: Tensor) -> Tensor:
    """Sweeps that only climb, to settle the bonds that are weaker than the last temperature."""
    spins = model._to_spins(points)
    for _ in range(_QUENCH_SWEEPS):
        spins = model._couplings.sweep(spins, 1 / _HOT)
    return model._from_spins(spins, points)
