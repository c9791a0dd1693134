"""The user's density, guarded: it never sees a point out of bounds, and its NaNs and errors become rejections."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint

from ..._seeds import private_rng
from .constraints import satisfies
from .positions import Position, apply, choose, concatenate, first, like, parts, per_chain, take

LogProb = Callable[[Position], Tensor]

NUMERICAL_ERRORS = (ValueError, RuntimeError, ArithmeticError)
"""What a density raises at a point that is too far out: failed validation, factorization or arithmetic."""


class Faults:
    """A count of the points that gave NaN, +∞ or an error, with one of them. Counting never makes a GPU wait.

    Attributes:
        count: The number of such points.
        point: The last of them, as a position of one chain.
        error: The first line of the last error that the density raised, if it raised any.
    """

    def __init__(self) -> None:
        self.count: Tensor | int = 0
        self.point: Position = None
        self.error: str | None = None

    def record(self, mask: Tensor, position: Position) -> None:
        if mask.is_cpu and not mask.any():
            return
        point = apply(lambda value: value.detach().index_select(0, mask.byte().argmax(0, keepdim=True)), position)
        self.point = point if self.point is None else choose(mask.any()[None], point, self.point)
        self.count = self.count + mask.sum()


class Target:
    """A log-density with its constraints: one for a tensor state, or one for each of some names of a dict state.

    Attributes:
        name: That of the user's argument, for messages.
        any_count: Whether `log_prob` takes any number of chains, or None until that has been tried.
        space_parts: What `Space` has worked out about the constraints, if it has.
        dtype: That of the values that `log_prob` last gave.
        tails: The `Tails` that free coordinates follow past the edges of bounds, if there are any.
        centers: For the angles of each circular part, the middle of the turn in which their free coordinates start.
        compiled: What kernels have compiled for this density, or None if it changes too often to compile.
    """

    dtype: torch.dtype
    compiled: dict[Any, Any] | None = None
    space_parts: list[Any] | None = None
    tails: Any = None
    centers: Mapping[str, Tensor] = MappingProxyType({})
    name = "log_prob"
    any_count: bool | None = None

    def __init__(self, log_prob: LogProb, position: Position, constraints: Any = None, name: str = "log_prob") -> None:
        if not callable(log_prob):
            raise ValueError(f"{name} must be a function of the chains' positions, got {type(log_prob).__name__}")
        self.log_prob = log_prob
        self.name = name
        self.faults = Faults()
        self.compiled = {}
        self.constraints: Mapping[str, Constraint] = {} if constraints is None else parts(constraints)
        are_constraints = all(isinstance(each, Constraint) for each in self.constraints.values())
        if not (are_constraints and self.constraints.keys() <= parts(position).keys()):
            wanted = f"a dict from some of {list(position)} to " if isinstance(position, Mapping) else ""
            raise ValueError(f"constraints must be {wanted}one of torch.distributions.constraints, got {constraints!r}")

    def record_faults(self, mask: Tensor, position: Position) -> None:
        self.faults.record(mask, position)

    def is_inside(self, position: Position) -> Tensor:
        """Whether each chain is finite and meets its constraints, of shape (chains,)."""
        values = parts(apply(Tensor.detach, position))
        checks = [per_chain(value).isfinite().all(1) for value in values.values()]
        checks += [per_chain(satisfies(each, values[name])).all(1) for name, each in self.constraints.items()]
        return checks[0] if len(checks) == 1 else torch.stack(checks).all(0)

    def __call__(self, position: Position, fallback: Position, must_be_possible: bool = False) -> Tensor:
        """The log-density of each chain, in at least float32, and −∞ where it is out of bounds, NaN or raises.

        Args:
            position: The points to evaluate.
            fallback: Points known to be sound, which `log_prob` is given in place of those that are not.
            must_be_possible: Whether −∞ counts as a fault too.
        """
        inside = None if self._is_surely_inside(position) else self.is_inside(position)
        safe = position if inside is None else choose(inside, position, fallback)
        raised = None
        try:
            values = self.evaluate(safe)
        except NUMERICAL_ERRORS as error:
            if position is fallback or isinstance(error, torch.OutOfMemoryError):
                raise
            raised = self._chains_that_raise(safe, fallback)
            if not raised.any():  # The points are not to blame.
                raise
            self.faults.error = first_line(error)
            values = self.evaluate(choose(raised, fallback, safe)).masked_fill(raised, math.nan)
        if inside is None and is_surely_finite(values):
            return values
        is_sound = values < math.inf
        values = values.where(is_sound if inside is None else is_sound & inside, -math.inf)
        self.record_faults(values == -math.inf if must_be_possible else ~is_sound, position)
        return values

    def evaluate(self, position: Position) -> Tensor:
        """What `log_prob` gives at `position`, in at least float32. Only its shape is checked."""
        values = self.log_prob(like(position, parts(position)))
        chains = first(position).shape[0]
        if not isinstance(values, Tensor) or values.shape != (chains,):
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(
                f"{self.name} must return one value a chain, of shape ({chains},), but gave {found}; if it is written "
                "for one point, pass batched=False, and otherwise sum over the other dimensions"
            )
        self.dtype = values.dtype if values.is_floating_point() else torch.float64
        is_precise = values.dtype in (torch.float32, torch.float64)
        return values if is_precise else values.to(torch.promote_types(values.dtype, torch.float32))

    def takes_any_count(self, sound: Position) -> bool:
        """Whether `log_prob` works for a number of chains other than that of `sound`, at which it is known to."""
        if self.any_count is None:
            longer = concatenate([take(sound, slice(1)), sound])
            try:
                with torch.no_grad(), private_rng(0, first(sound).device):
                    self.is_inside(longer)
                    self.any_count = torch.allclose(self.evaluate(longer)[1:], self.evaluate(sound), 1e-4, 1e-3)
            except Exception:  # A density with the number of chains written into it can fail in any way.
                self.any_count = False
        return self.any_count

    def _is_surely_inside(self, position: Position) -> bool:
        """A quick test of all chains at once. It is always false on a GPU, which would have to wait for it."""
        values = parts(position)
        return all(map(is_surely_finite, values.values())) and all(
            satisfies(constraint, values[name]).all() for name, constraint in self.constraints.items()
        )

    def _chains_that_raise(self, position: Position, fallback: Position) -> Tensor:
        """Find them by bisection. If `log_prob` raises at `fallback` too, the fault is its own, and it propagates."""
        chains = len(first(position))
        raised = torch.zeros(chains, dtype=torch.bool, device=first(position).device)
        self.evaluate(choose(raised, position, fallback))
        can_cut = self.takes_any_count(fallback)
        suspects = [range(chains)]
        while suspects:
            group = suspects.pop()
            rows = slice(group.start, group.stop)
            members = torch.zeros_like(raised)
            members[rows] = True
            try:
                self.evaluate(take(position, rows) if can_cut else choose(members, position, fallback))
            except NUMERICAL_ERRORS:
                if len(group) == 1:
                    raised |= members
                else:
                    suspects += [group[: len(group) // 2], group[len(group) // 2 :]]
        return raised


def first_line(error: Exception) -> str:
    """Enough of `error` to quote in a warning."""
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:200]}"


@contextmanager
def without_validation() -> Iterator[None]:
    """The checks of `torch.distributions` branch on values, which neither `vmap`, a trace nor a graph can hold."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def is_surely_finite(values: Tensor) -> bool:
    """Whether `values` lie on the CPU, where it is cheap to ask, and have a finite sum, as only finite terms do."""
    return values.is_cpu and math.isfinite(values.detach().sum())
