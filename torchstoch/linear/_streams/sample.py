"""A weighted sample of a stream's rows, of bounded size, on which any model's objective can be estimated."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .._problems.moments import Moments
from .._problems.problem import Problem
from .._problems.scaling import ScaledDesign, Scaling

_MOST_ENTRIES = 2**22
_ENTRIES_A_ROW = 16  # What a row costs beside its values, when it is held and solved for.
_LEAST_ROWS = 500


def size_of(problem: Problem) -> int:
    """Return the memory that a problem's rows take, counted in entries."""
    return problem.design.stored + (_ENTRIES_A_ROW + problem.outputs) * problem.design.rows


def _gradient_norms(problem: Problem, coefficients: Tensor) -> Tensor:
    """Return the size of each row's weighted slope, scaled so that these have the same sum as the rows' weights."""
    slopes = coefficients.new_empty(problem.design.rows, problem.outputs)
    problem.sum_losses(coefficients, slopes=slopes)
    sizes = slopes.norm(dim=1)
    return (sizes / sizes.mean() * problem.mean_weight()).nan_to_num(0)


@dataclass(frozen=True)
class _Part:
    """Some rows, each with its importance and its key, which is a uniform draw over its importance."""

    problem: Problem
    importance: Tensor
    keys: Tensor

    def below(self, threshold: float) -> "_Part | None":
        rows = (self.keys <= threshold).nonzero()[:, 0]
        if len(rows) == len(self.keys):
            return self
        return _Part(self.problem.select(rows), self.importance[rows], self.keys[rows]) if len(rows) else None


class StreamSample:
    """Holds every row until it is full, and from then on those whose keys are below a falling `threshold`.

    A row is likelier to stay if it is heavy or far from the others, so that a rare large value, on which one weight
    depends, is not missed. So is one that the model gets wrong, for a good classifier's loss comes from few rows.
    """

    def __init__(self) -> None:
        self.parts: list[_Part] = []
        self.threshold = math.inf
        self.moments: Moments | None = None

    @property
    def is_whole(self) -> bool:
        return self.threshold == math.inf

    def add(self, chunk: Problem, moments: Moments, coefficients: Tensor, seed: int) -> None:
        """Offer it the rows of `chunk`, with their weights as given, and their `moments`.

        `coefficients` are the model so far.
        """
        importance = self._leverage(chunk, moments) * (chunk.row_weights + _gradient_norms(chunk, coefficients))
        draws = torch.from_numpy(1 - np.random.default_rng(seed).random(len(importance))).to(importance.device)
        self.parts += self._kept([_Part(chunk, importance, draws / importance)])
        size = sum(size_of(part.problem) for part in self.parts)
        if size > _MOST_ENTRIES and len(keys := torch.cat([part.keys for part in self.parts])) > 2 * _LEAST_ROWS:
            kept = max(int(len(keys) * min(0.7, _MOST_ENTRIES / size)), _LEAST_ROWS)
            self.threshold = min(float(keys.kthvalue(kept).values), torch.finfo(keys.dtype).max)
            self.parts = self._kept([self._joined()]) or self.parts[:1]

    def problem(self) -> Problem:
        """Return the problem whose objective estimates that of all the rows so far."""
        part = self._joined()
        sample = part.problem
        if not self.is_whole:
            chances = (self.threshold * part.importance).clamp(max=1)
            sample = replace(sample, sample_weight=(sample.row_weights / chances).nan_to_num(0))
        return sample.normalised(sample.mean_weight() or 1.0)

    def _leverage(self, chunk: Problem, moments: Moments) -> Tensor:
        """Return 1 plus each row's squared length in standard units, as a multiple of the mean."""
        self.moments = moments if self.moments is None else self.moments.merged(moments)
        scaling = Scaling.of(chunk, self.moments, rarity=0)
        lengths = replace(chunk, design=ScaledDesign(chunk.design, scaling)).squared_lengths
        return 1 + lengths / (scaling.mean_squared_length(self.moments) or 1.0)

    def _kept(self, parts: list[_Part]) -> list[_Part]:
        return [kept for part in parts if (kept := part.below(self.threshold)) is not None]

    def _joined(self) -> _Part:
        return _Part(
            Problem.joined([part.problem for part in self.parts]),
            torch.cat([part.importance for part in self.parts]),
            torch.cat([part.keys for part in self.parts]),
        )
