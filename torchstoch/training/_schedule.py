"""What the settings mean for each step of a stage. Steps count from 0."""

import math
from dataclasses import dataclass

BLOCK_STEPS = 32
"""The most steps between two additions to the default average. Neighbours are too alike to add all."""

_WARM_UP = 0.03  # The fraction of a stage over which the learning rate rises.
_LAST_SWEEPS = 9
_LEAST_DRAWS = 4
_DRAWS_A_SWEEP = 2
# With no end in sight, the learning rate rises over the first of these steps and falls as 1 / √steps after the
# second, and the sweeps reach half their last number at the third.
_OPEN_WARM_UP = 50
_OPEN_PLATEAU = 500
_OPEN_HALF_SWEEPS = 4000


def crosses(steps: range, period: int) -> bool:
    """Say whether a multiple of `period` steps is completed by one of these."""
    return steps.start // period < steps.stop // period


@dataclass(frozen=True)
class Schedule:
    """The learning rate, sweeps and draws over so many `steps`, or with None for a run that may stop at any time."""

    steps: int | None
    lr: float
    gibbs_steps: int | None
    posterior_draws: int | None = None

    def lr_at(self, step: int) -> float:
        """The square leaves a long quiet end, in which the noise of the steps dies away."""
        if self.steps is None:
            return self.lr * min(1.0, (step + 1) / _OPEN_WARM_UP) / math.sqrt(1 + step / _OPEN_PLATEAU)
        return self.lr * min(1.0, (step + 1) / (_WARM_UP * self.steps)) * (1 - step / self.steps) ** 2

    def sweeps_at(self, step: int) -> int:
        """Chains mix more slowly as the weights grow, so by default the sweeps are saved for the end."""
        if self.gibbs_steps is not None:
            return self.gibbs_steps
        lateness = step / (step + _OPEN_HALF_SWEEPS) if self.steps is None else (step / self.steps) ** 2
        return 1 + int(_LAST_SWEEPS * lateness)

    def draws_at(self, step: int) -> int:
        """Few draws bias the gradient as few sweeps do, so by default they rise together."""
        return self.posterior_draws or _LEAST_DRAWS + _DRAWS_A_SWEEP * (self.sweeps_at(step) - 1)


@dataclass(frozen=True)
class Blocks:
    """How so many `epochs` are cut into blocks of steps, with at most so many `records`."""

    rows: int
    batch_size: int
    epochs: int
    records: int = 100

    @property
    def steps(self) -> int:
        return self._steps_in(self.epochs)

    def _steps_in(self, epochs: int) -> int:
        return -(-epochs * self.rows // self.batch_size)

    @property
    def record_steps(self) -> int:
        """The most steps between two records."""
        return self.next_record(0)[1]

    def next_record(self, done: int) -> tuple[int, int]:
        """Return the epoch and step count of the first record after `done` steps: each epoch, thinned if many."""
        stride = math.ceil(self.epochs / self.records)
        epochs_done = done * self.batch_size // self.rows
        epoch = min(self.epochs, (epochs_done // stride + 1) * stride)
        return epoch, self._steps_in(epoch)

    def after(self, done: int) -> range:
        """Return the next steps to run between two looks at the weights."""
        return range(done, min(done + BLOCK_STEPS, self.next_record(done)[1]))
