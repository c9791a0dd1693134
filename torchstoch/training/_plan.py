"""The settings of a run, and what they mean for each step."""

import math
from dataclasses import dataclass

from .._checks import check_count, check_number
from .._kernels.belief_nets.interface import Step
from ..nn import DBN, RBM

# Chosen on validation rows; docs/belief-nets.md has the reasons.
_BATCH_SIZE = 250
_LR = 0.016
_JOINT_LR = 0.005
_STEPS = 6000
_LEAST_WEIGHT_DECAY = 1e-4
_PRIOR_PRECISION = 0.01
_ETA = 30
_SQUARE_DECAY = 0.999
_OFFSET_SHARE = 0.1
# Far above Adam's usual value. Otherwise the weights of rarely active units drift at full speed, and can form
# a mode with all those units on that no chain visits and that outweighs the data by hundreds of nats.
_EPSILON = 3e-3
_GAUSSIAN_WIDTH = 30  # Gaussian units do not saturate, so beyond this √(weights) the full step would diverge.
_WARM_UP = 0.03  # The share of the steps over which the rate rises.
_LAST_SWEEPS = 9
_RECORDS = 100
_BLOCK_STEPS = 32


def default_lr(batch_size: int, largest: float = _LR) -> float:
    """Smaller batches have noisier gradients."""
    return largest * math.sqrt(min(batch_size, _BATCH_SIZE) / _BATCH_SIZE)


def _first_width(model: RBM | DBN) -> float:
    """The side of a square with as many weights as the first layer."""
    return math.sqrt(math.prod(model.sizes[:2]))


def layer_share(model: RBM | DBN, layer: int) -> float:
    """The share of `lr` that a layer takes."""
    is_gaussian = layer == 0 and model._units.kind == "gaussian"
    return min(1, _GAUSSIAN_WIDTH / _first_width(model)) if is_gaussian else 1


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

    @classmethod
    def choose(
        cls,
        model: RBM | DBN,
        rows: int,
        epochs: int | None,
        joint_epochs: int | None,
        is_trained: bool,
        seed: int,
        *,
        batch_size: int | None,
        gibbs_steps: int | None,
        chains: int | None,
        lr: float | None,
        joint_lr: float | None,
        weight_decay: float | None,
        eta: float | None,
    ) -> "Settings":
        """Check what was given, and fill in the rest."""
        batch_size = _BATCH_SIZE if batch_size is None else check_count("batch_size", batch_size)
        is_deep = len(model.sizes) > 2
        default_epochs = max(1, round(_STEPS * min(_BATCH_SIZE, batch_size, rows) / rows))
        epochs = (
            (0 if is_trained else default_epochs) if epochs is None else check_count("epochs", epochs, int(not is_deep))
        )
        if joint_epochs is None:
            joint_epochs = (epochs or default_epochs) if is_deep else 0
        if check_count("joint_epochs", joint_epochs, 0 if epochs else 1) and not is_deep:
            raise ValueError(f"joint_epochs={joint_epochs} needs a DBN with at least two hidden layers; leave it out")
        if weight_decay is None:
            weight_decay = max(_LEAST_WEIGHT_DECAY, _PRIOR_PRECISION * _first_width(model) / rows)
        return cls(
            rows=rows,
            epochs=epochs,
            joint_epochs=int(joint_epochs),
            batch_size=min(batch_size, rows),
            chains=batch_size if chains is None else check_count("chains", chains),
            gibbs_steps=None if gibbs_steps is None else check_count("gibbs_steps", gibbs_steps),
            lr=default_lr(batch_size) if lr is None else check_number("lr", lr, above=0),
            joint_lr=default_lr(batch_size, _JOINT_LR)
            if joint_lr is None
            else check_number("joint_lr", joint_lr, above=0),
            weight_decay=check_number("weight_decay", weight_decay, at_least=0),
            eta=_ETA if eta is None else check_number("eta", eta, at_least=1),
            seed=seed,
        )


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
