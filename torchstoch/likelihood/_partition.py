"""The log partition function of an RBM, by whichever method suits it."""

import math

import torch

from .._checks import check_choice, check_count
from .._data.rows import Rows
from .._modes.annealing import Annealer, Base, Particles
from .._modes.survey import survey
from .._warn import warn
from ..nn import DBN, RBM
from ..nn._stack import Stack
from ._estimate import Estimate, log_mean_exp
from ._exact import AUTOMATIC_UNITS, exact_log_partition, summed_units
from ._request import Request

_CHAINS = 256
_STEPS = 10_000
_SURVEY_FRACTION = 0.1  # Of the steps.
_REVERSE_CHAINS_PER_ROW = 2
_CHECKING_FRACTION = 1 / 16  # So many reverse chains for each forward one check its result.
_UNTRUSTED_STDERR = 1.0
_LEAST_EFFECTIVE_CHAINS = 8  # With fewer, the standard error is itself a guess.
_UNTRUSTED_GAP = 2.0  # In nats, beyond the errors of both directions.


def stack_log_partition(model: RBM | DBN, rows: Rows | None, request: Request, are_typical: bool = True) -> Estimate:
    """Estimate log Z. Rows that `are_typical` of the model's data stand in for a summary that it lacks."""
    backend = request.backend
    method = request.method
    check_choice("method", method, ("auto", "exact", "ais", "reverse"))
    chains = _CHAINS if request.chains is None else check_count("chains", request.chains, 2)
    steps = _STEPS if request.steps is None else check_count("steps", request.steps)
    stack = model._stack()
    if method == "auto":
        method = "exact" if summed_units(stack.top) <= AUTOMATIC_UNITS else "ais"
    if method == "exact":
        return Estimate(exact_log_partition(stack.top, request.progress), 0.0, method)
    if method == "reverse" and rows is None:
        raise ValueError("method='reverse' starts its chains at data; pass some rows as data=")

    annealer = Annealer(backend, stack.top_weights, stack.top_units, request.progress)
    summary = stack.summary(backend) or stack.summary(backend, rows if are_typical else None)
    modes = survey(annealer, summary, math.ceil(_SURVEY_FRACTION * steps))
    base = modes.base
    particles = annealer.forward(base, chains, steps)
    if modes.is_mostly_astray(particles):
        warn(
            "the model puts most of its mass in a mode far from its data; look at model.sample(), and train with more "
            "weight_decay or gibbs_steps"
        )
    forward = forward_estimate(particles)
    least = min(_LEAST_EFFECTIVE_CHAINS, 1 + chains / 4)  # One chain always counts.
    if forward.stderr > _UNTRUSTED_STDERR or particles.effective_size < least:
        warn(
            f"log Z rests on {particles.effective_size:.1f} effective chains of {chains}, so it may be off by more "
            f"than its standard error of {forward.stderr:.1f} nats; raise steps={steps}"
        )
    if rows is None:
        return forward
    reverse_chains = chains if method == "reverse" else int(_CHECKING_FRACTION * chains)
    reverse = _reverse_estimate(annealer, base, particles, stack, rows, reverse_chains, steps)
    # Either estimate errs toward a high likelihood when it is the lower of the two.
    asked, other = (reverse, forward) if method == "reverse" else (forward, reverse)
    if other.value - asked.value > _UNTRUSTED_GAP + 3 * math.hypot(forward.stderr, reverse.stderr):
        warn(
            f"log Z is {forward.value:.1f} by AIS but {reverse.value:.1f} by its reverse, so the likelihood may be "
            f"too high; raise steps={steps}"
        )
    return asked


def forward_estimate(particles: Particles) -> Estimate:
    """The estimate of Z is unbiased, so that of log Z tends to be low."""
    value, variance = log_mean_exp(particles.log_weights)
    return Estimate(float(value), math.sqrt(variance), "ais")


def _reverse_estimate(
    annealer: Annealer, base: Base, particles: Particles, stack: Stack, rows: Rows, chains: int, steps: int
) -> Estimate:
    """Return the log Z that makes the mean likelihood of some of the rows that of reverse AIS."""
    backend = annealer.backend
    count = max(2, chains // _REVERSE_CHAINS_PER_ROW)
    shuffle = torch.randperm(len(rows), generator=backend.cpu_generator(), device="cpu")
    starts = stack.lift(backend, rows.draw(backend, shuffle[torch.arange(count, device="cpu") % len(rows)]))
    log_weights, variance = annealer.reverse(backend.repeat(starts, _REVERSE_CHAINS_PER_ROW), base, particles, steps)
    log_ratios, _ = log_mean_exp(log_weights.view(count, -1))
    return Estimate(-float(log_ratios.mean()), math.sqrt(log_ratios.var() / count + variance), "reverse")
