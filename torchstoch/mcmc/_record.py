"""What a run remembers of its steps: the draws if they are wanted, and sums that take constant memory."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ._diagnostics import FEWEST_DRAWS, rhat_from
from ._kernel import Info, State
from ._positions import Position, apply, choose, flatten, parts
from ._tuning import Moments, add_rows

_MOST_STREAMED = 1024  # Coordinates for which a covariance matrix is kept when the draws are not.


@dataclass
class Record:
    """Per chain: `chain_means` and `chain_spreads` are the moments of the kept draws, in float64.

    `earlier` has the count and those moments as they stood at the last two counts that were powers of two.
    """

    best: Position
    best_log_prob: Tensor
    acceptance: Tensor
    divergences: Tensor
    chain_means: Tensor
    chain_spreads: Tensor
    kept: dict[str, Any] | None
    pooled: Moments = field(default_factory=dict)
    earlier: list[tuple[int, Tensor, Tensor]] = field(default_factory=list)
    count: int = 0
    steps: int = 0
    restarts: int = 0
    doubtful_restarts: int = 0

    @classmethod
    def start(cls, state: State, keep_draws: bool) -> "Record":
        zeros = torch.zeros_like(state.log_prob, dtype=torch.float64)
        flags = torch.zeros_like(state.log_prob, dtype=torch.bool)
        sums = torch.zeros_like(flatten(state.position), dtype=torch.float64)
        kept = {"position": state.position, "log_prob": state.log_prob, "diverged": flags}
        empty = _each(lambda value: value[:, None][:, :0], kept) if keep_draws else None
        return cls(state.position, state.log_prob - math.inf, zeros, zeros.long(), sums, sums, empty)

    def with_room(self, draws: int) -> "Record":
        """A copy that can keep `draws` in all."""

        def grown(value: Tensor) -> Tensor:
            room = value.new_empty(len(value), draws, *value.shape[2:])
            room[:, : self.count] = value[:, : self.count]
            return room

        return replace(self, kept=None if self.kept is None else _each(grown, self.kept))

    def bytes_for(self, draws: int) -> int:
        values = [] if self.kept is None else [*parts(self.best).values(), self.best_log_prob]
        return draws * sum(value.nbytes for value in values)

    def add_step(self, info: Info) -> None:
        self.steps = self.steps + 1
        self.acceptance = self.acceptance + info.acceptance
        if info.diverged is not None:
            self.divergences = self.divergences + info.diverged

    def add_draw(self, state: State, info: Info) -> None:
        rows = flatten(apply(Tensor.double, state.position))
        if self.kept is not None:
            diverged = False if info.diverged is None else info.diverged
            new = {"position": state.position, "log_prob": state.log_prob, "diverged": diverged}
            _each(lambda room, value: room.__setitem__((slice(None), self.count), value), self.kept, new)
        elif rows.shape[1] <= _MOST_STREAMED:
            self.pooled = add_rows(self.pooled, rows, dense=True)
        self.count += 1
        gaps = rows - self.chain_means
        self.chain_means = self.chain_means.add(gaps, alpha=1 / self.count)
        self.chain_spreads = self.chain_spreads.addcmul(gaps, gaps, value=1 - 1 / self.count)
        if self.kept is None and self.count.bit_count() == 1:
            self.earlier = [*self.earlier[-1:], (self.count, self.chain_means, self.chain_spreads)]
        self.best = choose(state.log_prob > self.best_log_prob, state.position, self.best)
        self.best_log_prob = self.best_log_prob.maximum(state.log_prob)

    def variance(self) -> Tensor:
        between = self.count * (self.chain_means - self.chain_means.mean(0)).square().sum(0)
        return (self.chain_spreads.sum(0) + between) / (self.count * len(self.chain_means) - 1)

    def covariance(self) -> Tensor:
        pooled = self.pooled
        if self.kept is not None:
            for index in range(self.count):
                pooled = add_rows(
                    pooled, flatten(apply(lambda value, at=index: value[:, at].double(), self.kept["position"])), True
                )
        if not pooled:
            raise ValueError(f"keep_draws=False keeps a covariance of at most {_MOST_STREAMED} coordinates; use std()")
        return pooled["spread"] / (pooled["count"] - 1)

    def split_rhat(self) -> Tensor:
        """Without the draws. Cutting each chain near its middle shows a drift that all chains share."""
        if self.count < 2 * FEWEST_DRAWS or not self.earlier:
            return self.chain_means[0] * math.nan
        early, means, spreads = min(self.earlier, key=lambda moments: abs(2 * moments[0] - self.count))
        late = self.count - early
        late_means = means + (self.chain_means - means) * (self.count / late)
        late_spreads = self.chain_spreads - spreads - (late_means - means).square() * (early * late / self.count)
        variances = torch.cat([spreads / (early - 1), late_spreads.clamp(min=0) / (late - 1)])
        return rhat_from(torch.cat([means, late_means]).T, variances.T, self.count // 2)

    def frozen(self) -> Tensor:
        """Coordinates that kept one value where that is suspect: bits and matrices often have constant entries."""
        values = list(parts(self.best).values())
        pieces = (self.variance() == 0).split([value[0].numel() for value in values])
        return torch.cat(
            [
                still & (value.is_floating_point() and (still.all() or (value.ndim <= 2 and value.frac().any())))
                for still, value in zip(pieces, values, strict=True)
            ]
        )

    def stuck_chains(self) -> Tensor:
        """Among many short or discrete chains a few stand still by chance; this tells apart those that do not."""
        is_still = (self.chain_spreads == 0).all(1)
        chance_of_a_rejection = 1 - float(self.acceptance.mean()) / self.steps
        is_discrete = all(
            not value.is_floating_point() or (value == value.round()).all() for value in parts(self.best).values()
        )
        by_chance = len(is_still) * chance_of_a_rejection ** (self.steps / 4) > 0.01 or is_discrete
        return is_still & (self.count > 1) & (is_still.all() | (not by_chance))


def _each(function: Any, table: dict[str, Any], *others: dict[str, Any]) -> dict[str, Any]:
    return {name: apply(function, value, *(other[name] for other in others)) for name, value in table.items()}
