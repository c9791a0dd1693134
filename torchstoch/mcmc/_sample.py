"""`sample`: its arguments, and the run that they describe."""

from typing import Any

import torch

from .._checks import check_count, memory_advice
from .._storage.files import PathLike
from ._flip import default_kernel
from ._kernel import Kernel, check_kernel
from ._positions import Position
from ._run import Run, Settings
from ._target import LogProb
from ._trace import Trace


@torch.no_grad()
@memory_advice("the number of chains or of draws, or pass keep_draws=False")
def sample(
    log_prob: LogProb,
    initial: Position,
    *,
    kernel: Kernel | None = None,
    draws: int = 1000,
    warmup: int | None = None,
    thin: int = 1,
    constraints: Any = None,
    keep_draws: bool = True,
    restart: bool = True,
    seed: int | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Trace:
    """Draw from the density exp(log_prob), on the device and in the dtype of `initial`.

    A warning, with a remedy, says if the chains have not mixed, have diverged or have met NaN.

    Args:
        log_prob: Maps positions to a tensor of shape (chains,), up to a constant. Chains must not affect each other.
        initial: Where the chains start: a tensor of shape (chains, *event), or a dict of them. It is not changed.
        kernel: By default `Metropolis()`, or `SingleFlip()` for binary states.
        draws: To keep from each chain.
        warmup: Steps in which the kernel tunes itself, and which are dropped; by default 1,000, or 300 for `HMC`.
        thin: Steps for each kept draw.
        constraints: One of `torch.distributions.constraints`, or a dict of them for some parts of a dict state.
            `log_prob`, `initial` and the draws are all in the constrained space; the Jacobian is taken care of.
        keep_draws: If false, keep only running moments, in memory that does not grow with `draws`.
        restart: During warm-up, move chains whose `log_prob` is over 20 + 3 × coordinates below that of the best
            quarter to where others are. Turn it off if so low a mode could be wide enough to matter.
        seed: Of a private stream, which `log_prob` and proposals also draw from; by default that of the
            checkpoint, or one drawn from PyTorch's global generator.
        checkpoint: A file that is rewritten, atomically, about once a second. If it exists, the same call resumes
            from it and ends exactly as an unbroken run would, and one with more `draws` goes on.
        progress: Show a bar for a run that takes over a second.

    Example:
        >>> trace = sample(lambda x: -x, torch.ones(500), constraints=torch.distributions.constraints.positive, seed=0)
        >>> trace.draws.shape, round(trace.mean().item(), 1)
        (torch.Size([500, 1000]), 1.0)
    """
    kernel = default_kernel(log_prob, initial) if kernel is None else check_kernel(kernel)
    settings = Settings(
        warmup=kernel.default_warmup if warmup is None else check_count("warmup", warmup, 0),
        thin=check_count("thin", thin),
        keep_draws=bool(keep_draws),
        restart=bool(restart) and kernel.restarts_stragglers,
    )
    draws = check_count("draws", draws)
    return Run.start(log_prob, initial, kernel, constraints, settings, seed, checkpoint, progress).reach(draws)
