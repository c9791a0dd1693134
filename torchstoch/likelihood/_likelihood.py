"""The log-likelihood of data."""

import math
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._checks import check_count, memory_advice
from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend
from ..nn import DBN, RBM, SigmoidBeliefNet
from ._directed import directed_log_likelihood
from ._estimate import Estimate, log_mean_exp
from ._partition import estimate_log_partition, prepare, top_of

_CHUNK_ENTRIES = 2**23


@memory_advice("chains")
def log_likelihood(
    model: RBM | DBN | SigmoidBeliefNet,
    data: Any,
    *,
    method: str = "auto",
    chains: int | None = None,
    steps: int | None = None,
    samples: int = 500,
    seed: int | None = None,
    progress: bool = True,
    backend: str = "auto",
) -> Estimate:
    """The mean of log P(row) over `data`, in nats.

    For an RBM this is −F(v) − log Z. For a DBN, hidden layers h are drawn from the recognition weights q, with
    weights w = P(v, h) / q(h | v). `bound` is the mean of log w, and `value` is the log of the mean of w. Given
    log Z, both are lower bounds in expectation, and `value` rises to the truth with `samples`. With labels in
    the top RBM, only the states of its label units that name one class are summed, so `value` stays below the truth.

    For a SigmoidBeliefNet, w comes from AIS over each row's hidden units, by default 2 `chains` of 1,000 `steps`, and
    `value` rises to the truth with both. Hidden layers of up to 12 units are summed over exactly.

    Args:
        data: In any form that `fit` takes. Binary units need zeros and ones; use `datasets.binarize` on grey values.
            For Gaussian units the result is a log-density, in the data's own units.
        method: How to find log Z. It and the remaining arguments are as for `log_partition`.
        samples: For a DBN, the draws of the hidden layers for each row.

    Example:
        >>> estimate = log_likelihood(RBM(10, 4), torch.eye(10))
        >>> round(estimate.value), estimate.stderr, estimate.per_example.shape
        (-7, 0.0, torch.Size([10]))
    """
    engine, seed = prepare(model, backend, seed)
    samples = check_count("samples", samples, 2)
    rows = model._rows(data)
    if not (rows.real or rows.is_binary()):
        raise ValueError(
            "data has values strictly between 0 and 1, and only binary rows have a likelihood; "
            "draw them once with torchstoch.datasets.binarize(data, seed=0)"
        )
    if isinstance(model, SigmoidBeliefNet):
        return directed_log_likelihood(model, rows, engine, method, chains, steps, progress)
    log_z = estimate_log_partition(model, rows, engine, method, chains, steps, seed, progress)
    tight, loose, variance = _unnormalised_log_probs(model, rows, engine, samples, progress)
    return Estimate(
        value=float(tight.mean()) - log_z.value,
        stderr=math.sqrt(log_z.stderr**2 + variance.mean() / len(rows)),
        method=log_z.method,
        bound=float(loose.mean()) - log_z.value if isinstance(model, DBN) else None,
        per_example=tight - log_z.value,
    )


@torch.no_grad()
def _unnormalised_log_probs(
    model: RBM | DBN, rows: Rows, backend: Backend, samples: int, progress: bool
) -> tuple[Tensor, ...]:
    """For each row: the estimate of log (Z P(row)), its lower bound, and the variance of the estimate."""
    machine = top_of(model)._machine(backend)
    layers = model._samplers(backend) if isinstance(model, DBN) else []
    samples = samples if layers else 1

    def log_weights(picks: Tensor, repeats: int) -> Tensor:
        states = backend.repeat(rows.draw(backend, picks), repeats)
        result = torch.zeros(len(states), dtype=torch.float64, device=backend.device)
        for up, down in layers:
            causes = up.sample(states)
            result += down.log_prob(causes, states) - up.log_prob(states, causes)
            states = causes
        if isinstance(model, DBN) and model.classes:
            result += model._label_logits(backend.to_tensor(states, model.sizes[-2])).logsumexp(1)
            return result.view(len(picks), repeats)
        return (result - machine.free_energy(states)).view(len(picks), repeats)

    results = []
    capacity = max(1, _CHUNK_ENTRIES // max(model.sizes))
    with tqdm(desc="likelihood", total=len(rows), unit="row", delay=1, leave=False, disable=not progress) as bar:
        for picks in torch.arange(len(rows)).split(max(1, capacity // samples)):
            pieces = [log_weights(picks, min(capacity, samples - done)) for done in range(0, samples, capacity)]
            weights = torch.cat(pieces, 1)
            tight, variance = log_mean_exp(weights) if layers else (weights[:, 0], torch.zeros_like(weights[:, 0]))
            results.append(torch.stack([tight, weights.mean(1), variance]))
            bar.update(len(picks))
    return torch.cat(results, 1).unbind()
