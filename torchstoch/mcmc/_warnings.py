"""What a run warns of, each with its remedy."""

import torch
from torch import Tensor

from .._warn import warn
from ._positions import apply, name_chains
from ._target import Faults

MOST_RHAT = 1.05
_MOST_RESTARTED = 0.1
_COARSEST_STEP = 0.1  # Nats between neighbouring values of the log-density.


def warn_of_faults(faults: Faults) -> None:
    if count := int(faults.count):
        warn(
            f"log_prob or its gradient was NaN or infinite at {count} proposed points, which were rejected, such as "
            f"{apply(lambda value: value[0], faults.point)}; fix it there, or declare its bounds in constraints="
        )


def warn_of_resolution(log_prob: Tensor, dtype: torch.dtype) -> None:
    size = float(log_prob.abs().median())
    if (step := size * torch.finfo(dtype).eps) > _COARSEST_STEP:
        warn(
            f"log_prob is about {size:.0e}, where {dtype} has a resolution of {step:.1f} nats, too coarse "
            "for the accept test; use float64 for the state and the data, or leave out constant terms"
        )


def warn_of_restarts(restarts: int, chains: int) -> None:
    if restarts > _MOST_RESTARTED * chains:
        warn(
            f"warm-up restarted {restarts} of {chains} chains that stayed far below the rest; if they may have been "
            "in a wide mode that matters, pass restart=False and use ParallelTempering, or else start them better"
        )


def mixing_problems(
    rhat: Tensor, labels: list[str], stuck: Tensor, frozen: Tensor, divergences: int, steps: int
) -> list[str]:
    problems = []
    if stuck.any():
        problems.append(
            f"{name_chains(stuck)} never moved, so no error can be estimated; use more warmup or smaller steps"
        )
    elif (worst := rhat.nan_to_num(1).max(0)).values > MOST_RHAT:
        problems.append(
            f"the chains have not mixed: R-hat is {worst.values:.2f} for {labels[worst.indices]}; use more warmup and "
            "draws, HMC if there is a gradient, or ParallelTempering if there are several modes; for many short "
            "chains, see nested_rhat"
        )
    elif frozen.any():
        problems.append(
            f"{labels[frozen.byte().argmax()]} never changed in any chain; if it is no constant, check its update"
        )
    if divergences > steps / 1000:
        problems.append(
            f"{divergences} of {steps} trajectories diverged, so part of the target may be missed; "
            "raise target_acceptance, declare bounds in constraints=, or use a non-centered form"
        )
    return problems
