"""The log-likelihood of data under an RBM, with any directed layers below it."""

import math

import torch
from torch import Tensor

from .._checks import device_memory
from .._data.rows import Rows
from .._kernels.belief_nets.interface import widest_float
from .._precision import precise
from .._progress import Bar
from .._seeds import derive_seed
from ..nn import DBN, RBM
from ..nn._stack import propose_latents
from . import _gaps
from ._annealed_latents import LatentAnnealer
from ._estimate import Estimate, log_mean_exp
from ._kept import kept_log_partition
from ._partition import stack_log_partition
from ._request import Request

_CHUNK_ENTRIES = 2**23
_CUDA_CHUNK_ENTRIES = 2**28  # With smaller ones, a large card would wait for the host.
_BYTES_FOR_AN_ENTRY = 128  # Of a card's memory. Several temporaries of a chunk are held at once.


def stack_log_likelihood(model: RBM | DBN, rows: Rows, request: Request) -> Estimate:
    log_z = kept_log_partition(model, request) or stack_log_partition(model, rows, request, are_typical=False)
    tight, loose, variance = unnormalised_log_probs(model, rows, request)
    return Estimate(
        value=float(tight.mean()) - log_z.value,
        stderr=math.sqrt(log_z.stderr**2 + variance.mean() / len(rows)),
        method=log_z.method,
        bound=None if model._stack().top is model else float(loose.mean()) - log_z.value,
        per_example=tight - log_z.value,
    )


def unnormalised_log_probs(model: RBM | DBN, rows: Rows, request: Request) -> tuple[Tensor, ...]:
    """Return for each row the estimate of log (Z P(row)), its lower bound, and the variance of the estimate."""
    backend = request.backend
    stack = model._stack()
    machine = stack.top_machine(backend)
    layers = stack.samplers(backend)
    has_missing = rows.known is not None
    samples = request.samples if layers else _gaps.CHAINS if has_missing else 1
    generator = torch.Generator(backend.device).manual_seed(derive_seed(request.seed, "gaps"))
    annealer = LatentAnnealer(stack, backend) if layers and request.latent_steps else None

    def log_weights(picks: Tensor, repeats: int) -> Tensor:
        if annealer is not None:
            return annealer.log_weights(rows, picks, repeats, request.latent_steps)
        states = backend.repeat(rows.draw(backend, picks), repeats)
        result = torch.zeros(len(states), dtype=widest_float(backend.device), device=backend.device)
        if has_missing and layers:
            states, result = _gaps.first_latents(
                stack.directed[0], layers[0], rows, picks.repeat_interleave(repeats), backend
            )
        if layers[has_missing:]:
            (*_, states), log_ratios = propose_latents(layers[has_missing:], states, repeats)
            result += log_ratios
        if stack.labels is None:
            result -= machine.free_energy(states, repeats)
        else:
            result += stack.labels.logits(backend.to_tensor(states, stack.labels.features)).logsumexp(1)
        result = result.view(len(picks), repeats)
        if rows.known is not None and not layers:
            incomplete = ~rows.known.take(picks).all(1).cpu()
            if incomplete.any():
                result[incomplete] = _gaps.annealed_log_weights(stack.top, rows, picks[incomplete], backend, generator)
        return result

    results = []
    entries = _CHUNK_ENTRIES
    if backend.device.type == "cuda":
        entries = min(_CUDA_CHUNK_ENTRIES, int(device_memory(backend.device)) // _BYTES_FOR_AN_ENTRY)
    is_slow = has_missing or annealer is not None
    capacity = max(_gaps.CHAINS, entries // (8 if is_slow else 1) // max(model._widths()))
    is_quiet = not request.progress
    with Bar(desc="likelihood", total=len(rows), unit="row", delay=1, leave=False, disable=is_quiet) as bar:
        for picks in torch.arange(len(rows), device="cpu").split(max(1, capacity // samples)):
            pieces = [log_weights(picks, min(capacity, samples - done)) for done in range(0, samples, capacity)]
            weights = precise(torch.cat(pieces, 1))
            tight, variance = log_mean_exp(weights) if samples > 1 else (weights[:, 0], torch.zeros_like(weights[:, 0]))
            results.append(torch.stack([tight, weights.mean(1), variance]))
            bar.update(len(picks))
    return torch.cat(results, 1).unbind()
