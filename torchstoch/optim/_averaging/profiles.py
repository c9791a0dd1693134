"""Power-law averages as functions of time, and how to mix some into another (Karras et al. 2024, appendix C)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._scalars import Scalar

_AGE_PENALTY = 10


class Profile(NamedTuple):
    """An average in which the first k of all `iterates` together have the weight (k / iterates) ** (1 / length)."""

    iterates: float
    length: float


def newest_fraction(count: Scalar, power: Scalar) -> Scalar:
    """Return the weight of the last of `count` iterates, in the average whose length is 1 / `power`."""
    return 1 - (1 - count**-1) ** power


def mixture(kept: Sequence[Profile], wanted: Profile, rounding: float) -> tuple[list[float], float]:
    """Return the coefficients with which the kept averages best imitate the wanted one, and the relative error.

    They minimise the squared difference between the weights that the two give to each moment. They sum to 1, so that
    a constant is averaged exactly. A penalty keeps the mean age of the iterates right, which is what a drift shows.
    Profiles can be nearly alike, and large coefficients would magnify the averages' relative `rounding`, so that is the
    weight of a ridge.
    """
    if wanted in kept:
        position = kept.index(wanted)
        return [float(at == position) for at in range(len(kept))], 0.0
    ends = np.array([profile.iterates / wanted.iterates for profile in (*kept, wanted)])
    powers = np.array([1 / profile.length for profile in (*kept, wanted)])
    products = _inner_products(ends, powers)
    # Since the coefficients sum to 1, the error is the same mixture of the differences from the wanted profile.
    differences = (products[:-1, :-1] - products[:-1, -1:] - products[-1:, :-1]) / products[-1, -1] + 1
    ages = 1 - ends * powers / (powers + 1)
    age_errors = ages[:-1] / ages[-1] - 1
    cost = differences + _AGE_PENALTY * np.outer(age_errors, age_errors) + rounding * np.eye(len(kept))
    coefficients = np.linalg.solve(cost, np.ones(len(kept)))
    coefficients /= coefficients.sum()
    return coefficients.tolist(), float(np.sqrt(max(0, coefficients @ differences @ coefficients)))


def _inner_products(ends: NDArray[np.float64], powers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the integral of the product of each pair of densities p t ** (p − 1) / end ** p on [0, end]."""
    overlap = np.minimum.outer(ends, ends)
    mass_within = (overlap / ends[:, None]) ** powers[:, None]
    return np.outer(powers, powers) / (np.add.outer(powers, powers) - 1) / overlap * mass_within * mass_within.T
