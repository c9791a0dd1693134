"""The likelihood of a directed net, which has no partition function but a sum over each row's hidden units."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .._checks import check_choice, check_count
from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend, widest_float
from .._precision import precise, precise_device
from .._progress import Bar
from ..nn import SigmoidBeliefNet
from ..nn._latents import annealing_path
from ._estimate import Estimate, log_mean_exp
from ._request import Request

_CHAINS = 2
_STEPS = 1000
_MOST_EXACT_UNITS = 12
_CHUNK_ENTRIES = 2**22


def directed_log_partition(model: SigmoidBeliefNet, rows: Rows | None, request: Request) -> Estimate:
    return Estimate(0.0, 0.0, "exact")


def directed_log_likelihood(model: SigmoidBeliefNet, rows: Rows, request: Request) -> Estimate:
    backend = request.backend
    method = request.method
    progress = request.progress
    check_choice("method", method, ("auto", "exact", "ais"))
    chains = _CHAINS if request.chains is None else check_count("chains", request.chains, 2)
    steps = _STEPS if request.steps is None else check_count("steps", request.steps)
    widest = max(model.sizes[1:])
    if method == "exact" and widest > _MOST_EXACT_UNITS:
        raise ValueError(
            f"method='exact' needs hidden layers of at most {_MOST_EXACT_UNITS} units, and one has {widest}; "
            "use method='ais'"
        )
    if method != "ais" and widest <= _MOST_EXACT_UNITS:
        values = _enumerate(model, rows)
        return Estimate(float(values.mean()), 0.0, "exact", per_example=values)
    with Bar(
        desc="AIS", total=len(rows), unit="row", unit_scale=True, delay=1, leave=False, disable=not progress
    ) as bar:
        pieces = torch.arange(len(rows), device="cpu").split(max(1, _CHUNK_ENTRIES // (chains * max(model.sizes))))
        log_weights = torch.cat([_anneal(model, rows, picks, backend, chains, steps, bar) for picks in pieces])
    values, variances = log_mean_exp(log_weights)
    stderr = float(variances.mean() / len(rows)) ** 0.5
    return Estimate(float(values.mean()), stderr, "ais", float(log_weights.mean()), values)


def _anneal(
    model: SigmoidBeliefNet, rows: Rows, picks: Tensor, backend: Backend, chains: int, steps: int, bar: Bar
) -> Tensor:
    """The log-weights of chains that go from p(h) to p(h) p(v | h), by powers of the second factor."""
    visible = backend.repeat(rows.draw(backend, picks), chains)
    known = None if rows.known is None else backend.repeat(backend.draw(rows.known_units(picks)), chains)
    latents = model._latents(backend)
    hidden = model._from_prior(backend, latents, len(visible))
    log_weights = torch.zeros(len(visible), dtype=widest_float(backend.device), device=backend.device)
    for beta, after in pairwise(annealing_path(steps)):
        log_weights += (after - beta) * latents.sweep(hidden, model.top_bias[None], visible, known, beta)
        bar.update(len(picks) / steps)
    return precise(log_weights).view(len(picks), chains)


def _enumerate(model: SigmoidBeliefNet, rows: Rows) -> Tensor:
    device = precise_device(model.top_bias.device)

    def every_state(units: int) -> Tensor:
        return (torch.arange(2**units, device=device)[:, None] >> torch.arange(units, device=device) & 1).double()

    def log_marginals(values: Tensor, logits: Tensor, log_priors: Tensor) -> Tensor:
        return (values @ logits.T + logsigmoid(-logits).sum(1) + log_priors).logsumexp(1)

    logits = precise(model.top_bias)[None]
    log_priors = torch.zeros(1, device=device)
    for layer in reversed(model._layers()):
        states = every_state(layer.in_features)
        log_priors = log_marginals(states, logits, log_priors)
        logits = torch.addmm(precise(layer.bias), states, precise(layer.weight).T)
    pieces = torch.arange(len(rows), device="cpu").split(max(1, _CHUNK_ENTRIES // max(logits.shape)))

    def log_likelihoods(picks: Tensor) -> Tensor:
        values = rows.take(picks).to(logits)
        if rows.known is None:
            return log_marginals(values, logits, log_priors)
        known = rows.known.take(picks).to(logits)
        return ((values * known) @ logits.T + known @ logsigmoid(-logits).T + log_priors).logsumexp(1)

    return torch.cat([log_likelihoods(picks) for picks in pieces])
