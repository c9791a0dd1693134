"""The settings of a run, and what they mean for each step."""

import math
from dataclasses import dataclass

from .._backends.interface import Step

_SQUARE_DECAY = 0.999
_OFFSET_SHARE = 0.1
# Far above Adam's usual value. Otherwise the weights of rarely active units drift at full speed, and can form
# a mode with all those units on that no chain visits and that outweighs the data by hundreds of nats.
_EPSILON = 3e-3
_WARM_UP = 0.03  # The share of the steps over which the rate rises.
_LAST_SWEEPS = 9
_RECORDS = 100
_BLOCK_STEPS = 32


@dataclass(frozen=True)
class Settings:
    """Everything but the data and the starting weights that decides the result; see `fit`."""

    rows: int
    epochs: int
    joint_epochs: int
    batch_size: int
    chains: int
    gibbs_steps: int | None
    lr: float
    joint_lr: float
    weight_decay: float
    eta: float
    seed: int


@dataclass(frozen=True)
class Schedule:
    """The steps of one stage, which count from 0."""

    settings: Settings
    epochs: int
    lr: float

    @property
    def steps(self) -> int:
        return self._steps_in(self.epochs)

    def _steps_in(self, epochs: int) -> int:
        return -(-epochs * self.settings.rows // self.settings.batch_size)

    def step(self, index: int) -> Step:
        steps = self.steps
        return Step(
            rate=self.lr * min(1.0, (index + 1) / (_WARM_UP * steps)) * (1 - index / steps),
            square_share=(1 - _SQUARE_DECAY) / (1 - _SQUARE_DECAY ** (index + 1)),
            offset_share=max(_OFFSET_SHARE, 1 / (index + 1)),
            weight_decay=self.settings.weight_decay,
            epsilon=_EPSILON,
        )

    def sweeps(self, index: int) -> int:
        """Chains mix more slowly as the weights grow, so by default the sweeps are saved for the end."""
        return self.settings.gibbs_steps or 1 + int(_LAST_SWEEPS * (index / self.steps) ** 2)

    def next_record(self, done: int) -> tuple[int, int]:
        """The epoch and step count of the first record after `done` steps: each epoch, thinned if they are many."""
        stride = math.ceil(self.epochs / _RECORDS)
        epoch = min(self.epochs, (done * self.settings.batch_size // self.settings.rows // stride + 1) * stride)
        return epoch, self._steps_in(epoch)

    def block(self, done: int) -> range:
        """The next steps to run between two looks at the weights. Where blocks end depends only on the settings."""
        return range(done, min(done + _BLOCK_STEPS, self.next_record(done)[1]))
