"""`sample`: its arguments, and the run that they describe."""

from typing import Any

import torch

from ..._checks import check_count, memory_advice
from ..._storage.files import PathLike
from .._core.kernel import Kernel, check_kernel
from .._core.positions import Position
from .._core.target import LogProb
from .._interop.pyro import constraints_of
from .._kernels.flip import default_kernel
from .checkpoint import Settings
from .run import Run
from .trace import Trace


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
    batched: bool = True,
    keep_draws: bool = True,
    restart: bool = True,
    seed: int | None = None,
    checkpoint: PathLike | None = None,
    graph: bool = False,
    progress: bool = True,
) -> Trace:
    """Draw from the density exp(log_prob), on the device and in the dtype of `initial`.

    A warning, with a remedy, says if the chains have not mixed, have diverged or have met NaN. A proposal at
    which `log_prob` raises a `ValueError`, `RuntimeError` or `ArithmeticError` is rejected and counted like one of NaN.

    Args:
        log_prob: Maps positions to a tensor of shape (chains,), up to a constant. Chains must not affect each other.
        initial: Where the chains start: a tensor of shape (chains, *event), or a dict of them. It is not changed.
        kernel: By default `Metropolis()`, or `SingleFlip()` for binary states.
        draws: The number to keep from each chain.
        warmup: Steps in which the kernel tunes itself, and which are dropped; by default 1,000, or 300 for `HMC`
            and 500 for `NUTS`.
        thin: Steps for each kept draw.
        constraints: One of `torch.distributions.constraints`, or a dict of them for some parts of a dict state.
            `log_prob`, `initial` and the draws are all in the constrained space; the Jacobian is taken care of.
        batched: If false, `log_prob` takes one point, of shape (*event), and returns one number. It is mapped over the
            chains by `torch.vmap`, or by a loop if that cannot take it. `initial` still has all chains.
        keep_draws: If false, keep only running moments, in memory that does not grow with `draws`.
        restart: During warm-up, move chains that are caught in a mode of next to no mass to where others are. If that
            mode's mass is in any doubt, a warning says so.
        seed: Of a private stream, which `log_prob` and proposals also draw from; by default that of the
            checkpoint, or one drawn from PyTorch's global generator.
        checkpoint: A file that is rewritten, atomically, about once a second. If it exists, the same call resumes
            from it and ends exactly as an unbroken run would, and one with more `draws` goes on.
        graph: On CUDA, replay the steps after warm-up as graphs, which saves most launches. `log_prob` must then do the
            same work at every call and read no value from the device, and `torch.distributions` validates nothing.
            If a step cannot be captured, a warning says why and the run goes on without. It has not run on a GPU.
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
    run = Run.start(
        log_prob,
        initial,
        kernel,
        settings,
        constraints=constraints_of(log_prob, constraints),
        batched=batched,
        seed=seed,
        checkpoint=checkpoint,
        graph=bool(graph),
        progress=progress,
    )
    return run.reach(draws)
