"""The scales on which real columns are modelled, so that each is near enough to a mixture of normals with one sd."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]

_LEAST_ROWS = 20
_MOST_ROWS = 20_000  # Evenly spaced ones choose the width.
_NARROW = 1e-3  # An sd below this fraction of the values would lose its digits in float32.
_MOST_SKEWNESS = 1.0
_MOST_KURTOSIS = 6.0
_LEAST_GAIN = 0.1  # Nats a row, under a normal law. A lognormal column has it from an sd of 0.37 in the logarithm.
_WIDTH_QUANTILES = (0, 0.01, 0.05, 0.15, 0.3, 0.5, 0.75, 0.9)
_PILE_ROWS = 5
_PILE_SHARE = 0.01
_PILE_RATIO = 3  # To the rows at the next value, so that the zeros of an ordinary count are no pile.


@dataclass(frozen=True)
class Scale:
    """A rising map from a column's values to the numbers that its unit holds.

    Attributes:
        origin: It is subtracted first.
        width: If given, x becomes asinh(x / width), which is a logarithm for large x and takes 0 and negative x too.
        floor: A least value on which many rows pile up, as on 0 for money spent.
        ceiling: The like at the top.
        floor_step: How far the rows at the floor are moved out, to the middle of the tail that it cuts off. A normal
            law around the floor itself would put only half of them back on it.
        ceiling_step: The like at the top.
    """

    origin: float = 0.0
    width: float | None = None
    floor: float = -math.inf
    ceiling: float = math.inf
    floor_step: float = 0.0
    ceiling_step: float = 0.0

    @property
    def is_linear(self) -> bool:
        return self == Scale(self.origin)

    def forward(self, values: Numbers) -> Numbers:
        moved = values - self.origin
        moved = moved if self.width is None else np.arcsinh(moved / self.width)
        return moved - self.floor_step * (values <= self.floor) + self.ceiling_step * (values >= self.ceiling)

    def backward(self, numbers: Numbers) -> Numbers:
        moved = numbers if self.width is None else self.width * np.sinh(numbers)
        return (moved + self.origin).clip(self.floor, self.ceiling)

    def log_slope(self, numbers: Numbers) -> Numbers:
        """Return what turns a log-density of the unit's `numbers` into one of the column's values."""
        if self.width is None:
            return np.zeros_like(numbers)
        return -np.log(np.hypot(self.backward(numbers) - self.origin, self.width))


def choose_scale(values: Numbers, has_zero: bool = True) -> Scale | None:
    """Return the scale for a column's known `values`, or None if they can stay. Unless it `has_zero`, it is linear."""
    middle = float(np.median(values))
    scale = Scale(middle if not has_zero or 0 < values.std() < _NARROW * abs(middle) else 0.0)
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) >= _LEAST_ROWS:
        least = max(_PILE_ROWS, _PILE_SHARE * len(values))
        is_piled = counts[[0, -1]] >= np.maximum(least, _PILE_RATIO * counts[[1, -2]])
        floor, ceiling = np.where(is_piled, distinct[[0, -1]], [-math.inf, math.inf]).tolist()
        inner = np.sort(values[(values > floor) & (values < ceiling)])
        if has_zero:
            scale = replace(scale, width=_width(inner - scale.origin))
        if is_piled.any():
            below, above = (is_piled * counts[[0, -1]] / len(values)).tolist()
            sd = float(scale.forward(inner).std()) / _truncated_sd(below, above)
            scale = Scale(scale.origin, scale.width, floor, ceiling, sd * _tail_depth(below), sd * _tail_depth(above))
    return None if scale == Scale() else scale


def _width(values: Numbers) -> float | None:
    """Return the width that makes long-tailed `values` likeliest under a normal law, if that gains enough."""
    scores = (values - values.mean()) / values.std()
    if abs(np.mean(scores**3)) < _MOST_SKEWNESS and np.mean(scores**4) < _MOST_KURTOSIS:
        return None
    values = values[values != 0]  # At 0 the density would grow without limit as the width shrinks.
    values = values[:: 1 + len(values) // _MOST_ROWS]

    def loss(width: float) -> float:
        return math.log(np.arcsinh(values / width).std()) + float(np.log(np.hypot(values, width)).mean())

    best = min(np.quantile(abs(values), _WIDTH_QUANTILES).tolist(), key=loss)
    return best if loss(best) < math.log(values.std()) - _LEAST_GAIN else None


def _tail_depth(share: float) -> float:
    """Return how far the mean of a standard normal's tail, which has this `share` of the mass, is beyond its edge."""
    if share == 0:
        return 0.0
    edge = NormalDist().inv_cdf(share)
    return NormalDist().pdf(edge) / share + edge


def _truncated_sd(below: float, above: float) -> float:
    """Return the sd of a standard normal without tails of these shares."""
    levels = below + (1 - below - above) * (np.arange(200) + 0.5) / 200
    return float(np.std([NormalDist().inv_cdf(level) for level in levels]))
