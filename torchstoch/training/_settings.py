"""The settings of contrastive divergence, and their defaults. docs/belief-nets.md has the reasons for the numbers."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from .._checks import check_count, check_number
from ..nn._belief_net import JOINT, BeliefNet

BATCH_SIZE = 250
LR = 0.016
JOINT_LR = 0.005
ETA = 30
LEAST_WEIGHT_DECAY = 1e-4
_STEPS = 6000
# A rule that is neither centered nor scaled for each weight, as SGD is not, gets less far in a step.
_GIVEN_OPTIMIZER_STEPS = 24_000
_GIVEN_OPTIMIZER_BATCH_SIZE = 100
_PRIOR_PRECISION = 0.01

DEFAULT_OPTIMIZER = "the default"


@dataclass(frozen=True)
class Constants:
    """The numbers that no argument sets. A checkpoint records them, and a resumed run goes on with its own.

    Attributes:
        square_decay: `beta` of the default rule.
        eps: `eps` of the default rule.
        offset_weight: The weight of a batch in the running means on which that rule is centered.
        warm_up: The fraction of a stage over which the learning rate rises.
        last_sweeps: The sweeps a step by the end of a stage.
        filling_sweeps: The sweeps that fill a batch's gaps. With the known units clamped, a few are enough.
        hidden_bias: Where hidden biases start. Sparse units learn better features, and make sweeps cheaper.
        start_rows: The most rows from which the biases of binary units are set.
        block_steps: The steps between two additions to the default average. Neighbours are too alike to add all.
        records: The most records of a stage in the history.
        crosses_modes: Whether the data is clustered first, for the start, the jumps and the calibration.
        jump_steps: The steps between jumps if the data has no gaps. With gaps, every step has one.
        trial_jumps: On a CPU, while those jumps are refused, only one in so many is made.
        useful_acceptance: The recent acceptance above which all are. From 0, one trial with 2% accepted reaches it.
        renewal_steps: The steps between renewals of the chains, if the data has gaps and jumps are seldom accepted.
        distant_gap: Clusters that are so many standard deviations apart start with a hidden unit each.
    """

    square_decay: float = 0.999
    eps: float = 3e-3
    offset_weight: float = 0.1
    warm_up: float = 0.03
    last_sweeps: int = 9
    filling_sweeps: int = 4
    hidden_bias: float = -2.0
    start_rows: int = 20_000
    block_steps: int = 32
    records: int = 100
    crosses_modes: bool = True
    jump_steps: int = 16
    trial_jumps: int = 8
    useful_acceptance: float = 0.001
    renewal_steps: int = 128
    distant_gap: float = 10.0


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
class Settings(Constants):
    """Everything but the data and the starting weights that decides the result; see `fit`."""

    _: KW_ONLY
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
