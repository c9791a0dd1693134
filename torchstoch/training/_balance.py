"""What `fit` does between steps so that the modes keep their shares. All processes call these, and rank 0 anneals."""

import torch

from .._data.rows import Rows
from ._shares import Effort, Shares
from ._stages import EXAMPLES, Stage

LONG_RUN = 1000
"""The steps below which a stage is too short to pay for any annealing, unless its data has gaps."""

_CHAINS = 128
_STEPS_FOR_A_SWEEP = 6  # Each sweep of the last annealing is paid for by so many steps of training.
_LEAST_SWEEPS = 20
_MOST_SWEEPS = 1000
_WATCHING_SWEEPS = 60
_RENEWAL_SWEEPS = 100
_QUICK_EXAMPLES = 1024
_CALIBRATION_EXAMPLES = 16_384
_LEAST_ACCEPTANCE = 0.05


def effort_for(steps: int) -> Effort:
    """Return the size of the runs of AIS that end a stage of so many steps."""
    return Effort(_CHAINS, min(max(steps // _STEPS_FOR_A_SWEEP, _LEAST_SWEEPS), _MOST_SWEEPS))


def _shares(stage: Stage, rows: Rows, examples: int) -> Shares:
    assert stage.clustering is not None
    return Shares(stage.backend, stage.weights[0], stage.units, stage.clustering, stage.examples(rows, examples))


def share_error(published: Stage, training: Stage, rows: Rows, steps: int) -> float:
    """Return `Shares.error` for the `published` weights.

    Chains that cannot cross a gap would hide a wrong share, so with gaps this anneals. Without, the chains will do.
    """
    backend = published.backend
    shares = _shares(published, rows, _QUICK_EXAMPLES)
    if shares.clustering.has_gaps:
        effort = Effort(_CHAINS, min(effort_for(steps).steps, _WATCHING_SWEEPS))
        return backend.processes.from_leader(lambda: shares.annealed_error(effort))
    draws = backend.to_tensor(training.rbm.machine.down.sample(training.chains), shares.examples.shape[1]).cpu()
    return shares.error(torch.cat(backend.processes.gather(draws)))


def needs_renewal(stage: Stage) -> bool:
    """Say whether there are gaps that the chains cannot cross even by jumps."""
    if stage.clustering is None or not stage.clustering.has_gaps:
        return False
    return stage.backend.processes.mean(float(stage.jumps.acceptance)) < _LEAST_ACCEPTANCE


def renew(stage: Stage, rows: Rows) -> None:
    """Set the iterate's shares right, and replace the chains by annealed draws from it.

    Chains that are stuck in other shares than the data's would push the modes' weights apart at every step.
    """
    backend = stage.backend
    processes = backend.processes
    shares = _shares(stage, rows, _QUICK_EXAMPLES)
    count = len(stage.chains) * processes.size
    tilt, draws = processes.from_leader(lambda: shares.resampled(Effort(max(count, _CHAINS), _RENEWAL_SWEEPS), count))
    shares.apply(tilt)
    stage.refresh()
    own_draws = backend.states_of(backend.cast(draws[processes.rank :: processes.size]), stage.units)
    stage.chains[:] = stage.rbm.machine.up.sample(own_draws)


def calibrate(stage: Stage, rows: Rows, steps: int, progress: bool) -> float | None:
    """Summarise the data for a finished stage, and do as `Shares.calibrate` does."""
    if stage.clustering is None or not (stage.clustering.has_gaps or steps >= LONG_RUN):
        return None
    processes = stage.backend.processes
    if stage.has_moving_examples or rows.known is not None:
        stage.cluster(rows, EXAMPLES, fills_gaps=True)
    shares = _shares(stage, rows, _CALIBRATION_EXAMPLES if stage.clustering.has_gaps else EXAMPLES)
    biases = [bias for bias in stage.weights[0][1:] if bias is not None]

    def work() -> tuple[float | None, list[torch.Tensor]]:
        return shares.calibrate(effort_for(steps), progress), [bias.detach().cpu() for bias in biases]

    error, values = processes.from_leader(work)
    with torch.no_grad():
        for bias, value in zip(biases, values, strict=True):
            bias.copy_(value)
    stage.complete()
    return error
