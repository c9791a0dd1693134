"""The log partition function of an RBM, by whichever method suits it."""

import math

import torch
from torch import Tensor

from .._checks import check_choice, check_count
from .._data.rows import Rows
from .._kernels.belief_nets.interface import States
from .._seeds import derive_generator
from .._warn import warn
from ..nn import DBN, RBM
from ._annealing import REVERSE_CHAINS_PER_ROW, Annealer
from ._estimate import Estimate
from ._exact import AUTOMATIC_UNITS, exact_log_partition, summed_units
from ._request import Request

_CHAINS = 256
_STEPS = 10_000
_BASE_ROWS = 2000
_FEWEST_BASE_ROWS = 100  # Fewer rows say less about the model's rates than its biases do.
_UNTRUSTED_STDERR = 1.0
_MISSED_MODE = 1.0


def stack_log_partition(model: RBM | DBN, rows: Rows | None, request: Request) -> Estimate:
    backend = request.backend
    method = request.method
    progress = request.progress
    check_choice("method", method, ("auto", "exact", "ais", "reverse"))
    chains = _CHAINS if request.chains is None else check_count("chains", request.chains, 2)
    steps = _STEPS if request.steps is None else check_count("steps", request.steps)
    stack = model._stack()
    rbm = stack.top
    if method == "auto":
        method = "exact" if summed_units(rbm) <= AUTOMATIC_UNITS else "ais"
    if method == "exact":
        return Estimate(exact_log_partition(rbm, progress), 0.0, method)
    if method == "reverse" and rows is None:
        raise ValueError("method='reverse' starts its chains at data; pass some rows as data=")

    def lifted(picks: Tensor) -> States:
        assert rows is not None
        return stack.lift(backend, rows.draw(backend, picks))

    # A base that was fitted to the rows where reverse chains start would flatter them.
    shuffle = torch.randperm(0 if rows is None else len(rows), generator=derive_generator(request.seed, "examples"))
    starts = max(2, chains // REVERSE_CHAINS_PER_ROW) if method == "reverse" else 0
    base = rbm.visible_bias.detach()
    base_rows = shuffle[starts : starts + _BASE_ROWS]
    if len(base_rows) >= _FEWEST_BASE_ROWS:
        base = rbm._units.frozen(backend.cast).fields_for(backend.to_tensor(lifted(base_rows), len(base)))
    annealer = Annealer(rbm, base, backend, chains, steps, progress)
    if method == "ais":
        value, stderr = annealer.forward()
    else:
        value, stderr = annealer.reverse(lifted(shuffle[torch.arange(starts) % len(shuffle)]))

    # An AIS run overshoots log Z by b nats with probability under exp(-b), so a higher one is worth a full run.
    scout = annealer.scout()
    if scout.forward()[0] > value + _MISSED_MODE + stderr:
        other, other_stderr = Annealer(rbm, scout.base, backend, chains, steps, progress).forward()
        if other > value + _MISSED_MODE / 2 + 3 * math.hypot(stderr, other_stderr):
            # The second run may or may not have seen the first one's mode, so that mass is also uncertain.
            first_mode = math.log1p(math.exp(value - other))
            other = other + first_mode
            other_stderr = math.hypot(other_stderr, first_mode)
            warn(
                f"the model puts most of its mass in a mode far from where annealing began, so log Z is {other:.1f} "
                f"and not {value:.1f}; look at model.sample(), and train with more weight_decay or gibbs_steps"
            )
            value = other
            stderr = other_stderr
            method = "ais"
    if stderr > _UNTRUSTED_STDERR:
        warn(f"log Z has a standard error of {stderr:.1f} nats and may be off by more; raise steps={steps}")
    return Estimate(value, stderr, method)
