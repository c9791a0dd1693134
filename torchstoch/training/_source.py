"""Rows of data as the states that a stage learns from, with any missing cells filled by the model."""

from typing import Self

import torch
from torch import Tensor

from .._data.rows import Rows
from .._kernels.belief_nets.interface import States
from .._modes.clusters import pick_rows
from ._chains import Chains
from ._missing import FILLING_SWEEPS, Filler, needs_pool
from ._stages import Batch, Stage


class Source:
    """Some `rows`, and if they have missing cells and are trained on, a `clamped` chain for each.

    That is kept as its first hidden layer. Chains that began anew at each visit would lean toward their start, and that
    error in the gradient would pile up with the length of training. With these, training is stochastic EM.
    """

    def __init__(self, rows: Rows, clamped: States = None) -> None:
        self.rows = rows
        self.clamped = clamped

    @classmethod
    def for_training(cls, stage: Stage, rows: Rows) -> Self:
        if rows.known is None:
            return cls(rows)
        backend = stage.backend
        return cls(rows, backend.join([stage.filler.up.sample(rows.draw(backend, picks)) for picks in rows.pieces()]))

    def filler(self, stage: Stage, chains: Chains | None) -> Filler:
        """If most cells are missing, clamped chains may also jump to the states of the persistent `chains`.

        The two phases of a step then share their hidden states, and so most of the noise from those cells cancels.
        """
        if chains is None or not needs_pool(self.rows):
            return stage.filler
        return stage.filler._replace(pool=stage.pool(chains.hidden))

    def read(self, stage: Stage, picks: Tensor, chains: Chains | None = None, advances: bool = False) -> Batch:
        """Return some rows, filled in by the model as it is now. A step of training `advances` their clamped chains."""
        rows = self.rows
        backend = stage.backend
        labels = stage.labels(rows, picks)
        if rows.known is None:
            return Batch(rows.draw(backend, picks), labels)
        filler = self.filler(stage, chains)
        if self.clamped is None:
            return Batch(filler.afresh(rows, picks), labels)
        known = backend.draw(rows.known_units(picks))
        sweeps = FILLING_SWEEPS if filler.pool is None else 1  # A choice from the pool goes further than many sweeps.
        data, hidden = filler.sweep(rows.draw_known(backend, picks), known, backend.take(self.clamped, picks), sweeps)
        if advances:
            backend.put(self.clamped, picks, hidden)
        return Batch(data, labels)

    def pick(self, stage: Stage, most: int) -> Tensor:
        """Return the indices of this process's part of at most so many random rows, by their weights."""
        rows = self.rows
        generator = stage.backend.cpu_generator()
        positions = pick_rows(rows.count, max(stage.model._widths()), generator, stage.backend.processes.portion(most))
        if rows.repeats is None:
            return positions
        # One offset for all would be in step with any period in the weights.
        return rows.repeats.rows_at(positions, torch.rand(len(positions), generator=generator, device="cpu"))

    def examples(self, stage: Stage, most: int, chains: Chains | None = None) -> Tensor:
        """Return the RBM's visible activities for random rows of all the processes, on the CPU."""
        return stage.examples(self.read(stage, self.pick(stage, most), chains))
