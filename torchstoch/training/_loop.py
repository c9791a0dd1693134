"""The loop that takes every step of `fit`, those of its search too."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from .._modes.correction import Effort
from .._seeds import derive_seed
from ..nn._belief_net import JOINT
from ._batches import BatchOrder
from ._correction import QUICK, Finding, correct_iterate, due_effort
from ._divergence import Safeguard
from ._monitor import Probe
from ._schedule import Blocks, crosses
from ._source import Source
from ._trainer import Trainer

CHECK_STEPS = 512
"""The most steps between two looks for divergence."""

_OBSERVED_ROWS = 256


class Pause(NamedTuple):
    """The end of a block of steps.

    Attributes:
        epoch: The epoch that has just ended, if a record of it is due.
        score: The pseudo-likelihood of the average, if that has just been found sound.
        has_retreated: Whether the steps went wrong, and the loop has gone back to take them again.
    """

    epoch: int | None = None
    score: float | None = None
    has_retreated: bool = False


class Loop:
    """Steps a trainer through `blocks` of the rows of `source`. Each block is seeded by its place in the run.

    Attributes:
        finding: What the latest correction found, before it acted.
    """

    finding: Finding | None = None

    def __init__(
        self,
        trainer: Trainer,
        safeguard: Safeguard,
        source: Source,
        blocks: Blocks,
        seed: int,
        optimizer_rng: Callable[[int], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.trainer = trainer
        self.safeguard = safeguard
        self.source = source
        self.blocks = blocks
        self.seed = seed
        self.optimizer_rng = optimizer_rng
        rows = source.rows
        processes = trainer.backend.processes
        self.own_seed = derive_seed(seed, processes.rank)
        batch_size = processes.portion(blocks.batch_size)
        self.order = BatchOrder(rows.count, batch_size, self.own_seed, rows.table.device, rows.repeats)

    def __iter__(self) -> Iterator[Pause]:
        trainer = self.trainer
        while trainer.steps < self.blocks.steps:
            block = self.blocks.after(trainer.steps)
            self._take(block)
            epoch, record_step = self.blocks.next_record(block.start)
            is_recorded = block.stop == record_step
            effort = None
            if trainer.clustering is not None and block.stop < self.blocks.steps:
                effort = self._due_effort(block, is_recorded, trainer.chains.end_refused_jumps())
            is_overdue = self.blocks.record_steps > CHECK_STEPS and crosses(block, CHECK_STEPS)
            if not (is_recorded or effort or is_overdue):
                yield Pause()
            elif (score := self._check()) is None:
                yield Pause(has_retreated=True)
            else:
                if effort is not None:
                    self._reseed("correction", block.stop)
                    self.finding = correct_iterate(trainer, self.source, effort)
                yield Pause(epoch if is_recorded else None, score)

    def _reseed(self, *labels: str | int) -> None:
        self.trainer.backend.reseed(derive_seed(self.own_seed, *labels))

    def _take(self, block: range) -> None:
        trainer = self.trainer
        batches = self.order.batches(block)
        self._reseed("block", block.start)
        if trainer.needs_observation(len(block)):
            picks = batches.flatten()[:_OBSERVED_ROWS]
            trainer.observe(self.source.read(trainer.stage, picks, trainer.chains))
        with self.optimizer_rng(block.start):
            trainer.run_block(self.source, batches)

    def _due_effort(self, block: range, is_recorded: bool, have_jumps_ended: bool) -> Effort | None:
        """The first record needs a correction to measure the shares, and chains that stop jumping need theirs back."""
        clustering = self.trainer.clustering
        assert clustering is not None
        if have_jumps_ended or (is_recorded and clustering.is_multimodal and self.finding is None):
            return QUICK
        return due_effort(block, self.blocks, clustering, self.finding)

    def probe(self) -> Probe:
        """Return the rows by which the run is scored. They are the same each time."""
        return Probe.draw(self.trainer, self.source, derive_seed(self.seed, "monitor"))

    def _check(self) -> float | None:
        """Return the score of the average, or go back to the last sound one and return None."""
        trainer = self.trainer
        probe = self.probe()
        with trainer.averaged():
            scores = probe.scores(trainer.stage)
            # In the joint stage the RBM's own score may fall as its data changes.
            is_sound = self.safeguard.accepts(scores.rbm, is_comparable=trainer.stage.name != JOINT)
        if is_sound:
            return scores.whole
        self._reseed("retreat", self.safeguard.retreats)
        self.safeguard.retreat(self.source)
        trainer.steps = self.safeguard.step
        return None
