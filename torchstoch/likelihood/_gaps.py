"""Sums over the gaps of rows, which leave the likelihood of their known values."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend, States, row_sums
from .._units import BINARY, softplus
from ..nn import RBM
from ..nn._stack import DirectedPair, Samplers

CHAINS = 8
_MEAN_FIELD_STEPS = 10
_LEAST_STEPS = 20
_MOST_STEPS = 200
_FILLING_SWEEPS = 8


def annealed_log_weights(rbm: RBM, rows: Rows, picks: Tensor, backend: Backend, generator: torch.Generator) -> Tensor:
    """Return log-weights of shape (picks, CHAINS), whose mean weight estimates Σ exp(−F) over each row's gaps.

    AIS starts each row at its mean-field solution, where the hidden units see the gaps' means and not their states.
    """
    units = rbm._units.frozen(backend.cast)
    weight, hidden_bias, visible_bias = map(backend.cast, (rbm.weight, rbm.hidden_bias, rbm.visible_bias))
    repeated = picks.repeat_interleave(CHAINS)
    known = rows.known_units(repeated).to(backend.device)
    activities = backend.cast(rows.activities(repeated))
    given = units.statistic(activities).where(known, 0)
    given_fields = linear(given, weight, hidden_bias)
    means = units.statistic(activities).masked_fill(known, 0)
    for _ in range(_MEAN_FIELD_STEPS):
        base = linear((given_fields + linear(means, weight)).sigmoid(), weight.T, visible_bias)
        means = units.expected_statistic(base).masked_fill(known, 0)
    first_fields = given_fields + linear(means, weight)
    own_terms = (given * visible_bias + units.log_base(activities)).where(known, units.log_normalizer(base))
    log_weights = row_sums(own_terms) + row_sums(softplus(first_fields))

    assert rows.known is not None
    steps = min(_MOST_STEPS, _LEAST_STEPS + 2 * int((~rows.known.take(picks)).sum(1).max()))
    fields = base
    for before, beta in pairwise(step / steps for step in range(steps + 1)):
        filled = units.statistic(units.draw(fields, generator)).masked_fill(known, 0)
        pull = linear(filled - means, weight)
        tempered = first_fields + beta * pull
        log_weights += (softplus(tempered) - softplus(first_fields + before * pull)).sum(1)
        log_weights += (beta - before) * (filled * (visible_bias - base)).sum(1)
        fields = base.lerp(linear(BINARY.draw(tempered, generator), weight.T, visible_bias), beta)
    return log_weights.view(len(picks), CHAINS)


def first_latents(
    pair: DirectedPair, samplers: Samplers, rows: Rows, picks: Tensor, backend: Backend
) -> tuple[States, Tensor]:
    """Draw a DBN's first hidden layer from rows that are filled in at random, with log p(known | h) / q(h | filled)."""
    up, down = samplers
    known = rows.known_units(picks)
    clamped = backend.draw(known)
    filled = rows.draw(backend, picks)
    for _ in range(_FILLING_SWEEPS):
        filled = backend.where(clamped, filled, down.sample(up.sample(filled)))
    latents = up.sample(filled)
    weight, bias = map(backend.cast, (pair.generative.weight, pair.generative.bias))
    fields = linear(backend.to_tensor(latents, weight.shape[1]), weight, bias)
    terms = pair.units.frozen(backend.cast).log_prob(fields, backend.to_tensor(filled, rows.width))
    return latents, row_sums(terms.where(known.to(backend.device), 0)) - up.log_prob(filled, latents)
