"""What a transition kernel is, and the accept test that most of them share."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import check_count, has_values
from ._positions import Position, checked_copy, name_chains
from ._target import LogProb, Target

Tuning = dict[str, Any]
"""Tensors and plain values, in dicts and lists, so that a checkpoint can hold them."""


@dataclass(frozen=True)
class State:
    """Everything that one step hands to the next. A step returns a new state and leaves the old one as it was.

    Attributes:
        position: In the user's own coordinates.
        log_prob: Of `position`, with neither temperature nor Jacobian.
        beta: The chains sample the density to this power.
        step: How many steps have been made. The kernel tunes itself while this is below `warmup`.
        tuning: The kernel's own settings.
        cache: What the kernel has worked out about `position`. Whoever else moves the chains empties it.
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
    """For each chain: the probability with which its move was accepted, and whether its trajectory diverged."""

    acceptance: Tensor
    diverged: Tensor | None = None


class Kernel(ABC):
    """A move that leaves the target invariant. It holds settings only, so one can serve many runs.

    Kernels draw from PyTorch's global generator, which `sample` and `anneal` replace with a private stream.
    """

    default_warmup = 1000
    restarts_stragglers = True

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if isinstance(value, Kernel | int | float | str)}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    @torch.no_grad()
    def init(self, log_prob: LogProb, initial: Position, *, warmup: int = 0, constraints: Any = None) -> State:
        """The state from which to step. The arguments are those of `sample`."""
        position = checked_copy(initial)
        target = Target(log_prob, position, constraints)
        refuse_chains(~target.is_inside(position), "outside their constraints, or at NaN or infinity")
        values = target(position, position)
        refuse_chains(values == -math.inf, "where the density is 0, infinite or NaN")
        state = State(target, position, values, check_count("warmup", warmup, 0))
        return replace(state, tuning=self.start_tuning(state))

    def start_tuning(self, state: State) -> Tuning:
        """The first `tuning`. This is also the place to refuse a state that the kernel cannot move."""
        return {}

    @abstractmethod
    def step(self, state: State) -> tuple[State, Info]:
        """Move every chain once."""


def check_kernel(kernel: Any) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise ValueError(f"kernel must be a kernel such as mcmc.HMC(), with its brackets, got {kernel!r}")
    return kernel


def refuse_chains(mask: Tensor, place: str) -> None:
    if has_values(mask) and mask.any():
        raise ValueError(f"initial starts {name_chains(mask)} {place}; start them elsewhere")


def in_dtype_of(old: Tensor, drawn: Tensor, state: State) -> Tensor:
    """A user's draw as part of the state. Only the first step is checked, so that a GPU never waits again."""
    may_be_cut = state.step == 0 and drawn.is_floating_point() and not old.is_floating_point() and has_values(drawn)
    if may_be_cut and (drawn != drawn.round()).any():
        raise ValueError(f"initial has {old.dtype} where the draws are not whole numbers; convert it with .float()")
    return drawn.to(old.dtype)


def accept(log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    """Which chains move, and with what probability. NaN and −∞ never do, as the log of 1 − u is finite."""
    log_ratio = log_ratio.to(torch.promote_types(log_ratio.dtype, torch.float32))
    return torch.rand_like(log_ratio).neg_().log1p_() <= log_ratio, log_ratio.clamp(max=0).exp_().nan_to_num_(0)
