"""The user's density, guarded: it never sees a point out of bounds, and its NaNs become rejections."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from ._positions import Position, apply, choose, first, like, parts, per_chain

LogProb = Callable[[Position], Tensor]


class Faults:
    """How many points gave NaN or +∞, and one of them. Keeping count never makes a GPU wait."""

    def __init__(self) -> None:
        self.count: Tensor | int = 0
        self.point: Position = None

    def record(self, mask: Tensor, position: Position) -> None:
        if mask.is_cpu and not mask.any():
            return
        point = apply(lambda value: value.detach().index_select(0, mask.byte().argmax(0, keepdim=True)), position)
        self.point = point if self.point is None else choose(mask.any()[None], point, self.point)
        self.count = self.count + mask.sum()


class Target:
    """`constraints` has one for a tensor state, or one for each of some names of a dict state."""

    dtype: torch.dtype  # Of the values that `log_prob` last gave.

    def __init__(self, log_prob: LogProb, position: Position, constraints: Any = None) -> None:
        if not callable(log_prob):
            raise ValueError(f"log_prob must be a function of the chains' positions, got {type(log_prob).__name__}")
        self.log_prob = log_prob
        self.faults = Faults()
        self.constraints: Mapping[str, Constraint] = {} if constraints is None else parts(constraints)
        are_constraints = all(isinstance(each, Constraint) for each in self.constraints.values())
        if not (are_constraints and self.constraints.keys() <= parts(position).keys()):
            wanted = f"a dict from some of {list(position)} to " if isinstance(position, Mapping) else ""
            raise ValueError(f"constraints must be {wanted}one of torch.distributions.constraints, got {constraints!r}")

    def record_faults(self, mask: Tensor, position: Position) -> None:
        self.faults.record(mask, position)

    def is_inside(self, position: Position) -> Tensor:
        values = parts(position)
        # A sum is finite only if its terms are.
        checks = [per_chain(value.detach()).mul(0).sum(1) == 0 for value in values.values()]
        checks += [per_chain(each.check(values[name].detach())).all(1) for name, each in self.constraints.items()]
        return checks[0] if len(checks) == 1 else torch.stack(checks).all(0)

    def __call__(self, position: Position, fallback: Position, must_be_possible: bool = False) -> Tensor:
        """The log-density in at least float32, and −∞ out of bounds, where `fallback` is evaluated in its place."""
        inside = self.is_inside(position)
        safe = position if inside.is_cpu and inside.all() else choose(inside, position, fallback)
        values = self.log_prob(like(safe, parts(safe)))
        if not isinstance(values, Tensor) or values.shape != inside.shape:
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(
                f"log_prob must return one value a chain, of shape ({len(first(position))},), but gave {found}; "
                "sum over the other dimensions"
            )
        is_sound = values < math.inf
        self.dtype = values.dtype if values.is_floating_point() else torch.float64
        values = values.to(torch.promote_types(values.dtype, torch.float32)).where(inside & is_sound, -math.inf)
        self.record_faults(values == -math.inf if must_be_possible else ~is_sound, position)
        return values
