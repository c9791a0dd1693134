"""The constraint that makes a categorical column an ordered one: its weights are smooth across its categories."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

Scores = tuple[float | None, ...]

KNOTS = 8


def check_scores(given: Any) -> Scores:
    """Return the place on the line of each category. A bare count stands for equally common ones."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, Iterable):
        return tuple(NormalDist().inv_cdf((code + 0.5) / given) for code in range(given))
    if not all(score is None or (isinstance(score, Real) and math.isfinite(score)) for score in given):
        raise ValueError(f"categories of an ordered column must be a count, or a number or None for each, got {given}")
    return tuple(None if score is None else float(score) for score in given)


def _projection(scores: Scores) -> Tensor:
    """Return the orthogonal projection onto the weights that are piecewise linear in the score, with even knots.

    A category whose score is None keeps a free weight.
    """
    projection = torch.eye(len(scores), dtype=torch.float64, device="cpu")
    codes = torch.tensor([code for code, score in enumerate(scores) if score is not None], device="cpu")
    places = projection.new_tensor([score for score in scores if score is not None])
    if len(places.unique()) > KNOTS:
        places = (places - places.min()) / (places.max() - places.min()) * (KNOTS - 1)
        hats = (1 - (places[:, None] - torch.arange(KNOTS, device="cpu")).abs()).clamp(min=0)
        projection[codes[:, None], codes] = hats @ torch.linalg.pinv(hats)
    return projection


class Smoother:
    """Projects the weights of all the ordered columns of a layer."""

    def __init__(self, scores_by_first_unit: Mapping[int, Scores]) -> None:
        self._scores = scores_by_first_unit
        self._projections: dict[int, Tensor] = {}

    def __call__(self, by_unit: Tensor) -> Tensor:
        result = by_unit.clone()
        for start, scores in self._scores.items():
            projection = self._projections[start] if start in self._projections else _projection(scores)
            self._projections[start] = projection = projection.to(by_unit)
            units = slice(start, start + len(scores))
            result[..., units] = by_unit[..., units] @ projection
        return result
