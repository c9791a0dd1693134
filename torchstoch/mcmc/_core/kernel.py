"""What a transition kernel is, and the accept test that most of them share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..._checks import check_count, has_values
from .batching import batch, first_values
from .positions import Position, checked_copy, name_chains, parts
from .target import LogProb, Target

Tuning = dict[str, Any]
"""Tensors and plain values, in dicts and lists, so that a checkpoint can hold them."""


@dataclass(frozen=True)
class State:
    """Everything that one step hands to the next. A step returns a new state and leaves the old one as it was.

    Attributes:
        target: The guarded density. `target(proposal, position)` is the log-density of each chain's proposal.
        position: Where the chains are, in the user's own coordinates.
        log_prob: The log-density at `position`, of shape (chains,), with neither temperature nor Jacobian.
        warmup: The kernel tunes itself while `step` is below this.
        beta: The chains sample the density to this power.
        step: How many steps have been made.
        tuning: The kernel's own settings.
        cache: What the kernel has worked out about `position`. Whoever else moves the chains, or changes `beta` or
            the density, empties it.
    """

    target: Target
    position: Position
    log_prob: Tensor
    warmup: int = 0
    beta: float = 1.0
    step: int = 0
    tuning: Tuning = field(default_factory=dict)
    cache: dict[str, Tensor] = field(default_factory=dict)


class Info(NamedTuple):
    """What a step reports.

    Args:
        acceptance: The probability with which each chain's move was accepted, of shape (chains,).
        diverged: Whether each chain's trajectory diverged, or None for a kernel that has no trajectories.
    """

    acceptance: Tensor
    diverged: Tensor | None = None


class TrajectoryInfo(Info):
    """An `Info`, which is still a pair, with `statistics` of shape (chains,) under ArviZ's names."""

    statistics: Mapping[str, Tensor]

    @classmethod
    def of(cls, acceptance: Tensor, diverged: Tensor | None, statistics: Mapping[str, Tensor]) -> Self:
        info = cls(acceptance, diverged)
        info.statistics = statistics
        return info


def statistics_of(info: Info) -> Mapping[str, Tensor]:
    """The further statistics of a step, which only kernels that follow gradients have."""
    return getattr(info, "statistics", {})


class Kernel(ABC):
    """A move that leaves the target invariant. It holds settings only, so one can serve many runs.

    Kernels draw from PyTorch's global generator, which `sample`, `smc` and `anneal` replace with a private stream.

    Attributes:
        default_warmup: The steps of warm-up that `sample` makes unless it is told otherwise.
        restarts_stragglers: Whether `sample` may restart chains during warm-up.
    """

    default_warmup = 1000
    restarts_stragglers = True
    _moves_freely = False  # Whether every part of the state is continuous, and is moved in free coordinates.

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self._plain_attributes().items())
        return f"{type(self).__name__}({shown})"

    def _plain_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Kernel | int | float | str)}

    def settings(self) -> dict[str, Any]:
        """Every argument that decides the draws, by name, as plain values or kernels.

        A checkpoint is refused unless they are as they were. By default they are the attributes that are numbers,
        strings or kernels; a kernel with others should override this.
        """
        return self._plain_attributes()

    @torch.no_grad()
    def init(self, log_prob: LogProb, initial: Position, *, warmup: int = 0, constraints: Any = None) -> State:
        """Return the state from which to step.

        Args:
            log_prob: Maps the chains' positions to their log-densities, of shape (chains,).
            initial: Where the chains start.
            warmup: The steps in which the kernel tunes itself.
            constraints: As for `sample`.
        """
        position = checked_copy(initial)
        target = Target(log_prob, position, constraints)
        refuse_chains(~target.is_inside(position), "outside their constraints, or at NaN or infinity")
        values = first_values(target, position)
        refuse_chains(values == -math.inf, "where the density is 0, infinite or NaN")
        state = State(target, position, values, check_count("warmup", warmup, 0))
        return replace(state, tuning=self.start_tuning(state))

    def _start(self, log_prob: LogProb, initial: Position, warmup: int, constraints: Any, batched: bool) -> State:
        """`init`, for a density that may be written for one point."""
        if not batched and callable(log_prob):
            log_prob = batch(log_prob, checked_copy(initial))
        return self.init(log_prob, initial, warmup=warmup, constraints=constraints)

    def start_tuning(self, state: State) -> Tuning:
        """Return the first `tuning` of `state`. This is also the place to refuse a state that cannot be moved."""
        return {}

    @abstractmethod
    def step(self, state: State) -> tuple[State, Info]:
        """Move every chain of `state` once, and return the new state with a report."""

    def _free_parts(self, state: State) -> set[str]:
        """The names of the parts that are moved in free coordinates."""
        return set(parts(state.position)) if self._moves_freely else set()

    def _step_levels(self, levels: Sequence[State]) -> list[tuple[State, Info]]:
        """Step states of one density that differ in `beta` and `tuning`. A kernel may do so in one batch."""
        return [self.step(level) for level in levels]

    def _fit_to_population(self, state: State) -> Tuning:
        """The tuning for chains that are already a sample of the target, as the particles of `smc` are."""
        return state.tuning

    def _take_chains(self, tuning: Tuning, sources: Tensor) -> Tuning:
        """The tuning after each chain has been moved to where the chain `sources[chain]` was."""
        return tuning

    def _for_likelihood_power(self, beta: float) -> "Kernel":
        """This kernel for the stage of `smc` whose likelihood has the power `beta`."""
        return self

    def _launch_key(self, state: State) -> Hashable:
        """What tells apart the steps after warm-up that launch different work, or None if no graph can hold a step."""
        is_built_in = type(self).step.__module__.startswith("torchstoch.")
        return self._launches(state) if is_built_in else None

    def _launches(self, state: State) -> Hashable:
        """`_launch_key`, for a kernel whose step no user has overridden."""
        return None

    def _problems(self, state: State) -> list[str]:
        """What the kernel alone can see to be wrong with a finished run, each with its remedy."""
        return []


def check_kernel(kernel: Any) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise ValueError(f"kernel must be a kernel such as mcmc.HMC(), with its brackets, got {kernel!r}")
    return kernel


def refuse_chains(mask: Tensor, place: str, name: str = "initial", remedy: str = "start them elsewhere") -> None:
    if has_values(mask) and mask.any():
        raise ValueError(f"{name} starts {name_chains(mask)} {place}; {remedy}")


def in_dtype_of(old: Tensor, drawn: Tensor, state: State) -> Tensor:
    """A user's draw as part of the state. Only the first step is checked, so that a GPU never waits again."""
    may_be_cut = state.step == 0 and drawn.is_floating_point() and not old.is_floating_point() and has_values(drawn)
    if may_be_cut and (drawn != drawn.round()).any():
        raise ValueError(f"initial has {old.dtype} where the draws are not whole numbers; convert it with .float()")
    return drawn.to(old.dtype)


def accept(log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    """Return which chains move, and with what probability. NaN and −∞ never do, as the log of 1 − u is finite."""
    log_ratio = log_ratio.to(torch.promote_types(log_ratio.dtype, torch.float32))
    moves = torch.rand_like(log_ratio).neg_().log1p_() <= log_ratio
    return moves, log_ratio.clamp(max=0).exp_().nan_to_num_(0)
