"""Rows with gaps: filling them in for a step, and scoring a model on the values that they have."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend, Layer, States
from .._seeds import derive_generator
from ..nn._belief_net import BeliefNet

_MOST_SWEEPS = 100
_HIDDEN_FRACTION = 0.2  # Of the known values, which are predicted from the others.
_LOOKS = 10


class Filler(NamedTuple):
    """The two directions between the visible layer and the first hidden one."""

    backend: Backend
    up: Layer
    down: Layer

    def sweep(self, data: States, known: States, hidden: States, sweeps: int) -> tuple[States, States]:
        """Return the filled rows and their hidden states, after so many clamped sweeps from `hidden`."""
        for _ in range(sweeps):
            data = self.backend.where(known, data, self.down.sample(hidden))
            hidden = self.up.sample(data)
        return data, hidden

    def afresh(self, rows: Rows, picks: Tensor, sweeps: int) -> States:
        """Return some rows, filled by chains that start at the columns' means."""
        data = rows.draw(self.backend, picks)
        known = self.backend.draw(rows.known_units(picks))
        return self.sweep(data, known, self.up.sample(data), fresh_sweeps(rows, sweeps))[0]


def fresh_sweeps(rows: Rows, sweeps: int) -> int:
    """Return how many sweeps do for these rows what `sweeps` do for nearly whole ones.

    Filled values hold a chain near its start, so it moves about as fast as the fraction that is known.
    """
    return min(_MOST_SWEEPS, round(sweeps / max(rows.known_fraction, 1 / _MOST_SWEEPS)))


class GapChains:
    """A persistent clamped chain for each training row, kept as its first hidden layer.

    Chains that began anew at each visit would lean toward their start. That error in the gradient is always the same,
    so it would pile up with the length of training. With these, training is stochastic EM.
    """

    def __init__(self, rows: Rows, hidden: States) -> None:
        self.rows = rows
        self.hidden = hidden

    @classmethod
    def start(cls, rows: Rows, filler: Filler) -> "GapChains":
        backend = filler.backend
        return cls(rows, backend.join([filler.up.sample(rows.draw(backend, picks)) for picks in rows.pieces()]))

    def fill(self, filler: Filler, picks: Tensor, sweeps: int, advances: bool) -> States:
        """Return some rows, filled in. Unless it `advances` them, their chains stay where they were."""
        backend = filler.backend
        known = backend.draw(self.rows.known_units(picks))
        data = self.rows.draw_known(backend, picks)
        data, hidden = filler.sweep(data, known, backend.take(self.hidden, picks), sweeps)
        if advances:
            backend.put(self.hidden, picks, hidden)
        return data


@torch.no_grad()
def known_pseudo_likelihood(
    model: BeliefNet, filler: Filler, rows: Rows, picks: Tensor, sweeps: int, seed: int
) -> float:
    """Estimate Σ log P(value | most of the row's other known values), over the known values, in nats a row.

    The same seed hides the same values.
    """
    assert rows.known is not None
    backend = filler.backend
    units = model._units.frozen(backend.cast)
    known_cells = rows.known.take(picks).cpu()
    noise = torch.rand(known_cells.shape, generator=derive_generator(seed, "hidden values"), device="cpu")
    hidden_cells = known_cells & (noise < _HIDDEN_FRACTION)
    scored = units.for_each_unit(hidden_cells.to(backend.device))
    given = units.for_each_unit((known_cells & ~hidden_cells).to(backend.device))
    truth = backend.to_tensor(rows.draw(backend, picks), rows.width)
    data = backend.states_of(truth.where(given, backend.cast(rows.gap_activities)), units)
    clamped = backend.draw(given)
    sweeps = fresh_sweeps(rows, sweeps)
    _, hidden = filler.sweep(data, clamped, filler.up.sample(data), sweeps // 2)
    looks = []
    for _ in range(_LOOKS):
        _, hidden = filler.sweep(data, clamped, hidden, math.ceil(sweeps / (2 * _LOOKS)))
        fields = backend.cast(model._visible_fields(backend.to_tensor(hidden, model._widths()[1])))
        looks.append(units.of_likeliest(units.log_prob(fields, truth).where(scored, 0), truth))
    total = float((torch.stack(looks).logsumexp(0) - math.log(_LOOKS)).sum())
    return total * int(known_cells.sum()) / max(int(hidden_cells.sum()), 1) / len(picks)
