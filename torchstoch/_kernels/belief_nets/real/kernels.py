"""The collapsed Gibbs move of an RBM with Gaussian units."""

import numpy as np
from numpy.typing import NDArray

from ...simd.lanes import WIDTH, full, load_up_to, store_up_to, total
from ...simd.team import Team, share, teamed

Floats = NDArray[np.float32]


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
