"""A quiet end to training, for a model that has gone over its rows often enough to give a few of them a mode each.

Chains seldom visit such a mode, and between visits the data raises it unopposed, so that one can end with most of the
mass. Annealing does find them. Its draws go among the chains, while steps too short to raise new modes lower the old.
"""

from typing import NamedTuple

import torch

from .._data.rows import Rows
from .._modes.annealing import Annealer
from .._modes.sampling import quick_draws
from .._modes.survey import survey
from .._progress import Bar
from .._seeds import derive_seed
from ._balance import effort_for
from ._batches import BatchOrder
from ._schedule import Schedule
from ._settings import Settings
from ._stages import Stage
from ._trainer import Trainer

_EVEN_EFFICIENCY = 0.4  # The effective fraction of annealed chains, above which a model has no need of this.
_STEP_FRACTION = 1 / 6
_MOST_STEPS = 2000
_LR_FRACTIONS = (1 / 50, 1 / 12, 1 / 3)  # The later ones are for a far mode that outlasts the first.
_ETA = 4
_STEPS_BETWEEN_DRAWS = 64
_CHAINS_FOR_A_DRAW = 16
_DRAWING_SWEEPS = 300


def _annealer(stage: Stage) -> Annealer:
    return Annealer(stage.backend, stage.weights[0], stage.units)


class Findings(NamedTuple):
    """Whether annealed chains have uneven weights, and whether most of the weight ends far from the data."""

    is_uneven: bool
    is_astray: bool


@torch.no_grad()
def examine(stage: Stage, steps_taken: int) -> Findings:
    """Anneal a finished stage, to see whether it needs to settle. All processes get the findings of rank 0."""

    def anneal() -> Findings:
        assert stage.clustering is not None
        annealer = _annealer(stage)
        effort = effort_for(steps_taken)
        modes = survey(annealer, stage.clustering.summary, _DRAWING_SWEEPS // 2)
        particles = annealer.forward(modes.base, *effort)
        return Findings(particles.effective_size < _EVEN_EFFICIENCY * effort.chains, modes.is_mostly_astray(particles))

    return stage.backend.processes.from_leader(anneal)


@torch.no_grad()
def settle(stage: Stage, rows: Rows, settings: Settings, steps_taken: int, progress: bool) -> bool:
    """Train a finished stage a little further, and return whether most of its mass still lies far from the data."""
    steps = min(int(_STEP_FRACTION * steps_taken), _MOST_STEPS)
    for fraction in _LR_FRACTIONS:
        _train(stage, rows, settings, steps, fraction * settings.lr_of(stage.name) * stage.lr_factor(), progress)
        if not examine(stage, steps_taken).is_astray:
            return False
    return True


def _train(stage: Stage, rows: Rows, settings: Settings, steps: int, lr: float, progress: bool) -> None:
    """Take so many steps with annealed draws among the chains, and leave the model at the average."""
    processes = stage.backend.processes
    sweeps = max(settings.last_sweeps + 1, settings.gibbs_steps or 0)
    trainer = Trainer(stage, Schedule(steps, lr, sweeps, settings), settings.weight_decay)
    trainer.use_default_optimizer(_ETA)
    trainer.start(rows, processes.portion(settings.chains))
    seed = derive_seed(settings.seed, "settling", processes.rank)
    order = BatchOrder(rows.count, processes.portion(settings.batch_size), seed, rows.table.device, rows.repeats)
    with Bar(desc="settling", total=steps, unit="step", leave=False, disable=not progress) as bar:
        for done in range(0, steps, settings.block_steps):
            if done % _STEPS_BETWEEN_DRAWS == 0:
                _replace_some_chains(stage)
            block = range(done, min(done + settings.block_steps, steps))
            trainer.run_block(rows, order.batches(block))
            bar.update(len(block))
    with trainer.averaged():
        average = [parameter.clone() for parameter in trainer.parameters]
    torch._foreach_copy_(trainer.parameters, average)
    stage.refresh()
    stage.complete()


def _replace_some_chains(stage: Stage) -> None:
    assert stage.clustering is not None
    chains = len(stage.chains)
    count = max(1, chains // _CHAINS_FOR_A_DRAW)
    draws, _ = quick_draws(_annealer(stage), stage.clustering.summary, count, _DRAWING_SWEEPS)
    replaced = torch.randperm(chains, generator=stage.backend.cpu_generator(), device="cpu")[:count]
    stage.backend.put(stage.chains, replaced, draws)
