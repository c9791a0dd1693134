"""Rows with missing cells: filling those in for a step, and scoring a model on the values that they have."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend, Layer, States
from .._modes.pool import SWEEPS_BETWEEN_CHOICES, Pool
from .._seeds import derive_generator
from ..nn import RBM
from ..nn._belief_net import BeliefNet

FILLING_SWEEPS = 4
"""The sweeps that fill a batch's missing cells. With the known units clamped, a few are enough."""

_FRESH_SWEEPS = 2 * FILLING_SWEEPS  # For a chain that starts anew.
_LOOKS = 32
_LOOKS_FOR_ONE_FOLD = 96  # Its score rests on a fifth of the values, and has no other folds to average its noise away.
FOLDS = 5
_MOST_KNOWN_FOR_A_POOL = 0.5  # As a fraction. With more, the known values choose a chain's mode by themselves.
_SCORING_DRAWS = 256
_SCORING_STEPS = 200


def needs_pool(rows: Rows) -> bool:
    return rows.known_fraction < _MOST_KNOWN_FOR_A_POOL


def pool_of(model: BeliefNet, backend: Backend, hidden: States) -> Pool:
    """Return a pool of these draws of the model's first hidden layer."""
    return Pool(backend, model._units, model._visible_fields, backend.to_tensor(hidden, model._widths()[1])[None])


class Filler(NamedTuple):
    """The two directions between the visible layer and the first hidden one, and a pool if many cells are missing."""

    backend: Backend
    up: Layer
    down: Layer
    pool: Pool | None = None

    def sweep(self, data: States, known: States, hidden: States, sweeps: int) -> tuple[States, States]:
        """Return the filled rows and their hidden states, after so many clamped sweeps from `hidden`."""
        for sweep in range(sweeps):
            if self.pool is not None and sweep % SWEEPS_BETWEEN_CHOICES == 0:
                hidden = self.pool.redraw(hidden, data, known)
            data = self.backend.where(known, data, self.down.sample(hidden))
            hidden = self.up.sample(data)
        return data, hidden

    def afresh(self, rows: Rows, picks: Tensor) -> States:
        """Return some rows, filled by chains that start at the columns' means."""
        data = rows.draw(self.backend, picks)
        known = self.backend.draw(rows.known_units(picks))
        return self.sweep(data, known, self.up.sample(data), _FRESH_SWEEPS)[0]


@torch.no_grad()
def known_pseudo_likelihood(
    model: BeliefNet, filler: Filler, rows: Rows, picks: Tensor, seed: int, folds: int = FOLDS
) -> float:
    """Estimate Σ log P(value | most of the row's other known values), over the known values, in nats a row.

    The known values are dealt into five folds, and so many `folds` are each predicted from the other four. The same
    seed deals them alike.
    """
    assert rows.known is not None
    known = rows.known.take(picks).cpu()
    dealt = torch.randint(FOLDS, known.shape, generator=derive_generator(seed, "folds"), device="cpu")
    count = _LOOKS_FOR_ONE_FOLD if folds == 1 else _LOOKS
    total = 0.0
    for fold in range(folds):
        total += _log_probability(model, filler, rows, picks, known & (dealt == fold), known & (dealt != fold), count)
    return total * int(known.sum()) / max(int((known & (dealt < folds)).sum()), 1) / len(picks)


def score_known_values(rbm: RBM, rows: Rows, backend: Backend) -> float:
    """Return `known_pseudo_likelihood` of all the rows under an RBM. Every RBM gets the same folds."""
    stack = rbm._stack()
    machine = stack.top_machine(backend)
    draws, _ = stack.first_hidden_draws(backend, _SCORING_DRAWS, _SCORING_STEPS, progress=False)
    filler = Filler(backend, machine.up, machine.down, pool_of(rbm, backend, draws))
    totals = (len(picks) * known_pseudo_likelihood(rbm, filler, rows, picks, 0) for picks in rows.pieces())
    return sum(totals) / len(rows)


def _log_probability(
    model: BeliefNet, filler: Filler, rows: Rows, picks: Tensor, scored: Tensor, given: Tensor, count: int
) -> float:
    """Return the sum over the `scored` cells of log P(cell | the `given` cells of its row), by `count` looks."""
    backend = filler.backend
    units = model._units.frozen(backend.cast)
    scored = scored.to(backend.device)
    given = units.for_each_unit(given.to(backend.device))
    truth = backend.to_tensor(rows.draw_known(backend, picks), rows.width)
    data = backend.states_of(truth.where(given, backend.cast(rows.gap_activities)), units)
    clamped = backend.draw(given)
    _, hidden = filler.sweep(data, clamped, filler.up.sample(data), _FRESH_SWEEPS)
    true_units = units.of_likeliest(torch.arange(truth.numel(), device=backend.device).view_as(truth), truth)[scored]
    looks = []
    for _ in range(count):
        _, hidden = filler.sweep(data, clamped, hidden, 1)
        fields = backend.cast(model._visible_fields(backend.to_tensor(hidden, model._widths()[1])))
        looks.append(units.log_prob(fields, truth).take(true_units))
    # The logarithm of a short mean is too low, and more so for a sharper model. The jackknife removes most of that.
    halves = torch.stack(looks).unflatten(0, (2, -1)).logsumexp(1) - math.log(count / 2)
    whole = halves.logsumexp(0) - math.log(2)
    return float((2 * whole - halves.mean(0)).sum())
