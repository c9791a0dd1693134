"""The scales on which models from version 0.1 hold their Gaussian columns. New models have ordered units instead."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]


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
