"""Comparing models on held-out rows."""

import math
from typing import Any

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend
from ..likelihood._estimate import Estimate
from ..likelihood._likelihood import rough_log_likelihood
from ..likelihood._request import Request
from ..nn import DBN, RBM
from ._gaps import score_known_values
from ._run import Record
from ._shares import Effort
from ._stages import Stage

_MOST_ROWS = 2000
_LATENT_SAMPLES = 10
_STANDARD_ERRORS = 2
_LEAST_WHOLE = 0.5  # As a fraction of the rows.


def held_out_likelihood(model: RBM | DBN, rows: Rows, backend: Backend, effort: Effort) -> Estimate:
    """Return the log-likelihood of the `rows` of all the processes. Each anneals, and so adds to the precision.

    Under an RBM, each row with gaps would need an annealing of its own. So those rows are left out if they are few,
    and otherwise the known values are scored by how well they predict each other.
    """
    processes = backend.processes
    if len(rows) > _MOST_ROWS or rows.weights is not None:
        rows = rows.subset(rows.spread(_MOST_ROWS))
    if rows.known is not None and isinstance(model, RBM):
        is_whole = rows.known.take(rows.spread(len(rows))).all(1)
        if min(processes.gather(float(is_whole.float().mean()))) < _LEAST_WHOLE:
            return Estimate(processes.mean(score_known_values(model, rows, backend)), 0.0, "pseudo-likelihood")
        rows = rows.subset(is_whole.nonzero()[:, 0])
        rows.known = None
    estimate = rough_log_likelihood(model, rows, Request(backend, 0, "ais", *effort, False, _LATENT_SAMPLES))
    return Estimate(processes.mean(estimate.value), processes.mean(estimate.stderr), estimate.method)


def better_of(best: dict[str, Any] | None, record: Record, model: RBM | DBN) -> dict[str, Any]:
    """Return `best`, or a copy of the model of this `record` if its validation pseudo-likelihood is as high."""
    score = record["validation_pseudo_likelihood"]
    if best is not None and best["score"] > score:
        return best
    weights = {name: value.to("cpu", copy=True) for name, value in model._plain_state().items()}
    return {"epoch": record["epoch"], "score": score, "weights": weights}


def validation_lead(earlier: Stage, last: Stage, rows: Rows, effort: Effort) -> float:
    """Return by how much the `earlier` model has the higher likelihood, or 0 if that is in doubt.

    The pseudo-likelihood only names the candidate. It often peaks while the likelihood is still rising.
    """
    for stage in (earlier, last):
        stage.complete()
    first, second = (held_out_likelihood(stage.model, rows, stage.backend, effort) for stage in (earlier, last))
    lead = first.value - second.value
    return lead if lead > _STANDARD_ERRORS * math.hypot(first.stderr, second.stderr) else 0.0
