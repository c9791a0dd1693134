"""The settings of contrastive divergence, and their defaults. docs/belief-nets.md has the reasons for the numbers."""

import math
from dataclasses import dataclass
from typing import Any, Self

from .._checks import check_count, check_number
from ..nn._belief_net import JOINT, BeliefNet

BATCH_SIZE = 250
LR = 0.04
JOINT_LR = 0.012
ETA = 30
LEAST_WEIGHT_DECAY = 1e-4
_STEPS = 4500
# A rule that is neither centered nor scaled for each weight, as SGD is not, gets less far in a step.
_GIVEN_OPTIMIZER_STEPS = 24_000
_GIVEN_OPTIMIZER_BATCH_SIZE = 100
_PRIOR_PRECISION = 0.01

DEFAULT_OPTIMIZER = "the default"


def default_lr(batch_size: int, largest: float = LR) -> float:
    """Return the learning rate for batches of this size. Smaller ones have noisier gradients."""
    return largest * math.sqrt(min(batch_size, BATCH_SIZE) / BATCH_SIZE)


def default_weight_decay(model: BeliefNet, rows: int) -> float:
    """Return the L2 penalty for so many rows of data."""
    return max(LEAST_WEIGHT_DECAY, _PRIOR_PRECISION * math.sqrt(math.prod(model._widths()[:2])) / rows)


def refuse_with_optimizer(**arguments: Any) -> None:
    """Refuse the settings of the default rule, which a user's own optimizer would ignore."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is a setting of the default optimizer; leave it out, and set it in your own")


@dataclass(frozen=True)
class Settings:
    """The arguments of `fit`, with the defaults filled in."""

    rows: int
    epochs: int
    joint_epochs: int
    batch_size: int
    chains: int
    gibbs_steps: int | None
    posterior_draws: int | None
    lr: float
    joint_lr: float
    weight_decay: float
    eta: float
    optimizer: str
    seed: int

    @classmethod
    def choose(
        cls,
        model: BeliefNet,
        rows: int,
        skips_layers: bool,
        seed: int,
        *,
        epochs: int | None = None,
        joint_epochs: int | None = None,
        batch_size: int | None = None,
        gibbs_steps: int | None = None,
        chains: int | None = None,
        posterior_draws: int | None = None,
        lr: float | None = None,
        joint_lr: float | None = None,
        weight_decay: float | None = None,
        eta: float | None = None,
        optimizer: Any = None,
    ) -> Self:
        """Check what was given, and fill in the rest."""
        steps = _STEPS
        usual_batch_size = BATCH_SIZE
        if optimizer is not None:
            refuse_with_optimizer(lr=lr, joint_lr=joint_lr, eta=eta)
            steps = _GIVEN_OPTIMIZER_STEPS
            usual_batch_size = _GIVEN_OPTIMIZER_BATCH_SIZE
        batch_size = usual_batch_size if batch_size is None else check_count("batch_size", batch_size)
        is_deep = len(model.sizes) > 2
        default_epochs = max(1, round(steps * min(usual_batch_size, batch_size, rows) / rows))
        if epochs is None:
            epochs = 0 if skips_layers else default_epochs
        epochs = check_count("epochs", epochs, 0 if is_deep else 1)
        if joint_epochs is None:
            joint_epochs = (epochs or default_epochs) if is_deep else 0
        joint_epochs = check_count("joint_epochs", joint_epochs, 0 if epochs else 1)
        if joint_epochs and not is_deep:
            raise ValueError(f"joint_epochs={joint_epochs} needs a DBN with at least two hidden layers; leave it out")
        if weight_decay is None:
            weight_decay = default_weight_decay(model, rows)
        if joint_lr is None:
            joint_lr = default_lr(batch_size, JOINT_LR)
        return cls(
            rows=rows,
            epochs=epochs,
            joint_epochs=joint_epochs,
            batch_size=min(batch_size, rows),
            chains=batch_size if chains is None else check_count("chains", chains),
            gibbs_steps=None if gibbs_steps is None else check_count("gibbs_steps", gibbs_steps),
            posterior_draws=None if posterior_draws is None else check_count("posterior_draws", posterior_draws),
            lr=default_lr(batch_size) if lr is None else check_number("lr", lr, above=0),
            joint_lr=check_number("joint_lr", joint_lr, above=0),
            weight_decay=check_number("weight_decay", weight_decay, at_least=0),
            eta=ETA if eta is None else check_number("eta", eta, at_least=1),
            optimizer=DEFAULT_OPTIMIZER if optimizer is None else "given",
            seed=seed,
        )

    def epochs_of(self, stage: str) -> int:
        return self.joint_epochs if stage == JOINT else self.epochs

    def lr_of(self, stage: str) -> float:
        return self.joint_lr if stage == JOINT else self.lr
