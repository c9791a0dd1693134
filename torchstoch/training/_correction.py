"""When training corrects the weights of the modes, and with what effort. All processes call these; rank 0 anneals."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .._modes.clusters import Clustering
from .._modes.correction import Correction, Effort, Weighing
from .._warn import warn
from ._chains import Chains
from ._schedule import Blocks, crosses
from ._source import Source
from ._stages import Stage
from ._trainer import Trainer

T = TypeVar("T")

FEW_EXAMPLES = 1024
MANY_EXAMPLES = 16_384

_PERIOD = 128  # In steps.
_PERIOD_EPOCHS = 8
_CHAINS = 128
QUICK = Effort(_CHAINS, 100)
_THOROUGH = Effort(_CHAINS // 2, 300)
_LATE = 0.25  # The last fraction of a run.
_EVEN = 0.25  # The effective fraction of the draws above which no mode stands out.
_LAST_SHARE = 1 / 16  # The sweeps of all chains in a last weighing, for each chain's step of training.
_LEAST_PRODUCTS = 2**28  # Chains × sweeps × weights in a last weighing.
_SWEEPS = (20, 1000)
_PRECISE_FACTOR = 10  # On that budget, for multimodal data.
_PRECISE_CHAINS = (1024, 8192)
_WRONG_SHARE = 0.1


class Finding(NamedTuple):
    """What a correction during training found: the error of a share, and the effective fraction of its draws."""

    share_error: float
    efficiency: float


def due_effort(block: range, blocks: Blocks, clustering: Clustering, latest: Finding | None) -> Effort | None:
    """Return the effort of the correction that is due after this block, or None if none is.

    The weights of separate modes drift at every step. Without those, a new mode grows only by visits to its rows.
    Late in a run the steps are too short to raise new modes, so that is the time to hunt down those that there are.
    """
    epoch = blocks.rows / blocks.batch_size
    is_hunting = block.stop > (1 - _LATE) * blocks.steps and latest is not None and latest.efficiency < _EVEN
    if is_hunting and crosses(block, max(_PERIOD, round(_PERIOD_EPOCHS * epoch)) // 2):
        return _THOROUGH
    period = _PERIOD if clustering.is_multimodal else max(2 * _PERIOD, round(_PERIOD_EPOCHS * epoch))
    return QUICK if crosses(block, period) else None


def _on_leader(stage: Stage, clustering: Clustering, examples: Tensor, work: Callable[[Correction], T]) -> T:
    """Return what `work` does, and give every process the biases that it leaves."""
    biases = [bias for bias in stage.weights[0][1:] if bias is not None]

    def run() -> tuple[T, list[Tensor]]:
        with torch.autocast(stage.backend.device.type, enabled=False):
            outcome = work(Correction(stage.backend, stage.weights[0], stage.units, clustering, examples))
        return outcome, [bias.detach().cpu() for bias in biases]

    outcome, values = stage.backend.processes.from_leader(run)
    with torch.no_grad():
        for bias, value in zip(biases, values, strict=True):
            bias.copy_(value)
    stage.refresh()
    return outcome


def chains_share_error(stage: Stage, clustering: Clustering, source: Source, chains: Chains) -> float:
    """Return the error of the shares among the persistent chains, which is the model's if they mix."""
    examples = source.examples(stage, FEW_EXAMPLES, chains)
    correction = Correction(stage.backend, stage.weights[0], stage.units, clustering, examples)
    return correction.share_error(chains.visible(stage))


def correct_iterate(trainer: Trainer, source: Source, effort: Effort) -> Finding:
    """Correct the weights that are being trained, and renew their chains."""
    stage = trainer.stage
    assert trainer.clustering is not None
    examples = source.examples(stage, FEW_EXAMPLES, trainer.chains)
    chains = trainer.chains.visible(stage)
    renewed, weighing = _on_leader(stage, trainer.clustering, examples, lambda each: each.renew(chains, effort))
    trainer.chains.restart(stage, renewed)
    return Finding(weighing.share_error, weighing.effective_size / effort.chains)


def correct_model(stage: Stage, clustering: Clustering, source: Source, trainer: Trainer, progress: bool) -> Weighing:
    """Correct a model whose training has ended, with an effort in proportion to that training.

    The error of a share that a weighing can see falls as 1 / √rows, and a small model gets more for next to nothing.
    """
    budget = _LAST_SHARE * trainer.steps * len(trainer.chains) * stage.backend.processes.size
    cheap_rows = _LEAST_PRODUCTS / stage.weights[0].weight.numel()
    count = _clamp(max(budget / 4, cheap_rows), (FEW_EXAMPLES, MANY_EXAMPLES))
    examples = source.examples(stage, MANY_EXAMPLES if clustering.is_multimodal else count, trainer.chains)

    def balance(correction: Correction) -> Weighing:
        sweeps = _clamp(budget / _CHAINS, _SWEEPS)
        chains = _clamp(cheap_rows / sweeps, (_CHAINS, _PRECISE_CHAINS[0]))
        weighing = correction.balance(Effort(chains, sweeps), progress)
        # Shares that have drifted show separate modes as surely as gaps in the data do.
        if not (clustering.is_multimodal or (correction.has_tilted and not weighing.is_astray)):
            return weighing
        # The variance of the log-weights falls as 1 / sweeps, and AIS is most efficient when it is about 1.
        sweeps = _clamp(sweeps * min(chains / weighing.effective_size - 1, 1), _SWEEPS)
        chains = _clamp(_PRECISE_FACTOR * budget / sweeps, _PRECISE_CHAINS)
        correction.refine(Effort(chains, sweeps), progress)
        return correction.balance(Effort(chains // 3, sweeps), progress)

    return _on_leader(stage, clustering, examples, balance)


def _clamp(value: float, limits: tuple[int, int]) -> int:
    return min(max(round(value), limits[0]), limits[1])


def warn_of_modes(weighing: Weighing) -> None:
    """Report what the correction of a finished model could not mend."""
    if weighing.is_astray:
        warn("the model puts most of its mass in a mode far from its data; train it for longer, or with more decay")
    if weighing.least_share_error > _WRONG_SHARE:
        warn(
            f"the model's share of one cluster of the data is off by {100 * weighing.share_error:.0f} points, and no "
            "change of its biases mends that; give it more hidden units or train it for longer"
        )
