"""Steps in which a back end's kernels stand in for the optimizer, launched plainly or replayed as CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.belief_nets.interface import Offsets, RuleState, Step, UnitParameter
from .._kernels.belief_nets.replay import Tape
from .._units import Weights
from ..optim import CenteredAdam, DampedAdam
from ._schedule import BLOCK_STEPS
from ._source import Source
from ._stages import Batch, Comparison, Stage


class Moves(NamedTuple):
    """The sampling in one step: so many sweeps of the chains, perhaps after a jump, and draws of any latents."""

    sweeps: int
    draws: int
    has_jump: bool


Compare = Callable[[Batch, Moves], Iterator[Comparison]]


def can_fuse(stage: Stage, rule: CenteredAdam | None, parameters: list[Tensor]) -> bool:
    backend = stage.backend
    if rule is None or not (backend.is_fused and type(rule) in (CenteredAdam, DampedAdam)):
        return False
    if len(rule.param_groups) > 1 or not (backend.fuses_units or next(stage.units.parameters(), None) is None):
        return False
    return all(each.requires_grad and each.is_contiguous() and each.dtype == backend.dtype for each in parameters)


class FusedSteps:
    """Takes the steps of `rule`, whose state must exist. It serves only while that state is the same tensors."""

    def __init__(
        self,
        stage: Stage,
        rule: CenteredAdam,
        offsets: list[Offsets],
        lower_limits: dict[str, Tensor],
        compare: Compare,
    ) -> None:
        self.stage = stage
        self.compare = compare
        self.states = [_rule_state(rule, *each) for each in zip(stage.weights, offsets, strict=True)]
        own = {
            name: UnitParameter(value, rule.state[value]["square"], lower_limits.get(name))
            for name, value in stage.units.named_parameters()
        }
        if own:
            stage.rbm.follow_units(own)
        self.replayer = stage.backend.replayer()
        self.inputs: list[Tensor] = []
        self.tapes: list[Tape] = []

    def serves(self, rule: CenteredAdam) -> bool:
        """Say whether `rule` still has the state that these steps change, as it has not after loading another."""
        return rule.state[self.stage.weights[0].weight]["square"] is self.states[0].squares.weight

    def _descend(self, batch: Batch, moves: Moves, step: Step | Tensor) -> None:
        stage = self.stage
        for comparison in self.compare(batch, moves):
            index = comparison.learner
            stage.learners[index].descend(stage.contrast(comparison), self.states[index], step)

    def _numbers(self, steps: Step | list[Step]) -> Tensor:
        return torch.tensor(steps, dtype=self.stage.backend.dtype, device="cpu")

    def one(self, batch: Batch, moves: Moves, step: Step) -> None:
        """Take a step on a batch that the caller has read."""
        if self.replayer is None:
            self._descend(batch, moves, step)
            return
        given = [self._numbers(step), *(each for each in batch if each is not None)]
        shapes = tuple(each.shape for each in given)
        if shapes != tuple(each.shape for each in self.inputs):
            self.inputs = [torch.empty(each.shape, dtype=each.dtype, device=batch.data.device) for each in given]
        for fixed, value in zip(self.inputs, given, strict=True):
            fixed.copy_(value, non_blocking=True)
        self.replayer.run(self._step_on_inputs, [moves], key=(shapes, moves.sweeps))

    def _step_on_inputs(self, moves: Sequence[Moves]) -> None:
        numbers, *batch = self.inputs
        self._descend(Batch(*batch), moves[0], numbers)

    def block(self, source: Source, batches: Tensor, moves: list[Moves], steps: list[Step]) -> None:
        """Take a step on each batch of indices into rows that are whole, on the device, and the same at each call."""
        if self.replayer is None:
            self._launch_block(source, batches, moves, steps)
            return
        tables = [batches, self._numbers(steps)]
        if not self.tapes:
            self.tapes = [Tape((BLOCK_STEPS, each.shape[1]), each.dtype, self.stage.backend.device) for each in tables]
        for tape, table in zip(self.tapes, tables, strict=True):
            tape.load(table)
        for sweeps, alike in groupby(moves, lambda each: each.sweeps):
            self.replayer.run(partial(self._steps_from_tapes, source), list(alike), key=sweeps)

    def _steps_from_tapes(self, source: Source, moves: Sequence[Moves]) -> None:
        for each, picks, numbers in zip(moves, *(tape.take(len(moves)) for tape in self.tapes), strict=True):
            self._descend(source.read(self.stage, picks), each, numbers)

    def _launch_block(self, source: Source, batches: Tensor, moves: list[Moves], steps: list[Step]) -> None:
        """Read many batches at once. Between kernels the interpreter runs alone, and from cold caches."""
        size = len(batches[0])
        together = max(1, source.rows.chunk_rows // size)
        for index, (step_moves, step) in enumerate(zip(moves, steps, strict=True)):
            if index % together == 0:
                data, labels = source.read(self.stage, batches[index : index + together].flatten())
            part = slice(index % together * size, (index % together + 1) * size)
            self._descend(Batch(data[part], None if labels is None else labels[part]), step_moves, step)


def _rule_state(rule: CenteredAdam, weights: Weights, offsets: Offsets) -> RuleState:
    squares = Weights(*(rule.state[tensor]["square"] for tensor in weights if tensor is not None))
    if not isinstance(rule, DampedAdam):
        return RuleState.undamped(squares, offsets)
    inputs, outputs = (rule._damping(weights.weight, side) for side in ("input", "output"))
    return RuleState(squares, offsets, inputs, outputs, rule.state[weights.weight]["anchor"])
