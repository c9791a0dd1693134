"""Fused steps of training as CUDA graphs: the fixed tensors that they work on, and the tables that they read."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Step
from .._kernels.belief_nets.replay import Replayer, Tape
from ._stages import Stage


class Moves(NamedTuple):
    """What the chains do in one step: so many sweeps, perhaps after a jump between modes."""

    sweeps: int
    has_jump: bool


Descend = Callable[[Tensor, Moves, Tensor, Tensor | None], None]
"""One step, from a batch, the chains' moves, the numbers of a `Step`, and the batch's labels."""


class ReplayedSteps:
    """Replays `descend`, which must keep all of its state in place but the stage's chains."""

    def __init__(self, stage: Stage, descend: Descend, replayer: Replayer) -> None:
        self.stage = stage
        self.descend = descend
        self.replayer = replayer
        self.chains = stage.chains.clone()
        self.batch: list[Tensor] = []
        self.tapes: list[Tape] = []

    def _numbers(self, steps: Step | list[Step]) -> Tensor:
        return torch.tensor(steps, dtype=self.stage.backend.dtype, device="cpu")

    def one(self, data: Tensor, moves: Moves, step: Step, labels: Tensor | None) -> None:
        """Take a step on a batch that the caller has read."""
        given = [data, self._numbers(step), *([] if labels is None else [labels])]
        shapes = tuple(each.shape for each in given)
        if shapes != tuple(each.shape for each in self.batch):
            self.batch = [torch.empty(each.shape, dtype=each.dtype, device=data.device) for each in given]
        for fixed, value in zip(self.batch, given, strict=True):
            fixed.copy_(value, non_blocking=True)
        self._fix_chains()
        self.replayer.run(self._step_on_batch, [moves], key=(shapes, moves.sweeps))

    def _step_on_batch(self, moves: Sequence[Moves]) -> None:
        data, numbers, *labels = self.batch
        self.descend(data, moves[0], numbers, labels[0] if labels else None)
        self._fix_chains()

    def block(self, rows: Rows, batches: Sequence[Tensor], moves: list[Moves], steps: list[Step]) -> None:
        """Take a step on each batch of indices into `rows`, which are on the device and the same at each call."""
        tables = [torch.stack(list(batches)), self._numbers(steps)]
        if not self.tapes:
            most = self.stage.constants.block_steps
            self.tapes = [Tape((most, each.shape[1]), each.dtype, self.chains.device) for each in tables]
        for tape, table in zip(self.tapes, tables, strict=True):
            tape.load(table)
        self._fix_chains()
        for sweeps, alike in groupby(moves, lambda each: each.sweeps):
            self.replayer.run(partial(self._steps_from_tapes, rows), list(alike), key=sweeps)

    def _steps_from_tapes(self, rows: Rows, moves: Sequence[Moves]) -> None:
        stage = self.stage
        for each, picks, numbers in zip(moves, *(tape.take(len(moves)) for tape in self.tapes), strict=True):
            self.descend(stage.read(rows, picks), each, numbers, stage.labels(rows, picks))
        self._fix_chains()

    def _fix_chains(self) -> None:
        if self.stage.chains is not self.chains:
            self.stage.chains = self.chains.copy_(self.stage.chains)
