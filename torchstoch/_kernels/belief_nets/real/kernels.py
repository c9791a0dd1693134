"""Kernels for a weight in its own layout, of shape (outputs, inputs)."""

import numpy as np
from numpy.typing import NDArray

from ...simd.lanes import WIDTH, full, inverse_sqrt, load_up_to, store_up_to, total
from ...simd.team import Team, share, teamed
from ..interface import Step

Floats = NDArray[np.float32]
_LEAST_SQUARE = 1e-30  # `inverse_sqrt` takes no subnormal numbers.


@teamed
def descend(
    team: Team, weight: Floats, squares: Floats, gradient: Floats, left: Floats, right: Floats, step: Step
) -> None:
    """Step along `gradient` − leftᵀ right, a correction of rank two, and overwrite `gradient` with the fall."""
    least_square = max(step.eps * step.eps, _LEAST_SQUARE)
    for output in share(team, len(weight)):
        for at in range(0, weight.shape[1], WIDTH):
            index = (output, at)
            count = weight.shape[1] - at
            old = load_up_to(weight, index, count)
            slope = load_up_to(gradient, index, count) + step.weight_decay * old
            for term in range(2):
                slope -= left[term, output] * load_up_to(right, (term, at), count)
            square = load_up_to(squares, index, count)
            square += step.square_weight * (slope * slope + least_square - square)
            fall = step.lr * slope * inverse_sqrt(square)
            store_up_to(squares, index, count, square)
            store_up_to(gradient, index, count, fall)
            store_up_to(weight, index, count, old - fall)


@teamed
def stir(
    team: Team, weight: Floats, bias: Floats, picks: NDArray[np.int64], noise: Floats, hidden: Floats, fields: Floats
) -> None:
    """Do as `GaussianUnits.stir` does, in place, and keep the visible `fields` of each chain up to date.

    `picks` and their logistic `noise` have shape (flips, chains).
    """
    width = weight.shape[1]
    for chain in share(team, len(hidden)):
        for flip in range(len(picks)):
            unit = picks[flip, chain]
            to_halfway = 0.5 - hidden[chain, unit]
            pull = full(0)
            for at in range(0, width, WIDTH):
                row = load_up_to(weight, (unit, at), width - at)
                pull += row * (load_up_to(fields, (chain, at), width - at) + to_halfway * row)
            change = (bias[unit] + total(pull) + noise[flip, chain] > 0) - hidden[chain, unit]
            hidden[chain, unit] += change
            for at in range(0, width if change else 0, WIDTH):
                row = load_up_to(weight, (unit, at), width - at)
                store_up_to(fields, (chain, at), width - at, load_up_to(fields, (chain, at), width - at) + change * row)
