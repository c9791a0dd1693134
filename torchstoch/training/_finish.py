"""The end of training: the last correction of a model, and its score on held-out rows."""

import math
from functools import partial
from typing import NamedTuple

import torch

from .._data.rows import Rows
from .._modes.clusters import Clustering
from .._modes.correction import Weighing
from ..likelihood._likelihood import unnormalised_log_probs
from ..likelihood._request import Request
from ..nn import RBM
from ._correction import correct_model
from ._missing import score_known_values
from ._source import Source
from ._stages import Stage
from ._start import cluster
from ._trainer import Trainer

_MOST_ROWS = 2000
_LATENT_SAMPLES = 10
_STANDARD_ERRORS = 2
_LEAST_WHOLE = 0.5  # As a fraction of the rows.


class Finished(NamedTuple):
    """A model that is ready for use, with the `clustering` and last `weighing` that it has unless its rows were few."""

    stage: Stage
    clustering: Clustering | None
    weighing: Weighing | None


class Score(NamedTuple):
    value: float
    stderr: float


def finish(stage: Stage, trainer: Trainer, source: Source, clustering: Clustering | None, progress: bool) -> Finished:
    """Correct the weights of the modes of `stage`, which holds what `trainer` has learned, and summarise its data.

    Without a `clustering`, the rows of `source` are clustered anew.
    """
    stage.build_learners()
    if clustering is None:
        clustering, _ = cluster(stage, source, partial(source.read, stage, chains=trainer.chains))
    weighing = None if clustering is None else correct_model(stage, clustering, source, trainer, progress)
    stage.complete(clustering)
    return Finished(stage, clustering, weighing)


@torch.no_grad()
def held_out_score(stage: Stage, weighing: Weighing, rows: Rows) -> Score:
    """Return the mean log-likelihood of the `rows` of all the processes, with the log Z of `weighing`.

    Under an RBM, each row with missing cells would need an annealing of its own. So those rows are left out if they are
    few, and otherwise the known values are scored by how well they predict each other.
    """
    model = stage.model
    backend = stage.backend
    processes = backend.processes
    if len(rows) > _MOST_ROWS or rows.weights is not None:
        rows = rows.subset(rows.spread(_MOST_ROWS))
    if rows.known is not None and isinstance(model, RBM):
        is_whole = rows.known.take(rows.spread(len(rows))).all(1)
        if min(processes.gather(float(is_whole.float().mean()))) < _LEAST_WHOLE:
            return Score(processes.mean(score_known_values(model, rows, backend)), 0.0)
        rows = rows.subset(is_whole.nonzero()[:, 0])
        rows.known = None
    with torch.autocast(backend.device.type, enabled=False):
        log_probs, _, _ = unnormalised_log_probs(model, rows, Request(backend, 0, "ais", 0, 0, False, _LATENT_SAMPLES))
    return Score(processes.mean(float(log_probs.mean())) - weighing.log_z, weighing.stderr)


def evident_lead(first: Score, second: Score) -> float:
    """Return by how much `first` is the higher, or 0 if that is in doubt."""
    lead = first.value - second.value
    return lead if lead > _STANDARD_ERRORS * math.hypot(first.stderr, second.stderr) else 0.0


def lead_of(earlier: Finished, last: Finished, rows: Rows) -> float:
    """Return the `evident_lead` of the `earlier` model's likelihood on these rows.

    The pseudo-likelihood only names the candidate. It often peaks while the likelihood is still rising.
    """
    if earlier.weighing is None or last.weighing is None:
        return 0.0
    return evident_lead(
        held_out_score(earlier.stage, earlier.weighing, rows), held_out_score(last.stage, last.weighing, rows)
    )
