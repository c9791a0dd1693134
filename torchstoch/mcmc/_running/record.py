"""What a run remembers of its steps: the draws if they are wanted, and sums that take constant memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..._precision import precise
from .._adaptation.windows import Moments, add_rows
from .._core.angles import mean_resultants, turn_centers, unwrapped
from .._core.kernel import Info, State, statistics_of
from .._core.positions import Position, apply, choose, flatten, parts
from .diagnostics import FEWEST_DRAWS, rhat_from

_MOST_STREAMED = 1024  # Coordinates for which a covariance matrix is kept when the draws are not.
_RECENCY = 4  # In the resultants, the first fraction f of warm-up counts for f to this power.
_STATISTICS_BYTES = 32  # For each draw of each chain, at most.


@dataclass
class Record:
    """The memory of a run. Tensors have the chains as their first dimension.

    Attributes:
        best: Each chain's kept draw with the highest log-density.
        best_log_prob: Those log-densities.
        acceptance: The sum over the steps after warm-up of the probability of accepting the move.
        divergences: The number of those steps that diverged.
        chain_means: The mean of the kept draws, of shape (chains, coordinates), in float64.
        chain_spreads: Their sum of centered squares, likewise.
        kept: The `position`, `log_prob`, `diverged` and `statistics` of each draw, or None if they are not wanted.
            Tensors have the shape (chains, room, ...), and the first `count` draws are filled.
        pooled: The moments of all chains together, if the draws are not kept.
        earlier: `count`, `chain_means` and `chain_spreads` as they stood at the last two powers of two.
        count: The number of kept draws.
        steps: The number of steps after warm-up.
        restarts: How often warm-up moved a chain.
        doubtful_restarts: How often the mode that it left might have mattered.
        gradients: The leapfrog steps of each chain after warm-up, or 0 if there were none.
        warmup_gradients: Those during warm-up.
        resultants: The mean cosine and sine of each circular part, late in warm-up. They choose the turn in which its
            moments are taken.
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
    gradients: Tensor | int = 0
    warmup_gradients: Tensor | int = 0
    resultants: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def start(cls, state: State, keep_draws: bool) -> "Record":
        zeros = torch.zeros_like(state.log_prob)
        sums = torch.zeros_like(precise(flatten(state.position)))
        draw = {"position": state.position, "log_prob": state.log_prob, "diverged": zeros.bool(), "statistics": {}}
        return cls(
            best=state.position,
            best_log_prob=state.log_prob - math.inf,
            acceptance=precise(zeros),
            divergences=zeros.long(),
            chain_means=sums,
            chain_spreads=sums,
            kept=_each(lambda value: value[:, None][:, :0], draw) if keep_draws else None,
        )

    def with_room(self, draws: int) -> "Record":
        """A copy that can keep `draws` in all."""

        def grown(value: Tensor) -> Tensor:
            room = value.new_empty(len(value), draws, *value.shape[2:])
            room[:, : self.count] = value[:, : self.count]
            return room

        return replace(self, kept=None if self.kept is None else _each(grown, self.kept))

    def bytes_for(self, draws: int) -> int:
        """The memory that so many draws of each chain would take."""
        if self.kept is None:
            return 0
        positions = sum(value.nbytes for value in parts(self.best).values())
        return draws * (positions + self.best_log_prob.nbytes + _STATISTICS_BYTES * len(self.acceptance))

    def unwrapped(self, position: Position) -> Position:
        """`position`, or draws of it, as its moments are taken."""
        return unwrapped(position, turn_centers(self.resultants)) if self.resultants else position

    def add_warmup_step(self, state: State, info: Info) -> None:
        rate = _RECENCY / (state.step + _RECENCY - 1)
        latest = mean_resultants(state.position, state.target.constraints)
        self.resultants = {name: self.resultants.get(name, each).lerp(each, rate) for name, each in latest.items()}
        if "n_steps" in statistics_of(info):
            self.warmup_gradients = self.warmup_gradients + statistics_of(info)["n_steps"].long()

    def add_step(self, info: Info) -> None:
        self.steps += 1
        self.acceptance = self.acceptance + precise(info.acceptance)
        if info.diverged is not None:
            self.divergences = self.divergences + info.diverged
        if "n_steps" in statistics_of(info):
            self.gradients = self.gradients + statistics_of(info)["n_steps"].long()

    def add_draw(self, state: State, info: Info) -> None:
        rows = flatten(apply(precise, self.unwrapped(state.position)))
        if self.kept is not None:
            self._keep(self.kept, state, info)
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

    def _keep(self, kept: dict[str, Any], state: State, info: Info) -> None:
        for name, value in parts(state.position).items():
            parts(kept["position"])[name][:, self.count] = value
        kept["log_prob"][:, self.count] = state.log_prob
        if info.diverged is None:
            kept["diverged"][:, self.count].zero_()
        else:
            kept["diverged"][:, self.count] = info.diverged
        if statistics := statistics_of(info):
            for name, value in {"acceptance_rate": info.acceptance, **statistics}.items():
                if name not in kept["statistics"]:  # Draws from a checkpoint that lacked it are marked as unknown.
                    unknown = math.nan if value.is_floating_point() else 0
                    kept["statistics"][name] = value.new_full(kept["log_prob"].shape, unknown)
                kept["statistics"][name][:, self.count] = value

    def variance(self) -> Tensor:
        """The variance of each coordinate over all kept draws."""
        between = self.count * (self.chain_means - self.chain_means.mean(0)).square().sum(0)
        return (self.chain_spreads.sum(0) + between) / (self.count * len(self.chain_means) - 1)

    def covariance(self) -> Tensor:
        """The covariance of all kept draws, of shape (coordinates, coordinates)."""
        pooled = self.pooled
        if self.kept is not None:
            for index in range(self.count):
                draw = self.unwrapped(apply(lambda value, at=index: value[:, at], self.kept["position"]))
                pooled = add_rows(pooled, flatten(apply(precise, draw)), dense=True)
        if not pooled:
            raise ValueError(f"keep_draws=False keeps a covariance of at most {_MOST_STREAMED} coordinates; use std()")
        return pooled["spread"] / (pooled["count"] - 1)

    def split_rhat(self) -> Tensor:
        """R-hat without the draws. Cutting each chain near its middle shows a drift that all chains share."""
        if self.count < 2 * FEWEST_DRAWS or not self.earlier:
            return self.chain_means[0] * math.nan
        early, means, spreads = min(self.earlier, key=lambda moments: abs(2 * moments[0] - self.count))
        late = self.count - early
        late_means = means + (self.chain_means - means) * (self.count / late)
        late_spreads = self.chain_spreads - spreads - (late_means - means).square() * (early * late / self.count)
        variances = torch.cat([spreads / (early - 1), late_spreads.clamp(min=0) / (late - 1)])
        return rhat_from(torch.cat([means, late_means]).T, variances.T, self.count // 2)

    def unchanged(self) -> dict[str, Tensor]:
        """For each part, whether each of its coordinates kept one value in all draws of all chains."""
        is_still = (self.chain_spreads == 0).all(0) & (self.chain_means == self.chain_means[0]).all(0)
        values = parts(self.best)
        return dict(zip(values, is_still.split([value[0].numel() for value in values.values()]), strict=True))

    def frozen(self) -> Tensor:
        """Whether each coordinate kept one value where that is suspect: bits and matrices often have constants."""
        masks = []
        for value, is_still in zip(parts(self.best).values(), self.unchanged().values(), strict=True):
            is_suspect = value.is_floating_point() and bool(is_still.all() or (value.ndim <= 2 and value.frac().any()))
            masks.append(is_still & is_suspect)
        return torch.cat(masks)

    def stuck_chains(self) -> Tensor:
        """Whether each chain never moved. Among many short or discrete chains a few do so by chance, and pass."""
        is_still = (self.chain_spreads == 0).all(1)
        chance_of_a_rejection = 1 - float(self.acceptance.mean()) / self.steps
        is_discrete = all(
            not value.is_floating_point() or (value == value.round()).all() for value in parts(self.best).values()
        )
        by_chance = len(is_still) * chance_of_a_rejection ** (self.steps / 4) > 0.01 or is_discrete
        return is_still & (self.count > 1) & (is_still.all() | (not by_chance))


def _each(function: Callable[[Tensor], Tensor], table: dict[str, Any]) -> dict[str, Any]:
    return {name: apply(function, value) for name, value in table.items()}
